"""Streaming decompression of gzip, zstd, xz and bzip2, from files and from pipes."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from iotctl.errors import IotctlError
from iotctl.io.streams import get_display_name, open_binary, prepend_bytes, read_available

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

COMPRESSION_SUFFIXES = (".gz", ".zst", ".xz", ".bz2")
MAGIC_BYTES = 6
# The keys are modules of the standard library's package `compression`.
_MAGIC_PATTERNS = {
    "gzip": rb"\x1f(\x8b|\Z)",
    # The second form is the skippable frame that pzstd writes first.
    "zstd": rb"\x28\xb5(\x2f\xfd|\x2f?\Z)|[\x50-\x5f]\x2a\x4d\x18",
    "lzma": rb"\xfd7zXZ\x00",
    "bz2": rb"BZh[1-9](1A|\x17r)",
}


class TruncatedInputError(IotctlError, EOFError):
    """A compressed input ends before its end-of-stream marker."""


class CorruptInputError(IotctlError):
    """A compressed input cannot be decoded."""


def detect_compression(header: bytes) -> str | None:
    """Return the codec of a file whose first `MAGIC_BYTES` bytes are in `header`, or None."""
    matches = (codec for codec, magic in _MAGIC_PATTERNS.items() if re.match(magic, header))
    return next(matches, None)


def is_compressed(path: Path) -> bool:
    """Return whether the regular file `path` is compressed."""
    with path.open("rb") as file:
        return detect_compression(file.read(MAGIC_BYTES)) is not None


@contextmanager
def open_decompressed(path: Path, name: str | None = None) -> Iterator[io.BufferedReader]:
    """Open the file, pipe or `STDIN` at `path` through `decompress_stream`.

    `name` replaces the path in error messages.
    """
    with open_binary(path) as stream:
        yield decompress_stream(stream, name or get_display_name(path))


def decompress_stream(source: IO[bytes], name: str) -> io.BufferedReader:
    """Return the decompressed content of the buffered stream `source`, or `source` if it is plain.

    On a pipe, `read1` returns as soon as any content can be decoded. Reads raise
    `TruncatedInputError` after the last decodable byte, or `CorruptInputError`; both messages
    start with `name`. The caller closes `source`.
    """
    stream = cast("io.BufferedReader", source)
    header = stream.peek(MAGIC_BYTES)[:MAGIC_BYTES]
    if 0 < len(header) < MAGIC_BYTES:  # `peek` guarantees only one byte
        header = stream.read(MAGIC_BYTES)
        if stream.seekable():
            stream.seek(-len(header), io.SEEK_CUR)
        else:
            stream = prepend_bytes(header, stream)
    codec = detect_compression(header)
    return io.BufferedReader(_DecompressedStream(stream, codec, name)) if codec else stream


class _PipeReader:
    """Gives a decompressor the bytes that have arrived, so that it does not wait for a block."""

    def __init__(self, pipe: io.BufferedReader) -> None:
        """Read from `pipe`."""
        self._pipe = pipe

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes. Small reads are header fields, which must be complete."""
        return self._pipe.read(size) if size <= MAGIC_BYTES else self._pipe.read1(size)


class _DecompressedStream(io.RawIOBase):
    """The raw stream behind `decompress_stream`, which gives all codecs the same errors."""

    def __init__(self, source: io.BufferedReader, codec: str, name: str) -> None:
        """Decode `source` with the module `codec`. `name` is used in error messages."""
        self._source, self._name, self._is_seekable = source, name, source.seekable()
        self._decoder: io.BufferedIOBase = import_module(f"compression.{codec}").open(
            source if self._is_seekable else _PipeReader(source)
        )

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return whether the source is seekable."""
        return self._is_seekable

    def fileno(self) -> int:
        """Return the file descriptor of the compressed source."""
        return self._source.fileno()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to the decompressed position `offset` from `whence`, by decoding up to it."""
        if not self._is_seekable:
            raise io.UnsupportedOperation(f"{self._name} is a pipe, which cannot seek")
        with self._translate_errors():
            return self._decoder.seek(offset, whence)

    def readinto(self, buffer: WriteableBuffer) -> int:
        """Decode the next bytes into `buffer`, and return their count."""
        with self._translate_errors():
            if self._is_seekable:
                return self._decoder.readinto1(buffer)  # saves a copy
            return read_available(self._decoder, buffer)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the codec's exceptions to `TruncatedInputError` and `CorruptInputError`."""
        try:
            yield
        except EOFError as error:
            raise TruncatedInputError(
                f"{self._name} is truncated: its compressed data ends early; fetch it again"
            ) from error
        except Exception as error:
            # The codecs' errors have no common base class, and bzip2 raises a bare `OSError`.
            if isinstance(error, IotctlError | MemoryError) or getattr(error, "errno", None):
                raise
            raise CorruptInputError(
                f"{self._name} is corrupt: it does not decompress ({error}); fetch it again"
            ) from error
