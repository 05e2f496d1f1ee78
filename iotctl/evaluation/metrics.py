"""Classification metrics, as scikit-learn defines them, and their bootstrap intervals."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.evaluation.resampling import Counts, Resampler
from iotctl.models.macro_f1 import compute_macro_f1
from iotctl.table.table import Mask

Metrics = dict[str, Any]

MAX_RESAMPLES = 1000
MIN_RESAMPLES = 100
MAX_RESAMPLED_ELEMENTS = 4_000_000  # resamples times the counts in each
RESAMPLED_SCORE_GROUPS = 200
UNDEFINED_AREAS = {"roc_auc": None, "pr_auc": None}
TAIL_PROBABILITY = 0.025  # on each side of a 95% interval


def compute_ratio(numerator: Any, denominator: Any, default: float = np.nan) -> Any:
    """Return `numerator / denominator`, with `default` where `denominator` is not positive."""
    return np.where(denominator > 0, numerator / np.where(denominator > 0, denominator, 1), default)


def summarize_values(values: Iterable[float | None]) -> Metrics:
    """Return the `mean`, sample `std`, `min`, `max` and `count` of the `values` that are set."""
    defined = [value for value in values if value is not None]
    return {
        "mean": statistics.fmean(defined) if defined else None,
        "std": statistics.stdev(defined) if len(defined) > 1 else None,
        "min": min(defined, default=None),
        "max": max(defined, default=None),
        "count": len(defined),
    }


@dataclass(frozen=True)
class ConfusionMatrix:
    """A confusion matrix in sparse coordinate form.

    Attributes:
        actual: The true class index of each nonzero element.
        predicted: The predicted class index of each nonzero element.
        counts: The row count of each element, with an optional leading axis of resamples.
        is_benign: For each class, whether it is benign.
    """

    actual: NDArray[np.intp]
    predicted: NDArray[np.intp]
    counts: Counts
    is_benign: Mask

    @staticmethod
    def from_codes(actual: Counts, predicted: Counts, is_benign: Mask) -> ConfusionMatrix:
        """Count the pairs of `actual` and `predicted`, which hold one class index for each row."""
        class_count = len(is_benign)
        counts = np.bincount(actual.astype(np.intp) * class_count + predicted)
        indices = np.flatnonzero(counts)
        return ConfusionMatrix(
            indices // class_count, indices % class_count, counts[indices], is_benign
        )

    def to_dense(self) -> Counts:
        """Return the full matrix, indexed by true class and then by predicted class."""
        matrix = np.zeros((len(self.is_benign),) * 2, np.int64)
        matrix[self.actual, self.predicted] = self.counts
        return matrix

    def predict_constant(self, class_index: int) -> ConfusionMatrix:
        """Return the matrix of a classifier that predicts `class_index` for every row."""
        return replace(self, predicted=np.full_like(self.predicted, class_index))

    def compute_class_metrics(self) -> Metrics:
        """Return arrays of each class's precision, recall and F1, and of their counts."""
        correct = self._sum_by_class(self.actual, self.counts * (self.actual == self.predicted))
        support = self._sum_by_class(self.actual, self.counts)
        predicted = self._sum_by_class(self.predicted, self.counts)
        return {
            "correct": correct,
            "precision": compute_ratio(correct, predicted, 0),
            "recall": compute_ratio(correct, support, 0),
            "f1": compute_ratio(2 * correct, support + predicted, 0),
            "support": support,
            "predicted": predicted,
        }

    def compute_metrics(self) -> Metrics:
        """Return the metrics that depend only on the matrix, by their keys in `--json`."""
        by_class = self.compute_class_metrics()
        support, predicted = by_class["support"], by_class["predicted"]
        proportions = self._count_proportions()
        correct_count, row_count = proportions["accuracy"][0], support.sum(-1)
        true_positives, predicted_attacks = proportions["attack_precision"]
        _, actual_attacks = proportions["attack_recall"]
        class_count = (support + predicted > 0).sum(-1)
        precision, recall = (by_class[key].sum(-1) / class_count for key in ("precision", "recall"))
        covariance = correct_count * row_count - (support * predicted).sum(-1)
        variances = (row_count**2 - (support**2).sum(-1)) * (row_count**2 - (predicted**2).sum(-1))
        return {
            **{name: compute_ratio(*counts) for name, counts in proportions.items()},
            "attack_f1": compute_ratio(2 * true_positives, actual_attacks + predicted_attacks),
            "balanced_accuracy": by_class["recall"].sum(-1) / (support > 0).sum(-1),
            "macro_precision": precision,
            "macro_recall": recall,
            "macro_f1": compute_macro_f1(by_class["correct"], support, predicted),
            "weighted_f1": (by_class["f1"] * support).sum(-1) / row_count,
            "abcnn_f1": compute_ratio(2 * precision * recall, precision + recall, 0),
            "mcc": compute_ratio(covariance, np.sqrt(variances), 0),
        }

    def find_elements(self, actual: Counts, predicted: Counts) -> Counts:
        """Return the index into `counts` of each row, from its classes `actual` and `predicted`."""
        class_count = len(self.is_benign)
        keys = self.actual * class_count + self.predicted
        return keys.searchsorted(actual.astype(np.intp) * class_count + predicted)

    def compute_intervals(
        self, rng: np.random.Generator, resampler: Resampler | None = None
    ) -> Metrics:
        """Return the 95% interval of each metric. `resampler` defaults to one of single rows."""
        counts = _resample_counts(resampler or Resampler(self.counts), rng)
        resampled = replace(self, counts=counts).compute_metrics()
        intervals = {name: compute_interval(values) for name, values in resampled.items()}
        # A proportion of exactly 0 or 1 is the same in every resample, so the bootstrap gives no
        # interval. Use the Clopper-Pearson bound instead.
        metrics = self.compute_metrics()
        for name, (_, denominator) in self._count_proportions().items():
            if metrics[name] in (0, 1):
                bound = TAIL_PROBABILITY ** (1 / denominator)
                low, high = (bound, 1.0) if metrics[name] else (0.0, 1 - bound)
                intervals[name] = {"low": low, "high": high}
        return intervals

    def _count_proportions(self) -> dict[str, tuple[Any, Any]]:
        """Return the numerator and denominator of each metric that is a proportion of rows."""
        is_attack, is_flagged = ~self.is_benign[self.actual], ~self.is_benign[self.predicted]
        true_positives = self._sum_where(is_attack & is_flagged)
        actual_attacks, predicted_attacks = self._sum_where(is_attack), self._sum_where(is_flagged)
        row_count = self.counts.sum(-1)
        # Without a benign class, a zero denominator leaves the binary metrics undefined.
        has_benign = self.is_benign.any()
        return {
            "accuracy": (self._sum_where(self.actual == self.predicted), row_count),
            "binary_accuracy": (self._sum_where(is_attack == is_flagged), row_count * has_benign),
            "attack_precision": (true_positives, predicted_attacks * has_benign),
            "attack_recall": (true_positives, actual_attacks * has_benign),
            "false_alarm_rate": (predicted_attacks - true_positives, row_count - actual_attacks),
        }

    def _sum_where(self, mask: Mask) -> Any:
        """Sum the counts of the elements that `mask` selects."""
        return self.counts[..., mask].sum(-1)

    def _sum_by_class(self, class_indices: NDArray[np.intp], counts: Counts) -> Counts:
        """Sum `counts` by `class_indices`, separately for each resample."""
        class_count, resample_count = len(self.is_benign), counts.size // len(class_indices)
        indices = class_indices + class_count * np.arange(resample_count)[:, None]
        totals = np.bincount(indices.ravel(), counts.ravel(), class_count * resample_count)
        return totals.reshape(*counts.shape[:-1], class_count)


