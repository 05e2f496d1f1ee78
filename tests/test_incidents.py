"""Evidence, classes, attackers and sentences, with a detector whose verdicts the tests choose."""

import json
import struct
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest

import iotctl
from iotctl.detection.output import OutputStage
from iotctl.detection.scorer import FlowScorer
from iotctl.errors import IotctlError
from iotctl.inference.detector import Detector
from iotctl.table.steps.simulation import SIMULATE_STEP
from tests import packets
from tests.edge_helpers import export_model, get_metadata_value, parse_prometheus, select_alerts

CLASSES = [
    *("benign", "scan", "flood", "amplification"),
    *("slow-dos", "bruteforce", "arp-spoof", "tunnel"),
]
ATTACKER, VICTIM, OTHER = "192.0.2.7", "192.0.2.20", "192.0.2.21"
ARP, FORGER_MAC = 2054, "02:00:00:00:00:66"


@cache
def load_manifest():
    return iotctl.load_detector(export_model()).manifest


def create_detector(features, get_predictions, threshold=3.5):
    """Return a simulated model's detector, with the evidence `threshold` for every class.

    `get_verdicts` maps a matrix of `features` to class indices and scores. The runner-up class is
    `flood`. A `threshold` of None gives a model without evidence, as the first release wrote.
    """

    def run_graph(matrix):
        indices, scores = (
            np.broadcast_to(values, len(matrix)) for values in get_predictions(matrix)
        )
        probabilities = np.zeros((len(matrix), len(CLASSES)), np.float32)
        probabilities[:, 0], probabilities[:, 2] = 1 - scores, scores / 4
        probabilities[np.arange(len(matrix)), indices.astype(int)] += scores * 3 / 4
        return probabilities

    manifest = replace(
        load_manifest(),
        features=features,
        imputer_ids=[[]] * len(features),
        classes=CLASSES,
        baseline={},
        recipe=load_manifest().recipe.add_step(SIMULATE_STEP, {}),
        evidence=dict.fromkeys(CLASSES, threshold) if threshold else {},
        threshold=0.5,
    )
    return Detector(manifest, run_graph)


def create_table_detector(threshold=3.5):
    """Return a detector that reads its verdicts from the rows of `build_flows`."""
    return create_detector(["class_index", "certainty"], lambda matrix: matrix.T, threshold)


def create_packet_detector(label):
    """Return a detector that assigns `label` to every flow of a capture."""
    return create_detector(["protocol"], lambda _: (CLASSES.index(label), 1.0))


def build_flows(seconds, label="scan", certainty=0.9, **columns):
    """Return flows that start at `seconds`. Each other argument is a scalar or a column."""
    times_us = packets.EPOCH_US + (np.asarray(seconds) * 1e6).astype(np.int64)
    defaults = {"src_ip": ATTACKER, "dst_ip": VICTIM, "src_port": 40_000, "dst_port": 80}
    defaults |= {"protocol": 6, "fwd_packets": 1, "duration_us": 0}
    return pl.DataFrame(
        {
            "timestamp": pl.Series(times_us).cast(pl.Datetime("us", "UTC")),
            "class_index": np.vectorize(CLASSES.index)(np.broadcast_to(label, len(times_us))),
            "certainty": certainty,
            **defaults | columns,
        }
    )


def detect_flows(*frames, threshold=3.5, **options):
    """Return the alerts on the concatenated `frames`, with the evidence `threshold`."""
    flows = pl.concat(frames, how="diagonal_relaxed")
    detector = create_table_detector(threshold)
    return iotctl.detect_attacks(detector, flows, format="eve", **options).alerts


def get_flow_counts(alerts):
    return [int(get_metadata_value(alert, "flows")) for alert in alerts]


