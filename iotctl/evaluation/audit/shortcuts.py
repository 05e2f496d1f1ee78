"""Measure how well one column predicts the label, with a small decision tree on that column.

A feature that predicts the label almost perfectly by itself is a shortcut (target leakage).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.datasets.values import nullify_non_finite
from iotctl.table.matrix import learn_vocabulary, to_matrix
from iotctl.table.recipe import Json, Recipe
from iotctl.table.table import Mask, Table

Integers = NDArray[np.integer[Any]]

MAX_SAMPLED_ROWS = 30_000
MAX_SAMPLED_CLASSES = 100
MIN_CLASS_ROWS = 10
QUANTILE_COUNT = 512
# Enough for a time-like feature under binary labels: each of CICIoT2023's 34 recordings occupies
# one or two intervals of its values.
MAX_LEAVES = 64
MIN_ROWS_PER_LEAF = 16
# The tree size for a column that would not be a shortcut even with one leaf for each bin.
SMALL_TREE_LEAVES = 8
COLUMN_BATCH_SIZE = 128
MIN_SHORTCUT_SKILL = 0.9
# A feature is missing in a class if it is missing in at least this fraction of the class's rows.
MIN_MISSING_FRACTION = 0.98


@dataclass(frozen=True)
class SingleFeatureScore:
    """The held-out scores of a tree on one column.

    Attributes:
        accuracy: The accuracy under the table's class proportions.
        balanced_accuracy: The accuracy under equal class proportions.
        skill: The fraction of a majority-class predictor's errors that the tree avoids; the
            larger of its values under the two proportions.
    """

    accuracy: float
    balanced_accuracy: float
    skill: float

    @property
    def is_shortcut(self) -> bool:
        """Whether the column alone predicts the label almost perfectly."""
        return self.skill >= MIN_SHORTCUT_SKILL

    def to_json(self) -> Json:
        """Return the form that `audit --json` prints."""
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "skill": self.skill,
        }


@dataclass(frozen=True)
class ShortcutSample:
    """An equal sample of each class. Half of it fits the trees and the other half scores them.

    Attributes:
        rows: The sampled rows.
        row_indices: Each row's position in the source table.
        labels: Each row's index into `classes`.
        is_fitting: Whether each row is in the half that fits the trees.
        classes: The sampled classes.
        class_fractions: Each class's proportion before sampling.
    """

    rows: Table
    row_indices: Integers
    labels: Integers
    is_fitting: Mask
    classes: list[str]
    class_fractions: NDArray[np.float64]

    @staticmethod
    def from_table(
        table: Table, labels: Integers, classes: list[str], is_eligible: Mask, seed: int
    ) -> ShortcutSample | None:
        """Sample the `is_eligible` rows of `table`, whose `labels` are indices into `classes`.

        Return None unless two classes have `MIN_CLASS_ROWS` eligible rows.
        """
        class_sizes = np.bincount(labels[is_eligible], minlength=len(classes))
        largest = np.argsort(-class_sizes, kind="stable")[:MAX_SAMPLED_CLASSES]
        codes = np.sort(largest[class_sizes[largest] >= MIN_CLASS_ROWS])
        if len(codes) < 2:
            return None
        rng = np.random.default_rng(seed)
        is_sampled, is_fitting = np.zeros((2, table.row_count), bool)
        for code in codes:
            candidates = np.flatnonzero(is_eligible & (labels == code))
            sample_size = min(len(candidates), MAX_SAMPLED_ROWS // len(codes))
            indices = rng.choice(candidates, sample_size, replace=False)
            is_sampled[indices] = is_fitting[indices[::2]] = True
        return ShortcutSample(
            rows=table.filter(is_sampled),
            row_indices=np.flatnonzero(is_sampled),
            labels=codes.searchsorted(labels[is_sampled]),
            is_fitting=is_fitting[is_sampled],
            classes=[classes[code] for code in codes],
            class_fractions=class_sizes[codes] / class_sizes[codes].sum(),
        )

    def iter_features(self) -> Iterator[tuple[str, pl.Series]]:
        """Yield the name and normalized values of each feature."""
        features = self.rows.features
        for start in range(0, len(features), COLUMN_BATCH_SIZE):
            for column in self.rows.read(features[start : start + COLUMN_BATCH_SIZE]):
                yield column.name, normalize_column(column)

    def score_column(self, column: pl.Series) -> SingleFeatureScore:
        """Fit and score trees on `column`, under the real and under equal class proportions."""
        is_numeric = column.dtype.is_numeric()
        bins = self._assign_numeric_bins(column) if is_numeric else _assign_text_bins(column)
        fitting = self._compute_bin_fractions(bins, self.is_fitting)
        held_out = self._compute_bin_fractions(bins, ~self.is_fitting)
        class_count = len(self.classes)
        max_leaves = min(
            max(MAX_LEAVES, 2 * class_count), int(self.is_fitting.sum()) // MIN_ROWS_PER_LEAF
        )
        accuracies, skills = [], []
        for priors in (self.class_fractions, np.full(class_count, 1 / class_count)):
            # gains[class, bin] is the accuracy gained by predicting that class in that bin.
            gains = priors[:, None] * fitting
            predicted = np.where(gains.any(axis=0), gains.argmax(axis=0), priors.argmax())
            if is_numeric:
                max_skill = _compute_skill(gains.max(axis=0).sum(), priors)
                leaf_count = SMALL_TREE_LEAVES if max_skill < MIN_SHORTCUT_SKILL else max_leaves
                # Bin 0 holds the missing values, which are outside the order.
                predicted[1:] = fit_intervals(gains[:, 1:], max(leaf_count, class_count))
            recalls = held_out[predicted, np.arange(len(predicted))]
            accuracies.append(float(priors[predicted] @ recalls))
            skills.append(_compute_skill(accuracies[-1], priors))
        return SingleFeatureScore(*(round(value, 9) for value in (*accuracies, max(0.0, *skills))))

    def find_missing_classes(self, column: pl.Series) -> list[str]:
        """Return the classes in which `column` is missing, if it is present in all the others."""
        fractions = np.bincount(self.labels, column.is_null().to_numpy()) / np.bincount(self.labels)
        is_missing = fractions >= MIN_MISSING_FRACTION
        is_present = fractions <= 1 - MIN_MISSING_FRACTION
        if not (is_present.any() and (is_missing | is_present).all()):
            return []
        return [self.classes[index] for index in np.flatnonzero(is_missing)]

    def _assign_numeric_bins(self, column: pl.Series) -> Integers:
        """Bin `column` at its quantiles and at each class's extremes. Missing values get bin 0."""
        # The interval of one recording in a time-like feature can be too narrow for float32.
        values = column.cast(pl.Float64).to_numpy()
        is_present = ~np.isnan(values)
        mask = is_present & self.is_fitting
        minima, maxima = np.full((2, len(self.classes)), [[np.inf], [-np.inf]])
        np.minimum.at(minima, self.labels[mask], values[mask])
        np.maximum.at(maxima, self.labels[mask], values[mask])
        sorted_values = np.sort(values[mask])
        quantiles = sorted_values[:: max(1, len(sorted_values) // QUANTILE_COUNT)]
        starts = sorted_values.searchsorted(np.concatenate([quantiles, minima]))
        starts = np.union1d(starts, sorted_values.searchsorted(maxima, "right"))
        starts = starts[(starts > 0) & (starts < len(sorted_values))]
        edges = sorted_values[starts - 1] / 2 + sorted_values[starts] / 2  # a sum could overflow
        return np.where(is_present, edges.searchsorted(values) + 1, 0)

    def _compute_bin_fractions(self, bins: Integers, mask: Mask) -> NDArray[np.float64]:
        """Return, by class and bin, the fraction of the class's `mask` rows that are in the bin."""
        shape = (len(self.classes), max(2, int(bins.max()) + 1))
        indices = self.labels[mask] * shape[1] + bins[mask]
        counts = np.bincount(indices, minlength=shape[0] * shape[1]).reshape(shape)
        return counts / counts.sum(axis=1, keepdims=True)


def normalize_column(column: pl.Series) -> pl.Series:
    """Return `column` with null for NaN and infinities.

    It is also renamed, because polars reads a name such as "^a.*$" as a pattern.
    """
    return nullify_non_finite(column.alias("value"))


def fit_intervals(gains: NDArray[np.float64], max_intervals: int) -> Integers:
    """Return a class for each bin, in at most `max_intervals` runs of equal classes.

    The result maximizes the sum of `gains[class, bin]`, by dynamic programming. It is the optimal
    tree with that many leaves; a greedy tree would miss classes whose intervals alternate.
    """
    predicted = gains.argmax(axis=0)
    if np.count_nonzero(np.diff(predicted)) < max_intervals:
        return predicted
    prefix_sums = np.pad(gains.cumsum(axis=1), ((0, 0), (1, 0)))
    # max_gains[n][end] is the largest gain of n intervals over the bins before `end`.
    max_gains = [np.where(np.arange(prefix_sums.shape[1]) == 0, 0, -np.inf)]
    for _ in range(max_intervals):
        start_gains = np.maximum.accumulate(max_gains[-1] - prefix_sums, axis=1)
        max_gains.append((prefix_sums + start_gains).max(axis=0))
    end = len(predicted)
    for previous in reversed(max_gains[:-1]):
        totals = previous[: end + 1] - prefix_sums[:, : end + 1] + prefix_sums[:, end, None]
        class_index, start = divmod(int(totals.argmax()), end + 1)
        predicted[start:end], end = class_index, start
    return predicted


def _compute_skill(accuracy: float, priors: NDArray[np.float64]) -> float:
    """Return the error reduction of `accuracy` over predicting the largest class of `priors`."""
    return float(1 - (1 - accuracy) / (1 - priors.max()))


def _assign_text_bins(column: pl.Series) -> Integers:
    """Return each value's bin: 0 if missing, 1 if outside a model's vocabulary, else its own."""
    frame = column.cast(pl.String).to_frame()
    vocabulary = learn_vocabulary(Table.from_frame(frame, Recipe((column.name,))))
    return np.nan_to_num(to_matrix([column], vocabulary)[:, 0] + 2).astype(np.intp)
