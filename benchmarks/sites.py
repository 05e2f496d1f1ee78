"""Detection on networks that no model has seen: python -m benchmarks.sites DIRECTORY

DIRECTORY holds rules.csv and one directory of captures for each site. Flows that the rules label
`ignore` are left out. docs/detector.md defines the metrics.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from shlex import quote

import polars as pl

import iotctl
from benchmarks.harness import create_work_directory, measure_command, print_table
from iotctl.capture.reader import CaptureReader
from iotctl.simulation.frames import Frames
from iotctl.simulation.pcap import PcapWriter

VOLUMETRIC = ("scan", "flood", "amplification", "slow-dos", "bruteforce")
LOW_VOLUME = ("arp-spoof", "tunnel")
MIN_FLOWS_FOR_RECALL = 100
MAX_IDLE_SECONDS = 3600  # a longer pause between benign flows is not observed time
MIN_OWN_MODEL_HOURS = 2
ENDPOINTS = ("src_ip", "src_port", "dst_ip", "dst_port")
HEADER = (
    *("Model", "Recall", "False positive rate", "Volumetric episodes", "ARP and tunnel episodes"),
    *("False alerts", "False alerts a day", "Right class"),
)
# The leak-free pipes of examples/papers/Makefile, with one backbone and three members.
PAPER_PIPES = {
    "gbdt": "train",
    "abcnn": "mi-select | train -m abcnn",
    "meta-learner": "mi-select --top 10 | train -m rnn --classes flood | "
    "train -m lstm --classes scan | train -m cnn --classes amplification | ensemble --method stack",
    "fog-cnn-lstm": "train -m cnn-lstm",
    "attention-cnn-lstm": "label --binary | filter-tcp | train -m attention-cnn-lstm | "
    "explain --top 7 | train -m attention-cnn-lstm",
    "tl-cbam-el": "mi-select --top 10 | balance -k 2 --to 2000 | imagify | "
    "train -m efficientnet-cbam --epochs 3",
}

is_benign = pl.col("label") == "benign"
is_flagged = (pl.col("prediction") != "benign").fill_null(False)


@dataclass(frozen=True)
class Detections:
    """Labelled `flows` with their predictions, and `alerts` with their example flows' labels."""

    flows: pl.DataFrame
    alerts: pl.DataFrame

    def list_episodes(self) -> pl.DataFrame:
        """Return each attack class of each capture, and whether an alert `is_detected` it."""
        keys = ["capture", "label"]
        detected = self.alerts.select(*keys, is_detected=True).unique()
        episodes = self.flows.filter(pl.col("label").is_in(VOLUMETRIC + LOW_VOLUME)).select(keys)
        return episodes.unique().join(detected, keys, "left").fill_null(False).sort(keys)

    def compute_observed_days(self) -> float:
        """Return the time that the captures' benign flows cover."""
        pauses = pl.col("timestamp").diff().over("capture").dt.total_seconds(fractional=True)
        benign = self.flows.filter(is_benign).sort("timestamp")
        return benign.select(pauses.filter(pauses <= MAX_IDLE_SECONDS).sum()).item() / 86_400

    def format_metrics(self) -> list[str]:
        """Return the values for the columns of `HEADER` after the first."""
        attacks = self.flows.filter(pl.col("label").is_in(VOLUMETRIC))
        pairs = attacks.group_by("site", "label").agg(is_flagged.mean(), pl.len())
        recall = pairs.filter(pl.col("len") >= MIN_FLOWS_FOR_RECALL)["prediction"].mean()
        episodes = self.list_episodes()
        detected = [
            episodes.filter(pl.col("label").is_in(classes))["is_detected"]
            for classes in (VOLUMETRIC, LOW_VOLUME)
        ]
        false_alert_count = len(self.alerts.filter(is_benign))
        true_alerts = self.alerts.filter(~is_benign)
        return [
            f"{recall or 0:.1%}",
            f"{self.flows.filter(is_benign).select(is_flagged.mean()).item():.3%}",
            *(f"{flags.sum()} of {len(flags)}" for flags in detected),
            str(false_alert_count),
            f"{false_alert_count / self.compute_observed_days():.1f}",
            f"{(true_alerts['label'] == true_alerts['category']).mean() or 0:.1%}",
        ]


def find_example_label(flows: pl.DataFrame, event: dict) -> str:
    """Return the label of the example flow of the EVE `event`, among the flagged `flows`."""
    metadata = event["alert"]["metadata"]
    start = datetime.fromisoformat(metadata["example_start"][0])
    ends = [event.get(key, 0) for key in ("src_ip", "src_port", "dest_ip", "dest_port")]
    ends = [str(value) for value in metadata.get("inner_flow", ends)[:4]]
    # The event names the attacker first, so its source may be the flow's destination.
    candidates = flows.filter(timestamp=start, capture=event["pcap_filename"])
    for *endpoints, label in candidates.select(pl.col(*ENDPOINTS, "label").cast(pl.String)).rows():
        if endpoints in (ends, ends[2:] + ends[:2]):
            return label
    raise LookupError(f"no flow matches the alert {event}")


def run_detection(model: str, captures: Sequence[Path], rules: Path | None) -> Detections:
    """Apply `model` to `captures`. Without `rules`, all flows are benign."""
    scored = iotctl.detect_attacks(model, captures).table
    labelled = iotctl.label_rows(scored, rules=rules) if rules else scored
    columns = ["timestamp", "capture", *ENDPOINTS, "prediction", "score", *["label"] * bool(rules)]
    flows = labelled.read(columns).with_columns(site=pl.col("capture").str.split("/").list[-2])
    if not rules:
        flows = flows.with_columns(label=pl.lit("benign"))
    flagged = flows.filter(is_flagged)
    alerts = pl.DataFrame(
        [
            (event["pcap_filename"], event["alert"]["category"], find_example_label(flagged, event))
            for event in iotctl.detect_attacks(model, captures, format="eve").alerts
        ],
        dict.fromkeys(("capture", "category", "label"), pl.String),
        orient="row",
    )
    is_scored = pl.col("label") != "ignore"
    return Detections(flows.filter(is_scored), alerts.filter(is_scored))


