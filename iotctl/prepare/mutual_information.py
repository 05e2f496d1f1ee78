"""Estimate each feature's mutual information with the label, in nats."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from iotctl.datasets.values import nullify_non_finite
from iotctl.prepare.arrays import Doubles, Integers, find_run_starts, to_doubles

# A number that occurs this often, such as a port or a packet size, gets its own bin.
MIN_OWN_BIN_ROWS = 16
# The labels of a small table are shuffled repeatedly, up to about this many rows in total.
SHUFFLED_ROWS = 50_000
MAX_SHUFFLES = 8


def compute_entropy(codes: Integers) -> float:
    """Return the entropy of the distribution of `codes`, in nats."""
    probabilities = np.diff(find_run_starts(np.sort(codes)), append=len(codes)) / len(codes)
    return float(-(probabilities * np.log(probabilities)).sum())


def estimate_with_bins(columns: Sequence[pl.Series], labels: Integers, seed: int) -> list[float]:
    """Score each of `columns` against `labels` from a histogram, corrected for chance.

    The correction is that of adjusted mutual information (Vinh et al., 2010), estimated with
    labels shuffled by `seed`: an independent feature scores 0, and one that determines the label
    scores the label's entropy.
    """
    rng = np.random.default_rng(seed)
    shuffles = min(MAX_SHUFFLES, math.ceil(SHUFFLED_ROWS / len(labels)))
    shuffled = [rng.permutation(labels) for _ in range(shuffles)]
    label_entropy, class_count = compute_entropy(labels), int(labels.max()) + 1

    def score_column(column: pl.Series) -> float:
        bins = _bin_numbers(column) if column.dtype.is_numeric() else _bin_text(column)
        if bins.min() == bins.max():
            return 0.0
        joint_offsets = bins.astype(np.int64) * class_count
        bin_entropy = compute_entropy(bins)
        conditional = compute_entropy(joint_offsets + labels) - bin_entropy
        chance_conditional = (
            float(np.mean([compute_entropy(joint_offsets + other) for other in shuffled]))
            - bin_entropy
        )
        if chance_conditional < 1e-9:
            return 0.0
        return label_entropy * min(1, max(0, 1 - conditional / chance_conditional))

    return [score_column(column) for column in columns]


def estimate_with_neighbours(
    columns: Sequence[pl.Series], labels: Integers, seed: int
) -> list[float]:
    """Score each of `columns` with scikit-learn (Ross, 2014), at most the entropy of `labels`."""
    from sklearn.feature_selection import mutual_info_classif

    is_text = np.array([not column.dtype.is_numeric() for column in columns])
    values = np.column_stack(
        [
            _bin_text(c) if text else _fill_missing_below_minimum(c)
            for c, text in zip(columns, is_text, strict=True)
        ]
    )
    scores = mutual_info_classif(values, labels, discrete_features=is_text, random_state=seed)
    varied = values.min(axis=0) < values.max(axis=0)
    return (np.minimum(scores, compute_entropy(labels)) * varied).tolist()


def _fill_missing_below_minimum(column: pl.Series) -> Doubles:
    """Return `column` as float64, with missing values set to one value below all others."""
    numbers = to_doubles(column)
    lowest = np.nanmin(numbers, initial=0)
    numbers[np.isnan(numbers)] = lowest - max(1, -lowest)
    return numbers


def _bin_numbers(column: pl.Series) -> Integers:
    """Return each row's bin: one for each frequent value of `column`, √n for the n other rows."""
    values = _fill_missing_below_minimum(column)
    order = np.argsort(values)
    starts = find_run_starts(values[order])
    sizes = np.diff(starts, append=len(values))
    has_own_bin = sizes >= min(MIN_OWN_BIN_ROWS, math.isqrt(len(values)))
    has_own_bin[0] |= nullify_non_finite(column).has_nulls()  # missing values sort first
    shared_sizes = np.where(has_own_bin, 0, sizes)
    rows_per_bin = max(2, math.isqrt(int(shared_sizes.sum())))
    quantile = (np.cumsum(shared_sizes) - shared_sizes) // rows_per_bin
    starts_bin = has_own_bin.copy()
    starts_bin[1:] |= has_own_bin[:-1] | (quantile[1:] != quantile[:-1])
    bins = np.empty(len(values), np.int32)
    bins[order] = np.repeat(np.cumsum(starts_bin, dtype=np.int32), sizes)
    return bins


def _bin_text(column: pl.Series) -> Integers:
    """Return each row's bin: one for each value of `column`.

    Values that occur once share bin 0, and null has bin 1.
    """
    text = column.cast(pl.String)
    repeated = text.drop_nulls().value_counts(name=f"{text.name} rows")
    known = repeated.to_series().filter(repeated.to_series(1) > 1).sort()
    codes = text.cast(pl.Enum(known), strict=False).to_physical().cast(pl.Int32) + 2
    return codes.fill_null(0).to_numpy() + text.is_null().to_numpy()
