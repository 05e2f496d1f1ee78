"""Adaptation of a table to the column names of another data set, for tests across data sets."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import polars as pl

from iotctl.datasets.foreign import rename_columns, transform_column
from iotctl.datasets.lineage import get_dataset_name
from iotctl.datasets.profiles import UNKNOWN_PROFILE, get_equivalent_names, load_profiles
from iotctl.table.recipe import Recipe
from iotctl.table.table import Table


def align_columns(table: Table, reference: Recipe, features: Collection[str]) -> Table:
    """Supply the `features` that are missing from `table` by renaming its equivalent columns.

    If `reference`, the recipe of those features, is of another data set, nulls become the values
    that its data set stores in their place.
    """
    new_names = {
        old: new
        for old, new in get_equivalent_names().items()
        if old in table.schema and new in features and new not in table.schema
    }
    renamed_features = tuple(new_names.get(name, name) for name in table.features)
    table = rename_columns(table, new_names)
    table = table.with_recipe(replace(table.recipe, features=renamed_features))
    if (dataset := get_dataset_name(reference)) == get_dataset_name(table.recipe):
        return table
    for name in load_profiles().get(dataset or "", UNKNOWN_PROFILE).zero_filled:
        if name in table.schema and table.schema[name].is_numeric():
            fill_zeros = partial(pl.Series.fill_null, value=0)
            table = transform_column(table, name, table.schema[name], fill_zeros)
    return table
