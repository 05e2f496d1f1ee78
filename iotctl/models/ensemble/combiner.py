"""The module from the members' probabilities to the ensemble's, for `ensemble` and `export`."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.models.base import FittedModel
from iotctl.models.decision import DecisionRule
from iotctl.models.registry import MODELS, PAPER_VARIANT
from iotctl.models.samples import build_index_map
from iotctl.models.scoring import get_decision_rule
from iotctl.models.torch_utils import BufferModule, wrap_module
from iotctl.table.matrix import BLOCK_ROWS, Floats, apply_to_unique_rows
from iotctl.table.recipe import Step
from iotctl.table.steps.models import EnsembleParams, TrainParams

# The weight of the mean probability relative to the votes, only large enough to break a tie.
TIE_BREAK_WEIGHT = 0.01
# Added to a probability before its logarithm is taken.
LOG_EPSILON = 1e-3

type Members = Sequence[Step[TrainParams]]


class MetaInput(Enum):
    """What a stack's meta-learner reads from each member."""

    LOG_PROBABILITIES = auto()
    ATTACK_VOTES = auto()  # the paper's: 1 for an attack; the stack then has two classes
    CLASS_VOTES = auto()  # one-hot predictions, which only as-published stacks of format 1 read

    @staticmethod
    def from_options(variant: str | None, as_published: bool) -> MetaInput:
        """Return the input of a stack of `variant`, which is None in format 1."""
        if variant == PAPER_VARIANT:
            return MetaInput.ATTACK_VOTES
        return MetaInput.CLASS_VOTES if as_published else MetaInput.LOG_PROBABILITIES


def merge_decision_rules(members: Members) -> DecisionRule:
    """Return the rule over the union of the classes of the classifiers among `members`."""
    rules = [get_decision_rule(members[index]) for index in _find_classifiers(members)]
    classes = sorted({name for rule in rules for name in rule.classes})
    return DecisionRule(classes, sorted({name for rule in rules for name in rule.benign}))


def _find_classifiers(members: Members) -> list[int]:
    """Return the indices of the `members` that are not anomaly detectors, or all if none is."""
    specs = [MODELS.get(member.params["model"]) for member in members]  # plugins may be absent
    is_detector = [spec is not None and spec.is_anomaly_detector for spec in specs]
    return [index for index in range(len(members)) if not is_detector[index] or all(is_detector)]


def _build_class_map(classes: Sequence[str], target_classes: Sequence[str]) -> Floats:
    """Return the 0/1 matrix that maps probabilities over `classes` to `target_classes`."""
    indices = build_index_map(classes, target_classes)[:-1]
    return np.equal.outer(indices, range(len(target_classes))).astype(np.float32)


class Voter(BufferModule):
    """The decision rule of `member` as tensor operations, and its map to `ensemble_classes`."""

    def __init__(self, member: Step[TrainParams], ensemble_classes: Sequence[str]) -> None:
        rule = get_decision_rule(member)
        super().__init__(
            is_attack=(~rule.is_benign).astype(np.float32),
            one_hot=np.eye(len(rule.classes), dtype=np.float32),
            class_map=_build_class_map(rule.classes, ensemble_classes),
        )
        self.threshold, self.uses_argmax = rule.threshold, rule.uses_argmax or not rule.benign

    def compute_votes(self, probabilities: Tensor) -> Tensor:
        """Return the result of `DecisionRule.predict` for `probabilities` as one-hot rows."""
        if self.uses_argmax:
            return self.one_hot[probabilities.argmax(1)]
        scores = (probabilities * self.is_attack).sum(1, keepdim=True)
        is_positive = (scores > self.threshold).float()
        is_eligible = is_positive * self.is_attack + (1 - is_positive) * (1 - self.is_attack)
        return self.one_hot[(is_eligible * probabilities + (is_eligible - 1)).argmax(1)]


