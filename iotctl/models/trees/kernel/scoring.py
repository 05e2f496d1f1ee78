"""The numba functions that bin rows and evaluate shallow trees on them.

A row's features are first reduced to one byte each, its bin. A split is then a comparison of bytes,
which the CPU applies to 16 or 32 rows per instruction.
"""

import numpy as np

from iotctl.models.trees.dtypes import BIN_COUNT, BLOCK_ROWS, MAX_LEAVES, MAX_SPLITS
from iotctl.native.jit import Array, Record, kernel

# With more candidate edges, a binary search beats comparing all of them with vector instructions.
MAX_COMPARED_EDGES = 96


@kernel
def _count_edges(edges: Array, value: float | np.float32) -> int:
    """Return the number of the BIN_COUNT sorted `edges` that the finite `value` reaches."""
    rank = 0
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        rank += step * (value >= edges[np.uintp(rank + step - 1)])
    return rank


@kernel
def _bin_block(values: Array, edges: Array, bins: Array, ranks: Array) -> None:
    """Write the bins of one column's `values` to `bins`. `ranks` is a work buffer."""
    # Only the edges between the smallest and the largest value can tell the rows apart.
    lowest, highest = np.float32(np.inf), np.float32(-np.inf)
    for row in range(len(values)):
        lowest = values[row] if values[row] < lowest else lowest
        highest = values[row] if values[row] > highest else highest
    first, last = _count_edges(edges, lowest), _count_edges(edges, highest)
    if last - first > MAX_COMPARED_EDGES:
        for row in range(len(values)):
            ranks[row] = _count_edges(edges, values[row])
    else:
        for row in range(len(values)):
            ranks[row] = first
        for index in range(first, last):
            edge = edges[index]
            for row in range(len(values)):
                ranks[row] += np.float32(1) if values[row] >= edge else np.float32(0)
    for row in range(len(values)):
        bins[row] = np.int32(ranks[row] + np.float32(1)) if abs(values[row]) < np.inf else 0


@kernel
def bin_rows(
    values: Array, features: Array, edges: Array, bins: Array, shape: Array, work_buffer: Array
) -> int:
    """Write the bin of each row of the matrix `values` to `bins`, one column after another.

    Column `c` holds feature `features[c]`: 0 if it is missing, else one more than the number of
    the column's `edges` that it reaches. `shape` is the row count and the feature count, and
    `work_buffer` holds twice BLOCK_ROWS floats.
    """
    row_count, width = shape[0], shape[1]
    for start in range(0, row_count, BLOCK_ROWS):
        block = work_buffer[: min(BLOCK_ROWS, row_count - start)]
        for column in range(len(features)):
            source = values[start * width + features[column] :]
            for row in range(len(block)):
                block[row] = source[np.uintp(row * width)]
            column_edges, column_bins = edges[column * BIN_COUNT :], bins[column * row_count :]
            _bin_block(block, column_edges, column_bins[start:], work_buffer[BLOCK_ROWS:])
    return 0


@kernel
def _apply_split(split: Record, bins: Array, leaves: Array, new_leaf: int) -> None:
    """Move the rows that go right at `split` from its leaf to `new_leaf`."""
    # Subtracting 1 wraps the missing bin to 255, which is right of every threshold.
    shift, leaf = np.uint8(split.missing_right), np.uint8(split.leaf)
    last_left, right_leaf = np.uint8(split.last_left_bin - shift), np.uint8(new_leaf)
    for row in range(len(leaves)):
        goes_right = (np.uint8(bins[row] - shift) > last_left) & (leaves[row] == leaf)
        leaves[row] = right_leaf if goes_right else leaves[row]


@kernel
def add_trees(
    splits: Array,
    split_counts: Array,
    leaf_values: Array,
    bins: Array,
    logits: Array,
    shape: Array,
    leaves: Array,
) -> int:
    """Add the value of the leaf that each row of `bins` reaches in each tree to `logits`.

    `shape` is the class count and the row count; consecutive trees belong to consecutive classes.
    `leaves` is a work buffer of BLOCK_ROWS bytes.
    """
    class_count, row_count = shape[0], shape[1]
    for start in range(0, row_count, BLOCK_ROWS):
        block = leaves[: min(BLOCK_ROWS, row_count - start)]
        for tree in range(len(split_counts)):
            for row in range(len(block)):
                block[row] = 0
            for index in range(split_counts[tree]):
                split = splits[tree * MAX_SPLITS + index]
                _apply_split(split, bins[split.column * row_count + start :], block, index + 1)
            values = leaf_values[tree * MAX_LEAVES :]
            sums = logits[tree % class_count * row_count + start :]
            for row in range(len(block)):
                sums[row] += values[block[row]]
    return 0
