"""Assign each row to training, validation or test, and mark the twins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from iotctl.datasets.names import resolve_name
from iotctl.datasets.values import nullify_non_finite
from iotctl.errors import IotctlError, format_list
from iotctl.prepare.arrays import Integers
from iotctl.prepare.duplicates import (
    Hashes,
    find_first_occurrences,
    find_training_duplicates,
    hash_table_rows,
)
from iotctl.prepare.partition import (
    IN_TEST,
    IN_TRAIN,
    SplitCodes,
    SplitFractions,
    partition_groups,
    partition_rows,
)
from iotctl.table.concat import concatenate_tables
from iotctl.table.hashing import hash_columns
from iotctl.table.roles import CAPTURE, LABEL, SPLIT, SPLITS, SYNTHETIC, TIMESTAMP, TRAIN, TWIN
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.steps.models import is_model_step
from iotctl.table.steps.preparation import BALANCE_STEP, SPLIT_STEP, SplitParams
from iotctl.table.steps.simulation import SIMULATE_STEP
from iotctl.table.table import Mask, Table


@dataclass(frozen=True)
class SplitOptions:
    """The options of `iotctl.split_rows`. `_partition_table` resolves a `by` of None."""

    by: str | None = None
    seed: int = 0
    ratios: tuple[float, float, float] = (80.0, 10.0, 10.0)
    folds: int | None = None
    fold: int | None = None
    hold_out: Sequence[str] = ()

    @property
    def fractions(self) -> SplitFractions:
        """The `ratios` and folds as fractions for the partition functions."""
        train, valid, test = self.ratios
        return SplitFractions(
            valid / (train + valid), test / sum(self.ratios), self.folds, self.fold
        )


def ensure_split(table: Table, seed: int) -> Table:
    """Return `table` with `split` and `twin`, keeping its own split or else using the default."""
    _check_recipe_present(table)
    table.require_columns(LABEL)
    if SPLIT not in table.schema:
        return assign_splits(table, SplitOptions(seed=seed))
    recorded = table.recipe.find_last_step(SPLIT_STEP)
    if recorded and TWIN in table.schema:
        return table
    labels, _ = encode_labels(table)
    split_codes = _read_split_codes(table)
    hashes = hash_table_rows(table)
    imports = table.recipe.find_steps(IMPORT_STEP)
    is_from_names = any(step.params.get("settings", {}).get("label_from_name") for step in imports)
    if is_from_names and not recorded and np.isin(split_codes, (IN_TRAIN, IN_TEST)).all():
        # A publisher's split has no validation rows, so take them from its training rows.
        rows = split_codes == IN_TRAIN
        options = SplitOptions(seed=seed, ratios=(*SplitOptions.ratios[:2], 0.0))
        _, split_codes[rows] = _partition_table(
            table.filter(rows), labels[rows], hashes[rows], options
        )
        table = table.attach(pl.DataFrame({SPLIT: _decode_splits(split_codes)}))
    twins = find_training_duplicates(hashes, split_codes == IN_TRAIN)
    table = table.attach(pl.DataFrame({TWIN: twins}))
    if recorded:
        return table
    return table.add_step(SPLIT_STEP, _build_params(SplitOptions(by=SPLIT, seed=seed)))


def select_fitting_rows(table: Table, seed: int, as_published: bool) -> tuple[Table, Mask]:
    """Return `table`, split by `seed` if necessary, and a mask of the rows that a stage may fit on.

    With `as_published`, no split is added and the mask selects every row.
    """
    if not table.features:
        raise IotctlError("the table has no features; name some with iotctl import --feature")
    _check_recipe_present(table)
    if as_published:
        return table, np.ones(table.row_count, bool)
    table = ensure_split(table, seed)
    training = table.compute_mask(pl.col(SPLIT) == TRAIN)
    if not training.any():
        raise IotctlError("the table has no training rows left; split it after filtering")
    return table, training


def assign_splits(
    table: Table, options: SplitOptions, test: tuple[str, Table] | None = None
) -> Table:
    """Split `table` by `options`, replacing any earlier split.

    `test` is the name and the rows of a predefined test set.
    """
    _check_recipe_present(table)
    _check_unlearned(table)
    table = table.drop([SPLIT, TWIN])
    training_file_rows = table.row_count
    if test:
        table = _append_test_set(table, *test)
        options = replace(options, ratios=(*options.ratios[:2], 0.0))
    labels, classes = encode_labels(table)
    hold_out = {
        c for name in options.hold_out for c in resolve_name(name, classes, "--hold-out", "class")
    }
    options = replace(options, hold_out=sorted(hold_out))
    held_out = np.array([name in options.hold_out for name in classes])[labels]
    is_predefined_test = np.zeros(table.row_count, bool)
    is_predefined_test[training_file_rows:] = True
    is_partitioned = ~(held_out | is_predefined_test)
    if not is_partitioned.any():
        raise IotctlError(f"holding out {format_list(options.hold_out)} leaves nothing to train on")

    hashes = hash_table_rows(table)
    split_codes = np.full(table.row_count, IN_TEST, np.uint8)
    rows = slice(None) if is_partitioned.all() else is_partitioned
    options, split_codes[rows] = _partition_table(
        table.filter(is_partitioned), labels[rows], hashes[rows], options
    )
    del labels
    columns = {
        SPLIT: _decode_splits(split_codes),
        TWIN: find_training_duplicates(hashes, split_codes == IN_TRAIN),
    }
    table = table.attach(pl.DataFrame(columns))
    if test:
        # Held-out rows of the training file must not join the predefined test set.
        table = table.filter(is_partitioned | is_predefined_test)
    params: SplitParams = {**_build_params(options), "test_file": test is not None}
    return table.add_step(SPLIT_STEP, params)


def _decode_splits(split_codes: SplitCodes) -> pl.Series:
    """Return the name of each of `split_codes`."""
    return pl.Series(SPLITS, dtype=pl.Enum(SPLITS)).gather(split_codes.astype(np.uint32))


def encode_labels(table: Table) -> tuple[Integers, list[str]]:
    """Return each row's class code and the class names; every row of `table` needs a label."""
    labels, classes = table.encode_column(LABEL)
    if unlabelled := int((labels < 0).sum()):
        raise IotctlError(
            f"{unlabelled:,} of {table.row_count:,} rows have no label, the first being row "
            f"{labels.argmin() + 1:,}; label them with iotctl label, or remove them"
        )
    return labels, classes


