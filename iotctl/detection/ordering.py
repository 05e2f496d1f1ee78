"""Read a table in the order of its start times, as incidents require."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.detection.alerts.alerter import CLOCK_JUMP_US
from iotctl.detection.alerts.flows import find_missing_alert_columns, get_start_times
from iotctl.table.roles import CAPTURE, TIMESTAMP
from iotctl.table.table import Table

MAX_BATCH_ROWS = 65_536


def iter_sorted_batches(table: Table) -> Iterator[pl.DataFrame]:
    """Yield the rows of `table`, sorted by start time.

    If time steps back only between captures, as in the output of `extract`, each batch is sorted
    on its own. Otherwise a row is buffered until no unread row starts before it.
    """
    min_times_us = _compute_remaining_minima(table)
    buffered: list[pl.DataFrame] = []
    row_count = 0
    for batch in table.iter_batches():
        buffered.append(_sort_rows(batch))
        row_count += len(batch)
        if min_times_us is None:
            yield buffered.pop()
            continue
        limit_us, ready = int(min_times_us[row_count]), []
        for index, rows in enumerate(buffered):
            times_us = get_start_times(rows).to_numpy()
            ready_count = int(times_us.searchsorted(limit_us, side="right"))
            ready.append(rows[:ready_count])
            buffered[index] = rows[ready_count:]
        buffered = [rows for rows in buffered if len(rows)]
        yield from _sort_rows(pl.concat(ready)).iter_slices(MAX_BATCH_ROWS)


def _sort_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` in a stable order of their start times."""
    return rows.sort(get_start_times(rows), maintain_order=True)


def _compute_remaining_minima(table: Table) -> NDArray[np.int64] | None:
    """Return the earliest start time from each row of `table` onward, then one for its end.

    Return None if time does not step back by more than CLOCK_JUMP_US within a capture.
    """
    if find_missing_alert_columns(table.schema) or not table.row_count:
        return None
    names = [name for name in (TIMESTAMP, CAPTURE) if name in table.schema]
    time = pl.col(TIMESTAMP)
    keys = table.read(names).with_columns(time.dt.epoch("us").fill_null(0))
    latest = time.cum_max().over(CAPTURE) if CAPTURE in names else time.cum_max()
    if not keys.select((latest - time > CLOCK_JUMP_US).any()).item():
        return None
    return np.append(keys[TIMESTAMP].cum_min(reverse=True), np.iinfo(np.int64).max)
