"""The decision rule, which maps class probabilities to a score and a prediction in every stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.errors import IotctlError
from iotctl.table.matrix import Floats
from iotctl.table.roles import PREDICTION, SCORE

DEFAULT_THRESHOLD = 0.5
# The classes of a model that tells only whether a row is an attack.
ATTACK_CLASS, BENIGN_CLASS = "attack", "benign"
PREDICTION_SCHEMA = {PREDICTION: pl.String, SCORE: pl.Float32}
# A higher threshold equals 1 within float32 rounding: 100 unanimous trees sum to 0.9999993.
MAX_THRESHOLD = 1 - 5e-6
# Error messages count a score from this value up as equal to 1.
SATURATED_SCORE = 0.999


class ThresholdError(IotctlError):
    """Only a threshold of 1, which flags no row, gives the requested false positive rate."""


@dataclass(frozen=True)
class DecisionRule:
    """A model's `classes` in output order, the `benign` subset, and the score `threshold`.

    With `uses_argmax`, as in the papers, the most probable class is predicted whatever the score.
    """

    classes: Sequence[str]
    benign: Sequence[str]
    threshold: float = DEFAULT_THRESHOLD
    uses_argmax: bool = False

    def with_threshold(self, threshold: float) -> DecisionRule:
        """Return the rule that flags the rows whose score exceeds `threshold`."""
        return replace(self, threshold=threshold, uses_argmax=False)

    @property
    def is_benign(self) -> NDArray[np.bool_]:
        """The mask of the benign entries of `classes`."""
        return np.array([name in self.benign for name in self.classes])

    def compute_scores(self, probabilities: Floats) -> Floats:
        """Return 1 - P(benign) for each row of `probabilities`.

        It is computed as the sum over the attack classes, so small scores keep their precision.
        """
        return np.minimum(probabilities[:, ~self.is_benign].sum(axis=1), np.float32(1))

    def predict(self, probabilities: Floats) -> NDArray[np.intp]:
        """Return an index into `classes` for each row of `probabilities`.

        It is the most probable attack class if the score exceeds the threshold, and otherwise the
        most probable benign class.
        """
        if self.uses_argmax or not self.benign:
            return probabilities.argmax(axis=1)
        is_positive = self.compute_scores(probabilities) > np.float32(self.threshold)
        return np.where(self.is_benign != is_positive[:, None], probabilities, -1).argmax(axis=1)

    def build_predictions(self, probabilities: Floats) -> pl.DataFrame:
        """Return the columns `prediction` and `score` for `probabilities`."""
        predictions = pl.Series(self.classes, dtype=pl.String).gather(self.predict(probabilities))
        scores = self.compute_scores(probabilities) if self.benign else None
        return pl.DataFrame({PREDICTION: predictions, SCORE: scores}, schema=PREDICTION_SCHEMA)


def compute_threshold(benign_scores: NDArray[Any], fpr: float, min_threshold: float = 0) -> float:
    """Return a threshold, at least `min_threshold`, that at most `fpr` of `benign_scores` exceed.

    The threshold lies slightly above the score that determines it. Many rows can share that score,
    and rounding on another CPU must not turn them all into false positives.

    Raises:
        ThresholdError: The threshold would be 1, or differ from it only by rounding.
    """
    sorted_scores = np.sort(benign_scores)
    row_count = len(sorted_scores)
    max_false_positives = min(math.floor(fpr * row_count + 1e-9), row_count - 1)
    boundary = float(sorted_scores[-1 - max_false_positives])
    margin = 1e-4 * min(boundary, 1 - boundary) + 2e-7 * boundary
    threshold = max(float(np.float32(boundary + margin)), min_threshold)
    if threshold > MAX_THRESHOLD:
        raise ThresholdError(
            f"no threshold gives --fpr {fpr:g}: the model is certain that "
            f"{(sorted_scores >= SATURATED_SCORE).sum():,} of {row_count:,} benign rows are "
            "attacks; raise --fpr, check the labels, or train on more such rows"
        )
    return threshold
