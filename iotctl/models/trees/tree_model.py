"""A classifier made of boosted trees, in one stage or two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.models.trees.scorer import TreeScorer
from iotctl.models.trees.shallow_trees import ShallowTrees
from iotctl.table.matrix import Floats
from iotctl.table.recipe import Arrays


@dataclass(frozen=True)
class TreeModel:
    """`trees` gives the probability of each group of classes.

    Attributes:
        trees: The first stage.
        class_groups: The group of each class. In a one-stage model each class is its own group.
        group_trees: For each group of several classes, the trees that divide its probability.
    """

    trees: ShallowTrees
    class_groups: NDArray[np.int64]
    group_trees: Mapping[int, ShallowTrees] = field(default_factory=dict)

    @staticmethod
    def from_trees(trees: ShallowTrees) -> TreeModel:
        """Return the one-stage model of `trees`."""
        return TreeModel(trees, np.arange(trees.class_count))

    def to_arrays(self) -> Arrays:
        """Return the stored form."""
        arrays = {"class_groups": self.class_groups} | self.trees.to_arrays("trees.")
        for group, trees in self.group_trees.items():
            arrays |= trees.to_arrays(f"group{group}.")
        return arrays

    @staticmethod
    def from_arrays(arrays: Arrays) -> TreeModel:
        """Return the model that `arrays` stores; raise `ValueError` if they are inconsistent."""
        trees, groups = ShallowTrees.from_arrays(arrays, "trees."), arrays["class_groups"]
        sizes = np.bincount(groups).tolist()
        group_trees = {
            group: ShallowTrees.from_arrays(arrays, f"group{group}.")
            for group, size in enumerate(sizes)
            if size > 1
        }
        if len(sizes) != trees.class_count or any(
            sizes[group] != stage.class_count for group, stage in group_trees.items()
        ):
            raise ValueError("the trees' outputs do not match class_groups")
        return TreeModel(trees, groups, group_trees)

    def combine_stages(
        self, compute: Callable[[int | None], NDArray[Any]], operation: np.ufunc
    ) -> NDArray[Any]:
        """Return a value for each class, along the last axis.

        `compute` returns the values of a group's trees, or of the first stage for None.
        `operation` combines a group's value with those of its classes.
        """
        values = compute(None).take(self.class_groups, axis=-1)
        for group in self.group_trees:
            members = self.class_groups == group
            values[..., members] = operation(values[..., members], compute(group))
        return values

    def build_scorer(self, threads: int) -> Callable[[Floats], Floats]:
        """Return the function from a feature matrix to probabilities, which uses `threads`."""
        stages = [(None, self.trees), *self.group_trees.items()]
        scorers = {group: TreeScorer(trees, threads) for group, trees in stages}
        return lambda matrix: self.combine_stages(lambda g: scorers[g](matrix), np.multiply)
