"""The `inspect` command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from iotctl.api.tables import read_table
from iotctl.cli import console
from iotctl.errors import format_list
from iotctl.inference.model_path import resolve_model_path
from iotctl.io.streams import STDIN

if TYPE_CHECKING:
    from rich.console import RenderableType

MAX_SETTINGS = 6
MAX_SETTING_LENGTH = 40
SHORT_ID_LENGTH = 6


def run_command(
    path: Annotated[
        Path,
        Argument(metavar="FILE", help="A table, an exported model or builtin. Default: stdin."),
    ] = STDIN,
    as_json: Annotated[bool, Option("--json", help="Print all metadata as JSON.")] = False,
) -> None:
    """Show a table's or a model's columns, classes and recipe.

    \b
    iotctl extract examples/demo/train.pcap.zst | iotctl inspect
    """
    metadata = _read_metadata(resolve_model_path(path))
    if as_json:
        print(json.dumps(metadata, indent=2))
        return
    sections = _render_table(metadata) if "rows" in metadata else _render_model(metadata)
    for section in (*sections, _render_steps(metadata["recipe"])):
        console.create_console(stderr=False).print(section, "")


def _read_metadata(path: Path) -> dict[str, Any]:
    """Return the manifest of the model at `path`, or the description of the table there."""
    from iotctl.io.formats import MODEL_FORMATS, detect_format

    if not path.is_dir() and detect_format(path) in MODEL_FORMATS:
        from iotctl.inference.model_file import read_model_file

        return read_model_file(path).to_json()
    from iotctl.table.describe import describe_table

    return describe_table(read_table(path, allow_empty=True))


def _render_table(description: dict[str, Any]) -> Iterator[RenderableType]:
    """Yield the size, the columns and the class counts in a table's `description`."""
    yield f"{description['rows']:,} rows, {len(description['recipe']['features'])} features"
    yield console.build_table(
        ["column", "type", "role"], [list(column.values()) for column in description["columns"]]
    )
    if classes := description["classes"]:
        splits = list(next(iter(classes.values())))
        yield console.build_table(
            ["class", *splits], [[name, *counts.values()] for name, counts in classes.items()]
        )


def _render_model(manifest: dict[str, Any]) -> Iterator[RenderableType]:
    """Yield the threshold, the features and the classes in a model's `manifest`."""
    yield f"model {manifest['id']}, decision threshold {manifest['threshold']:.6g}"
    yield console.build_table(
        ["feature", "text codes"],
        [[name, len(manifest["codes"].get(name, ())) or None] for name in manifest["features"]],
    )
    benign = manifest["benign"]
    yield console.build_table(
        ["class", "kind"],
        [[name, "benign" if name in benign else "attack"] for name in manifest["classes"]],
    )


def _render_steps(recipe: dict[str, Any]) -> RenderableType:
    """Return a table with one row for each step of the stored `recipe`."""
    return console.build_table(
        ["step", "id", "after", "settings"],
        [
            [
                step["kind"] + (" (leaked)" if step["leaked"] else ""),
                step["id"][:SHORT_ID_LENGTH],
                " ".join(parent[:SHORT_ID_LENGTH] for parent in step["parents"]),
                _format_settings(step["params"]),
            ]
            for step in recipe["steps"]
        ],
    )


def _format_settings(params: dict[str, Any]) -> str:
    """Return the first short, scalar, non-zero values in a step's `params` as `key=value`."""
    texts = (
        f"{key}={value}"
        for key, value in params.get("settings", params).items()
        if isinstance(value, str | int | float) and value
    )
    return format_list((text for text in texts if len(text) < MAX_SETTING_LENGTH), MAX_SETTINGS)
