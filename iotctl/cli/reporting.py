"""The flags that the reporting commands share, and the terminal output of a report."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from typer import Option

from iotctl.api.reporting import (
    Conditions,
    FailedRequirementError,
    ReportPaths,
    ReportResult,
)
from iotctl.cli import console
from iotctl.cli.options import OutputOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

    from iotctl.reports.report import Report, ReportTable

MAX_BAR_WIDTH = 20
COLUMN_GAP = 3


class ReportFunction(Protocol):
    """An API function whose arguments are all bound, except `report` and `require`."""

    def __call__(self, *, report: ReportPaths, require: Conditions) -> ReportResult: ...


@dataclass(frozen=True)
class ReportOptions:
    """The flags of `audit`, `explain`, `evaluate`, `profile-edge` and `alerts`."""

    as_json: Annotated[
        bool, Option("--json", help="Print the report to stdout as JSON, instead of the table.")
    ] = False
    report_paths: Annotated[
        list[Path] | None,
        Option(
            "--report",
            metavar="FILE",
            help="Also write the report as .html, .json, .md, .parquet, .pdf or .tex. Repeatable.",
        ),
    ] = None
    require: Annotated[
        list[str] | None,
        Option(
            "--require",
            metavar="CONDITION",
            help="Exit with 3 and write no table unless a metric of --json meets a bound: "
            "'NAME>=NUMBER', or <=, >, <, ==. Repeatable.",
        ),
    ] = None

    def emit_report(self, function: ReportFunction, output_options: OutputOptions) -> None:
        """Call `function`, print its report, and write its table as `output_options` specify.

        If a requirement fails, the report is still printed, but no table is written.
        """
        output = output_options.open()
        try:
            result = function(report=self.report_paths, require=self.require)
        except FailedRequirementError as error:
            self.print_report(error.result.report)
            raise
        self.print_report(result.report)
        is_stdout_available = not (self.as_json or output.preview)
        if result.has_table and (output.path or is_stdout_available):
            output.write(result.table)

    def print_report(self, report: Report, on_stdout: bool = False) -> None:
        """Print `report` as JSON on stdout under `--json`, else as text: `on_stdout`, or stderr."""
        from iotctl.reports.formats import to_json

        if self.as_json:
            sys.stdout.buffer.write(to_json(report))
            sys.stdout.buffer.flush()
        elif not console.quiet:
            _print_blocks(report, on_stdout)


def _print_blocks(report: Report, on_stdout: bool) -> None:
    """Print the title, paragraphs and terminal tables of `report`, on stderr or `on_stdout`."""
    from rich.console import Group
    from rich.text import Text

    from iotctl.reports.report import Paragraph, ReportTable

    def build_line(text: str, style: str) -> Text:
        return Text(console.replace_control_characters(text), style)

    rich_console = console.create_console(stderr=not on_stdout)
    width = rich_console.width
    renderables: list[RenderableType] = [build_line(f"{console.stage}: {report.title}", "bold")]
    for block in report.blocks:
        if isinstance(block, Paragraph):
            renderables.append(build_line(block.text, "yellow" if block.warning else ""))
        elif isinstance(block, ReportTable) and block.on_terminal:
            renderables += ["", build_line(block.title, "bold"), *_render_table(block, width)]
    rich_console.print(Group(*renderables))


def _render_table(table: ReportTable, max_width: int) -> Iterator[RenderableType]:
    """Yield `table` as rich tables of at most `max_width`. Each repeats the first column."""
    from iotctl.reports.layout import split_columns

    header, rows, is_numeric = table.formatted_header, table.formatted_rows, table.is_numeric
    if table.bar_column:
        bar_character = "█" if (sys.stderr.encoding or "").lower().startswith("utf") else "#"
        header, is_numeric = [*header, ""], [*is_numeric, False]
        for row, length in zip(rows, table.bar_lengths, strict=True):
            row.append(bar_character * round(length * MAX_BAR_WIDTH))
    widths = _measure_columns(header, rows)
    if sum(widths) + COLUMN_GAP * (len(widths) - 1) > max_width:
        header = ["\n".join(name.split()) for name in header]
        widths = _measure_columns(header, rows)
    widths[0] = min(widths[0], max_width // 2)
    column_groups = split_columns(widths[: len(table.header)], max_width, COLUMN_GAP)
    if table.bar_column:  # the bars are cropped, so they never start a group
        column_groups[-1].append(len(table.header))
    for indices in column_groups:
        rich_table: Any = console.build_table(
            [header[i] for i in indices], ([row[i] for i in indices] for row in rows)
        )
        for column, index in zip(rich_table.columns, indices, strict=True):
            column.justify = "right" if is_numeric[index] else "left"
            if index and not header[index]:
                column.overflow = "crop"
        yield rich_table


def _measure_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the width of each column of `rows`. A name in `header` can have several lines."""
    return [
        max(map(len, [*name.split("\n"), *values]))
        for name, *values in zip(header, *rows, strict=True)
    ]
