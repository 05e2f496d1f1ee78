"""The file of training times: one JSON object on each line.

A table is a function of its inputs and its seed, so it cannot hold a time. The file refers to
models by step id, and any number of `train` commands can append to it.
"""

import json
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from iotctl.errors import IotctlError
from iotctl.table.recipe import Step
from iotctl.table.steps.models import TrainParams


def append_timings(path: Path, timings: Iterable[tuple[Step[TrainParams], float]]) -> None:
    """Append a line to `path` for each pair of a model and its seconds in `timings`."""
    records = (
        {"id": step.id, "name": step.params["name"], "seconds": round(seconds, 3)}
        for step, seconds in timings
    )
    # One unbuffered write, so that the lines of concurrent commands do not interleave.
    with path.open("ab", buffering=0) as file:
        file.write("".join(json.dumps(record) + "\n" for record in records).encode())


def read_timings(paths: Iterable[str | PathLike[str]]) -> dict[str, float]:
    """Return the seconds of each step id in the files `paths`. An id's last line applies."""
    seconds_by_id = {}
    for path in paths:
        with Path(path).open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        record = json.loads(line)
                        seconds_by_id[record["id"]] = float(record["seconds"])
                except ValueError, KeyError, TypeError:
                    raise IotctlError(
                        f"--timings {path}: line {number} was not written by train --timings"
                    ) from None
    return seconds_by_id
