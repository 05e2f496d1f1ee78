"""Strict decoding of text files."""

import codecs
import io
from typing import IO, TYPE_CHECKING

from iotctl.errors import IotctlError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

UTF8 = "utf-8"
BOM = "\ufeff"
CHUNK_BYTES = 1 << 20


class DecodingError(IotctlError):
    """A file contains bytes that are invalid in its encoding."""

    @staticmethod
    def from_error(
        error: UnicodeError, encoding: str | None, file_name: str, line_count: int
    ) -> DecodingError:
        """Describe `error`, raised for data that follows `line_count` lines of `file_name`.

        `encoding` is None if the command has no `--encoding`, which the message then omits.
        """
        if isinstance(error, UnicodeDecodeError):
            valid_text = error.object[: error.start].decode(encoding or UTF8, "ignore")
            line_count += valid_text.count("\n") or valid_text.count("\r")
        advice = "give the file's --encoding, such as cp1252 or utf-16, or " if encoding else ""
        return DecodingError(
            f"{file_name}, line {line_count + 1}: the text is not {(encoding or UTF8).upper()}; "
            f"{advice}save the file as UTF-8"
        )


def decode_text(data: bytes, encoding: str | None, file_name: str, line_count: int = 0) -> str:
    """Decode `data`, or raise the error of `DecodingError.from_error` for the other arguments."""
    try:
        return data.decode(encoding or UTF8)
    except UnicodeError as error:
        raise DecodingError.from_error(error, encoding, file_name, line_count) from None


class TranscodingStream(io.RawIOBase):
    """A stream of UTF-8 that reads from a stream in another encoding."""

    def __init__(self, stream: IO[bytes], encoding: str, file_name: str) -> None:
        """Read `stream`, the content of `file_name`, as `encoding`."""
        self._stream, self._encoding, self._file_name = stream, encoding, file_name
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._pending = io.BytesIO()
        self._line_count = 0

    def readable(self) -> bool:
        """Return True."""
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        """Copy the next bytes of UTF-8 into `buffer`, and return their count."""
        while not (byte_count := self._pending.readinto(buffer)):
            chunk = self._stream.read(CHUNK_BYTES)
            try:
                text = self._decoder.decode(chunk, final=not chunk)
                self._pending = io.BytesIO(text.encode())
            except UnicodeError as error:
                raise DecodingError.from_error(
                    error, self._encoding, self._file_name, self._line_count
                ) from None
            self._line_count += text.count("\n")
            if not chunk and not text:
                break
        return byte_count
