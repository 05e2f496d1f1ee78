"""Scoring speed on one core: boosted trees beside XGBoost, and int8 files beside float files.

    python -m benchmarks.scoring [-m NAME]... [DATA_SET_FILE...]

Without files it uses a generated table. The networks are trained on the first table only.
Times are CPU times, and the scored rows are test rows.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import xgboost

import iotctl
from benchmarks.harness import create_work_directory, print_table
from benchmarks.models import import_data_sets
from iotctl.inference.detector import Detector
from iotctl.models.base import FittedModel
from iotctl.models.trees.boosting import load_tree_model
from iotctl.models.trees.xgboost_format import format_trees
from iotctl.table.matrix import Floats, read_matrix
from iotctl.table.roles import TEST
from iotctl.table.table import Table

SUFFIXES = (".pt", ".onnx")
TREE_ROWS, NETWORK_ROWS = 16_384, 256
NETWORK_TRAINING_ROWS = 2000
MIN_REPEATS, MIN_SECONDS = 3, 1.0

type Scorer = Callable[[Floats], Floats]


def measure_seconds(scorers: Mapping[str, Scorer], matrix: Floats) -> dict[str, float]:
    """Return the least CPU time of each of `scorers` for `matrix`. They run in turn."""
    samples: dict[str, list[float]] = {name: [] for name in scorers}
    end, repeat_count = time.process_time() + MIN_SECONDS, 0
    while repeat_count < MIN_REPEATS or time.process_time() < end:
        for name, score in scorers.items():
            start = time.process_time()
            score(matrix)
            samples[name].append(time.process_time() - start)
        repeat_count += 1
    return {name: min(seconds) for name, seconds in samples.items()}


def export_file(table: Table, name: str, keep_float: bool = False) -> Path:
    """Export `table` to the work file `name`, without quantization if `keep_float` is set."""
    path = create_work_directory("scoring") / name
    iotctl.export_model(table, path, float=keep_float)
    return path


def load_graph(path: Path) -> Scorer:
    """Return the graph of the file at `path` alone, as a program without iotctl runs it."""
    manifest = replace(Detector.load(path).manifest, tree_arrays={})
    return Detector.from_bytes(path.read_bytes(), path.name, 1, manifest).run_graph


def load_xgboost(table: Table) -> Scorer:
    """Return XGBoost's `inplace_predict` for the trees of the final model of `table`."""
    step = table.recipe.final_model
    trees = load_tree_model(FittedModel(step.params, step.arrays)).trees
    document = format_trees(trees, step.arrays["leaf_hessians"], len(step.inputs))
    booster = xgboost.Booster({"verbosity": 0}, model_file=bytearray(document))
    booster.set_param("nthread", 1)
    return booster.inplace_predict


def read_test_rows(table: Table, row_count: int) -> Floats:
    """Return `row_count` test rows as the input of the final model of `table`, with repeats."""
    step = table.recipe.final_model
    sample = table.select_split(TEST).sample(row_count, seed=0)
    matrix = read_matrix(sample, step.inputs, step.params["vocabulary"])
    return matrix[np.arange(row_count) % len(matrix)]


def compare_tree_scorers(name: str, path: Path) -> Iterator[list[object]]:
    """Yield the speed of each scorer of the default model of the table at `path`, named `name`."""
    table = iotctl.train_models(path)
    scorers, sizes = {"XGBoost": load_xgboost(table)}, {"XGBoost": ""}
    for file in (export_file(table, f"trees{suffix}") for suffix in SUFFIXES):
        labels = f"{file.suffix} in detect", f"{file.suffix} alone"
        scorers |= zip(labels, (Detector.load(file, 1).run_graph, load_graph(file)), strict=True)
        sizes |= dict.fromkeys(labels, f"{file.stat().st_size / 1e3:,.0f}")
    matrix = read_test_rows(table, TREE_ROWS)
    batch_seconds, row_seconds = (measure_seconds(scorers, m) for m in (matrix, matrix[:1]))
    for label, seconds in batch_seconds.items():
        speedup = batch_seconds["XGBoost"] / seconds
        rate = f"{TREE_ROWS / seconds:,.0f}"
        yield [name, label, rate, speedup, row_seconds[label] * 1e3, sizes[label]]


def compare_precisions(path: Path, model: str) -> Iterator[list[object]]:
    """Yield the int8 and the float times of `model`, trained on rows of the table at `path`."""
    rows = iotctl.read_table(path).sample(NETWORK_TRAINING_ROWS, seed=0)
    table = iotctl.train_models(rows, model, epochs=3)
    matrix = read_test_rows(table, NETWORK_ROWS)
    for suffix in SUFFIXES:
        files = {
            name: export_file(table, name + suffix, name == "float") for name in ("int8", "float")
        }
        scorers = {name: load_graph(file) for name, file in files.items()}
        timings = [measure_seconds(scorers, batch) for batch in (matrix[:1], matrix)]
        milliseconds = [f"{seconds[name] * 1e3:.3f}" for seconds in timings for name in files]
        sizes = [f"{file.stat().st_size / 1e3:,.0f}" for file in files.values()]
        yield [model, suffix, *milliseconds, *sizes]


def main() -> None:
    """Print the table for trees, and the table for int8."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", dest="models", action="append")
    parser.add_argument("data_sets", nargs="*", type=Path)
    options = parser.parse_args()
    tables = list(import_data_sets(options.data_sets))
    print_table(
        ["table", "scorer", "rows per second", "times XGBoost", "ms for 1 row", "file, kB"],
        (row for name, path in tables for row in compare_tree_scorers(name, path)),
    )
    quantities = "ms for 1 row", f"ms for {NETWORK_ROWS} rows", "kB"
    models = options.models or ["mlp", "cnn-lstm", "attention-cnn-lstm", "efficientnet-cbam"]
    print_table(
        ["model", "file", *(f"{p}, {q}" for q in quantities for p in ("int8", "float"))],
        (row for model in models for row in compare_precisions(tables[0][1], model)),
    )


if __name__ == "__main__":
    main()
