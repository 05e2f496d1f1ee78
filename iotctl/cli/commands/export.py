"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from iotctl.api.inference import ExportFormat, export_model
from iotctl.cli.options import InputOptions, resolve_model_output


def run_command(
    input_options: InputOptions,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write to FILE. Default: stdout."),
    ] = None,
    format: Annotated[
        ExportFormat | None,
        Option("--format", help="Default: onnx if FILE ends in .onnx, else torchscript."),
    ] = None,
    keep_float: Annotated[bool, Option("--float", help="Keep every weight in float32.")] = False,
) -> None:
    """Write the final model as one int8 TorchScript or ONNX file.

    At least 99.5% of its predictions on the validation rows equal the float model's. Layers whose
    quantization would prevent that stay in float.

    \b
    iotctl export scored.parquet -o model.pt
    """
    path = resolve_model_output(output)
    export_model(input_options.paths, path, format=format, float=keep_float)