@pytest.mark.parametrize(
    ("seconds", "certainty", "expected"),
    [
        ([0], 0.9, []),
        ([0], 0.9999, [1]),
        ([0, 1, 2, 3], 0.9, [4]),
        ([0, 90, 180, 270], 0.9, [4]),  # a slow scan
        ([0, 200, 400, 600, 800], 0.9, []),
        ([0, 1, 2, 3, 100], 0.9, [4]),  # a later period needs its own evidence
        ([0, 1, 2, 3, 100, 150, 200, 250], 0.9, [4, 4]),
    ],
)
def test_alert_needs_evidence(seconds, certainty, expected):
    assert get_flow_counts(detect_flows(build_flows(seconds, certainty=certainty))) == expected


def test_model_without_evidence_alerts_on_one_flow_with_its_old_signature():
    (alert,) = detect_flows(build_flows([0], certainty=0.6), threshold=None)
    assert alert["alert"]["signature"] == "iotctl scan"


@pytest.mark.parametrize(
    ("label", "protocol", "port", "expected"),
    [
        ("arp-spoof", 6, 80, "flood"),
        ("slow-dos", 17, 80, "flood"),
        ("bruteforce", 1, 0, "flood"),
        ("tunnel", 17, 123, "flood"),
        ("tunnel", 17, 53, "tunnel"),
        ("flood", ARP, 0, "scan"),
    ],
)
def test_class_fits_the_protocol(label, protocol, port, expected):
    (alert,) = detect_flows(build_flows([0], label, 1.0, protocol=protocol, dst_port=port))
    assert alert["alert"]["category"] == expected


@pytest.mark.parametrize(
    ("flows", "expected"),
    [
        (
            build_flows(np.linspace(0, 41, 997), dst_port=range(1, 998)),
            "192.0.2.7 probed 997 TCP ports on 192.0.2.20 in 41 s",
        ),
        (
            build_flows(range(9), protocol=1, dst_port=0, dst_ip=[f"10.0.0.{n}" for n in range(9)]),
            "192.0.2.7 probed 9 hosts by ICMP in 8 s",
        ),
        (
            build_flows(
                [0], "flood", 1.0, protocol=17, fwd_packets=300_000, duration_us=30 * 10**6
            ),
            "192.0.2.7 flooded UDP port 80 on 192.0.2.20 with 300,000 packets in 30 s",
        ),
        (
            build_flows(range(5), "amplification", protocol=17, src_ip=list("abcde")),
            "5 hosts reflected 5 UDP packets to 192.0.2.20 in 4 s",
        ),
        (
            build_flows(range(5), "bruteforce", dst_port=22),
            "192.0.2.7 guessed passwords at TCP port 22 on 192.0.2.20 with 5 connections in 4 s",
        ),
    ],
)
def test_signature_is_a_sentence(flows, expected):
    (alert,) = detect_flows(flows)
    assert alert["alert"]["signature"] == get_metadata_value(alert, "summary") == expected


@pytest.mark.parametrize(
    ("packet_count", "duration_s", "expected"), [(300_000, 30, 1), (3000, 30, 2), (600, 120, 3)]
)
def test_severity_weighs_packets_and_rate(packet_count, duration_s, expected):
    flow = build_flows([0], "flood", 1.0, fwd_packets=packet_count, duration_us=duration_s * 10**6)
    assert detect_flows(flow)[0]["alert"]["severity"] == expected


@pytest.mark.parametrize(("protocol", "name"), [(1, "ICMP"), (47, "GRE"), (50, "ESP"), (9, "9")])
def test_protocol_without_ports_is_named_and_has_no_ports(protocol, name):
    (alert,) = detect_flows(build_flows([0], certainty=1.0, protocol=protocol, dst_port=0))
    assert alert["proto"] == name
    assert not {"ports", "port_count"} & set(alert["alert"]["metadata"])


def test_missing_address_is_omitted():
    flows = build_flows([0], certainty=1.0).with_columns(src_ip=pl.lit(None, pl.String))
    (alert,) = detect_flows(flows)
    assert "src_ip" not in alert
    assert alert["alert"]["signature"].startswith("an unknown host probed")


