"""Turn packet captures into a table of flows."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args, overload

from iotctl.api.tables import TableFormat, create_output
from iotctl.api.validation import (
    PathLike,
    check_choice,
    to_paths,
)
from iotctl.capture.settings import MeterSettings
from iotctl.errors import IotctlError, UsageError, format_list
from iotctl.io.streams import STDIN
from iotctl.workers import Workers

if TYPE_CHECKING:
    from iotctl.capture.streams import CaptureSearch
    from iotctl.table.output import Output
    from iotctl.table.table import Table

Dialect = Literal["iotctl", "cicflowmeter-v4"]
DEFAULT_DIALECT: Dialect = "iotctl"
DEFAULT_SETTINGS = MeterSettings()

logger = logging.getLogger(__name__)


@overload
def extract_flows(
    captures: PathLike | Sequence[PathLike],
    *,
    dialect: Dialect = ...,
    flow_timeout: float = ...,
    activity_timeout: float = ...,
    max_flows: int = ...,
    tunnels: bool = ...,
    jobs: int = ...,
    scheduler: str | None = ...,
) -> Table: ...
@overload
def extract_flows(
    captures: PathLike | Sequence[PathLike],
    *,
    dialect: Dialect = ...,
    flow_timeout: float = ...,
    activity_timeout: float = ...,
    max_flows: int = ...,
    tunnels: bool = ...,
    jobs: int = ...,
    scheduler: str | None = ...,
    output: PathLike | Output,
    format: TableFormat | None = ...,
) -> None: ...
def extract_flows(
    captures: PathLike | Sequence[PathLike],
    *,
    dialect: Dialect = DEFAULT_DIALECT,
    flow_timeout: float = DEFAULT_SETTINGS.flow_timeout,
    activity_timeout: float = DEFAULT_SETTINGS.activity_timeout,
    max_flows: int = DEFAULT_SETTINGS.max_flows,
    tunnels: bool = DEFAULT_SETTINGS.tunnels,
    jobs: int = 1,
    scheduler: str | None = None,
    output: PathLike | Output | None = None,
    format: TableFormat | None = None,
) -> Table | None:
    """Meter packet captures into a table with one row for each flow.

    Args:
        captures: pcap or pcapng files, compressed or not, or directories to search for them.
        dialect: `cicflowmeter-v4` reproduces that tool's values, including its defects.
        flow_timeout: Seconds from a flow's first packet after which the flow ends.
        activity_timeout: Seconds between two packets above which a flow counts as idle.
        max_flows: The size of the flow table. When it is full, the oldest flows end early.
        tunnels: Meter the packets inside tunnels instead of the tunnels themselves.
        jobs: The number of local processes; each takes whole streams of captures.
        scheduler: The address of a Dask cluster that shares the storage.
        output: Write the table to this file or directory instead of returning it.
        format: The format of `output`. Default: by its extension.

    Returns:
        The table, whose rows are in a temporary file; or None if `output` is given.

    Example:
        >>> flows = iotctl.extract_flows("examples/demo/train.pcap.zst", flow_timeout=30)
        >>> "src_ports_60s" in flows.features
        True
    """
    check_choice("--dialect", dialect, get_args(Dialect))
    workers = Workers(jobs, scheduler)
    try:
        settings = MeterSettings(dialect, flow_timeout, activity_timeout, max_flows, tunnels)
    except IotctlError as error:
        raise UsageError(str(error)) from None
    paths = to_paths(captures, "CAPTURE")
    if not paths:
        raise UsageError("the list of captures is empty")

    def write_table(destination: Output) -> None:
        _write_captures(paths, settings, destination, workers)

    if output is None:
        from iotctl.table.collect import collect_table
        from iotctl.table.concat import add_row_ids

        return add_row_ids(collect_table(write_table, workers.get_shared_directory(None)))
    if isinstance(output, str | os.PathLike):
        output = create_output(output, format, paths)
    write_table(output)
    return None


def require_captures(paths: Sequence[Path]) -> CaptureSearch:
    """Return the captures at `paths` and the other files there. Raise if there is no capture."""
    from iotctl.capture.streams import find_captures

    search = find_captures(paths)
    if not search.captures:
        raise IotctlError(f"there is no pcap or pcapng capture in {format_list(paths)}")
    return search


def _write_captures(
    paths: Sequence[Path], settings: MeterSettings, output: Output, workers: Workers
) -> None:
    """Meter the captures at `paths` with `settings` into `output`, and log the packet counts."""
    from iotctl.capture.cicflowmeter import V4CsvOutput
    from iotctl.capture.extract import write_flows
    from iotctl.capture.loader import METER_KERNEL
    from iotctl.capture.streams import group_streams

    if settings.is_v4 and output.is_csv:
        output = V4CsvOutput(output.path, is_csv=True)
    captures, other_files = require_captures(paths)
    if other_files:
        # Name first the files that the user most likely expects to be captures.
        other_files.sort(key=lambda path: "cap" not in "".join(path.suffixes))
        logger.info("skipped files that are not captures: %s", format_list(other_files, 3))
    METER_KERNEL.load_kernel()
    streams = group_streams(sorted(captures, key=STDIN.__eq__), settings, workers.jobs)
    stats = write_flows(streams, settings, output, workers)

    for line in stats.format_warnings():
        logger.warning("%s", line)
    for line in stats.format_summary():
        logger.info("%s", line)
    if rotated_count := sum(len(stream) for stream in streams if len(stream) > 1):
        logger.info(
            "%s captures are rotated files; flows continue across them", f"{rotated_count:,}"
        )
