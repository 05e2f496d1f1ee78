"""What `train` and `ensemble` share: validation of a model, and its score columns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.errors import IotctlError
from iotctl.models.base import Predict
from iotctl.models.decision import (
    DEFAULT_THRESHOLD,
    PREDICTION_SCHEMA,
    DecisionRule,
    compute_threshold,
)
from iotctl.models.evidence import FLOW_COLUMNS, PACKET_COLUMN, compute_evidence_thresholds
from iotctl.models.macro_f1 import compute_macro_f1, requires_binary_comparison
from iotctl.models.registry import PAPER_VARIANT
from iotctl.models.samples import build_index_map
from iotctl.table.cache import cache_columns
from iotctl.table.matrix import Floats, Vocabulary, to_matrix
from iotctl.table.recipe import Recipe, Step
from iotctl.table.roles import LABEL, VALID
from iotctl.table.steps.capture import EXTRACT_STEP
from iotctl.table.steps.models import MODEL_STEPS, ClassifierParams, is_model_step
from iotctl.table.steps.reports import EVALUATE_STEP, PROFILE_STEP
from iotctl.table.steps.simulation import SIMULATE_STEP
from iotctl.table.table import Table

MAX_VALIDATION_ROWS = 1_000_000


@dataclass(frozen=True)
class EncodedLabels:
    """Labels as `codes`, which index `names` and are -1 for null. `benign` is part of `names`."""

    codes: NDArray[np.int32]
    names: list[str]
    benign: list[str]

    @staticmethod
    def from_table(table: Table) -> EncodedLabels:
        """Read and encode the labels of `table`."""
        codes, names = table.encode_column(LABEL)
        return EncodedLabels(codes, names, table.recipe.select_benign(names))

    def encode_against(self, classes: Sequence[str]) -> NDArray[np.int32]:
        """Return the index of each row's label in `classes`, or -1 if it is absent."""
        return build_index_map(self.names, classes)[self.codes]


def sample_validation_rows(table: Table) -> Table:
    """Return at most `MAX_VALIDATION_ROWS` validation rows of `table`, the same in every stage."""
    return table.select_split(VALID).sample(MAX_VALIDATION_ROWS, seed=0)


def measure_macro_f1(labels: EncodedLabels, rule: DecisionRule, probabilities: Floats) -> float:
    """Return the macro-F1 that `evaluate` reports for `rule`'s predictions from `probabilities`.

    Rows whose entry in `labels` is null are ignored.
    """
    is_labelled = labels.codes >= 0
    benign_names = {*labels.benign, *rule.benign}
    classes = sorted({*labels.names, *rule.classes})
    actual = labels.encode_against(classes)[is_labelled]
    predicted = build_index_map(rule.classes, classes)[rule.predict(probabilities)[is_labelled]]
    if requires_binary_comparison(rule, labels.names, benign_names):
        is_benign = np.array([name in benign_names for name in classes], np.int32)
        actual, predicted = is_benign[actual], is_benign[predicted]
    true_positives, support, predicted_counts = (
        np.bincount(codes, minlength=len(classes))
        for codes in (actual[actual == predicted], actual, predicted)
    )
    return float(compute_macro_f1(true_positives, support, predicted_counts))


def apply_fpr(
    rule: DecisionRule, fpr: float | None, labels: EncodedLabels, probabilities: Floats
) -> DecisionRule:
    """Return `rule` with the threshold that gives the false positive rate `fpr`, unless it is None.

    `labels` and `probabilities` describe the validation rows.

    Raises:
        ThresholdError: Only a threshold that flags no row gives `fpr`.
    """
    if fpr is None:
        return rule
    is_benign = labels.encode_against(labels.benign) >= 0
    if not is_benign.any():
        raise IotctlError(
            "--fpr needs benign validation rows, and there are none; see iotctl split"
        )
    benign_scores = rule.compute_scores(probabilities[is_benign])
    return rule.with_threshold(compute_threshold(benign_scores, fpr))


