"""Joining the branches of an experiment into one table that holds every member's scores."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from iotctl.errors import IotctlError
from iotctl.models.scoring import format_probability_columns, get_model_names, make_unique_name
from iotctl.table.recipe import Step
from iotctl.table.roles import LABEL, ROW_ID, SPLIT, TRAIN
from iotctl.table.steps.models import TRAIN_STEP, is_model_step
from iotctl.table.table import Mask, Table


def join_branches(named_tables: Sequence[tuple[str, Table]]) -> Table:
    """Return one table with the models of all `named_tables`, whose names are used in errors.

    It has the rows that all branches share: every validation and test row, and the real training
    rows that no branch's `balance` removed.
    """
    for name, table in named_tables:
        if not table.recipe.find_steps(TRAIN_STEP):
            raise IotctlError(f"{name} has no model; pipe it through iotctl train first")
    (first_name, joined), *branches = named_tables
    for name, branch in branches:
        left, right = (table.read([ROW_ID, SPLIT, LABEL]) for table in (joined, branch))
        _check_held_out_rows(left, right, first_name, name)
        if not left.equals(right) or left[ROW_ID].null_count():
            joined = joined.filter(_find_shared_rows(left, right))
            branch = branch.filter(_find_shared_rows(right, left))
        joined = _merge_branch(joined, branch)
    return joined


def _check_held_out_rows(
    left: pl.DataFrame, right: pl.DataFrame, left_name: str, right_name: str
) -> None:
    """Raise `IotctlError` unless `left` and `right` have equal validation and test rows."""
    left, right = (rows.filter(pl.col(SPLIT) != TRAIN) for rows in (left, right))
    if not left.drop(LABEL).equals(right.drop(LABEL)):
        raise IotctlError(
            f"{left_name} and {right_name} have different validation or test rows; "
            "split once, and start every branch from that table"
        )
    if not left.equals(right):
        raise IotctlError(
            f"{left_name} and {right_name} label their validation or test rows differently; "
            "label before branching (train --classes trains on a subset of the attacks)"
        )


def _find_shared_rows(rows: pl.DataFrame, other_rows: pl.DataFrame) -> Mask:
    """Return the mask of the `rows` that are held out or also occur in `other_rows`."""
    is_in_both = rows[ROW_ID].is_in(other_rows[ROW_ID].drop_nulls().implode()).fill_null(False)
    return (is_in_both | (rows[SPLIT] != TRAIN)).to_numpy()


def _merge_branch(joined: Table, branch: Table) -> Table:
    """Return `joined` with the steps, model inputs and probabilities of `branch`.

    A model whose name is already used gets a suffix.
    """
    joined_ids = {step.id for step in joined.recipe.steps}
    used_names = get_model_names(joined.recipe)
    # The columns to copy from `branch`, and their names in the result.
    new_names = {
        column: column
        for step in branch.recipe.find_steps(TRAIN_STEP)
        for column in step.inputs
        if column in branch.schema and column not in joined.schema
    }
    steps: list[Step] = list(joined.recipe.steps)
    for step in branch.recipe.steps:
        if step.id in joined_ids:
            continue
        if is_model_step(step):
            used_names.append(name := make_unique_name(step.params["name"], used_names))
            columns = format_probability_columns(name, step.params["classes"])
            new_names |= dict(zip(step.params["columns"], columns, strict=True))
            step = replace(step, params={**step.params, "name": name, "columns": columns})
        steps.append(step)
    if new_names:
        joined = joined.attach(branch.read(new_names).rename(new_names))
    branch_features = (name for name in branch.features if name in joined.schema)
    features = tuple(dict.fromkeys([*joined.features, *branch_features]))
    return joined.with_recipe(replace(joined.recipe, features=features, steps=tuple(steps)))