def test_false_positive_does_not_replace_the_attacker():
    outlier = build_flows([5], certainty=1.0, src_ip=OTHER)
    assert detect_flows(build_flows(range(9)), outlier)[0]["src_ip"] == ATTACKER
    socket = build_flows([0], "flood", 1.0, fwd_packets=9999)
    assert (
        detect_flows(socket, build_flows(range(9), "flood", src_ip=OTHER))[0]["src_ip"] == ATTACKER
    )


@pytest.mark.parametrize("seed", range(4))
def test_model_without_evidence_chooses_its_example_by_majority_vote(seed):
    rng = np.random.default_rng(seed)
    sources = np.repeat(rng.choice(list("abc"), 30), rng.integers(1, 9, 30)).tolist()
    leader, lead, expected = None, 0, None
    for index, source in enumerate(sources):
        leader = leader if lead else source
        lead += 1 if source == leader else -1
        if source == leader and lead.bit_count() == 1:
            expected = source, index
    flows = build_flows(np.zeros(len(sources)), src_ip=sources, src_port=range(len(sources)))
    (alert,) = detect_flows(flows, threshold=None)
    assert (alert["src_ip"], alert["src_port"]) == expected


@pytest.mark.parametrize(("crowd_size", "flows_per_host"), [(200, 1), (5000, 1), (400, 5)])
def test_attacker_is_named_after_many_open_incidents(crowd_size, flows_per_host):
    hosts = [f"{n >> 8}.{n & 255}" for n in range(crowd_size) for _ in range(flows_per_host)]
    crowd = build_flows(
        np.zeros(len(hosts)),
        src_ip=[f"10.1.{host}" for host in hosts],
        dst_ip=[f"10.2.{host}" for host in hosts],
    )
    alerts = detect_flows(crowd, build_flows(np.linspace(1, 9, 30)), threshold=None)
    assert [a["alert"]["metadata"]["sources"] for a in alerts].count([ATTACKER]) >= 1
    assert len(alerts) < 410
    assert sum(get_flow_counts(alerts)) == len(hosts) + 30


def test_two_way_arp_poisoning_is_one_incident_of_the_forger(tmp_path):
    flows = build_flows([0, 1], "arp-spoof", 1.0, protocol=ARP, dst_port=0).with_columns(
        src_ip=pl.Series([VICTIM, OTHER]),
        dst_ip=pl.Series([OTHER, VICTIM]),
        src_mac=pl.Series(["02:00:00:00:00:01", FORGER_MAC]),
        arp_conflict_mac=pl.lit(FORGER_MAC),
    )
    (alert,) = detect_flows(flows)
    assert (alert["ether"], alert["alert"]["severity"]) == ({"src_mac": FORGER_MAC}, 2)
    assert alert["alert"]["signature"].startswith(f"{FORGER_MAC} claimed {VICTIM} and {OTHER}")
    for rules, expected in ("src_ip\n192.0.2.0/24", [alert]), (f"src_mac\n{FORGER_MAC}", []):
        (tmp_path / "allow.csv").write_text(rules)
        assert detect_flows(flows, allow=tmp_path / "allow.csv") == expected


def test_alert_from_a_zeek_log_has_protocol_ports_and_community_id():
    flows = build_flows([0], certainty=1.0, src_ip="1.2.3.4", dst_ip="5.6.7.8", conn_state="S0")
    flows = flows.drop("protocol").with_columns(proto=pl.lit("tcp"), src_port=1122, dst_port=3344)
    (alert,) = detect_flows(flows)
    assert (alert["proto"], alert["src_port"], alert["dest_port"]) == ("TCP", 1122, 3344)
    assert alert["community_id"] == "1:wCb3OG7yAFWelaUydu0D+125CLM="


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("dst_port\n443", ["scan", "flood"]),  # the scan's source port
        (f"src_ip\n{VICTIM}", ["scan", "flood"]),
        (f"src_ip,direction\n{VICTIM},both", []),
        ("label\nscan", ["flood"]),
    ],
)
def test_allow_rules_are_one_way_and_can_name_a_class(rules, expected, tmp_path):
    (tmp_path / "allow.csv").write_text(rules)
    flows = build_flows([0, 1], ["scan", "flood"], 1.0, src_port=443)
    alerts = detect_flows(flows, allow=tmp_path / "allow.csv")
    assert [alert["alert"]["category"] for alert in alerts] == expected


