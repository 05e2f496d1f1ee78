"""Conversion of a table's training and validation rows to the input of a model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.errors import IotctlError, format_list
from iotctl.models.base import FitInput
from iotctl.models.decision import ATTACK_CLASS, BENIGN_CLASS, DecisionRule
from iotctl.models.options import TrainOptions
from iotctl.models.precision import check_precision
from iotctl.models.registry import Hyperparameters
from iotctl.models.samples import (
    compute_prior_correction,
    create_samples,
    deduplicate_with_weights,
    sample_by_weight,
)
from iotctl.models.scoring import EncodedLabels, create_default_rule, sample_validation_rows
from iotctl.table.matrix import Floats, Vocabulary, learn_vocabulary, read_matrix
from iotctl.table.roles import TRAIN
from iotctl.table.steps.preparation import IMAGIFY_STEP
from iotctl.table.table import Mask, Table

MAX_CLASSES = 256
MAX_EARLY_STOPPING_ROWS = 100_000
NO_ROWS_MESSAGE = "the table has no training rows; see iotctl split"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    """The rows of a table, encoded for all models that take the same type of input.

    Attributes:
        fit_input: The input of `fit_model`; each grid point replaces its hyperparameters.
        rule: The model's classes, with the default threshold.
        vocabulary: The text values that have codes.
        valid_rows: The validation rows, neither deduplicated nor filtered.
        valid_matrix: The features of those rows.
        valid_labels: The labels of those rows.
    """

    fit_input: FitInput
    rule: DecisionRule
    vocabulary: Vocabulary
    valid_rows: Table
    valid_matrix: Floats
    valid_labels: EncodedLabels


def load_training_data(
    table: Table, hyperparameters: Hyperparameters, options: TrainOptions
) -> TrainingData:
    """Read the rows of `table` for the model of `hyperparameters`.

    A classifier gets the benign rows and the attack classes of `options`, or all classes if it
    names none. An anomaly detector gets the benign rows only. All seeds get the same rows.
    """
    spec, follows_paper = hyperparameters.spec, hyperparameters.follows_paper
    train_rows = table.select_split(TRAIN)
    if options.weight_column:
        train_rows = train_rows.filter(_read_row_weights(train_rows, options.weight_column) > 0)
    labels = EncodedLabels.from_table(train_rows)
    if labels.names and not labels.benign:
        _report_no_benign_class(hyperparameters, options)
    if spec.is_anomaly_detector:
        classes = _select_benign_classes(labels)
        benign_class = classes[0] if len(classes) == 1 else BENIGN_CLASS
        rule = DecisionRule([ATTACK_CLASS, benign_class], [benign_class])
    else:
        classes = _select_classes(labels, options.attack_classes)
        rule = create_default_rule(table.recipe, classes, labels.benign, options.variant)
    if spec.is_anomaly_detector or follows_paper:
        prior_correction = np.ones(len(classes), np.float32)
    else:
        prior_correction = compute_prior_correction(table.recipe, classes)
    train_y = labels.encode_against(classes)
    is_used, train_weights = _select_rows(train_rows, train_y, options)
    train_rows, train_y = train_rows.filter(is_used), train_y[is_used]
    image_step = table.recipe.get_last_step(IMAGIFY_STEP) if spec.uses_images else None
    vocabulary = image_step.params["vocabulary"] if image_step else learn_vocabulary(train_rows)
    if follows_paper and not image_step:  # label encoding numbers the values alphabetically
        vocabulary = {name: sorted(values) for name, values in vocabulary.items()}
    read_features = partial(read_matrix, features=table.features, vocabulary=vocabulary)

    valid_rows = sample_validation_rows(table)
    valid_matrix, valid_labels = read_features(valid_rows), EncodedLabels.from_table(valid_rows)
    valid_y = valid_labels.encode_against(classes)
    is_used, valid_weights = _select_rows(valid_rows, valid_y, options)
    build_samples = create_samples if follows_paper else deduplicate_with_weights
    train_matrix = read_features(train_rows)
    check_precision(train_rows, train_matrix)
    train_samples = build_samples(train_matrix, train_y, train_weights)
    valid_samples = build_samples(valid_matrix[is_used], valid_y[is_used], valid_weights)
    fit_input = FitInput(
        hyperparameters=hyperparameters,
        train=train_samples,
        valid=valid_samples.sample(MAX_EARLY_STOPPING_ROWS, seed=0),
        # The papers fit their scalers before they split.
        scaler_rows=read_features(table) if options.as_published else train_samples.x,
        class_count=len(classes),
        is_text=[name in vocabulary for name in table.features],
        prior_correction=prior_correction,
        image_arrays=image_step.arrays if image_step else {},
        is_benign=[name in labels.benign for name in classes],
        monotone_features=_build_monotone_mask(table, options.monotone_features),
    )
    return TrainingData(fit_input, rule, vocabulary, valid_rows, valid_matrix, valid_labels)


def _report_no_benign_class(hyperparameters: Hyperparameters, options: TrainOptions) -> None:
    """Warn that no class is benign, or raise if `hyperparameters` or `options` require one."""
    message = "no class is benign; name one with iotctl label --benign CLASS"
    requirements = {
        "--fpr": options.fpr is not None,
        "--monotone": options.monotone_features,
        f"the {hyperparameters.model}": hyperparameters.spec.is_anomaly_detector,
    }
    for subject, requires_benign in requirements.items():
        if requires_benign:
            raise IotctlError(f"{subject}: {message}")
    logger.warning("%s. Without one, score is empty and every row counts as an attack", message)


def _select_rows(
    rows: Table, y: NDArray[np.int32], options: TrainOptions
) -> tuple[Mask, Floats | None]:
    """Return the mask of the `rows` to fit on, and their weights if `options` names a column.

    A row whose class in `y` is -1 is never selected.
    """
    if not options.weight_column:
        return y >= 0, None
    row_weights = _read_row_weights(rows, options.weight_column) * (y >= 0)
    row_weights = sample_by_weight(row_weights, y, seed=0)
    return row_weights > 0, row_weights[row_weights > 0]


def _read_row_weights(rows: Table, column: str) -> Floats:
    """Return the values of `column` of `rows` as weights. A null is 1."""
    rows.require_columns(column)
    if column in rows.features:
        raise IotctlError(
            f"--weight: {column} is a feature; make it context with iotctl import --context"
        )
    if not rows.schema[column].is_numeric():
        raise IotctlError(f"--weight: {column} has the type {rows.schema[column]}, not a number")
    weights = rows.read([column]).to_series().cast(pl.Float32).fill_null(1).to_numpy()
    if len(invalid := weights[~(np.isfinite(weights) & (weights >= 0))]):
        raise IotctlError(
            f"--weight: {column} contains {invalid[0]:g}; a weight must be finite and at least 0"
        )
    return weights


def _build_monotone_mask(table: Table, names: Sequence[str] | None) -> NDArray[np.bool_] | None:
    """Return, for each feature of `table`, whether it is in `names`; or None without `names`."""
    if not names:
        return None
    if invalid := [n for n in names if n not in table.features or table.schema[n] == pl.String]:
        raise IotctlError(
            f"--monotone: the table has no numeric feature {format_list(invalid)}; "
            "see iotctl inspect"
        )
    return np.isin(table.features, names)


def _select_benign_classes(labels: EncodedLabels) -> list[str]:
    """Return the classes that an anomaly detector is fitted on: the benign `labels`."""
    if not labels.benign:
        raise IotctlError(NO_ROWS_MESSAGE)
    return labels.benign


def _select_classes(labels: EncodedLabels, attack_classes: Sequence[str]) -> list[str]:
    """Return a classifier's classes: the benign `labels` and `attack_classes` (default: all)."""
    if unknown_classes := [name for name in attack_classes if name not in labels.names]:
        raise IotctlError(
            f"--classes: no training row has the label {format_list(unknown_classes)}; "
            f"the labels are {format_list(labels.names, 12)}"
        )
    selected = {*(attack_classes or labels.names), *labels.benign}
    classes = [name for name in labels.names if name in selected]
    if not classes:
        raise IotctlError(NO_ROWS_MESSAGE)
    if len(classes) == 1:
        raise IotctlError(
            f"every training row is {classes[0]}; a classifier needs two classes "
            "(-m autoencoder needs benign rows only)"
        )
    if len(classes) > MAX_CLASSES:
        raise IotctlError(
            f"the label has {len(classes):,} classes, over the limit of {MAX_CLASSES}; "
            "check that it is the right column, or group classes with iotctl label"
        )
    return classes
