"""Temporary files, stored on disk rather than in memory."""

import os
import tempfile
from pathlib import Path
from typing import IO


def get_temporary_directory() -> str | None:
    """Return `/var/tmp`, or None for the system's default if `TMPDIR` is set.

    On a Raspberry Pi, `/tmp` may be stored in memory.
    """
    use_var_tmp = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if use_var_tmp else None


def create_temporary_directory(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    """Create a hidden directory in `parent`, or in the temporary directory for None."""
    return tempfile.TemporaryDirectory(prefix=".iotctl-", dir=parent or get_temporary_directory())


def create_temporary_file() -> IO[bytes]:
    """Create a file without a name, which disappears even if the process is killed."""
    return tempfile.TemporaryFile(dir=get_temporary_directory())
