"""Convert between `ShallowTrees` and XGBoost's JSON model, and compute SHAP values through it."""

import json
import zlib

import numpy as np

from iotctl.models.base import FittedModel
from iotctl.models.trees.shallow_trees import ShallowTrees, take_or_zero
from iotctl.table.matrix import Floats

# `xgboost` models store this array, and so do the `gbdt` models of iotctl 0.1.
BOOSTER_ARRAY = "booster"
NO_PARENT = 2**31 - 1
MIN_COVER = 1e-6  # SHAP divides by each node's sum of hessians


def read_document(model: FittedModel) -> bytes:
    """Return the JSON model that `model` stores."""
    return zlib.decompress(model.arrays[BOOSTER_ARRAY].data)


def parse_trees(document: bytes) -> ShallowTrees:
    """Return the trees of the multi-class JSON model `document`."""
    model = json.loads(document)["learner"]["gradient_booster"]["model"]
    split_counts, splits, leaf_values = [], [], []
    for tree in model["trees"]:
        node_by_leaf, conditions = [0], tree["split_conditions"]
        for leaf, node in enumerate(node_by_leaf):  # the list grows as leaves are split
            while tree["left_children"][node] >= 0:
                missing_right = not tree["default_left"][node]
                splits.append((leaf, tree["split_indices"][node], conditions[node], missing_right))
                node_by_leaf.append(tree["right_children"][node])
                node = tree["left_children"][node]
            leaf_values.append(conditions[node])  # XGBoost reuses this field at a leaf
        split_counts.append(len(node_by_leaf) - 1)
    leaves, features, thresholds, missing_flags = np.array(splits).reshape(-1, 4).T
    return ShallowTrees(
        split_counts=np.array(split_counts, np.uint8).reshape(-1, max(model["tree_info"]) + 1),
        split_leaves=leaves.astype(np.uint8),
        features=features.astype(np.uint32),
        thresholds=thresholds.astype(np.float32),
        missing_right=missing_flags.astype(np.uint8),
        leaf_values=np.array(leaf_values, np.float32),
    )


def format_trees(trees: ShallowTrees, leaf_hessians: Floats, feature_count: int) -> bytes:
    """Return `trees` as a JSON model over `feature_count` features, with `leaf_hessians`."""
    documents = []
    for tree_index, (children, splits, leaves) in enumerate(trees.iter_nodes()):
        node_count = len(children)
        parents = np.full(node_count, NO_PARENT)
        covers = take_or_zero(leaf_hessians, leaves).astype(float) + MIN_COVER
        for node in np.flatnonzero(children >= 0)[::-1]:  # children follow their parent
            pair = slice(children[node], children[node] + 2)
            parents[pair], covers[node] = node, covers[pair].sum()
        conditions = take_or_zero(trees.thresholds, splits) + take_or_zero(
            trees.leaf_values, leaves
        )
        arrays = {
            "left_children": children,
            "right_children": np.where(children < 0, -1, children + 1),
            "parents": parents,
            "split_indices": take_or_zero(trees.features, splits),
            "split_conditions": conditions,
            "split_type": np.zeros(node_count, int),
            "default_left": 1 - take_or_zero(trees.missing_right, splits),
            "base_weights": conditions,
            "loss_changes": np.zeros(node_count),
            "sum_hessian": covers,
        }
        sizes = {"num_feature": feature_count, "num_nodes": node_count, "size_leaf_vector": 1}
        documents.append(
            {"id": tree_index, "tree_param": {key: str(size) for key, size in sizes.items()}}
            | {key: array.tolist() for key, array in arrays.items()}
            | {f"categories{suffix}": [] for suffix in ("", "_nodes", "_segments", "_sizes")}
        )
    class_count = {"num_class": str(trees.output_count)}
    model = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(documents))},
        "tree_info": [index % trees.output_count for index in range(len(documents))],
        "trees": documents,
    }
    learner = {
        "attributes": {},
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {"base_score": "0", "num_feature": str(feature_count)} | class_count,
        "objective": {"name": "multi:softprob", "softmax_multiclass_param": class_count},
    }
    return json.dumps({"learner": learner, "version": [3, 0, 0]}).encode()


def compute_document_shap(document: bytes, matrix: Floats) -> Floats:
    """Return the exact SHAP values of the JSON model `document`: [rows, features, classes]."""
    import xgboost

    booster = xgboost.Booster({"verbosity": 0}, model_file=bytearray(document))
    values = booster.predict(xgboost.DMatrix(matrix), pred_contribs=True, strict_shape=True)
    values = values[:, :, :-1].transpose(0, 2, 1)
    # One logit is the difference of two classes' logits.
    return values if values.shape[2] > 1 else values * np.array([-0.5, 0.5], np.float32)


def compute_tree_shap(trees: ShallowTrees, leaf_hessians: Floats, matrix: Floats) -> Floats:
    """Return the exact SHAP values on `matrix` of `trees`, whose leaves have `leaf_hessians`."""
    return compute_document_shap(format_trees(trees, leaf_hessians, matrix.shape[1]), matrix)
