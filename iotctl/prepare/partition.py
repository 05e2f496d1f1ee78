"""Partition rows into training, validation and test sets, stratified by class."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from iotctl.prepare.arrays import Integers, argsort_codes, find_run_starts, group_by_class
from iotctl.table.table import Mask

# Indices into roles.SPLITS.
IN_TRAIN, IN_VALID, IN_TEST = range(3)

SplitCodes = NDArray[np.uint8]


@dataclass(frozen=True)
class SplitFractions:
    """The sizes of the held-out sets.

    `test` is a fraction of all rows, and `valid` a fraction of the rest. If `folds` is set, the
    test rows are those of `fold`, which counts from 1.
    """

    valid: float
    test: float
    folds: int | None = None
    fold: int | None = None


def partition_rows(
    labels: Integers, strata: Integers, order: Integers, fractions: SplitFractions
) -> SplitCodes:
    """Return each row's split code, taking the rows of each of `labels` and `strata` in `order`.

    Training rows come first, then validation rows, then test rows, in the sizes of `fractions`.
    """
    width = int(strata.max()) + 1
    class_strata = labels.astype(np.min_scalar_type((int(labels.max()) + 1) * width))
    class_strata *= width
    class_strata += strata.astype(class_strata.dtype)
    order = order[argsort_codes(class_strata[order])]
    starts = find_run_starts(class_strata[order])
    sizes = np.diff(starts, append=len(order))
    stratum_classes = labels[order[starts]]

    def allocate_fraction(counts: Integers, fraction: float) -> Integers:
        targets = _compute_held_out_counts(_sum_by_class(stratum_classes, counts), fraction)
        return _allocate_to_strata(targets, stratum_classes, counts)

    if fractions.folds and fractions.fold:
        # Remove one fold after another from the end of each stratum, until `fold` is reached.
        has_several_rows = _sum_by_class(stratum_classes, sizes) > 1
        counts_before_test = sizes
        for folds_left in range(fractions.folds, fractions.fold - 1, -1):
            totals = _sum_by_class(stratum_classes, counts_before_test)
            targets = np.rint(totals / folds_left).astype(np.int64) * has_several_rows
            test_counts = _allocate_to_strata(targets, stratum_classes, counts_before_test)
            counts_before_test = counts_before_test - test_counts
    else:
        test_counts = allocate_fraction(sizes, fractions.test)
        counts_before_test = sizes - test_counts
    non_test_counts = sizes - test_counts
    valid_counts = allocate_fraction(non_test_counts, fractions.valid)

    # Place each stratum's test rows, then make the last of its other rows validation rows.
    ordered_codes = _repeat_codes(
        [IN_TRAIN, IN_TEST, IN_TRAIN],
        [counts_before_test, test_counts, non_test_counts - counts_before_test],
    )
    ordered_codes[ordered_codes == IN_TRAIN] = _repeat_codes(
        [IN_TRAIN, IN_VALID], [non_test_counts - valid_counts, valid_counts]
    )
    split_codes = np.empty_like(ordered_codes)
    split_codes[order] = ordered_codes
    return split_codes


def _sum_by_class(stratum_classes: Integers, sizes: Integers) -> Integers:
    """Return the total of `sizes` for each class in `stratum_classes`."""
    return np.bincount(stratum_classes, sizes).astype(np.int64)


def _compute_held_out_counts(totals: Integers, fraction: float) -> Integers:
    """Return `fraction` of each class's `totals`: at least one row, but never the last one."""
    target = np.maximum(np.rint(totals * fraction).astype(np.int64), fraction > 0)
    return np.minimum(target, np.maximum(totals - 1, 0))


