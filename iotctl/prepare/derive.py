"""Add features that are computed from the other columns of the same row."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import polars as pl

from iotctl.datasets.roles import DUPLICATES_LABEL
from iotctl.datasets.values import nullify_non_finite
from iotctl.errors import IotctlError
from iotctl.prepare.expressions import parse_expression
from iotctl.table.recipe import Step
from iotctl.table.roles import CAPTURE, CONTEXT, RESERVED
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.steps.models import MODEL_STEPS
from iotctl.table.steps.preparation import DERIVE_STEP, DeriveParams
from iotctl.table.table import Table


def add_features(table: Table, expressions: Mapping[str, str]) -> Table:
    """Add one step and one feature to `table` for each name and SQL text in `expressions`."""
    for name, text in expressions.items():
        inputs = list(dict.fromkeys(parse_expression(name, text).meta.root_names()))
        _check_columns(table, name, inputs)
        numeric_inputs = [column for column in inputs if table.schema[column].is_numeric()]
        params = DeriveParams(name=name, expression=text, numeric_inputs=numeric_inputs)
        recipe = table.recipe.add_step(DERIVE_STEP, params, inputs=inputs)
        compute = partial(compute_feature, recipe.get_last_step(DERIVE_STEP))
        dtype = compute(pl.DataFrame(schema=table.schema)).schema[name]
        table = table.derive({name: dtype}, inputs, compute)
        table = table.with_recipe(replace(recipe, features=(*recipe.features, name)))
    return table


def compute_feature(step: Step[DeriveParams], frame: pl.DataFrame) -> pl.DataFrame:
    """Return the one column that `step` computes from `frame`.

    Numbers are read as float64, so `/` never truncates and the result does not depend on the
    stored dtypes. A result that is not finite is missing.
    """
    name, numeric_inputs = step.params["name"], step.params["numeric_inputs"]
    try:
        inputs = pl.DataFrame(
            nullify_non_finite(frame[column].cast(pl.Float64))
            if column in numeric_inputs
            else frame[column]
            for column in step.inputs
        )
        values = inputs.select(parse_expression(name, step.params["expression"])).to_series()
    except pl.exceptions.PolarsError as error:
        raise IotctlError(f"cannot compute {name}: {str(error).partition('\n')[0]}") from None
    if values.dtype.is_numeric() or values.dtype == pl.Boolean:
        values = nullify_non_finite(values.cast(pl.Float64))
    elif values.dtype != pl.String:
        raise IotctlError(f"{name} has the type {values.dtype}; a feature is a number or text")
    return values.to_frame(name)


def _check_columns(table: Table, name: str, inputs: list[str]) -> None:
    """Raise `IotctlError` unless `name` is new to `table`, and `inputs` do not reveal the label."""
    recipe = table.recipe
    earlier_inputs = {column for step in recipe.steps for column in step.inputs}
    if name in {*table.schema, *RESERVED, *CONTEXT, *earlier_inputs}:
        raise IotctlError(f"--column {name}: that name is in use; choose another")
    table.require_columns(*inputs)
    # A capture's file name often states its class.
    forbidden = {*RESERVED, CAPTURE}
    forbidden.update(c for step in recipe.find_steps(*MODEL_STEPS) for c in step.params["columns"])
    for step in recipe.find_steps(IMPORT_STEP):
        reasons = step.params.get("context", {})
        forbidden.update(column for column in reasons if reasons[column] == DUPLICATES_LABEL)
    for column in inputs:
        if column in forbidden and column not in table.features:
            raise IotctlError(
                f"--column {name} reads {column}, which reveals the label or is written by a "
                "stage; a model would not have it when it detects"
            )
