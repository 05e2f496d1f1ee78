"""Export a trained model, and load, calibrate or profile the exported file."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from iotctl.api.reporting import Conditions, ReportPaths, ReportRequest, ReportResult
from iotctl.api.tables import TableSource, read_table
from iotctl.api.validation import (
    PathLike,
    check_choice,
    check_range,
    to_list,
    to_strings,
)
from iotctl.errors import UsageError
from iotctl.inference.model_path import resolve_model_path
from iotctl.io.atomic import check_destination, write_atomic
from iotctl.io.guard import check_outputs, to_path
from iotctl.io.streams import STDIN, get_display_name, get_stdout

if TYPE_CHECKING:
    from iotctl.inference.calibration import Calibration
    from iotctl.inference.detector import Detector
    from iotctl.table.table import Table

ExportFormat = Literal["torchscript", "onnx"]

FORMAT_BY_SUFFIX: dict[str, ExportFormat] = {".pt": "torchscript", ".onnx": "onnx"}
DEFAULT_FORMAT: ExportFormat = "torchscript"
DEFAULT_CALIBRATION_FPR = 0.001
DEFAULT_PROFILE_RUNS = 12
DEFAULT_PROFILE_THREADS = 1
DEFAULT_PROFILE_SECONDS = 2.0
DEFAULT_POWER_LOG_SECONDS = 10.0  # a shunt meter may give a reading only every 2 s
MEGABYTES_BY_UNIT = {"K": 1 / 1024, "M": 1, "G": 1024}

logger = logging.getLogger(__name__)


def export_model(
    table: TableSource,
    path: PathLike,
    *,
    format: ExportFormat | None = None,
    float: bool = False,
) -> None:
    """Write the final model of a table as one TorchScript or ONNX file, with int8 weights.

    At least 99.5% of the file's predictions on validation rows equal the float model's. Layers
    whose quantization would prevent that stay in float32.

    Args:
        table: A table from `train_models` or `combine_models`.
        path: The file to write.
        format: Default: `onnx` if `path` ends in .onnx, else `torchscript`.
        float: Keep every weight in float32.

    Example:
        >>> iotctl.export_model("scored.parquet", "model.onnx")
    """
    check_choice("--format", format, FORMAT_BY_SUFFIX.values())
    output_path = _check_model_output(path, to_list(table))

    from iotctl.export.exporter import build_model_file
    from iotctl.table.steps.preparation import IMPUTE_STEP

    format = format or FORMAT_BY_SUFFIX.get(Path(path).suffix.lower(), DEFAULT_FORMAT)
    model_file = build_model_file(read_table(table), format, quantize=not float)
    write_atomic(output_path, model_file.content)
    statistics = model_file.manifest.facts
    logger.info(
        "%s: %s; weights %s before, %s after (%d layers in int8, %d kept in float)",
        output_path or "stdout",
        _format_size(len(model_file.content)),
        _format_size(statistics["float_weight_bytes"]),
        _format_size(statistics["weight_bytes"]),
        statistics["int8_layers"],
        statistics["float_layers"],
    )
    logger.info(
        f"{statistics['agreement']:.2%} of {statistics['checked_rows']:,} validation predictions "
        "equal the float model's"
    )
    imputers = model_file.manifest.recipe.find_steps(IMPUTE_STEP)
    if donor_count := sum(len(step.arrays.get("donors", ())) for step in imputers):
        logger.warning(
            f"the file holds the numeric features of {donor_count:,} training rows, which "
            "impute-knn needs as donors; to omit them, train without impute-knn"
        )


def load_detector(path: PathLike, *, threads: int | None = None) -> Detector:
    """Load an exported model. A model file is code, so load only files that you trust.

    Args:
        path: A file from `export_model` or `calibrate_model`, or "builtin".
        threads: The number of threads that a prediction uses. Default: one per usable core.

    Returns:
        A detector. Its `predict(frame)` returns the polars data frame `frame` with the columns
        `prediction` and `score` added.

    Example:
        >>> detector = iotctl.load_detector("model.pt")
        >>> detector.predict(iotctl.read_table("flows.parquet").to_polars()).columns[-2:]
        ['prediction', 'score']
    """
    check_range("--threads", threads, 1)

    from iotctl.inference.detector import Detector

    return Detector.load(resolve_model_path(path, "path"), threads)


def calibrate_model(
    model: PathLike, inputs: TableSource, path: PathLike, *, fpr: float = DEFAULT_CALIBRATION_FPR
) -> Calibration:
    """Write a copy of an exported model whose threshold fits a site's benign traffic.

    The traffic also becomes the baseline for drift and for the reasons in alerts. The weights do
    not change. With fewer than `3 / fpr` flows, the threshold is never lowered.

    Args:
        model: A file from `export_model`, or "builtin".
        inputs: Captures or tables without attacks. Of a labelled table, only the benign rows are
            used.
        path: The file to write, in the format of `model`.
        fpr: The fraction of benign flows that may score above the threshold.

    Returns:
        An object with the attributes `threshold`, `previous_threshold`, `flow_count`,
        `required_flow_count`, `false_positives` and `previous_false_positives`.

    Example:
        >>> result = iotctl.calibrate_model("model.pt", "flows.parquet", "site.pt", fpr=0.01)
        >>> result.false_positives <= 0.01 * result.flow_count
        True
    """
    if not 0 < fpr < 1:
        raise UsageError(f"--fpr is {fpr:g}; give a fraction between 0 and 1, such as 0.001")
    model_path = resolve_model_path(model)
    output_path = _check_model_output(path, [model_path, *to_list(inputs)])

    from iotctl.capture.stats import CaptureStats
    from iotctl.detection.sources import open_input
    from iotctl.inference.calibration import calibrate_detector
    from iotctl.inference.detector import Detector
    from iotctl.inference.model_file import detect_model_format, embed_manifest, read_model_bytes

    content = read_model_bytes(model_path)
    model_format = detect_model_format(content)
    if FORMAT_BY_SUFFIX.get(Path(path).suffix.lower(), model_format) != model_format:
        raise UsageError(f"{model} keeps its format, {model_format}, so {path} would be misnamed")
    detector = Detector.from_bytes(content, get_display_name(model_path))
    stats = CaptureStats()
    batches = open_input(_resolve_inputs(inputs), detector).select_benign().iter_batches(stats)
    manifest, calibration = calibrate_detector(detector, batches, fpr)
    write_atomic(output_path, embed_manifest(content, manifest))
    for warning in stats.format_warnings():
        logger.warning(warning)
    _log_calibration(calibration, fpr)
    return calibration


def profile_model(
    inputs: TableSource,
    *,
    runs: int = DEFAULT_PROFILE_RUNS,
    threads: int = DEFAULT_PROFILE_THREADS,
    seconds: float | None = None,
    power_log: PathLike | None = None,
    watts: float | None = None,
    runtime: ExportFormat = DEFAULT_FORMAT,
    memory_limit: str | None = None,
    report: ReportPaths = None,
    require: Conditions = None,
    progress: Callable[[str, float], None] | None = None,
) -> ReportResult:
    """Measure a model's latency, memory, operations and energy on this machine.

    Args:
        inputs: Exported model files or "builtin", with any captures or tables to time them on. Or
            a table from `train_models`, whose model is measured with int8 and with float weights.
        runs: The number of new processes for each model.
        threads: The number of threads that each process may use.
        seconds: The duration of the throughput measurement and of the idle power measurement.
            Default: 2, or 10 with `power_log`.
        power_log: A CSV file of time and watts that a power meter appends to during the run.
        watts: The power above idle from which to estimate the energy.
        runtime: The format in which a table's model is exported.
        memory_limit: The largest peak memory to accept, such as "500M" or "1G".
        report: Files to write the report to, as .html, .json, .md, .parquet, .pdf or .tex.
        require: Conditions on the metrics, such as "p99_ms<=5".
        progress: A function that is called with a description and the completed fraction.

    Returns:
        The result. Its `metrics` are the content of `--json`.

    Example:
        >>> iotctl.export_model("scored.parquet", "model.onnx")
        >>> iotctl.profile_model("model.onnx", runs=1, seconds=0.1).metrics["runtime"]
        'onnx'
    """
    check_range("--runs", runs, 1)
    check_range("--threads", threads, 1)
    check_range("--seconds", seconds, 0.1, 86_400)
    check_range("--watts", watts, 0.001, 1_000_000)
    check_choice("--runtime", runtime, FORMAT_BY_SUFFIX.values())
    if power_log and watts:
        raise UsageError("--watts estimates what --power-log measures; give only one of them")
    conditions = to_strings(require)
    if memory_limit is not None:
        conditions.append(f"peak_mb<={_parse_megabytes(memory_limit)}")
    request = ReportRequest.from_options(report, conditions, [*to_list(inputs), power_log])

    from iotctl.profiling.energy import read_power_log
    from iotctl.profiling.measure import ProfileOptions
    from iotctl.profiling.profiler import profile_files, profile_table
    from iotctl.table.steps.reports import PROFILE_STEP

    log_path = None if power_log is None else to_path(power_log, "--power-log")
    if log_path:
        read_power_log(log_path)  # reports an invalid file before the measurement
    seconds = seconds or (DEFAULT_POWER_LOG_SECONDS if log_path else DEFAULT_PROFILE_SECONDS)
    options = ProfileOptions(runs, threads, seconds, log_path, watts)
    sources = _resolve_inputs(inputs)
    if model_paths := find_model_paths(sources):
        other_sources = [source for source in sources if source not in model_paths]
        profile = profile_files(model_paths, other_sources, options, progress)
        return request.build_result(PROFILE_STEP, profile, None)
    table = read_table(sources)
    return request.build_result(
        PROFILE_STEP, profile_table(table, runtime, options, progress), table
    )


def find_model_paths(inputs: Sequence[Path | Table]) -> list[Path]:
    """Return those of `inputs` that are model files, or the name `builtin`."""
    from iotctl.inference.model_file import is_model_file

    paths = [item for item in inputs if isinstance(item, Path)]
    return [path for path in paths if is_model_file(resolve_model_path(path))]


def _resolve_inputs(source: TableSource) -> list[Path | Table]:
    """Return each item of `source` as a path, or as a table if it is in memory."""
    if not (items := to_list(source)):
        raise UsageError("the list of inputs is empty")
    return [
        to_path(item, "an input") if isinstance(item, str | os.PathLike) else read_table(item)
        for item in items
    ]


def _check_model_output(path: PathLike, inputs: Sequence[object]) -> Path | None:
    """Return `path` if a model may be written there without replacing `inputs`; None is stdout."""
    check_outputs({"-o": path}, inputs)
    if Path(path) == STDIN:
        get_stdout()  # raises unless the command line is the caller
        return None
    check_destination(Path(path))
    return Path(path)


def _log_calibration(calibration: Calibration, fpr: float) -> None:
    """Log the effect of `calibration`, and warn if it is unreliable for the rate `fpr`."""
    from iotctl.models.decision import SATURATED_SCORE

    logger.info(
        f"threshold {calibration.previous_threshold:.6g} -> {calibration.threshold:.6g}; "
        f"false positives on these {calibration.flow_count:,} flows "
        f"{calibration.previous_false_positives:,} -> {calibration.false_positives:,}"
    )
    if calibration.flow_count < calibration.required_flow_count:
        logger.warning(
            f"the sample is too small for --fpr {fpr:g}, which needs "
            f"{calibration.required_flow_count:,} flows: the true rate may be higher, and the "
            "threshold was not lowered; record for longer"
        )
    if calibration.threshold > SATURATED_SCORE:
        logger.warning(
            "many attacks will score below so high a threshold; "
            "add this sample to the model's training rows instead"
        )


def _format_size(byte_count: int) -> str:
    """Format `byte_count` in MB or kB."""
    return f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.0f} kB"


def _parse_megabytes(size: str) -> float:
    """Return the number of megabytes in `size`, such as 500M or 1G. The default unit is M."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMG])(?:i?B)?)?\s*", str(size), re.IGNORECASE)
    if not match:
        raise UsageError(f"--memory-limit is {size!r}; write a size such as 500M or 1G")
    return float(match[1]) * MEGABYTES_BY_UNIT[(match[2] or "M").upper()]