def test_allow_rule_with_a_benign_label_is_refused(tmp_path):
    (tmp_path / "allow.csv").write_text(f"label,src_ip\nBenign,{ATTACKER}")
    with pytest.raises(IotctlError, match="line 2: the rule would allow nothing"):
        detect_flows(build_flows([0]), allow=tmp_path / "allow.csv")


def test_metrics_count_each_allow_rule(tmp_path):
    (tmp_path / "allow.csv").write_text("label,dst_port\nscan,\n,22\n,80\n")
    flows = build_flows(range(3), ["scan", "flood", "scan"])
    detect_flows(flows, allow=tmp_path / "allow.csv", metrics=tmp_path / "m.prom")
    samples = parse_prometheus(tmp_path / "m.prom")
    assert {name[29:]: n for name, n in samples.items() if "allow_rule" in name} == {
        '{line="2",class="scan"}': 2,
        '{line="3",class=""}': 0,
        '{line="4",class=""}': 1,
    }


def test_metrics_have_no_control_characters(tmp_path):
    detector = create_table_detector()
    manifest = replace(detector.manifest, classes=[*CLASSES[:-3], "a\x1b", "a\r", 'b\n"'])
    flows, path = build_flows([0], "arp-spoof"), tmp_path / "m.prom"
    iotctl.detect_attacks(Detector(manifest, detector.run_graph), flows, metrics=path)
    lines = path.read_bytes().decode().split("\n")
    assert all(map(str.isprintable, lines))
    assert len(set(lines)) == len(lines)
    assert 'iotctl_flagged_flows_total{class="a\ufffd"} 1' in lines


@pytest.mark.parametrize("host_count", [3, 40, 3000])
def test_alerts_do_not_depend_on_batches_or_array_operations(host_count, monkeypatch):
    def detect_in_batches(batch_rows, sequential_rows):
        monkeypatch.setattr("iotctl.detection.alerts.assignment.SEQUENTIAL_ROWS", sequential_rows)
        stage = OutputStage(FlowScorer(create_table_detector(), None, None), "incidents")
        frames = [*stage.process_batches(flows.iter_slices(batch_rows)), *stage.close_incidents()]
        return list(map(json.loads, pl.concat(frames).to_series()))

    rng, size = np.random.default_rng(host_count), 4000
    sources, targets = (rng.zipf(1.1, size) % host_count for _ in range(2))
    flows = build_flows(
        np.cumsum(rng.exponential(0.2, size)),
        rng.choice(["scan", "flood"], size),
        rng.choice([0.2, 0.9, 0.99, 1.0], size),
        src_ip=[f"source-{n}" for n in sources],
        dst_ip=[f"target-{n}" for n in targets],
        dst_port=rng.integers(1, 3000, size),
    )
    expected = detect_in_batches(size, sequential_rows=size)
    assert len(expected) > 5
    assert detect_in_batches(size, 16) == detect_in_batches(333, 50) == expected


def test_alerts_do_not_depend_on_the_order_of_a_large_table(tmp_path):
    flows = build_flows(np.linspace(0, 1000, 150_000))
    flows.sample(fraction=1, shuffle=True, seed=0).write_parquet(
        tmp_path / "a.parquet", row_group_size=10_000
    )
    detector = create_table_detector()
    alerts = iotctl.detect_attacks(detector, tmp_path / "a.parquet", format="eve").alerts
    assert alerts == detect_flows(flows)
    assert len(alerts) == 3


def detect_packets(label, frames, tmp_path, **options):
    """Return the alerts on `frames`, all of whose flows are classified as `label`."""
    (tmp_path / "a.pcap").write_bytes(packets.build_pcap(frames))
    detector = create_packet_detector(label)
    return iotctl.detect_attacks(detector, tmp_path / "a.pcap", format="eve", **options).alerts


