"""Measure the properties of a table that make its scores misleading."""

import numpy as np
import polars as pl

from iotctl.errors import IotctlError
from iotctl.evaluation.audit.shortcuts import ShortcutSample, normalize_column
from iotctl.evaluation.predictions import NO_LABELS_MESSAGE, Codes, encode_labels
from iotctl.prepare.arrays import find_run_starts
from iotctl.prepare.duplicates import hash_table_rows
from iotctl.prepare.split import ensure_split
from iotctl.table.recipe import Json, to_json_value
from iotctl.table.roles import CAPTURE, LABEL, SPLIT, SYNTHETIC, TEST, TWIN
from iotctl.table.table import Table

MIN_TEST_ROWS = 20


def measure_table(table: Table, seed: int) -> Json:
    """Return the measurements of the real, labelled rows of `table`, by their keys in `--json`.

    A table without a split is measured under the default split for `seed`.
    """
    table.require_columns(LABEL)
    if not table.features:
        raise IotctlError("the table has no features; name some with iotctl import --feature")
    if SYNTHETIC in table.schema:
        table = table.filter(~table.compute_mask(pl.col(SYNTHETIC)))
    labelled = table.filter(table.compute_mask(pl.col(LABEL).is_not_null()))
    if not labelled.row_count:
        raise IotctlError(NO_LABELS_MESSAGE)
    labels, classes = encode_labels(labelled)
    rows = ensure_split(labelled, seed)
    is_test = rows.compute_mask(pl.col(SPLIT) == TEST)
    test_counts = np.bincount(labels[is_test], minlength=len(classes))
    twin_count = int((rows.compute_mask(pl.col(TWIN)) & is_test).sum())
    measurements = {
        "rows": rows.row_count,
        "unlabelled_rows": table.row_count - rows.row_count,
        "features": len(rows.features),
        "classes": len(classes),
        "split": "own" if SPLIT in table.schema else "default",
        "test_rows": test_counts.sum(),
        "twin_rows": twin_count,
        "twin_share": twin_count / test_counts.sum() if is_test.any() else None,
        **_measure_duplicates(rows, labels, classes),
        **_measure_shortcuts(ShortcutSample.from_table(rows, labels, classes, ~is_test, seed)),
        "constant_columns": _find_constant_features(rows),
        "small_classes": {
            name: count
            for name, count in zip(classes, test_counts, strict=True)
            if count < MIN_TEST_ROWS
        },
        **_measure_captures(rows, labels, classes),
    }
    return to_json_value(measurements)


def _measure_duplicates(table: Table, labels: Codes, classes: list[str]) -> Json:
    """Count the rows of `table` with equal features, and those whose `labels` conflict.

    A model gives equal rows one prediction, so it misclassifies all but their most frequent label.
    """
    # With the label in the low bits of the hash, one sort groups rows by features, then by label.
    label_bits = len(classes).bit_length()
    keys = hash_table_rows(table)
    keys <<= label_bits
    keys |= labels.view(np.uint32)
    keys.sort()
    is_repeated = np.zeros(table.row_count, bool)
    is_repeated[1:] = (keys[1:] ^ keys[:-1]) < 1 << label_bits
    duplicate_count = int(is_repeated.sum())
    is_repeated[:-1] |= is_repeated[1:]  # include the first row of each group
    keys = keys[is_repeated]

    # A run has equal features and an equal label. A group is all runs with equal features.
    run_starts = find_run_starts(keys)
    run_sizes, run_keys = np.diff(run_starts, append=len(keys)), keys[run_starts]
    group_starts = find_run_starts(run_keys >> label_bits)
    runs_per_group = np.diff(group_starts, append=len(run_keys))
    error_count = int(run_sizes.sum() - np.maximum.reduceat(run_sizes, group_starts).sum())
    is_conflicting = np.repeat(runs_per_group > 1, runs_per_group)
    conflicting_labels = (run_keys[is_conflicting] % (1 << label_bits)).astype(np.intp)
    conflict_counts = np.bincount(conflicting_labels, run_sizes[is_conflicting])
    return {
        "duplicate_rows": duplicate_count,
        "duplicate_share": duplicate_count / table.row_count,
        "most_copies": np.add.reduceat(run_sizes, group_starts).max(initial=1),
        "conflicting_rows": run_sizes[is_conflicting].sum(),
        "conflicting_classes": {
            classes[code]: int(conflict_counts[code])
            for code in np.argsort(-conflict_counts, kind="stable")
            if conflict_counts[code]
        },
        "accuracy_ceiling": 1 - error_count / table.row_count,
    }


def _measure_shortcuts(sample: ShortcutSample | None) -> Json:
    """Score each feature of `sample`, the row position and the pattern of missing values."""
    scores, missing_classes, null_masks = {}, {}, []
    position_score = pattern_score = None
    if sample:
        for name, column in sample.iter_features():
            scores[name] = sample.score_column(column)
            if column.has_nulls():
                null_masks.append(column.is_null().to_numpy())
                if classes := sample.find_missing_classes(column):
                    missing_classes[name] = classes
        position_score = sample.score_column(pl.Series(sample.row_indices))
        if null_masks:
            patterns = [row.tobytes().hex() for row in np.packbits(np.column_stack(null_masks), 1)]
            pattern_score = sample.score_column(pl.Series("pattern", patterns))
    ranked_names = sorted(scores, key=lambda name: -scores[name].skill)
    return {
        "majority_share": sample and sample.class_fractions.max(),
        "shortcuts": [name for name in ranked_names if scores[name].is_shortcut],
        "single_features": {name: scores[name].to_json() for name in ranked_names},
        "row_position": position_score and position_score.to_json(),
        "missing_pattern": pattern_score and pattern_score.to_json(),
        "missing_by_class": missing_classes,
    }


def _find_constant_features(table: Table) -> list[str]:
    """Return the features of `table` that have a single value.

    Only the columns that are constant in the first batch are read further.
    """
    candidates = {
        column.name: values
        for column in next(table.iter_batches(table.features))
        if len(values := normalize_column(column).unique()) == 1
    }
    for batch in table.iter_batches(list(candidates)) if candidates else ():
        candidates = {
            name: value
            for name, value in candidates.items()
            if normalize_column(batch[name]).eq_missing(value).all()
        }
        if not candidates:
            break
    return list(candidates)


def _measure_captures(table: Table, labels: Codes, classes: list[str]) -> Json:
    """Count the captures of `table`, and list the `classes` whose rows come from only one."""
    captures, names = table.encode_column(CAPTURE) if CAPTURE in table.schema else (labels[:0], [])
    if not names:
        return {"captures": None, "single_capture_classes": []}
    # Take any one capture of each class, then look for rows of the class from another.
    reference = np.empty(len(classes), np.int32)
    reference[labels] = captures
    is_single = reference >= 0
    is_single[labels[captures != reference[labels]]] = False
    return {"captures": len(names), "single_capture_classes": np.array(classes, object)[is_single]}
