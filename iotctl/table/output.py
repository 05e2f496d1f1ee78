"""Write a table to a file, a directory of parts or stdout."""

import json
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import polars as pl

from iotctl.errors import IotctlError, format_list
from iotctl.io.atomic import open_atomic
from iotctl.io.locking import try_lock_directory
from iotctl.table.read import INDEX_NAME, PART_PATTERN, PARTS_KEY
from iotctl.table.recipe import Recipe
from iotctl.table.table import Table
from iotctl.table.write import rebatch_frames, write_csv, write_parquet

GROUPS_PER_PART = 16


@dataclass(frozen=True)
class Output:
    """The destination of a table.

    Attributes:
        path: A file or directory, or None for stdout.
        is_directory: Write a directory of parts.
        is_csv: Write CSV instead of Parquet.
        preview: If set, receives the rows, and nothing is written.
        required_columns: Columns without nulls, which a single Parquet file then stores faster.
    """

    path: Path | None = None
    is_directory: bool = False
    is_csv: bool = False
    preview: Callable[[Iterable[pl.DataFrame]], None] | None = None
    required_columns: Collection[str] = ()

    def write(self, table: Table) -> None:
        """Write the rows and the recipe of `table`."""
        self.write_batches(
            chain([pl.DataFrame(schema=table.schema)], table.iter_batches()), lambda: table.recipe
        )

    def write_batches(
        self, batches: Iterable[pl.DataFrame], get_recipe: Callable[[], Recipe]
    ) -> None:
        """Write one or more `batches` of one schema; `get_recipe` is called after the last."""
        if self.preview:
            self.preview(batches)
            get_recipe()
        elif self.is_directory and self.path:
            with lock_directory(self.path):
                _write_directory(self.path, batches, get_recipe)
        else:
            with open_atomic(self.path) as file:
                if self.is_csv:
                    write_csv(file, batches)
                    get_recipe()
                else:
                    write_parquet(
                        file, batches, lambda: get_recipe().to_footer(), self.required_columns
                    )


def get_part_path(directory: Path, index: int, key: str) -> Path:
    """Return the path in `directory` of the part with this `index` and content `key`."""
    return directory / PART_PATTERN.replace("*", f"{index:05}-{key}")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, or check that it holds only a table, and exclude other writers."""
    directory.mkdir(exist_ok=True)
    with try_lock_directory(directory) as is_locked:
        if not is_locked:
            raise IotctlError(f"another command is writing {directory}; name another directory")
        own_files = {directory / INDEX_NAME, *directory.glob(PART_PATTERN)}
        others = [p.name for p in directory.iterdir() if p not in own_files and p.name[0] != "."]
        if others:
            raise IotctlError(
                f"{directory} contains other files ({format_list(others, 3)}); name a new directory"
            )
        yield


def finalize_directory(
    directory: Path, parts: Sequence[Path], schema: pl.Schema, recipe: Recipe
) -> None:
    """Write the index of `directory` with `parts`, `schema` and `recipe`; delete all other parts.

    The index is written last, so an earlier table stays readable until it is replaced.
    """
    footer = {**recipe.to_footer(), PARTS_KEY: json.dumps([part.name for part in parts])}
    with open_atomic(directory / INDEX_NAME) as file:
        write_parquet(file, [pl.DataFrame(schema=schema)], lambda: footer)
    for stale in {*directory.glob(PART_PATTERN), *directory.glob(".part-*.tmp")} - set(parts):
        stale.unlink(missing_ok=True)


def _write_directory(
    directory: Path, batches: Iterable[pl.DataFrame], get_recipe: Callable[[], Recipe]
) -> None:
    """Write `batches` as parts in `directory`, and then the index with `get_recipe()`."""
    run_id = secrets.token_hex(6)
    parts: list[Path] = []
    groups = rebatch_frames(batches)
    for first in groups:
        schema = first.schema
        parts.append(get_part_path(directory, len(parts), run_id))
        with open_atomic(parts[-1]) as file:
            write_parquet(file, chain([first], islice(groups, GROUPS_PER_PART - 1)), dict)
    finalize_directory(directory, parts, schema, get_recipe())
