"""Terminal output. Messages go to stderr and start with the name of the stage."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl
    from rich.console import Console, RenderableType

PREVIEW_ROWS = 8
PREVIEW_COLUMNS = 8
# Names from users' files must not send escape sequences to the terminal.
_CONTROL_CHARACTERS = dict.fromkeys([*range(10), *range(11, 32), *range(127, 160)], "\ufffd")

stage = "iotctl"
quiet = False


def replace_control_characters(value: object) -> str:
    """Return `value` as text in which every control character except newline is replaced."""
    return str(value).translate(_CONTROL_CHARACTERS)


def log_error(message: str) -> None:
    """Print `message` in one write, so that the lines of a pipe's stages do not interleave."""
    sys.stderr.write(f"{stage}: {replace_control_characters(message)}\n")
    sys.stderr.flush()


def log_info(message: str) -> None:
    """Print `message` unless `--quiet` is set."""
    if not quiet:
        log_error(message)


class LogHandler(logging.Handler):
    """Prints the library's log records as the current stage's messages."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`; `--quiet` suppresses every level below ERROR."""
        (log_error if record.levelno >= logging.ERROR else log_info)(record.getMessage())


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print the library's log records, from INFO up, until the block ends."""
    logger = logging.getLogger("iotctl")
    handlers, propagates, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [LogHandler()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagates
        logger.setLevel(level)


def create_console(stderr: bool = True) -> Console:
    """Create a rich console on stderr, or on stdout if `stderr` is false, that parses no markup."""
    from rich.console import Console

    on_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if on_terminal else 200
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def print_renderables(*renderables: RenderableType) -> None:
    """Print `renderables` to stderr unless `--quiet` is set."""
    if not quiet:
        create_console().print(*renderables)


def build_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    """Build a table of `rows` under `header`, with numeric columns aligned right."""
    from rich import box
    from rich.table import Table

    all_rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        is_numeric = any(isinstance(row[index], int | float) for row in all_rows)
        table.add_column(
            replace_control_characters(name),
            justify="right" if is_numeric else "left",
            overflow="fold",
        )
    for row in all_rows:
        table.add_row(*map(_format_value, row))
    return table


def _format_value(value: object) -> str:
    """Format `value` for a table: a number or None as in reports, and anything else as text."""
    from iotctl.reports.report import format_cell

    if isinstance(value, int | float | None) and not isinstance(value, bool):
        return format_cell(value)
    return replace_control_characters(value)


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """Show a progress bar on a terminal. Yield a function of a caption and the fraction done."""
    if quiet or not sys.stderr.isatty():
        yield lambda caption, fraction: None
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=create_console(), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(stage, total=1)
        yield lambda caption, fraction: bar.update(task, description=caption, completed=fraction)


def print_preview(batches: Iterable[pl.DataFrame]) -> None:
    """Print the first rows and the size of `batches`, for a terminal that cannot show Parquet."""
    from iotctl.table import roles

    head: list[dict[str, object]] = []
    row_count, names = 0, []
    for batch in batches:
        head += batch.head(PREVIEW_ROWS - len(head)).to_dicts()
        row_count, names = row_count + batch.height, batch.columns
    preferred_columns = (
        roles.LABEL,
        roles.PREDICTION,
        roles.SCORE,
        roles.SPLIT,
        "src_ip",
        "dst_ip",
    )
    console = create_console(stderr=False)
    column_count = max(3, min(PREVIEW_COLUMNS, console.width // 15))
    shown_columns = sorted(names, key=lambda name: name not in preferred_columns)[:column_count]
    console.print(
        build_table(shown_columns, ([row[name] for name in shown_columns] for row in head))
    )
    console.print(f"{row_count:,} rows, {len(names)} columns; keep them with -o FILE or a pipe")
