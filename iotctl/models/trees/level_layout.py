"""Arrange boosted trees level by level, in equally shaped chunks, for `BoostedForest`."""

import math
from dataclasses import dataclass

import numpy as np

from iotctl.models.trees.dtypes import MAX_DEPTH
from iotctl.models.trees.shallow_trees import ShallowTrees
from iotctl.table.matrix import Floats, Indices


@dataclass(frozen=True)
class LevelLayout:
    """A forest whose consecutive trees in a chunk belong to consecutive outputs.

    Attributes:
        columns, thresholds: The distinct conditions; see `_find_conditions`.
        splits: [chunks, 3, splits], level by level from the roots. A split has three indices: its
            source among the previous level's children, of which those for a false condition come
            first; its condition, which is 0 for padding; and its tree's position in the chunk.
        level_starts: The first split of each of the MAX_DEPTH levels, and the end of the last.
        leaf_by_path: [chunks, trees, paths]. A path has one bit for the condition on each level,
            with the root's as the highest.
        leaf_values: [chunks, trees, leaves].
        depth_sum: The sum of the depths of all trees.
    """

    columns: Indices
    thresholds: Floats
    splits: Indices
    level_starts: list[int]
    leaf_by_path: Indices
    leaf_values: Floats
    depth_sum: int


def build_level_layout(trees: ShallowTrees, max_chunk_trees: int) -> LevelLayout:
    """Arrange `trees` in chunks of whole rounds, with at most `max_chunk_trees` if one fits."""
    round_count, output_count = trees.split_counts.shape
    chunk_count = math.ceil(round_count / max(1, max_chunk_trees // output_count))
    chunk_trees = math.ceil(round_count / chunk_count) * output_count
    # Chunks take the rounds in turn, so that they have similar numbers of splits.
    rounds, outputs = np.divmod(np.arange(trees.split_counts.size), output_count)
    chunks, positions = rounds % chunk_count, rounds // chunk_count * output_count + outputs

    columns, thresholds, conditions = _find_conditions(trees)
    children, roots = _link_splits(trees)
    levels, depth_sum = [np.zeros((chunk_count, 3, 0), np.intp)], 0
    node_by_path = roots[:, None]
    nodes, node_trees, sources = roots, np.arange(len(roots)), np.zeros_like(roots)
    for _ in range(MAX_DEPTH):
        is_split = nodes >= 0
        nodes, node_trees, sources = nodes[is_split], node_trees[is_split], sources[is_split]
        slots = _count_predecessors(chunks[node_trees])
        slot_count = slots.max(initial=0) + 1
        arrays = np.zeros((3, chunk_count, slot_count), np.intp)
        arrays[:, chunks[node_trees], slots] = sources, conditions[nodes], positions[node_trees]
        levels.append(arrays.swapaxes(0, 1))
        depth_sum += len(np.unique(node_trees))
        next_nodes = np.stack([node_by_path, node_by_path], axis=2)  # a leaf is its own child
        next_nodes[node_by_path >= 0] = children[node_by_path[node_by_path >= 0]]
        node_by_path = next_nodes.reshape(len(roots), -1)
        nodes, node_trees = children[nodes].T.ravel(), np.tile(node_trees, 2)
        sources = np.concatenate([slots, slots + slot_count])
    if (nodes >= 0).any():
        raise ValueError(f"a tree is deeper than {MAX_DEPTH} levels")

    leaf_by_path = np.zeros((chunk_count, chunk_trees, node_by_path.shape[1]), np.intp)
    leaf_by_path[chunks, positions] = ~node_by_path
    split_counts = trees.split_counts.ravel()
    leaf_trees, leaves = np.nonzero(np.arange(split_counts.max() + 1) <= split_counts[:, None])
    leaf_values = np.zeros((chunk_count, chunk_trees, leaves.max() + 1), np.float32)
    leaf_values[chunks[leaf_trees], positions[leaf_trees], leaves] = trees.leaf_values
    splits, level_starts = (
        np.dstack(levels),
        np.cumsum([level.shape[2] for level in levels]).tolist(),
    )
    return LevelLayout(
        columns, thresholds, splits, level_starts, leaf_by_path, leaf_values, depth_sum
    )


def _find_conditions(trees: ShallowTrees) -> tuple[Indices, Floats, Indices]:
    """Return the columns and thresholds of the distinct conditions, and each split's condition.

    A condition is `value >= threshold`, which is false for a missing value. A split that moves
    missing values right therefore tests the negated feature, in column `2 * feature + 1`, and its
    condition holds on the left. Condition 0 never holds.
    """
    is_negated = trees.missing_right != 0
    with np.errstate(over="ignore"):
        successors = np.nextafter(-trees.thresholds, np.float32(np.inf))
    # The successor of 0 is denormal, and a runtime may flush those to 0.
    successors[trees.thresholds == 0] = np.finfo(np.float32).tiny
    thresholds = np.where(is_negated, successors, trees.thresholds)
    keys = (2 * trees.features.astype(np.int64) + is_negated) << 32 | thresholds.view(np.uint32)
    keys, conditions = np.unique(keys, return_inverse=True)
    thresholds = keys.astype(np.uint32).view(np.float32)
    return np.insert(keys >> 32, 0, 0), np.insert(thresholds, 0, np.inf), conditions + 1


def _link_splits(trees: ShallowTrees) -> tuple[Indices, Indices]:
    """Return the two children of each split of `trees`, and the root of each tree.

    The second child receives the rows that meet the split's condition. A node is the index of a
    split, or the bitwise complement of a leaf's number in its tree.
    """
    children = np.empty((len(trees.split_leaves), 2), np.intp)
    counts = trees.split_counts.ravel().astype(np.intp)
    first_splits, tree_indices = np.cumsum(counts) - counts, np.arange(len(counts))
    # Going backwards, `subtrees` holds the node that later splits make of each leaf.
    subtrees = np.tile(~np.arange(counts.max() + 1), (len(counts), 1))
    for number in reversed(range(counts.max())):
        active = tree_indices[counts > number]
        splits = first_splits[active] + number
        leaves = trees.split_leaves[splits]
        children[splits] = np.stack([subtrees[active, leaves], subtrees[active, number + 1]], 1)
        subtrees[active, leaves] = splits
    return np.where(trees.missing_right[:, None], children[:, ::-1], children), subtrees[:, 0]


def _count_predecessors(groups: Indices) -> Indices:
    """Return, for each entry of `groups`, the number of earlier entries with the same value."""
    order = np.argsort(groups, kind="stable")
    sorted_groups = groups[order]
    counts = np.empty_like(order)
    counts[order] = np.arange(len(groups)) - np.searchsorted(sorted_groups, sorted_groups)
    return counts
