"""Write a PNG grid of the first images of each class."""

import io
import re
from pathlib import Path

import numpy as np
from matplotlib.image import imsave

from iotctl.io.atomic import write_atomic
from iotctl.table.roles import IMAGE, LABEL
from iotctl.table.steps.preparation import IMAGIFY_STEP
from iotctl.table.table import Table

TILES_PER_SIDE = 8
TILE_PIXELS = 80
GAP_PIXELS = 4


def write_image_grids(table: Table, output_directory: Path) -> list[Path]:
    """Write one PNG for each class of the imagified `table`, and return the paths."""
    params = table.recipe.get_last_step(IMAGIFY_STEP).params
    height, width = params["height"], params["width"]
    zoom = max(1, TILE_PIXELS // max(height, width))
    labels, classes = table.encode_column(LABEL)
    is_shown = np.zeros(table.row_count, bool)
    for code in range(len(classes)):
        is_shown[np.flatnonzero(labels == code)[: TILES_PER_SIDE * TILES_PER_SIDE]] = True
    images = table.filter(is_shown).read([IMAGE])[IMAGE].to_numpy().reshape(-1, height, width, 3)
    output_directory.mkdir(parents=True, exist_ok=True)
    paths: list[Path] = []
    for code, name in enumerate(classes):
        tiles = images[labels[is_shown] == code].repeat(zoom, axis=1).repeat(zoom, axis=2)
        gap = (GAP_PIXELS, GAP_PIXELS)
        tiles = np.pad(
            tiles, [(0, -len(tiles) % TILES_PER_SIDE), gap, gap, (0, 0)], constant_values=255
        )
        grid = np.vstack(
            [np.hstack(list(row)) for row in np.split(tiles, len(tiles) // TILES_PER_SIDE)]
        )
        # A class name can contain path separators.
        stem = re.sub(r"[^\w-]+", "_", name)[:80] or "_"
        path = output_directory / f"{stem}.png"
        paths.append(output_directory / f"{stem}.{code}.png" if path in paths else path)
        imsave(png := io.BytesIO(), grid, format="png")
        write_atomic(paths[-1], png.getvalue())
    return paths
