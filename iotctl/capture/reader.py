"""Read a capture, compressed or not, one buffer at a time."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from iotctl.capture.dtypes import CURSOR, FRAME, MAX_RECORD_BYTES, ScanStatus
from iotctl.capture.headers import CorruptCaptureError, Position, has_magic, parse_header
from iotctl.capture.loader import METER_KERNEL
from iotctl.errors import IotctlError
from iotctl.io.compression import TruncatedInputError, open_decompressed
from iotctl.io.formats import FileFormat, classify_header, detect_format
from iotctl.io.streams import STDIN, read_available

READ_BYTES = 1 << 19  # small enough to stay in the CPU cache until the kernel has metered it
MIN_RECORD_BYTES = 16
ENHANCED_PACKET = 6
_SCAN_ERRORS = {
    ScanStatus.BAD_LENGTH: f"a record's length is invalid, or over {MAX_RECORD_BYTES >> 20} MiB",
    ScanStatus.BAD_INTERFACE: "a packet refers to an interface that was never declared",
}
# Advice for the formats that users mistake for a capture.
_FORMAT_HINTS = {
    FileFormat.PARQUET: "it needs no extraction",
    FileFormat.ZIP: "unpack it first",
    FileFormat.ARCHIVE: "unpack it first",
    FileFormat.LFS_POINTER: "run git lfs pull",
}


class Chunk(NamedTuple):
    """Packets of the file `capture`: `frames` index into `data`, valid until the next read."""

    capture: str
    data: NDArray[np.uint8]
    frames: NDArray[np.void]


def get_capture_name(path: Path) -> str:
    """Return the value of the column `capture` for the file `path`."""
    return "stdin" if path == STDIN else os.fsencode(path).decode(errors="backslashreplace")


def is_capture(path: Path) -> bool:
    """Return True if the content of the file `path` starts with a complete magic number."""
    return detect_format(path) == FileFormat.CAPTURE


class CaptureReader:
    """A context manager and iterator that yields one `Chunk` for each read of `path`.

    `path` may be `STDIN`, `position` resumes a file, and `name` replaces the path in rows and
    messages. After each chunk, `position` is the start of the next record. After the last,
    `is_truncated` says whether the capture ends inside a record.
    """

    def __init__(
        self, path: Path, position: Position | None = None, name: str | None = None
    ) -> None:
        self.path, self.name = path, name or get_capture_name(path)
        self.position = position or Position()
        self.is_truncated = False
        self._exit_stack = ExitStack()
        self._cursors = np.zeros(1, CURSOR)
        self._frames = np.empty(READ_BYTES // MIN_RECORD_BYTES + 2, FRAME)

    def __enter__(self) -> Self:
        self._file = self._exit_stack.enter_context(open_decompressed(self.path, self.name))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def fileno(self) -> int:
        """Return the file descriptor, for `select`."""
        return self._file.fileno()

    def __iter__(self) -> Iterator[Chunk]:
        try:
            yield from self._iter_chunks(self._file)
        except TruncatedInputError:
            self.is_truncated = True
        except CorruptCaptureError as error:
            raise IotctlError(
                f"{self.name} is corrupt at offset {self.position.offset}: {error}; "
                "editcap can copy the packets before it"
            ) from None

    def _iter_chunks(self, file: io.BufferedReader) -> Iterator[Chunk]:
        """Read the decompressed `file` from `position`. An error follows the packets before it."""
        if self.position.offset:
            file.seek(self.position.offset)
            self._apply_position(self.position)
        buffer = np.empty(2 * READ_BYTES, np.uint8)
        # This empties the file's own buffer, after which `readinto1` does not wait for more bytes.
        buffered_size, read_size = 0, read_available(file, buffer[:READ_BYTES].data)
        while read_size:
            buffered_size += read_size
            start_offset, scan_error = self.position.offset, None
            try:
                self._scan_buffer(buffer[:buffered_size])
            except CorruptCaptureError as error:
                scan_error = error
            frames = self._frames[: self._cursors["frame_count"][0]]
            yield Chunk(self.name, buffer[:buffered_size], frames)
            if scan_error:
                raise scan_error
            if consumed_size := self.position.offset - start_offset:
                buffered_size -= consumed_size
                buffer[:buffered_size] = buffer[consumed_size : consumed_size + buffered_size]
            if buffered_size + READ_BYTES > len(buffer):
                buffer = np.concatenate([buffer, np.empty_like(buffer)])
            read_size = file.readinto1(buffer[buffered_size : buffered_size + READ_BYTES].data)
        self._check_remainder(buffer[:buffered_size].tobytes())

    def _scan_buffer(self, data: NDArray[np.uint8]) -> None:
        """Locate the complete records in `data`, which starts at `position`, and advance it."""
        cursor, start_offset = self._cursors[0], self.position.offset
        cursor["frame_count"] = 0
        if not start_offset:
            self._check_magic(data[:32].tobytes())
        while True:
            if self.position.offset:
                cursor["offset"] = self.position.offset - start_offset
                status = ScanStatus(
                    METER_KERNEL.call_function("scan_records", self._cursors, data, self._frames)
                )
                self.position = replace(self.position, offset=start_offset + int(cursor["offset"]))
                if status in _SCAN_ERRORS:
                    raise CorruptCaptureError(_SCAN_ERRORS[status])
                if status == ScanStatus.NEEDS_BYTES:
                    return
            position = parse_header(self.position, data[self.position.offset - start_offset :].data)
            if position is None:
                return
            self._apply_position(position, known_count=len(self.position.interfaces))

    def _check_magic(self, header: bytes) -> None:
        """Raise `IotctlError` unless a capture can start with `header`."""
        if has_magic(header):
            return
        file_format = classify_header(header)
        hint = "convert other formats with editcap"
        if file_format in _FORMAT_HINTS:
            hint = f"it is {file_format.value}, so {_FORMAT_HINTS[file_format]}"
        raise IotctlError(f"{self.name} is not a pcap or pcapng capture; {hint}")

    def _apply_position(self, position: Position, known_count: int = 0) -> None:
        """Copy `position` to the kernel's cursor, which has its first `known_count` interfaces."""
        self.position, cursor = position, self._cursors[0]
        cursor["is_pcapng"] = position.is_pcapng
        cursor["is_big_endian"] = position.byte_order == ">"
        cursor["record_header_size"] = position.record_header_size
        cursor["interface_count"] = len(position.interfaces)
        for index in range(known_count, len(position.interfaces)):
            cursor["interfaces"][index] = tuple(position.interfaces[index])

    def _check_remainder(self, remainder: bytes) -> None:
        """Classify the `remainder` after the last record as truncated, or raise if corrupt."""
        self.is_truncated = bool(remainder)
        byte_order = self.position.byte_order
        if self.position.offset and not self.position.is_pcapng and len(remainder) >= 16:
            captured, length = struct.unpack_from(f"{byte_order}II", remainder, 8)
            if captured > length:
                raise CorruptCaptureError(_SCAN_ERRORS[ScanStatus.BAD_LENGTH])
        elif self.position.is_pcapng and len(remainder) >= 28:
            # A block ends with its length. If such a word is present, the block is complete and
            # its leading length is corrupt.
            words = np.frombuffer(remainder, f"{byte_order}u4", len(remainder) // 4)
            is_trailer = words == 4 * np.arange(1, len(words) + 1)
            if words[0] == ENHANCED_PACKET and is_trailer[7 + words[5] // 4 :].any():
                raise CorruptCaptureError(_SCAN_ERRORS[ScanStatus.BAD_LENGTH])
