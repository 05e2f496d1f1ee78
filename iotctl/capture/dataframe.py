"""Convert flow records to a data frame."""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.capture.columns import ADDRESS_COLUMNS, COLUMNS, END_REASONS
from iotctl.capture.dtypes import ADDRESS, BLOCK_ROWS, MAX_ADDRESS_BYTES, ROW, ROW_WORDS
from iotctl.native.linking import CompiledKernel

_DTYPES = {
    "int": pl.Int64(),
    "float": pl.Float64(),
    "text": pl.String(),
    "time": pl.Datetime("us", "UTC"),
}
SCHEMA = pl.Schema({column.name: _DTYPES[column.value_type] for column in COLUMNS})
_FLOAT_NAMES = frozenset(column.name for column in COLUMNS if column.value_type == "float")
_WORD_INDICES = {name: index for index, name in enumerate(ROW_WORDS)}
_ADDRESS_CACHE_SIZE = 1 << 10


def select_schema(columns: Collection[str] | None) -> pl.Schema:
    """Return the part of `SCHEMA` that is named in `columns`, or all of it for None."""
    if columns is None:
        return SCHEMA
    return pl.Schema({name: dtype for name, dtype in SCHEMA.items() if name in columns})


def tabulate_flows(
    kernel: CompiledKernel,
    meters: NDArray[np.void],
    flows: NDArray[np.void],
    slots: NDArray[np.int64],
    capture_names: Sequence[str],
    column_names: Sequence[str],
) -> pl.DataFrame:
    """Return the `column_names` of the `flows` in `slots`. Flows index into `capture_names`."""
    names = [name for name in column_names if name in _WORD_INDICES]
    word_indices = np.array([_WORD_INDICES[name] for name in names], np.int64)
    columns = np.empty((len(names), len(slots)), np.int64)
    addresses = np.empty((len(ADDRESS_COLUMNS), len(slots)), ADDRESS)
    block = np.empty(BLOCK_ROWS, ROW)
    buffers = block, block.view(np.int64), word_indices, columns.ravel(), addresses.ravel()
    kernel.call_function("tabulate_flows", meters, flows, slots, *buffers)

    # Slicing a series is several times faster than creating one from an array. Neither copies.
    integers, floats = pl.Series(columns.ravel()), pl.Series(columns.ravel().view(np.float64))
    series = {}
    for index, name in enumerate(names):
        words = floats if name in _FLOAT_NAMES else integers
        series[name] = words.slice(index * len(slots), len(slots)).alias(name)
    if "timestamp" in series:
        series["timestamp"] = series["timestamp"].cast(SCHEMA["timestamp"])
    for name, values in (("capture", capture_names), ("end_reason", END_REASONS)):
        if name in series:
            series[name] = pl.Series(name, values)[series[name]]
    if address_names := [name for name in ADDRESS_COLUMNS if name in column_names]:
        lines, line_numbers = _format_addresses(kernel, addresses)
        for name in address_names:
            series[name] = lines[line_numbers[ADDRESS_COLUMNS.index(name)]].alias(name)
    return pl.DataFrame([series[name] for name in column_names])


def _format_addresses(
    kernel: CompiledKernel, addresses: NDArray[np.void]
) -> tuple[pl.Series, NDArray[np.uint32]]:
    """Return text values, and the index of each of the `ADDRESS` records `addresses` in them.

    The first value is null, for no address.
    """
    cache, indices = np.zeros(_ADDRESS_CACHE_SIZE, np.int32), np.empty(addresses.shape, np.uint32)
    text = np.empty(MAX_ADDRESS_BYTES * addresses.size, np.uint8)
    size = kernel.call_function("format_addresses", addresses.ravel(), cache, indices.ravel(), text)
    # The shift drops the empty value after the last newline.
    lines = pl.lit(str(text[:size].data, "ascii")).str.split("\n").explode().shift()
    return pl.select(lines).to_series().rechunk(), indices
