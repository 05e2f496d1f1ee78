"""Time `extract`, file to Parquet, beside NFStream and nfpcapd: python -m benchmarks.extract"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

import polars as pl

from benchmarks import captures
from benchmarks.harness import Cost, create_work_directory, measure_command, print_table

NFSTREAM_PROGRAM = (
    "import sys, nfstream; nfstream.NFStreamer(sys.argv[1], statistical_analysis=True, "
    "n_dissections=0).to_csv(sys.argv[2])"
)
HEADER = (
    *("Input", "Flows", "iotctl s", "CPU s", "Peak MB"),
    *("NFStream s", "NFStream / iotctl", "nfpcapd s", "nfpcapd / iotctl"),
)


def measure_extract(capture: Path, repeats: int = 3) -> tuple[Cost, int]:
    """Return the best of `repeats` runs of `extract` on `capture`, and the number of flows."""
    output = create_work_directory("extract") / "flows.parquet"
    line = f"iotctl extract -q {quote(str(capture))} -o {quote(str(output))}"
    cost = measure_command(line, repeats)
    flow_count = pl.scan_parquet(output).select(pl.len()).collect().item()
    output.unlink()
    return cost, flow_count


def measure_nfstream(capture: Path) -> Cost:
    """Return the cost of NFStream on `capture`. It pins its own processes, so it has all cores."""
    output = create_work_directory("extract") / "nfstream.csv"
    arguments = " ".join(quote(str(part)) for part in (NFSTREAM_PROGRAM, capture, output))
    cost = measure_command(f"python -c {arguments}")
    output.unlink()
    return cost


def measure_nfpcapd(capture: Path) -> Cost | None:
    """Return the best of three runs of nfpcapd on `capture`, or None if it is not installed."""
    if not shutil.which("nfpcapd"):
        return None
    costs = []
    for _ in range(3):
        directory = create_work_directory("extract/nfpcapd")
        costs.append(
            measure_command(f"nfpcapd -r {quote(str(capture))} -w {quote(str(directory))}")
        )
        shutil.rmtree(directory)
    return min(costs, key=lambda cost: cost.seconds)


def compare_with_peers(name: str, capture: Path, *peers: str) -> list[object]:
    """Return the table row `name` for `capture`, with the times of the named `peers`."""
    cost, flow_count = measure_extract(capture, repeats=3 if peers else 1)
    row = [name, f"{flow_count:,}", cost.seconds, cost.cpu_seconds, round(cost.peak_mb)]
    for peer, measure_peer in (("nfstream", measure_nfstream), ("nfpcapd", measure_nfpcapd)):
        peer_cost = measure_peer(capture) if peer in peers else None
        row += [peer_cost.seconds, peer_cost.seconds / cost.seconds] if peer_cost else ["", ""]
    return row


def measure_inputs(source: Path, quick: bool, large: bool) -> Iterator[list[object]]:
    """Yield a row for each input made from `source`; `quick` and `large` select the sizes."""
    measure_extract(captures.DEMO / "train.pcap.zst", repeats=1)  # compiles the kernel if needed
    mixed = captures.build_mixed_capture(2_000_000, source)
    yield compare_with_peers("2 M mixed packets", mixed, "nfstream", "nfpcapd")
    yield compare_with_peers("SYN flood", captures.build_syn_flood(1_000_000), "nfpcapd")
    if not quick:
        mixed = captures.build_mixed_capture(10_000_000, source)
        yield compare_with_peers("10 M mixed packets", mixed, "nfstream", "nfpcapd")
    if large:
        mixed = captures.build_mixed_capture(100_000_000, source)
        yield compare_with_peers("100 M mixed packets", mixed)
        yield compare_with_peers("SYN flood", captures.build_syn_flood(10_000_000))


def main() -> None:
    """Parse the arguments and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=captures.DEMO, help="captures to repeat")
    parser.add_argument("--quick", action="store_true", help="leave out the slow inputs")
    parser.add_argument("--large", action="store_true", help="add inputs ten times larger (20 GB)")
    arguments = parser.parse_args()
    print_table(HEADER, measure_inputs(arguments.source, arguments.quick, arguments.large))


if __name__ == "__main__":
    main()
