"""Fill missing and infinite numbers from the nearest training rows (Troyanskaya et al., 2001)."""

from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import compress

import numpy as np
import polars as pl

from iotctl.datasets.values import nullify_non_finite
from iotctl.prepare.arrays import Doubles, to_doubles
from iotctl.prepare.neighbours import NO_DONOR, Donors
from iotctl.prepare.split import select_fitting_rows
from iotctl.table.cache import cache_columns
from iotctl.table.matrix import Indices, to_matrix
from iotctl.table.recipe import Arrays, Step
from iotctl.table.steps.preparation import IMPUTE_STEP, ImputeParams
from iotctl.table.table import Table, cast_to_schema
from iotctl.workers import count_usable_cores

# More rows are sampled than kept, so that the pool still fills when most are duplicates.
SAMPLE_ROWS_PER_DONOR = 4
SEARCH_BATCH_ROWS = 2048


def impute_table(
    table: Table, k: int, donors: int, seed: int, as_published: bool = False
) -> tuple[Table, Counter[str]]:
    """Fill the missing numbers of `table` from a pool of training rows.

    Args:
        table: The input. It is split first if it has no split.
        k: The number of nearest donors to average.
        donors: The maximum size of the pool.
        seed: The seed of the split and of the pool.
        as_published: Draw donors from all rows, and mark the step as leaked.

    Returns:
        The filled table, and the number of missing values of each column that had any.
    """
    from threadpoolctl import ThreadpoolController  # a fog node replays the step without it

    table, training = select_fitting_rows(table, seed, as_published)
    columns = [name for name in table.features if table.schema[name].is_numeric()]
    rng = np.random.default_rng(seed)
    sample_size = min(int(training.sum()), SAMPLE_ROWS_PER_DONOR * donors)
    sample_indices = rng.choice(np.flatnonzero(training), sample_size, replace=False)
    sample, missing_counts = _scan_columns(table, columns, np.sort(sample_indices))
    empty = np.isnan(sample).sum(axis=0) == len(sample)
    arrays: Arrays = {}
    if not empty.all():
        arrays = _fit_donor_pool(sample[:, ~empty], k, donors, rng)
        if not missing_counts:
            # Donors are real rows, and would be copied into an exported model for no benefit.
            arrays = {"mean": arrays["mean"]}
    table = table.add_step(
        IMPUTE_STEP,
        ImputeParams(k=k, donors=donors, seed=seed, empty=list(compress(columns, empty))),
        arrays=arrays,
        inputs=columns,
        learned=True,
        leaked=as_published,
    )
    step = table.recipe.get_last_step(IMPUTE_STEP)
    dtypes = {name: _get_imputed_dtype(table.schema[name]) for name in missing_counts}
    thread_pools = ThreadpoolController()

    def impute_batch(batch: pl.DataFrame) -> pl.DataFrame:
        # BLAS threads would spin for one another while the writer's thread occupies a core.
        with thread_pools.limit(limits=1, user_api="blas"):
            return cast_to_schema(impute_rows(step, batch, count_usable_cores()), dtypes)

    filled = table.derive(dtypes, columns, impute_batch)
    return cache_columns(filled, table, dtypes), missing_counts


def impute_rows(
    step: Step[ImputeParams], frame: pl.DataFrame, thread_count: int = 1
) -> pl.DataFrame:
    """Fill the missing values of `frame` in `step.inputs`, searching on `thread_count` threads.

    Rows do not affect each other.
    """
    columns = {name: nullify_non_finite(_cast_to_numeric(frame[name])) for name in step.inputs}
    filled = [
        _cast_to_imputed_dtype(columns.pop(name)).fill_null(0) for name in step.params["empty"]
    ]
    if incomplete := [column for column in columns.values() if column.has_nulls()]:
        missing = np.array([column.is_null().to_numpy() for column in incomplete])
        receivers = np.flatnonzero(missing.any(axis=0))
        values = _impute_matrix(step, _gather_matrix(columns.values(), receivers), thread_count)
        column_indices = {name: index for index, name in enumerate(columns)}
        for column, is_missing in zip(incomplete, missing[:, receivers], strict=True):
            estimates = values[is_missing, column_indices[column.name]]
            filled.append(_cast_to_imputed_dtype(column).scatter(receivers[is_missing], estimates))
    return frame.with_columns(filled) if filled else frame


def _cast_to_numeric(column: pl.Series) -> pl.Series:
    """Return `column` with a numeric dtype, or raise `IotctlError` if it holds other text."""
    if column.dtype.is_numeric():
        return column
    to_matrix([column], {})  # raises an error for non-numeric text
    return column.cast(pl.Float64)


