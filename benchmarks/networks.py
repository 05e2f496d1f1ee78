"""Each network beside a plain PyTorch loop with its paper's settings: time to the same score.

    python -m benchmarks.networks [--rows N] [--image-rows N] [-m NAME]... [DATA_SET_FILE]

iotctl is given 1, 2, 4... epochs until its validation macro-F1 is the plain loop's or better.
"""

import argparse
import json
from pathlib import Path
from shlex import quote

from benchmarks.harness import measure_command, print_table
from benchmarks.models import import_data_sets
from iotctl.models.registry import MODELS

NETWORKS = [name for name, spec in MODELS.items() if spec.is_tabular_network]


def compare_time_to_score(model: str, table: Path, rows: int) -> list[object]:
    """Return the time of `model` to reach the plain loop's score on `rows` rows of `table`."""
    split, scored = table.with_name("sample.parquet"), table.with_name("scored.parquet")
    measure_command(
        f"iotctl import -q {quote(str(table))} --sample {rows} | iotctl split -q -o {split}"
    )
    peer_cost = measure_command(f"python -m benchmarks.model_peers {model} {split}")
    target_score = float(peer_cost.stdout)
    for epochs in (1, 2, 4, 8, 16, 32):
        iotctl_cost = measure_command(
            f"iotctl train -q {split} -m {model} --epochs {epochs} -o {scored}"
        )
        recipe = json.loads(measure_command(f"iotctl inspect --json {scored}").stdout)["recipe"]
        if (score := recipe["steps"][-1]["params"]["valid_macro_f1"]) >= target_score:
            break
    ratio = (
        f"{peer_cost.seconds / iotctl_cost.seconds:.1f}x"
        if score >= target_score
        else "not reached"
    )
    return [
        model,
        rows,
        f"{target_score:.3f}",
        peer_cost.seconds,
        epochs,
        f"{score:.3f}",
        iotctl_cost.seconds,
        ratio,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--image-rows", type=int, default=500)
    parser.add_argument("-m", dest="models", action="append")
    parser.add_argument("data_set", nargs="?", type=Path)
    options = parser.parse_args()
    _, table = next(import_data_sets([options.data_set] if options.data_set else []))
    print_table(
        ["model", "rows", "plain F1", "plain s", "epochs", "iotctl F1", "iotctl s", "ratio"],
        (
            compare_time_to_score(
                m,
                table,
                options.image_rows if MODELS[m].uses_images else options.rows,
            )
            for m in options.models or [*NETWORKS, "efficientnet-cbam"]
        ),
    )


if __name__ == "__main__":
    main()
