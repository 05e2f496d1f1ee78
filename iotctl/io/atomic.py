"""Atomic, durable writes: an output appears complete or not at all, also after a power cut."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO

from iotctl.errors import IotctlError
from iotctl.io.streams import COPY_BYTES, get_stdout
from iotctl.io.temporary import create_temporary_file

MAX_LINK_DEPTH = 40
_STANDARD_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}


def check_destination(path: Path) -> None:
    """Raise `IotctlError` if `path` is a directory, or if its parent directory does not exist."""
    if not path.parent.is_dir():
        raise IotctlError(f"cannot write {path}: the directory {path.parent} does not exist")
    if path.is_dir():
        raise IotctlError(f"cannot write {path}: it is a directory")


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, which is never replaced."""
    return path.is_fifo() or path.is_char_device() or _find_descriptor(path) is not None


def open_atomic(path: Path | None) -> AbstractContextManager[IO[bytes]]:
    """Open a file whose content reaches `path`, or stdout for None, only if the block succeeds.

    A regular file is replaced by a rename. A stream such as `/dev/stdout` is appended to.
    """
    return _buffer_for_stream(path) if path is None or is_stream(path) else _replace_file(path)


def write_atomic(path: Path | None, content: bytes) -> None:
    """Write `content` to `path`, or to stdout for None, through `open_atomic`."""
    with open_atomic(path) as file:
        file.write(content)


def open_stream(path: Path | None) -> AbstractContextManager[IO[bytes]]:
    """Open `path`, or stdout for None, for appending. Inherited descriptors stay open."""
    if path is None:
        return nullcontext(get_stdout())
    descriptor = _find_descriptor(path)
    # Opening such a path again would lose the shell's file offset, and fails for a socket.
    return path.open("ab") if descriptor is None else open(descriptor, "wb", closefd=False)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, if its permissions and file system allow it."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that `path` names or links to, as `/dev/fd/3` does, or None."""
    for _ in range(MAX_LINK_DEPTH):
        name = os.path.abspath(path)  # noqa: PTH100
        if match := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]+)", name):
            return int(match[1])
        if name in _STANDARD_DESCRIPTORS or not path.is_symlink():
            return _STANDARD_DESCRIPTORS.get(name)
        path = path.parent / path.readlink()
    return None


@contextmanager
def _buffer_for_stream(path: Path | None) -> Iterator[IO[bytes]]:
    """Yield a temporary file, and then copy it to the stream `path`, or to stdout for None."""
    with create_temporary_file() as temporary_file:
        yield temporary_file
        temporary_file.seek(0)
        with open_stream(path) as stream:
            shutil.copyfileobj(temporary_file, stream, COPY_BYTES)
            stream.flush()


@contextmanager
def _replace_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a hidden file in the directory of `path`, and then rename it to `path`."""
    check_destination(path)
    target = path.resolve()
    temporary_path = target.with_name(f".{target.name[:56]}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary_path.open("xb") as temporary_file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield temporary_file
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
        temporary_path.replace(target)
        sync_directory(target.parent)
    except OSError as error:
        if error.filename == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
