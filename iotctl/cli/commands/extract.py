"""The `extract` command."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iotctl.api.capture import DEFAULT_DIALECT, DEFAULT_SETTINGS, Dialect, extract_flows
from iotctl.cli import console
from iotctl.cli.options import OutputOptions, WorkerOptions
from iotctl.errors import UsageError
from iotctl.io.streams import STDIN


@dataclass(frozen=True)
class MeterOptions:
    """The flags that configure the flow meter."""

    dialect: Annotated[
        Dialect,
        Option("--dialect", help="cicflowmeter-v4 gives that tool's values, defects included."),
    ] = DEFAULT_DIALECT
    flow_timeout: Annotated[
        float,
        Option("--flow-timeout", metavar="SECONDS", help="End a flow this long after it starts."),
    ] = DEFAULT_SETTINGS.flow_timeout
    activity_timeout: Annotated[
        float,
        Option("--activity-timeout", metavar="SECONDS", help="A longer pause counts as idle time."),
    ] = DEFAULT_SETTINGS.activity_timeout
    max_flows: Annotated[
        int,
        Option(
            "--max-flows",
            metavar="N",
            help="Flow table size; when full, the oldest flows end early.",
        ),
    ] = DEFAULT_SETTINGS.max_flows
    tunnels: Annotated[
        bool,
        Option("--tunnels/--no-tunnels", help="Meter the packets inside tunnels such as GRE."),
    ] = DEFAULT_SETTINGS.tunnels


def run_command(
    output_options: OutputOptions,
    meter: MeterOptions,
    workers: WorkerOptions,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="CAPTURE...", help="Captures, or directories of them. Default: stdin."),
    ] = None,
) -> None:
    """Turn packet captures into a table of flows.

    Reads pcap and pcapng, uncompressed or with gzip, zstd, xz or bzip2. Each row has CICFlowMeter's
    features and counts of its two hosts' recent traffic. Flows continue across rotated files.

    \b
    iotctl extract examples/demo/train.pcap.zst -o train.parquet
    """
    if not inputs and sys.stdin.isatty():
        raise UsageError("name a capture or a directory, or pipe in: tcpdump -w - | iotctl extract")
    if sys.stderr.isatty():
        from iotctl.capture.loader import METER_KERNEL

        if not METER_KERNEL.is_compiled():
            console.log_info("compiling the flow meter for this machine; this happens once")
    extract_flows(
        inputs or [STDIN],
        dialect=meter.dialect,
        flow_timeout=meter.flow_timeout,
        activity_timeout=meter.activity_timeout,
        max_flows=meter.max_flows,
        tunnels=meter.tunnels,
        jobs=workers.jobs,
        scheduler=workers.scheduler,
        output=output_options.open(),
    )