@dataclass(frozen=True)
class Ranking:
    """Counts of positive and negative rows, in groups ordered by descending score.

    In an exact ranking, a group holds both positives and negatives only if their scores are tied.
    Both arrays can have a leading axis of resamples.
    """

    positives: Counts
    negatives: Counts

    @staticmethod
    def from_scores(scores: NDArray[Any], is_positive: Mask) -> Ranking:
        """Return the exact ranking of the rows by `scores`."""
        positive_scores, tie_counts = np.unique(-scores[is_positive], return_counts=True)
        negative_scores = np.sort(-scores[~is_positive])
        # The negatives between two positive scores form one group: the ROC curve is straight there.
        boundaries = np.stack(
            [negative_scores.searchsorted(positive_scores, side) for side in ("left", "right")], 1
        )
        negatives = np.diff(boundaries.ravel(), prepend=0, append=len(negative_scores))
        positives = np.zeros_like(negatives)
        positives[1::2] = tie_counts
        return Ranking(positives, negatives)

    def compute_curves(self) -> tuple[Counts, Counts, Counts]:
        """Return the false positive rate, recall and precision at a threshold below each group."""
        true_positives, false_positives = self.positives.cumsum(-1), self.negatives.cumsum(-1)
        return (
            compute_ratio(false_positives, false_positives[..., -1:]),
            compute_ratio(true_positives, true_positives[..., -1:]),
            compute_ratio(true_positives, true_positives + false_positives, 1),
        )

    def compute_metrics(self) -> Metrics:
        """Return `roc_auc` and `pr_auc`, which are NaN without both positives and negatives."""
        fpr, recall, precision = self.compute_curves()
        fpr_steps, recall_steps = np.diff(fpr, prepend=0), np.diff(recall, prepend=0)
        area = (fpr_steps * (recall - recall_steps / 2)).sum(-1)
        average_precision = np.where(np.isnan(area), np.nan, (recall_steps * precision).sum(-1))
        return {"roc_auc": np.minimum(area, 1), "pr_auc": np.minimum(average_precision, 1)}

    def compute_recalls(self, max_fprs: Sequence[float]) -> list[float]:
        """Return the highest recall of any threshold within each rate of `max_fprs`."""
        fpr, recall, _ = self.compute_curves()
        if np.isnan(fpr[-1] + recall[-1]):
            return [np.nan] * len(max_fprs)
        return [recall[fpr <= max_fpr].max(initial=0) for max_fpr in max_fprs]

    def merge_groups(self, group_count: int) -> Ranking:
        """Merge adjacent groups to about `group_count` quantiles of each kind of row."""
        if len(self.positives) <= 2 * group_count:
            return self
        boundaries = [
            totals.searchsorted(np.linspace(0, totals[-1], group_count), "right")
            for totals in (self.positives.cumsum(), self.negatives.cumsum())
        ]
        starts = np.unique(np.concatenate([[0], *boundaries]).clip(max=len(self.positives) - 1))
        return Ranking(
            np.add.reduceat(self.positives, starts), np.add.reduceat(self.negatives, starts)
        )

    def build_resampler(self, scores: NDArray[Any], is_positive: Mask, groups: Counts) -> Resampler:
        """Return a resampler for `compute_intervals` that keeps rows of equal `groups` together.

        `scores` and `is_positive` are the arguments of `from_scores`.
        """
        merged = self.merge_groups(RESAMPLED_SCORE_GROUPS)
        counts = np.concatenate([merged.positives, merged.negatives])
        order = np.lexsort((-scores, ~is_positive))
        return Resampler.from_groups(
            np.arange(len(counts)).repeat(counts), len(counts), groups[order]
        )

    def compute_intervals(
        self, rng: np.random.Generator, resampler: Resampler | None = None
    ) -> Metrics:
        """Return the 95% interval of each area. `resampler` defaults to one of single rows.

        Resampling uses merged groups for speed. Each resampled area is then shifted by the
        difference between the exact area and that of the merged groups.
        """
        merged = self.merge_groups(RESAMPLED_SCORE_GROUPS)
        resampler = resampler or Resampler(np.concatenate([merged.positives, merged.negatives]))
        counts = _resample_counts(resampler, rng)
        exact_areas, merged_areas = self.compute_metrics(), merged.compute_metrics()
        return {
            name: compute_interval(np.clip(areas + exact_areas[name] - merged_areas[name], 0, 1))
            for name, areas in Ranking(*np.hsplit(counts, 2)).compute_metrics().items()
        }


def _resample_counts(resampler: Resampler, rng: np.random.Generator) -> Counts:
    """Return bootstrap resamples from `resampler`, one in each row."""
    count = np.clip(MAX_RESAMPLED_ELEMENTS // resampler.size, MIN_RESAMPLES, MAX_RESAMPLES)
    return np.concatenate(list(resampler.iter_chunks(int(count), rng)))


def join_intervals(first: Metrics, second: Metrics) -> Metrics:
    """Return the smallest interval that contains `first` and `second`, where they are defined."""
    bounds = summarize_values(i[key] for i in (first, second) for key in ("low", "high"))
    return {"low": bounds["min"], "high": bounds["max"]}


def compute_interval(values: NDArray[Any]) -> Metrics:
    """Return the 95% percentile interval of `values`, ignoring NaN."""
    defined = values[~np.isnan(values)]
    quantiles = [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]
    low, high = np.quantile(defined, quantiles) if len(defined) else (None, None)
    return {"low": low, "high": high}
