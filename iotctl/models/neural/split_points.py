"""The feature values at which classes change, found by a few boosted trees.

Quantile bins follow the frequent classes, and can hide a rare class inside one bin. The
target-aware bins of Gorishniy, Rubachev and Babenko (2022) have the same purpose.
"""

from dataclasses import replace

import numpy as np

from iotctl.models.base import FitInput, ignore_progress
from iotctl.models.registry import Hyperparameters
from iotctl.table.matrix import Floats

MAX_SPLIT_POINTS = 512
ROUND_COUNT = 30
MAX_ROWS = 100_000


def find_split_points(fit_input: FitInput) -> list[Floats]:
    """Return, for each feature, the thresholds that trees on the rows of `fit_input` use most."""
    from iotctl.models.trees.booster import fit_trees

    seed = fit_input.hyperparameters.seed
    trees = fit_trees(
        replace(
            fit_input,
            hyperparameters=Hyperparameters("gbdt", seed, rounds=ROUND_COUNT),
            train=fit_input.train.sample(MAX_ROWS, seed),
            monotone_features=None,
            progress=ignore_progress,
        )
    ).trees
    pairs = np.stack([trees.features, trees.thresholds], axis=1)
    pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    features, thresholds = pairs[np.argsort(-counts, kind="stable")[:MAX_SPLIT_POINTS]].T
    feature_indices = range(fit_input.train.x.shape[1])
    return [thresholds[features == index].astype(np.float32) for index in feature_indices]