def test_victim_of_a_syn_ack_reflection_is_the_target(tmp_path):
    syn_ack = packets.build_tcp(packets.SYN | packets.ACK, sport=80, dport=4000)
    frames = [packets.build_frame(6, syn_ack, f"198.51.100.{n}", VICTIM) for n in range(20)]
    (tmp_path / "allow.csv").write_text(f"src_ip\n{VICTIM}")
    (alert,) = detect_packets("amplification", frames, tmp_path, allow=tmp_path / "allow.csv")
    assert (alert["src_port"], alert["dest_ip"]) == (80, VICTIM)
    assert alert["alert"]["signature"].startswith(f"20 hosts reflected 20 TCP packets to {VICTIM}")


@pytest.mark.parametrize(
    ("inner_source", "inner_target"),
    [("11.0.{}", "12.0.{}"), ("11.0.0.1", "12.0.{}"), ("11.0.{}", VICTIM)],
)
def test_gre_flood_with_random_inner_addresses_is_one_incident(
    inner_source, inner_target, tmp_path
):
    suffixes = [f"{n >> 8}.{n & 255}" for n in range(600)]
    inner_packets = (
        packets.build_ip(17, packets.build_udp(), inner_source.format(s), inner_target.format(s))
        for s in suffixes
    )
    frames = [packets.build_frame(47, b"\0\0\x08\0" + ip, ATTACKER, VICTIM) for ip in inner_packets]
    (alert,) = detect_packets("amplification", frames, tmp_path)
    assert (alert["src_ip"], alert["dest_ip"], alert["proto"]) == (ATTACKER, VICTIM, "GRE")
    assert f"{ATTACKER} flooded {VICTIM} with 600 GRE packets" in alert["alert"]["signature"]


@pytest.mark.parametrize("ports", [[80] * 50, range(1, 51)], ids=["one socket", "scan"])
def test_attack_in_an_overlay_network_names_the_inner_hosts(ports, tmp_path):
    inner_frames = (
        packets.build_frame(17, packets.build_udp(dport=port), ATTACKER, VICTIM) for port in ports
    )
    vxlan_header = b"\x08\0\0\0\0\0\1\0"
    frames = [packets.build_udp_tunnel(4789, vxlan_header + frame) for frame in inner_frames]
    (alert,) = detect_packets("flood", frames, tmp_path)
    assert (alert["src_ip"], alert["dest_ip"]) == (ATTACKER, VICTIM)


def test_forged_reply_in_the_flow_of_a_request_names_the_forged_address(tmp_path):
    frames = [
        packets.build_arp(1, VICTIM, OTHER, mac=1),
        packets.build_arp(2, OTHER, VICTIM, mac=2),
        packets.build_arp(2, OTHER, VICTIM, mac=0x02_00_00_00_00_66),
    ]
    (alert,) = detect_packets("arp-spoof", frames, tmp_path)
    expected = f"{FORGER_MAC} claimed {OTHER} in ARP packets to {VICTIM}"
    assert alert["alert"]["signature"].startswith(expected)


@pytest.mark.parametrize(("ports", "expected"), [(range(1, 31), 1), ([80] * 30, 0)])
def test_young_flows_count_only_if_their_destinations_differ(ports, expected, tmp_path):
    frames = [
        packets.build_forward_frame(packets.SYN, sport=1000 + index, dport=port)
        for index, port in enumerate(ports)
    ]
    assert len(detect_packets("scan", frames, tmp_path, state=tmp_path / "state")) == expected


def build_dhcp_request(name):
    """Return a DHCP request in which the sender of the test frames announces `name`."""
    body = struct.pack(">BBB25x6s202x", 1, 1, 6, b"\4" * 6) + b"\x63\x82\x53\x63\x35\1\3"
    body += bytes([12, len(name)]) + name + b"\xff"
    udp = packets.build_udp(sport=68, dport=67, body=body)
    return packets.build_frame(17, udp, "0.0.0.0", "255.255.255.255")


