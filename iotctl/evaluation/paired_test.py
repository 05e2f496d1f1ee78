"""Test the difference between two experiments that were scored on the same rows.

Each bootstrap resample draws rows with replacement and scores both experiments on them, so the
errors that they share cancel. Rows on which every run has the same label and prediction are
interchangeable, so a resample is a multinomial draw over those patterns.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.evaluation.metrics import ConfusionMatrix, Metrics, compute_interval, join_intervals
from iotctl.evaluation.model_run import ModelRun
from iotctl.evaluation.resampling import Counts, Resampler

type RunPair = tuple[list[ModelRun], list[ModelRun]]

TESTED_KEYS = ("accuracy", "macro_f1", "attack_recall", "false_alarm_rate")
MAX_RESAMPLES, MIN_RESAMPLES = 1999, 199
MAX_RESAMPLED_ELEMENTS = 20_000_000  # resamples times patterns, unless that leaves too few


def pair_runs(runs: Sequence[ModelRun], reference_runs: Sequence[ModelRun]) -> list[RunPair] | None:
    """Return both kinds of run for each set of scored rows, or None if a set lacks one kind."""
    pairs: list[RunPair] = []
    for side, side_runs in enumerate((runs, reference_runs)):
        for run in side_runs:
            pair = next(
                (p for p in pairs if (p[0] or p[1])[0].scored.has_same_rows(run.scored)), None
            )
            if pair is None:
                pairs.append(pair := ([], []))
            pair[side].append(run)
    return pairs if all(map(all, pairs)) else None


def run_paired_test(pairs: Sequence[RunPair], seed: int) -> Metrics:
    """Return the `difference`, its 95% interval and the `p_value` for each of `TESTED_KEYS`.

    The difference is that of the means over runs, first side minus second. `pairs` comes from
    `pair_runs`, and `seed` seeds the bootstrap. One run on each side also gets McNemar's test.
    """
    rng = np.random.default_rng(seed)
    runs = [run for pair in pairs for side in pair for run in side]
    patterns, row_patterns = _find_patterns(runs)
    resamplers = [Resampler(np.bincount(row_patterns))]
    # Across several splits, the variation between them already includes that between groups.
    if len(pairs) == 1 and (groups := runs[0].scored.group_codes) is not None:
        resamplers.append(Resampler.from_groups(row_patterns, len(patterns[0]), groups))
    bootstraps = [_resample_metrics(runs, patterns, resampler, rng) for resampler in resamplers]
    result: Metrics = {key: _test_metric(key, pairs, bootstraps, rng) for key in TESTED_KEYS}
    has_independent_rows = len(resamplers) == 1
    result["mcnemar"] = (
        _run_mcnemar_test(*runs) if len(runs) == 2 and has_independent_rows else None
    )
    return result


def _test_metric(
    key: str,
    pairs: Sequence[RunPair],
    bootstraps: Sequence[dict[ModelRun, Metrics]],
    rng: np.random.Generator,
) -> Metrics:
    """Return the test of the metric `key` on `pairs`: the most cautious of all `bootstraps`."""
    values = {run: run.metrics[key] for run in bootstraps[0]}
    if None in values.values():
        return dict.fromkeys(("difference", "low", "high", "p_value"))
    differences = _subtract_means(pairs, values)
    # Rows are not the only source of variation: add that of the mean over seeds or folds.
    samples = [[values[run] for run in side] for side in pairs[0]]
    interval, p_value = {"low": None, "high": None}, 0.0
    for bootstrap in bootstraps:
        draws = _subtract_means(pairs, {run: bootstrap[run][key] for run in values}).mean(axis=0)
        for sample in samples if len(pairs) == 1 else [differences.tolist()]:
            draws = draws + _draw_errors_of_mean(sample, len(draws), rng)
        interval = join_intervals(interval, compute_interval(draws))
        p_value = max(p_value, _compute_p_value(draws[~np.isnan(draws)]))
    return {"difference": differences.mean(), **interval, "p_value": p_value}


def _subtract_means(pairs: Sequence[RunPair], values: dict[ModelRun, Any]) -> NDArray[np.float64]:
    """Return, for each of `pairs`, the first side's mean of `values` minus the second side's."""
    means = np.array([[np.mean([values[r] for r in side], axis=0) for side in p] for p in pairs])
    return means[:, 0] - means[:, 1]


def _draw_errors_of_mean(values: Sequence[float], count: int, rng: np.random.Generator) -> Any:
    """Return `count` errors of the mean of `values` from Student's distribution; 0 for one."""
    if len(values) < 2:
        return 0
    return rng.standard_t(len(values) - 1, count) * np.std(values, ddof=1) / len(values) ** 0.5


