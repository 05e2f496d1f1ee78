"""Two local jobs beside one, for each command that takes --jobs."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import captures
from benchmarks.harness import create_work_directory, measure_command, print_table
from benchmarks.import_csv import build_csv_file
from benchmarks.prepare import generate_flow_table


def copy_input(original: Path, name: str, count: int) -> Path:
    """Return the directory `name` with `count` copies of `original`, one in each subdirectory."""
    for index in range(count):
        copy = create_work_directory(f"jobs/{name}/{index}") / original.name
        if not copy.exists():
            shutil.copy(original, copy)  # a link would be read only once
    return create_work_directory(f"jobs/{name}")


def compare_job_counts() -> Iterator[list[object]]:
    """Yield each command's time with one job and with two."""
    directory, demo = create_work_directory("jobs"), captures.DEMO
    generate_flow_table(100_000, np.random.default_rng(0)).write_parquet(directory / "rows.parquet")
    measure_command(
        f"iotctl extract {demo}/train.pcap.zst | iotctl label --rules {demo}/rules.csv | "
        f"iotctl train | iotctl export -o {directory}/model.onnx"
    )
    packets = copy_input(captures.build_mixed_capture(2_000_000), "packets", 8)
    tables = copy_input(build_csv_file(200, False), "tables", 8)
    networks = "-m rnn -m gru -m cnn -m abcnn"
    lines = {
        "extract, 8 captures of 2 M packets": f"extract {packets}",
        "import, 8 files of 200 MB": f"import {tables}",
        "detect, 8 captures of 2 M packets": f"detect {directory}/model.onnx {packets}",
        "train, 4 networks on 100,000 rows": f"train {directory}/rows.parquet {networks}",
    }
    for name, line in lines.items():
        fresh = f"rm -rf {directory}/out; iotctl {line} -o {directory}/out/"
        one, two = (measure_command(f"{fresh} --jobs {jobs}") for jobs in (1, 2))
        yield [
            name,
            one.seconds,
            one.cpu_seconds / one.seconds,
            two.seconds,
            one.seconds / two.seconds,
        ]


if __name__ == "__main__":
    print_table(["work", "one job s", "cores it uses", "two jobs s", "gain"], compare_job_counts())
