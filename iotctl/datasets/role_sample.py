"""The sample of rows from which column roles are inferred."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from iotctl.table.recipe import Json
from iotctl.table.roles import LABEL, ROW_ID, SCORE, SPLIT, TEST

SAMPLE_ROWS = 4000
# The sampler's column of random numbers. A reserved name cannot collide with a sampled column.
RANDOM_KEY = SCORE


class StratifiedSampler:
    """A streaming sample with about equally many rows of each class, and no test rows."""

    def __init__(self, columns: Iterable[str], sample_size: int = SAMPLE_ROWS) -> None:
        """Prepare to sample about `sample_size` rows of `columns`."""
        self.columns, self.sample_size = list(columns), sample_size
        self.row_offset = 0
        self.class_counts: Counter[str] = Counter()
        self.batches: list[pl.DataFrame] = []
        self.rng = np.random.default_rng(0)

    def add_frame(self, frame: pl.DataFrame) -> None:
        """Sample from `frame`, the next batch of the table."""
        if not self.columns:
            return
        labels = (
            frame[LABEL].fill_null("")
            if LABEL in frame
            else pl.repeat("", frame.height, eager=True)
        )
        indices = np.arange(frame.height)
        candidates = pl.DataFrame(
            {LABEL: labels, ROW_ID: indices, RANDOM_KEY: self.rng.random(frame.height)}
        )
        if SPLIT in frame:
            candidates = candidates.filter(frame[SPLIT].ne_missing(TEST))
        self.class_counts.update(dict(candidates[LABEL].value_counts().iter_rows()))
        selected = self._select_rows(candidates)
        values = pl.DataFrame([frame[name] for name in self.columns])[selected[ROW_ID]]
        self.batches.append(
            pl.DataFrame(
                [*values, selected[LABEL], selected[RANDOM_KEY], selected[ROW_ID] + self.row_offset]
            )
        )
        self.row_offset += frame.height

    def get_sample(self) -> pl.DataFrame:
        """Return the sampled columns, with each row's `label` and its index as `row_id`."""
        return (
            self._select_rows(pl.concat(self.batches)).drop(RANDOM_KEY)
            if self.batches
            else pl.DataFrame()
        )

    def _select_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the `rows` whose random key is below the current sampling rate of their class."""
        # Sampling rates only decrease, so a row that is dropped now would also be dropped later.
        rows_per_class = self.sample_size / max(len(self.class_counts), 1)
        sampling_rates = {name: rows_per_class / count for name, count in self.class_counts.items()}
        if min(sampling_rates.values(), default=1) >= 1:
            return rows
        return rows.filter(
            rows[RANDOM_KEY] < rows[LABEL].replace_strict(sampling_rates, return_dtype=pl.Float64)
        )


def serialize_sample(sample: pl.DataFrame) -> str:
    """Encode `sample` as text, so that a file's JSON summary can contain it."""
    return base64.b64encode(sample.write_ipc(None, compression="zstd").getvalue()).decode()


def concatenate_samples(summaries: Sequence[Json]) -> pl.DataFrame:
    """Decode and concatenate the samples in `summaries`, with row ids relative to the table."""
    samples, row_offset = [], 0
    for summary in summaries:
        if summary["sample"]:
            sample = pl.read_ipc(io.BytesIO(base64.b64decode(summary["sample"])))
            samples.append(sample.with_columns(pl.col(ROW_ID) + row_offset))
        row_offset += summary["rows"]
    return pl.concat(samples, rechunk=True) if samples else pl.DataFrame()
