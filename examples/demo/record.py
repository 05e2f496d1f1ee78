"""Record the demo's two captures and their rules again.

    sudo python examples/demo/record.py examples/demo

Takes about three minutes. README.md, beside this file, lists the programs that it needs.
"""

import csv
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import Scenario, open_lab

SCENARIOS = {
    "train": Scenario(
        network="192.168.50",
        seed=1,
        benign_s=70,
        pause_s=15,
        client_rate=3.5,
        scan_ports=400,
        scan_rate=120,
        flood_packets=1000,
        flood_rate=400,
        udp_bytes=320,
        guesses=450,
        guess_rate=25,
    ),
    "detect": Scenario(
        network="10.20.7",
        seed=2,
        benign_s=75,
        pause_s=15,
        client_rate=3,
        scan_ports=300,
        scan_rate=200,
        flood_packets=900,
        flood_rate=250,
        udp_bytes=480,
        guesses=350,
        guess_rate=18,
    ),
}


def record_scenario(scenario: Scenario, target: Path) -> None:
    """Run `scenario`, and write the bridge's packets to `target` with zstd compression."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        capture = Path(temporary_directory, "run.pcap")
        with open_lab(scenario) as lab:
            lab.start_capture("-w", str(capture))
            lab.run_scenario()
        subprocess.run(["zstd", "-19", "-q", "-f", capture, "-o", target], check=True)


def main(directory: Path) -> None:
    """Record both scenarios concurrently, each in its own network, into `directory`."""
    with ThreadPoolExecutor() as pool:
        targets = [directory / f"{name}.pcap.zst" for name in SCENARIOS]
        list(pool.map(record_scenario, SCENARIOS.values(), targets))
    with (directory / "rules.csv").open("w", newline="") as file:
        rules = csv.writer(file, lineterminator="\n")
        rules.writerow(["label", "src_ip", "protocol"])
        for scenario in SCENARIOS.values():
            rules.writerows(scenario.list_rules())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
