"""Bootstrap resamples of counts, by row or by group of rows.

Drawing counts from a multinomial distribution is equivalent to drawing rows with replacement, so
the cost of a resample is independent of the number of rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[Any]

CHUNK_ELEMENTS = 2_000_000


@dataclass(frozen=True)
class GroupCounts:
    """The nonzero row counts by category and group, in order of category."""

    categories: Counts
    groups: Counts
    counts: Counts


@dataclass(frozen=True)
class Resampler:
    """Rows in categories, such as the elements of a confusion matrix.

    Attributes:
        single_counts: For each category, the number of rows that are drawn one at a time.
        grouped: The other rows, which are drawn together with their group.
    """

    single_counts: Counts
    grouped: GroupCounts | None = None

    @staticmethod
    def from_groups(categories: Counts, category_count: int, groups: Counts) -> Resampler:
        """Return a resampler of rows with `categories` and `groups`; -1 is a group of one row."""
        is_single = (groups < 0) | (np.bincount(groups + 1)[groups + 1] == 1)
        single_counts = np.bincount(categories[is_single], minlength=category_count)
        if is_single.all():
            return Resampler(single_counts)
        names, indices = np.unique(groups[~is_single], return_inverse=True)
        keys = categories[~is_single].astype(np.int64) * len(names) + indices
        keys, counts = np.unique(keys, return_counts=True)
        return Resampler(single_counts, GroupCounts(*np.divmod(keys, len(names)), counts))

    @property
    def size(self) -> int:
        """The number of values that one resample computes."""
        return len(self.single_counts) + (len(self.grouped.counts) if self.grouped else 0)

    def iter_chunks(self, count: int, rng: np.random.Generator, width: int = 0) -> Iterator[Counts]:
        """Yield `count` resamples from `rng`, in matrices of resamples by categories.

        A chunk is small enough to be expanded to `width` values for each resample.
        """
        chunk_size = max(1, CHUNK_ELEMENTS // max(self.size, width))
        for start in range(0, count, chunk_size):
            yield self._draw_resamples(min(chunk_size, count - start), rng)

    def _draw_resamples(self, count: int, rng: np.random.Generator) -> Counts:
        """Return `count` resamples, each of as many rows and groups as the data has."""
        grouped, category_count = self.grouped, len(self.single_counts)
        group_count = grouped.groups.max() + 1 if grouped else 0
        units = np.concatenate([self.single_counts, np.ones(group_count, np.int64)])
        draws = rng.multinomial(units.sum(), units / units.sum(), count)
        resamples = draws[:, :category_count]
        if grouped:
            categories, starts = np.unique(grouped.categories, return_index=True)
            row_counts = draws[:, category_count + grouped.groups] * grouped.counts
            resamples[:, categories] += np.add.reduceat(row_counts, starts, axis=1)
        return resamples
