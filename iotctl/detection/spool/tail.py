"""Distinguish captures that share their first packet, by the bytes before a read position."""

import io
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from iotctl.capture.reader import Chunk
from iotctl.errors import IotctlError
from iotctl.io.compression import TruncatedInputError, open_decompressed

MAX_TAIL_BYTES = 1 << 16


class Tail(NamedTuple):
    """The `size` and the `checksum` of the uncompressed bytes that precede a read position."""

    size: int
    checksum: int


def compute_tail(chunk: Chunk, consumed_size: int) -> Tail:
    """Return the tail of the first `consumed_size` bytes of `chunk`."""
    size = min(consumed_size, MAX_TAIL_BYTES)
    return Tail(size, zlib.crc32(chunk.data[consumed_size - size : consumed_size].data))


def is_same_capture(path: Path, offset: int, tail: Tail, known_paths: Iterable[Path]) -> bool:
    """Return whether the file `path` is the capture that has `tail` before `offset`.

    A shorter file is an incomplete copy if its compression is unfinished, or if one of the
    `known_paths` of that capture has the same bytes before the file's end.
    """
    try:
        if (actual := _read_tail(path, offset, tail.size)).size == tail.size:
            return actual == tail
        with open_decompressed(path) as file:
            end = file.seek(0, io.SEEK_END)
        size = min(end, MAX_TAIL_BYTES)
        actual = _read_tail(path, end, size)
    except TruncatedInputError:
        return True
    for known_path in known_paths:
        with suppress(OSError, IotctlError):
            if _read_tail(known_path, end, size) == actual:
                return True
    return False


def _read_tail(path: Path, offset: int, size: int) -> Tail:
    """Return the tail of at most `size` bytes before `offset` in the file `path`."""
    with open_decompressed(path) as file:
        file.seek(offset - size)
        content = file.read(size)
    return Tail(len(content), zlib.crc32(content))
