"""Fit boosted trees by minimizing the log loss.

Each round adds one tree for each class. After a few rounds most rows are classified with near
certainty and have almost no gradient, so a tree is grown on a sample drawn by gradient.
"""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.models.base import FitInput
from iotctl.models.trees.dtypes import MAX_DEPTH, MAX_LEAVES, MAX_SPLITS
from iotctl.models.trees.grower import GrownTree, TreeGrower, fit_edges
from iotctl.models.trees.schedule import MAX_ROWS, EarlyStopping, choose_schedule
from iotctl.models.trees.scorer import add_trees, bin_rows, compute_softmax
from iotctl.models.trees.shallow_trees import ShallowTrees
from iotctl.table.matrix import Floats
from iotctl.table.recipe import Json
from iotctl.workers import count_usable_cores

DEFAULT_LEAVES = 24
SOFTMAX_TASK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class BoostingResult:
    """The fitted `trees`, each leaf's hessian, each feature's total gain, and the loss history."""

    trees: ShallowTrees
    leaf_hessians: Floats
    gains: NDArray[Any]
    history: list[Json]


def fit_trees(fit_input: FitInput) -> BoostingResult:
    """Boost on the training rows of `fit_input` until the validation loss stops decreasing.

    `monotone_features` requires two classes, and constrains the probability of the second.
    """
    round_count, learning_rate = choose_schedule(fit_input)
    stopping = EarlyStopping(fit_input, round_count)
    with ThreadPoolExecutor(count_usable_cores()) as executor:
        booster = _Booster(fit_input, learning_rate, executor)
        stopping.run_rounds(booster.add_round, booster.compute_valid_loss)
    return booster.pack_trees(stopping.best_round_count, stopping.history)


class _Booster:
    """The logits of the training and validation rows of `fit_input`, and the trees so far."""

    def __init__(self, fit_input: FitInput, learning_rate: float, executor: Executor) -> None:
        """Bin the rows, and start from the class frequencies. `executor` runs the trees."""
        seed, class_count = fit_input.hyperparameters.seed, fit_input.class_count
        train, self._valid = fit_input.train.sample(MAX_ROWS, seed), fit_input.valid
        self._executor, self._rng = executor, np.random.default_rng(seed)
        self._log_correction = np.log(fit_input.prior_correction)[:, None]
        self._train_count = len(train)
        self._edges = fit_edges(train, seed)
        features = np.arange(len(self._edges), dtype=np.int32)
        self._bins = np.hstack([bin_rows(s.x, features, self._edges) for s in (train, self._valid)])
        options = fit_input.hyperparameters.model_options
        depth, leaves = options.get("depth", MAX_DEPTH), options.get("leaves", DEFAULT_LEAVES)
        self._grower = TreeGrower(train, self._bins[:, : len(train)], learning_rate, depth, leaves)
        self._directions = np.zeros(len(features), np.float32)
        if fit_input.monotone_features is not None:
            self._directions[fit_input.monotone_features] = 1
        # One logit determines two probabilities, so the first of two classes gets no trees.
        self._outputs = [1] if class_count == 2 else list(range(class_count))
        class_weights = np.bincount(train.y, train.weights, class_count) + 1e-6
        self._initial_logits = np.log(class_weights / class_weights[0], dtype=np.float32)
        self._logits = np.repeat(self._initial_logits[:, None], self._bins.shape[1], axis=1)
        self._probabilities = np.empty((class_count, len(train)), np.float32)
        self._rounds: list[list[GrownTree]] = []

    def add_round(self) -> None:
        """Grow one tree for each class, and add the trees to the logits."""
        step = max(1, SOFTMAX_TASK_ELEMENTS // len(self._logits))
        blocks = [slice(start, start + step) for start in range(0, self._train_count, step)]
        list(self._executor.map(self._update_probabilities, blocks))
        seeds = self._rng.integers(2**31, size=len(self._outputs)).tolist()
        self._rounds.append(list(self._executor.map(self._add_tree, self._outputs, seeds)))

    def compute_valid_loss(self) -> float:
        """Return the weighted log loss of the validation rows, after the prior correction."""
        logits = self._logits[:, self._train_count :] + self._log_correction
        likelihoods = compute_softmax(logits, logits)[self._valid.y, np.arange(len(self._valid))]
        return float(-np.average(np.log(likelihoods + 1e-15), weights=self._valid.weights))

    def _update_probabilities(self, block: slice) -> None:
        """Recompute the probabilities of the training rows in `block`."""
        compute_softmax(
            self._logits[:, : self._train_count][:, block], self._probabilities[:, block]
        )

    def _add_tree(self, class_index: int, seed: int) -> GrownTree:
        """Grow a tree for `class_index` with `seed`, and add it to that class's logits."""
        probabilities = self._probabilities[class_index]
        tree = self._grower.grow_tree(class_index, probabilities, self._directions, seed)
        split_counts = np.array([tree.split_count], np.uint8)
        logits = self._logits[class_index : class_index + 1]
        add_trees(tree.splits, split_counts, tree.leaf_values, self._bins, logits)
        return tree

    def pack_trees(self, round_count: int, history: list[Json]) -> BoostingResult:
        """Return the trees of the first `round_count` rounds, together with `history`."""
        grown = [tree for trees in self._rounds[:round_count] for tree in trees]
        split_counts = np.array([tree.split_count for tree in grown], np.uint8)
        splits = np.stack([t.splits for t in grown])[np.arange(MAX_SPLITS) < split_counts[:, None]]
        is_leaf = np.arange(MAX_LEAVES) <= split_counts[:, None]
        leaf_values = np.stack([tree.leaf_values for tree in grown])
        leaf_values[: len(self._outputs)] += self._initial_logits[self._outputs, None]
        # Splits below the first bin of values, or above the last, separate only missing values.
        limits = np.finfo(np.float32)
        edges = np.insert(self._edges.clip(max=limits.max), 0, limits.min, axis=1)
        trees = ShallowTrees(
            split_counts=split_counts.reshape(round_count, -1),
            split_leaves=splits["leaf"].copy(),
            features=splits["column"].astype(np.uint32),
            thresholds=edges[splits["column"], splits["last_left_bin"]],
            missing_right=splits["missing_right"].copy(),
            leaf_values=leaf_values[is_leaf],
        )
        leaf_hessians = np.stack([tree.leaf_hessians for tree in grown])[is_leaf]
        gains = np.bincount(splits["column"], splits["gain"], len(edges))
        return BoostingResult(trees, leaf_hessians, gains, history)
