"""The report of `profile-edge`."""

from collections.abc import Mapping

from iotctl.capture.stats import format_count
from iotctl.profiling.host_info import get_host_info
from iotctl.profiling.measure import ProfileOptions
from iotctl.profiling.targets import SAMPLE_ROWS, RowSource
from iotctl.profiling.worker import BATCH_SIZES, PERCENTILES, PHASES
from iotctl.reports.report import Block, Paragraph, Report, ReportTable
from iotctl.table.recipe import Json

type MetricsByModel = Mapping[str, Json]

_COST_LABELS = {
    "variant": "variant",
    "runtime": "runtime",
    "file_bytes": "file size, bytes",
    "parameters": "parameters",
    "int8_layers": "layers in int8",
    "flops": "FLOPs per row",
    "peak_mb": "peak memory, MiB",
    "rows_per_s": "rows per second",
    "packets_per_s": "packets per second",
}
_ENERGY_LABELS = {
    "idle_watts": "idle, W",
    "watts": "above idle, W",
    "joules_per_1000_rows": "J per 1,000 rows, above idle",
}
_ROW_SOURCE_NOTES = {
    "captures": "Packets per second include the flow meter.",
    "table": "Packets per second exclude the flow meter; give a capture to include it.",
    "made up": "The rows were generated from the model's baseline; give a capture or a table "
    "after the model to use real ones.",
}


def build_profile_report(
    models: MetricsByModel, checked_names: list[str], options: ProfileOptions, source: RowSource
) -> Report:
    """Return the report of the measured `models`.

    Args:
        models: The result of `measure_target` for each model's name.
        checked_names: The models that `--require` tests. The first gives the top-level metrics.
        options: The options of the measurement.
        source: The origin of the timed rows.
    """
    host = get_host_info()
    setup = {"machine": host, "threads": options.threads, "runs": options.runs, "rows_from": source}
    blocks: list[Block] = [
        Paragraph(
            f"Measured on {host['name']} ({host['architecture']}) with {options.threads} of its "
            f"{host['cores']} cores. The times apply only to this machine."
        ),
        _build_metrics_table("Cost", _COST_LABELS, models),
        Paragraph(_ROW_SOURCE_NOTES[source]),
        _build_phases_table(models, options.runs),
        _build_latency_table(models),
        _build_energy_block(models),
    ]
    records = [
        {"name": name, "machine": host["name"]}
        | {key: value for key, value in metrics.items() if not isinstance(value, dict)}
        for name, metrics in models.items()
    ]
    return Report(
        "cost of inference",
        models[checked_names[0]] | setup | {"models": dict(models)},
        blocks,
        records,
        [(name, models[name]) for name in checked_names] if len(checked_names) > 1 else [],
    )


def _build_metrics_table(
    title: str, labels: Mapping[str, str], models: MetricsByModel
) -> ReportTable:
    """Return the table `title`, with a row for each of `labels` and a column for each model."""
    rows = [[label, *(model[key] for model in models.values())] for key, label in labels.items()]
    return ReportTable(title, ["", *models], rows)


def _build_phases_table(models: MetricsByModel, run_count: int) -> ReportTable:
    """Return the median and worst duration of each phase of `models` over `run_count` runs."""
    columns = [(name, statistic) for name in models for statistic in ("median", "worst")]
    return ReportTable(
        f"Seconds for {SAMPLE_ROWS:,} rows in a new process, over {format_count(run_count, 'run')}",
        ["phase", *(f"{name} {statistic}" for name, statistic in columns)],
        [
            [phase, *(models[name]["phases"][phase][f"{stat}_s"] for name, stat in columns)]
            for phase in PHASES
        ],
    )


def _build_latency_table(models: MetricsByModel) -> ReportTable:
    """Return the latency percentiles of `models` for each batch size."""
    columns = [(name, percentile) for name in models for percentile in PERCENTILES]
    return ReportTable(
        "Milliseconds for one call of the model",
        ["rows", *(f"{name} p{percentile}" for name, percentile in columns)],
        [
            [size, *(models[name]["latency"][str(size)][f"p{p}_ms"] for name, p in columns)]
            for size in BATCH_SIZES
        ],
    )


def _build_energy_block(models: MetricsByModel) -> Block:
    """Return the energy table of `models`, or a note if energy was not measured."""
    source = next(iter(models.values()))["energy_source"]
    if source == "not measured":
        return Paragraph(
            "Energy: not measured, because no sensor was found. See --power-log and --watts."
        )
    title = "an estimate from --watts, not a measurement" if source == "estimate" else source
    return _build_metrics_table(f"Energy: {title}", _ENERGY_LABELS, models)
