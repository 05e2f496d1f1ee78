"""Exact nearest-neighbour search among rows with missing values.

The distance is the mean squared difference over the columns that both rows have, which ranks
donors as scikit-learn's `nan_euclidean_distances` does. A matrix product estimates it quickly,
but its rounding varies with the batch, the thread count and the CPU. The estimate therefore only
excludes donors. The remaining distances are computed exactly, and the earlier donor wins a tie.
"""

from collections.abc import Iterator

import numpy as np

from iotctl.prepare.arrays import Doubles
from iotctl.table.matrix import Indices
from iotctl.table.table import Mask

NO_DONOR = -1
BLOCK_DISTANCES = 1 << 20
EXACT_BLOCK_VALUES = 1 << 16
# A row's first search aims at this many times k donors for each of its missing columns.
CANDIDATE_FACTOR = 3
# For a column that a smaller fraction of donors has, only those donors are searched.
SPARSE_COLUMN_FRACTION = 0.1

# The row and the column of each missing value, and the indices of its nearest donors.
Matches = tuple[Indices, Indices, Indices]


class Donors:
    """Standardized donor `rows`, NaN where missing. Search is fastest with complete rows first."""

    def __init__(self, rows: Doubles) -> None:
        self.rows = rows
        self.present = ~np.isnan(rows)
        self.present_fractions = self.present.mean(axis=0)
        self.block_rows = max(16, BLOCK_DISTANCES // len(rows))
        self.complete_count = int(np.logical_and.accumulate(self.present.all(axis=1)).sum())
        # Columns that go missing together share one search.
        patterns: dict[bytes, int] = {}
        self.missingness_pattern = np.array(
            [patterns.setdefault(column.tobytes(), j) for j, column in enumerate(self.present.T)]
        )

    def find_nearest(self, rows: Doubles, k: int) -> Iterator[Matches]:
        """Yield the row and column of each NaN in `rows`, with its `k` nearest donors."""
        is_missing, is_sparse = np.isnan(rows), self.present_fractions < SPARSE_COLUMN_FRACTION
        for pattern in np.unique(self.missingness_pattern[is_sparse & is_missing.any(axis=0)]):
            row, column = np.nonzero(is_missing & (self.missingness_pattern == pattern))
            receivers, inverse = np.unique(row, return_inverse=True)
            yield (
                row,
                column,
                self._search_subset(rows[receivers], self.present[:, pattern], k)[inverse],
            )
        receivers = np.flatnonzero((is_missing & ~is_sparse).any(axis=1))
        if len(receivers):
            for row, column, chosen in self._search_dense_columns(rows[receivers], ~is_sparse, k):
                yield receivers[row], column, chosen

    def _search_subset(self, rows: Doubles, allowed: Mask, k: int) -> Indices:
        """Return the `k` nearest donors for each of `rows`, among those in the mask `allowed`."""
        if not allowed.any():
            return np.full((len(rows), k), NO_DONOR)
        subset = Donors(self.rows[allowed])
        nearest = [
            subset._select_nearest(rows[start : start + len(e)], e, k)
            for start, e in subset._estimate_distances(rows)
        ]
        return np.append(np.flatnonzero(allowed), NO_DONOR)[np.concatenate(nearest)]

    def _search_dense_columns(self, rows: Doubles, columns: Mask, k: int) -> Iterator[Matches]:
        """Yield `k` donors for each NaN of `rows` in `columns`, searching once for each row."""
        for start, estimates in self._estimate_distances(rows):
            block = rows[start : start + len(estimates)]
            row, column = np.nonzero(np.isnan(block) & columns)
            count = round(CANDIDATE_FACTOR * k / np.median(self.present_fractions[column]))
            candidates = self._select_nearest(block, estimates, count)[row]
            usable = self.present[candidates, column[:, None]] & (candidates != NO_DONOR)
            first = np.argsort(~usable, axis=1, kind="stable")[:, :k]
            chosen = np.take_along_axis(candidates, first, axis=1)
            if (is_short := usable.sum(axis=1) < k).any():
                chosen[is_short] = self._search_donors_with_column(
                    block, estimates, row[is_short], column[is_short], k
                )
            yield start + row, column, chosen

    def _search_donors_with_column(
        self, rows: Doubles, estimates: Doubles, row: Indices, column: Indices, k: int
    ) -> Indices:
        """Return the `k` nearest donors that have `column`, for each pair of `row` and `column`."""
        width = len(self.missingness_pattern)
        searches, inverse = np.unique(
            row * width + self.missingness_pattern[column], return_inverse=True
        )
        results = []
        for start in range(0, len(searches), self.block_rows):
            row, column = np.divmod(searches[start : start + self.block_rows], width)
            masked = np.where(self.present.T[column], estimates[row], np.inf)
            results.append(self._select_nearest(rows[row], masked, k))
        return np.concatenate(results)[inverse]

    def _estimate_distances(self, rows: Doubles) -> Iterator[tuple[int, Doubles]]:
        """Yield the start index and approximate donor distances of each block of `rows`.

        The distance is infinite where a row and a donor share no column.
        """
        present = ~np.isnan(rows)
        complete_count = self.complete_count
        complete_factors, complete_terms = _build_distance_factors(rows, self.rows[:complete_count])
        complete_factors /= np.maximum(present.sum(axis=1, keepdims=True), 1)
        partial_factors, partial_terms = _build_distance_factors(rows, self.rows[complete_count:])
        partial_present = self.present[complete_count:].T.astype(np.float32)

        buffer = np.empty((min(self.block_rows, len(rows)), len(self.rows)))
        for start in range(0, len(rows), self.block_rows):
            block = slice(start, start + self.block_rows)
            estimates = buffer[: len(rows[block])]
            np.matmul(complete_factors[block], complete_terms, out=estimates[:, :complete_count])
            estimates[~present[block].any(axis=1)] = np.inf
            partial = np.matmul(
                partial_factors[block], partial_terms, out=estimates[:, complete_count:]
            )
            shared = present[block].astype(np.float32) @ partial_present
            partial[shared == 0] = np.inf
            partial /= shared
            yield start, estimates

    def _select_nearest(self, rows: Doubles, estimates: Doubles, count: int) -> Indices:
        """Return the `count` nearest donors of each of `rows` in order, padded with NO_DONOR."""
        radius = _compute_search_radius(estimates, count)
        # Widen the radius by a bound on the rounding error of the estimates.
        rounding = 32 * rows.shape[1] * np.finfo(float).eps
        radius += rounding * (np.nanmax(np.square(rows), axis=1, initial=0) + np.abs(radius))
        within = estimates <= np.minimum(radius, np.finfo(float).max)[:, None]
        row, donor = np.divmod(np.flatnonzero(within), estimates.shape[1])

        distances = np.empty(len(row))
        step = max(1, EXACT_BLOCK_VALUES // rows.shape[1])
        for start in range(0, len(row), step):
            pairs = slice(start, start + step)
            squares = np.square(rows[row[pairs]] - self.rows[donor[pairs]])
            shared = rows.shape[1] - np.isnan(squares).sum(axis=1)
            distances[pairs] = np.fmax(squares, 0, out=squares).sum(axis=1) / shared

        donor = donor[np.lexsort([distances, row])]
        rank = np.arange(len(row)) - np.searchsorted(row, np.arange(len(rows)))[row]
        nearest = np.full((len(rows), count), NO_DONOR)
        kept = rank < count
        nearest[row[kept], rank[kept]] = donor[kept]
        return nearest


def _build_distance_factors(x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
    """Return two matrices whose product sums (x - y)² over the columns that two rows share."""
    x_has, y_has = ~np.isnan(x), ~np.isnan(y)
    x, y = np.where(x_has, x, 0), np.where(y_has, y, 0)
    # The squares in columns where the other matrix has no NaN make a single term.
    x_full, y_full = x_has.all(axis=0), y_has.all(axis=0)
    terms = [
        (x, -2 * y),
        (np.square(x[:, ~y_full]), y_has[:, ~y_full]),
        (np.square(x[:, y_full]).sum(axis=1), np.ones(len(y))),
        (x_has[:, ~x_full], np.square(y[:, ~x_full])),
        (np.ones(len(x)), np.square(y[:, x_full]).sum(axis=1)),
    ]
    left, right = (np.column_stack(side) for side in zip(*terms, strict=True))
    return left, right.T


def _compute_search_radius(estimates: Doubles, count: int) -> Doubles:
    """Return, for each row of `estimates`, a tight distance that includes `count` donors."""
    rows, donors = estimates.shape
    if donors < count:
        return np.full(rows, np.inf)
    # Selecting among the minima of small groups costs a fraction of selecting among all.
    size = max(1, donors // (32 * count))
    minima = estimates[:, : donors // size * size].reshape(rows, size, -1).min(axis=1)
    minima.partition(count - 1, axis=1)
    return minima[:, count - 1]
