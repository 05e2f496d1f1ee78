"""The `filter-tcp` command."""

from typing import Annotated

from typer import Option

from iotctl.api import prepare
from iotctl.cli.options import StageOptions


def run_command(
    stage: StageOptions,
    column: Annotated[
        str | None,
        Option(
            "--column",
            metavar="COLUMN",
            help="The column that holds 6 or tcp. Default: protocol, proto or protocol_type.",
        ),
    ] = None,
) -> None:
    """Keep the TCP rows.

    A model trained after this makes no prediction for UDP, ICMP or ARP traffic.

    \b
    iotctl filter-tcp flows.parquet -o tcp.parquet
    """
    stage.write(prepare.filter_tcp(stage.paths, column=column))
