"""The batch pipeline: apply a model to complete captures or tables."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from iotctl.capture.dataframe import SCHEMA
from iotctl.capture.extract import FlowReader, build_flow_recipe, create_capture_task
from iotctl.capture.stats import CaptureStats
from iotctl.detection.counts import Counts
from iotctl.detection.health import SensorHealth
from iotctl.detection.job import DetectionJob, RunSummary
from iotctl.detection.ordering import iter_sorted_batches
from iotctl.detection.output import (
    OutputMode,
    OutputStage,
    create_empty_output,
    select_meter_columns,
)
from iotctl.detection.sources import CaptureInput, TableInput, open_parquet
from iotctl.inference.drift import Drift
from iotctl.io.streams import STDIN
from iotctl.table.output import Output
from iotctl.table.parts import BatchGenerator, Task, batch_by_size, run_tasks
from iotctl.table.recipe import Json, Recipe
from iotctl.table.roles import ALLOWED, ROW_ID, TWIN
from iotctl.table.steps.models import MODEL_STEPS
from iotctl.table.table import Table, cast_to_schema
from iotctl.workers import Workers


def run_batch_pipeline(
    job: DetectionJob, source: CaptureInput | TableInput, output: Output, workers: Workers
) -> RunSummary:
    """Run `job` on `source` and write to `output`. Independent inputs are spread over `workers`."""
    scorer, stats = job.create_scorer(), CaptureStats()
    input_count = len(source.streams if isinstance(source, CaptureInput) else source.parts)
    if workers.jobs > 1 and input_count > 1:
        job = replace(job, threads=job.threads or 1)
    if isinstance(source, CaptureInput):
        stats.warnings += source.warnings
        tasks = _create_capture_tasks(job, source)
    else:
        source = replace(source, table=_drop_previous_results(source.table))
        if workers.is_serial or input_count < 2:
            workers, tasks = Workers(), [_create_table_task(job, source.table)]
        else:
            tasks = list(_create_part_tasks(job, source))

    def build_recipe(task_summaries: list[Json]) -> Recipe:
        """Total the counters in `task_summaries` and return the output's recipe."""
        nonlocal stats
        for summary in task_summaries:
            stats += CaptureStats.from_json(summary["stats"])
            scorer.counts += Counts.from_json(summary["counts"])
            if scorer.drift:
                scorer.drift.add(summary["drift_rows"], np.array(summary["drift_below"]))
        if isinstance(source, CaptureInput):
            return scorer.add_detect_step(build_flow_recipe(source.settings, stats))
        return scorer.add_detect_step(source.table.recipe)

    run_tasks(tasks, build_recipe, output, workers)
    health = SensorHealth()
    health.record_interval(stats, "runs", is_last=True)
    return RunSummary.from_scorer(scorer, stats, health)


def _create_capture_tasks(job: DetectionJob, source: CaptureInput) -> list[Task]:
    """Create the tasks that run `job` on the streams of `source`."""
    streams = source.streams or [[]]
    # An incident must not span streams, so only rows can be produced for several in one task.
    groups = batch_by_size(streams, list) if job.mode == "rows" else ([one] for one in streams)
    run_task, fingerprint = partial(_run_task, job, SCHEMA), job.fingerprint
    columns = select_meter_columns(job.create_scorer(), job.mode)
    return [
        create_capture_task(group, source.settings, fingerprint, run_task, columns)
        for group in groups
    ]


def _create_table_task(job: DetectionJob, table: Table) -> Task:
    """Create one task that runs `job` on all of `table`, in the current process."""
    batches = _read_batches(job.mode, table)
    # `run_tasks` neither distributes nor resumes a task whose input is STDIN.
    return Task([STDIN], "", partial(_run_task, job, table.schema, lambda _: batches))


def _create_part_tasks(job: DetectionJob, source: TableInput) -> Iterator[Task]:
    """Yield a task that runs `job` for each Parquet table that `source` concatenates."""
    schema, first_row_id = source.table.schema, 0
    for path, row_count in source.parts:
        read_flows = partial(_read_part, job.mode, path.absolute(), schema, first_row_id)
        settings = json.dumps([job.fingerprint, str(schema), first_row_id])
        yield Task([path.absolute()], settings, partial(_run_task, job, schema, read_flows))
        first_row_id += row_count


def _run_task(job: DetectionJob, schema: pl.Schema, read_flows: FlowReader) -> BatchGenerator:
    """Yield the output of `job` for `read_flows`, whose frames have `schema`; return counters."""
    scorer, stats = job.create_scorer(), CaptureStats()
    stage = OutputStage(scorer, job.mode, lambda: stats.host_names)
    yield from stage.process_batches(read_flows(stats))
    if not scorer.counts.totals["flows"]:
        yield create_empty_output(scorer, job.mode, schema)
    yield from stage.close_incidents()
    drift = scorer.drift or Drift({})
    return {
        "stats": stats.to_summary(),
        "counts": scorer.counts.to_json(),
        "drift_rows": drift.rows,
        "drift_below": drift.below,
    }


def _read_part(
    mode: OutputMode, path: Path, schema: pl.Schema, first_row_id: int, _: CaptureStats
) -> Iterator[pl.DataFrame]:
    """Yield the table at `path`, sorted for `mode`, as it appears in the concatenated input.

    The rows get the common `schema`, and ids that start at `first_row_id`.
    """
    for batch in _read_batches(mode, open_parquet(path)):
        row_ids = pl.int_range(first_row_id, first_row_id + len(batch), eager=True).alias(ROW_ID)
        yield cast_to_schema(batch.with_columns(row_ids), schema)
        first_row_id += len(batch)


def _read_batches(mode: OutputMode, table: Table) -> Iterator[pl.DataFrame]:
    """Return the rows of `table`: in their stored order, or by start time for an alert `mode`."""
    return table.iter_batches() if mode == "rows" else iter_sorted_batches(table)


def _drop_previous_results(table: Table) -> Table:
    """Drop the columns of `table` that describe an earlier model, split or set of allow rules."""
    model_steps = table.recipe.find_steps(*MODEL_STEPS)
    probability_columns = [name for step in model_steps for name in step.params["columns"]]
    return table.drop([TWIN, ALLOWED, *probability_columns])
