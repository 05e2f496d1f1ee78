"""The `derive` command."""

from typing import Annotated

from typer import Option

from iotctl.api import prepare
from iotctl.cli.options import StageOptions


def run_command(
    stage: StageOptions,
    columns: Annotated[
        list[str],
        Option("--column", metavar="NAME=SQL", help="A new feature and its formula. Repeatable."),
    ],
) -> None:
    """Add features that are computed from each row by SQL expressions.

    An exported model records the expressions, and detect applies them to new rows. An expression
    may not read other rows, the label or files.

    \b
    iotctl derive flows.parquet --column 'ratio=fwd_packets/(bwd_packets+1)' -o derived.parquet
    """
    stage.write(prepare.derive_features(stage.paths, columns))
