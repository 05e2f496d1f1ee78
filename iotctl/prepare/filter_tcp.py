"""Keep the TCP rows, in the experiment and again in `detect`."""

import numpy as np
import polars as pl

from iotctl.datasets.protocols import PROTOCOL_NUMBERS, find_protocol_column
from iotctl.errors import IotctlError, format_list
from iotctl.table.recipe import Step
from iotctl.table.steps.preparation import FILTER_TCP_STEP, FilterParams
from iotctl.table.table import Table

TCP = PROTOCOL_NUMBERS["tcp"]


def find_kept_rows(step: Step, frame: pl.DataFrame) -> pl.Series:
    """Return which rows of `frame` the recorded filter `step` keeps."""
    return is_tcp(frame[step.inputs[0]])


def is_tcp(protocols: pl.Series) -> pl.Series:
    """Return which of `protocols`, given as numbers or names, are TCP."""
    if protocols.dtype.is_numeric():
        return (protocols == TCP).fill_null(False)
    names = protocols.cast(pl.String).str.strip_chars().str.to_lowercase()
    return names.is_in(["tcp", f"{TCP}", f"{TCP}.0"]).fill_null(False)


def filter_tcp(table: Table, column: str | None = None) -> Table:
    """Keep the rows of `table` whose `column` is TCP. None finds the column by its name."""
    column = column or find_protocol_column(table.schema)
    if column is None:
        raise IotctlError(
            "the table has no protocol column; name it with --column, or filter before mi-select"
        )
    table.require_columns(column)
    keep = np.concatenate(
        [is_tcp(batch[column]).to_numpy() for batch in table.iter_batches([column])]
    )
    if not keep.any():
        protocols = next(table.iter_batches([column]))[column].unique(maintain_order=True)
        raise IotctlError(
            f"no row is TCP: column {column} holds {format_list(protocols, 5)}, not 6 or tcp"
        )
    return table.filter(keep).add_step(FILTER_TCP_STEP, FilterParams(), inputs=[column])
