"""Gradient-boosted trees: the default model. Training and scoring import only numpy."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from iotctl.models.base import FitInput, FittedModel, Predict, Samples
from iotctl.models.trees import xgboost_format
from iotctl.models.trees.booster import BoostingResult, fit_trees
from iotctl.models.trees.tree_model import TreeModel
from iotctl.table.matrix import Floats
from iotctl.workers import count_usable_cores

if TYPE_CHECKING:
    from torch import nn

SECOND_STAGE_ROUNDS = 40


def fit_model(fit_input: FitInput) -> FittedModel:
    """Fit boosted trees on `fit_input`.

    With monotone features the model has two stages. Constrained trees separate attacks from benign
    rows, which alone determines the score. Unconstrained trees then divide each group's probability
    among its classes, because one attack class is rarely a monotone function of another.
    """
    stages: dict[int | None, BoostingResult]
    if fit_input.monotone_features is None or not fit_input.monotone_features.any():
        stages = {None: fit_trees(replace(fit_input, monotone_features=None))}
        class_groups = np.arange(fit_input.class_count)
    else:
        class_groups = np.where(np.asarray(fit_input.is_benign), 0, 1)
        stages = {None: fit_trees(_relabel_rows(fit_input, class_groups))}
        hyperparameters = replace(fit_input.hyperparameters, rounds=SECOND_STAGE_ROUNDS, lr=None)
        unconstrained = replace(fit_input, hyperparameters=hyperparameters, monotone_features=None)
        for group in np.flatnonzero(np.bincount(class_groups) > 1).tolist():
            is_member = class_groups == group
            labels = np.where(is_member, np.cumsum(is_member) - 1, -1)
            stages[group] = fit_trees(_relabel_rows(unconstrained, labels))
    group_trees = {group: stage.trees for group, stage in stages.items() if group is not None}
    all_trees = [stage.trees for stage in stages.values()]
    params = {
        "parameters": sum(len(trees.thresholds) + len(trees.leaf_values) for trees in all_trees),
        "history": stages[None].history,
        "importances": stages[None].gains,
    }
    hessians = {_get_hessian_name(group): stage.leaf_hessians for group, stage in stages.items()}
    tree_model = TreeModel(stages[None].trees, class_groups, group_trees)
    return FittedModel(params, tree_model.to_arrays() | hessians)


def _relabel_rows(fit_input: FitInput, labels: NDArray[np.int64]) -> FitInput:
    """Return `fit_input` with class `c` renamed to `labels[c]`, and removed where that is -1."""

    def relabel_samples(samples: Samples) -> Samples:
        y = labels[samples.y].astype(np.int32)
        return (
            replace(samples, y=y)
            if labels.min() >= 0
            else replace(samples, y=y).select_rows(y >= 0)
        )

    train = relabel_samples(fit_input.train)
    # A merged class's correction is the mean of its rows' corrections.
    kept = labels[fit_input.train.y] >= 0
    corrected_weights = train.weights * fit_input.prior_correction[fit_input.train.y[kept]]
    correction = np.bincount(train.y, corrected_weights) / np.bincount(train.y, train.weights)
    return replace(
        fit_input,
        train=train,
        valid=relabel_samples(fit_input.valid),
        class_count=int(labels.max()) + 1,
        prior_correction=correction.astype(np.float32),
    )


def _get_hessian_name(group: int | None) -> str:
    """Return the name of the array with the leaf hessians of `group`, or of the first stage."""
    return "leaf_hessians" if group is None else f"leaf_hessians{group}"


def load_tree_model(model: FittedModel) -> TreeModel:
    """Return the trees of `model`, which this module or XGBoost fitted."""
    if xgboost_format.BOOSTER_ARRAY in model.arrays:
        return TreeModel.from_trees(xgboost_format.parse_trees(xgboost_format.read_document(model)))
    return TreeModel.from_arrays(model.arrays)


def build_predictor(model: FittedModel, device: str) -> Predict:
    """Return the function that scores rows with `model`. It runs on the CPU for any `device`."""
    return load_tree_model(model).build_scorer(count_usable_cores())


def compute_contributions(model: FittedModel, matrix: Floats) -> Floats:
    """Return exact SHAP values of `model` on `matrix`, in log-odds: [rows, features, classes]."""
    if xgboost_format.BOOSTER_ARRAY in model.arrays:
        return xgboost_format.compute_document_shap(xgboost_format.read_document(model), matrix)
    tree_model = load_tree_model(model)

    def compute_stage(group: int | None) -> Floats:
        trees = tree_model.trees if group is None else tree_model.group_trees[group]
        hessians = model.arrays[_get_hessian_name(group)]
        return xgboost_format.compute_tree_shap(trees, hessians, matrix)

    return tree_model.combine_stages(compute_stage, np.add)


def build_network(model: FittedModel) -> nn.Module:
    """Return the trees of `model` as a torch module."""
    from iotctl.models.trees.network import build_tree_network

    return build_tree_network(load_tree_model(model))
