"""The `alerts` command."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from iotctl.api.alerts import summarize_alerts
from iotctl.api.reporting import FailedRequirementError
from iotctl.cli.reporting import ReportOptions
from iotctl.errors import UsageError
from iotctl.io.streams import STDIN

if TYPE_CHECKING:
    from iotctl.reports.report import Block, Report

MAX_PRINTED_ROWS = 20


def run_command(
    reporting: ReportOptions,
    inputs: Annotated[
        list[Path] | None,
        Argument(
            metavar="[LOG]... [SPOOL]...",
            help="EVE logs, which are read with their rotated files. Default: stdin. "
            "For --pcap, also captures or their directory.",
        ),
    ] = None,
    since: Annotated[
        str | None,
        Option(
            "--since",
            metavar="TIME",
            help="Only alerts since a time in UTC, or in the last 30m, 24h, 7d and so on.",
        ),
    ] = None,
    incident_id: Annotated[
        str | None, Option("--id", metavar="ID", help="Only the incident with this id.")
    ] = None,
    pcap: Annotated[
        Path | None,
        Option("--pcap", metavar="FILE", help="With --id: write the incident's packets to FILE."),
    ] = None,
) -> None:
    """Summarize an EVE log by incident, class and device.

    Reads the alerts of detect and of Suricata, and skips other events. With --id and --pcap it
    copies one incident's packets from the captures.

    \b
    iotctl detect model.pt examples/demo/detect.pcap.zst -o eve.json
    iotctl alerts eve.json --report alerts.html
    """
    has_packets_on_stdout = pcap == STDIN
    if has_packets_on_stdout and (reporting.as_json or sys.stdout.isatty()):
        raise UsageError("--pcap - needs a pipe on stdout, and excludes --json; name a file")

    def print_report(report: Report) -> None:
        shortened = replace(report, blocks=[*map(_shorten_table, report.blocks)])
        reporting.print_report(shortened, on_stdout=not has_packets_on_stdout)

    try:
        result = summarize_alerts(
            inputs or [STDIN],
            since=since,
            id=incident_id,
            pcap=pcap,
            report=reporting.report_paths,
            require=reporting.require,
        )
    except FailedRequirementError as error:
        print_report(error.result.report)
        raise
    print_report(result.report)


def _shorten_table(block: Block) -> Block:
    """Return `block`, with only its first `MAX_PRINTED_ROWS` rows if it is a table."""
    from iotctl.reports.report import ReportTable

    if not isinstance(block, ReportTable) or len(block.rows) <= MAX_PRINTED_ROWS:
        return block
    title = f"{block.title}: the first {MAX_PRINTED_ROWS}; --json and --report list more"
    return replace(block, title=title, rows=block.rows[:MAX_PRINTED_ROWS])
