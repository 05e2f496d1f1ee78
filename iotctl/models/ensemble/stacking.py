"""Stacking: a meta-learner that is fitted on the members' outputs.

It follows "Meta-Learner-Based Approach for Detecting Attacks on Internet of Things Networks".
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from iotctl.errors import IotctlError
from iotctl.models.base import FitInput, FittedModel, fit_model
from iotctl.models.decision import DecisionRule
from iotctl.models.ensemble.combiner import Combiner, Members, MetaInput
from iotctl.models.registry import META_LEARNERS
from iotctl.models.samples import create_samples, deduplicate_with_weights
from iotctl.models.scoring import EncodedLabels, measure_macro_f1, sample_validation_rows
from iotctl.models.torch_utils import wrap_module
from iotctl.table.matrix import Floats, read_matrix
from iotctl.table.recipe import to_json_value
from iotctl.table.roles import TEST, TRAIN
from iotctl.table.table import Table

FOLD_COUNT = 5
MAX_META_ROWS = 50_000


@dataclass(frozen=True)
class Stack:
    """The selected `meta_learner`, and the macro-F1 of each candidate by name.

    `valid_probabilities` is its output on the validation rows, each from a fit without that row.
    """

    meta_learner: FittedModel
    macro_f1_by_learner: dict[str, float]
    valid_probabilities: Floats


@dataclass(frozen=True)
class Stacker:
    """Fits and applies meta-learners over `members`, from `meta_input` to the classes of `rule`."""

    members: Members
    rule: DecisionRule
    meta_input: MetaInput
    seed: int

    def build_combiner(self, meta_learner: FittedModel | None = None) -> Combiner:
        """Return the combiner of the members with `meta_learner`."""
        return Combiner(self.members, "stack", self.meta_input, meta_learner)

    def read_outputs(self, table: Table) -> tuple[Floats, EncodedLabels]:
        """Return the members' probabilities and the labels of the rows of `table`."""
        outputs = read_matrix(table, self.build_combiner().columns, {})
        return outputs, EncodedLabels.from_table(table)

    def encode_classes(self, labels: EncodedLabels) -> NDArray[np.int32]:
        """Return the index in the stack's classes of each of `labels`, or -1 if it has none."""
        if self.meta_input is not MetaInput.ATTACK_VOTES:
            return labels.encode_against(self.rule.classes)
        is_benign = labels.encode_against(labels.benign) >= 0
        indices = np.where(is_benign, self.rule.is_benign.argmax(), self.rule.is_benign.argmin())
        return np.where(labels.codes >= 0, indices, -1).astype(np.int32)

    def fit_learner(self, learner: str, outputs: Floats, y: NDArray[np.int32]) -> FittedModel:
        """Fit the meta-learner named `learner` on the members' `outputs` and the classes `y`.

        Rows whose class is -1, which no member has, are ignored.
        """
        outputs, y = outputs[y >= 0], y[y >= 0]
        class_indices, dense_y = np.unique(y, return_inverse=True)
        if len(class_indices) < 2:
            raise IotctlError("stacking needs validation rows of two classes; try --method mean")
        meta_features = wrap_module(self.build_combiner().compute_meta_features)(outputs)
        # Votes have a few distinct rows, which a learner needs in their true numbers.
        is_paper = self.meta_input is MetaInput.ATTACK_VOTES
        build_samples = create_samples if is_paper else deduplicate_with_weights
        samples = build_samples(meta_features, dense_y.astype(np.int32))
        samples = samples.sample(MAX_META_ROWS, self.seed)
        model = fit_model(
            FitInput(
                hyperparameters=replace(META_LEARNERS[learner], seed=self.seed),
                train=samples,
                valid=create_samples(samples.x[:0], samples.y[:0]),
                scaler_rows=samples.x,
                class_count=len(class_indices),
                is_text=[False] * samples.x.shape[1],
                prior_correction=np.ones(len(class_indices), np.float32),
            )
        )
        classes = [self.rule.classes[index] for index in class_indices]
        params = to_json_value({**model.params, "learner": learner, "classes": classes})
        return FittedModel(params, model.arrays)

    def predict_out_of_fold(self, learner: str, outputs: Floats, y: NDArray[np.int32]) -> Floats:
        """Return cross-validated probabilities of `learner` for `outputs`, stratified by `y`."""
        shuffled = np.random.default_rng(self.seed).permutation(len(y))
        folds = np.empty(len(y), int)
        folds[shuffled[np.argsort(y[shuffled], kind="stable")]] = np.arange(len(y)) % FOLD_COUNT
        probabilities = np.empty((len(y), len(self.rule.classes)), np.float32)
        for in_fold in (folds == fold for fold in np.unique(folds)):
            model = self.fit_learner(learner, outputs[~in_fold], y[~in_fold])
            probabilities[in_fold] = self.build_combiner(model).predict(outputs[in_fold])
        return probabilities


def fit_stack(table: Table, stacker: Stacker, meta: str, as_published: bool) -> Stack:
    """Fit the meta-learner `meta` of `stacker` on `table`; `auto` tries them all.

    It is fitted and selected on the validation rows. `as_published` reproduces the paper's two
    leaks instead: it is fitted on the members' training rows and selected on the test rows.
    """
    learners = list(META_LEARNERS) if meta == "auto" else [meta]
    return (_fit_published_stack if as_published else _fit_stack)(table, stacker, learners)


def _fit_stack(table: Table, stacker: Stacker, learners: list[str]) -> Stack:
    """Cross-validate `learners` of `stacker` on the validation rows of `table`; fit the best."""
    outputs, labels = stacker.read_outputs(sample_validation_rows(table))
    y = stacker.encode_classes(labels)
    probabilities = {name: stacker.predict_out_of_fold(name, outputs, y) for name in learners}
    scores = {n: measure_macro_f1(labels, stacker.rule, probabilities[n]) for n in learners}
    best = max(scores, key=scores.__getitem__)
    return Stack(stacker.fit_learner(best, outputs, y), scores, probabilities[best])


def _fit_published_stack(table: Table, stacker: Stacker, learners: list[str]) -> Stack:
    """Fit `learners` of `stacker` on the training rows of `table`; select on its test rows."""
    train_outputs, train_labels = stacker.read_outputs(table.select_split(TRAIN))
    y = stacker.encode_classes(train_labels)
    models = {name: stacker.fit_learner(name, train_outputs, y) for name in learners}
    test_outputs, test_labels = stacker.read_outputs(table.select_split(TEST))
    scores = {
        name: measure_macro_f1(
            test_labels, stacker.rule, stacker.build_combiner(model).predict(test_outputs)
        )
        for name, model in models.items()
    }
    best = models[max(scores, key=scores.__getitem__)]
    valid_outputs, _ = stacker.read_outputs(sample_validation_rows(table))
    return Stack(best, scores, stacker.build_combiner(best).predict(valid_outputs))