def _get_imputed_dtype(dtype: pl.DataType) -> pl.DataType:
    """Return the dtype that a column of `dtype` has after imputation."""
    return dtype if dtype == pl.Float32 else pl.Float64()


def _cast_to_imputed_dtype(column: pl.Series) -> pl.Series:
    """Return a floating-point copy of `column` that can be modified in place."""
    return column.cast(_get_imputed_dtype(column.dtype)).clone()


def _gather_matrix(columns: Collection[pl.Series], rows: Indices) -> Doubles:
    """Return the `rows` of `columns` as a float64 matrix."""
    values = np.empty((len(rows), len(columns)))
    for index, column in enumerate(columns):
        values[:, index] = to_doubles(column.gather(rows))
    return values


def _scan_columns(
    table: Table, columns: list[str], sample_indices: Indices
) -> tuple[Doubles, Counter[str]]:
    """Read the rows at the sorted `sample_indices` and count missing values, in one pass."""
    sample = np.empty((len(sample_indices), len(columns)))
    missing_counts: Counter[str] = Counter()
    start = 0
    for batch in table.iter_batches(columns) if columns else ():
        missing_counts += Counter(
            {column.name: nullify_non_finite(column).null_count() for column in batch}
        )
        batch_slice = slice(*np.searchsorted(sample_indices, [start, start + batch.height]))
        sample[batch_slice] = _gather_matrix(
            batch.get_columns(), sample_indices[batch_slice] - start
        )
        start += batch.height
    return sample, missing_counts


def _fit_donor_pool(sample: Doubles, k: int, size: int, rng: np.random.Generator) -> Arrays:
    """Return at most `size` donors from `sample`, with the arrays that standardize them."""
    # Any centre gives the same distances; the median keeps most rows' rounding errors small.
    centre = np.nanmedian(sample, axis=0)
    mean, scale = np.nanmean(sample, axis=0), np.nanstd(sample - centre, axis=0)
    scale[scale == 0] = 1
    # At most k copies of a row can be chosen, so further copies are left out of the pool.
    hashes = pl.DataFrame(sample, orient="row").hash_rows().to_frame("row")
    useful = hashes.select(pl.int_range(pl.len()).over("row") < k).to_series().to_numpy()
    donors = sample[rng.permutation(np.flatnonzero(useful))[:size]]
    # `Donors` searches fastest with the complete rows first.
    donors = donors[np.argsort(np.isnan(donors).any(axis=1), kind="stable")]
    single_precision = donors.astype(np.float32)
    is_exact_enough = not (np.abs(single_precision - donors) > 1e-5 * scale).any()
    return {
        "donors": single_precision if is_exact_enough else donors,
        "centre": centre,
        "scale": scale,
        "mean": mean,
    }


@lru_cache(maxsize=4)
def _load_donors(step: Step[ImputeParams]) -> Donors:
    """Return the search structure for the donors of `step`."""
    return Donors(_standardize_rows(step, step.arrays["donors"]))


def _standardize_rows(step: Step[ImputeParams], rows: Doubles) -> Doubles:
    """Return `rows` centred and scaled with the arrays of `step`."""
    return (rows - step.arrays["centre"]) / step.arrays["scale"]


def _impute_matrix(step: Step[ImputeParams], values: Doubles, thread_count: int) -> Doubles:
    """Return `values` with each NaN replaced by the mean of its nearest donors in `step`.

    Batches of rows are searched on `thread_count` threads.
    """
    donors, mean = step.arrays.get("donors"), step.arrays["mean"]
    if donors is None:
        return np.where(np.isnan(values), mean, values)
    # Equal rows are searched once. As bytes, NaN equals NaN.
    as_bytes = values.view(np.dtype((np.void, values.strides[0]))).ravel()
    _, first, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
    unique_rows, donor_pool = values[first], _load_donors(step)

    def fill_batch(start: int) -> None:
        rows = unique_rows[start : start + SEARCH_BATCH_ROWS]
        for row, column, nearest in donor_pool.find_nearest(
            _standardize_rows(step, rows), step.params["k"]
        ):
            has_donor = nearest != NO_DONOR
            total = np.where(has_donor, donors[nearest, column[:, None]], 0).sum(
                axis=1, dtype=np.float64
            )
            count = has_donor.sum(axis=1)
            rows[row, column] = np.where(count, total / np.maximum(count, 1), mean[column])

    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(fill_batch, range(0, len(unique_rows), SEARCH_BATCH_ROWS)))
    return unique_rows[inverse]
