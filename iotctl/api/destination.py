"""Where `detect_attacks` sends its rows or alerts: a file, a terminal or its return value."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iotctl.api.tables import create_output
from iotctl.api.validation import PathLike
from iotctl.errors import UsageError
from iotctl.io.atomic import check_destination
from iotctl.io.guard import check_outputs

if TYPE_CHECKING:
    import polars as pl

    from iotctl.detection.output import OutputMode
    from iotctl.table.output import Output
    from iotctl.table.table import Table

EVE_SUFFIXES = (".json", ".jsonl", ".ndjson")
ROW_SUFFIXES = ("", ".parquet", ".parq", ".pq", ".csv")


@dataclass(frozen=True)
class Display:
    """An `output` for people to read, which the command line passes instead of a path.

    Without a `format`, it shows alerts, or rows if the input has no times or addresses.

    Attributes:
        path: The file for the formatted alerts; `-` is standard output.
        format_alerts: Converts lines of EVE JSON to lines of text.
        preview_rows: Shows some of the rows instead of writing them.
    """

    path: PathLike
    format_alerts: Callable[[Iterable[str]], Iterable[str]]
    preview_rows: Callable[[Iterable[pl.DataFrame]], None]


@dataclass
class Destination:
    """The `output`, `format` and `metrics` arguments, and the results that replace an `output`."""

    output: PathLike | Display | None
    format: str | None
    metrics: PathLike | None
    table: Table | None = None
    alerts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def name(self) -> PathLike | None:
        """The output's path as it was given, including a trailing slash."""
        return self.output.path if isinstance(self.output, Display) else self.output

    @property
    def path(self) -> Path | None:
        """The output's path; None for standard output or the return value."""
        return None if self.name is None or os.fspath(self.name) == "-" else Path(self.name)

    @property
    def has_alerts(self) -> bool:
        """Whether the output consists of alerts instead of rows."""
        if self.format:
            return self.format == "eve"
        has_eve_suffix = self.path is not None and self.path.suffix.lower() in EVE_SUFFIXES
        return has_eve_suffix or isinstance(self.output, Display)

    def check_paths(self, inputs: Iterable[object]) -> None:
        """Fail if an output cannot be written, or would replace one of `inputs`."""
        check_outputs({"-o": self.name, "--metrics": self.metrics}, inputs)
        if self.metrics:
            if os.fspath(self.metrics) == "-":
                raise UsageError("--metrics needs a file, because standard output has the results")
            check_destination(Path(self.metrics))
        if self.has_alerts and self.name and self.path:
            if os.fspath(self.name).endswith("/"):
                raise UsageError("a directory of parts contains rows; for alerts, name a file")
            check_destination(self.path)
        elif self.name and self.path and not self.format:
            is_file = not (os.fspath(self.name).endswith("/") or self.path.is_dir())
            if is_file and self.path.suffix.lower() not in ROW_SUFFIXES:
                raise UsageError(
                    f"the extension of -o {self.path} does not select a format; add --format eve "
                    "or table for alerts, or --format parquet or csv for every row"
                )
        if self.output is None and self.format == "csv":
            raise UsageError("--format csv needs an output file")

    def check_incremental(self) -> None:
        """Fail if the output would lose rows, given that `--state` produces each only once."""
        if self.has_alerts:
            return
        if isinstance(self.output, Display):
            raise UsageError(
                "with --state each row is produced once, and a terminal shows only a preview; "
                "name a file with -o"
            )
        if self.path and _has_content(self.path):
            raise UsageError(
                f"{self.path} exists, and with --state its rows cannot be produced again; "
                "name a new file for each run, or use --format eve, which appends"
            )

    @contextmanager
    def open_output(self, mode: OutputMode, append: bool = False) -> Iterator[Output]:
        """Open the output for `mode`. With `append`, alerts are added to an existing file."""
        from iotctl.detection.alerts.log import open_alert_log
        from iotctl.detection.output import AlertOutput

        if mode == "rows":
            yield self._create_row_output()
        elif self.output is None:
            yield AlertOutput(write_lines=lambda lines: self.alerts.extend(map(json.loads, lines)))
        else:
            format_lines = self.output.format_alerts if isinstance(self.output, Display) else iter
            with open_alert_log(self.path, append) as log:
                yield AlertOutput(
                    self.path,
                    write_lines=lambda lines: log.write_lines(format_lines(lines)),
                    fsync=log.fsync,
                )

    def _create_row_output(self) -> Output:
        """Return the output for scored rows."""
        from iotctl.detection.output import MemoryOutput
        from iotctl.table.output import Output

        if self.output is None:
            return MemoryOutput(receive_table=lambda table: setattr(self, "table", table))
        if isinstance(self.output, Display):
            return Output(preview=self.output.preview_rows)
        if self.path is None:
            return Output(is_csv=self.format == "csv")
        return create_output(self.output, self.format)


def _has_content(path: Path) -> bool:
    """Return whether `path` is a non-empty file or directory."""
    return any(path.iterdir()) if path.is_dir() else path.is_file() and path.stat().st_size > 0
