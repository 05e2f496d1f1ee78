"""Build one table from independent tasks: in series, in parallel, or resumably in parts."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from iotctl import __version__
from iotctl.io.atomic import open_atomic
from iotctl.io.streams import is_regular_file
from iotctl.io.temporary import create_temporary_directory
from iotctl.table.concat import chain_tables, find_common_schema
from iotctl.table.output import Output, finalize_directory, get_part_path, lock_directory
from iotctl.table.read import SUMMARIES_KEY, open_file
from iotctl.table.recipe import Json, Recipe, to_json_value
from iotctl.table.table import Table
from iotctl.table.write import write_parquet
from iotctl.workers import Workers

# Small tasks share a part: a file for each of thousands of small captures would be slow.
PART_INPUT_BYTES = 16 << 20
# Small inputs are still divided into about this many parts, so that every worker gets some.
MIN_PART_COUNT = 64

BatchGenerator = Generator[pl.DataFrame, None, Json]


@dataclass(frozen=True)
class Task:
    """Work on input files that no other task reads.

    Attributes:
        files: The input files.
        settings: Everything besides `files` that determines the rows.
        run: A `partial` of a module-level generator, which yields one or more frames in the schema
            of all other tasks and returns a summary. It may run on another machine, so it holds
            absolute paths and prints nothing.
    """

    files: Sequence[Path]
    settings: str
    run: Callable[[], BatchGenerator]


def run_tasks(
    tasks: Sequence[Task],
    build_recipe: Callable[[list[Json]], Recipe],
    output: Output,
    workers: Workers,
) -> list[Json]:
    """Run `tasks` on `workers`, write their rows to `output` in order, and return the summaries.

    `build_recipe` makes the table's recipe from the summaries.
    """
    summaries: list[Json] = []
    reads_pipe = any(not is_regular_file(path) for task in tasks for path in task.files)
    if reads_pipe or (workers.is_serial and not output.is_directory):
        output.write_batches(_run_in_series(tasks, summaries), lambda: build_recipe(summaries))
    elif output.is_directory and output.path:
        with lock_directory(output.path):
            paths, tables, summaries = _write_parts(tasks, output.path, workers)
            finalize_directory(
                output.path, paths, find_common_schema(tables), build_recipe(summaries)
            )
    else:
        with create_temporary_directory(workers.get_shared_directory(output.path)) as directory:
            _, tables, summaries = _write_parts(tasks, Path(directory), workers)
            output.write(chain_tables(tables, find_common_schema(tables), build_recipe(summaries)))
    return summaries


def _run_in_series(tasks: Iterable[Task], summaries: list[Json]) -> Iterator[pl.DataFrame]:
    """Yield the frames of `tasks`, and append each task's summary to `summaries`."""
    for task in tasks:
        summaries.append(to_json_value((yield from task.run())))


def _write_part(tasks: Sequence[Task], path: Path) -> None:
    """Write the rows of `tasks` to `path`, with their summaries in the footer."""
    summaries: list[Json] = []
    with open_atomic(path) as file:
        write_parquet(
            file, _run_in_series(tasks, summaries), lambda: {SUMMARIES_KEY: json.dumps(summaries)}
        )


def _write_parts(
    tasks: Sequence[Task], directory: Path, workers: Workers
) -> tuple[list[Path], list[Table], list[Json]]:
    """Write the missing parts of `tasks` to `directory` on `workers`.

    Return the paths and tables of all parts, and the summaries of all tasks.
    """
    task_groups = list(batch_by_size(tasks, lambda task: task.files))
    paths = [
        get_part_path(directory.resolve(), index, _compute_fingerprint(group))
        for index, group in enumerate(task_groups)
    ]
    parts = zip(task_groups, paths, strict=True)
    workers.run([partial(_write_part, group, path) for group, path in parts if not path.exists()])
    opened = [open_file(path) for path in paths]
    summaries = [s for _, footer in opened for s in json.loads(footer[SUMMARIES_KEY.encode()])]
    return [directory / path.name for path in paths], [table for table, _ in opened], summaries


def batch_by_size[Item](
    items: Sequence[Item], get_files: Callable[[Item], Iterable[Path]]
) -> Iterator[list[Item]]:
    """Yield consecutive batches of `items` whose files, from `get_files`, are enough for a part."""
    sizes = [
        sum(path.stat().st_size for path in get_files(item) if path.is_file()) for item in items
    ]
    target_bytes = min(PART_INPUT_BYTES, sum(sizes) // MIN_PART_COUNT)
    batch: list[Item] = []
    batch_bytes = 0
    for item, size in zip(items, sizes, strict=True):
        batch.append(item)
        batch_bytes += size
        if batch_bytes >= target_bytes:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch


def _compute_fingerprint(tasks: Sequence[Task]) -> str:
    """Return a hash that changes whenever the rows of `tasks` could, to name their part."""
    signatures = [
        (task.settings, [(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in task.files])
        for task in tasks
    ]
    return hashlib.sha256(json.dumps([__version__, signatures]).encode()).hexdigest()[:12]
