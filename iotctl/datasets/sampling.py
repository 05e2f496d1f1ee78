"""Deduplication and stratified subsampling of an imported table."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from iotctl.datasets.inputs import ImportOptions
from iotctl.errors import IotctlError
from iotctl.table.describe import count_classes
from iotctl.table.hashing import hash_columns
from iotctl.table.roles import LABEL, SPLIT
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.table import Mask, Table


def subsample_import(table: Table, options: ImportOptions) -> Table:
    """Apply `options.drop_duplicates` and `options.sample` to `table`; update its import step."""
    mask = _mark_unique_rows(table) if options.drop_duplicates else np.ones(table.row_count, bool)
    unique_count = int(mask.sum())
    if options.sample:
        mask = sample_stratified(table, mask, options.sample, options.seed)
    subset = table.filter(mask)
    dropped_counts = {
        "duplicates": table.row_count - unique_count,
        "rows outside the sample": unique_count - subset.row_count,
    }
    counts_by_class = count_classes(subset) if LABEL in subset.schema else {}
    step = table.recipe.get_last_step(IMPORT_STEP)
    params = step.params | {
        "rows": subset.row_count,
        "classes": {name: sum(counts.values()) for name, counts in counts_by_class.items()},
        "skipped": step.params["skipped"]
        | {reason: count for reason, count in dropped_counts.items() if count},
        "drop_duplicates": options.drop_duplicates,
        "sample": options.sample,
        "seed": options.seed,
    }
    recipe = replace(table.recipe, steps=table.recipe.steps[:-1])
    parents = map(recipe.get_step, step.parents)
    return subset.with_recipe(
        recipe.add_step(IMPORT_STEP, params, parents=parents, leaked=step.leaked)
    )


def _mark_unique_rows(table: Table) -> Mask:
    """Mark the first row of `table` with each combination of features, label and split."""
    columns = [*table.features, *(name for name in (LABEL, SPLIT) if name in table.schema)]
    hashes = hash_columns(table, columns or table.schema.names())
    mask = np.zeros(table.row_count, bool)
    mask[np.unique(hashes, return_index=True)[1]] = True
    return mask


def sample_stratified(table: Table, candidates: Mask, sample_size: int, seed: int) -> Mask:
    """Mark `sample_size` of the `candidates` of `table`, drawn with `seed` within each class."""
    class_codes = (
        table.encode_column(LABEL)[0] + 1  # unlabelled rows form class 0
        if LABEL in table.schema
        else np.zeros(table.row_count, np.int32)
    )
    class_counts = np.bincount(class_codes[candidates])
    if class_counts.sum() <= sample_size:
        return candidates
    if sample_size < (class_count := np.count_nonzero(class_counts)):
        raise IotctlError(
            f"--sample {sample_size} is too small for {class_count} classes; "
            f"use at least {class_count}"
        )
    indices = np.flatnonzero(candidates)
    indices = indices[np.argsort(class_codes[indices].astype(np.uint16), kind="stable")]
    indices_by_class = np.split(indices, class_counts.cumsum())
    allocation = allocate_sample(class_counts, sample_size)
    mask = np.zeros(table.row_count, bool)
    rng = np.random.default_rng(seed)
    for class_indices, row_count in zip(indices_by_class, allocation, strict=False):
        mask[rng.choice(class_indices, row_count, replace=False)] = True
    return mask


def allocate_sample(class_counts: NDArray[np.intp], sample_size: int) -> NDArray[np.intp]:
    """Divide `sample_size` rows among classes in proportion to `class_counts`.

    Each class gets at least half of an equal allocation, or all of its rows if it has fewer.
    """
    half_equal_size = max(1, sample_size // (2 * int(np.count_nonzero(class_counts))))
    minimums = np.minimum(class_counts, half_equal_size)
    is_at_minimum = class_counts == 0
    while True:
        remaining_size = sample_size - minimums[is_at_minimum].sum()
        sampling_rate = remaining_size / max(class_counts[~is_at_minimum].sum(), 1)
        is_below_minimum = ~is_at_minimum & (class_counts * sampling_rate < minimums)
        if not is_below_minimum.any():
            break
        is_at_minimum |= is_below_minimum
    # Round by the largest remainder method.
    exact = np.where(is_at_minimum, minimums, class_counts * sampling_rate)
    allocation = exact.astype(np.intp)
    allocation[np.argsort(allocation - exact, kind="stable")[: sample_size - allocation.sum()]] += 1
    return allocation