def _build_params(options: SplitOptions) -> SplitParams:
    """Return the stored form of `options`. An existing `split` column has no ratios."""
    return SplitParams(
        by=options.by,
        seed=options.seed,
        ratios=None if options.by == SPLIT else list(options.ratios),
        folds=options.folds,
        fold=options.fold,
        hold_out=list(options.hold_out),
    )


def _check_recipe_present(table: Table) -> None:
    """Raise `IotctlError` if iotctl prepared `table` and another tool then saved it.

    The lost recipe held the leak marks, the context columns and the benign classes. An explicit
    `import`, which records its settings, starts a new recipe on purpose.
    """
    recipe = table.recipe
    was_prepared = (TWIN in table.schema and not recipe.find_steps(SPLIT_STEP)) or (
        SYNTHETIC in table.schema and not recipe.find_steps(BALANCE_STEP)
    )
    import_step = recipe.find_last_step(IMPORT_STEP)
    if was_prepared and import_step and "settings" not in import_step.params:
        raise IotctlError(
            "iotctl prepared this table, but it was saved again without its recipe; add columns "
            "with iotctl derive, save it with iotctl.write_table in Python, or start a new recipe "
            "with iotctl import"
        )


def _check_unlearned(table: Table) -> None:
    """Raise `IotctlError` if a step of `table` was fitted on its current training rows."""
    for step in table.recipe.steps:
        if is_model_step(step) or (step.learned and not step.leaked):
            raise IotctlError(
                f"{step.kind} has learned from this table's training rows, and a new split would "
                f"put them in the test set; run split before {step.kind}"
            )


def _read_split_codes(table: Table) -> SplitCodes:
    """Validate the `split` column of `table`, and return its values as indices of SPLITS."""
    codes, names = table.encode_column(SPLIT)
    advice = "correct it, or run iotctl split to replace it"
    nulls = ["null"] if codes.min() < 0 else []
    if invalid := [repr(name) for name in names if name not in SPLITS] + nulls:
        raise IotctlError(
            f"column split holds {format_list(invalid, 3)}, but only {format_list(SPLITS)} "
            f"are valid; {advice}"
        )
    if TRAIN not in names:
        raise IotctlError(f"column split marks no row as train; {advice}")
    return np.array([SPLITS.index(name) for name in names], np.uint8)[codes]


