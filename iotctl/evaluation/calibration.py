"""Measure whether probabilities are calibrated: Brier score, calibration error and reliability."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.evaluation.metrics import Metrics
from iotctl.table.matrix import Floats
from iotctl.table.table import Mask

BIN_COUNT = 10
_INNER_EDGES = np.linspace(0, 1, BIN_COUNT + 1)[1:-1]


@dataclass
class Calibration:
    """Sums over the rows that were added so far.

    Attributes:
        squared_error: The sum of the rows' Brier scores.
        bins: The row count, the sum of probabilities and the count of true outcomes, each for
            `BIN_COUNT` equal intervals of probability.
    """

    squared_error: float = 0
    bins: NDArray[np.float64] = field(default_factory=lambda: np.zeros((3, BIN_COUNT)))

    @staticmethod
    def from_scores(scores: Floats, is_attack: Mask) -> Calibration:
        """Return the calibration of attack `scores`. It is empty unless all are probabilities."""
        # A row without a score raises no alert, so its probability of an attack counts as 0.
        probabilities = np.where(scores == -np.inf, 0, scores).astype(np.float64)
        calibration = Calibration()
        if probabilities.min() >= 0 and probabilities.max() <= 1:
            calibration.squared_error = np.square(probabilities - is_attack).sum()
            calibration._add_to_bins(probabilities, is_attack)
        return calibration

    def add_class_probabilities(self, probabilities: Floats, actual: NDArray[Any]) -> None:
        """Add rows of class `probabilities`. `actual` holds each label's column index, or -1.

        The bins get the probability of each row's most probable class.
        """
        rows, top = np.arange(len(actual)), probabilities.argmax(axis=1)
        true_probabilities = np.where(actual < 0, 0, probabilities[rows, actual])
        squares = np.einsum("ij,ij->", probabilities, probabilities, dtype=np.float64)
        error = squares - 2 * true_probabilities.sum(dtype=np.float64) + len(actual)
        # Like scikit-learn, halve the score of two classes, so that it equals the binary score.
        self.squared_error += max(error, 0) / (2 if probabilities.shape[1] == 2 else 1)
        self._add_to_bins(probabilities[rows, top], top == actual)

    def compute_metrics(self, prefix: str = "") -> Metrics:
        """Return `brier` and `ece`, with `prefix` before each key. Without rows, both are None."""
        row_counts, probability_sums, true_counts = self.bins
        row_count = row_counts.sum()
        error = np.abs(probability_sums - true_counts).sum()
        return {
            f"{prefix}brier": self.squared_error / row_count if row_count else None,
            f"{prefix}ece": error / row_count if row_count else None,
        }

    def list_bins(self) -> list[Metrics]:
        """Return the mean `probability`, the observed `frequency` and the `rows` of used bins."""
        return [
            {"probability": total / count, "frequency": true_count / count, "rows": int(count)}
            for count, total, true_count in self.bins.T
            if count
        ]

    def _add_to_bins(self, probabilities: NDArray[Any], is_true: Mask) -> None:
        """Add `probabilities` and their outcomes, `is_true`, to `bins`."""
        indices = _INNER_EDGES.searchsorted(probabilities)
        self.bins += [np.bincount(indices, w, BIN_COUNT) for w in (None, probabilities, is_true)]
