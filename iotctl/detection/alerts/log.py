"""Write lines to an alert log, and make them durable."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from iotctl.io.atomic import is_stream, open_atomic, open_stream


class AlertLog:
    """Writes lines without buffering, so that they survive a later failure of the run."""

    def __init__(self, file: IO[bytes], appended_path: Path | None = None) -> None:
        """Write to `file`, which may be a regular file, a pipe or a terminal.

        If `file` appends to `appended_path`, that path is reopened after logrotate has renamed it.
        """
        self._file, self._appended_path = file, appended_path
        self._descriptor = _get_regular_file_descriptor(file)
        self._has_written = False

    def write_lines(self, lines: Iterable[str]) -> None:
        """Write and flush `lines`, each followed by a newline."""
        if text := "".join(f"{line}\n" for line in lines):
            self._reopen_rotated_file()
            if not self._has_written and self._has_partial_line():
                text = "\n" + text
            self._has_written = True
            # An unbuffered file reports a full disk as a short write, and raises on the next one.
            remaining = memoryview(text.encode())
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
            self._file.flush()

    def fsync(self) -> None:
        """Make the written lines durable. Call this before committing the state."""
        if self._has_written and self._descriptor is not None:
            os.fsync(self._descriptor)

    def _reopen_rotated_file(self) -> None:
        """If the appended path no longer names the open file, redirect the descriptor to it."""
        if self._appended_path is None or self._descriptor is None:
            return
        with suppress(FileNotFoundError):
            if os.path.samestat(self._appended_path.stat(), os.fstat(self._descriptor)):
                return
        self.fsync()
        with self._appended_path.open("ab") as file:
            os.dup2(file.fileno(), self._descriptor, inheritable=False)

    def _has_partial_line(self) -> bool:
        """Return True if the file does not end in a newline, as after a write to a full disk."""
        if self._descriptor is None or not (size := os.fstat(self._descriptor).st_size):
            return False
        with suppress(OSError), Path(f"/dev/fd/{self._descriptor}").open("rb") as log:
            return os.pread(log.fileno(), 1, size - 1) != b"\n"
        return False


@contextmanager
def open_alert_log(path: Path | None, append: bool) -> Iterator[AlertLog]:
    """Open `path`, or standard output for None. Unless `append`, replace the file atomically."""
    is_appended = append or path is None or is_stream(path)
    with open_stream(path) if is_appended else open_atomic(path) as file:
        yield AlertLog(file, path if append and path and not is_stream(path) else None)


def _get_regular_file_descriptor(file: IO[bytes]) -> int | None:
    """Return the descriptor of `file` if it is a regular file, otherwise None."""
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file.fileno()
    return None
