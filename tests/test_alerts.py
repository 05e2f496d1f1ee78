"""EVE alerts: their format, their grouping into incidents, and allow rules."""

import re
from collections import Counter
from dataclasses import replace
from datetime import timedelta

import communityid
import numpy as np
import polars as pl
import pytest

import iotctl
from iotctl.inference.detector import Detector
from tests.conftest import DEMO
from tests.edge_helpers import (
    ATTACK_FLOWS,
    ATTACKERS,
    export_model,
    get_metadata_value,
    parse_events,
)

CAPTURE = DEMO / "detect.pcap.zst"
# The top-level keys that detect may write, all of which Suricata's schema allows.
EVE_KEYS = {"timestamp", "flow_id", "event_type", "src_ip", "src_port", "dest_ip", "dest_port"}
EVE_KEYS |= {"proto", "icmp_type", "icmp_code", "community_id", "alert", "flow", "host"}
EVE_KEYS |= {"pcap_filename", "ether"}
TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+0000")


@pytest.fixture(scope="module")
def grouped(run):
    return parse_events(run("detect", export_model(), CAPTURE, "--format", "eve"))


@pytest.fixture(scope="module")
def ungrouped(run):
    return parse_events(run("detect", export_model(), CAPTURE, "--format", "eve", "--no-group"))


@pytest.fixture(scope="module")
def detector_without_evidence():
    """Return the demo's detector, changed to alert on any flagged flow as released models do."""
    detector = iotctl.load_detector(export_model())
    return Detector(replace(detector.manifest, evidence={}), detector.run_graph)


@pytest.fixture(scope="module")
def detect_flood_copies(run, detector_without_evidence):
    """Return a function that alerts on copies of one flood flow at offsets of `seconds`."""
    flows = run("extract", CAPTURE)
    flood = flows.frame.filter(src_ip=ATTACKERS["syn-flood"], protocol=6)[500]

    def detect_copies(seconds, **columns):
        rows = flood[np.zeros(len(seconds), int)].with_columns(
            pl.col("timestamp") + pl.Series([timedelta(seconds=float(s)) for s in seconds]),
            **{name: pl.Series(values) for name, values in columns.items()},
        )
        return iotctl.detect_attacks(detector_without_evidence, rows, format="eve").alerts

    return detect_copies


