"""Prepare a graph's boosted trees for the compiled scorer; see `inference.compiled_trees`."""

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.inference.compiled_trees import MEMBER_PREFIX, MODEL_PREFIX
from iotctl.models.base import FittedModel, add_prefix
from iotctl.models.graph import Member, MemberList, ModelGraph, get_members
from iotctl.models.trees import boosting
from iotctl.table.recipe import Arrays, Recipe


class SkippableMember(nn.Module):
    """A `member` of an ensemble whose `class_count` probabilities the caller can supply.

    They are the input columns from `first_column` on. An input without them runs `member`.
    """

    def __init__(self, member: Member, first_column: int, class_count: int) -> None:
        super().__init__()
        self.member, self.first_column, self.class_count = member, first_column, class_count

    def forward(self, features: Tensor) -> Tensor:
        """Return the member's probabilities for `features`."""
        # A trace cannot branch, so one of the two results is made empty instead.
        supplied = features[:, self.first_column : self.first_column + self.class_count]
        row_count = features.size(0) * (1 - supplied.size(1) // self.class_count)
        computed = self.member(features[:row_count])
        return torch.cat([supplied.flatten(), computed.flatten()]).reshape(-1, self.class_count)


def extract_tree_members(recipe: Recipe, graph: ModelGraph) -> Arrays:
    """Return the arrays of the boosted trees in `graph`, which is the final model of `recipe`.

    In an ensemble, the modules of those members are replaced by `SkippableMember`.
    """
    modules = find_member_list(graph.module)
    tree_arrays: Arrays = {}
    member_count, first_column = 0, len(graph.inputs)
    for index, step in enumerate(get_members(recipe)):
        model, member = FittedModel(step.params, step.arrays), modules[index]
        assert isinstance(member, Member)
        is_boosted = (
            model.hyperparameters.spec.import_family().build_network is boosting.build_network
        )
        # Only the graph translates text codes between members.
        if not is_boosted or any(
            values != graph.vocabulary[name] for name, values in step.params["vocabulary"].items()
        ):
            continue
        arrays = boosting.load_tree_model(model).to_arrays() | {
            "input_indices": member.input_indices.numpy(),
            "correction": member.correction.numpy(),
        }
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        if modules is graph.module:
            return add_prefix(MODEL_PREFIX, arrays)
        tree_arrays |= add_prefix(MEMBER_PREFIX.format(member_count), arrays)
        class_count = len(step.params["columns"])
        modules[index] = SkippableMember(member, first_column, class_count).eval()
        member_count, first_column = member_count + 1, first_column + class_count
    return tree_arrays


def find_member_list(module: nn.Module) -> MemberList:
    """Return the members of `module`, which is the module of a `ModelGraph`."""
    return next(child for child in module.modules() if isinstance(child, MemberList))
