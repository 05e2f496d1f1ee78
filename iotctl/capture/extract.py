"""Write the flows of several streams of captures as one table."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from iotctl.capture.columns import FEATURES
from iotctl.capture.dataframe import SCHEMA
from iotctl.capture.reader import get_capture_name
from iotctl.capture.settings import MeterSettings
from iotctl.capture.stats import CaptureStats
from iotctl.capture.streams import read_streams
from iotctl.errors import IotctlError, format_list
from iotctl.io.streams import is_regular_file, resolve_path
from iotctl.table.output import Output
from iotctl.table.parts import BatchGenerator, Task, batch_by_size, run_tasks
from iotctl.table.recipe import Json, Recipe
from iotctl.table.steps.capture import EXTRACT_STEP, CaptureFileJson, ExtractParams
from iotctl.workers import Workers

SAMPLE_BYTES = 1 << 20

# Yields batches of flows, and adds the counts of their packets to its argument.
FlowReader = Callable[[CaptureStats], Iterable[pl.DataFrame]]


def describe_capture(path: Path) -> CaptureFileJson:
    """Return the identity of the file `path`. Hashing all of it would slow extraction."""
    with path.open("rb") as file:
        size, digest = path.stat().st_size, hashlib.sha256(file.read(SAMPLE_BYTES))
        file.seek(max(size - SAMPLE_BYTES, file.tell()))
        digest.update(file.read(SAMPLE_BYTES))
    name = get_capture_name(Path(path.name))
    return CaptureFileJson(name=name, bytes=size, sampled_sha256=digest.hexdigest())


def build_flow_recipe(
    settings: MeterSettings, stats: CaptureStats, paths: Sequence[Path] = ()
) -> Recipe:
    """Return the recipe of flows that were metered from `paths` with `settings` and `stats`."""
    params = ExtractParams(settings=settings.to_json(), packets=stats.to_json())
    if paths and all(map(is_regular_file, paths)):
        params["inputs"] = [describe_capture(path) for path in paths]
    return Recipe(features=tuple(column.name for column in FEATURES)).add_step(EXTRACT_STEP, params)


def write_flows(
    streams: Sequence[Sequence[Path]], settings: MeterSettings, output: Output, workers: Workers
) -> CaptureStats:
    """Meter `streams` with `settings` on `workers`, and write their flows to `output` in order."""
    tasks = [
        create_capture_task(
            group, settings, settings.to_json(), _generate_batches, is_pipelined=True
        )
        for group in batch_by_size(streams, list)
    ]
    paths = [path for stream in streams for path in stream]
    numeric_columns = {name for name, dtype in SCHEMA.items() if dtype != pl.String}
    output = replace(output, required_columns=numeric_columns)
    summaries = run_tasks(
        tasks, lambda parts: build_flow_recipe(settings, _sum_stats(parts), paths), output, workers
    )
    return _sum_stats(summaries)


def create_capture_task(
    streams: Sequence[Sequence[Path]],
    settings: MeterSettings,
    key: object,
    run: Callable[[FlowReader], BatchGenerator],
    columns: Collection[str] | None = None,
    is_pipelined: bool = False,
) -> Task:
    """Return a task that passes `run` a reader of the flows of `streams`, metered with `settings`.

    `key` identifies everything other than the files that determines the task's rows. `columns` and
    `is_pipelined` are passed to `read_streams`.
    """
    base = Path.cwd()
    read_flows = partial(
        read_streams, streams, settings, base=base, columns=columns, is_pipelined=is_pipelined
    )
    return Task(
        files=[resolve_path(path, base) for stream in streams for path in stream],
        settings=json.dumps([key, streams], default=str),
        run=partial(run, read_flows),
    )


def _generate_batches(read_flows: FlowReader) -> BatchGenerator:
    """Yield the batches of `read_flows`, or one empty batch, and return the packet counts."""
    stats = CaptureStats()
    yield from read_flows(stats)
    if not stats.flows:
        yield pl.DataFrame(schema=SCHEMA)
    return stats.to_summary()


def _sum_stats(summaries: Sequence[Json]) -> CaptureStats:
    """Add up the tasks' `summaries`. Raise `IotctlError` if no capture was read."""
    total = CaptureStats()
    for summary in summaries:
        total += CaptureStats.from_json(summary)
    if not total.captures:
        raise IotctlError(f"there is no capture to read: {format_list(total.warnings, 3)}")
    return total
