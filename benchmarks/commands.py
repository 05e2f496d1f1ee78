"""Every command, by file and by pipe, on inputs of very different shapes.

    python -m benchmarks.commands [--once] [SHAPE...]

A cell is seconds by file / seconds by pipe, then the larger peak memory in MB.
"""

import argparse
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import captures
from benchmarks.harness import create_work_directory, measure_command, print_table


def generate_table(rows: int, features: int = 30, classes: int = 5) -> pl.DataFrame:
    """Return `rows` labelled rows with `features` log-normal features and `classes` classes."""
    rng = np.random.default_rng(rows + features + classes)
    labels = rng.integers(classes, size=rows) * (rng.random(rows) < 0.6)
    centres = rng.normal(size=(classes, features)) * (np.arange(features) < 12) * 1.5
    values = np.exp(centres[labels] + rng.normal(size=(rows, features))).round(2)
    values[rng.random(rows) < 0.01, 0] = np.nan
    names = pl.Series("label", ["benign", *(f"attack-{i}" for i in range(1, classes))])
    protocol = pl.Series("protocol", rng.choice([6, 17], rows))
    return pl.DataFrame(values).with_columns(protocol, names.gather(labels))


def generate_long_text_table(rows: int) -> pl.DataFrame:
    """Return `rows` rows that also have a text feature of 1.5 kB."""
    phrases = pl.Series("agent", [f"{index} " * 500 for index in range(100)])
    return generate_table(rows).with_columns(phrases.sample(rows, with_replacement=True, seed=0))


TABLES: dict[str, Callable[[], pl.DataFrame]] = {
    "small": lambda: generate_table(1000),
    "tall": lambda: generate_table(2_000_000),
    "wide": lambda: generate_table(5000, features=1000),
    "long-text": lambda: generate_long_text_table(50_000),
    "many-classes": lambda: generate_table(30_000, classes=100),
}
# Each stage's flags, input and output.
STAGES = [
    ("import", "rows.csv", "imported"),
    ("label --binary", "imported", "other"),
    ("derive --column 'ratio=column_1/(column_2+1)'", "imported", "other"),
    ("filter-tcp", "imported", "other"),
    ("split", "imported", "split"),
    ("audit", "split", "other"),
    ("impute-knn", "split", "imputed"),
    ("mi-select --top 24", "imputed", "selected"),
    ("balance", "selected", "balanced"),
    ("imagify", "selected", "other"),
    ("train", "balanced", "trees"),
    ("train -m cnn-lstm", "trees", "both"),
    ("ensemble", "both", "ensemble"),
    ("explain", "trees", "other"),
    ("evaluate", "ensemble", "other"),
    ("profile-edge --runs 1", "trees", "other"),
    ("export", "ensemble", "model.pt"),
    ("calibrate model.pt --fpr 0.01", "imported", "other"),
    ("detect model.pt", "imported", "other"),
    ("inspect", "ensemble", None),
]


def measure_stage(
    directory: Path, stage: str, source: Path | str, target: str | None, once: bool
) -> str:
    """Time `stage` from `source` to `target` in `directory`; by pipe too unless `once`."""
    lines = [f"iotctl {stage} {source} {f'-o {target}' if target else ''}"]
    if not once:
        lines.append(f"cat {source} | iotctl {stage} - | cat > /dev/null")
    costs = [measure_command(f"cd {directory} && {line}") for line in lines]
    seconds = " / ".join(f"{cost.seconds:.2f}" for cost in costs)
    return f"{seconds}, {max(cost.peak_mb for cost in costs):.0f}"


def measure_table_commands(shapes: list[str], once: bool) -> Iterator[list[object]]:
    """Yield a row for each stage, with a cell for each of `shapes`."""
    directories = [create_work_directory(f"commands/{shape}") for shape in shapes]
    for shape, directory in zip(shapes, directories, strict=True):
        TABLES[shape]().write_csv(directory / "rows.csv")
    for stage, source, target in STAGES:
        yield [
            stage,
            *(measure_stage(directory, stage, source, target, once) for directory in directories),
        ]


def build_ipv6_capture(packets: int) -> Path:
    """Return a capture of `packets` IPv6 UDP datagrams, ten to a flow, from distinct addresses."""
    frame = bytes(12) + struct.pack(">HIHBB", 0x86DD, 6 << 28, 8, 17, 64) + b"\x20\x01" * 16
    frame += struct.pack(">HHHH", 5683, 5683, 8, 0)
    record = np.frombuffer(struct.pack("<8xII", len(frame), len(frame)) + frame, np.uint8)
    rows, numbers = np.tile(record, (packets, 1)), np.arange(packets)
    timestamps = np.stack([captures.START_S + numbers // 10_000, numbers % 10_000 * 100], axis=1)
    rows[:, :8] = timestamps.astype("<u4").view(np.uint8)
    rows[:, 50:54] = (numbers // 10).astype(">u4").view(np.uint8).reshape(-1, 4)
    path = create_work_directory("commands") / "ipv6.pcap"
    path.write_bytes(captures.FILE_HEADER + rows.tobytes())
    return path


def measure_small_inputs(once: bool) -> Iterator[list[object]]:
    """Yield the times of `extract` on unusual inputs, and of start-up."""
    directory = create_work_directory("commands")
    for name, source in {
        "1,000 packets": captures.build_mixed_capture(1000),
        "2 M IPv6 packets": build_ipv6_capture(2_000_000),
        "2,000 small captures": captures.build_small_captures(2000),
    }.items():
        yield [
            f"extract, {name}",
            measure_stage(directory, "extract", source, "other", once or source.is_dir()),
        ]
    small = create_work_directory("commands/small") / "imported"
    for line in (
        "python -c 'import typer, rich'",
        "iotctl --help",
        "iotctl train --help",
        "python -c 'import typer, polars, pyarrow'",
        *(f"iotctl {stage} {small} -o {directory}/other" for stage in ("label --binary", "split")),
    ):
        yield [line.partition(f" {small}")[0], f"{measure_command(line, repeats=10).seconds:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--once", action="store_true", help="by file only")
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(TABLES))
    options = parser.parse_args()
    shapes = options.shapes or list(TABLES)
    print_table(["command", *shapes], measure_table_commands(shapes, options.once))
    if "small" in shapes:
        print_table(["work", "seconds"], measure_small_inputs(options.once))


if __name__ == "__main__":
    main()
