"""Time whole processes and print the figures as a Markdown table."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Inputs are made once and kept here.
WORK_DIRECTORY = Path(os.environ.get("BENCH_DIR", ROOT / "build" / "bench"))


@dataclass(frozen=True)
class Cost:
    """The wall time, CPU time, largest process's peak memory and output of one command."""

    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str


def measure_command(command_line: str, repeats: int = 1, one_core: bool = False) -> Cost:
    """Return the fastest of `repeats` runs of `command_line`, pinned to a core if `one_core`.

    In the command line, `iotctl` and `python` are those of this environment.
    """
    return min(
        (_run_once(command_line, one_core) for _ in range(repeats)), key=lambda cost: cost.seconds
    )


def _run_once(command_line: str, one_core: bool) -> Cost:
    """Run `command_line` in bash, pinned to a core if `one_core`; exit if it fails."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    affinity_prefix = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if one_core else []
    with tempfile.NamedTemporaryFile("r") as usage:
        # GNU time, because a child forked from here would count this process's memory.
        timed = [
            "time",
            "-o",
            usage.name,
            "-f",
            "%U %S %M",
            "bash",
            "-o",
            "pipefail",
            "-c",
            command_line,
        ]
        start = time.perf_counter()
        process = subprocess.run(
            [*affinity_prefix, *timed],
            env={**os.environ, "PATH": path},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        if process.returncode:
            sys.exit(f"failed: {command_line}\n{process.stderr}")
        user, system, kilobytes = map(float, usage.read().split())
    return Cost(seconds, user + system, kilobytes / 1024, process.stdout)


def create_work_directory(name: str) -> Path:
    """Create and return the directory `name` below WORK_DIRECTORY."""
    directory = WORK_DIRECTORY / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header`, and then each of `rows` as soon as it is available."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print()
