"""Build the report of one evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from iotctl.errors import format_list
from iotctl.evaluation.breakdown import build_breakdown_blocks
from iotctl.evaluation.comparison import Comparison
from iotctl.evaluation.comparison_report import (
    build_comparison_blocks,
    build_grid_tables,
    flatten_metrics,
)
from iotctl.evaluation.evaluate import Evaluation
from iotctl.evaluation.metric_names import CALIBRATION_TITLES, CLASS_METRIC_TITLES, METRIC_TITLES
from iotctl.evaluation.plots import (
    MAX_MATRIX_CLASSES,
    build_confusion_plot,
    build_curve_plots,
    build_importance_plot,
    build_importance_table,
    build_learning_plots,
)
from iotctl.reports.report import Block, Cell, Paragraph, Report, ReportTable, format_cell
from iotctl.table.recipe import Json, Recipe, Step
from iotctl.table.steps.options import get_step_options, get_step_seed
from iotctl.table.steps.preparation import FILTER_TCP_STEP

LEAK_WARNING = (
    "LEAKED: an --as-published stage was fitted on test rows. "
    "These scores reproduce a paper's protocol; they do not estimate performance on new data."
)
TERMINAL_WIDTH = 80
MAX_REPORTED_ERRORS = 10
MAX_REPORTED_OPTIONS = 12


def build_evaluation_report(
    evaluation: Evaluation, comparison: Comparison | None, columns: Sequence[str]
) -> Report:
    """Return the tables, notes and plots of `evaluation` as a report.

    `comparison` summarizes the table's models, and `columns` selects the metrics of its main table.
    """
    metrics, recipe, final = evaluation.metrics, evaluation.recipe, evaluation.runs[-1]
    scored_rows = f"{metrics['rows']:,} {metrics['split'] or 'labelled'} rows"
    model = metrics["model"] + (f" ({metrics['variant']})" if metrics["variant"] else "")
    leak_mark = " (leaked)" if metrics["leaked"] else ""
    title = f"{model} on {scored_rows}{leak_mark}"
    notes = [
        *(Paragraph(text, warning=True) for text in _list_warnings(metrics)),
        *(Paragraph(text) for text in _list_notes(metrics, recipe)),
    ]
    tables = [
        _build_score_table(metrics, f"{model} on {scored_rows}"),
        *_build_alarm_table(metrics),
        *_build_class_tables(metrics),
        *_build_confusion_tables(metrics),
        *build_breakdown_blocks(metrics.get("by")),
        *build_importance_table(final),
    ]
    if columns:
        notes = [replace(note, latex="comment") for note in notes]
        tables = [replace(table, latex="omit") for table in tables]
    plotted_runs, compared = {final.name: final}, []
    if comparison:
        metrics = metrics | comparison.metrics
        compared = list(build_comparison_blocks(comparison, columns))
        experiments = [e for task in comparison.tasks for e in task.experiments]
        plotted_runs = {comparison.keys[e]: e.runs[-1] for e in experiments}
    # With several seeds, the means matter more than the last seed's scores.
    has_repetitions = len(plotted_runs) < len(evaluation.runs)
    if has_repetitions:
        title = f"{len(evaluation.runs)} runs compared on {scored_rows}" + leak_mark
    curves = build_curve_plots(plotted_runs, evaluation.class_rankings)
    blocks: list[Block] = [
        *notes,
        *([*compared, *tables] if has_repetitions else [*tables, *compared]),
        *build_grid_tables(evaluation.runs, is_typeset=not (columns or has_repetitions)),
        *curves.values(),
        *build_learning_plots(recipe),
        _build_recipe_table(recipe),
    ]
    figures = curves | build_confusion_plot(final) | build_importance_plot(final)
    return Report(title, metrics, blocks, [_build_record(metrics)], figures=figures)


def _build_record(metrics: Json) -> Json:
    """Return the row of `metrics` in a Parquet report."""
    record = {
        **flatten_metrics(metrics),
        "per_class": [{"class": name, **values} for name, values in metrics["per_class"].items()],
        "confusion": metrics["confusion"],
    }
    if breakdown := metrics.get("by"):
        values = breakdown["values"].items()
        record["by"] = [{"value": value, **flatten_metrics(entry)} for value, entry in values]
    return record


def _list_warnings(metrics: Json) -> Iterator[str]:
    """Yield the reasons why `metrics` can be misleading."""
    if metrics["leaked"]:
        yield LEAK_WARNING
    if row_count := metrics["synthetic_rows"]:
        yield f"{row_count:,} of the scored rows are synthetic."
    if row_count := metrics["training_rows"]:
        yield (
            f"{row_count:,} of the scored rows are marked as training rows. If this model was "
            "fitted on them, the scores are inflated; --split test excludes them."
        )
    if row_count := metrics["unscored_rows"]:
        yield f"{row_count:,} rows have no prediction; the attacks among them count as missed."
    if not any(metrics["per_class"][name]["support"] for name in metrics["benign"]):
        yield "No row is benign, so the false-alarm rate is undefined; see iotctl label --benign."


def _list_notes(metrics: Json, recipe: Recipe) -> Iterator[str]:
    """Yield notes on which rows and classes `metrics` covers."""
    if metrics["scored_as"] != "classes":
        yield (
            "The model's class names differ from the labels, "
            "so it is scored on attack against benign."
        )
    elif unseen_classes := metrics["unseen_classes"]:
        yield (
            f"The training rows do not contain {format_list(unseen_classes, 5)}. The model cannot "
            "predict such a class, but the binary and attack metrics accept any predicted attack."
        )
    if metrics["split"] and recipe.find_last_step(FILTER_TCP_STEP):
        yield "Only TCP rows are scored: attacks over other protocols were filtered out."
    if column := metrics["resampled_by"]:
        yield f"Rows with the same {column} are not independent, so the intervals resample groups."
    if metrics["without_twins"] is None:
        yield "It is not known which rows duplicate one of the model's training rows (twins)."


def _build_score_table(metrics: Json, subject: str) -> ReportTable:
    """Return the table of the overall `metrics`. `subject` names the model and the rows."""
    without_twins, baseline = metrics["without_twins"] or {}, metrics["baseline"]
    rows: list[list[Cell]] = [["rows", metrics["rows"], "", without_twins.get("rows"), ""]]
    for key, title in METRIC_TITLES.items():
        if metrics[key] is not None:
            low, high = metrics["intervals"][key].values()
            # An interval of zero width only means that all resamples are equal.
            interval = f"{format_cell(low)} to {format_cell(high)}" if low != high else None
            rows.append([title, metrics[key], interval, without_twins.get(key), baseline.get(key)])
    for key, title in CALIBRATION_TITLES.items():
        if metrics[key] is not None:
            rows.append([title, metrics[key], "", "", ""])
    title = f"Scores of {subject}" + (", leaked protocol" if metrics["leaked"] else "")
    header = ["", "all rows", "95% interval", "without twins", "majority class"]
    return ReportTable(title, header, rows, right_aligned=[2])


def _build_alarm_table(metrics: Json) -> Iterator[ReportTable]:
    """Yield the table of the threshold and false-alarm `metrics`, unless all are undefined."""
    rows: list[list[Cell]] = [
        ["alarm threshold", metrics["threshold"]],
        ["false alarms per day", metrics["false_alarms_per_day"]],
        *(
            [f"best recall within {float(fpr) * 100:g}% false alarms", recall]
            for fpr, recall in metrics["recall_at_fpr"].items()
        ),
    ]
    if rows := [row for row in rows if row[1] is not None]:
        yield ReportTable("Alarms", ["", "value"], rows)


def _build_class_tables(metrics: Json) -> Iterator[ReportTable]:
    """Yield the per-class `metrics`. Under binary scoring, the alarm rates get their own table."""
    titles = {**CLASS_METRIC_TITLES, "support": "support"}
    alarm_rates = metrics["alarm_rates"]
    has_alarm_column = bool(alarm_rates) and metrics["scored_as"] == "classes"
    yield ReportTable(
        "Classes",
        ["class", *titles.values(), *["alarm rate"] * has_alarm_column],
        [
            [name, *(values[key] for key in titles), *[alarm_rates.get(name)] * has_alarm_column]
            for name, values in metrics["per_class"].items()
        ],
    )
    if alarm_rates and not has_alarm_column:
        yield ReportTable(
            "Alarms by label",
            ["label", "alarm rate"],
            list(alarm_rates.items()),
            bar_column="alarm rate",
        )


def _build_confusion_tables(metrics: Json) -> Iterator[ReportTable]:
    """Yield the confusion matrix in `metrics` and, if it is too wide, its most frequent errors."""
    classes, counts = metrics["classes"], np.array(metrics["confusion"])
    max_counts = counts.max(axis=0).tolist()
    header = row_names = classes
    if _measure_matrix(header, row_names, max_counts) > TERMINAL_WIDTH:
        header = [str(number) for number in range(1, len(classes) + 1)]
        row_names = [f"{number} {name}" for number, name in zip(header, classes, strict=True)]
    on_terminal = _measure_matrix(header, row_names, max_counts) <= TERMINAL_WIDTH
    if len(classes) <= MAX_MATRIX_CLASSES:
        yield ReportTable(
            "Confusion matrix: true class by row, prediction by column",
            ["", *header],
            [[name, *row] for name, row in zip(row_names, metrics["confusion"], strict=True)],
            is_heatmap=True,
            on_terminal=on_terminal,
        )
    np.fill_diagonal(counts, 0)
    if counts.any() and not on_terminal:
        largest = np.argsort(-counts, axis=None, kind="stable")[:MAX_REPORTED_ERRORS]
        errors = [
            [classes[actual], classes[predicted], int(counts[actual, predicted])]
            for actual, predicted in zip(*np.unravel_index(largest, counts.shape), strict=True)
            if counts[actual, predicted]
        ]
        yield ReportTable("Most frequent errors", ["true class", "predicted", "rows"], errors)


def _measure_matrix(
    header: Sequence[str], row_names: Sequence[str], max_counts: Sequence[int]
) -> int:
    """Return the printed width of a matrix whose columns hold counts up to `max_counts`."""
    columns = zip(header, max_counts, strict=True)
    widths = (max(len(name), len(f"{count:,}")) + 3 for name, count in columns)
    return max(map(len, row_names)) + sum(widths)


def _build_recipe_table(recipe: Recipe) -> ReportTable:
    """Return a table of the steps of `recipe`, for report files only."""
    rows = [
        [
            step.kind + (" (leaked)" if step.leaked else ""),
            step.id[:6],
            " ".join(parent[:6] for parent in step.parents),
            _format_options(step),
        ]
        for step in recipe.steps
    ]
    return ReportTable(
        "Recipe", ["step", "id", "parents", "options"], rows, on_terminal=False, latex="comment"
    )


def _format_options(step: Step) -> str:
    """Format the options of `step` that have a value as `key=value` pairs."""
    options = (get_step_options(step) | {"seed": get_step_seed(step)}).items()
    pairs = (
        f"{key}={value}"
        for key, value in options
        if value not in (None, "", [], {}) and value is not False
    )
    return format_list(pairs, MAX_REPORTED_OPTIONS)
