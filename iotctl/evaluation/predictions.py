"""Select the rows to score, and read their labels and each model's predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.errors import IotctlError, format_list
from iotctl.evaluation.metrics import UNDEFINED_AREAS, ConfusionMatrix, Metrics, Ranking
from iotctl.models.macro_f1 import requires_binary_comparison
from iotctl.models.scoring import get_decision_rule
from iotctl.table.matrix import Floats
from iotctl.table.recipe import Recipe, Step
from iotctl.table.roles import LABEL, PREDICTION, SCORE, SPLIT, SYNTHETIC, TEST
from iotctl.table.steps.datasets import LABEL_STEP
from iotctl.table.steps.inference import CLASSIFIER_STEPS, DETECT_STEP
from iotctl.table.steps.models import ClassifierParams, ModelParams
from iotctl.table.table import Mask, Table

Codes = NDArray[np.int32]
type ClassifierStep = Step[ClassifierParams]

MAX_CLASSES = 2000
BINARY_CLASSES = ("attack", "benign")
NO_PREDICTION_CLASS = "(no verdict)"  # appears in `--json`
NO_LABELS_MESSAGE = "no row has a label; pipe the table through iotctl label"


@dataclass(frozen=True)
class ClassColumn:
    """A column of labels or predictions.

    Attributes:
        codes: Each row's index into `names`, or -1 for null.
        names: The class names.
        benign: The names that are benign classes.
        is_relabelled: The labels were assigned or renamed after the predictions were made.
    """

    codes: Codes
    names: Sequence[str]
    benign: Sequence[str]
    is_relabelled: bool = False

    def to_binary(self) -> ClassColumn:
        """Return the column with the classes `attack` and `benign`. Null becomes `benign`."""
        is_benign = np.array([*(name in self.benign for name in self.names), True], np.int32)
        return ClassColumn(is_benign[self.codes], BINARY_CLASSES, BINARY_CLASSES[1:])

    def encode_against(self, classes: Sequence[str], default: str = NO_PREDICTION_CLASS) -> Codes:
        """Return each row's index into `classes`, or -1. A null row has the class `default`."""
        indices = {name: index for index, name in enumerate(classes)}
        lookup = np.array([indices.get(name, -1) for name in (*self.names, default)], np.int32)
        return lookup[self.codes]


@dataclass(frozen=True)
class Predictions:
    """One model's predictions, aligned with the labels.

    Attributes:
        classes: The sorted union of the labels and the predicted classes.
        is_benign: For each of `classes`, whether it is benign.
        actual: Each row's label, as an index into `classes`.
        predicted: Each row's prediction, as an index into `classes`.
        scores: Each row's attack score, if the model gives one.
        is_binary: The classes were reduced to `attack` and `benign`.
    """

    classes: Sequence[str]
    is_benign: Mask
    actual: Codes
    predicted: Codes
    scores: Floats | None
    is_binary: bool

    @property
    def is_attack(self) -> Mask:
        """For each row, whether its label is an attack."""
        return ~self.is_benign[self.actual]

    @property
    def is_flagged(self) -> Mask:
        """For each row, whether its prediction is an attack."""
        return ~self.is_benign[self.predicted]

    def build_confusion_matrix(self) -> ConfusionMatrix:
        """Count the rows by label and prediction."""
        return ConfusionMatrix.from_codes(self.actual, self.predicted, self.is_benign)

    def build_ranking(self) -> Ranking | None:
        """Rank attack and benign rows by score. Return None without scores or a benign class."""
        if self.scores is None or not self.is_benign.any():
            return None
        return Ranking.from_scores(self.scores, self.is_attack)

    def compute_metrics(self) -> Metrics:
        """Return the metrics of the confusion matrix and the areas of the ranking."""
        ranking = self.build_ranking()
        areas = ranking.compute_metrics() if ranking else UNDEFINED_AREAS
        return self.build_confusion_matrix().compute_metrics() | areas

    def compute_alarm_rates(self, label_codes: Codes, names: Sequence[str]) -> dict[str, float]:
        """Return, for each label, the fraction of its rows predicted as any attack.

        `label_codes` holds each row's index into `names`, which are never reduced to two classes.
        """
        if not self.is_benign.any():
            return {}
        flagged_counts = np.bincount(label_codes, self.is_flagged)
        row_counts = np.bincount(label_codes)
        counts = zip(names, flagged_counts, row_counts, strict=False)
        return {name: flagged / total for name, flagged, total in counts if total}

    def select_rows(self, mask: Mask | NDArray[np.intp]) -> Predictions:
        """Return the predictions for the rows that `mask`, or an array of indices, selects."""
        scores = None if self.scores is None else self.scores[mask]
        return replace(
            self, actual=self.actual[mask], predicted=self.predicted[mask], scores=scores
        )


