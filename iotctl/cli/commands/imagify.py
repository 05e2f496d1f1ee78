"""The `imagify` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from iotctl.api import prepare
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli import console
from iotctl.cli.options import AsPublished, Seed, StageOptions
from iotctl.errors import format_list


def run_command(
    stage: StageOptions,
    png: Annotated[
        Path | None, Option("--png", metavar="DIR", help="Write a grid of images for each class.")
    ] = None,
    as_published: AsPublished = False,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Add a quantile-scaled RGB image of each row, for the image models.

    With --as-published, 30 rows of one true class make each image, and the images replace the rows.

    \b
    iotctl imagify flows.parquet --png grids -o images.parquet
    """
    from iotctl.table.steps.preparation import IMAGIFY_STEP

    table = prepare.encode_images(stage.paths, png=png, as_published=as_published, seed=seed)
    params = table.recipe.get_last_step(IMAGIFY_STEP).params
    console.log_info(f"{table.row_count:,} images of {params['height']} x {params['width']} pixels")
    if unused_count := params.get("rows_left_over"):
        console.log_info(f"{unused_count:,} rows did not fill an image and were left out")
    if small_classes := params.get("classes_lost"):
        console.log_info(f"too few rows for one image: {format_list(small_classes)}")
    stage.write(table)
