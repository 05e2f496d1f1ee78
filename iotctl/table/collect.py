"""Turn the output of a streaming stage into a table."""

import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from iotctl.io.temporary import create_temporary_directory
from iotctl.table.output import Output
from iotctl.table.read import open_file
from iotctl.table.table import Table


def collect_table(write_table: Callable[[Output], object], parent: Path | None = None) -> Table:
    """Return the table that `write_table` writes, stored in an unlinked temporary file.

    `parent` replaces the temporary directory, for workers on other machines.
    """
    with create_temporary_directory(parent) as directory:
        path = Path(directory, "table.parquet")
        write_table(Output(path))
        descriptor = os.open(path, os.O_RDONLY)
    table, _ = open_file(Path(f"/dev/fd/{descriptor}"))
    weakref.finalize(table, os.close, descriptor)

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        yield from table.read_batches(columns)  # this reference to `table` keeps the file open

    return replace(table, read_batches=read_batches)
