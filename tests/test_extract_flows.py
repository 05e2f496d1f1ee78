"""Flow rules, feature values and host context."""

import statistics

import numpy as np
import polars as pl
import pytest

from iotctl.capture.columns import FEATURES, HOST_FEATURES
from iotctl.capture.protocols import ARP
from tests import packets as p
from tests.packets import (
    ACK,
    FIN,
    RST,
    SYN,
    A,
    B,
    C,
    build_backward_frame,
    build_forward_frame,
    build_frame,
    build_pcap,
    build_udp,
    get_packet_counts,
)


@pytest.fixture
def flows(run):
    return lambda packets, *flags: run("extract", *flags, stdin=build_pcap(packets)).frame


def test_values_where_cicflowmeter_has_defects(flows):
    packets = [
        (0, build_forward_frame(SYN, window=100)),
        (0.1, build_backward_frame(SYN | ACK, window=200)),
    ]
    packets += [(0.2 + i / 10, build_forward_frame(size=1000)) for i in range(5)]
    packets += [(7, build_backward_frame(size=10, window=300)), (7.5, build_forward_frame())]
    (row,) = flows(packets).to_dicts()
    sizes = [0, 0, *[1000] * 5, 10, 0]
    expected = {
        "duration_us": 7_500_000,
        "payload_mean_bytes": statistics.mean(sizes),
        "payload_std_bytes": statistics.stdev(sizes),
        "fwd_bulk_mean_bytes": 5000,
        "fwd_bulk_bytes_per_s": 12_500,
        "fwd_subflow_packets": 3.5,
        "bwd_subflow_bytes": 5,
        "fwd_init_window_bytes": 100,
        "bwd_init_window_bytes": 200,
        "active_min_us": 500_000,
        "active_max_us": 600_000,
        "idle_mean_us": 6_400_000,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert flows(packets, "--activity-timeout", 10)["idle_max_us"].item() == 0


def test_iat_std_is_exact_for_long_intervals(flows):
    table = flows(
        [
            (0, build_forward_frame()),
            (50, build_forward_frame()),
            (100.000001, build_forward_frame()),
        ]
    )
    assert table["iat_std_us"].item() == pytest.approx(0.5**0.5)


def test_no_feature_is_missing_or_infinite(flows):
    table = flows([*p.read_demo_packets(), build_frame(17, build_udp())])
    assert np.isfinite(table.select(column.name for column in FEATURES).to_numpy()).all()


def test_end_reasons(flows):
    packets = [
        build_forward_frame(SYN),
        build_backward_frame(SYN | ACK),
        build_forward_frame(FIN | ACK),
        build_backward_frame(FIN | ACK),
        build_forward_frame(),
        build_forward_frame(),
    ]
    packets += [
        build_forward_frame(SYN),
        build_backward_frame(RST),
        build_forward_frame(SYN),
        (100, build_backward_frame()),
        (121, build_backward_frame()),
        (122, build_forward_frame()),
    ]
    table = flows(packets).select("end_reason", "src_ip", "fwd_packets", "bwd_packets")
    assert table.rows() == [
        ("fin", A, 4, 2),
        ("rst", A, 1, 1),
        ("timeout", A, 1, 1),
        ("end_of_input", A, 1, 1),
    ]


def test_the_timeout_is_strict_and_runs_from_the_first_packet(flows):
    table = flows(
        [
            (0, build_forward_frame()),
            (10, build_forward_frame()),
            (10.000001, build_forward_frame()),
        ],
        "--flow-timeout",
        10,
    )
    assert table["fwd_packets"].to_list() == [2, 1]


def test_direction(flows):
    def build_reply():
        return build_frame(17, build_udp(sport=53, dport=1000), B, A)

    assert flows([build_backward_frame(SYN | ACK)]).select("src_ip", "bwd_packets").rows() == [
        (A, 1)
    ]
    lookups = [
        (0, build_frame(17, build_udp())),
        (100, build_reply()),
        (130, build_reply()),
        (300, build_reply()),
    ]
    assert flows(lookups)["src_ip"].to_list() == [A, A, B]
    loopback = [
        build_frame(17, build_udp(), A, A),
        build_frame(17, build_udp(sport=53, dport=1000), A, A),
    ]
    assert flows(loopback).select("fwd_packets", "bwd_packets").rows() == [(1, 1)]


def test_icmp_arp_sctp_and_other_protocols(flows):
    packets = [build_frame(1, b"\x08\0" + bytes(62)), build_frame(1, bytes(64), B, A)]
    packets += [
        build_frame(1, b"\3\3" + bytes(6) + p.build_ip(17, build_udp(0)), B, A),
        p.build_arp(1, A, B),
    ]
    packets += [
        p.build_arp(2, B, A, mac=2),
        build_frame(132, build_udp(20)),
        build_frame(2, bytes(8)),
    ]
    columns = "protocol", "dst_port", "icmp_type", "arp_operation", "bwd_packets"
    assert flows(packets).select(*columns, "fwd_payload_bytes").rows() == [
        (1, 0, 8, 0, 1, 56),
        (1, 0, 3, 0, 0, 28),
        (ARP, 0, -1, 1, 1, 0),
        (132, 53, -1, 0, 0, 16),
        (2, 0, -1, 0, 0, 8),
    ]


def test_late_packets_are_clamped_and_clock_jump_resets_state(run):
    packets = [
        (1000, build_forward_frame()),
        (1002, build_forward_frame()),
        (1001, build_forward_frame()),
        (5, build_forward_frame()),
        (6, build_forward_frame()),
    ]
    result = run("extract", stdin=build_pcap(packets))
    columns = "end_reason", "duration_us", "iat_min_us", "src_flows_60s"
    assert result.frame.select(columns).rows() == [
        ("clock_jump", 2_000_000, 0, 0),
        ("end_of_input", 1_000_000, 1_000_000, 0),
    ]
    assert (
        get_packet_counts(result)["out_of_order"],
        get_packet_counts(result)["clock_jumps"],
    ) == (1, 1)


def test_full_table_evicts_oldest_flows_without_loss(run):
    packets = [(i / 1e4, build_forward_frame(SYN, sport=i)) for i in range(45_000)]
    result = run("extract", "--max-flows", 100, stdin=build_pcap(packets))
    assert result.frame["src_port"].to_list() == list(range(45_000))
    assert result.frame["end_reason"].to_list() == ["table_full"] * 44_900 + ["end_of_input"] * 100
    assert result.frame["dst_flows_60s"].max() == 32_767
    assert "44,900 flows ended early" in result.stderr


def test_host_context_ignores_later_packets(flows):
    names = [column.name for column in HOST_FEATURES]
    early = flows(p.read_demo_packets()[:20_000]).select(names)
    assert flows(p.read_demo_packets()).select(names).head(early.height).equals(early)


def test_conflicting_arp_claims(flows):
    packets = [
        (-900, p.build_arp(1, A, B, mac=1)),
        (1, build_forward_frame(sport=1)),
        (2, p.build_arp(2, A, C, mac=9)),
    ]
    packets += [
        (3, build_frame(17, build_udp(), C, A)),
        (3, p.build_arp(1, "0.0.0.0", B, 5)),
        (70, build_forward_frame(sport=2)),
    ]
    table = flows(packets).select("src_arp_conflicts", "dst_arp_conflicts")
    assert table.rows() == [(0, 0), (0, 0), (1, 0), (0, 1), (0, 0), (0, 0)]


def test_real_arp_spoofing_shows_as_conflicts(run, public_data):
    flows = run("extract", public_data / "captures/labelled/westermo/right.pcap").frame
    conflicted = flows.filter(pl.col("src_arp_conflicts") > 0)
    assert "198.18.134.3" in conflicted["src_ip"]
    assert "198.18.134.15" not in conflicted["src_ip"]  # which sends most of the ARP


def test_v4_flow_rules_and_csv(run):
    packets = [
        (0, build_forward_frame(SYN)),
        (0, build_forward_frame(FIN)),
        (0, build_forward_frame(FIN)),
        (0, build_backward_frame(FIN)),
        (1, build_forward_frame()),
    ]
    packets += [p.build_arp(1, A, B), build_frame(17, build_udp(), p.A6, p.B6)]
    flags = "--dialect", "cicflowmeter-v4"
    result = run("extract", *flags, stdin=build_pcap(packets))
    assert result.frame.select("fwd_packets", "bwd_packets").rows() == [(2, 1)]
    skipped = {"v4_not_ipv4": 2, "v4_repeated_fin": 1, "v4_single_packet": 1}
    assert get_packet_counts(result)["skipped"] == skipped
    text = run("extract", *flags, "--format", "csv", stdin=build_pcap(packets)).stdout
    (row,) = pl.read_csv(text, infer_schema=False).to_dicts()
    assert len(row) == 84
    assert row["Flow ID"] == "10.0.0.1-10.0.0.2-1000-80-6"
    assert row["Timestamp"] == "14/11/2023 10:13:20 PM"
    assert (row["Flow Bytes/s"], row["Flow Packets/s"]) == ("NaN", "Infinity")


@pytest.mark.parametrize("flags", ["--flow-timeout 0", "--activity-timeout nan", "--max-flows 0"])
def test_invalid_settings_are_usage_errors(run, flags):
    assert flags.split()[0] in run("extract", *flags.split(), code=2).stderr
