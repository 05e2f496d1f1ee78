"""The built-in model: its origin, and its alerts on traffic that it was not trained on."""

import json
import subprocess
import sys

import polars as pl
import pytest

import iotctl
from iotctl.api.simulation import ATTACK_CLASSES
from iotctl.inference.model_path import BUILTIN_PATH
from iotctl.simulation.features import PORTABLE_FEATURES
from tests.conftest import DEMO
from tests.packets import build_arp, build_pcap

GATEWAY, VICTIM = "10.0.0.1", "10.0.0.9"


def detect_alerts(capture):
    return iotctl.detect_attacks("builtin", capture, format="eve").alerts


def test_model_is_small_and_comes_from_simulation_alone():
    assert BUILTIN_PATH.stat().st_size <= 1_000_000
    detector = iotctl.load_detector("builtin")
    steps = {step.kind: step for step in detector.manifest.recipe.steps}
    assert list(steps) == ["extract", "simulate", "split", "train"]
    assert steps["simulate"].params["captures"] == 0
    assert set(detector.manifest.features) == set(PORTABLE_FEATURES), "run make model"
    assert set(detector.manifest.evidence) == set(ATTACK_CLASSES)


def test_demo_alerts_name_the_attackers_without_torch():
    script = (
        "import iotctl, json, sys\n"
        "result = iotctl.detect_attacks('builtin', sys.argv[1], format='eve')\n"
        "assert 'torch' not in sys.modules\n"
        "print(json.dumps(result.alerts))"
    )
    command = [sys.executable, "-c", script, DEMO / "detect.pcap.zst"]
    alerts = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert {(alert["src_ip"], alert["alert"]["category"]) for alert in alerts} == {
        ("10.20.7.23", "scan"),
        ("10.20.7.94", "flood"),
        ("10.20.7.215", "flood"),
        ("10.20.7.45", "bruteforce"),
    }


def test_sites_of_another_seed_are_classified():
    scored = iotctl.detect_attacks("builtin", iotctl.simulate_traffic(sites=15, seed=99)).table
    flagged = (pl.col("prediction") != "benign").mean()
    rates = dict(scored.read(["label", "prediction"]).group_by("label").agg(flagged).rows())
    assert rates.pop("benign") < 0.005
    assert set(rates) == set(ATTACK_CLASSES)
    assert min(rates.pop("arp-spoof"), rates.pop("tunnel")) > 0.5  # these have few flows
    assert min(rates.values()) > 0.85


@pytest.mark.parametrize("delay", [20, 200])
@pytest.mark.parametrize(
    ("operation", "target", "expected"), [(2, VICTIM, ["arp-spoof"]), (1, GATEWAY, [])]
)
def test_forged_reply_is_an_incident_but_an_announced_move_is_not(
    tmp_path, delay, operation, target, expected
):
    frames = [
        (0, build_arp(1, VICTIM, GATEWAY, 9)),
        (0.001, build_arp(2, GATEWAY, VICTIM, 1)),
        (delay, build_arp(operation, GATEWAY, target, 0x66)),
    ]
    (tmp_path / "arp.pcap").write_bytes(build_pcap(frames))
    alerts = detect_alerts(tmp_path / "arp.pcap")
    assert [alert["alert"]["category"] for alert in alerts] == expected
