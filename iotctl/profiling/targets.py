"""Pair each model file with the rows that it is timed on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from iotctl.capture.stats import CaptureStats
from iotctl.detection.sources import CaptureInput, open_input
from iotctl.errors import IotctlError
from iotctl.inference.detector import Detector
from iotctl.inference.model_file import Manifest, ModelFormat, detect_model_format, read_model_bytes
from iotctl.table.table import Table

SAMPLE_ROWS = 1000  # as in the fog paper
PACKET_COLUMNS = ("fwd_packets", "bwd_packets")

type RowSource = Literal["captures", "table", "made up"]  # the values of the JSON key `rows_from`


@dataclass(frozen=True)
class ProfileTarget:
    """A model file and the input for measuring it.

    Attributes:
        model_path: The model file.
        runtime: Its format.
        manifest: Its manifest.
        rows_path: An Arrow file of SAMPLE_ROWS raw rows.
        row_source: The origin of those rows.
        capture_paths: The captures on which to measure packets per second.
    """

    model_path: Path
    runtime: ModelFormat
    manifest: Manifest
    rows_path: Path
    row_source: RowSource
    capture_paths: Sequence[Path]


def prepare_target(
    model_path: Path, inputs: Sequence[Path | Table], rows_path: Path
) -> ProfileTarget:
    """Write rows for the model at `model_path` to `rows_path`.

    The rows are sampled from `inputs`, which are captures or tables. Without `inputs`, they are
    generated from the model's baseline.
    """
    content = read_model_bytes(model_path)
    detector = Detector.from_bytes(content, str(model_path))
    row_source: RowSource = "made up"
    capture_paths: list[Path] = []
    if inputs:
        source = open_input(inputs, detector)
        batches = (
            batch.filter(detector.find_scorable_rows(batch))
            for batch in source.iter_batches(CaptureStats())
        )
        rows = _sample_rows(batches, detector.columns)
        if isinstance(source, CaptureInput):
            capture_paths = [path for stream in source.streams for path in stream if path.is_file()]
        row_source = "captures" if capture_paths else "table"
    else:
        rows = _generate_rows(detector.manifest, detector.columns)
    rows.write_ipc(rows_path)
    runtime = detect_model_format(content)
    return ProfileTarget(
        model_path, runtime, detector.manifest, rows_path, row_source, capture_paths
    )


def _sample_rows(batches: Iterable[pl.DataFrame], columns: Sequence[str]) -> pl.DataFrame:
    """Return `columns` of SAMPLE_ROWS random rows of `batches`, with repeats if there are fewer."""
    rng = np.random.default_rng(0)
    sample, random_keys = None, np.empty(0)
    for batch in batches:
        rows = pl.DataFrame([c for c in batch if c.name in (*columns, *PACKET_COLUMNS)])
        sample = rows if sample is None else pl.concat([sample, rows])
        random_keys = np.concatenate([random_keys, rng.random(len(rows))])
        indices = np.argsort(random_keys)[:SAMPLE_ROWS]
        sample, random_keys = sample[indices], random_keys[indices]
    if sample is None or sample.is_empty():
        raise IotctlError("the input has no row that the model scores")
    return sample[np.arange(SAMPLE_ROWS) % len(sample)]


def _generate_rows(manifest: Manifest, columns: Sequence[str]) -> pl.DataFrame:
    """Return SAMPLE_ROWS rows of `columns`, drawn from the deciles and text codes of `manifest`."""
    rng = np.random.default_rng(0)
    deciles = dict(zip(manifest.features, manifest.baseline.get("deciles", ()), strict=False))

    def generate_column(name: str) -> pl.Series:
        if name in manifest.codes:
            return pl.Series(name, rng.choice(list(manifest.codes[name]) or [""], SAMPLE_ROWS))
        return pl.Series(name, rng.choice(np.array(deciles.get(name, [0]), float), SAMPLE_ROWS))

    return pl.DataFrame([generate_column(name) for name in columns])
