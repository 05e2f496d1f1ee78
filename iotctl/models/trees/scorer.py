"""Score rows with boosted trees, by the compiled kernel."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from iotctl.models.trees.dtypes import (
    BIN_COUNT,
    BLOCK_ROWS,
    MAX_EDGES,
    MAX_LEAVES,
    MAX_SPLITS,
    SCORING_KERNEL,
    SPLIT,
)
from iotctl.models.trees.shallow_trees import ShallowTrees
from iotctl.table.matrix import Floats

TASK_ROWS = 4 * BLOCK_ROWS


def bin_rows(matrix: Floats, features: NDArray[np.int32], edges: Floats) -> NDArray[np.uint8]:
    """Return the bins of `matrix` as [columns, rows].

    Column `c` bins the feature `features[c]` by the sorted `edges[c]`, which holds BIN_COUNT
    values and is padded with infinity.
    """
    bins = np.empty((len(features), len(matrix)), np.uint8)
    values = np.require(matrix, np.float32, ["C", "A", "W"]).ravel()
    arrays = values, features, edges.ravel(), bins.ravel(), np.array(matrix.shape)
    SCORING_KERNEL.call_function("bin_rows", *arrays, np.empty(2 * BLOCK_ROWS, np.float32))
    return bins


def add_trees(
    splits: NDArray[np.void],
    split_counts: NDArray[np.uint8],
    leaf_values: Floats,
    bins: NDArray[np.uint8],
    logits: Floats,
) -> None:
    """Add the trees' outputs for `bins` to the contiguous `logits`, which is [classes, rows].

    `splits` has MAX_SPLITS entries and `leaf_values` MAX_LEAVES for each of `split_counts`.
    """
    arrays = (array.ravel() for array in (splits, split_counts, leaf_values, bins, logits))
    work_buffer = np.empty(BLOCK_ROWS, np.uint8)
    SCORING_KERNEL.call_function("add_trees", *arrays, np.array(logits.shape), work_buffer)


def compute_softmax(logits: Floats, out: Floats | None = None) -> Floats:
    """Return the probabilities of `logits`, which is [classes, rows], in `out` if it is given."""
    out = np.subtract(logits, logits.max(axis=0), out=out)
    np.exp(out, out=out)
    return np.divide(out, sum(out), out=out)  # class by class, so the batch size has no effect


class TreeScorer:
    """A function from a feature matrix to the class probabilities of `trees`."""

    def __init__(self, trees: ShallowTrees, threads: int) -> None:
        """Convert the thresholds of `trees` to bins. Scoring uses up to `threads` threads."""
        self._threads, self._class_count = threads, trees.class_count
        self._output_count = trees.output_count
        self._split_counts = trees.split_counts.flatten()
        self._min_width = int(trees.features.max(initial=0)) + 1
        columns, ranks = self._build_edges(trees)
        is_split = np.arange(MAX_SPLITS) < self._split_counts[:, None]
        self._splits = np.zeros(is_split.shape, SPLIT)
        self._splits["column"][is_split] = columns
        self._splits["leaf"][is_split] = trees.split_leaves
        self._splits["last_left_bin"][is_split] = ranks + 1
        self._splits["missing_right"][is_split] = trees.missing_right != 0
        is_leaf = np.arange(MAX_LEAVES) <= self._split_counts[:, None]
        self._leaf_values = np.zeros(is_leaf.shape, np.float32)
        self._leaf_values[is_leaf] = trees.leaf_values

    def __call__(self, matrix: Floats) -> Floats:
        """Return the probabilities of the rows of `matrix`, as [rows, classes]."""
        if matrix.shape[1] < self._min_width:
            raise ValueError(f"the trees read {self._min_width} features, not {matrix.shape[1]}")
        if self._threads == 1 or len(matrix) <= TASK_ROWS:
            return self._score_rows(matrix)
        with ThreadPoolExecutor(self._threads) as executor:
            blocks = (matrix[start:][:TASK_ROWS] for start in range(0, len(matrix), TASK_ROWS))
            return np.concatenate(list(executor.map(self._score_rows, blocks)))

    def _score_rows(self, matrix: Floats) -> Floats:
        """Return the probabilities of `matrix`, computed in this thread."""
        bins = bin_rows(matrix, self._features, self._edges)
        # The rows of a flood mostly have the bins of the row before, and are scored once.
        starts_run = np.ones(len(matrix), bool)
        np.any(bins[:, 1:] != bins[:, :-1], axis=0, out=starts_run[1:])
        if has_repeats := starts_run.sum() < len(matrix) // 2:
            bins = bins.compress(starts_run, axis=1)
        logits = np.zeros((self._class_count, bins.shape[1]), np.float32)
        outputs = logits[-self._output_count :]
        add_trees(self._splits, self._split_counts, self._leaf_values, bins, outputs)
        probabilities = np.ascontiguousarray(compute_softmax(logits, logits).T)
        return probabilities[starts_run.cumsum() - 1] if has_repeats else probabilities

    def _build_edges(self, trees: ShallowTrees) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Make the thresholds of `trees` the bin edges; return each split's column and edge index.

        A feature with more than MAX_EDGES distinct thresholds takes several columns.
        """
        thresholds, threshold_ranks = np.unique(trees.thresholds, return_inverse=True)
        keys = trees.features.astype(np.int64) << 32 | threshold_ranks
        conditions, condition_indices = np.unique(keys, return_inverse=True)
        features = conditions >> 32
        ranks = (np.arange(len(conditions)) - np.searchsorted(features, features)) % MAX_EDGES
        columns = np.cumsum(ranks == 0) - 1
        self._features = features[ranks == 0].astype(np.int32)
        self._edges = np.full((len(self._features), BIN_COUNT), np.inf, np.float32)
        self._edges[columns, ranks] = thresholds[conditions & 0xFFFFFFFF]
        return columns[condition_indices], ranks[condition_indices]
