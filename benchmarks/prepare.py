"""`impute-knn` and `mi-select` beside scikit-learn, and the start-up of the other stages.

    python -m benchmarks.prepare [--rows N] [DATA_SET_FILE...]

Each data-set file adds a comparison of `mi-select`'s ranking with scikit-learn's. Both sides read
the same Parquet file, fit on its training rows, and write Parquet.
"""

import argparse
import json
import shlex
from pathlib import Path

import numpy as np
import polars as pl
from scipy.stats import spearmanr

from benchmarks.harness import create_work_directory, measure_command, print_table

PEERS = Path(__file__).with_name("prepare_peers.py")
FEATURES = 40
CLASS_FRACTIONS = [0.5, 0.25, 0.12, 0.08, 0.04, 0.01]


def generate_flow_table(rows: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return `rows` rows of correlated, heavy-tailed features in classes that overlap."""
    labels = rng.choice(len(CLASS_FRACTIONS), rows, p=CLASS_FRACTIONS)
    factors = rng.normal(size=(rows, 8)) + rng.normal(size=(len(CLASS_FRACTIONS), 8))[labels]
    values = factors @ rng.normal(0, 0.3, (8, FEATURES))
    values += rng.normal(size=values.shape) * np.geomspace(0.1, 2, FEATURES)
    values[:, 0::4] = np.exp(values[:, 0::4])
    values[:, 1::4] = np.exp(values[:, 1::4] / 2 + 2).round()
    values[:, 2::8] = values[:, 2::8] > 1
    names = pl.Series("label", ["benign", "flood", "scan", "guess", "spoof", "theft"])
    return pl.DataFrame(values).with_columns(names.gather(labels))


def add_missing_values(
    frame: pl.DataFrame, scattered: bool, rng: np.random.Generator
) -> pl.DataFrame:
    """Remove from 5% of the rows of `frame` two columns or, if `scattered`, a random quarter."""
    values = frame.drop("label").to_numpy(writable=True)
    pattern = rng.random(values.shape) < 0.25 if scattered else np.arange(FEATURES) < 2
    values[(rng.random(len(values)) < 0.05)[:, None] & pattern] = np.nan
    return pl.DataFrame(values).fill_nan(None).with_columns(frame["label"])


def evaluate_default_model(table: Path) -> str:
    """Return the test accuracy and macro-F1 of the default model on `table`."""
    metrics = json.loads(
        measure_command(f"iotctl train -q {table} | iotctl evaluate -q --json").stdout
    )
    return f"{metrics['accuracy']:.4f}, {metrics['macro_f1']:.4f}"


def compare_stage(name: str, stage: str, table: Path) -> tuple[list[object], Path, Path]:
    """Time `stage` and its peer on `table`; return the row `name` and the two output paths."""
    iotctl_path, peer_path = (
        table.with_suffix(f".{stage}.{side}.parquet") for side in ("ours", "theirs")
    )
    flags = "--top 24" if stage == "mi-select" else ""
    iotctl_cost = measure_command(f"iotctl {stage} {flags} {table} -o {iotctl_path}", repeats=3)
    peer_cost = measure_command(f"python {PEERS} {stage} {table} {peer_path}")
    costs = [iotctl_cost.seconds, peer_cost.seconds, peer_cost.seconds / iotctl_cost.seconds]
    return (
        [name, *costs, round(iotctl_cost.peak_mb), round(peer_cost.peak_mb)],
        iotctl_path,
        peer_path,
    )


def compare_imputers(name: str, table: Path) -> list[object]:
    """Return the row `name`: the times on `table`, and the scores after each imputer."""
    row, iotctl_path, peer_path = compare_stage(name, "impute-knn", table)
    imported_path = peer_path.with_suffix(".imported.parquet")  # the peer writes no recipe
    measure_command(f"iotctl import {peer_path} -o {imported_path}")
    return [*row, evaluate_default_model(iotctl_path), evaluate_default_model(imported_path)]


def compare_selectors(name: str, table: Path) -> list[object]:
    """Return the row `name`: the times on `table`, and the rank correlation of the scores."""
    row, iotctl_path, peer_path = compare_stage(name, "mi-select", table)
    steps = json.loads(measure_command(f"iotctl inspect --json {iotctl_path}").stdout)["recipe"][
        "steps"
    ]
    expected = json.loads(peer_path.with_suffix(".json").read_text())
    actual = [steps[-1]["params"]["scores"][feature] for feature in expected]
    return [*row, f"{spearmanr(actual, list(expected.values())).statistic:.3f}"]


def measure_start_up(directory: Path) -> list[list[object]]:
    """Return each stage's time on 1,000 rows, written in `directory`."""
    small = directory / "small.parquet"
    rows = generate_flow_table(1000, np.random.default_rng(0))
    labels = pl.Series("label", ["benign", "flood"] * 500)
    rows.with_columns(labels, protocol=6).write_parquet(small)
    import_seconds = measure_command(
        'python -c "import typer, polars, pyarrow"', repeats=10
    ).seconds
    stages = ("filter-tcp", "split", "impute-knn", "mi-select --top 24", "balance")
    costs = [
        measure_command(f"iotctl {stage} {small} -o {directory}/out.parquet", 10)
        for stage in stages
    ]
    return [
        [s, cost.seconds, cost.seconds / import_seconds]
        for s, cost in zip(stages, costs, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=250_000)
    parser.add_argument("data_sets", nargs="*", type=Path, metavar="DATA_SET_FILE")
    arguments = parser.parse_args()
    directory = create_work_directory("prepare")
    rng = np.random.default_rng(1)
    complete = generate_flow_table(arguments.rows, rng)

    generated = {}
    for name, scattered in (("two columns missing", False), ("scattered missing values", True)):
        generated[name] = directory / f"{name.split()[0]}.parquet"
        add_missing_values(complete, scattered, rng).write_parquet(directory / "unsplit.parquet")
        measure_command(f"iotctl split {directory}/unsplit.parquet -o {generated[name]}")
    real = {
        path.name: directory / f"real-{i}.parquet" for i, path in enumerate(arguments.data_sets)
    }
    for path in arguments.data_sets:
        measure_command(
            f"iotctl import {shlex.quote(str(path))} | iotctl split -o {real[path.name]}"
        )

    costs = ["iotctl s", "scikit-learn s", "times faster", "iotctl MB", "scikit-learn MB"]
    print_table(["1,000 rows", "seconds", "times the bare imports"], measure_start_up(directory))
    print_table(
        ["mi-select", *costs, "rank correlation"],
        (compare_selectors(*named) for named in [next(iter(generated.items())), *real.items()]),
    )
    print_table(
        ["impute-knn", *costs, "accuracy, macro-F1 after iotctl", "after scikit-learn"],
        (compare_imputers(*named) for named in generated.items()),
    )


if __name__ == "__main__":
    main()
