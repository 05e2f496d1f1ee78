"""The README's pipe beside a straightforward script that does the same job, on 2 M packets."""

import argparse
import csv
import json
from pathlib import Path

from benchmarks import captures
from benchmarks.harness import create_work_directory, measure_command, print_table

COPIES = 256


def write_shifted_rules(path: Path) -> None:
    """Write to `path` the demo's rules, for every copy of its hosts in the mixed capture."""
    with (captures.DEMO / "rules.csv").open() as source, path.open("w") as shifted:
        header, *rules = csv.reader(source)
        writer = csv.writer(shifted)
        writer.writerow(header)
        for copy in range(COPIES):
            for label, address, protocol in rules:
                first, second, rest = address.split(".", 2)
                writer.writerow([label, f"{first}.{int(second) ^ copy}.{rest}", protocol])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packets", type=int, default=2_000_000)
    capture, directory = (
        captures.build_mixed_capture(parser.parse_args().packets),
        create_work_directory("pipeline"),
    )
    write_shifted_rules(rules := directory / "rules.csv")
    iotctl_cost = measure_command(
        f"iotctl extract {capture} | iotctl label --rules {rules} | iotctl filter-tcp | "
        "iotctl impute-knn | iotctl mi-select --top 24 | iotctl balance | "
        "iotctl train -m cnn-lstm -m gbdt | iotctl ensemble | "
        f"iotctl evaluate --report {directory}/scores.json | iotctl export -o {directory}/model.pt",
        repeats=2,
    )
    score = json.loads((directory / "scores.json").read_text())["macro_f1"]
    peer_cost = measure_command(f"python -m benchmarks.pipeline_peer {capture} {rules} {directory}")
    print_table(
        ["", "seconds", "peak MB", "test macro-F1", "times as long"],
        [
            [
                name,
                cost.seconds,
                round(cost.peak_mb),
                f"{f1:.4f}",
                cost.seconds / iotctl_cost.seconds,
            ]
            for name, cost, f1 in (
                ("iotctl", iotctl_cost, score),
                ("script", peer_cost, float(peer_cost.stdout)),
            )
        ],
    )


if __name__ == "__main__":
    main()
