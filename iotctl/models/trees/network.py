"""A `TreeModel` as a torch module, for export."""

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.models.trees.boosted_forest import BoostedForest
from iotctl.models.trees.shallow_trees import ShallowTrees
from iotctl.models.trees.tree_model import TreeModel


class BinaryProbabilities(nn.Module):
    """Converts one logit to the probabilities of two classes."""

    def forward(self, logits: Tensor) -> Tensor:
        """Return the softmax of 0 and each of `logits`."""
        return torch.cat([torch.zeros_like(logits), logits], dim=1).softmax(dim=1)


class TwoStageNetwork(nn.Module):
    """Multiplies each group's probability in `model` by its classes' conditional probabilities."""

    def __init__(self, model: TreeModel) -> None:
        super().__init__()
        self.first_stage = _build_stage(model.trees)
        self.groups = list(model.group_trees)
        self.second_stages = nn.ModuleList(map(_build_stage, model.group_trees.values()))
        self.class_order = nn.Buffer(
            torch.tensor(model.class_groups).argsort(stable=True).argsort()
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return the class probabilities of each row of `features`."""
        columns = list(self.first_stage(features).split(1, dim=1))
        for group, stage in zip(self.groups, self.second_stages, strict=True):
            columns[group] = columns[group] * stage(features)
        return torch.cat(columns, dim=1)[:, self.class_order]


def build_tree_network(model: TreeModel) -> nn.Module:
    """Return the module from raw features to the class probabilities of `model`."""
    is_one_stage = np.array_equal(model.class_groups, range(model.trees.class_count))
    return _build_stage(model.trees) if is_one_stage else TwoStageNetwork(model)


def _build_stage(trees: ShallowTrees) -> nn.Module:
    """Return the module from raw features to the probabilities of `trees`."""
    is_binary = trees.output_count == 1
    activation = BinaryProbabilities() if is_binary else nn.Softmax(dim=1)
    return nn.Sequential(BoostedForest(trees), activation)