def choose_evidence_thresholds(
    valid_rows: Table, labels: EncodedLabels, rule: DecisionRule, probabilities: Floats
) -> dict[str, float] | None:
    """Return the evidence that opens an incident of each attack class of `rule`.

    `labels` and `probabilities` describe `valid_rows`. The result is None unless those include
    benign flows from iotctl's meter: a public table's addresses and times say little about a
    network, and its mislabelled rows would silence a class.
    """
    recipe = valid_rows.recipe
    is_metered = any(EXTRACT_STEP.matches(s) or SIMULATE_STEP.matches(s) for s in recipe.steps)
    is_benign = labels.encode_against(labels.benign) >= 0
    if not (is_metered and set(FLOW_COLUMNS) <= set(valid_rows.schema) and is_benign.any()):
        return None
    is_flagged = ~rule.is_benign[rule.predict(probabilities)]
    columns = [name for name in (*FLOW_COLUMNS, LABEL, PACKET_COLUMN) if name in valid_rows.schema]
    flows = valid_rows.filter(is_flagged).read(columns).cast({LABEL: pl.String})
    flows = flows.hstack(rule.build_predictions(probabilities[is_flagged]))
    attack_classes = [name for name in rule.classes if name not in rule.benign]
    return compute_evidence_thresholds(flows, attack_classes, labels.benign)


def get_decision_rule(model: Step[ClassifierParams]) -> DecisionRule:
    """Return the decision rule that the step `model` stores."""
    params = model.params
    uses_argmax = params.get("argmax", False)
    return DecisionRule(params["classes"], params["benign"], params["threshold"], uses_argmax)


def create_default_rule(
    recipe: Recipe, classes: Sequence[str], benign: Sequence[str], variant: str
) -> DecisionRule:
    """Return the rule of a `variant` classifier of `classes`, of which `benign` are no attacks.

    A paper's model predicts by argmax. Otherwise `simulate` can set the threshold in `recipe`.
    """
    if variant == PAPER_VARIANT:
        return DecisionRule(classes, benign, uses_argmax=True)
    step = recipe.find_last_step(SIMULATE_STEP)
    threshold = step.params["training"]["threshold"] if step else DEFAULT_THRESHOLD
    return DecisionRule(classes, benign, threshold)


def find_data_step(recipe: Recipe) -> Step:
    """Return the last step of `recipe` before any trailing models and their reports.

    It is the parent of a new model, which does not depend on the models trained before it.
    """
    step = recipe.steps[-1]
    while is_model_step(step) or EVALUATE_STEP.matches(step) or PROFILE_STEP.matches(step):
        step = recipe.get_step(step.parents[0])
    return step


def make_unique_name(name: str, used_names: Collection[str]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not in `used_names`."""
    candidates = (name, *(f"{name}-{number}" for number in range(2, len(used_names) + 2)))
    return next(candidate for candidate in candidates if candidate not in used_names)


def get_model_names(recipe: Recipe) -> list[str]:
    """Return the names of the models and ensembles in `recipe`."""
    return [step.params["name"] for step in recipe.find_steps(*MODEL_STEPS)]


def format_probability_columns(model_name: str, classes: Sequence[str]) -> list[str]:
    """Return the names of the columns with the probabilities of `model_name` for `classes`."""
    return [f"p.{model_name}.{class_name}" for class_name in classes]


def add_score_columns(
    table: Table,
    name: str,
    rule: DecisionRule,
    input_columns: Sequence[str],
    vocabulary: Vocabulary,
    predict: Predict,
) -> tuple[Table, str, list[str]]:
    """Add a model's probabilities to `table`, and set `prediction` and `score` by `rule`.

    `predict` receives `input_columns`, with text encoded by `vocabulary`.

    Returns:
        The table, `name` made unique among its models, and the names of the probability columns.
    """
    name = make_unique_name(name, get_model_names(table.recipe))
    columns = format_probability_columns(name, rule.classes)

    def score_batch(batch: pl.DataFrame) -> pl.DataFrame:
        probabilities = predict(to_matrix([batch[column] for column in input_columns], vocabulary))
        frame = pl.DataFrame(probabilities, schema=columns, orient="row")
        return frame.hstack(rule.build_predictions(probabilities))

    schema = dict.fromkeys(columns, pl.Float32) | PREDICTION_SCHEMA
    scored = table.derive(schema, input_columns, score_batch)
    return cache_columns(scored, table, schema), name, columns
