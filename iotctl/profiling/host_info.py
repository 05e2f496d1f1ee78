"""Identify the machine that a measurement runs on."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

BOARD_NAME_PATH = Path("/proc/device-tree/model")


def get_host_info() -> dict[str, object]:
    """Return this machine's board or CPU name, its architecture and its core count."""
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    with suppress(OSError):
        name = BOARD_NAME_PATH.read_text().rstrip("\0")
    return {"name": name, "architecture": platform.machine(), "cores": os.cpu_count()}