def _compute_p_value(draws: NDArray[np.float64]) -> float:
    """Return the two-sided probability of a difference of 0 under its bootstrap `draws`."""
    tail_count = min((draws <= 0).sum(), (draws >= 0).sum())
    return min(1.0, 2 * (tail_count + 1) / (len(draws) + 1))


def _run_mcnemar_test(run: ModelRun, reference: ModelRun) -> Metrics:
    """Return the rows that only `run` or only `reference` classifies right, and the exact p."""
    is_correct, is_reference_correct = (
        r.predictions.actual == r.predictions.predicted for r in (run, reference)
    )
    wins = int((is_correct & ~is_reference_correct).sum())
    losses = int((is_reference_correct & ~is_correct).sum())
    # The binomial tail, in logarithms: each coefficient is the previous one times (n - k + 1) / k.
    successes = np.arange(1, min(wins, losses) + 1)
    coefficients = np.cumsum([0, *np.log((wins + losses - successes + 1) / successes)])
    tail = np.exp(coefficients - (wins + losses) * np.log(2)).sum()
    return {"only_model": wins, "only_reference": losses, "p_value": min(1.0, 2 * tail)}


def _resample_metrics(
    runs: Sequence[ModelRun],
    patterns: Sequence[Counts],
    resampler: Resampler,
    rng: np.random.Generator,
) -> dict[ModelRun, Metrics]:
    """Return the `TESTED_KEYS` of each of `runs` on the same resamples of their `patterns`."""
    count = np.clip(MAX_RESAMPLED_ELEMENTS // resampler.size, MIN_RESAMPLES, MAX_RESAMPLES)
    class_count = max(len(run.predictions.classes) for run in runs)
    orders = [np.argsort(elements, kind="stable")[(elements < 0).sum() :] for elements in patterns]
    chunks: list[list[Metrics]] = [[] for _ in runs]
    for draws in resampler.iter_chunks(int(count), rng, class_count):
        for run, elements, order, results in zip(runs, patterns, orders, chunks, strict=True):
            used_elements, starts = np.unique(elements[order], return_index=True)
            is_benign = run.predictions.is_benign
            actual, predicted = np.divmod(used_elements, len(is_benign))
            element_counts = np.add.reduceat(draws[:, order], starts, axis=1).astype(np.float64)
            with np.errstate(invalid="ignore"):  # a resample can lack all rows of a small fold
                matrix = ConfusionMatrix(actual, predicted, element_counts, is_benign)
                results.append(matrix.compute_metrics())
    return {
        run: {key: np.concatenate([result[key] for result in results]) for key in TESTED_KEYS}
        for run, results in zip(runs, chunks, strict=True)
    }


def _find_patterns(runs: Sequence[ModelRun]) -> tuple[list[Counts], Counts]:
    """Group the rows of `runs` that have the same confusion matrix element in every run.

    Returns:
        For each run, each pattern's flat index into its matrix, or -1 if the run does not score
        those rows; and the index of each row's pattern.
    """
    first = runs[0].scored
    has_one_row_set = all(run.scored.has_same_rows(first) for run in runs)
    row_ids = (
        None if has_one_row_set else np.unique(np.concatenate([r.scored.row_ids for r in runs]))
    )
    row_count = first.rows.row_count if row_ids is None else len(row_ids)
    keys, key_count, all_elements = np.zeros(row_count, np.int64), 1, []
    for run in runs:
        predictions, elements = run.predictions, np.full(row_count, -1, np.int32)
        indices = slice(None) if row_ids is None else row_ids.searchsorted(run.scored.row_ids)
        elements[indices] = predictions.actual * len(predictions.classes) + predictions.predicted
        radix = len(predictions.classes) ** 2 + 1
        if key_count * radix > np.iinfo(np.int64).max:
            keys, key_count = np.unique(keys, return_inverse=True)[1], row_count
        keys, key_count = keys * radix + elements + 1, key_count * radix
        all_elements.append(elements)
    _, first_rows, row_patterns = np.unique(keys, return_index=True, return_inverse=True)
    return [elements[first_rows] for elements in all_elements], row_patterns
