"""scikit-learn's random forest, stored as arrays and run as tensor operations."""

from typing import Any

import numpy as np
from torch import nn

from iotctl.models.base import FitInput, FittedModel, add_prefix
from iotctl.models.trees.forest import Forest, Tree, pack_trees

MAX_ROWS = 500_000
TREE_COUNT = 100
MAX_LEAVES = 4096


def fit_model(fit_input: FitInput) -> FittedModel:
    """Fit a random forest on the training rows of `fit_input`."""
    from sklearn.ensemble import RandomForestClassifier

    seed = fit_input.hyperparameters.seed
    samples = fit_input.train.sample(MAX_ROWS, seed)
    classifier = RandomForestClassifier(
        TREE_COUNT, max_leaf_nodes=MAX_LEAVES, n_jobs=-1, random_state=seed
    ).fit(samples.x, samples.y, samples.weights)
    vector_indices: dict[bytes, int] = {}
    trees = [_convert_tree(estimator.tree_, vector_indices) for estimator in classifier.estimators_]
    vectors = np.frombuffer(b"".join(vector_indices), np.float32).reshape(len(vector_indices), -1)
    params = {
        "parameters": sum(len(tree.left) for tree in trees),
        "importances": classifier.feature_importances_,
    }
    return FittedModel(params, add_prefix("forest.", pack_trees(trees, vectors)))


def build_network(model: FittedModel) -> nn.Module:
    """Return the module that averages the trees of `model`."""
    return Forest(model.select_arrays("forest."))


def _convert_tree(tree: Any, vector_indices: dict[bytes, int]) -> Tree:
    """Convert the scikit-learn `tree`, and add its leaves' class fractions to `vector_indices`.

    Most leaves are pure, so the whole forest has few distinct vectors of fractions.
    """
    leaves = np.flatnonzero(tree.children_left < 0)
    vector_index = np.zeros(tree.node_count, int)
    vector_index[leaves] = [
        vector_indices.setdefault(fractions.tobytes(), len(vector_indices))
        for fractions in tree.value[leaves, 0].astype(np.float32)
    ]
    # scikit-learn branches right above a float64 threshold. Find the first float32 above it.
    nearest = tree.threshold.astype(np.float32)
    successor = np.nextafter(nearest, np.float32(np.inf))
    return Tree(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        threshold=np.where(nearest > tree.threshold, nearest, successor),
        missing_left=tree.missing_go_to_left,
        vector_index=vector_index,
        leaf_value=np.full(tree.node_count, 1 / TREE_COUNT),
    )
