"""Array operations that the preparation stages share."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.datasets.values import nullify_non_finite

Integers = NDArray[np.integer]
Doubles = NDArray[np.float64]

FLOAT32_MAX = float(np.finfo(np.float32).max)


def to_doubles(column: pl.Series) -> Doubles:
    """Return `column` as float64, NaN where missing, clipped so that squares cannot overflow."""
    return nullify_non_finite(column).cast(pl.Float64).to_numpy().clip(-FLOAT32_MAX, FLOAT32_MAX)


def find_run_starts(values: NDArray[np.number]) -> NDArray[np.intp]:
    """Return the index at which each run of equal `values` starts."""
    changed = np.ones(len(values), bool)
    changed[1:] = values[1:] != values[:-1]
    return np.flatnonzero(changed)


def argsort_codes(codes: Integers) -> NDArray[np.intp]:
    """Return a stable argsort of non-negative `codes`, in linear time if they fit 16 bits."""
    return np.argsort(codes.astype(np.min_scalar_type(int(codes.max(initial=0)))), kind="stable")


def group_by_class(values: Integers, labels: Integers) -> list[Integers]:
    """Return one array of `values` for each class code in `labels`, in the original order."""
    return np.split(values[argsort_codes(labels)], np.cumsum(np.bincount(labels))[:-1])
