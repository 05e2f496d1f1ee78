"""Boosted trees as a sequence of splits, which is the form that is stored and scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.models.trees.dtypes import MAX_SPLITS
from iotctl.table.matrix import Floats
from iotctl.table.recipe import Arrays


@dataclass(frozen=True)
class ShallowTrees:
    """Trees whose leaf values add up to logits.

    A tree starts as leaf 0. Its split number n moves some rows of one leaf to the new leaf n + 1.
    The splits and the leaves of all trees are concatenated in order.

    Attributes:
        split_counts: The number of splits of each tree, as [rounds, outputs].
        split_leaves: The leaf that each split divides.
        features, thresholds: A row moves if its feature is at least the threshold.
        missing_right: 1 if a row moves when its feature is missing.
        leaf_values: The output of each leaf.
    """

    split_counts: NDArray[np.uint8]
    split_leaves: NDArray[np.uint8]
    features: NDArray[np.unsignedinteger[Any]]
    thresholds: Floats
    missing_right: NDArray[np.uint8]
    leaf_values: Floats

    @property
    def output_count(self) -> int:
        """The number of logits. With one, there are two classes and the first has the logit 0."""
        return int(self.split_counts.shape[1])

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return max(2, self.output_count)

    def to_arrays(self, prefix: str) -> Arrays:
        """Return the stored form, with `prefix` before each name."""
        feature_dtype = np.min_scalar_type(self.features.max(initial=0))
        return {
            f"{prefix}split_counts": self.split_counts,
            f"{prefix}split_leaves": self.split_leaves,
            f"{prefix}features": self.features.astype(feature_dtype),
            f"{prefix}thresholds": self.thresholds,
            f"{prefix}missing_right": self.missing_right,
            f"{prefix}leaf_values": self.leaf_values,
        }

    @staticmethod
    def from_arrays(arrays: Arrays, prefix: str) -> ShallowTrees:
        """Return the trees that `arrays` stores under `prefix`.

        Raises `ValueError` for arrays that would make the kernel read out of bounds.
        """
        trees = ShallowTrees(
            split_counts=arrays[f"{prefix}split_counts"],
            split_leaves=arrays[f"{prefix}split_leaves"],
            features=arrays[f"{prefix}features"],
            thresholds=arrays[f"{prefix}thresholds"],
            missing_right=arrays[f"{prefix}missing_right"],
            leaf_values=arrays[f"{prefix}leaf_values"],
        )
        counts = trees.split_counts
        split_arrays = trees.split_leaves, trees.features, trees.thresholds, trees.missing_right
        if (
            (counts.ndim, counts.dtype.name, trees.features.dtype.kind) != (2, "uint8", "u")
            or counts.max() > MAX_SPLITS
            or {array.shape for array in split_arrays} != {(counts.sum(),)}
            or trees.leaf_values.shape != (counts.sum() + counts.size,)
        ):
            raise ValueError(f"the arrays {prefix}* do not describe trees")
        return trees

    def iter_nodes(self) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]]:
        """Yield each tree as linked nodes: its children, split indices and leaf indices.

        A node with children has its left child in `children` and its right child next to it. The
        indices refer to the concatenated arrays. Entries that do not apply to a node are -1.
        """
        first_split = 0
        for tree_index, split_count in enumerate(self.split_counts.ravel().tolist()):
            children, splits, leaves = np.full((3, 2 * split_count + 1), -1)
            node_by_leaf = [0]
            for index, leaf in enumerate(self.split_leaves[first_split:][:split_count].tolist()):
                node = node_by_leaf[leaf]
                children[node], splits[node] = 2 * index + 1, first_split + index
                node_by_leaf[leaf] = 2 * index + 1
                node_by_leaf.append(2 * index + 2)
            leaves[node_by_leaf] = first_split + tree_index + np.arange(split_count + 1)
            first_split += split_count
            yield children, splits, leaves


def take_or_zero(values: NDArray[Any], indices: NDArray[np.intp]) -> NDArray[Any]:
    """Return `values` at the `indices` that `iter_nodes` yields, and 0 where an index is -1."""
    result = np.zeros(len(indices), values.dtype)
    result[indices >= 0] = values[indices[indices >= 0]]
    return result