class Combiner(BufferModule):
    """Combines the concatenated probabilities of `members` by `method`.

    A stack has a `meta_learner`. It reads `meta_input`.

    Attributes:
        columns: The table columns that hold the input.
    """

    def __init__(
        self,
        members: Members,
        method: str,
        meta_input: MetaInput,
        meta_learner: FittedModel | None = None,
    ) -> None:
        rule = merge_decision_rules(members)
        super().__init__(is_attack=(~rule.is_benign).astype(np.float32))
        self.voters: Any = nn.ModuleList(Voter(member, rule.classes) for member in members)
        self.method, self.meta_input = method, meta_input
        self.classifier_indices = _find_classifiers(members)
        self.output_counts = [len(member.params["columns"]) for member in members]
        self.columns = [name for member in members for name in member.params["columns"]]
        self.meta_network = meta_learner.build_network() if meta_learner else None
        if meta_learner:
            class_map = _build_class_map(meta_learner.params["classes"], rule.classes)
            self.register_buffer("meta_class_map", torch.tensor(class_map))

    @staticmethod
    def from_step(step: Step[EnsembleParams], members: Members) -> Combiner:
        """Return the combiner that the ensemble `step` stores for its `members`."""
        params = step.params
        meta_learner = FittedModel(params["meta"], step.arrays) if "meta" in params else None
        meta_input = MetaInput.from_options(params.get("variant"), params["as_published"])
        return Combiner(members, params["method"], meta_input, meta_learner)

    def predict(self, member_probabilities: Floats) -> Floats:
        """Apply the module to the array `member_probabilities`."""
        return apply_to_unique_rows(wrap_module(self), member_probabilities, BLOCK_ROWS)

    def forward(self, member_probabilities: Tensor) -> Tensor:
        """Return the ensemble's class probabilities for `member_probabilities`."""
        if self.meta_network is not None and self.meta_input is MetaInput.ATTACK_VOTES:
            return self.meta_network(self.compute_meta_features(member_probabilities))
        outputs = member_probabilities.split(self.output_counts, dim=1)
        mean = self._compute_mean(outputs, outputs)
        if self.meta_network is not None:
            # A class that the meta-learner had no rows of keeps its mean probability.
            unseen = mean * (1 - self.meta_class_map.sum(0))
            meta_features = self.compute_meta_features(member_probabilities)
            learned = self.meta_network(meta_features) @ self.meta_class_map
            return unseen + learned * (1 - unseen.sum(1, keepdim=True))
        if self.method == "vote":
            vote_fractions = self._compute_mean(self._compute_votes(outputs), outputs)
            return (vote_fractions + TIE_BREAK_WEIGHT * mean) / (1 + TIE_BREAK_WEIGHT)
        return mean

    def compute_meta_features(self, member_probabilities: Tensor) -> Tensor:
        """Return the meta-learner's input: the logarithm of `member_probabilities`, or votes."""
        if self.meta_input is not MetaInput.LOG_PROBABILITIES:
            votes = self._compute_votes(member_probabilities.split(self.output_counts, dim=1))
            if self.meta_input is MetaInput.ATTACK_VOTES:
                pairs = zip(votes, self.voters, strict=True)
                votes = [(vote * voter.is_attack).sum(1, keepdim=True) for vote, voter in pairs]
            return torch.cat(votes, dim=1)
        # Rounded, because trees split exactly at observed values and the last bit varies by CPU.
        return torch.round(torch.log(member_probabilities + LOG_EPSILON) * 1024) / 1024

    def _compute_votes(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return each member's one-hot predictions for its entry in `outputs`."""
        pairs = zip(self.voters, outputs, strict=True)
        return [voter.compute_votes(output) for voter, output in pairs]

    def _compute_mean(self, values: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
        """Return the mean of the members' `values`, mapped to the ensemble's classes.

        An anomaly detector has one value for attack and one for benign. Each is divided among the
        corresponding classes in proportion to the classifiers' probabilities in `outputs`.
        """
        total = self._sum_classifiers(values)
        detector_values = [v for i, v in enumerate(values) if i not in self.classifier_indices]
        if detector_values:
            class_weights = self._sum_classifiers(outputs) + 1e-12
            attack, benign = class_weights * self.is_attack, class_weights * (1 - self.is_attack)
            for value in detector_values:
                total = total + value[:, :1] * attack / attack.sum(1, keepdim=True)
                total = total + value[:, 1:] * benign / benign.sum(1, keepdim=True)
        return total / len(values)

    def _sum_classifiers(self, values: Sequence[Tensor]) -> Any:
        """Return the sum of the classifiers' `values`, mapped to the ensemble's classes."""
        return sum(values[i] @ self.voters[i].class_map for i in self.classifier_indices)
