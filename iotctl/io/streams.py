"""The standard streams and other pipes.

The command line installs the standard streams for the duration of a command. Without them, as in
a call of the Python API, the path `-` is an error.
"""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from iotctl.errors import UsageError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

STDIN = Path("-")
COPY_BYTES = 1 << 20


@dataclass
class _StandardStreams:
    """The binary streams of the running command."""

    stdin: io.BufferedReader | None = None
    stdout: IO[bytes] | None = None


# Not a context variable, because the command's threads must see the same streams.
_installed = _StandardStreams()
# Named pipes that `unread_bytes` keeps open for the next `open_binary`.
_open_pipes: dict[Path, io.BufferedReader] = {}


@contextmanager
def install_streams(stdin: IO[bytes], stdout: IO[bytes]) -> Iterator[None]:
    """Make the buffered streams `stdin` and `stdout` available to all layers inside the block."""
    previous = _installed.stdin, _installed.stdout
    _installed.stdin, _installed.stdout = cast("io.BufferedReader", stdin), stdout
    try:
        yield
    finally:
        _installed.stdin, _installed.stdout = previous
        while _open_pipes:
            _open_pipes.popitem()[1].close()


def get_stdin() -> io.BufferedReader:
    """Return standard input. Raise `UsageError` if it is not installed or is a terminal."""
    if _installed.stdin is None:
        raise UsageError("'-' means standard input only on the command line; pass a file's path")
    if _installed.stdin.isatty():
        raise UsageError("no input: name a file, or pipe one in")
    return _installed.stdin


def get_stdout() -> IO[bytes]:
    """Return standard output. Raise `UsageError` if it is not installed."""
    if _installed.stdout is None:
        raise UsageError("'-' means standard output only on the command line; pass a file's path")
    return _installed.stdout


def get_display_name(path: Path) -> str:
    """Return the name that messages use for the input `path`."""
    return "standard input" if path == STDIN else str(path)


def resolve_path(path: Path, base: Path) -> Path:
    """Return `path` as seen from the directory `base`. `STDIN` is returned unchanged."""
    return path if path == STDIN else base / path


def stat_input(path: Path) -> os.stat_result:
    """Return the status of the file `path`, or of standard input for `STDIN`."""
    return os.fstat(get_stdin().fileno()) if path == STDIN else path.stat()


def is_pipe(path: Path) -> bool:
    """Return whether `path`, which may be `STDIN`, is a pipe or a socket."""
    with suppress(OSError):
        mode = stat_input(path).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return False


def is_regular_file(path: Path) -> bool:
    """Return whether `path` names a file that can be opened more than once."""
    return path != STDIN and path.is_file()


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Open `path`, which may be `STDIN`, without decompressing it. Standard input stays open."""
    if path == STDIN:
        yield get_stdin()
    else:
        with acquire_stream(path) as stream:
            yield stream


def acquire_stream(path: Path) -> io.BufferedReader:
    """Return the open stream of `path`, for a caller that passes it back to `unread_bytes`."""
    if path == STDIN:
        return get_stdin()
    return _open_pipes.pop(path) if path in _open_pipes else path.open("rb")


def unread_bytes(path: Path, data: bytes, stream: io.BufferedReader) -> None:
    """Make the next `open_binary(path)` return `data`, followed by the rest of `stream`."""
    if data:
        stream = prepend_bytes(data, stream, close_stream=path != STDIN)
    if path == STDIN:
        _installed.stdin = stream
    else:
        _open_pipes[path] = stream


def prepend_bytes(
    prefix: bytes, stream: io.BufferedReader, *, close_stream: bool = False
) -> io.BufferedReader:
    """Return a reader of `prefix` and then `stream`, which it closes only if `close_stream`."""
    return io.BufferedReader(_PrefixedStream(prefix, stream, close_stream))


class _PrefixedStream(io.RawIOBase):
    """The raw stream behind `prepend_bytes`."""

    def __init__(self, prefix: bytes, stream: io.BufferedReader, close_stream: bool) -> None:
        """Store the arguments of `prepend_bytes`."""
        self._prefix, self._stream, self._close_stream = io.BytesIO(prefix), stream, close_stream

    def readable(self) -> bool:
        """Return True."""
        return True

    def fileno(self) -> int:
        """Return the file descriptor of the underlying stream."""
        return self._stream.fileno()

    def readinto(self, buffer: WriteableBuffer) -> int:
        """Copy the available bytes into `buffer`, and block only if there are none."""
        return self._prefix.readinto(buffer) or read_available(self._stream, buffer)

    def close(self) -> None:
        """Close this stream, and the underlying one if it was asked for."""
        if self._close_stream:
            self._stream.close()
        super().close()


def read_available(stream: io.BufferedIOBase, buffer: WriteableBuffer) -> int:
    """Copy the available bytes of `stream` into `buffer`, and return their count.

    `readinto1` would not do: it can block on a pipe although it already has buffered bytes.
    """
    view = memoryview(buffer).cast("B")
    data = stream.read1(len(view))
    view[: len(data)] = data
    return len(data)
