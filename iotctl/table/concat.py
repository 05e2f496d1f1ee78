"""Concatenate tables whose recipes are compatible."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from iotctl.errors import IotctlError, format_list
from iotctl.table.class_names import map_case_variants, rename_classes
from iotctl.table.meter_settings import check_meter_settings
from iotctl.table.recipe import DEFAULT_BENIGN, Recipe
from iotctl.table.roles import LABEL, ROW_ID, SPLIT, TWIN
from iotctl.table.steps.capture import EXTRACT_STEP
from iotctl.table.steps.datasets import CONCATENATE_STEP, ConcatenateParams
from iotctl.table.steps.preparation import DERIVE_STEP, FILTER_TCP_STEP
from iotctl.table.steps.simulation import SIMULATE_STEP
from iotctl.table.table import Table, cast_to_schema

logger = logging.getLogger(__name__)


def add_row_ids(table: Table) -> Table:
    """Return `table` with each row's position as its `row_id`, unless it has that column."""
    if ROW_ID in table.schema or not table.schema:
        return table

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        start = 0
        stored_columns = [name for name in columns if name != ROW_ID] or table.schema.names()[:1]
        for batch in table.iter_batches(stored_columns):
            ids = pl.Series(ROW_ID, np.arange(start, start + batch.height, dtype=np.int64))
            yield batch.hstack([ids]) if ROW_ID in columns else batch
            start += batch.height

    return replace(
        table, schema=pl.Schema({**table.schema, ROW_ID: pl.Int64()}), read_batches=read_batches
    )


def find_common_schema(tables: Sequence[Table]) -> pl.Schema:
    """Return the union of the columns of `tables`, each with a type that fits all its values."""
    empty_frames = [pl.DataFrame(schema=table.schema) for table in tables]
    return pl.concat(empty_frames, how="diagonal_relaxed").schema


def chain_tables(tables: Sequence[Table], schema: pl.Schema, recipe: Recipe) -> Table:
    """Return the rows of all `tables` under `schema` and `recipe`, with no compatibility check."""

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        requested_schema = {name: schema[name] for name in columns}
        for table in tables:
            present_columns = [name for name in columns if name in table.schema]
            # Without any of the columns, another one is read for the row counts.
            yield from (
                cast_to_schema(batch, requested_schema)
                for batch in table.iter_batches(present_columns or table.schema.names()[:1])
            )

    return Table(recipe, schema, sum(table.row_count for table in tables), read_batches)


def concatenate_tables(named_tables: Sequence[tuple[str, Table]]) -> Table:
    """Concatenate `named_tables`, which pairs each table with its name in messages.

    Raise `IotctlError` if a table has a learned step, or if the tables differ in their features,
    meter settings or filters. Tables from different versions of the flow meter keep the features
    that all have. Classes that differ only in letter case are merged.
    """
    if len(named_tables) == 1:
        return named_tables[0][1]
    for name, table in named_tables:
        if step := table.recipe.first_learned_step:
            raise IotctlError(
                f"{name} has been through {step.kind}; tables concatenate only before "
                "any learned step (to combine models, use iotctl ensemble)"
            )
    check_meter_settings((name, table.recipe) for name, table in named_tables)
    if all(has_metered_rows(table.recipe) for _, table in named_tables):
        named_tables = _drop_unshared_features(named_tables)
    (first_name, first), *others = named_tables
    expected_key = _get_compatibility_key(first)
    for name, table in others:
        for aspect, names in _get_compatibility_key(table).items():
            if difference := sorted(names ^ expected_key[aspect]):
                raise IotctlError(
                    f"{first_name} and {name} differ in {aspect}: "
                    f"only one has {format_list(difference)}"
                )
    tables = _merge_case_variants([table for _, table in named_tables])
    recipes = [table.recipe for table in tables]
    recipe = first.recipe.merge_steps(recipes).add_step(
        CONCATENATE_STEP,
        ConcatenateParams(rows=[table.row_count for table in tables]),
        parents=[r.steps[-1] for r in recipes],
    )
    if any(r.benign for r in recipes):
        benign = dict.fromkeys(name for r in recipes for name in r.benign or DEFAULT_BENIGN)
        recipe = replace(recipe, benign=tuple(benign))
    # Row ids and twin flags are valid only within one table.
    return add_row_ids(
        chain_tables(tables, find_common_schema(tables), recipe).drop([ROW_ID, TWIN])
    )


def has_metered_rows(recipe: Recipe) -> bool:
    """Return whether iotctl's flow meter produced the rows of `recipe`."""
    return bool(recipe.find_steps(EXTRACT_STEP) or recipe.find_steps(SIMULATE_STEP))


def _drop_unshared_features(named_tables: Sequence[tuple[str, Table]]) -> list[tuple[str, Table]]:
    """Remove from `named_tables` each feature that one of them has no column for."""
    features = dict.fromkeys(name for _, table in named_tables for name in table.features)
    unshared = [name for name in features if any(name not in t.schema for _, t in named_tables)]
    if unshared:
        logger.warning(
            f"dropped {len(unshared)} features that only some tables have "
            f"({format_list(unshared, 3)}); extract the older tables again to keep them"
        )
    return [(name, table.drop(unshared)) for name, table in named_tables]


def _merge_case_variants(tables: Sequence[Table]) -> Sequence[Table]:
    """Give the classes of `tables` that differ only in letter case their most frequent name."""
    if LABEL not in tables[0].schema:
        return tables
    counts: Counter[str] = Counter()
    for table in tables:
        for batch in table.iter_batches([LABEL]):
            counts.update(dict(batch[LABEL].drop_nulls().value_counts().iter_rows()))
    new_names = map_case_variants(counts)
    return [rename_classes(table, new_names) for table in tables]


def _get_compatibility_key(table: Table) -> dict[str, set[str]]:
    """Return the sets of names that must be equal in tables that are concatenated with `table`."""
    return {
        "features": set(table.features),
        "text features": set(table.text_features),
        "columns": {LABEL, SPLIT} & set(table.schema),
        "derived features": {
            f"{step.params['name']}={step.params['expression']}"
            for step in table.recipe.find_steps(DERIVE_STEP)
        },
        "steps": {step.kind for step in table.recipe.find_steps(FILTER_TCP_STEP)},
    }
