"""Known answers that a newly compiled tree kernel must give before it is cached."""

import numpy as np

from iotctl.models.base import Samples
from iotctl.models.trees.dtypes import BIN_COUNT, BLOCK_ROWS, SPLIT
from iotctl.models.trees.grower import L2_PENALTY, TreeGrower
from iotctl.native.linking import CompiledKernel


def verify_scoring(kernel: CompiledKernel) -> None:
    """Raise `AssertionError` unless `kernel` bins three rows and applies one split to them."""
    edges = np.full(BIN_COUNT, np.inf, np.float32)
    edges[0] = 5
    values, bins = np.array([1, 5, np.nan], np.float32), np.empty(3, np.uint8)
    arrays = values, np.zeros(1, np.int32), edges, bins, np.array([3, 1])
    kernel.call_function("bin_rows", *arrays, np.empty(2 * BLOCK_ROWS, np.float32))
    splits, logits = np.zeros(1, SPLIT), np.zeros(3, np.float32)
    splits["last_left_bin"] = splits["missing_right"] = 1
    tree = splits, np.ones(1, np.uint8), np.array([-1, 2], np.float32)
    work_buffer = np.empty(BLOCK_ROWS, np.uint8)
    kernel.call_function("add_trees", *tree, bins, logits, np.array([1, 3]), work_buffer)
    np.testing.assert_array_equal(logits, [-1, 2, 2])


def verify_growing(kernel: CompiledKernel) -> None:
    """Raise `AssertionError` unless `kernel` separates two classes with the Newton step."""
    labels, ones = np.array([0, 0, 1, 1], np.int32), np.ones(4, np.float32)
    bins = np.array([[1, 1, 2, 2]], np.uint8)
    grower = TreeGrower(Samples(ones[:, None], labels, ones), bins, 1, 2, 4, kernel)
    tree = grower.grow_tree(1, np.full(4, 0.5, np.float32), np.zeros(1, np.float32), seed=0)
    step = 1 / (0.5 + L2_PENALTY)
    np.testing.assert_allclose(tree.leaf_values[: tree.split_count + 1], [-step, step], rtol=1e-6)