def find_classifier_step(recipe: Recipe) -> ClassifierStep | None:
    """Return the step of `recipe` that wrote `prediction`, or None if another tool wrote it."""
    return recipe.find_last_step(*CLASSIFIER_STEPS)


def select_scored_rows(table: Table, split: str | None) -> tuple[Table, str | None]:
    """Return the labelled rows of `split` in `table`, and the name of the split.

    `split` defaults to `test`. For the output of `detect`, and for another tool's table without a
    split column, it stays None, which selects every labelled row.
    """
    if PREDICTION not in table.schema:
        raise IotctlError("the table has no predictions; pipe it through iotctl train or detect")
    table.require_columns(LABEL)
    step = find_classifier_step(table.recipe)
    is_experiment = not DETECT_STEP.matches(step) if step else SPLIT in table.schema
    if is_experiment:
        split = split or TEST
    condition = pl.col(LABEL).is_not_null()
    if split:
        table.require_columns(SPLIT)
        condition &= pl.col(SPLIT) == split
    # A published protocol that balances before it splits also scores synthetic rows.
    if SYNTHETIC in table.schema and not (split and table.recipe.leaked):
        condition &= ~pl.col(SYNTHETIC).fill_null(False)
    rows = table.filter(table.compute_mask(condition))
    if rows.row_count:
        return rows, split
    if split:
        raise IotctlError(
            f"the table has no labelled {split} rows; "
            f"give {split} a nonzero ratio with iotctl split --ratios"
        )
    raise IotctlError(NO_LABELS_MESSAGE)


def encode_labels(rows: Table) -> tuple[Codes, list[str]]:
    """Return the label codes of `rows` and the class names. Raise above `MAX_CLASSES`."""
    codes, names = rows.encode_column(LABEL)
    if len(names) > MAX_CLASSES:
        raise IotctlError(
            f"the rows have {len(names):,} classes ({format_list(names, 3)}), and the limit is "
            f"{MAX_CLASSES:,}; group them with iotctl label --map"
        )
    return codes, names


def read_labels(rows: Table, step: ClassifierStep | None) -> ClassColumn:
    """Read the labels of `rows`. A class is benign if the recipe or `step` declares it so."""
    codes, names = encode_labels(rows)
    model_benign = step.params["benign"] if step else []
    recipe_benign = rows.recipe.select_benign(names)
    benign = [name for name in names if name in (*recipe_benign, *model_benign)]
    if step and DETECT_STEP.matches(step) and model_benign and not benign and len(names) > 1:
        _check_all_attacks(names, rows.recipe, step.params["classes"])
    later_steps = rows.recipe.steps[rows.recipe.steps.index(step) :] if step else ()
    return ClassColumn(codes, names, benign, any(map(_is_relabelling, later_steps)))


def read_final_predictions(
    rows: Table, step: ClassifierStep | None
) -> tuple[ClassColumn, Floats | None]:
    """Read the `prediction` column that `step` wrote, and `score` if it holds any number."""
    codes, names = rows.encode_column(PREDICTION)
    if step:
        benign = step.params["benign"]
    elif len(names) > MAX_CLASSES:
        raise IotctlError(
            f"column prediction has {len(names):,} distinct values ({format_list(names, 3)}); "
            "it must contain class names"
        )
    else:
        benign = rows.recipe.select_benign(names)
    scores = rows.read([SCORE]).to_series() if SCORE in rows.schema else pl.Series()
    has_scores = scores.dtype.is_numeric() and scores.null_count() < len(scores)
    return ClassColumn(codes, names, benign), fill_missing_scores(scores) if has_scores else None