def _append_test_set(table: Table, name: str, test: Table) -> Table:
    """Return `table` followed by the rows of `test`, which messages call `name`."""
    if not test.row_count:
        raise IotctlError(f"{name} has no rows")
    if LABEL not in test.schema:
        raise IotctlError(f"{name} has no label column; label it as the training rows were")
    table.require_columns(LABEL)
    if missing := [feature for feature in table.features if feature not in test.schema]:
        raise IotctlError(f"{name} lacks the features {format_list(missing, 5)}")
    # Only the training table determines which columns are features.
    test = test.with_recipe(replace(test.recipe, features=table.recipe.features))
    return concatenate_tables([("the table", table), (name, test.drop([SPLIT, TWIN]))])


def _partition_table(
    table: Table, labels: Integers, hashes: Hashes, options: SplitOptions
) -> tuple[SplitOptions, SplitCodes]:
    """Return `options` with `by` resolved, and each row's split code."""
    rng = np.random.default_rng(options.seed)
    simulation = table.recipe.find_last_step(SIMULATE_STEP)
    if options.by is None and simulation and simulation.params["split_by"] in table.schema:
        options = replace(options, by=simulation.params["split_by"])  # keep episodes together
    if options.by in (None, "time"):
        if (strata_and_order := _order_by_time(table, rng)) is not None:
            split_codes = partition_rows(labels, *strata_and_order, options.fractions)
            return replace(options, by="time"), split_codes
        if options.by:
            raise IotctlError(
                "the rows have no times (a timestamp column of dates or numbers); use --by random"
            )
    if options.by in (None, "random"):
        strata, order = np.zeros(table.row_count, np.uint8), _shuffle_indices(table.row_count, rng)
        split_codes = partition_rows(labels, strata, order, options.fractions)
        return replace(options, by="random"), split_codes
    groups = (
        find_first_occurrences(hashes)
        if options.by == "twins"
        else _group_rows(table, str(options.by))
    )
    split_codes = partition_groups(labels, groups, options.fractions, rng)
    if (split_codes == IN_TRAIN).all() and (options.fractions.valid or options.fractions.test):
        raise IotctlError(
            f"--by {options.by} leaves only training rows, as each class needs all its groups "
            "there; add data, or use --by time or --by random"
        )
    return options, split_codes


def _shuffle_indices(row_count: int, rng: np.random.Generator) -> Integers:
    """Return a random permutation of the indices below `row_count`."""
    order = np.arange(row_count, dtype=np.uint32)
    rng.shuffle(order)
    return order


def _order_by_time(table: Table, rng: np.random.Generator) -> tuple[Integers, Integers] | None:
    """Return each row's stratum and the row indices in time order, or None if no row has a time.

    Each capture has two strata: its rows with a time, and those without, which `rng` shuffles.
    """
    dtype = table.schema.get(TIMESTAMP, pl.Null())
    if not (dtype.is_temporal() or dtype.is_numeric()):
        return None
    times = table.read([TIMESTAMP]).to_series().to_physical()
    times = times.fill_nan(None) if dtype.is_float() else times
    if times.null_count() == table.row_count:
        return None
    has_no_time = times.is_null().to_numpy()
    order = np.argsort(times.fill_null(strategy="min").to_numpy(), kind="stable").astype(np.uint32)
    del times
    is_untimed_slot = has_no_time[order]
    order[is_untimed_slot] = rng.permutation(order[is_untimed_slot])
    captures = table.encode_column(CAPTURE)[0] + 1 if CAPTURE in table.schema else np.int32(0)
    return 2 * captures + has_no_time, order


def _group_rows(table: Table, column: str) -> Integers:
    """Return a group id for each row: one for each value of `column`, and one for each null."""
    if column not in table.schema:
        context = [name for name in table.schema if name not in (*table.features, LABEL)]
        raise IotctlError(
            f"the table has no column {column}; --by takes time, random, twins or a column, "
            f"such as {format_list(context)}"
        )
    groups = find_first_occurrences(hash_columns(table, [column], nullify_non_finite))
    is_null = np.concatenate(
        [batch[column].is_null().to_numpy() for batch in table.iter_batches([column])]
    )
    groups[is_null] = np.flatnonzero(is_null)
    return groups
