"""Open Parquet files, directories of parts and pipes as tables."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import polars as pl

from iotctl.errors import IotctlError, format_list
from iotctl.io.compression import is_compressed, open_decompressed
from iotctl.io.formats import HEADER_BYTES, FileFormat, classify_header
from iotctl.io.streams import COPY_BYTES, STDIN, get_display_name, is_regular_file
from iotctl.io.temporary import create_temporary_file
from iotctl.table.checksum import is_footer_intact
from iotctl.table.concat import add_row_ids, chain_tables
from iotctl.table.recipe import RECIPE_KEY, Recipe
from iotctl.table.table import Table, get_batch_size

INDEX_NAME = "_recipe.parquet"
PARTS_KEY = "iotctl.parts"
SUMMARIES_KEY = "iotctl.summaries"
PART_PATTERN = "part-*.iotctl.parquet"
MAX_BATCH_TEXT_BYTES = 512 << 20


def open_table(path: Path, infer_roles: Callable[[Table], Table]) -> Table:
    """Open the table at `path` with row ids. `infer_roles` is applied if it has no recipe."""
    table = open_directory(path) if path != STDIN and path.is_dir() else open_file(path)[0]
    if not table.recipe.steps:
        table = infer_roles(table)
    if missing := [name for name in table.features if name not in table.schema]:
        raise IotctlError(
            f"{get_display_name(path)} does not contain {format_list(missing)}, which its recipe "
            "lists as features; pass it through iotctl import to start a new recipe"
        )
    return add_row_ids(table)


def is_table_directory(path: Path) -> bool:
    """Return whether `path` is a directory of parts, finished or not."""
    return (path / INDEX_NAME).exists() or any(path.glob(PART_PATTERN))


def check_finished(directory: Path) -> None:
    """Raise `IotctlError` if the directory of parts `directory` has no index yet."""
    if not (directory / INDEX_NAME).exists():
        raise IotctlError(
            f"{directory} is unfinished; run the command that writes it again to resume"
        )


def open_directory(directory: Path) -> Table:
    """Open the parts that the index of `directory` lists as one table."""
    if not is_table_directory(directory):
        raise IotctlError(
            f"{directory} is not a table; read a directory with iotctl extract or iotctl import"
        )
    check_finished(directory)
    index, footer = open_file(directory / INDEX_NAME)
    parts = [open_file(directory / name)[0] for name in json.loads(footer[PARTS_KEY.encode()])]
    return chain_tables(parts, index.schema, index.recipe)


def open_file(path: Path) -> tuple[Table, dict[bytes, bytes]]:
    """Return the Parquet file or pipe at `path` as it is stored, and its key-value metadata."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    name = get_display_name(path)
    temporary_file = _copy_unless_seekable(path)

    def open_native() -> Any:
        # The reference to `temporary_file` keeps it open for as long as the table exists.
        return pa.OSFile(f"/dev/fd/{temporary_file.fileno()}" if temporary_file else str(path))

    corrupt_error = IotctlError(f"{name} is truncated or corrupt; write it again")
    try:
        with open_native() as file:
            parquet = pq.ParquetFile(file)
            metadata, arrow_schema = parquet.metadata, parquet.schema_arrow
            names, footer = arrow_schema.names, metadata.metadata or {}
            if not is_footer_intact(file, names, footer):
                raise corrupt_error
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise corrupt_error from error
    if len(set(names)) < len(names):
        duplicates = sorted({column for column in names if names.count(column) > 1})
        raise IotctlError(f"{name} has more than one column named {format_list(duplicates)}")

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        try:
            with open_native() as file:
                parquet = pq.ParquetFile(
                    file,
                    metadata=metadata,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    # A dictionary can expand without limit, so another writer's is checked first.
                    read_dictionary=None if is_own_file else text_columns,
                )
                for batch in parquet.iter_batches(get_batch_size(len(names)), columns=columns):
                    _check_text_size(batch, name)
                    yield _convert_from_arrow(batch)
        except (pa.ArrowException, OSError) as error:
            raise corrupt_error from error

    schema = pl.Schema({f.name: _decode_column(pa.nulls(0, f.type)).dtype for f in arrow_schema})
    text_columns = [column for column, dtype in schema.items() if dtype in (pl.String, pl.Binary)]
    recipe = Recipe.from_footer(footer, name) or Recipe()
    is_own_file = not footer.keys().isdisjoint((RECIPE_KEY.encode(), SUMMARIES_KEY.encode()))
    return Table(recipe, schema, metadata.num_rows, read_batches), footer


def _check_text_size(batch: Any, name: str) -> None:
    """Raise `IotctlError` if the dictionaries in `batch`, of the file `name`, expand too far."""
    import pyarrow as pa

    byte_count = 0
    for column_name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_dictionary(column.type) and len(column.dictionary):
            values = _import_array(column.dictionary)
            if values.dtype in (pl.String, pl.Binary):
                lengths = values.cast(pl.Binary).bin.size().cast(pl.Int64)
                byte_count += int(lengths.gather(_import_array(column.indices)).sum())
        if byte_count > MAX_BATCH_TEXT_BYTES:
            raise IotctlError(
                f"{name} has over {MAX_BATCH_TEXT_BYTES >> 20} MB of text in {batch.num_rows:,} "
                f"rows; remove the column {column_name}"
            )


def _convert_from_arrow(data: Any) -> pl.DataFrame:
    """Convert the Arrow batch `data` to a frame, with categorical columns as text."""
    # If all columns were imported at once, a reference to one would keep all in memory.
    columns = zip(data.schema.names, data.columns, strict=True)
    return pl.DataFrame({name: _decode_column(column) for name, column in columns})


def _decode_column(column: Any) -> pl.Series:
    """Convert the Arrow array `column`, replacing dictionary indices by their values."""
    if hasattr(column, "dictionary"):
        return _import_array(column.dictionary).gather(_import_array(column.indices))
    return _import_array(column)


def _import_array(array: Any) -> pl.Series:
    """Return the Arrow `array` as a series, without the slow import of `pyarrow.compute`."""
    return pl.Series(SimpleNamespace(__arrow_c_array__=array.__arrow_c_array__))


def _copy_unless_seekable(path: Path) -> IO[bytes] | None:
    """Check that `path` is Parquet. Copy a pipe or a compressed file to a temporary file.

    Parquet's footer comes last, so the reader needs random access.
    """
    with open_decompressed(path) as stream:
        header = stream.read(HEADER_BYTES)
        _check_format(classify_header(header), path)
        if is_regular_file(path) and not is_compressed(path):
            return None
        temporary_file = create_temporary_file()
        temporary_file.write(header)
        shutil.copyfileobj(stream, temporary_file, COPY_BYTES)
    temporary_file.flush()
    return temporary_file


def _check_format(format: FileFormat, path: Path) -> None:
    """Raise `IotctlError` unless `format`, which is that of `path`, is Parquet."""
    name = get_display_name(path)
    if format == FileFormat.EMPTY:
        hint = "; did an earlier stage fail?" if path == STDIN else ""
        raise IotctlError(f"{name} is empty{hint}")
    if format != FileFormat.PARQUET:
        raise IotctlError(
            f"{name} is not a Parquet table (it is {format.value}); "
            "read captures with iotctl extract and other tables with iotctl import"
        )
