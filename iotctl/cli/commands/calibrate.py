"""The `calibrate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iotctl.api.inference import DEFAULT_CALIBRATION_FPR, calibrate_model
from iotctl.cli.options import resolve_model_output
from iotctl.io.streams import STDIN


def run_command(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A file from iotctl export, or builtin.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write the model to FILE. Default: stdout."),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="[BENIGN]...", help="Captures or tables without attacks. Default: stdin."),
    ] = None,
    fpr: Annotated[
        float,
        Option("--fpr", metavar="RATE", help="Fraction of benign flows that may be flagged."),
    ] = DEFAULT_CALIBRATION_FPR,
) -> None:
    """Fit an exported model's threshold to a site's benign traffic.

    The traffic also becomes the baseline for drift and for the reasons in alerts. The weights do
    not change. Of a labelled table, only the benign rows are used.

    \b
    iotctl calibrate model.pt flows.parquet --fpr 0.01 -o site.pt
    """
    calibrate_model(model, inputs or [STDIN], resolve_model_output(output), fpr=fpr)
