"""The default model and the papers' networks beside LightGBM, on the same split.

    python -m benchmarks.models [--seeds N] [-m NAME]... [DATA_SET_FILE...]

Without files it uses a generated table, which shows speed but says little about quality.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from statistics import mean

import numpy as np

from benchmarks.harness import create_work_directory, measure_command, print_table
from benchmarks.prepare import generate_flow_table


def import_data_sets(data_sets: list[Path]) -> Iterator[tuple[str, Path]]:
    """Import each of `data_sets`, or a generated table if there is none; yield names and paths."""
    directory = create_work_directory("models")
    if not data_sets:
        generate_flow_table(100_000, np.random.default_rng(0)).write_parquet(
            directory / "generated.parquet"
        )
    for path in data_sets or [directory / "generated.parquet"]:
        table = directory / f"{path.stem}.imported.parquet"
        measure_command(f"iotctl import -q {quote(str(path))} -o {quote(str(table))}")
        yield path.name, table


def compare_models(name: str, table: Path, models: list[str], seeds: int) -> Iterator[list[object]]:
    """Yield the score and time of LightGBM and each of `models` on `table`, over `seeds` splits."""
    splits = [table.with_name(f"split-{seed}.parquet") for seed in range(seeds)]
    for seed, split in enumerate(splits):
        measure_command(f"iotctl split -q {quote(str(table))} --seed {seed} -o {split}")
    scored = table.with_name("scored.parquet")
    for model in ["lightgbm", *models]:
        costs, scores = [], []
        for seed, split in enumerate(splits):
            line = f"iotctl train -q {split} -m {model} --seed {seed} -o {scored}"
            if model == "lightgbm":
                line = f"python -m benchmarks.model_peers lightgbm {split} {scored}"
            costs.append(measure_command(line))
            scores.append(
                json.loads(measure_command(f"iotctl evaluate --json {scored}").stdout)["macro_f1"]
            )
        by_seed = ", ".join(f"{score:.3f}" for score in scores)
        yield [name, model, f"{mean(scores):.3f}", by_seed, mean(cost.seconds for cost in costs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("-m", dest="models", action="append")
    parser.add_argument("data_sets", nargs="*", type=Path)
    options = parser.parse_args()
    models = options.models or ["gbdt", "cnn-lstm", "abcnn", "attention-cnn-lstm"]
    rows = (
        row
        for name, table in import_data_sets(options.data_sets)
        for row in compare_models(name, table, models, options.seeds)
    )
    print_table(["table", "model", "test macro-F1", "by seed", "seconds"], rows)


if __name__ == "__main__":
    main()