def fill_missing_scores(scores: pl.Series) -> Floats:
    """Convert `scores` to an array. Null and NaN become -inf, which is below every threshold."""
    numbers = scores if scores.dtype.is_float() else scores.cast(pl.Float64)
    return numbers.fill_nan(None).fill_null(-np.inf).to_numpy()


def iter_probabilities(rows: Table, model: Step[ModelParams]) -> Iterator[Floats]:
    """Yield the class probabilities of `model` for each batch of `rows`."""
    for batch in rows.iter_batches(model.params["columns"]):
        yield batch.to_numpy(order="c")


def compute_member_predictions(
    rows: Table, model: Step[ModelParams]
) -> tuple[ClassColumn, Floats | None]:
    """Recompute the predictions and scores of an earlier `model` from its probability columns."""
    rule = get_decision_rule(model)
    codes, scores = [], []
    for probabilities in iter_probabilities(rows, model):
        codes.append(rule.predict(probabilities).astype(np.int32))
        scores.append(rule.compute_scores(probabilities))
    predicted = ClassColumn(np.concatenate(codes), rule.classes, rule.benign)
    return predicted, np.concatenate(scores) if rule.benign else None


def align_predictions(
    labels: ClassColumn, predicted: ClassColumn, scores: Floats | None, step: ClassifierStep | None
) -> Predictions:
    """Encode `labels` and `predicted` against one list of classes.

    Both are reduced to `attack` and `benign` if the model of `step` names its classes differently
    from the labels. A row without a prediction raises no alert, so it counts as benign.
    """
    if step:
        is_binary = requires_binary_comparison(
            get_decision_rule(step), labels.names, labels.benign, labels.is_relabelled
        )
    else:
        is_binary = _has_different_foreign_classes(labels, predicted)
    if is_binary:
        labels, predicted = labels.to_binary(), predicted.to_binary()
    benign = {*labels.benign, *predicted.benign}
    default_class = min(predicted.benign or benign, default=NO_PREDICTION_CLASS)
    predicted_names = {(*predicted.names, default_class)[i] for i in np.unique(predicted.codes)}
    classes = sorted({*labels.names, *predicted_names})
    return Predictions(
        classes=classes,
        is_benign=np.array([name in benign for name in classes]),
        actual=labels.encode_against(classes),
        predicted=predicted.encode_against(classes, default_class),
        scores=scores,
        is_binary=is_binary,
    )


def _check_all_attacks(names: Sequence[str], recipe: Recipe, model_classes: Sequence[str]) -> None:
    """Raise unless all of `names` are known to be attacks.

    Labels such as 0 and 1 usually include a benign class that `recipe` does not declare.
    """
    has_constant_label = any("as" in step.params for step in recipe.find_steps(LABEL_STEP))
    if not (recipe.benign or has_constant_label or set(names) <= set(model_classes)):
        raise IotctlError(
            f"none of the labels is known to be benign ({format_list(names)}); name it with "
            "iotctl label --benign CLASS or, if all are attacks, use label --as attack"
        )


def _is_relabelling(step: Step) -> bool:
    """Return whether the labels after `step` can differ from those that the model was fitted on."""
    if LABEL_STEP.matches(step):
        return bool(step.params.get("renamed") or step.params.get("rules") or step.params.get("as"))
    return DETECT_STEP.matches(step)


def _has_different_foreign_classes(labels: ClassColumn, predicted: ClassColumn) -> bool:
    """Return whether another tool's `predicted` column uses other class names than `labels`."""
    label_names, predicted_names = set(labels.names), set(predicted.names)
    if labels.benign and predicted.benign:
        predicted_attacks = predicted_names - set(predicted.benign)
        has_common_attack = not predicted_attacks or bool(label_names & predicted_attacks)
        return not (label_names & set(predicted.benign) and has_common_attack)
    if min(len(label_names), len(predicted_names)) > 1 and not label_names & predicted_names:
        raise IotctlError(
            f"the predictions ({format_list(predicted.names, 4)}) and the labels "
            f"({format_list(labels.names, 4)}) have no class in common; use the same class names"
        )
    return False
