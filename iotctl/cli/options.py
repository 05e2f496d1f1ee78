"""Flags that several commands share, declared once.

A command takes a group of flags as one parameter whose type is a dataclass.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from iotctl.api.tables import create_output
from iotctl.api.validation import PathLike
from iotctl.cli import console
from iotctl.errors import UsageError
from iotctl.io.streams import STDIN

if TYPE_CHECKING:
    from iotctl.table.output import Output
    from iotctl.table.table import Table

Seed = Annotated[int, Option("--seed", metavar="N", help="Seed for every random choice.")]
AsPublished = Annotated[
    bool,
    Option("--as-published", help="Follow the paper, including its leaks, and mark the result."),
]
FalsePositiveRate = Annotated[
    float | None,
    Option(
        "--fpr",
        metavar="RATE",
        help="Set the threshold so that this fraction of benign validation rows exceeds it.",
    ),
]
OutputPath = Annotated[
    str | None,
    Option(
        "--output",
        "-o",
        metavar="FILE",
        help="Write to FILE, or to a directory of parts if it ends in /. Default: stdout.",
    ),
]


def resolve_model_output(output: Path | None) -> PathLike:
    """Return the file of the flag `output`, or `-` for stdout, which must not be a terminal."""
    if output and str(output) != "-":
        return output
    if sys.stdout.isatty():
        raise UsageError("a model is not for the terminal; name a file with -o FILE")
    return "-"


@dataclass(frozen=True)
class OutputOptions:
    """The flags that select the destination of a command's table."""

    output: OutputPath = None
    format: Annotated[
        Literal["parquet", "csv"] | None,
        Option("--format", help="csv gives text for other tools, without the recipe."),
    ] = None

    def __post_init__(self) -> None:
        """Validate the flags before the command starts its work."""
        self.open()

    def open(self) -> Output:
        """Return the destination. A terminal gets a preview instead of Parquet."""
        from iotctl.table.output import Output

        if self.output is not None and self.output != "-":
            return create_output(self.output, self.format)
        is_csv = self.format == "csv"
        is_previewed = not is_csv and sys.stdout.isatty()
        return Output(is_csv=is_csv, preview=console.print_preview if is_previewed else None)

    def write(self, table: Table) -> None:
        """Write `table` to the destination."""
        self.open().write(table)


@dataclass(frozen=True)
class InputOptions:
    """The tables that a command reads."""

    inputs: Annotated[
        list[Path] | None,
        Argument(
            metavar="TABLE...", help="Parquet tables or directories of parts. Default: stdin."
        ),
    ] = None

    @property
    def paths(self) -> list[Path]:
        """The `inputs`, or standard input if there are none."""
        return self.inputs or [STDIN]


@dataclass(frozen=True)
class StageOptions(OutputOptions, InputOptions):
    """The input and the output of a command that transforms a table."""


@dataclass(frozen=True)
class WorkerOptions:
    """The flags that distribute a command's work."""

    jobs: Annotated[int, Option("--jobs", "-j", metavar="N", help="Work in N local processes.")] = 1
    scheduler: Annotated[
        str | None,
        Option(
            "--scheduler", metavar="ADDRESS", help="Work on a Dask cluster with shared storage."
        ),
    ] = None


@dataclass(frozen=True)
class GlobalOptions:
    """The flags that every command takes."""

    quiet: Annotated[bool, Option("--quiet", "-q", help="Print nothing but errors.")] = False
    debug: Annotated[bool, Option("--debug", help="Show the traceback of a failure.")] = False
    plugins: Annotated[
        list[Path] | None,
        Option("--plugin", metavar="FILE", help="Run this Python file first, to register models."),
    ] = None
