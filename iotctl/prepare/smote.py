"""SMOTE (Chawla et al., 2002) for rows with text, integers and missing values."""

import math
from collections.abc import Collection

import numpy as np
import polars as pl

from iotctl.datasets.values import nullify_non_finite
from iotctl.prepare.arrays import Doubles, Integers, to_doubles

# Neighbours are sought within random blocks of a class, so time grows linearly with its size.
BLOCK_ROWS = 5000
# Scales the row-index bits: too small to affect a distance, and exact as a power of two.
ROW_INDEX_SCALE = 2.0**-100


def find_integer_columns(rows: pl.DataFrame) -> set[str]:
    """Return the numeric columns of `rows` that hold only integers.

    The dtype cannot decide this: one missing value in a test row makes `impute-knn` change it.
    """
    numbers = (
        nullify_non_finite(column) for column in rows.get_columns() if column.dtype.is_numeric()
    )
    return {column.name for column in numbers if (column == column.floor()).all()}


def generate_rows(
    rows: pl.DataFrame,
    count: int,
    k: int,
    integer_columns: Collection[str],
    rng: np.random.Generator,
) -> pl.DataFrame:
    """Return `count` new rows, each between one of `rows` and one of its `k` nearest neighbours."""
    if rows.height == 1:
        return rows[np.zeros(count, np.uint32)]
    blocks = np.array_split(rng.permutation(rows.height), math.ceil(rows.height / BLOCK_ROWS))
    counts = np.diff(np.arange(len(blocks) + 1) * count // len(blocks))
    return pl.concat(
        _generate_from_block(
            rows[block], int(block_count), k, integer_columns, int(rng.integers(2**31))
        )
        for block, block_count in zip(blocks, counts, strict=True)
        if block_count
    )


def _generate_from_block(
    rows: pl.DataFrame, count: int, k: int, integer_columns: Collection[str], seed: int
) -> pl.DataFrame:
    """Return `count` new rows from one block of `rows`, rounding the `integer_columns`.

    Numbers are interpolated. Text, booleans and missing values come from the nearer parent.
    """
    numbers = [
        nullify_non_finite(column) for column in rows.get_columns() if column.dtype.is_numeric()
    ]
    others = [column for column in rows.get_columns() if not column.dtype.is_numeric()]
    values = np.empty((rows.height, len(numbers)))
    for index, column in enumerate(numbers):
        column = column.cast(pl.Float64)
        values[:, index] = to_doubles(column.fill_null(column.median() or 0))
    # Scaling by a power of two is exactly reversible, so a value that both parents share is kept.
    scale = np.ldexp(1.0, np.frexp(values.std(axis=0))[1])
    codes = [
        _encode_binary(c.cast(pl.String).rank("dense").fill_null(0).to_numpy()) for c in others
    ]
    # Append each row's index in binary: the interpolated bits round to the nearer parent's index.
    index_bits = _encode_binary(np.arange(rows.height))
    generated = _run_smote(
        np.hstack([values / scale, *codes, index_bits * ROW_INDEX_SCALE]), count, k, seed
    )

    width = index_bits.shape[1]
    nearer = (generated[:, -width:] > ROW_INDEX_SCALE / 2) @ (1 << np.arange(width))
    columns = {column.name: column.gather(nearer) for column in others}
    for index, column in enumerate(numbers):
        interpolated = generated[:, index] * scale[index]
        result = pl.Series(
            column.name, interpolated.round() if column.name in integer_columns else interpolated
        )
        if column.has_nulls():
            result = result.set(column.is_null().gather(nearer), None)
        columns[column.name] = result.cast(column.dtype, strict=False)
    return pl.DataFrame([columns[name] for name in rows.columns])


def _encode_binary(numbers: Integers) -> Integers:
    """Return the bits of each of `numbers` as one row, least significant first."""
    return (numbers[:, None] >> np.arange(int(numbers.max()).bit_length())) & 1


def _run_smote(points: Doubles, count: int, k: int, seed: int) -> Doubles:
    """Return `count` points that imbalanced-learn interpolates from `points` and `k` neighbours."""
    from imblearn.over_sampling import SMOTE

    sampler = SMOTE(
        sampling_strategy={0: len(points) + count},
        k_neighbors=min(k, len(points) - 1),
        random_state=seed,
    )
    # imbalanced-learn requires a second class, so one row of a dummy class is added.
    classes = np.repeat([0, 1], [len(points), 1])
    resampled, _ = sampler.fit_resample(np.vstack([points, points[:1]]), classes)
    return resampled[len(classes) :]