def _allocate_to_strata(target: Integers, stratum_classes: Integers, sizes: Integers) -> Integers:
    """Distribute each class's `target` rows over its strata, in proportion to their `sizes`.

    Each stratum's rounding error carries over to the next. Ten captures of one flow thus give one
    test row, where rounding each separately would give none.
    """
    totals = _sum_by_class(stratum_classes, sizes)
    cumulative = np.cumsum(sizes) - (np.cumsum(totals) - totals)[stratum_classes]
    total = np.maximum(totals, 1)[stratum_classes]
    allocated, allocated_before = (
        (n * target[stratum_classes] + total // 2) // total
        for n in (cumulative, cumulative - sizes)
    )
    return allocated - allocated_before


def _repeat_codes(split_codes: list[int], lengths: list[Integers]) -> SplitCodes:
    """Return, stratum by stratum, each of `split_codes` repeated by its entry of `lengths`."""
    return np.repeat(
        np.tile(np.array(split_codes, np.uint8), len(lengths[0])), np.ravel(lengths, "F")
    )


def partition_groups(
    labels: Integers, groups: Integers, fractions: SplitFractions, rng: np.random.Generator
) -> SplitCodes:
    """Return each row's split code, keeping each of `groups` in one split.

    A group that holds several of `labels` is assigned with the class that has the fewest groups.
    """
    group_count = int(groups.max()) + 1
    classes = [_count_group_rows(rows) for rows in group_by_class(groups, labels) if len(rows)]
    classes.sort(key=lambda counts: len(counts[0]))
    split_codes = np.zeros(group_count, np.uint8)
    is_assigned = np.zeros(group_count, bool)
    for ids, sizes in classes:
        unassigned = np.flatnonzero(~is_assigned[ids]).astype(np.uint32)
        rng.shuffle(unassigned)
        if fractions.folds and fractions.fold:
            is_test = _assign_folds(sizes[unassigned], fractions.folds, rng) == fractions.fold - 1
        else:
            min_remaining = 2 if fractions.valid and len(unassigned) > 2 else 1
            assigned_rows = sizes[split_codes[ids] == IN_TEST].sum()
            is_test = _select_groups(
                sizes[unassigned], fractions.test * sizes.sum(), assigned_rows, min_remaining
            )
        split_codes[ids[unassigned[is_test]]] = IN_TEST
        unassigned, non_test_rows = unassigned[~is_test], sizes[split_codes[ids] != IN_TEST].sum()
        assigned_rows = sizes[split_codes[ids] == IN_VALID].sum()
        is_valid = _select_groups(
            sizes[unassigned], fractions.valid * non_test_rows, assigned_rows, min_remaining=1
        )
        split_codes[ids[unassigned[is_valid]]] = IN_VALID
        is_assigned[ids] = True
    # A class without a training group gets its largest one, from validation if it has any there.
    for ids, sizes in classes:
        if not (split_codes[ids] == IN_TRAIN).any():
            split_codes[ids[np.lexsort([sizes, split_codes[ids] == IN_VALID])[-1]]] = IN_TRAIN
    return split_codes[groups]


def _count_group_rows(groups: Integers) -> tuple[Integers, Integers]:
    """Return the distinct ids in `groups` and the row count of each."""
    ids, sizes = np.unique(groups, return_counts=True)
    return ids, sizes.astype(np.int32)


def _select_groups(
    sizes: Integers, target_rows: float, assigned_rows: int, min_remaining: int
) -> Mask:
    """Select the groups that bring a split from `assigned_rows` nearest to `target_rows`.

    `sizes` holds each candidate's row count. At least `min_remaining` groups stay unselected.
    """
    chosen = np.zeros(len(sizes), bool)
    if not target_rows:
        return chosen
    row_deficit = target_rows - assigned_rows
    # Groups that would alone overshoot the target come last, the smallest first.
    order = np.argsort(np.where(sizes > 2 * row_deficit, sizes, 0), kind="stable")[:-min_remaining]
    midpoints = np.cumsum(sizes[order]) - sizes[order] / 2
    min_count = 0 if assigned_rows else 1
    chosen[order[: max(int(np.searchsorted(midpoints, row_deficit)), min_count)]] = True
    return chosen


def _assign_folds(sizes: Integers, folds: int, rng: np.random.Generator) -> Integers:
    """Return each group's fold. Groups are taken by decreasing `sizes`, one for each of `folds`."""
    rounds = np.tile(np.arange(folds, dtype=np.uint8), (len(sizes) // folds + 1, 1))
    result = np.empty(len(sizes), np.uint8)
    result[np.argsort(-sizes, kind="stable")] = rng.permuted(rounds, axis=1).ravel()[: len(sizes)]
    return result
