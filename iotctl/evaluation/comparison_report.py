"""Build the tables and plots that compare models, and the report on several tables."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from iotctl.errors import UsageError, format_list
from iotctl.evaluation.comparison import Comparison, flatten_scores, summarize_final_models
from iotctl.evaluation.evaluate import Evaluation
from iotctl.evaluation.experiments import Task, build_glob_pattern, is_same_run
from iotctl.evaluation.metric_names import (
    CALIBRATION_TITLES,
    CLASS_METRIC_TITLES,
    COLUMN_TITLES,
    COST_TITLES,
    METRIC_TITLES,
    MINIMIZED_KEYS,
    SUMMARY_KEYS,
    UNRANKED_KEYS,
)
from iotctl.evaluation.model_run import ModelRun
from iotctl.evaluation.plots import build_confusion_plot, build_curve_plots, build_importance_plot
from iotctl.reports.report import (
    Block,
    Cell,
    MeanStd,
    Paragraph,
    Plot,
    Report,
    ReportTable,
    format_cell,
)
from iotctl.table.recipe import Json

SCORE_COLUMNS = (
    "accuracy",
    "macro_f1",
    "macro_f1_without_twins",
    "attack_recall",
    "false_alarm_rate",
)
DETAIL_COLUMNS = (*CALIBRATION_TITLES, *COST_TITLES)
COUNT_KEYS = ("rows", "parameters", "exported_bytes")
SMALLEST_SHOWN_P_VALUE = 0.001


def build_comparison_report(
    evaluations: Sequence[Evaluation], comparison: Comparison, columns: Sequence[str]
) -> Report:
    """Return the report on several `evaluations`, whose models `comparison` summarizes.

    `columns` replaces the default metrics of the main table.
    """
    finals = [evaluation.runs[-1] for evaluation in evaluations]
    compared = [
        (run.scored.input_name, {**evaluation.metrics, "task": _find_task(comparison, run).title})
        for run, evaluation in zip(finals, evaluations, strict=True)
    ]
    blocks = list(build_comparison_blocks(comparison, columns))
    figures: dict[str, Plot] = {}
    for number, task in enumerate(comparison.tasks, 1):
        first = task.runs[0]
        curves = build_curve_plots({e.name: e.runs[0] for e in task.experiments})
        plots = curves | build_confusion_plot(first) | build_importance_plot(first)
        figures |= {name + f"-{number}" * (number > 1): plot for name, plot in plots.items()}
        blocks += _build_breakdown_table(task, compared)
        suffix = f": {task.title}" * (len(comparison.tasks) > 1)
        blocks += [replace(plot, title=plot.title + suffix) for plot in curves.values()]
    blocks += build_grid_tables(comparison.runs, is_typeset=False)
    metrics = {
        "runs": [{"input": name, **metrics} for name, metrics in compared],
        "groups": summarize_final_models(finals),
        **comparison.metrics,
    }
    records = [{"input": name, **flatten_metrics(metrics)} for name, metrics in compared]
    return Report(
        f"{len(evaluations)} tables compared", metrics, blocks, records, compared, figures
    )


def flatten_metrics(metrics: Json) -> Json:
    """Return the scalars of `metrics`, and the summary metrics without twins, as one record."""
    without_twins = metrics.get("without_twins") or {}
    return {
        **{
            key: value
            for key, value in metrics.items()
            if not isinstance(value, dict | list) and key not in ("without_twins", "grid")
        },
        **{f"{key}_without_twins": without_twins.get(key) for key in ("rows", *SUMMARY_KEYS)},
    }


def build_comparison_blocks(comparison: Comparison, columns: Sequence[str]) -> Iterator[Block]:
    """Yield the tables of `comparison`. With `columns`, LaTeX typesets only the main ones."""
    _check_class_columns(comparison, columns)
    if any(run.protocol == "published" for run in comparison.runs):
        yield Paragraph(
            "Leaked runs reproduce a paper's protocol; "
            "they do not estimate performance on new data.",
            warning=True,
            latex="comment",
        )
    if len(comparison.tasks) > 1:
        text = "These models have different classes or rows, so each task has its own tables."
        yield Paragraph(text, latex="comment")
    for task in comparison.tasks:
        title = f"Scores on {task.title}{_describe_repetitions(task)}"
        yield _build_summary_table(comparison, task, title, columns or SCORE_COLUMNS, bool(columns))
    for task in comparison.tasks:
        suffix = f" on {task.title}" * (len(comparison.tasks) > 1)
        tables = [
            _build_summary_table(comparison, task, f"Calibration and cost{suffix}", DETAIL_COLUMNS),
            _build_class_table(comparison, task, f"F1 by class{suffix}"),
            _build_difference_table(comparison, task, suffix),
        ]
        for table in tables:
            if table.rows and len(table.header) > 1:
                yield replace(table, latex="omit") if columns else table
    tested_count = len(comparison.metrics["differences"]) + len(comparison.tasks)
    if tested_count < len(comparison.keys):
        text = "Models whose splits have different seeds, folds or ratios get no paired test."
        yield Paragraph(text, latex="comment")
    yield _build_model_table(comparison)
    for task in comparison.tasks:
        if len(task.runs) > len(task.experiments):
            yield _build_run_table(task)


def build_grid_tables(runs: Sequence[ModelRun], is_typeset: bool) -> Iterator[ReportTable]:
    """Yield the grid of each of `runs` that has one. Unless `is_typeset`, it is only in files."""
    has_several_inputs = len({run.scored.input_name for run in runs}) > 1
    for run in runs:
        if grid := run.metrics["grid"]:
            yield ReportTable(
                f"Grid of {run.name}" + f" in {run.scored.input_name}" * has_several_inputs,
                [*grid[0]["values"], "validation macro-F1", "chosen"],
                [
                    [*map(str, p["values"].values()), p["valid_macro_f1"], "yes" * p["chosen"]]
                    for p in grid
                ],
                on_terminal=is_typeset,
                bold_cells={(i, len(p["values"])) for i, p in enumerate(grid) if p["chosen"]},
                latex="typeset" if is_typeset else "comment",
            )


def _find_task(comparison: Comparison, run: ModelRun) -> Task:
    """Return the task of `comparison` that holds `run`."""
    return next(t for t in comparison.tasks if any(is_same_run(run, other) for other in t.runs))


def _check_class_columns(comparison: Comparison, columns: Sequence[str]) -> None:
    """Raise `UsageError` if an entry of `columns`, such as `f1:scan`, names an unknown class."""
    classes = {name: None for task in comparison.metrics["tasks"] for name in task["classes"]}
    for column in columns:
        if column not in COLUMN_TITLES and column.partition(":")[2] not in classes:
            raise UsageError(
                f"--columns {column}: no such class; the classes are {format_list(classes)}"
            )


def _describe_repetitions(task: Task) -> str:
    """Return the end of a caption, which states how many runs each mean of `task` covers."""
    counts = sorted({len(experiment.runs) for experiment in task.experiments})
    if counts == [1]:
        return ""
    count = f"up to {counts[-1]}" if len(counts) > 1 else counts[0]
    return f": mean ± standard deviation of {count} runs"


def _get_cell(summary: Json, column: str) -> Cell:
    """Return the value of `column` in `summary`, with its standard deviation if it has one."""
    if column == "runs":
        return summary["runs"]
    if column not in COLUMN_TITLES:
        column, _, class_name = column.partition(":")
        if not (summary := summary["per_class"].get(class_name)):
            return None
    mean, std = summary["mean"][column], summary["std"][column]
    if mean is not None and column in COUNT_KEYS:
        return round(mean)
    if column == "training_seconds":
        return mean and MeanStd(mean, std, decimals=2 if mean < 1 else 1)
    return mean if std is None else MeanStd(mean, std)


def _get_column_title(column: str) -> str:
    """Return the heading of `column`, an entry of `--columns`."""
    key, _, class_name = column.partition(":")
    return COLUMN_TITLES.get(column) or f"{class_name} {CLASS_METRIC_TITLES[key]}"


def _find_best_indices(cells: Sequence[Cell], column: str, excluded: Collection[int]) -> list[int]:
    """Return the indices of the best `cells` of `column`, as they are shown, except `excluded`."""
    numbers = {
        index: number
        for index, cell in enumerate(cells)
        if isinstance(number := cell.mean if isinstance(cell, MeanStd) else cell, int | float)
        and index not in excluded
    }
    if len(numbers) < 2 or column in UNRANKED_KEYS:
        return []
    best = (min if column in MINIMIZED_KEYS else max)(numbers, key=numbers.__getitem__)
    texts = {index: format_cell(cells[index]).partition(" ")[0] for index in numbers}
    return [index for index, text in texts.items() if text == texts[best]]


def _list_leaked_indices(task: Task) -> list[int]:
    """Return the indices of the leaked experiments of `task`, which are never marked as best."""
    return [i for i, e in enumerate(task.experiments) if e.runs[0].protocol == "published"]


def _build_summary_table(
    comparison: Comparison,
    task: Task,
    title: str,
    columns: Sequence[str],
    keeps_empty: bool = False,
) -> ReportTable:
    """Return a table with `title`, a row for each experiment of `task`, and `columns`.

    A column without any value is omitted unless `keeps_empty` is set.
    """
    summaries = [comparison.get_summary(experiment) for experiment in task.experiments]
    cells = {column: [_get_cell(summary, column) for summary in summaries] for column in columns}
    cells = {c: v for c, v in cells.items() if keeps_empty or any(x is not None for x in v)}
    return ReportTable(
        title,
        ["model", *map(_get_column_title, cells)],
        list(zip([e.name for e in task.experiments], *cells.values(), strict=True)),
        bold_cells={
            (row, index)
            for index, (column, values) in enumerate(cells.items(), 1)
            for row in _find_best_indices(values, column, _list_leaked_indices(task))
        },
    )


def _build_class_table(comparison: Comparison, task: Task, title: str) -> ReportTable:
    """Return a table with `title` and each class's F1 in each experiment of `task`."""
    summaries = [comparison.get_summary(experiment) for experiment in task.experiments]
    classes = sorted({name for summary in summaries for name in summary["per_class"]})
    cells = [[_get_cell(summary, f"f1:{name}") for summary in summaries] for name in classes]
    return ReportTable(
        title,
        ["class", *(experiment.name for experiment in task.experiments)],
        [[name, *row] for name, row in zip(classes, cells, strict=True)],
        bold_cells={
            (row, index + 1)
            for row, values in enumerate(cells)
            for index in _find_best_indices(values, "f1", _list_leaked_indices(task))
        },
    )


