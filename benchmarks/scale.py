"""`import` to `balance` through pipes, with each stage's peak memory.

    python -m benchmarks.scale [ROWS...]

The input has the shape of CICIoT2023: 46 features and 34 classes of very unequal size, with missing
values in 1% of rows. It is a directory of copies of ten generated CSV files; no stage reuses work
from one batch of rows in another, so the repeats make nothing faster.
At 46,000,000 rows the pipes' temporary files need about 30 GB (set TMPDIR to move them).
"""

import argparse
import math
import shutil
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import create_work_directory, measure_command, print_table

FEATURES = 46
CLASSES = 34
FILE_ROWS = 115_000
DISTINCT_FILES = 10
STAGES = ("import", "split", "impute-knn", "mi-select --top 24", "balance")


def write_file(path: Path, seed: int) -> None:
    """Write FILE_ROWS rows to `path`, drawn with `seed`."""
    structure_rng, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    fractions = np.geomspace(1, 2e-4, CLASSES)
    labels = rng.choice(CLASSES, FILE_ROWS, p=fractions / fractions.sum())
    factors = rng.normal(size=(FILE_ROWS, 8)) + structure_rng.normal(0, 2, (CLASSES, 8))[labels]
    values = factors @ structure_rng.normal(0, 0.2, (8, FEATURES))
    values += rng.normal(0, 0.2, values.shape)
    rates = pl.DataFrame(np.exp(values[:, :18] + 3).round(4), [f"rate_{i}" for i in range(18)])
    counts = np.hstack([np.exp(values[:, 18:26] + 2), values[:, 26:] > 1]).astype(np.int64)
    names = pl.Series("label", ["benign", *(f"attack-{i}" for i in range(1, CLASSES))])
    is_missing = pl.Series(rng.random(FILE_ROWS) < 0.01)
    rates.with_columns(
        pl.when(~is_missing).then(pl.col("rate_0", "rate_1")),
        *pl.DataFrame(counts, [f"count_{i}" for i in range(counts.shape[1])]),
        names.gather(labels),
    ).write_csv(path)


def build_input_directory(files: int) -> Path:
    """Return a directory of `files` CSV files."""
    originals_directory, directory = (
        create_work_directory("scale/made"),
        create_work_directory(f"scale/{files}"),
    )
    for index in range(files):
        original = originals_directory / f"{index % DISTINCT_FILES}.csv"
        if not original.exists():
            write_file(temporary_path := original.with_suffix(".tmp"), index)
            temporary_path.rename(original)
        if not (link := directory / f"{index:04}.csv").exists():
            shutil.copy(original, link)  # a link would be read only once
    return directory


def measure_pipe(rows: int) -> list[object]:
    """Return the time of the pipe on `rows` rows, and each stage's memory and CPU time."""
    files = math.ceil(rows / FILE_ROWS)
    directory, logs = build_input_directory(files), create_work_directory("scale/logs")
    timed = [
        f"env time -o {logs}/{index} -f '%U %S %M' iotctl {stage} -q"
        for index, stage in enumerate(STAGES)
    ]
    output = logs / "balanced.parquet"
    total_cost = measure_command(f"{timed[0]} {directory} | {' | '.join(timed[1:])} -o {output}")
    output.unlink()
    cells = []
    for index in range(len(STAGES)):
        user, system, kilobytes = map(float, (logs / str(index)).read_text().split())
        cells.append(f"{kilobytes / 1024:,.0f} MB, {user + system:.0f} CPU s")
    rows = files * FILE_ROWS
    return [f"{rows:,}", total_cost.seconds, total_cost.seconds / rows * 1e6, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[4_600_000, 46_000_000])
    header = ["rows", "seconds", "seconds per million rows", *STAGES]
    print_table(header, map(measure_pipe, parser.parse_args().rows))


if __name__ == "__main__":
    main()