def generate_addresses(count, network=11):
    """Return `count` distinct IPv4 addresses whose first octet is `network`."""
    return [f"{network}.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in range(count)]


def get_flow_counts(alerts):
    """Return the number of flows in each of `alerts`."""
    return [int(get_metadata_value(alert, "flows")) for alert in alerts]


def test_each_attack_is_one_alert_with_its_counts(grouped):
    for name, attacker in ATTACKERS.items():
        (alert,) = [
            a
            for a in grouped
            if a["src_ip"] == attacker and int(get_metadata_value(a, "flows")) > 50
        ]
        assert alert["alert"]["category"] == name
        assert int(get_metadata_value(alert, "flows")) == pytest.approx(
            ATTACK_FLOWS[name], rel=0.05
        )
        assert alert["flow"]["pkts_toserver"] >= int(get_metadata_value(alert, "flows"))
        assert alert["alert"]["severity"] == 1


def test_grouped_alerts_count_every_flagged_flow(run, detector_without_evidence):
    grouped, ungrouped = (
        iotctl.detect_attacks(detector_without_evidence, CAPTURE, format="eve", group=group).alerts
        for group in (True, False)
    )
    predictions = run("detect", export_model(), CAPTURE).frame["prediction"]
    assert sum(get_flow_counts(grouped)) == len(ungrouped) == (predictions != "benign").sum()
    assert len({alert["flow_id"] for alert in ungrouped}) == len(ungrouped)
    by_incident = Counter(get_metadata_value(alert, "incident_id") for alert in ungrouped)
    assert set(by_incident) == {get_metadata_value(alert, "incident_id") for alert in grouped}


def test_events_conform_to_eve_schema(run, grouped, ungrouped):
    for event in grouped + ungrouped[::50]:
        assert set(event) <= EVE_KEYS
        assert all(map(TIMESTAMP_PATTERN.fullmatch, [event["timestamp"], event["flow"]["end"]]))
        assert 0 <= event["flow_id"] < 2**51
        assert 1_000_000 <= event["alert"]["signature_id"] < 2_000_000
        for values in event["alert"]["metadata"].values():
            assert {type(value) for value in values} == {str}
        assert 0.5 < float(get_metadata_value(event, "score")) <= 1
        assert 1 <= len(event["alert"]["metadata"]["reasons"]) <= 3


def test_first_reason_is_the_informative_feature(run, pipe, tmp_path):
    noise = np.random.default_rng(0).normal(size=(600, 3))
    rows = pl.DataFrame(noise, ["a", "informative", "b"]).with_columns(
        label=pl.when(pl.col("informative") > 1).then(pl.lit("attack")).otherwise(pl.lit("benign"))
    )
    pipe(f"train | export -o '{tmp_path}/m.onnx'", rows)
    row = pl.DataFrame(
        {"a": 99.0, "informative": 2.5, "b": -99.0, "src_ip": "::1", "dst_ip": "::2"}
    )
    failed = run("detect", tmp_path / "m.onnx", "--format", "eve", stdin=row, code=1)
    assert "no column timestamp" in failed.stderr
    timed = row.with_columns(timestamp=pl.datetime(2024, 3, 25, time_zone="UTC"))
    (alert,) = parse_events(run("detect", tmp_path / "m.onnx", "--format", "eve", stdin=timed))
    assert alert["alert"]["metadata"]["reasons"][0].startswith("informative=2.5 (usual ")
    assert alert["timestamp"] == "2024-03-25T00:00:00.000000+0000"


@pytest.mark.parametrize(
    ("protocol", "first", "second"),
    [
        *((6, 1122, 3344), (17, 53, 53), (132, 7, 9), (47, None, None)),
        *((1, 8, 0), (1, 0, 0), (1, 3, 3), (58, 128, 0), (58, 136, 0), (58, 1, 4)),
    ],
)
def test_community_ids_match_the_reference(detect_flood_copies, protocol, first, second):
    hosts = ["fe80::9", "2001:db8::1"] if protocol in (17, 58) else ["5.6.7.8", "1.2.3.4"]
    names = ("icmp_type", "icmp_code") if protocol in (1, 58) else ("src_port", "dst_port")
    selectors = {name: [value or 0] * 2 for name, value in zip(names, (first, second), strict=True)}
    alerts = detect_flood_copies(
        [0, 1], src_ip=hosts, dst_ip=hosts[::-1], protocol=[protocol] * 2, **selectors
    )
    assert [alert["community_id"] for alert in alerts] == [
        communityid.CommunityID().calc(communityid.FlowTuple(protocol, *pair, first, second))
        for pair in (hosts, hosts[::-1])
    ]


def test_arp_has_no_ports_and_no_community_id(detect_flood_copies):
    (alert,) = detect_flood_copies([0], protocol=[2054])
    assert alert["proto"] == "ARP"
    assert not {"src_port", "community_id"} & set(alert)


@pytest.mark.parametrize(
    ("column", "count"), [("src_ip", "source_count"), ("dst_ip", "target_count")]
)
def test_spoofed_sources_and_sweeps_form_one_incident(detect_flood_copies, column, count):
    alerts = detect_flood_copies(
        np.linspace(0, 1000, 40_000), **{column: generate_addresses(40_000)}
    )
    assert len(alerts) == 3
    assert sum(get_flow_counts(alerts)) == 40_000
    assert {get_metadata_value(alert, count) for alert in alerts} == {"1000+"}
    assert len({get_metadata_value(alert, "incident_id") for alert in alerts}) == 1


def test_incident_count_is_bounded_when_every_address_differs(detect_flood_copies):
    alerts = detect_flood_copies(
        np.zeros(5000), src_ip=generate_addresses(5000), dst_ip=generate_addresses(5000, network=12)
    )
    assert (len(alerts), sum(get_flow_counts(alerts))) == (201, 5000)


def test_different_times_or_hosts_form_separate_incidents(detect_flood_copies):
    assert get_flow_counts(detect_flood_copies([0, 1, 2, 3600, 3601])) == [3, 2]
    assert (
        len(
            detect_flood_copies(
                [0, 1], src_ip=generate_addresses(2), dst_ip=generate_addresses(2, network=12)
            )
        )
        == 2
    )


def test_example_flow_is_from_the_majority_source(detect_flood_copies):
    (alert,) = detect_flood_copies(range(9), src_ip=["10.0.0.1"] + ["10.0.0.66"] * 8)
    assert alert["src_ip"] == "10.0.0.66"
    assert alert["alert"]["metadata"]["sources"] == ["10.0.0.66", "10.0.0.1"]


def test_allow_rules_suppress_alerts_and_keep_predictions(run, grouped, tmp_path):
    (rules := tmp_path / "allow.csv").write_text(f"src_ip,comment\n{ATTACKERS['scan']},our audit\n")
    kept = parse_events(run("detect", export_model(), CAPTURE, "--format", "eve", "--allow", rules))
    assert kept == [alert for alert in grouped if alert["src_ip"] != ATTACKERS["scan"]] != grouped
    allowed = run("detect", export_model(), CAPTURE, "--allow", rules).frame.filter("allowed")
    assert (allowed["prediction"] == "scan").sum() > 500


def test_table_format_shows_each_alert(run, grouped):
    text = run("detect", export_model(), CAPTURE, "--format", "table").stdout.decode()
    assert len(text.splitlines()) == 1 + 2 * len(grouped)
    sentence = r"10\.20\.7\.94 sent \d+ syn-flood flows to TCP port 80 on 10\.20\.7\.222 in \d+ s"
    assert re.search(rf"syn-flood +1 +[\d.]+  {sentence}\n", text)
