"""A table's final model, including members and combiner, as one torch module over raw features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.models.base import FittedModel, Predict, apply_prior_correction, limit_batch_size
from iotctl.models.ensemble.combiner import Combiner
from iotctl.models.flops import count_flops
from iotctl.models.samples import build_index_map
from iotctl.models.torch_utils import BufferModule, wrap_module
from iotctl.table.matrix import Vocabulary
from iotctl.table.recipe import Recipe, Step
from iotctl.table.steps.kind import Imputer
from iotctl.table.steps.models import ENSEMBLE_STEP, TRAIN_STEP, TrainParams
from iotctl.table.steps.registry import STEP_KINDS

# A column's name, and the ids of the imputation steps that are applied to it.
type GraphInput = tuple[str, tuple[str, ...]]


class TextRecoder(BufferModule):
    """Converts the text codes of one column from the graph's vocabulary to a member's."""

    def __init__(
        self, is_column: Sequence[bool], graph_values: Sequence[str], member_values: Sequence[str]
    ) -> None:
        super().__init__(
            column_index=np.flatnonzero(is_column),
            is_column=is_column,
            graph_codes=np.arange(len(graph_values), dtype=np.float32),
            member_codes=build_index_map(graph_values, member_values)[:-1, None].astype(np.float32),
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return `features` with the column recoded. An unknown value gets the code -1."""
        one_hot = ((features[:, self.column_index] - self.graph_codes).abs() < 0.5).float()
        codes = one_hot @ (self.member_codes + 1) - 1
        return torch.where(self.is_column & (features.abs() < torch.inf), codes, features)


class Member(BufferModule):
    """The model of `step`, which reads the graph's input at `input_indices`.

    `vocabulary` is the graph's, and can differ from the one that the model was trained with.
    """

    def __init__(
        self, step: Step[TrainParams], input_indices: Sequence[int], vocabulary: Vocabulary
    ) -> None:
        correction = step.arrays.get("correction", np.ones(1, np.float32))
        super().__init__(input_indices=input_indices, correction=correction)
        recoders = [
            TextRecoder([column == name for column in step.inputs], vocabulary[name], values)
            for name, values in step.params["vocabulary"].items()
            if values != vocabulary[name]
        ]
        network = FittedModel(step.params, step.arrays).build_network()
        self.network = nn.Sequential(*recoders, network)

    def forward(self, features: Tensor) -> Tensor:
        """Return the model's class probabilities for the graph's input `features`."""
        probabilities = self.network(features[:, self.input_indices])
        return apply_prior_correction(probabilities, self.correction)


class MemberList(nn.ModuleList):
    """The members of a graph."""

    def forward(self, features: Tensor) -> Tensor:
        """Return the concatenated probabilities of all members for `features`."""
        return torch.cat([member(features) for member in self], dim=1)


@dataclass(frozen=True)
class ModelGraph:
    """A `module` that maps the columns `inputs`, with text coded by `vocabulary`, to classes.

    `flop_count` is its number of operations for one row.
    """

    module: nn.Module
    inputs: list[GraphInput]
    vocabulary: Vocabulary
    flop_count: int

    @property
    def features(self) -> list[str]:
        """The column name of each input; a name repeats if members impute it differently."""
        return [name for name, _ in self.inputs]

    def build_predictor(self) -> Predict:
        """Return the function that applies `module`, with its weights at the time of each call."""
        return limit_batch_size(wrap_module(self.module), self.flop_count)


def get_members(recipe: Recipe) -> list[Step[TrainParams]]:
    """Return the trained models that make up the final model of `recipe`."""
    model = recipe.final_model
    member_ids = model.parents if ENSEMBLE_STEP.matches(model) else [model.id]
    trained_models = {step.id: step for step in recipe.find_steps(TRAIN_STEP)}
    return [trained_models[step_id] for step_id in member_ids]


def build_graph(recipe: Recipe, with_imputers: bool) -> ModelGraph:
    """Return the final model of `recipe` as one module.

    If `with_imputers` is set, each input also names the imputation steps that precede it.
    """
    members = get_members(recipe)
    inputs_by_member = [_find_inputs(recipe, member, with_imputers) for member in members]
    inputs = list(dict.fromkeys(item for items in inputs_by_member for item in items))
    vocabulary: dict[str, list[str]] = {}
    for member in members:
        for name, values in member.params["vocabulary"].items():
            vocabulary[name] = list(dict.fromkeys([*vocabulary.get(name, []), *values]))
    input_indices = {item: index for index, item in enumerate(inputs)}
    module: nn.Module = MemberList(
        Member(member, [input_indices[item] for item in items], vocabulary)
        for member, items in zip(members, inputs_by_member, strict=True)
    )
    model: Step = recipe.final_model
    if ENSEMBLE_STEP.matches(model):
        module = nn.Sequential(module, Combiner.from_step(model, members))
    module.eval().requires_grad_(False)
    return ModelGraph(module, inputs, vocabulary, count_flops(module, len(inputs)))


def _find_inputs(recipe: Recipe, member: Step, with_imputers: bool) -> list[GraphInput]:
    """Return the inputs of `member`; `with_imputers` adds its imputation steps from `recipe`."""
    kinds = [kind for kind in STEP_KINDS.values() if isinstance(kind.replay, Imputer)]
    imputers = recipe.get_ancestors(member).find_steps(*kinds) if with_imputers else []
    return [
        (name, tuple(step.id for step in imputers if name in step.inputs)) for name in member.inputs
    ]
