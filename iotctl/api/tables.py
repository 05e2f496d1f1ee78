"""Read and write tables together with their recipes."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from iotctl.api.validation import PathLike, check_choice, to_list
from iotctl.errors import IotctlError, UsageError, format_list

if TYPE_CHECKING:
    import polars as pl

    from iotctl.table.output import Output
    from iotctl.table.table import Table

type TableSource = Table | pl.DataFrame | PathLike | Sequence[Table | pl.DataFrame | PathLike]
TableFormat = Literal["parquet", "csv"]

logger = logging.getLogger(__name__)


def read_table(source: TableSource, *, allow_empty: bool = False) -> Table:
    """Open a table. Rows are read when they are needed.

    A data frame, or a Parquet file without a recipe, gets its column roles as in `import_dataset`.

    Args:
        source: A Parquet file, a directory of parts, a polars data frame or a table; or a list
            of these, which are concatenated.
        allow_empty: Accept a table without rows.

    Example:
        >>> table = iotctl.read_table("flows.parquet")
        >>> "duration_us" in table.features
        True
    """
    from iotctl.table.concat import concatenate_tables

    named_tables = open_tables(source)
    table = concatenate_tables(named_tables)
    if not table.row_count and not allow_empty:
        raise IotctlError(f"{named_tables[0][0]} has no rows")
    return table


def write_table(table: TableSource, path: PathLike, *, format: TableFormat | None = None) -> None:
    """Write a table and its recipe. The output appears complete or not at all.

    Args:
        table: The table, in any form that `read_table` accepts.
        path: A file, or a directory of parts if it ends in a slash.
        format: `csv` writes text without the recipe. Default: by the extension of `path`.

    Example:
        >>> iotctl.write_table(iotctl.read_table("flows.parquet"), "copy.parquet")
    """
    create_output(path, format).write(read_table(table, allow_empty=True))


def open_tables(source: TableSource) -> list[tuple[str, Table]]:
    """Open each table of `source`, and pair it with the name that messages use for it.

    A file that `source` names more than once is opened once.
    """
    import polars as pl

    from iotctl.io.streams import get_display_name
    from iotctl.table.concat import add_row_ids
    from iotctl.table.read import open_table
    from iotctl.table.recipe import Recipe
    from iotctl.table.table import Table

    items = to_list(source)
    if not items:
        raise UsageError("the list of tables is empty")
    named_tables = []
    for number, item in enumerate(_drop_repeated_paths(items), 1):
        name = f"table {number}" if len(items) > 1 else "the table"
        if isinstance(item, Table):
            table = item
        elif isinstance(item, pl.DataFrame):
            frame = item.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
            table = add_row_ids(_infer_roles(Table.from_frame(frame, Recipe())))
        elif isinstance(item, Path):
            name, table = get_display_name(item), open_table(item, _infer_roles)
        else:
            raise UsageError(
                f"{name} has the type {type(item).__name__}; "
                "pass an iotctl.Table, a polars.DataFrame or a path"
            )
        named_tables.append((name, table))
    return named_tables


def create_output(path: PathLike, format: str | None, inputs: Iterable[object] = ()) -> Output:
    """Validate `path` as the destination of a table, which must not replace any of `inputs`.

    Without `format`, the extension `.csv` selects CSV.
    """
    from iotctl.io.guard import check_outputs
    from iotctl.io.streams import get_stdout
    from iotctl.table.output import Output
    from iotctl.table.read import is_table_directory

    check_choice("--format", format, get_args(TableFormat))
    check_outputs({"-o": path}, inputs)
    if os.fspath(path) == "-":
        get_stdout()  # raises `UsageError` outside the command line
        return Output(is_csv=format == "csv")
    if os.fspath(path).endswith("/") or Path(path).is_dir():
        if format == "csv":
            raise UsageError("a directory of parts is Parquet; for CSV, name a file")
        return Output(Path(path), is_directory=True)
    if Path(path).exists() and is_table_directory(Path(path).parent):
        raise UsageError(
            f"-o {path} would replace a file in a directory of parts; name another file"
        )
    is_csv = format == "csv" if format else Path(path).suffix.lower() == ".csv"
    return Output(Path(path), is_csv=is_csv)


def _drop_repeated_paths(items: Iterable[object]) -> Iterator[object]:
    """Yield `items` with each path as a `Path`, omitting later names of the same file."""
    from iotctl.io.discovery import find_files
    from iotctl.io.guard import to_path

    items = [to_path(i, "TABLE") if isinstance(i, str | os.PathLike) else i for i in items]
    paths = [item for item in items if isinstance(item, Path)]
    pending = {file.path for file in find_files(paths, is_leaf=lambda _: True)}
    for item in items:
        if not isinstance(item, Path):
            yield item
        elif item in pending:
            pending.remove(item)
            yield item


def _infer_roles(table: Table) -> Table:
    """Assign column roles to a `table` without a recipe, and log the inferred context columns."""
    from iotctl.datasets.foreign import import_foreign_table
    from iotctl.table.roles import CONTEXT
    from iotctl.table.steps.datasets import IMPORT_STEP

    table = import_foreign_table(table)
    reasons = table.recipe.get_last_step(IMPORT_STEP).params["context"]
    if inferred := [
        f"{name} ({reason})" for name, reason in reasons.items() if name not in CONTEXT
    ]:
        logger.warning(
            "context, not features: %s; import --feature overrides", format_list(inferred)
        )
    return table
