"""Every function of the Python API, called in one process as a notebook would.

    python -m benchmarks.functions [ROWS...]

Each function takes the lazy table of an earlier one, so a cell includes the time to compute that
table's rows. The first column includes the imports.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import iotctl
from benchmarks import captures
from benchmarks.commands import generate_table
from benchmarks.harness import create_work_directory, print_table

PACKETS_PER_ROW = 7
ROWS_PER_SITE = 20_000


def measure_functions(row_count: int) -> dict[str, float]:
    """Return the seconds of each call, on inputs of about `row_count` rows."""
    directory, seconds = create_work_directory(f"functions/{row_count}"), {}

    def call(function: Callable[..., Any], *arguments: Any, note: str = "", **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds[f"`{function.__name__}` {note}".strip()] = time.perf_counter() - start
        return result

    capture = captures.build_mixed_capture(PACKETS_PER_ROW * row_count)
    call(iotctl.extract_flows, capture)
    call(iotctl.simulate_traffic, sites=max(1, row_count // ROWS_PER_SITE))
    call(iotctl.detect_attacks, "builtin", capture, output=directory / "eve.json", format="eve")
    call(iotctl.summarize_alerts, directory / "eve.json")

    frame = generate_table(row_count)
    frame.write_csv(directory / "rows.csv")
    call(iotctl.read_table, frame)
    imported = call(iotctl.import_dataset, directory / "rows.csv")
    call(iotctl.label_rows, imported, binary=True)
    call(iotctl.derive_features, imported, ["ratio=column_1/(column_2+1)"])
    call(iotctl.filter_tcp, imported)
    table = call(iotctl.split_rows, imported)
    call(iotctl.audit_table, table)
    probabilities = np.full((row_count, 2), 0.5)
    call(iotctl.add_predictions, table, "constant", probabilities, ["benign", "attack-1"])
    table = call(iotctl.impute_missing, table)
    table = call(iotctl.select_features, table, top=24)
    call(iotctl.encode_images, table)
    table = call(iotctl.balance_classes, table)
    table = call(iotctl.train_models, table)
    call(iotctl.explain_model, table)
    table = call(iotctl.train_models, table, "cnn-lstm", note="of `cnn-lstm`")
    table = call(iotctl.combine_models, table)
    call(iotctl.evaluate_model, table)
    call(iotctl.write_table, table, directory / "scored.parquet")

    model = directory / "model.pt"
    call(iotctl.export_model, table, model)
    call(call(iotctl.load_detector, model).predict, frame)
    call(iotctl.calibrate_model, model, imported, directory / "calibrated.pt", fpr=0.01)
    call(iotctl.profile_model, [model, directory / "scored.parquet"], runs=1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[1000, 500_000])
    row_counts = parser.parse_args().rows
    columns = [measure_functions(row_count) for row_count in row_counts]
    print_table(
        ["function", *(f"{row_count:,} rows" for row_count in row_counts)],
        ([name, *(column[name] for column in columns)] for name in columns[0]),
    )


if __name__ == "__main__":
    main()
