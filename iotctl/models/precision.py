"""The check that rounding a feature to float32, which every model reads, keeps classes apart."""

import math

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.errors import IotctlError
from iotctl.table.matrix import Floats
from iotctl.table.roles import LABEL
from iotctl.table.table import Table

MAX_CHECKED_ROWS = 20_000
# float32 holds every integer below the first value, and full precision above the second.
MAX_EXACT_INTEGER, MIN_NORMAL = 2**24, 2.0**-126
# The fraction of a perfect feature's information that rounding may remove.
MAX_LOST_FRACTION = 0.2


def check_precision(rows: Table, matrix: Floats) -> None:
    """Raise `IotctlError` if a feature of `rows` separates classes only beyond float32.

    `matrix` holds the features of `rows`; only columns that look affected there are read again.
    Rounding alone is harmless, as for a byte count, so the labels decide.
    """
    magnitudes = np.abs(matrix[:: max(1, len(matrix) // MAX_CHECKED_ROWS)]).max(axis=0, initial=0)
    names = [
        name
        for name, magnitude in zip(rows.features, magnitudes, strict=True)
        if rows.schema[name].is_numeric() and not MIN_NORMAL <= magnitude < MAX_EXACT_INTEGER
    ]
    if not names:
        return
    sample = rows.sample(MAX_CHECKED_ROWS, seed=0).read([*names, LABEL])
    sample = sample.sample(fraction=1, shuffle=True, seed=0)  # so that ties are in random order
    y = sample[LABEL].rank("dense").to_numpy()
    random_count = np.count_nonzero(np.diff(y))
    for name in names:
        values = sample[name].alias("value")
        rounded = values.cast(pl.Float32, strict=False)
        rounded = rounded.set(rounded.is_infinite(), math.nan)  # as in `to_matrix`
        is_affected = ~rounded.abs().is_between(MIN_NORMAL, MAX_EXACT_INTEGER, closed="left")
        exact = values.zip_with(is_affected, values.clear(len(values)))
        rounded_count = _count_class_changes(y, rounded)
        lost_count = rounded_count - _count_class_changes(y, rounded, exact)
        # The second limit is three standard deviations of the count under a random order.
        if lost_count > max(MAX_LOST_FRACTION * random_count, 3 * math.sqrt(rounded_count)):
            raise IotctlError(
                f"the values of {name}, such as {exact.drop_nulls().max()!s}, distinguish the "
                "classes only beyond the 7 digits or the range of float32; subtract an offset or "
                "take a logarithm with iotctl derive, or make it context with import --context"
            )


def _count_class_changes(y: NDArray[np.uint32], *keys: pl.Series) -> int:
    """Return the number of adjacent rows with different classes `y`, after sorting by `keys`."""
    sorted_y = (
        pl.DataFrame({"y": y})
        .sort([pl.lit(key) for key in keys], maintain_order=True)
        .to_series()
        .to_numpy()
    )
    return int(np.count_nonzero(np.diff(sorted_y)))
