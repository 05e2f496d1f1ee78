"""Export a random forest as ONNX's TreeEnsembleRegressor, which suits deep trees."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.models.trees.forest import Forest
from iotctl.table.recipe import Arrays


class OnnxForest(nn.Module):
    """A replacement for a forest module during tracing. Only its traced form computes scores."""

    def __init__(self, forest: Forest) -> None:
        """Convert the node arrays of `forest`."""
        super().__init__()
        self.attributes = _build_operator_attributes(forest.arrays)

    def forward(self, features: Tensor) -> Tensor:
        """Trace the operator on `features`, with infinite values treated as missing."""
        return _TreeOperator.apply(
            torch.where(features.abs() < torch.inf, features, torch.nan), self
        )


class _TreeOperator(torch.autograd.Function):
    """The function that the tracer records as one TreeEnsembleRegressor node."""

    @staticmethod
    def forward(_: Any, features: Tensor, forest: OnnxForest) -> Tensor:
        """Return a placeholder with the shape of the output of `forest` for `features`."""
        return features.new_ones(features.size(0), forest.attributes["n_targets_i"])

    @staticmethod
    def symbolic(graph: Any, features: Any, forest: OnnxForest) -> Any:
        """Add the node that applies `forest` to `features` to the ONNX `graph`."""
        sums = graph.op("ai.onnx.ml::TreeEnsembleRegressor", features, **forest.attributes)
        return sums.setType(features.type().with_sizes([None, forest.attributes["n_targets_i"]]))


def _build_operator_attributes(arrays: Arrays) -> dict[str, Any]:
    """Convert a forest's `arrays` to the operator's attributes. A suffix gives each one's type."""
    nodes = np.arange(len(arrays["column"]))
    tree_ids = np.searchsorted(arrays["roots"], nodes, side="right") - 1
    roots = arrays["roots"][tree_ids]
    left, right = arrays["branches"].reshape(-1, 2).T
    is_leaf = left == nodes
    feature_ids, missing_goes_right = np.divmod(arrays["column"], 2)
    class_weights = arrays["votes"][arrays["vote"][is_leaf]]
    leaf_values = class_weights * arrays["amount"][is_leaf, None]
    leaf_indices, target_ids = np.nonzero(class_weights)
    attributes = {
        "nodes_treeids_i": tree_ids,
        "nodes_nodeids_i": nodes - roots,
        "nodes_featureids_i": feature_ids,
        "nodes_values_f": arrays["threshold"],
        "nodes_modes_s": np.where(is_leaf, "LEAF", "BRANCH_LT"),
        "nodes_truenodeids_i": np.where(is_leaf, 0, left - roots),
        "nodes_falsenodeids_i": np.where(is_leaf, 0, right - roots),
        "nodes_missing_value_tracks_true_i": 1 - missing_goes_right,
        "target_treeids_i": tree_ids[is_leaf][leaf_indices],
        "target_nodeids_i": (nodes - roots)[is_leaf][leaf_indices],
        "target_ids_i": target_ids,
        "target_weights_f": leaf_values[leaf_indices, target_ids],
    }
    lists = {name: array.tolist() for name, array in attributes.items()}
    return {"n_targets_i": leaf_values.shape[1]} | lists
