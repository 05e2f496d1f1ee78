"""Detect the format of an input from its content, after decompression."""

import io
import re
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING

from iotctl.io.compression import CorruptInputError, TruncatedInputError, decompress_stream
from iotctl.io.streams import acquire_stream, is_regular_file, read_available, unread_bytes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# No capture tool uses this snap length, so it marks the files that `simulate` writes.
SIMULATED_SNAP_LENGTH = 262_143
# A pipe is read only this far, because a live capture may pause after its 24-byte header.
HEADER_BYTES = 24


class FileFormat(Enum):
    """A file format. Each value completes the sentence "the file is ..." in a message."""

    CAPTURE = "a packet capture"
    PARQUET = "a Parquet table"
    ZIP = "a zip archive"  # also the container of a TorchScript model
    ONNX = "an ONNX model"
    ARCHIVE = "a 7z or RAR archive"
    LFS_POINTER = "a Git LFS pointer"
    TEXT = "text"
    EMPTY = "empty"
    UNKNOWN = "in an unknown format"


MODEL_FORMATS = (FileFormat.ZIP, FileFormat.ONNX)
_MAGIC_PATTERNS = {
    # pcapng; then pcap in microseconds, in nanoseconds and with extended records, in both orders.
    FileFormat.CAPTURE: (
        rb"\n\r\r\n|\xa1\xb2(\xc3\xd4|\x3c\x4d|\xcd\x34)|(\xd4\xc3|\x4d\x3c|\x34\xcd)\xb2\xa1"
    ),
    FileFormat.PARQUET: rb"PAR1",
    FileFormat.ZIP: rb"PK\x03\x04",
    FileFormat.ONNX: rb"\x08",  # the protobuf tag of `ir_version`
    FileFormat.ARCHIVE: rb"7z\xbc\xaf|Rar!\x1a",
    FileFormat.LFS_POINTER: rb"version https://git-lfs",
    FileFormat.EMPTY: rb"\Z",
    # A UTF-16 byte order mark, or no control character other than white space.
    FileFormat.TEXT: rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x1f]+\Z",
}


def classify_header(header: bytes) -> FileFormat:
    """Return the format of the uncompressed content that starts with `header`."""
    header = header[:HEADER_BYTES]
    matches = (format for format, magic in _MAGIC_PATTERNS.items() if re.match(magic, header))
    return next(matches, FileFormat.UNKNOWN)


def detect_format(path: Path) -> FileFormat:
    """Return the format of the file, pipe or `STDIN` at `path`, after decompression.

    No input is consumed, provided that a pipe is next opened with `open_binary` or
    `open_decompressed`. A compressed file whose start cannot be decoded is `UNKNOWN`.
    """
    if is_regular_file(path):
        with path.open("rb") as file:
            return _read_format(file)
    stream = acquire_stream(path)
    recorder = _RecordingStream(stream)
    try:
        return _read_format(io.BufferedReader(recorder))
    finally:
        unread_bytes(path, bytes(recorder.data), stream)


def _read_format(stream: io.BufferedReader) -> FileFormat:
    """Read the start of `stream`, and return its format."""
    header = b""
    try:
        content = decompress_stream(stream, "")
        while data := content.read1(HEADER_BYTES - len(header)):
            header += data
    except TruncatedInputError, CorruptInputError:
        if not header:
            return FileFormat.UNKNOWN
    return classify_header(header)


class _RecordingStream(io.RawIOBase):
    """Keeps in `data` all bytes that are read through it."""

    def __init__(self, stream: io.BufferedReader) -> None:
        """Read from `stream`."""
        self._stream, self.data = stream, bytearray()

    def readable(self) -> bool:
        """Return True."""
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        """Copy the available bytes into `buffer` and into `data`, and return their count."""
        count = read_available(self._stream, buffer)
        self.data += memoryview(buffer)[:count]
        return count


def is_simulated_capture(path: Path) -> bool:
    """Return whether the file at `path` is a capture that `simulate` wrote, and can write again."""
    with path.open("rb") as file:
        return file.read(20)[16:] == SIMULATED_SNAP_LENGTH.to_bytes(4, "little")
