"""Decision trees as tensor operations, so that they are exported like any network."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from iotctl.table.matrix import Floats
from iotctl.table.recipe import Arrays

# The rows times trees in one block, chosen to fit the CPU cache.
BLOCK_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Tree:
    """A decision tree, with one entry per node in each array.

    A row branches to `right` if its `feature` is at least `threshold`, and otherwise to `left`;
    `missing_left` decides for a missing value. A leaf has the children -1. Its output is
    `leaf_value` times the forest's output vector number `vector_index`.
    """

    left: NDArray[Any]
    right: NDArray[Any]
    feature: NDArray[Any]
    threshold: NDArray[Any]
    missing_left: NDArray[Any]
    vector_index: NDArray[Any]
    leaf_value: NDArray[Any]

    @property
    def depth(self) -> int:
        """The number of splits on the longest path."""
        depth, level = 0, np.zeros(1, int)
        while len(level := level[self.left[level] >= 0]):
            depth, level = depth + 1, np.concatenate([self.left[level], self.right[level]])
        return depth


def pack_trees(trees: Sequence[Tree], output_vectors: Floats) -> Arrays:
    """Return the stored form of `trees`: all nodes in flat arrays, the deepest tree first.

    Returns:
        roots: The first node of each tree.
        unfinished: For each level, the number of trees that have a split on it.
        branches: The left and right child of each node. A leaf is its own child.
        column, threshold: Each split; `column` indexes the result of `expand_missing_values`.
        vote, amount: Each leaf's `vector_index` and `leaf_value`.
        votes: The `output_vectors`.
    """
    depths = np.array([tree.depth for tree in trees])
    trees = [trees[index] for index in np.argsort(-depths, kind="stable")]
    node_counts = [len(tree.left) for tree in trees]
    roots = np.cumsum(node_counts) - node_counts
    nodes = Tree(
        *(np.concatenate([getattr(tree, field.name) for tree in trees]) for field in fields(Tree))
    )
    is_leaf = nodes.left < 0
    children = np.stack([nodes.left, nodes.right], axis=1) + np.repeat(roots, node_counts)[:, None]
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    column = np.where(is_leaf, 0, 2 * nodes.feature + (nodes.missing_left == 0))
    return {
        "roots": roots.astype(np.int32),
        "unfinished": np.array([(depths > level).sum() for level in range(depths.max())], np.int32),
        "branches": children.ravel().astype(np.int32),
        "column": column.astype(np.int32),
        "threshold": np.where(is_leaf, 0, nodes.threshold).astype(np.float32),
        "vote": np.where(is_leaf, nodes.vector_index, 0).astype(np.int32),
        "amount": np.where(is_leaf, nodes.leaf_value, 0).astype(np.float32),
        "votes": output_vectors.astype(np.float32),
    }


def expand_missing_values(features: Tensor) -> Tensor:
    """Return each column of `features` twice, with its missing values as -inf and then as +inf.

    A split reads the copy that sends missing values to its default side. The result has the shape
    [2 * columns, rows].
    """
    columns = features.t().contiguous()
    copies = [torch.nan_to_num(columns, fill, fill, fill) for fill in (-torch.inf, torch.inf)]
    return torch.stack(copies, dim=1).flatten(0, 1)


class Forest(nn.Module):
    """The trees in `arrays`, a result of `pack_trees`. TorchScript can compile this module."""

    # TorchScript cannot infer the type of an empty list, which a forest of bare leaves has.
    active_tree_counts: list[int]

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.arrays = arrays
        self.roots = nn.Buffer(torch.tensor(arrays["roots"]))
        self.children_by_node = nn.Buffer(torch.tensor(arrays["branches"]))
        self.column = nn.Buffer(torch.tensor(arrays["column"]))
        self.threshold = nn.Buffer(torch.tensor(arrays["threshold"]))
        self.vector_index = nn.Buffer(torch.tensor(arrays["vote"]))
        self.leaf_value = nn.Buffer(torch.tensor(arrays["amount"]))
        self.output_vectors = nn.Buffer(torch.tensor(arrays["votes"]))
        self.active_tree_counts = arrays["unfinished"].tolist()
        self.block_rows = max(16, BLOCK_ELEMENTS // len(self.roots))

    def forward(self, features: Tensor) -> Tensor:
        """Return the sum of the trees' outputs for each row of `features`."""
        expanded = expand_missing_values(features).t()
        return torch.cat([self._score_block(block) for block in expanded.split(self.block_rows)])

    def _score_block(self, block: Tensor) -> Tensor:
        """Advance every row of `block` through all trees, one level at a time."""
        row_count, tree_count = block.size(0), self.roots.size(0)
        values = block.reshape(-1)
        offsets = (torch.arange(row_count, dtype=torch.int32) * block.size(1)).repeat(tree_count)
        nodes = self.roots.unsqueeze(1).expand(tree_count, row_count).reshape(-1).clone()
        for active_count in self.active_tree_counts:
            active = nodes[: active_count * row_count]
            indices = self.column.index_select(0, active).add_(offsets[: active_count * row_count])
            is_right = values.index_select(0, indices) >= self.threshold.index_select(0, active)
            branches = torch.add(is_right.int(), active, alpha=2)
            torch.index_select(self.children_by_node, 0, branches, out=active)
        leaves = nodes.view(tree_count, row_count).t().reshape(-1)
        return nn.functional.embedding_bag(
            self.vector_index.index_select(0, leaves).view(row_count, tree_count),
            self.output_vectors,
            mode="sum",
            per_sample_weights=self.leaf_value.index_select(0, leaves).view(row_count, tree_count),
        )