def _build_difference_table(comparison: Comparison, task: Task, suffix: str) -> ReportTable:
    """Return the paired tests of `task`, with `suffix` in the title."""
    names = {comparison.keys[experiment]: experiment.name for experiment in task.experiments}
    tests = {key: test for key, test in comparison.metrics["differences"].items() if key in names}
    references = list(dict.fromkeys(names[test["reference"]] for test in tests.values()))
    has_one_reference = len(references) == 1
    rows: list[list[Cell]] = []
    for key, test in tests.items():
        reference = "" if has_one_reference else f" vs {names[test['reference']]}"
        rows.append([names[key] + reference])
        for metric in ("macro_f1", "accuracy"):
            result = test[metric]
            p_value = ((metric == "accuracy" and test["mcnemar"]) or result)["p_value"]
            is_small = p_value <= SMALLEST_SHOWN_P_VALUE
            rows[-1] += [
                result["difference"],
                f"{result['low']:.4f} to {result['high']:.4f}",
                f"< {SMALLEST_SHOWN_P_VALUE}" if is_small else f"{p_value:.3f}",
            ]
    header = ["model"]
    for metric in ("macro_f1", "accuracy"):
        header += [f"{METRIC_TITLES[metric]} difference", "95% interval", "p"]
    title = "Paired differences" + (f" from {references[0]}" if has_one_reference else "") + suffix
    return ReportTable(title, header, rows, right_aligned=range(1, len(header)))


