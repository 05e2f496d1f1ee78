"""Probabilities from a model outside iotctl, recorded as a trained model."""

import hashlib
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from iotctl.errors import IotctlError, UsageError, format_list
from iotctl.models.decision import DecisionRule
from iotctl.models.registry import EXTERNAL_MODEL, TUNED_VARIANT, Hyperparameters
from iotctl.models.scoring import (
    EncodedLabels,
    apply_fpr,
    find_data_step,
    format_probability_columns,
    get_model_names,
    make_unique_name,
    measure_macro_f1,
    sample_validation_rows,
)
from iotctl.table.matrix import Floats, read_matrix
from iotctl.table.roles import SPLIT
from iotctl.table.steps.models import TRAIN_STEP, TrainParams
from iotctl.table.table import Table
from iotctl.table.versions import get_training_versions

SUM_TOLERANCE = 0.01


def add_external_model(
    table: Table,
    name: str,
    probabilities: ArrayLike,
    classes: Sequence[str],
    fpr: float | None,
    seed: int,
) -> Table:
    """Return `table` with the model `name`, whose `probabilities` have a column for each class.

    `classes` names those columns, `fpr` sets the threshold, and `seed` is only recorded.
    """
    if SPLIT not in table.schema or not table.recipe.steps:
        raise IotctlError(
            "the table has no recorded split; call split_rows first, and fit the model on the "
            "rows whose split is train"
        )
    _check_classes(classes, EncodedLabels.from_table(table).names)
    matrix = _to_probability_matrix(probabilities, table.row_count, len(classes))
    matrix, classes = np.ascontiguousarray(matrix[:, np.argsort(classes)]), sorted(classes)
    unique_name = make_unique_name(name, get_model_names(table.recipe))
    columns = format_probability_columns(unique_name, classes)
    table = table.attach(pl.DataFrame(matrix, schema=columns, orient="row"))

    rule, macro_f1 = DecisionRule(classes, table.recipe.select_benign(classes)), None
    valid_rows = sample_validation_rows(table)
    labels, valid_matrix = (
        EncodedLabels.from_table(valid_rows),
        read_matrix(valid_rows, columns, {}),
    )
    rule = apply_fpr(rule, fpr, labels, valid_matrix)
    if valid_rows.row_count:
        macro_f1 = measure_macro_f1(labels, rule, valid_matrix)
    params = TrainParams(
        name=unique_name,
        classes=classes,
        benign=list(rule.benign),
        threshold=rule.threshold,
        columns=columns,
        model=EXTERNAL_MODEL,
        variant=TUNED_VARIANT,
        seed=seed,
        fpr=fpr,
        settings={"name": name, "model": EXTERNAL_MODEL, "fpr": fpr},
        valid_macro_f1=macro_f1,
        vocabulary={},
        chosen=Hyperparameters(EXTERNAL_MODEL, seed).to_json(),
        parameters=0,
        versions=get_training_versions(),
        sha256=hashlib.sha256(matrix.data).hexdigest(),  # other probabilities give another step id
    )
    return table.attach(rule.build_predictions(matrix)).add_step(
        TRAIN_STEP,
        params,
        inputs=table.features,
        parents=[find_data_step(table.recipe)],
        learned=True,
    )


def _check_classes(classes: Sequence[str], label_names: Sequence[str]) -> None:
    """Raise `UsageError` unless `classes` are at least two distinct entries of `label_names`."""
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise UsageError(f"classes is {list(classes)}; it must have two or more distinct names")
    if unknown_classes := [name for name in classes if name not in label_names]:
        raise UsageError(
            f"classes: no row has the label {format_list(unknown_classes)}; "
            f"the labels are {format_list(label_names, 12)}"
        )


def _to_probability_matrix(probabilities: ArrayLike, row_count: int, class_count: int) -> Floats:
    """Validate `probabilities`, and return them as `row_count` rows of `class_count` values."""
    try:
        matrix = np.asarray(probabilities, np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"probabilities must be an array of numbers: {error}") from None
    if matrix.shape == (row_count,) and class_count == 2:
        matrix = np.stack([1 - matrix, matrix], axis=1)
    if matrix.shape != (row_count, class_count):
        raise UsageError(
            f"probabilities has the shape {matrix.shape}, not {(row_count, class_count)}; "
            "give one row for every row of the table, in its order, and one column for each class"
        )
    sums = matrix.sum(axis=1, keepdims=True)
    is_valid = (matrix >= 0).all(axis=1) & (np.abs(sums[:, 0] - 1) <= SUM_TOLERANCE)
    if not is_valid.all():
        raise UsageError(
            f"probabilities: the values of row {is_valid.argmin()} must be at least 0 and sum to 1"
        )
    return (matrix / sums).astype(np.float32)
