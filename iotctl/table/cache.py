"""Compute a table's expensive columns at most twice, however often they are read."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import polars as pl

from iotctl.io.temporary import create_temporary_file
from iotctl.table.table import Table


def cache_columns(table: Table, source: Table, names: Collection[str]) -> Table:
    """Return `table`, which adds or replaces the columns `names` of `source`, with those cached.

    The first read streams them, because a command reads its result only once. The second stores
    them in a temporary file: in Python, each later function would otherwise compute them again.
    """
    was_read, cached = False, None

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        nonlocal was_read, cached
        if any(name in names for name in columns) and table.row_count:
            if was_read and cached is None:
                cached = source.attach(_map_to_file(table, names))
            was_read = True
        yield from (cached or table).read_batches(columns)

    return replace(table, read_batches=read_batches)


def _map_to_file(table: Table, names: Collection[str]) -> pl.DataFrame:
    """Return the columns `names` of `table` as a frame over a memory-mapped temporary file."""
    import pyarrow as pa

    layout = pl.CompatLevel.newest()  # polars' own, so that reading converts nothing
    empty = pl.DataFrame(schema={name: table.schema[name] for name in names})
    with create_temporary_file() as file:
        with pa.ipc.new_stream(file, empty.to_arrow(compat_level=layout).schema) as writer:
            for batch in table.iter_batches(names):
                writer.write_table(batch.to_arrow(compat_level=layout))
        file.flush()
        batches = pa.ipc.open_stream(pa.memory_map(f"/dev/fd/{file.fileno()}"))
        return pl.concat(map(pl.DataFrame, batches), rechunk=False)
