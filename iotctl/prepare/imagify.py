"""Rows as quantile-scaled RGB images, for the image models."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from iotctl.errors import IotctlError
from iotctl.prepare.split import ensure_split
from iotctl.table.matrix import BLOCK_ROWS, Floats, learn_vocabulary, read_matrix, to_matrix
from iotctl.table.recipe import Arrays
from iotctl.table.roles import IMAGE, LABEL, TRAIN
from iotctl.table.steps.preparation import IMAGIFY_STEP, ImagifyParams
from iotctl.table.table import Table

QUANTILE_ROWS = 100_000
LEVELS = 255
PUBLISHED_ROWS = 30
MAX_FEATURES = 1024


class ImageEncoder(nn.Module):
    """Encodes raw features as pixels from 0 to 255, with the shape [rows, 3, height, width].

    Each feature is one pixel. Red is its quantile. Green and blue are triangle waves of the
    quantile with 2 and 8 periods, so that close values still differ in colour. A missing value is
    grey. If `arrays` has no `edges`, the features are already pixels and are only reshaped.
    """

    edges: Tensor

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.shape = arrays["shape"].tolist()
        self.padding = 0
        if "edges" in arrays:
            self.register_buffer("edges", torch.tensor(arrays["edges"]))
            self.padding = math.prod(self.shape[1:]) - len(self.edges)

    def forward(self, raw: Tensor) -> Tensor:
        """Return the images of the feature rows `raw`."""
        if not hasattr(self, "edges"):
            return raw.reshape(-1, *self.shape)
        level = compute_quantile_levels(raw, self.edges)
        waves = [(level * turns % (2 * LEVELS) - LEVELS).abs() for turns in (4, 16)]
        colours = torch.stack([level, *waves], dim=1)
        colours = torch.where((raw.abs() < torch.inf).unsqueeze(1), colours, 128)
        return nn.functional.pad(colours, (0, self.padding)).reshape(-1, *self.shape)


def compute_quantile_levels(raw: Tensor, edges: Tensor) -> Tensor:
    """Return the rank, 0 to LEVELS, of each value of `raw` among its feature's sorted `edges`.

    The binary search is written out because ONNX has no `searchsorted`.
    """
    flat, starts = edges.flatten(), torch.arange(len(edges)) * LEVELS
    rank = torch.zeros_like(raw, dtype=torch.long)
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        rank = rank + step * (raw > flat[starts + rank + (step - 1)]).long()
    return rank.float()


def _fit_edges(table: Table, seed: int) -> tuple[dict[str, list[str]], Floats]:
    """Return the text vocabulary and each feature's quantile edges, from a sample of `table`."""
    if not 0 < len(table.features) <= MAX_FEATURES:
        raise IotctlError(
            f"an image holds 1 to {MAX_FEATURES} features, and the table has "
            f"{len(table.features)}; choose some with iotctl mi-select --top N"
        )
    vocabulary = learn_vocabulary(table)
    matrix = read_matrix(table.sample(QUANTILE_ROWS, seed), table.features, vocabulary)
    quantiles = (np.arange(LEVELS) + 0.5) / LEVELS
    edges = np.zeros((matrix.shape[1], LEVELS), np.float32)
    for feature_edges, column in zip(edges, matrix.T, strict=True):
        # Quantiles of the distinct values, so that a flood's one value cannot take most levels.
        if len(values := np.unique(column[~np.isnan(column)])):
            feature_edges[:] = np.quantile(values, quantiles, method="inverted_cdf")
    return vocabulary, edges


def _to_image_column(pixels: Tensor) -> pl.Series:
    """Return `pixels` as byte arrays in the order height, width, channel."""
    return pl.Series(IMAGE, pixels.permute(0, 2, 3, 1).flatten(1).byte().numpy())


def add_images(table: Table, seed: int) -> Table:
    """Add one image for each row of `table`. It needs no label, so `detect` can repeat it."""
    table = ensure_split(table, seed)
    features = table.features
    vocabulary, edges = _fit_edges(table.select_split(TRAIN), seed)
    side = math.ceil(math.sqrt(len(features)))
    arrays = {"edges": edges, "shape": np.array([3, side, side])}
    encoder = ImageEncoder(arrays)

    def encode_batch(batch: pl.DataFrame) -> pl.DataFrame:
        raw = torch.from_numpy(to_matrix([batch[name] for name in features], vocabulary))
        return pl.concat([_to_image_column(encoder(r)) for r in raw.split(BLOCK_ROWS)]).to_frame()

    params: ImagifyParams = {"height": side, "width": side, "vocabulary": vocabulary}
    encoded = table.derive({IMAGE: pl.Array(pl.UInt8, 3 * side**2)}, features, encode_batch)
    return encoded.add_step(IMAGIFY_STEP, params, arrays=arrays, inputs=features, learned=True)


def build_published_images(table: Table, seed: int) -> Table:
    """Replace the rows of `table` with the paper's images: 30 rows of one class, ten a channel.

    Each image becomes a row whose features are its pixels. Building such an image requires the
    true labels, so the step is marked as leaked.
    """
    labels, classes = table.encode_column(LABEL)
    vocabulary, edges = _fit_edges(table, seed)
    raw = torch.from_numpy(read_matrix(table, table.features, vocabulary))
    levels = torch.cat(
        [compute_quantile_levels(r, torch.tensor(edges)).byte() for r in raw.split(BLOCK_ROWS)]
    )
    shape = (3, PUBLISHED_ROWS // 3, len(table.features))
    class_rows = [np.flatnonzero(labels == code) for code in range(len(classes))]
    counts = [len(rows) // PUBLISHED_ROWS for rows in class_rows]
    if not any(counts):
        raise IotctlError(f"no class has the {PUBLISHED_ROWS} rows that one image takes")
    used = np.concatenate(
        [m[: n * PUBLISHED_ROWS] for m, n in zip(class_rows, counts, strict=True)]
    )
    pixels = levels[used].reshape(-1, *shape)
    names = [f"pixel_{index}" for index in range(math.prod(shape))]
    frame = pl.DataFrame(pixels.flatten(1).numpy(), schema=names, orient="row").with_columns(
        _to_image_column(pixels),
        pl.Series(LABEL, classes).gather(np.repeat(range(len(classes)), counts)),
    )
    params: ImagifyParams = {
        "height": shape[1],
        "width": shape[2],
        "vocabulary": {},
        "rows_left_over": table.row_count - len(used),
        "classes_lost": [name for name, count in zip(classes, counts, strict=True) if not count],
    }
    recipe = replace(table.recipe, features=tuple(names)).add_step(
        IMAGIFY_STEP,
        params,
        arrays={"shape": np.array(shape)},
        inputs=names,
        learned=True,
        leaked=True,
    )
    return Table.from_frame(frame, recipe)


def ensure_images(table: Table, seed: int) -> Table:
    """Return `table` with images of its current features, adding them if necessary."""
    step = table.recipe.find_last_step(IMAGIFY_STEP)
    return table if step and list(step.inputs) == table.features else add_images(table, seed)
