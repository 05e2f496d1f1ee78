"""Detect changed files in a spool, and identify the capture that each one contains.

A capture is identified by its first packet. Its name, inode and size all change when a ring
buffer wraps around or a file is compressed, but that packet does not. `tail.py` distinguishes
captures that start with the same packet.
"""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from iotctl.capture.dtypes import MAX_SMALL_STEP_US
from iotctl.capture.reader import CaptureReader
from iotctl.errors import IotctlError
from iotctl.io.compression import COMPRESSION_SUFFIXES
from iotctl.io.formats import FileFormat, detect_format

OPTIONAL_COMPRESSION = f"(?:{'|'.join(map(re.escape, COMPRESSION_SUFFIXES))})?"
CAPTURE_NAME_PATTERN = re.compile(rf"\.p?cap(ng)?[0-9]*{OPTIONAL_COMPRESSION}$", re.IGNORECASE)
TABLE_NAME_PATTERN = re.compile(rf"\.(parquet|[ct]sv){OPTIONAL_COMPRESSION}$", re.IGNORECASE)

type FileSignature = list[int]  # size, modification time in nanoseconds, inode


class CaptureIdentity(NamedTuple):
    """The hash, link type and timestamp of a capture's first packet.

    If the second packet is far from that timestamp, `first_us` is the second's, so that one wrong
    timestamp does not separate a capture from its stream.
    """

    id: str
    link_type: int
    first_us: int


def get_file_signature(path: Path) -> FileSignature:
    """Return a value that changes when `path` does. It is compared for equality, never ordered."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def identify_capture(path: Path, is_required: bool) -> CaptureIdentity | None:
    """Return the identity of the capture at `path`, or None if it has no packet yet.

    A file that cannot be parsed also gives None, unless it `is_required` to be a capture or its
    name or magic number indicates one. Then the reader's error is raised.
    """
    try:
        with CaptureReader(path) as reader:
            for chunk in reader:
                if len(chunk.frames):
                    frame = chunk.frames[0]
                    link_type, time_us = int(frame["link"]), int(frame["time"])
                    packet = chunk.data[frame["start"] : frame["start"] + frame["captured"]]
                    key = b"%d %d " % (link_type, time_us) + packet.tobytes()
                    digest = hashlib.blake2b(key, digest_size=10).hexdigest()
                    next_us = int(chunk.frames["time"][:2][-1])
                    if next_us >= 0 and abs(next_us - time_us) > MAX_SMALL_STEP_US:
                        time_us = next_us
                    return CaptureIdentity(digest, link_type, max(time_us, 0))
    except IotctlError:
        has_capture_name = CAPTURE_NAME_PATTERN.search(path.name)
        if is_required or has_capture_name or detect_format(path) == FileFormat.CAPTURE:
            raise
    return None
