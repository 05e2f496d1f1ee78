"""Convert table columns to the float32 matrix that every model takes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.errors import IotctlError
from iotctl.table.table import Table

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
# A text feature's known values; each one's code is its position.
Vocabulary = Mapping[str, Sequence[str]]

UNKNOWN_CODE = -1
MAX_VOCABULARY_SIZE = 255
VOCABULARY_ROWS = 1_000_000
BLOCK_ROWS = 2048


def learn_vocabulary(table: Table) -> dict[str, list[str]]:
    """Return the most frequent values of each text feature of `table`.

    They are ordered rarest first, so that `UNKNOWN_CODE` is adjacent to the codes of rare values.
    """
    if not table.text_features:
        return {}
    vocabulary = {}
    for column in table.sample(VOCABULARY_ROWS, seed=0).read(table.text_features).get_columns():
        counts = column.alias("value").drop_nulls().value_counts().filter(pl.col("count") > 1)
        values = counts.sort("count", "value")["value"]
        vocabulary[column.name] = values[-MAX_VOCABULARY_SIZE:].to_list()
    return vocabulary


def to_matrix(columns: Sequence[pl.Series], vocabulary: Vocabulary) -> Floats:
    """Return `columns` as a matrix, with text encoded by `vocabulary`.

    Missing and infinite values become NaN, and text outside `vocabulary` becomes `UNKNOWN_CODE`.
    """
    matrix = np.empty((len(columns), len(columns[0])), np.float32)
    for row, column in zip(matrix, columns, strict=True):
        if column.dtype == pl.Int64 and column.name not in vocabulary:
            row[:] = column.to_numpy()  # most columns; numpy converts them without a second copy
        else:
            row[:] = _encode_as_numbers(column.name, column.alias(""), vocabulary).to_numpy()
    matrix[np.isinf(matrix)] = np.nan
    return np.ascontiguousarray(matrix.T)


def read_matrix(table: Table, features: Sequence[str], vocabulary: Vocabulary) -> Floats:
    """Read the columns `features` of `table` as `to_matrix` encodes them with `vocabulary`."""
    matrix = np.empty((table.row_count, len(features)), np.float32)
    start = 0
    for batch in table.iter_batches(features):
        matrix[start : start + batch.height] = to_matrix([batch[n] for n in features], vocabulary)
        start += batch.height
    return matrix


def _encode_as_numbers(name: str, column: pl.Series, vocabulary: Vocabulary) -> pl.Series:
    """Return `column`, which is the feature `name`, as float32 values or `vocabulary` codes."""
    if (known_values := vocabulary.get(name)) is not None:
        codes = column.cast(pl.String).cast(pl.Enum(known_values), strict=False).to_physical()
        return codes.cast(pl.Float32).fill_null(UNKNOWN_CODE).set(column.is_null(), None)
    numbers = column.cast(pl.Float32, strict=False)
    if numbers.null_count() > column.null_count():
        non_numeric_value = column.filter(numbers.is_null()).drop_nulls()[0]
        raise IotctlError(
            f"column {name} contains {non_numeric_value!r}, but the model requires a number"
        )
    return numbers


def hash_rows(matrix: Floats) -> NDArray[np.uint64]:
    """Return a 64-bit hash of the bits of each row of `matrix`."""
    multipliers = (
        np.random.default_rng(0).integers(1 << 63, size=matrix.shape[1], dtype=np.uint64) | 1
    )
    hashes = np.empty(len(matrix), np.uint64)
    for start in range(0, len(matrix), BLOCK_ROWS):
        bits = np.ascontiguousarray(matrix[start : start + BLOCK_ROWS]).view(np.uint32)
        # Round numbers differ only in their high bits; fold those down before multiplying.
        hashes[start : start + BLOCK_ROWS] = np.einsum("ij,j", bits ^ (bits >> 16), multipliers)
    return hashes


def find_unique_rows(keys: NDArray[np.uint64]) -> tuple[Indices, Indices]:
    """Return the index of each distinct key's first occurrence in `keys`, and the inverse mapping.

    The first array is ascending, and the second gives each key's position in the first.
    """
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[inverse]


def apply_in_blocks[Rows: (Floats, Indices)](
    compute: Callable[[Rows], Floats], rows: Rows, block: int
) -> Floats:
    """Return `compute(rows)`, passing `block` of the rows at a time."""
    return np.concatenate([compute(rows[start:][:block]) for start in range(0, len(rows), block)])


def apply_to_unique_rows(compute: Callable[[Floats], Floats], matrix: Floats, block: int) -> Floats:
    """Return `compute(matrix)`, passing each distinct row once and `block` rows at a time.

    A flood repeats one row thousands of times.
    """
    first, inverse = find_unique_rows(hash_rows(matrix))
    return apply_in_blocks(lambda indices: compute(matrix[indices]), first, block)[inverse]
