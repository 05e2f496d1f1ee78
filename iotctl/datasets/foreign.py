"""Lazy assignment of `import`'s column names and roles to a table that has no recipe."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import polars as pl

from iotctl.datasets import roles, values
from iotctl.datasets.column_names import (
    SOURCE_PREFIX,
    assign_column_names,
    find_fallback_column,
    find_label_column,
    find_time_column,
)
from iotctl.datasets.label_siblings import LabelSiblings, fill_labels, find_label_siblings
from iotctl.datasets.profiles import Profile, detect_profile, get_benign_classes
from iotctl.datasets.role_sample import StratifiedSampler
from iotctl.datasets.times import TIME_DTYPE, DateOrderEvidence, parse_times
from iotctl.errors import IotctlError
from iotctl.table.recipe import Recipe
from iotctl.table.roles import (
    ALLOWED,
    LABEL,
    PREDICTION,
    RESERVED,
    ROW_ID,
    SCORE,
    SPLIT,
    SPLITS,
    SYNTHETIC,
    TIMESTAMP,
    TWIN,
)
from iotctl.table.steps.datasets import IMPORT_STEP, ImportParams
from iotctl.table.table import Table

# A float column with more distinct values in its first rows is a measurement or an epoch time.
MIN_CONTINUOUS_VALUES = 100


def import_foreign_table(table: Table) -> Table:
    """Return `table` with canonical column names, inferred roles and an import step.

    Values are unchanged, except for labels, splits, times and a known data set's null values.
    """
    stored = table.schema.names()
    profile = detect_profile(stored, (), None)
    table = rename_columns(
        table, dict(zip(stored, assign_column_names(stored, profile, ()), strict=True))
    )
    label = find_label_column(table.schema, profile)
    if siblings := find_label_siblings(table.schema, table.iter_batches, profile, label):
        label = siblings.label_column
    if label:
        table = _convert_label(table, label, profile, siblings)
    table = _convert_time(_restore_reserved_columns(_convert_split(table)), profile)
    if profile.missing:
        normalize = partial(values.normalize_text, null_values=profile.missing)
        for name, dtype in table.schema.items():
            if dtype == pl.String and name not in RESERVED:
                table = transform_column(table, name, pl.String(), normalize)

    reasons, undecided = roles.find_context_by_name(table.schema, profile)
    if siblings:
        reasons[siblings.flag_column] = roles.DUPLICATES_LABEL
    sampler = StratifiedSampler(_select_sample_columns(table, undecided))
    if sampler.columns:
        for batch in table.iter_batches([*sampler.columns, *({LABEL, SPLIT} & set(table.schema))]):
            sampler.add_frame(batch)
        reasons |= roles.find_context_by_values(
            sampler.get_sample(), sampler.columns, table.row_count
        )
    features = tuple(name for name in table.schema if name not in reasons and name not in RESERVED)
    classes = table.encode_column(LABEL)[1] if label else []
    params: ImportParams = {
        "dataset": profile.select_dataset_name(classes),
        "rows": table.row_count,
        "label": label and label.removeprefix(SOURCE_PREFIX),
        "context": reasons,
    }
    benign = get_benign_classes(
        profile, label, classes, siblings.benign_classes if siblings else ()
    )
    recipe = Recipe(features, benign)
    return table.with_recipe(recipe.add_step(IMPORT_STEP, params))


def rename_columns(table: Table, new_names: Mapping[str, str]) -> Table:
    """Return `table` with its columns renamed by `new_names`, which is keyed by the old names."""
    old_names = {new_names.get(old, old): old for old in table.schema}

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        for batch in table.iter_batches(old_names[name] for name in columns):
            batch.columns = columns
            yield batch

    schema = pl.Schema({new: table.schema[old] for new, old in old_names.items()})
    return replace(table, schema=schema, read_batches=read_batches)


def transform_column(
    table: Table, name: str, dtype: pl.DataType, transform: Callable[[pl.Series], pl.Series]
) -> Table:
    """Return `table` with `transform`, whose result has `dtype`, applied to the column `name`."""
    return table.derive({name: dtype}, [name], lambda batch: transform(batch[name]).to_frame(name))


def _convert_label(
    table: Table, label: str, profile: Profile, siblings: LabelSiblings | None
) -> Table:
    """Return `table` with the column `label` as its labels, completed by `fill_labels`."""
    table = rename_columns(table, {label: LABEL})
    other_column = siblings.flag_column if siblings else find_fallback_column(table.schema, profile)
    source_columns = [name for name in (LABEL, other_column) if name]

    def compute_labels(batch: pl.DataFrame) -> pl.DataFrame:
        labels = values.normalize_labels(batch[LABEL], profile.missing, profile.edits)
        return fill_labels(labels, batch.to_dict(), profile, siblings).to_frame(LABEL)

    return table.derive({LABEL: pl.String()}, source_columns, compute_labels)


def _convert_split(table: Table) -> Table:
    """Return `table` with `source_split` as `split`, if it contains only split names."""
    name = SOURCE_PREFIX + SPLIT
    if table.schema.get(name) != pl.String:
        return table
    distinct_by_batch = (batch[name].unique() for batch in table.iter_batches([name]))
    splits = pl.concat([pl.Series(dtype=pl.String), *distinct_by_batch])
    is_valid = values.normalize_split_names(splits).is_in(SPLITS).fill_null(False)
    if is_valid.all():
        return transform_column(
            rename_columns(table, {name: SPLIT}), SPLIT, pl.String(), values.normalize_split_names
        )
    if is_valid.any():
        raise IotctlError(
            f"the column split contains {splits.filter(~is_valid)[0] or 'an empty value'}; "
            "use only train, valid and test, or rename the column"
        )
    return table


def _restore_reserved_columns(table: Table) -> Table:
    """Remove the prefix `source_` from the columns of `table` that iotctl evidently wrote.

    A table has such columns if another tool saved it without its recipe.
    """
    dtypes = {name: table.schema.get(SOURCE_PREFIX + name, pl.Null()) for name in RESERVED}
    has_predictions = dtypes[PREDICTION] != pl.Null
    ids = table.read([SOURCE_PREFIX + ROW_ID]).to_series() if dtypes[ROW_ID].is_integer() else None
    is_valid = {
        PREDICTION: has_predictions,
        SCORE: has_predictions and dtypes[SCORE].is_float(),
        ALLOWED: has_predictions and dtypes[ALLOWED] == pl.Boolean,
        SYNTHETIC: dtypes[SYNTHETIC] == pl.Boolean,
        TWIN: dtypes[TWIN] == pl.Boolean and SPLIT in table.schema,
        ROW_ID: ids is not None and ids.drop_nulls().n_unique() == ids.count(),
    }
    table = rename_columns(
        table, {SOURCE_PREFIX + name: name for name, keep in is_valid.items() if keep}
    )
    if has_predictions:
        return transform_column(
            table, PREDICTION, pl.String(), partial(values.normalize_text, null_values=())
        )
    return table


def _convert_time(table: Table, profile: Profile) -> Table:
    """Return `table` with its time column as `timestamp`, if it is unambiguous given `profile`."""
    if not (name := find_time_column(table.schema, profile)):
        return table
    evidence = DateOrderEvidence()
    if not table.schema[name].is_temporal() or table.schema[name] in (pl.Time, pl.Duration):
        for batch in table.iter_batches([name]):
            evidence |= DateOrderEvidence.from_values(batch[name], profile.dates)
    if (date_order := evidence.date_order) is None:
        # Numbers that are not epoch times still define the order of the rows.
        is_ordinal = name == SOURCE_PREFIX + TIMESTAMP and table.schema[name].is_numeric()
        return rename_columns(table, {name: TIMESTAMP}) if is_ordinal else table
    table = rename_columns(table, {name: TIMESTAMP})
    return transform_column(
        table, TIMESTAMP, TIME_DTYPE, lambda column: parse_times(column)[date_order]
    )


def _select_sample_columns(table: Table, names: list[str]) -> list[str]:
    """Return the columns `names` of `table`, except for continuous measurements.

    Those are always features, and skipping them avoids reading most of a large table twice.
    """
    floats = [name for name in names if table.schema[name].is_float()]
    if not floats or not table.row_count:
        return names
    head = next(table.iter_batches(floats)).head(5 * MIN_CONTINUOUS_VALUES)
    continuous = {
        column.name
        for column in head
        if column.n_unique() > MIN_CONTINUOUS_VALUES
        and values.downcast_to_integer(values.nullify_non_finite(column)).dtype.is_float()
        and not roles.is_epoch_time(values.nullify_non_finite(column).drop_nulls())
    }
    return [name for name in names if name not in continuous]
