"""The `detect` command."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from iotctl.api.destination import Display
from iotctl.api.detection import DetectionResult, detect_attacks
from iotctl.cli import console
from iotctl.cli.alert_table import AlertTable
from iotctl.cli.options import OutputPath, WorkerOptions
from iotctl.errors import IotctlError, format_list
from iotctl.io.streams import STDIN


@dataclass(frozen=True)
class ResultOptions:
    """The flags that select what is written, and where."""

    output: OutputPath = None
    format: Annotated[
        Literal["parquet", "csv", "eve", "table"] | None,
        Option(
            "--format",
            help="parquet or csv writes every row; eve writes alerts as Suricata's EVE JSON; "
            "table writes them as text, and is the default on a terminal.",
        ),
    ] = None
    group: Annotated[
        bool,
        Option("--group/--no-group", help="Write one alert for each incident, or for each flow."),
    ] = True
    allow: Annotated[
        Path | None,
        Option("--allow", metavar="FILE", help="Suppress alerts on flows that match these rules."),
    ] = None
    encoding: Annotated[
        str | None,
        Option("--encoding", metavar="NAME", help="Encoding of --allow and of text tables."),
    ] = None
    metrics: Annotated[
        Path | None,
        Option("--metrics", metavar="FILE", help="Write counts and drift for Prometheus to FILE."),
    ] = None
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Print the summary even when not on a terminal.")
    ] = False

    def select_output(self) -> str | Display:
        """Return the output's path, wrapped in a `Display` if it is formatted for reading."""
        path = "-" if self.output is None else self.output
        is_terminal = path == "-" and sys.stdout.isatty()
        if self.format == "table" or (is_terminal and self.format != "csv"):
            return Display(path, AlertTable().format_alerts, console.print_preview)
        return path


@dataclass(frozen=True)
class StateOptions:
    """The flags for incremental runs on a spool."""

    state: Annotated[
        Path | None,
        Option(
            "--state",
            metavar="DIR",
            help="Read only the packets added since the last run, and keep open flows in DIR.",
        ),
    ] = None
    flush: Annotated[
        bool, Option("--flush", help="With --state: close the open flows and incidents now.")
    ] = False


def run_command(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="builtin, or a file from iotctl export.")
    ],
    results: ResultOptions,
    spool: StateOptions,
    workers: WorkerOptions,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="[INPUT]...", help="Captures, tables or directories. Default: stdin."),
    ] = None,
    threads: Annotated[
        int | None,
        Option("--threads", metavar="N", help="Threads for the model. Default: all cores."),
    ] = None,
) -> None:
    """Apply the built-in or an exported model to captures or tables.

    Writes every row with its prediction and score, or alerts. With --state it reads a spool of
    rotated captures incrementally, as from cron. With --state or packets on stdin, it also writes
    provisional alerts on flows that are still open.

    \b
    iotctl detect builtin examples/demo/detect.pcap.zst --format table
    """
    result = detect_attacks(
        model,
        inputs or [STDIN],
        output=results.select_output(),
        format="eve" if results.format == "table" else results.format,
        group=results.group,
        allow=results.allow,
        encoding=results.encoding,
        metrics=results.metrics,
        state=spool.state,
        flush=spool.flush,
        threads=threads,
        jobs=workers.jobs,
        scheduler=workers.scheduler,
    )
    if results.verbose or sys.stderr.isatty():  # cron mails everything that a job prints
        for line in _format_summary(result, spool):
            console.log_info(line)
    if result.failed_file_count:
        raise Exit(IotctlError.exit_code)


def _format_summary(result: DetectionResult, spool: StateOptions) -> list[str]:
    """Return the lines that summarize `result`, for a run with the flags in `spool`."""
    from iotctl.capture.stats import format_count

    if result.was_locked:
        return [f"another run holds the lock on {spool.state}; nothing was read"]
    line = format_count(result.flow_count, "flow")
    if result.packet_count:
        line += f" from {format_count(result.packet_count, 'packet')}"
    line += f"; {sum(result.flagged_counts.values()):,} flagged"
    if result.flagged_counts:
        line += f" ({format_list(f'{n:,} {name}' for name, n in result.flagged_counts.items())})"
    if result.alert_count:
        line += f", in {format_count(result.alert_count, 'alert')}"
    elif result.is_alert_output:
        line += "; no final alert" if spool.state else "; no alert"
    if result.allowed_count:
        line += f"; {result.allowed_count:,} allowed"
    if result.unscored_count:
        line += f"; {result.unscored_count:,} not scored, because the model's filter excludes them"
    lines = [line, *result.packet_notes]
    if spool.state and not spool.flush and result.packet_count:
        lines.append("open flows and incidents are kept for the next run; --flush closes them")
    return lines
