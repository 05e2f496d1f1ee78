"""The `simulate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iotctl.api.simulation import ATTACK_CLASSES, DEFAULT_SITES, simulate_traffic
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli.options import OutputOptions, Seed


def run_command(
    output_options: OutputOptions,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="CAPTURE...", help="Captures of benign traffic, or directories of them."),
    ] = None,
    attack: Annotated[
        list[str] | None,
        Option(
            "--attack",
            metavar="CLASS",
            help=f"Generate only this class; repeatable: {', '.join(ATTACK_CLASSES)}.",
        ),
    ] = None,
    sites: Annotated[
        int, Option("--sites", metavar="N", help="The number of simulated sites.")
    ] = DEFAULT_SITES,
    rate: Annotated[
        float | None,
        Option(
            "--rate",
            metavar="PER_SECOND",
            help="Probes, packets, logins or queries a second in every attack. Default: random.",
        ),
    ] = None,
    padding: Annotated[
        int,
        Option("--padding", metavar="BYTES", help="Add up to this much filler to attack packets."),
    ] = 0,
    pcap: Annotated[
        Path | None, Option("--pcap", metavar="FILE", help="Also write the packets to this file.")
    ] = None,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Generate labelled flows of simulated sites and attacks.

    Generates the packets of small randomized networks and meters them as extract does. Given
    captures, it adds their flows as benign and injects attacks among their hosts. It writes files
    only, and sends nothing to a network.

    \b
    iotctl simulate --sites 5 --attack scan --attack flood -o simulated.parquet
    """
    simulate_traffic(
        inputs or (),
        attack=attack,
        sites=sites,
        seed=seed,
        rate=rate,
        padding=padding,
        pcap=pcap,
        output=output_options.open(),
    )
