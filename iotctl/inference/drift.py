"""Feature drift: the distance between each feature's recent distribution and a baseline.

The distance is the Kolmogorov-Smirnov statistic, evaluated at the baseline's deciles. It ranges
from 0 to 1.
"""

import json
import zlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from iotctl.table.matrix import Floats
from iotctl.table.recipe import Json, to_json_value

DECILES = np.arange(1, 10) / 10
MAX_HISTORY_ROWS = 1000
MIN_ROWS = 100  # with fewer rows, sampling noise alone gives distances over 0.1


def compute_baseline(matrix: Floats) -> Json:
    """Return the manifest's summary of the benign rows `matrix`; empty if there are no rows."""
    if not len(matrix):
        return {}
    sorted_matrix = np.sort(matrix, axis=0)  # NaN sorts last
    last_indices = np.maximum((~np.isnan(matrix)).sum(axis=0) - 1, 0)
    decile_indices = (DECILES[:, None] * last_indices).astype(np.intp)
    deciles = np.take_along_axis(sorted_matrix, decile_indices, axis=0)
    fractions = _compute_cumulative_fractions(matrix, deciles).round(4)
    return to_json_value({"rows": len(matrix), "deciles": deciles.T, "shares": fractions.T})


def get_medians(baseline: Json) -> Floats:
    """Return the median of each feature in `baseline`."""
    return _get_deciles(baseline)[len(DECILES) // 2]


@dataclass
class Drift:
    """Running counts that compare observed rows with a baseline.

    Attributes:
        baseline: The result of `compute_baseline`.
        rows: The number of observed rows.
        below: For each decile and feature, how many of them are below it, then at most it.
    """

    baseline: Json
    rows: int = 0
    below: NDArray[np.float64] = field(default_factory=lambda: np.zeros(1))

    def observe(self, sample: Floats, row_count: int) -> None:
        """Count `row_count` rows that are distributed like the rows of `sample`."""
        if row_count and self.baseline:
            fractions = _compute_cumulative_fractions(sample, _get_deciles(self.baseline))
            self.add(row_count, row_count * fractions)

    def add(self, row_count: int, below: NDArray[np.float64]) -> None:
        """Add another instance's `row_count` and `below` counts to this one's."""
        self.rows, self.below = self.rows + row_count, self.below + below

    def decay(self) -> None:
        """Scale the counts down to MAX_HISTORY_ROWS, so that new rows change the distances."""
        if self.rows > MAX_HISTORY_ROWS:
            self.rows, self.below = MAX_HISTORY_ROWS, self.below * MAX_HISTORY_ROWS / self.rows

    def to_json(self) -> Json:
        """Return the counts as the spool's state stores them."""
        return {
            "baseline": self._baseline_checksum,
            "rows": self.rows,
            "below": self.below.round(2).tolist(),
        }

    def resume(self, document: Json) -> None:
        """Add the counts of `document`, from `to_json`, unless they are for another baseline."""
        if document.get("baseline") == self._baseline_checksum:
            self.add(document["rows"], np.array(document["below"]))
            self.decay()

    def compute_distances(self) -> list[float]:
        """Return each feature's distance, or an empty list before MIN_ROWS rows are observed."""
        if self.rows < MIN_ROWS:
            return []
        differences = self.below / self.rows - np.array(self.baseline["shares"]).T
        return np.abs(differences).max(axis=0).round(4).tolist()

    @property
    def _baseline_checksum(self) -> int:
        """The number that identifies `baseline` in stored counts."""
        return zlib.crc32(json.dumps(self.baseline).encode())


def _get_deciles(baseline: Json) -> Floats:
    """Return the deciles of `baseline`, with one column for each feature."""
    return np.array(baseline["deciles"], np.float32).T


def _compute_cumulative_fractions(matrix: Floats, deciles: Floats) -> NDArray[np.float64]:
    """Return the fractions of `matrix` that are below each of `deciles`, then at most each.

    Both are needed because in a count feature many rows equal a decile.
    """
    comparisons = (np.less, np.less_equal)
    return np.array(
        [compare(matrix, decile).mean(axis=0) for compare in comparisons for decile in deciles]
    )
