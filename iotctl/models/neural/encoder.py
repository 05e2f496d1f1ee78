"""Feature scaling and text encoding, as the first layer of a model."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from iotctl.models.base import FitInput
from iotctl.models.neural.split_points import find_split_points
from iotctl.models.torch_utils import BufferModule
from iotctl.table.matrix import Floats
from iotctl.table.recipe import Arrays

MAX_SCALER_ROWS = 100_000
BIN_COUNT = 32
# Split points replace some of the quantile bins.
BIN_COUNT_WITH_SPLITS = 12
# Across a narrower step, the rounding of a logarithm would change the output.
MIN_STEP_WIDTH = 1e-4
MAX_ONE_HOT_VALUES = 32
# Scaled values are clamped to this magnitude, so that an outlier cannot overflow a network.
MAX_SCALED_VALUE = 1e4
MIN_RELATIVE_RANGE = 0.01


class Encoder(BufferModule):
    """Encodes raw features with the `arrays` from `fit_encoder`.

    Each numeric output is a clamped linear function, or segment, of one feature. A feature has one
    segment, or one per quantile bin and split point. Text is also one-hot encoded, and a feature
    that had missing values in training gets a missing-value indicator.
    """

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(
            median=arrays["median"],
            uses_log=arrays["logged"],
            segment_feature=arrays["source"],
            segment_offset=arrays["low"],
            segment_scale=arrays["gain"],
            one_hot_feature=arrays["text_source"],
            one_hot_code=arrays["text_code"],
            indicator_feature=arrays["holed"],
        )
        self.bounds = arrays["bounds"].tolist()
        self.has_one_hot, self.has_indicators = (len(arrays[k]) > 0 for k in ("text_code", "holed"))
        self.averages_bins = "mean_of_bins" in arrays
        numeric_count = len(self.segment_feature)
        if self.averages_bins:
            self.register_buffer("bin_weights", torch.tensor(arrays["mean_of_bins"]))
            numeric_count = self.bin_weights.shape[1]
        self.output_count = numeric_count + len(self.one_hot_code) + len(self.indicator_feature)

    def forward(self, features: Tensor) -> Tensor:
        """Return `output_count` values for each row of `features`."""
        is_missing = ~(features.abs() < torch.inf)
        filled = torch.where(is_missing, self.median, features)
        values = torch.where(self.uses_log, filled.sign() * torch.log(filled.abs() + 1), filled)
        # The outputs are built as [outputs, rows], because gathering rows is much faster.
        segments = _gather_columns(values, self.segment_feature)
        segments.sub_(self.segment_offset[:, None]).mul_(self.segment_scale[:, None])
        segments.clamp_(*self.bounds)
        outputs = [self.bin_weights.t() @ segments if self.averages_bins else segments]
        if self.has_one_hot:
            codes = _gather_columns(features, self.one_hot_feature)
            outputs.append(((codes - self.one_hot_code[:, None]).abs() < 0.5).float())
        if self.has_indicators:
            outputs.append(_gather_columns(is_missing.float(), self.indicator_feature))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).t()


def _gather_columns(matrix: Tensor, indices: Tensor) -> Tensor:
    """Return a copy of the columns of `matrix` at `indices`, as rows."""
    return matrix.t().contiguous().index_select(0, indices)


def fit_encoder(fit_input: FitInput, default_scale: str) -> Arrays:
    """Return the arrays of an `Encoder` that is fitted on `fit_input.scaler_rows`.

    `default_scale` applies without `--scale`. In the paper variant, text codes
    are only scaled as numbers and there are no missing-value indicators.
    """
    scale = fit_input.hyperparameters.scale or default_scale
    follows_paper = fit_input.hyperparameters.follows_paper
    rows = fit_input.scaler_rows[:: max(1, len(fit_input.scaler_rows) // MAX_SCALER_ROWS)]
    columns = [column[~np.isnan(column)] for column in rows.T]
    columns = [column if len(column) else np.zeros(1, np.float32) for column in columns]
    uses_log = [scale in ("bins", "quantile", "log") and not _is_narrow(c) for c in columns]

    has_splits = scale == "bins" and not fit_input.hyperparameters.spec.is_anomaly_detector
    split_points = find_split_points(fit_input) if has_splits else []
    bin_count = BIN_COUNT_WITH_SPLITS if has_splits else BIN_COUNT

    segment_features, segments, one_hot_pairs = [], [], []
    for feature, column in enumerate(columns):
        if fit_input.is_text[feature] and not follows_paper:
            one_hot_pairs += [(feature, code) for code in np.unique(column)[-MAX_ONE_HOT_VALUES:]]
        # Text features get segments too. Codes rise with frequency, so the segments distinguish
        # the rare values that are not one-hot encoded.
        values = np.sign(column) * np.log(np.abs(column) + 1) if uses_log[feature] else column
        segments.append(_fit_segments(values, scale, bin_count))
        if has_splits:
            steps = _fit_steps(column, values, split_points[feature])
            segments[-1] = np.unique(np.concatenate([segments[-1], steps]), axis=0)
        segment_features += [feature] * len(segments[-1])
    offsets, widths = np.concatenate(segments).T
    bounds = [0, 1] if scale in ("bins", "quantile") else [-MAX_SCALED_VALUE, MAX_SCALED_VALUE]
    arrays = {
        "median": np.array([np.median(column) for column in columns], np.float32),
        "logged": np.array(uses_log),
        "source": np.array(segment_features, np.int64),
        "low": offsets.astype(np.float32),
        "gain": (1 / np.where(widths > 1e-12, widths, 1)).astype(np.float32),
        "bounds": np.array(bounds, np.float32),
        "text_source": np.array([feature for feature, _ in one_hot_pairs], np.int64),
        "text_code": np.array([code for _, code in one_hot_pairs], np.float32),
        "holed": np.flatnonzero(np.isnan(rows).any(axis=0) & (not follows_paper)),
    }
    if scale == "quantile":
        membership = np.equal.outer(segment_features, np.arange(len(columns)))
        arrays["mean_of_bins"] = (membership / membership.sum(axis=0)).astype(np.float32)
    return arrays


def _is_narrow(column: Floats) -> bool:
    """Return whether `column` varies so little for its size that a logarithm would merge values."""
    low, high = float(column.min()), float(column.max())
    return 0 < high - low < MIN_RELATIVE_RANGE * abs(high)


def _fit_steps(column: Floats, values: Floats, thresholds: Floats) -> NDArray[np.float64]:
    """Return, for each of `thresholds`, the segment between its two neighbours in `column`.

    The segments are in the units of `values`, which is `column` after any logarithm.
    """
    distinct, first_indices = np.unique(column, return_index=True)
    positions = values[first_indices].astype(np.float64)
    upper = np.searchsorted(distinct, thresholds)
    upper = upper[(upper > 0) & (upper < len(distinct))]
    widths = np.maximum(positions[upper] - positions[upper - 1], MIN_STEP_WIDTH)
    return np.stack([positions[upper - 1], widths], axis=1)


def _fit_segments(column: Floats, scale: str, bin_count: int) -> Floats:
    """Return the (offset, width) of each segment that encodes `column` under `scale`.

    A segment's output is (value - offset) / width. A binned scale has at most `bin_count`.
    """
    values = column.astype(np.float64)
    if scale == "minmax":
        return np.array([[values.min(), np.ptp(values)]])
    if scale in ("standard", "log"):
        return np.array([[values.mean(), values.std()]])
    # Piecewise-linear encoding: Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical
    # Features in Tabular Deep Learning", 2022.
    edges = np.unique(np.quantile(values, np.linspace(0, 1, bin_count + 1), method="nearest"))
    if scale == "bins" and len(edges) < bin_count:
        # Frequent values made edges coincide. Use the remaining bins for the distinct values.
        levels = np.linspace(0, 1, bin_count + 2 - len(edges))
        edges = np.union1d(edges, np.quantile(np.unique(values), levels, method="nearest"))
    if len(edges) == 1:
        return np.array([[edges[0], 1]])
    return np.stack([edges[:-1], np.diff(edges)], axis=1)
