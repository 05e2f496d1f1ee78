"""The scored rows of a table, and tests of whether two tables hold the same data."""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.evaluation.predictions import ClassColumn
from iotctl.reports.provenance import list_input_files
from iotctl.table.recipe import Step
from iotctl.table.roles import LABEL, ROW_ID, SPLIT
from iotctl.table.steps.capture import EXTRACT_STEP
from iotctl.table.steps.datasets import IMPORT_STEP, LABEL_STEP
from iotctl.table.steps.inference import DETECT_STEP
from iotctl.table.steps.preparation import FILTER_TCP_STEP, IMPUTE_STEP, SPLIT_STEP
from iotctl.table.table import Table

UNGROUPED_METHODS = ("random", "time", "twins", SPLIT)  # values of `split --by`
SAMPLE_ROWS = 500
MIN_EQUAL_FRACTION = 0.7  # of the nonzero values in the samples of imputed tables
# The options that decide which rows can be scored and what their labels are, by step kind.
SELECTION_KEYS = {
    EXTRACT_STEP.name: ("settings",),
    IMPORT_STEP.name: ("rows", "label"),
    LABEL_STEP.name: ("renamed", "rules", "as", "unmatched"),
    FILTER_TCP_STEP.name: (),
    SPLIT_STEP.name: ("by", "hold_out", "test_file"),
    DETECT_STEP.name: ("rows",),
}


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """The rows that `evaluate` scores in one input.

    Attributes:
        input_name: The name of the input.
        table: All rows.
        rows: The scored rows.
        split: The split of `rows`, or None for all labelled rows.
        labels: The labels of `rows`.
    """

    input_name: str
    table: Table
    rows: Table
    split: str | None
    labels: ClassColumn

    @cached_property
    def _all_classes(self) -> list[str]:
        """The labels of all splits. A rare class can be missing from the scored rows of a fold."""
        return self.table.encode_column(LABEL)[1]

    @cached_property
    def row_ids(self) -> NDArray[np.int64]:
        """The `row_id` of each scored row. Synthetic rows get distinct negative numbers."""
        fallback_ids = -1 - np.arange(self.rows.row_count)
        if ROW_ID not in self.rows.schema:
            return fallback_ids
        ids = self.rows.read([ROW_ID]).to_series().cast(pl.Int64, strict=False).fill_null(-1)
        return np.where(ids.to_numpy() < 0, fallback_ids, ids.to_numpy())

    @cached_property
    def group_column(self) -> str | None:
        """The column whose groups the split kept complete, such as `capture`, if there is one."""
        step = self.table.recipe.find_last_step(SPLIT_STEP)
        column = step.params["by"] if step and self.split else None
        return column if column in self.rows.schema and column not in UNGROUPED_METHODS else None

    @cached_property
    def group_codes(self) -> NDArray[np.int32] | None:
        """Each scored row's code for `group_column`, or -1 if it has no value there."""
        return self.rows.encode_column(self.group_column)[0] if self.group_column else None

    def has_same_data(self, other: ScoredRows) -> bool:
        """Return whether `other` comes from the same input files.

        Where the recipes do not hold the hashes of all of them, samples of the rows are compared.
        """
        if self is other:
            return True
        if not (self._input_hashes and other._input_hashes):
            return self._has_equal_samples(other)
        has_test_file = any(s.params.get("test_file") for s in self.table.recipe.steps)
        return self._input_hashes == other._input_hashes and (
            not has_test_file or self._has_equal_samples(other)
        )

    def has_same_rows(self, other: ScoredRows) -> bool:
        """Return whether `other` scores the same rows, in the same order, with the same labels."""
        return self is other or (
            self.labels.names == other.labels.names
            and self.labels.benign == other.labels.benign
            and np.array_equal(self.labels.codes, other.labels.codes)
            and np.array_equal(self.row_ids, other.row_ids)
            and self._has_equal_samples(other)
        )

    def has_same_population(self, other: ScoredRows) -> bool:
        """Return whether `other` scores the same rows, or another seed's or fold's draw of them."""
        return self.has_same_rows(other) or (
            self._selection_key == other._selection_key
            and self.has_same_data(other)
            and self._all_classes == other._all_classes
        )

    @cached_property
    def _input_hashes(self) -> frozenset[str]:
        """The hashes of the input files, or none if the recipe lacks any of them."""
        recipe = self.table.recipe
        if not all(step.params.get("inputs") for step in recipe.steps if not step.parents):
            return frozenset()
        return frozenset(json.dumps(file | {"name": None}) for file in list_input_files(recipe))

    @cached_property
    def _selection_key(self) -> object:
        """A value that is equal for inputs whose scored rows were selected in the same way."""

        def describe_step(step: Step) -> str:
            return json.dumps([step.kind, *(step.params.get(k) for k in SELECTION_KEYS[step.kind])])

        steps = {describe_step(s) for s in self.table.recipe.steps if s.kind in SELECTION_KEYS}
        has_synthetic_rows = bool((self.row_ids < 0).any())
        return self.split, self.labels.benign, steps, has_synthetic_rows

    @cached_property
    def _sample(self) -> pl.DataFrame:
        """The features and labels of the first rows of the table, and of the first scored rows."""
        columns = [ROW_ID, LABEL, *self.table.features]
        heads = [next(t.iter_batches(columns)).head(SAMPLE_ROWS) for t in (self.table, self.rows)]
        return pl.concat(heads).drop_nulls(ROW_ID).unique(ROW_ID).sort(ROW_ID).rechunk()

    def _has_equal_samples(self, other: ScoredRows) -> bool:
        """Return whether the sampled rows that `other` also has are equal in shared columns."""
        if ROW_ID not in self.table.schema or ROW_ID not in other.table.schema:
            return False
        left = self._sample.join(other._sample, ROW_ID, "semi", maintain_order="left")
        right = other._sample.join(self._sample, ROW_ID, "semi", maintain_order="left")
        if left.is_empty() or not left[LABEL].equals(right[LABEL]):
            return False
        names = [name for name in self.table.features if name in other.table.features]
        if not (self.table.recipe.steps and other.table.recipe.steps):
            # In another tool's table, the inferred features can include its model's outputs.
            return not names or any(left[name].equals(right[name]) for name in names)
        if not any(rows.table.recipe.find_last_step(IMPUTE_STEP) for rows in (self, other)):
            return all(left[name].equals(right[name]) for name in names)
        # Imputed values depend on the training rows, so only the measured values can be equal.
        names = [name for name in names if left[name].dtype.is_numeric()]
        first, second = (
            np.array([frame[name].cast(pl.Float32, strict=False) for name in names])
            for frame in (left, right)
        )
        is_compared = np.isfinite(first) & np.isfinite(second) & ((first != 0) | (second != 0))
        return bool((first == second)[is_compared].sum() >= MIN_EQUAL_FRACTION * is_compared.sum())
