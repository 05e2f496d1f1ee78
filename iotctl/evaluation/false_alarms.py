"""Estimate the daily volume of benign rows, which scales a false-alarm rate to a daily count."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.table.recipe import Recipe
from iotctl.table.roles import LABEL, SPLIT, SYNTHETIC, TIMESTAMP, TRAIN
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.steps.preparation import BALANCE_STEP
from iotctl.table.table import Table

SECONDS_PER_DAY = 86_400
# A longer interval without benign rows separates two recordings and is not observed time.
MAX_IDLE_SECONDS = 3600


def compute_daily_false_alarms(benign_per_day: float | None, rate: float | None) -> float | None:
    """Return the false alarms among `benign_per_day` rows at `rate`, if both are known."""
    return None if benign_per_day is None or rate is None else benign_per_day * rate


def estimate_benign_rows_per_day(table: Table, benign: Sequence[str]) -> float | None:
    """Return the rate at which rows of the `benign` classes occur in all splits of `table`.

    Return None if the rows have no timestamps, or if `import` kept only a subset of them.
    """
    return estimate_benign_rows_per_day_by_value(table, benign, None).get(None)


def estimate_benign_rows_per_day_by_value(
    table: Table, benign: Sequence[str], column: str | None
) -> dict[str | None, float]:
    """Return `estimate_benign_rows_per_day` for each value of `column`, as text, that has one.

    Without a `column`, all rows have the value None.
    """
    if table.schema.get(TIMESTAMP) != pl.Datetime or _is_subsampled(table.recipe) or not benign:
        return {}
    condition = pl.col(LABEL).cast(pl.String).is_in(benign)
    if SYNTHETIC in table.schema:
        condition &= ~pl.col(SYNTHETIC).fill_null(False)
    rows = table.filter(table.compute_mask(condition))
    if not rows.row_count:
        return {}
    codes, names = rows.encode_column(column) if column else (np.full(rows.row_count, -1), [])
    seconds = pl.concat(batch[TIMESTAMP].dt.epoch("s") for batch in rows.iter_batches([TIMESTAMP]))
    events = pl.DataFrame(
        {"code": codes, "second": seconds, "weight": _compute_row_weights(rows, benign)}
    )
    intervals = pl.col("second").unique().sort().diff()
    totals = (
        events.drop_nulls("second")
        .group_by("code")
        .agg(pl.col("weight").sum(), intervals.filter(intervals <= MAX_IDLE_SECONDS).sum())
    )
    values = [*names, None]
    return {
        values[code]: row_count * SECONDS_PER_DAY / observed_seconds
        for code, row_count, observed_seconds in totals.iter_rows()
        if observed_seconds
    }


def _compute_row_weights(rows: Table, benign: Sequence[str]) -> NDArray[np.float64]:
    """Return how many rows each of the `benign` `rows` represents after under-sampling."""
    weights = np.ones(rows.row_count)
    if steps := rows.recipe.find_steps(BALANCE_STEP):
        # `balance` samples the training rows, or all rows if it ran before the split.
        is_sampled = weights > 0 if steps[0].leaked else rows.compute_mask(pl.col(SPLIT) == TRAIN)
        original_count = sum(steps[0].params["before"].get(name, 0) for name in benign)
        weights[is_sampled] = original_count / max(int(is_sampled.sum()), 1)
    return weights


def _is_subsampled(recipe: Recipe) -> bool:
    """Return whether an import step of `recipe` used `--sample` or `--drop-duplicates`."""
    return any(
        settings.get("sample") or settings.get("drop_duplicates")
        for step in recipe.find_steps(IMPORT_STEP)
        if (settings := step.params.get("settings"))
    )