def _build_model_table(comparison: Comparison) -> ReportTable:
    """Return the variant, protocol, seeds and inputs of each experiment of `comparison`."""
    rows = [
        [
            key,
            summary["variant"],
            "published (leaked)" if summary["protocol"] == "published" else summary["protocol"],
            summary["runs"],
            format_list(dict.fromkeys(s for s in summary["seeds"] if s is not None), 10) or None,
            build_glob_pattern(summary["inputs"]),
        ]
        for key, summary in comparison.metrics["experiments"].items()
    ]
    header = ["model", "variant", "protocol", "runs", "seeds", "inputs"]
    return ReportTable("Models", header, rows, latex="comment")


def _build_run_table(task: Task) -> ReportTable:
    """Return the scores of each single run of `task`, for report files."""
    keys = ("rows", *SCORE_COLUMNS)
    rows = [
        [run.name, run.scored.input_name, *map(flatten_scores(run).get, keys)] for run in task.runs
    ]
    header = ["model", "input", *(COLUMN_TITLES[key] for key in keys)]
    return ReportTable(f"Runs on {task.title}", header, rows, on_terminal=False, latex="omit")


def _build_breakdown_table(task: Task, compared: Sequence[tuple[str, Json]]) -> Iterator[Block]:
    """Yield the means of `--by` for those of the `compared` inputs whose task is `task`."""
    inputs = [(name, m) for name, m in compared if m["task"] == task.title and "by" in m]
    if inputs:
        yield ReportTable(
            f"Means over the values of {inputs[0][1]['by']['column']} on {task.title}",
            ["input", "model", *(METRIC_TITLES[key] for key in SUMMARY_KEYS)],
            [[name, m["model"], *map(m["by"]["mean"].get, SUMMARY_KEYS)] for name, m in inputs],
        )
