"""Find rows whose features are equal."""

import numpy as np
from numpy.typing import NDArray

from iotctl.datasets.values import nullify_non_finite
from iotctl.prepare.arrays import find_run_starts
from iotctl.table.hashing import hash_columns
from iotctl.table.table import Mask, Table

Hashes = NDArray[np.uint64]


def hash_table_rows(table: Table) -> Hashes:
    """Return a hash of the features of each row of `table`. Null, NaN and infinity are equal."""
    return hash_columns(table, table.features, nullify_non_finite)


def find_training_duplicates(hashes: Hashes, training: Mask) -> Mask:
    """Return a mask of the rows outside the mask `training` whose hash also occurs inside it."""
    training_hashes = hashes[training]
    training_hashes.sort()
    held_out = np.flatnonzero(~training)
    held_out = held_out[np.argsort(hashes[held_out])]  # searching in order stays in the cache
    twins = np.zeros(len(hashes), bool)
    if len(training_hashes):
        queries = hashes[held_out]
        twins[held_out] = (
            training_hashes.take(np.searchsorted(training_hashes, queries), mode="clip") == queries
        )
    return twins


def find_first_occurrences(hashes: Hashes) -> NDArray[np.uint32]:
    """Return, for each of `hashes`, the index of its first occurrence."""
    order = np.argsort(hashes)
    starts = find_run_starts(hashes[order])
    firsts = np.minimum.reduceat(order, starts).astype(np.uint32)
    result = np.empty(len(hashes), np.uint32)
    result[order] = np.repeat(firsts, np.diff(starts, append=len(hashes)))
    return result
