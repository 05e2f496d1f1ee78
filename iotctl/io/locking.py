"""Exclude concurrent writers from a directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def try_lock_directory(directory: Path) -> Iterator[bool]:
    """Yield whether this process obtained the lock on `directory`. A killed process releases it."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_locked = False
        else:
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)
