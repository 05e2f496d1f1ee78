"""Apply an exported model to captures, a spool, a live pipe or tables."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from iotctl.api.destination import Destination, Display
from iotctl.api.tables import TableSource, read_table
from iotctl.api.validation import (
    PathLike,
    check_choice,
    check_encoding,
    check_range,
    select_paths,
    to_list,
)
from iotctl.errors import UsageError
from iotctl.inference.model_path import resolve_model_path
from iotctl.io.discovery import find_files
from iotctl.io.guard import to_path
from iotctl.io.streams import STDIN, is_pipe
from iotctl.workers import Workers

if TYPE_CHECKING:
    from iotctl.detection.job import DetectionJob, RunSummary
    from iotctl.detection.output import OutputMode
    from iotctl.detection.sources import CaptureInput, TableInput
    from iotctl.inference.detector import Detector
    from iotctl.table.table import Table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionResult:
    """The counts of one `detect_attacks` call, and its rows or alerts if it had no `output`.

    Attributes:
        table: Every row with its `prediction` and `score`, unless `format` was `eve`.
        alerts: The EVE events, if `format` was `eve`. With `state`, some are provisional.
        flow_count: The flows or table rows that were read.
        packet_count: The packets that were read; 0 for tables.
        flagged_counts: The flows that were predicted to be attacks and not allowed, by class.
        alert_count: The final alerts. Provisional alerts are not counted.
        is_alert_output: Whether the output consists of alerts instead of rows.
        allowed_count: The attack flows that matched an allow rule.
        unscored_count: The flows that the model's filter excluded.
        failed_file_count: With `state`, the captures that were newly found corrupt or unreadable.
            Each is logged as an error, and the other files are processed.
        packet_notes: Messages about skipped packets and other events in the flow meter.
        was_locked: Another run held the lock on `state`, so this one read and wrote nothing.
    """

    table: Table | None = None
    alerts: list[dict[str, Any]] = field(default_factory=list)
    flow_count: int = 0
    packet_count: int = 0
    flagged_counts: dict[str, int] = field(default_factory=dict)
    alert_count: int = 0
    is_alert_output: bool = False
    allowed_count: int = 0
    unscored_count: int = 0
    failed_file_count: int = 0
    packet_notes: list[str] = field(default_factory=list)
    was_locked: bool = False


def detect_attacks(
    model: PathLike | Detector,
    inputs: TableSource,
    *,
    output: PathLike | Display | None = None,
    format: Literal["parquet", "csv", "eve"] | None = None,
    group: bool = True,
    allow: PathLike | None = None,
    encoding: str | None = None,
    metrics: PathLike | None = None,
    state: PathLike | None = None,
    flush: bool = False,
    threads: int | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
) -> DetectionResult:
    """Score flows with an exported model, and return or write the scored rows or the alerts.

    Args:
        model: `builtin`, a file from `export_model`, or the result of `load_detector`.
        inputs: Captures, table files or directories of either; or a table or polars data frame.
            A named pipe of packets is processed live if alerts are written to `output`.
        output: The file, or directory of parts, to write. Default: return the rows or alerts.
        format: `parquet` or `csv` for rows, `eve` for alerts. Default: by the extension of
            `output` (`.json` selects `eve`), otherwise rows.
        group: Produce one alert for each period of an incident, instead of one for each flow.
        allow: A file of rules. Flows that match one raise no alert.
        encoding: The text encoding of `allow` and of text tables. Default: UTF-8.
        metrics: A file to receive the counters and the drift in Prometheus's text format.
        state: A directory that records the progress, open flows and incidents, so that each call
            reads only new packets. It is updated after `output` has been written or, without
            `output`, as the last action before returning: a call that fails consumes nothing.
        flush: With `state`, close the open flows and incidents.
        threads: The thread count for a model file. Default: every available core.
        jobs: The number of local processes for independent captures or Parquet tables.
        scheduler: The address of a Dask scheduler whose workers share this machine's storage.

    Returns:
        The counts and, without `output`, the scored `table` or the `alerts`.

    Example:
        >>> capture = "examples/demo/detect.pcap.zst"
        >>> result = iotctl.detect_attacks("model.pt", capture, format="eve")
        >>> "syn-flood" in {event["alert"]["category"] for event in result.alerts}
        True
        >>> iotctl.detect_attacks("model.pt", "flows.parquet").table.to_polars().columns[-2:]
        ['prediction', 'score']
    """
    check_choice("--format", format, ("parquet", "csv", "eve"))
    check_range("--threads", threads, 1)
    check_encoding(encoding)
    workers = Workers(jobs, scheduler)
    items, paths = to_list(inputs), select_paths(inputs, "INPUT")
    has_only_paths = len(paths) == len(items)
    if not items:
        raise UsageError("the list of inputs is empty")
    allow_path = _to_absolute_path(allow, "--allow")
    state_path = None if state is None else to_path(state, "--state")
    destination = Destination(output, format, metrics)
    resolved_model = _resolve_model(model, threads, workers)
    destination.check_paths(
        [resolved_model, allow, *paths, state_path and state_path / "state.json"]
    )
    if not group and not destination.has_alerts:
        raise UsageError("--no-group applies only to alerts; add --format eve")
    if state_path:
        _check_state_options(state_path, paths if has_only_paths else None, destination, workers)
    elif flush:
        raise UsageError("--flush needs --state; without it, every flow is closed anyway")

    from iotctl.detection.job import DetectionJob
    from iotctl.detection.sources import open_input

    alert_mode: OutputMode = "incidents" if group else "flows"
    mode = alert_mode if destination.has_alerts else "rows"
    metrics_path = _to_absolute_path(metrics, "--metrics")
    job = DetectionJob(resolved_model, mode, allow_path, metrics_path, threads, encoding)
    if state_path:
        return _process_spool(job, paths, state_path, flush, destination)
    readable_items: Sequence[Path | Table] = (
        paths if has_only_paths else [read_table(items, allow_empty=True)]
    )
    source = open_input(readable_items, job.load_detector(), encoding)
    return _process_input(job, source, paths, destination, workers)


def _to_absolute_path(value: PathLike | None, flag: str) -> Path | None:
    """Convert the `value` of `flag` to a path that is also valid in a worker process."""
    return None if value is None else to_path(value, flag).absolute()


def _resolve_model(
    model: PathLike | Detector, threads: int | None, workers: Workers
) -> Path | Detector:
    """Make the path `model` absolute, or check a loaded `model` against `threads` and `workers`."""
    if isinstance(model, str | os.PathLike):
        return resolve_model_path(model).absolute()
    from iotctl.inference.detector import Detector

    if not isinstance(model, Detector):
        raise UsageError(
            f"the model has the type {type(model).__name__}; "
            "pass the path of an exported model or the result of iotctl.load_detector"
        )
    if threads is not None or not workers.is_serial:
        raise UsageError("--threads, --jobs and --scheduler need a model file, not a loaded model")
    return model


def _check_state_options(
    state: Path, inputs: Sequence[Path] | None, destination: Destination, workers: Workers
) -> None:
    """Check `state` against `inputs` (None for a table), `destination` and `workers`."""
    if state.exists() and not state.is_dir():
        raise UsageError(f"--state {state} is not a directory")
    if inputs is None:
        raise UsageError("--state reads capture files, not a table")
    if any(path == STDIN or is_pipe(path) for path in inputs):
        raise UsageError("--state reads files, not a pipe; name the directory of captures")
    if not workers.is_serial:
        raise UsageError("--state reads a spool sequentially; omit --jobs and --scheduler")
    destination.check_incremental()


def _process_spool(
    job: DetectionJob, inputs: list[Path], state: Path, flush: bool, destination: Destination
) -> DetectionResult:
    """Lock `state` and run `job` on the new packets at `inputs`, with `flush`, to `destination`."""
    from iotctl.detection.spool.directory import lock_state
    from iotctl.detection.spool.pipeline import run_spool_pipeline

    with lock_state(state) as directory:
        if directory is None:
            return DetectionResult(was_locked=True)
        job.load_detector()  # an invalid model must fail before the log file is created
        with destination.open_output(job.mode, append=True) as output:
            summary = run_spool_pipeline(
                job, inputs, directory, output, flush=flush, is_in_memory=destination.output is None
            )
    return _build_result(summary, job.mode, destination)


def _process_input(
    job: DetectionJob,
    source: CaptureInput | TableInput,
    paths: list[Path],
    destination: Destination,
    workers: Workers,
) -> DetectionResult:
    """Run `job` on `source`, which was opened from `paths`, and write to `destination`.

    Alerts on a single pipe of packets use the live pipeline. Everything else uses the batch
    pipeline, on `workers`.
    """
    from iotctl.detection.alerts.flows import find_missing_alert_columns
    from iotctl.detection.batch import run_batch_pipeline
    from iotctl.detection.live import run_live_pipeline
    from iotctl.detection.sources import CaptureInput, TableInput

    if isinstance(source, TableInput):
        # The first check saw only directory names, and it protects captures by their content.
        files = find_files(paths, compare_compressed=False)
        destination.check_paths(file.path for file in files)
        prefers_alerts = isinstance(destination.output, Display) and destination.format is None
        if prefers_alerts and find_missing_alert_columns(source.table.schema):
            job = replace(job, mode="rows")
    is_streamed = job.mode != "rows" and destination.output is not None
    if isinstance(source, CaptureInput) and is_streamed and len(paths) == 1 and is_pipe(paths[0]):
        with destination.open_output(job.mode, append=True) as output:
            summary = run_live_pipeline(job, source, output)
    else:
        with destination.open_output(job.mode) as output:
            summary = run_batch_pipeline(job, source, output, workers)
        job.write_metrics(summary)
    return _build_result(summary, job.mode, destination)


def _build_result(
    summary: RunSummary, mode: OutputMode, destination: Destination
) -> DetectionResult:
    """Log the warnings in `summary`; return its counts with the `mode` output of `destination`."""
    for warning in summary.stats.format_warnings():
        logger.warning("%s", warning)
    totals, notes = summary.counts.totals, summary.stats.format_summary()[1:]
    health_warnings = summary.stats.format_health_warnings()  # the pipeline has logged these
    return DetectionResult(
        table=destination.table,
        alerts=destination.alerts,
        flow_count=totals["flows"],
        packet_count=totals["packets"],
        flagged_counts=dict(summary.counts.flagged.most_common()),
        alert_count=summary.counts.alerts.total(),
        is_alert_output=mode != "rows",
        allowed_count=totals["allowed_flows"],
        unscored_count=totals["unscored_flows"],
        failed_file_count=totals["failed_files"],
        packet_notes=[line for line in notes if line not in health_warnings],
    )
