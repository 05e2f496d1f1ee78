"""Bin the training rows, and grow one tree at a time on them with the compiled kernel."""

import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from iotctl.models.base import Samples
from iotctl.models.trees.dtypes import (
    BIN_COUNT,
    BLOCK_ROWS,
    GROWING_KERNEL,
    GROWTH_OPTIONS,
    LEAF,
    MAX_EDGES,
    MAX_LEAVES,
    MAX_SPLITS,
    SAMPLE,
    SPLIT,
)
from iotctl.native.linking import CompiledKernel
from iotctl.table.matrix import Floats

EDGE_SAMPLE_ROWS = 200_000
VECTOR_LANES = 8  # the split search is fastest on a multiple of this many columns
MIN_TREE_COLUMNS = 16
TREE_COLUMN_FRACTION = 0.4
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 8000, 32_000
SAMPLE_FRACTION = 0.06
FULL_GRADIENT = 0.002
L2_PENALTY = 1.5
MIN_HESSIAN = 1e-3
MIN_GAIN = 1e-3
MAX_STEP = 3


@dataclass(frozen=True)
class GrownTree:
    """One tree, padded to MAX_SPLITS `splits` and MAX_LEAVES `leaf_values` and `leaf_hessians`."""

    split_count: int
    splits: NDArray[np.void]
    leaf_values: Floats
    leaf_hessians: Floats


def fit_edges(samples: Samples, seed: int) -> Floats:
    """Return the bin edges of each feature of `samples`, as `scorer.bin_rows` takes them."""
    matrix = samples.sample(EDGE_SAMPLE_ROWS, seed).x
    edges = np.full((matrix.shape[1], BIN_COUNT), np.inf, np.float32)
    for feature_edges, column in zip(edges, matrix.T, strict=True):
        values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
        midpoints = np.maximum(values[:-1] / 2 + values[1:] / 2, np.nextafter(values[:-1], np.inf))
        if len(midpoints) > MAX_EDGES:
            # A frequent value counts as one full bin, which leaves more bins for the other values.
            rows_per_bin = float(counts.sum()) / MAX_EDGES
            for _ in range(4):
                rows_per_bin = max(1, np.minimum(counts, rows_per_bin).sum() / MAX_EDGES)
            cumulative = np.cumsum(np.minimum(counts, rows_per_bin))[:-1]
            targets = np.linspace(0, cumulative[-1], MAX_EDGES + 2)[1:-1]
            midpoints = midpoints[np.unique(np.searchsorted(cumulative, targets))]
        feature_edges[: len(midpoints)] = midpoints
    return edges


class TreeGrower:
    """Grows trees for one training set. Several threads can call `grow_tree` at once."""

    def __init__(
        self,
        samples: Samples,
        bins: NDArray[np.uint8],
        learning_rate: float,
        max_depth: int,
        max_leaves: int,
        kernel: CompiledKernel | None = None,
    ) -> None:
        """Prepare `samples`, whose `bins` are [features, rows]. `kernel` is for the self-test."""
        self._kernel = kernel or GROWING_KERNEL.load_kernel()
        self._samples, self._row_bins = samples, np.ascontiguousarray(bins.T).ravel()
        self._bin_counts = bins.max(axis=1).astype(np.int64) + 1
        lowest_bins = bins.min(axis=1)
        by_bin_count = np.argsort(-self._bin_counts, kind="stable").astype(np.uint32)
        is_constant = lowest_bins == self._bin_counts - 1
        self._columns = by_bin_count[~is_constant[by_bin_count] | is_constant.all()]
        column_count = max(MIN_TREE_COLUMNS, int(TREE_COLUMN_FRACTION * len(self._columns)))
        self._tree_column_count = column_count + -column_count % VECTOR_LANES
        self._options = np.zeros(1, GROWTH_OPTIONS)
        for name, value in {
            "row_count": len(samples),
            "feature_count": len(bins),
            "max_depth": max_depth,
            "max_leaves": max_leaves,
            "has_missing": not lowest_bins.all(),
            "sample_size": np.clip(
                SAMPLE_FRACTION * len(samples), MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE
            ),
            "full_gradient": FULL_GRADIENT,
            "l2": L2_PENALTY,
            "min_hessian": MIN_HESSIAN,
            "min_gain": MIN_GAIN,
            "max_step": MAX_STEP,
            "learning_rate": learning_rate,
        }.items():
            self._options[name] = value
        self._thread_state = threading.local()

    def grow_tree(
        self, class_index: int, probabilities: Floats, directions: Floats, seed: int
    ) -> GrownTree:
        """Return the tree that best reduces the log loss of `class_index`.

        Args:
            class_index: The class whose logit the tree adds to.
            probabilities: The current probability of that class for each row.
            directions: For each feature, 1 or -1 if the output may only rise or fall with it.
            seed: The seed of the row and column samples.
        """
        chosen = np.random.default_rng(seed).permutation(len(self._columns))
        columns = self._columns[np.sort(chosen[: self._tree_column_count])]
        bin_counts = self._bin_counts[columns]
        widths = (bin_counts > np.arange(bin_counts[0])[:, None]).sum(axis=1)
        widths += -widths % VECTOR_LANES
        slot_directions = np.zeros(widths[0], np.float32)
        slot_directions[: len(columns)] = directions[columns]
        options = self._options.copy()
        options["seed"], options["class_index"] = seed, class_index
        leaves, splits = np.zeros(MAX_LEAVES, LEAF), np.zeros(MAX_SPLITS, SPLIT)
        leaf_values = np.zeros(MAX_LEAVES, np.float32)
        split_count = self._kernel.call_function(
            "grow_tree",
            *(options, self._row_bins, self._samples.y, self._samples.weights, probabilities),
            *(columns, widths, slot_directions, *self._get_buffers()),
            *(leaves, splits, leaf_values),
        )
        return GrownTree(split_count, splits, leaf_values, leaves["hessian"].astype("f4"))

    def _get_buffers(self) -> tuple[NDArray[np.void], Floats, Floats]:
        """Return this thread's buffers for the samples, the histograms and the vector lanes."""
        if not hasattr(self._thread_state, "buffers"):
            self._thread_state.buffers = (
                np.empty(2 * (len(self._samples) + 1), SAMPLE),
                np.empty(MAX_LEAVES * BIN_COUNT * self._tree_column_count * 2, np.float32),
                np.empty(max(BLOCK_ROWS, 4 * self._tree_column_count), np.float32),
            )
        return self._thread_state.buffers
