"""Resample the training rows so that every class has the same size."""

from collections.abc import Sequence
from statistics import median_low

import numpy as np
import polars as pl

from iotctl.errors import IotctlError
from iotctl.prepare.arrays import Integers, group_by_class
from iotctl.prepare.smote import BLOCK_ROWS, find_integer_columns, generate_rows
from iotctl.prepare.split import encode_labels, select_fitting_rows
from iotctl.table.roles import LABEL, SPLIT, SYNTHETIC, TRAIN, TWIN
from iotctl.table.steps.preparation import BALANCE_STEP, BalanceParams
from iotctl.table.table import Table

# The total over all classes, when no size is requested.
MAX_DEFAULT_ROWS = 1_000_000
# Synthetic rows are held in memory.
MAX_SYNTHETIC_VALUES = 150_000_000


def balance_table(
    table: Table, method: str, to: int | None, k: int, seed: int, as_published: bool = False
) -> Table:
    """Under-sample and over-sample the training rows of `table`.

    Args:
        table: A labelled table. It is split first if it has no split.
        method: `under`, `smote` or `both`.
        to: The target row count of each class, or None for the default of `method`.
        k: The number of neighbours that SMOTE interpolates with.
        seed: The seed of the split and of the sampling.
        as_published: Resample all rows, and mark the step as leaked.
    """
    table, training = select_fitting_rows(table, seed, as_published)
    labels, classes = encode_labels(table.filter(training))
    sizes = np.bincount(labels).tolist()
    size = to or _compute_default_size(sizes, method, len(table.features))
    min_size = 0 if method == "under" else size
    max_size = table.row_count if method == "smote" else size
    target_counts = [max(min_size, min(rows, max_size)) for rows in sizes]
    synthetic_counts = [
        max(0, target_count - rows) for target_count, rows in zip(target_counts, sizes, strict=True)
    ]
    if sum(synthetic_counts) * len(table.features) > MAX_SYNTHETIC_VALUES:
        raise IotctlError(
            f"--to {to} needs {sum(synthetic_counts):,} synthetic rows, and the limit for "
            f"{len(table.features)} features is {MAX_SYNTHETIC_VALUES // len(table.features):,}; "
            "lower --to"
        )

    rng = np.random.default_rng(seed)
    class_rows = group_by_class(np.flatnonzero(training), labels)
    keep = ~training
    for rows, target_count in zip(class_rows, target_counts, strict=True):
        keep[_sample_rows(rows, target_count, rng)] = True
    parents = {
        name: (_sample_rows(rows, max(count, BLOCK_ROWS), rng), count)
        for name, rows, count in zip(classes, class_rows, synthetic_counts, strict=True)
        if count
    }

    balanced = table.filter(keep)
    if SYNTHETIC not in table.schema:
        balanced = balanced.attach(pl.DataFrame({SYNTHETIC: np.zeros(balanced.row_count, bool)}))
    if parents:
        balanced = balanced.append(_create_synthetic_rows(table, parents, k, rng))
    params: BalanceParams = {
        "method": method,
        "to": to,
        "k": k,
        "seed": seed,
        "before": dict(zip(classes, sizes, strict=True)),
        "after": dict(zip(classes, target_counts, strict=True)),
    }
    return balanced.add_step(BALANCE_STEP, params, learned=True, leaked=as_published)


def _compute_default_size(sizes: Sequence[int], method: str, feature_count: int) -> int:
    """Return the default class size of `method` for classes of `sizes`, within the row limits."""
    size_by_method = {
        "both": sum(sizes) // len(sizes),
        "under": median_low(sizes),
        "smote": max(sizes),
    }
    budget = min(MAX_DEFAULT_ROWS, MAX_SYNTHETIC_VALUES // feature_count)
    return max(1, min(size_by_method[method], budget // len(sizes)))


def _sample_rows(rows: Integers, count: int, rng: np.random.Generator) -> Integers:
    """Return at most `count` of the indices `rows`, drawn without replacement."""
    return rows if len(rows) <= count else rng.choice(rows, count, replace=False)


def _create_synthetic_rows(
    table: Table, parents: dict[str, tuple[Integers, int]], k: int, rng: np.random.Generator
) -> pl.DataFrame:
    """Generate SMOTE rows with `k` neighbours from the rows of `table`.

    `parents` maps each class to the indices of its real rows and the number of rows to generate.
    """
    is_parent = np.zeros(table.row_count, bool)
    for rows, _ in parents.values():
        is_parent[rows] = True
    real_rows = table.filter(is_parent).read(table.features).rechunk()
    positions = np.flatnonzero(is_parent)
    integer_columns = find_integer_columns(real_rows)
    markers = {SYNTHETIC: pl.lit(True), SPLIT: pl.lit(TRAIN), TWIN: pl.lit(False)}
    return pl.concat(
        generate_rows(
            real_rows[np.searchsorted(positions, rows)], count, k, integer_columns, rng
        ).with_columns(pl.lit(name).alias(LABEL), **markers)
        for name, (rows, count) in parents.items()
    )
