"""The metrics of `evaluate --by`: for each value of a column, and their summary."""

from collections.abc import Iterator
from difflib import get_close_matches

import numpy as np
import polars as pl

from iotctl.errors import IotctlError, format_list
from iotctl.evaluation.false_alarms import (
    compute_daily_false_alarms,
    estimate_benign_rows_per_day_by_value,
)
from iotctl.evaluation.metric_names import METRIC_TITLES
from iotctl.evaluation.metrics import Metrics, summarize_values
from iotctl.evaluation.predictions import ClassColumn, Predictions
from iotctl.reports.report import Cell, Paragraph, ReportTable
from iotctl.table.recipe import Json, to_json_value
from iotctl.table.table import Table

MAX_VALUES = 2000
MAX_TERMINAL_VALUES = 50
NULL_VALUE = "(missing)"  # appears in `--json`
STATISTIC_TITLES = {"mean": "mean", "std": "standard deviation", "min": "minimum", "max": "maximum"}
SUMMARIZED_KEYS = (*METRIC_TITLES, "false_alarms", "missed_attacks", "false_alarms_per_day")
SHOWN_TITLES = {
    "rows": "rows",
    **{k: METRIC_TITLES[k] for k in ("accuracy", "macro_f1", "attack_recall", "false_alarm_rate")},
    "missed_attacks": "missed attacks",
    "false_alarms": "false alarms",
}


def evaluate_by_column(
    table: Table, rows: Table, column: str, labels: ClassColumn, predictions: Predictions
) -> Json:
    """Return the key `by` of `--json`.

    Args:
        table: All rows, which give the daily number of benign rows of each value.
        rows: The scored rows of `table`.
        column: The column whose values group `rows`.
        labels: The labels of `rows`.
        predictions: The predictions for `rows`.
    """
    codes, names = _encode_values(rows, column)
    benign_per_day = estimate_benign_rows_per_day_by_value(table, labels.benign, column)
    order = np.argsort(codes, kind="stable")
    by_value = {}
    for indices in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        value = names[codes[indices[0]]]
        selected = predictions.select_rows(indices)
        metrics = _evaluate_value(selected)
        metrics["false_alarms_per_day"] = compute_daily_false_alarms(
            benign_per_day.get(value), metrics["false_alarm_rate"]
        )
        metrics["alarm_rates"] = selected.compute_alarm_rates(labels.codes[indices], labels.names)
        by_value[NULL_VALUE if value is None else value] = to_json_value(metrics)
    summaries = {
        key: summarize_values([metrics[key] for metrics in by_value.values()])
        for key in SUMMARIZED_KEYS
    }
    return {
        "column": column,
        "values": by_value,
        **{
            statistic: {key: summary[statistic] for key, summary in summaries.items()}
            for statistic in (*STATISTIC_TITLES, "count")
        },
    }


def build_breakdown_blocks(breakdown: Json | None) -> Iterator[Paragraph | ReportTable]:
    """Yield the tables of `breakdown`, the result of `evaluate_by_column`, if there is one."""
    if breakdown is None:
        return
    column, by_value = breakdown["column"], breakdown["values"]
    keys = [key for key in SHOWN_TITLES if any(m[key] is not None for m in by_value.values())]
    is_short = len(by_value) <= MAX_TERMINAL_VALUES
    yield ReportTable(
        f"Scores by {column}",
        [column, *(SHOWN_TITLES[key] for key in keys)],
        [[value, *(metrics[key] for key in keys)] for value, metrics in by_value.items()],
        on_terminal=is_short,
    )
    rows: list[list[Cell]] = [
        [SHOWN_TITLES[key], *(breakdown[name][key] for name in (*STATISTIC_TITLES, "count"))]
        for key in keys
        if key in METRIC_TITLES
    ]
    header = ["", *STATISTIC_TITLES.values(), "values"]
    yield ReportTable(f"Summary over the values of {column}, with equal weights", header, rows)
    if not is_short:
        yield Paragraph(f"--json and report files list all {len(by_value):,} values of {column}.")


def _encode_values(rows: Table, column: str) -> tuple[np.ndarray, list[str | None]]:
    """Return a code for each of `rows`, and the values of `column` as text, with None last."""
    if column not in rows.schema:
        matches = get_close_matches(column, list(rows.schema), 1)
        context = [name for name in rows.schema if name not in rows.features]
        hint = f"did you mean {matches[0]}?" if matches else f"it has {format_list(context, 8)}"
        raise IotctlError(f"--by {column}: the table has no such column; {hint}")
    dtype = rows.schema[column]
    if dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
        raise IotctlError(f"--by {column}: values of type {dtype} cannot name a group")
    codes, names = rows.encode_column(column)
    if len(names) > MAX_VALUES:
        raise IotctlError(
            f"--by {column}: the column has {len(names):,} values, and the limit is {MAX_VALUES:,}"
        )
    if dtype.is_numeric():
        ranks = np.argsort(np.array(names, float), kind="stable")
        codes = np.append(np.argsort(ranks), -1)[codes]
        names = [names[index] for index in ranks]
    return np.where(codes < 0, len(names), codes), [*names, None]


def _evaluate_value(predictions: Predictions) -> Metrics:
    """Return the row counts and the metrics of `predictions`, the rows of one value."""
    is_attack, is_flagged = predictions.is_attack, predictions.is_flagged
    counts = {
        "attack_rows": is_attack.sum(),
        "benign_rows": (~is_attack).sum(),
        "missed_attacks": (is_attack & ~is_flagged).sum(),
        "false_alarms": (~is_attack & is_flagged).sum(),
    }
    return {
        "rows": len(is_attack),
        **(counts if predictions.is_benign.any() else dict.fromkeys(counts)),
        **predictions.compute_metrics(),
    }