def list_site_rows(detections: Detections) -> Iterator[list[object]]:
    """Yield each site's false positives, false alerts, missed episodes and misnamed classes."""
    episodes = detections.list_episodes()
    for (site,), flows in detections.flows.sort("site").group_by("site", maintain_order=True):
        in_site = pl.col("capture").is_in(flows["capture"].unique().implode())
        alerts, benign = detections.alerts.filter(in_site), flows.filter(is_benign)
        recalls = flows.filter(~is_benign).group_by("label").agg(is_flagged.mean()).sort("label")
        misnamed = alerts.filter(~is_benign, pl.col("label") != pl.col("category"))
        yield [
            site,
            f"{len(benign.filter(is_flagged))} of {len(benign):,}",
            ", ".join(f"{label} {recall:.1%}" for label, recall in recalls.rows()),
            ", ".join(alerts.filter(is_benign)["category"]),
            ", ".join(episodes.filter(in_site, ~pl.col("is_detected"))["label"]),
            ", ".join(f"{label} as {category}" for _, category, label in misnamed.rows()),
        ]


def split_capture(capture: Path, time_us: int, earlier: Path, later: Path) -> None:
    """Write the packets of `capture` before `time_us` to `earlier`, and the rest to `later`."""
    with earlier.open("wb") as first, later.open("wb") as second, CaptureReader(capture) as reader:
        writers = PcapWriter(first), PcapWriter(second)
        for chunk in reader:
            is_earlier = chunk.frames["time"] < time_us
            for writer, mask in zip(writers, (is_earlier, ~is_earlier), strict=True):
                writer.write_frames(Frames(chunk.data, chunk.frames[mask]))


def list_own_model_rows(builtin: Detections, source: Path) -> Iterator[list[object]]:
    """Train a model on the first half of each site's long benign captures, and test it.

    It is tested for false alerts on the second half, and for episodes on all sites in `source`.
    """
    hours = (pl.col("timestamp").max() - pl.col("timestamp").min()).dt.total_seconds() / 3600
    middle = pl.col("timestamp").dt.epoch("us").median().cast(pl.Int64)
    captures = builtin.flows.group_by("site", "capture").agg(is_benign.all(), middle, hours=hours)
    captures = captures.filter("label", pl.col("hours") >= MIN_OWN_MODEL_HOURS).sort("capture")
    for (site,), rows in captures.group_by("site", maintain_order=True):
        earlier, later = (
            create_work_directory(f"sites/{site}/{part}") for part in ("earlier", "later")
        )
        for index, (capture, time_us) in enumerate(rows.select("capture", "timestamp").rows()):
            split_capture(Path(capture), time_us, *(d / f"{index}.pcap" for d in (earlier, later)))
        model = str(earlier.parent / "site.onnx")
        simulate = f"iotctl simulate {quote(str(earlier))}"
        cost = measure_command(f"{simulate} | iotctl train | iotctl export -o {quote(model)}")
        later_traffic = run_detection(model, [later], None)
        episodes = run_detection(model, [source], source / "rules.csv").list_episodes()
        lost = episodes["is_detected"] < builtin.list_episodes()["is_detected"]
        yield [
            site,
            f"{rows['hours'].sum():.1f}",
            f"{len(later_traffic.flows.filter(is_flagged))} of {len(later_traffic.flows):,}",
            len(later_traffic.alerts),
            f"{episodes['is_detected'].sum()} of {len(episodes)}",
            ", ".join(Path(name).name for name in episodes.filter(lost)["capture"]) or "none",
            f"{cost.seconds:.0f} ({cost.cpu_seconds:.0f} CPU)",
        ]


def list_paper_rows(source: Path, site_count: int) -> Iterator[list[object]]:
    """Train each of `PAPER_PIPES` on `site_count` simulated sites, and test it on `source`."""
    directory = create_work_directory("sites/papers")
    table = quote(str(directory / "simulated.parquet"))
    measure_command(f"iotctl simulate --sites {site_count} -o {table}")
    for name, stages in PAPER_PIPES.items():
        model = str(directory / f"{name}.pt")
        pipe = f"iotctl {stages}".replace("| ", "| iotctl ")
        measure_command(f"cat {table} | {pipe} | iotctl export -o {quote(model)}")
        yield [name, *run_detection(model, [source], source / "rules.csv").format_metrics()]


def main() -> None:
    """Print the tables that the arguments select."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="builtin", help="the model to test")
    parser.add_argument("--own-models", action="store_true", help="also test sites' own models")
    parser.add_argument(
        "--papers", type=int, metavar="SITES", help="also test the papers' models, on this size"
    )
    arguments = parser.parse_args()
    source = arguments.directory.resolve()
    detections = run_detection(arguments.model, [source], source / "rules.csv")
    print_table(HEADER, [[arguments.model, *detections.format_metrics()]])
    print_table(
        ("Site", "False positives", "Attack flows flagged", "False alerts", "Missed", "Misnamed"),
        list_site_rows(detections),
    )
    if arguments.own_models:
        header = ("Site", "Hours", "Later false positives", "Later false alerts", "Episodes")
        print_table((*header, "Lost episodes", "Seconds"), list_own_model_rows(detections, source))
    if arguments.papers:
        print_table(HEADER, list_paper_rows(source, arguments.papers))


if __name__ == "__main__":
    main()
