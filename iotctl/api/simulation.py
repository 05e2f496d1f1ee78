"""Generate labelled flows of simulated sites and attacks."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, overload

from iotctl.api.capture import require_captures
from iotctl.api.tables import TableFormat, create_output
from iotctl.api.validation import (
    DEFAULT_SEED,
    PathLike,
    check_choice,
    check_range,
    check_seed,
    to_paths,
    to_strings,
)
from iotctl.errors import UsageError, format_list
from iotctl.io.guard import check_outputs, to_path
from iotctl.io.streams import STDIN, get_display_name, is_regular_file

if TYPE_CHECKING:
    from iotctl.simulation.simulate import SimulationOptions
    from iotctl.table.output import Output
    from iotctl.table.table import Table

ATTACK_CLASSES = ("scan", "flood", "amplification", "slow-dos", "bruteforce", "arp-spoof", "tunnel")
DEFAULT_SITES, MAX_SITES = 450, 100_000
MIN_RATE, MAX_RATE = 0.001, 1_000_000
MAX_PADDING = 9000

logger = logging.getLogger(__name__)


@overload
def simulate_traffic(
    captures: PathLike | Sequence[PathLike] = ...,
    *,
    attack: str | Sequence[str] | None = ...,
    sites: int = ...,
    seed: int = ...,
    rate: float | None = ...,
    padding: int = ...,
    pcap: PathLike | None = ...,
) -> Table: ...
@overload
def simulate_traffic(
    captures: PathLike | Sequence[PathLike] = ...,
    *,
    attack: str | Sequence[str] | None = ...,
    sites: int = ...,
    seed: int = ...,
    rate: float | None = ...,
    padding: int = ...,
    pcap: PathLike | None = ...,
    output: PathLike | Output,
    format: TableFormat | None = ...,
) -> None: ...
def simulate_traffic(
    captures: PathLike | Sequence[PathLike] = (),
    *,
    attack: str | Sequence[str] | None = None,
    sites: int = DEFAULT_SITES,
    seed: int = DEFAULT_SEED,
    rate: float | None = None,
    padding: int = 0,
    pcap: PathLike | None = None,
    output: PathLike | Output | None = None,
    format: TableFormat | None = None,
) -> Table | None:
    """Generate the packets of randomized sites, and meter them into labelled flows.

    Nothing is sent to a network.

    Args:
        captures: Captures of benign traffic, or directories of them. Their flows are added as
            `benign`, with attacks injected among their hosts.
        attack: The attack classes to generate. Default: all of them.
        sites: The number of simulated sites. It may be 0 if there are `captures`.
        seed: The seed of all random values.
        rate: The probes, packets, connections or queries per second of every attack. Default: a
            random rate for each.
        padding: The maximum number of filler bytes that are added to each attacker's IP packet.
        pcap: Also write the packets to this pcap file.
        output: Write the table to this file or directory instead of returning it.
        format: The format of `output`. Default: by its extension.

    Returns:
        The table, whose rows are in a temporary file; or None if `output` is given.

    Example:
        >>> table = iotctl.simulate_traffic(sites=2, attack="scan")
        >>> sorted(table.to_polars()["label"].unique())
        ['benign', 'scan']
    """
    paths = to_paths(captures, "CAPTURE")
    requested = to_strings(attack)
    for name in requested:
        check_choice("--attack", name, ATTACK_CLASSES)
    check_range("--sites", sites, 0 if paths else 1, MAX_SITES)
    check_seed(seed)
    check_range("--rate", rate, MIN_RATE, MAX_RATE)
    check_range("--padding", padding, 0, MAX_PADDING)
    pcap_path = None if pcap is None else to_path(pcap, "--pcap")
    if pcap_path == STDIN:
        raise UsageError("--pcap needs a file name; standard output is for the table")
    if isinstance(output, str | os.PathLike):
        output = create_output(output, format, paths)

    from iotctl.simulation.simulate import SimulationOptions

    attacks = [name for name in ATTACK_CLASSES if name in requested or not requested]
    options = SimulationOptions(attacks, sites, seed, rate, padding)

    def write_table(destination: Output) -> None:
        _write_simulation(paths, options, pcap_path, destination)

    if output is None:
        from iotctl.table.collect import collect_table
        from iotctl.table.concat import add_row_ids

        return add_row_ids(collect_table(write_table))
    write_table(output)
    return None


def _write_simulation(
    paths: Sequence[Path], options: SimulationOptions, pcap_path: Path | None, output: Output
) -> None:
    """Write to `output` the simulation with `options` and the captures at `paths`."""
    from iotctl.io.atomic import open_atomic
    from iotctl.io.formats import SIMULATED_SNAP_LENGTH
    from iotctl.simulation.pcap import PcapWriter
    from iotctl.simulation.simulate import Simulation

    streams = _find_streams(paths) if paths else []
    captures = [path for stream in streams for path in stream]
    check_outputs({"-o": output.path, "--pcap": pcap_path}, captures)
    if captures:
        _warn_about_attacks(captures)
    with ExitStack() as files:
        pcap_file = files.enter_context(open_atomic(pcap_path)) if pcap_path else None
        pcap = PcapWriter(pcap_file, snap_length=SIMULATED_SNAP_LENGTH) if pcap_file else None
        simulation = Simulation(options, streams, pcap)
        output.write_batches(simulation.generate_batches(), simulation.build_recipe)
    if pcap and pcap.omitted_count:
        logger.warning(
            "%s omits %s captured packets that are not Ethernet",
            pcap_path,
            f"{pcap.omitted_count:,}",
        )
    counts = simulation.flow_counts
    logger.info(
        "%s flows with %s attack episodes: %s",
        f"{counts.total():,}",
        f"{sum(simulation.episode_counts.values()):,}",
        ", ".join(f"{label} {count:,}" for label, count in counts.most_common()),
    )


def _warn_about_attacks(captures: Sequence[Path]) -> None:
    """Log a warning if the built-in model raises alerts on `captures`."""
    from iotctl.api.detection import detect_attacks
    from iotctl.inference.model_path import BUILTIN_PATH

    if alerts := detect_attacks(BUILTIN_PATH, captures, format="eve").alerts:
        logger.warning(
            "the built-in model finds attacks in %s (%s), but every captured flow is labelled "
            "benign; check with iotctl detect builtin",
            format_list(dict.fromkeys(alert["pcap_filename"] for alert in alerts), 3),
            format_list(sorted({alert["alert"]["category"] for alert in alerts}), 7),
        )


def _find_streams(paths: Sequence[Path]) -> list[list[Path]]:
    """Return the streams of the captures at `paths`, which must be readable more than once."""
    from iotctl.capture.settings import MeterSettings
    from iotctl.capture.streams import group_streams

    captures, _ = require_captures(paths)
    for path in captures:
        if not is_regular_file(path):
            raise UsageError(
                f"{get_display_name(path)} is not a file, and simulate reads a capture "
                "more than once; save it first"
            )
    return group_streams(captures, MeterSettings())
