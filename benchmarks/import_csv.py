"""`import` of a 1 GB CSV, beside pandas' read_csv and to_parquet.

python -m benchmarks.import_csv [--megabytes N] [--repeats N]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import create_work_directory, measure_command, print_table

PANDAS = "import pandas, sys; pandas.read_csv(sys.argv[1]).to_parquet(sys.argv[2])"
BATCH_ROWS = 50_000


def generate_rows(rng: np.random.Generator) -> pl.DataFrame:
    """Return a batch of 46 features and a label: flags, counts and long decimals."""
    rows = BATCH_ROWS
    labels = rng.choice(8, rows, p=[0.5, 0.2, 0.1, 0.1, 0.05, 0.03, 0.019, 0.001])
    columns = {
        **{
            f"flag_{i}": (rng.random(rows) < 0.1 * (1 + labels % 3)).astype(float)
            for i in range(18)
        },
        **{f"count_{i}": rng.poisson(5.0 ** (i % 5) * (1 + labels)) for i in range(10)},
        **{f"size_{i}": rng.gamma(2 + labels, 40).round(2) for i in range(8)},
        **{f"rate_{i}": rng.lognormal(labels, 2) for i in range(9)},
        "service": rng.choice(["http", "dns", "mqtt", "ssh"], rows),
        "label": np.array(["benign", *(f"attack-{i}" for i in range(1, 8))])[labels],
    }
    return pl.DataFrame(columns)


def build_csv_file(megabytes: int, late_decimal: bool) -> Path:
    """Return a CSV file of `megabytes`. With `late_decimal`, one count two thirds down is 0.5."""
    path = create_work_directory("import") / f"{megabytes}{'-late' * late_decimal}.csv"
    if not path.exists():
        rng, temporary_path = np.random.default_rng(0), path.with_suffix(".tmp")
        with temporary_path.open("wb") as file:
            while file.tell() < megabytes * 1e6:
                frame = generate_rows(rng)
                if late_decimal and file.tell() > megabytes * 1e6 * 2 / 3:
                    decimal_row = frame.head(1).with_columns(count_0=0.5)
                    file.write(decimal_row.write_csv(include_header=False).encode())
                    late_decimal = False
                file.write(frame.write_csv(include_header=not file.tell()).encode())
        temporary_path.rename(path)
    return path


def compare_with_pandas(megabytes: int, repeats: int) -> Iterator[list[object]]:
    """Yield the best of `repeats` times of both tools on `megabytes` of CSV."""
    output = create_work_directory("import") / "out.parquet"
    for name, late_decimal in (("plain", False), ("one late decimal", True)):
        path = build_csv_file(megabytes, late_decimal)
        iotctl_cost = measure_command(f"iotctl import -q {path} -o {output}", repeats)
        pandas_cost = measure_command(f"python -c '{PANDAS}' {path} {output}", repeats)
        for tool, cost in (("iotctl", iotctl_cost), ("pandas", pandas_cost)):
            speed = pandas_cost.seconds / cost.seconds
            yield [name, tool, cost.seconds, cost.cpu_seconds, round(cost.peak_mb), speed]
    output.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    header = [f"{arguments.megabytes} MB CSV", "Tool", "Seconds", "CPU s", "Peak MB", "Speed-up"]
    print_table(header, compare_with_pandas(arguments.megabytes, arguments.repeats))


if __name__ == "__main__":
    main()