@pytest.mark.parametrize("name", [b"camera", b"\x1b[2J\n" + b"x" * 200])
def test_alert_names_the_device_as_it_was_known_then(name, tmp_path):
    probe = packets.build_frame(6, packets.build_tcp(packets.SYN), ATTACKER, VICTIM)
    frames = [build_dhcp_request(name), probe, (0.5, build_dhcp_request(b"renamed"))]
    (alert,) = [a for a in detect_packets("scan", frames, tmp_path) if a["src_ip"] == ATTACKER]
    assert alert["ether"] == {"src_mac": "04:04:04:04:04:04", "dest_mac": "02:02:02:02:02:02"}
    actual = get_metadata_value(alert, "src_name")
    assert actual.isprintable()
    assert len(actual) <= 63
    assert name[5:40].decode() in actual
    assert alert["alert"]["signature"].startswith(f"{ATTACKER} ({actual}) probed")


def test_new_victim_is_reported_after_a_sweep_of_many_hosts(tmp_path):
    syn, state = packets.build_tcp(packets.SYN), tmp_path / "state"
    sweep = [packets.build_frame(6, syn, ATTACKER, f"10.1.{n >> 8}.{n & 255}") for n in range(1200)]
    probes = [
        packets.build_frame(6, packets.build_tcp(packets.SYN, dport=port), ATTACKER, VICTIM)
        for port in range(1, 31)
    ]
    assert len(detect_packets("scan", sweep, tmp_path, state=state)) == 1
    (alert,) = detect_packets("scan", sweep + probes, tmp_path, state=state)
    assert alert["dest_ip"] == get_metadata_value(alert, "new_targets") == VICTIM
    assert get_metadata_value(alert, "target_count") == "1000+"


def test_provisional_alert_is_not_repeated_at_once_if_its_first_flow_becomes_benign(tmp_path):
    detector = create_detector(["bwd_packets"], lambda matrix: (1, 1.0 * (matrix[:, 0] == 0)))
    frames = [(n / 2, packets.build_forward_frame(packets.SYN, sport=1000 + n)) for n in range(9)]
    reply = packets.build_backward_frame(packets.SYN | packets.ACK)
    alert_counts = []
    for new_frames in [], [(4.5, reply)], [(70 + n / 9, reply) for n in range(4)]:
        frames += new_frames
        (tmp_path / "a.pcap").write_bytes(packets.build_pcap(frames))
        options = {"format": "eve", "state": tmp_path / "state"}
        alert_counts.append(len(iotctl.detect_attacks(detector, tmp_path, **options).alerts))
    assert alert_counts == [1, 0, 1]


def test_first_run_reports_each_new_victim_provisionally(tmp_path):
    def run_on_scan(start_s, victim):
        probes = [
            packets.build_frame(6, packets.build_tcp(packets.SYN, dport=port), ATTACKER, victim)
            for port in range(1, 31)
        ]
        frames = [(start_s + index / 10, probe) for index, probe in enumerate(probes)]
        (spool / f"{start_s}.pcap").write_bytes(packets.build_pcap(frames))
        return iotctl.detect_attacks(detector, spool, format="eve", state=tmp_path / "state").alerts

    (spool := tmp_path / "spool").mkdir()
    detector, events = create_packet_detector("scan"), []
    for start_s, victim in (0, VICTIM), (10, OTHER), (200, "192.0.2.22"), (210, "192.0.2.23"):
        events += (alerts := run_on_scan(start_s, victim))
        (alert,) = select_alerts(alerts, is_provisional=True)
        assert (alert["src_ip"], alert["dest_ip"]) == (ATTACKER, victim)
    assert alert["alert"]["metadata"]["new_targets"] == [victim]
    options = {"format": "eve", "state": tmp_path / "state"}
    assert iotctl.detect_attacks(detector, spool, **options).alerts == []
    final = select_alerts(
        events + iotctl.detect_attacks(detector, spool, flush=True, **options).alerts
    )
    assert get_flow_counts(final) == [60, 60]
    assert {event["flow_id"] for event in events} == {event["flow_id"] for event in final}
