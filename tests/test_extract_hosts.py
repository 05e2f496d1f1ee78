"""The host context: exact counts, fair eviction, volumes, tunnels and checkpoints."""

import json
import struct

import numpy as np
import polars as pl
import pytest

from iotctl.capture import dtypes
from iotctl.capture.columns import FEATURES, HOST_FEATURES
from iotctl.capture.meter import FlowMeter
from iotctl.capture.reader import CaptureReader
from iotctl.capture.settings import MeterSettings
from tests import packets as p
from tests.conftest import ROOT
from tests.packets import ACK, RST, SYN, A, B, C, build_frame, build_pcap, build_tcp, build_udp

KEYS = {
    "src": ["src"],
    "dst": ["dst"],
    "pair": ["src", "dst"],
    "sweep": ["src", "port"],
    "service": ["dst", "port"],
    "client": ["src", "dst", "port"],
}


def count_events(events, event, column):
    """Compute the host feature `column` of `event` from the earlier `events`, by its definition."""
    role, statistic = column.split("_", 1)
    statistic, _, window = statistic.rpartition("_")
    if role not in KEYS or statistic.startswith(("arp", "unusual_dns")):
        return 0
    matches = [
        other
        for other in events
        if all(other[key] == event[key] for key in KEYS[role])
        and event["time"] - other["time"] <= int(window[:-1])
    ]
    if statistic in ("peers", "ports"):
        key = "port" if statistic == "ports" else "dst" if "src" in KEYS[role] else "src"
        return len({other[key] for other in matches})
    if statistic == "flows":
        return len(matches)
    count = sum(other[statistic.partition("_")[0]] for other in matches)
    return count / max(len(matches), 1) if statistic.endswith("share") else count


def test_host_counts_equal_reference_implementation(run):
    rng, packets, events = np.random.default_rng(0), [], []
    times = (rng.exponential(1, 400) * rng.choice([0.2, 8], 400)).cumsum().round(6)
    for number, time in enumerate(times):
        src, dst = (f"10.0.0.{host}" for host in rng.choice(4, 2, replace=False))
        port, outcome = int(rng.integers(1, 9)), rng.choice(["none", "reset", "open", "error"])
        request = build_tcp(SYN, 0, 1000 + number, port)
        reply = build_tcp(RST if outcome == "reset" else SYN | ACK, 0, port, 1000 + number)
        reply += b"HTTP/1.1 401 " * int(outcome == "error")
        exchange = [build_frame(6, request, src, dst), build_frame(6, reply, dst, src)]
        exchange.append(build_frame(6, build_tcp(ACK, 0, 1000 + number, port), src, dst))
        packets += [(time, frame) for frame in exchange[: {"none": 1, "open": 3}.get(outcome, 2)]]
        status = {name: outcome == name for name in ("reset", "open", "error")}
        status |= {"unanswered": outcome == "none", "failed": outcome in ("none", "reset")}
        status["empty"] = outcome != "error"
        events.append({"time": time, "src": src, "dst": dst, "port": port, **status})

    names = [column.name for column in HOST_FEATURES]
    flows = run("extract", stdin=build_pcap(packets)).frame.select(names)
    assert flows.height == len(events)
    for number in range(0, len(events), 7):
        expected = {name: count_events(events[:number], events[number], name) for name in names}
        assert flows.row(number, named=True) == expected


def build_flood(frame, offsets, count, rate):
    """Return `count` copies of `frame` at `rate`, with random bytes at `offsets`."""
    frames = np.tile(np.frombuffer(frame, np.uint8), (count, 1))
    frames[:, offsets] = np.random.default_rng(0).integers(1, 224, (count, len(offsets)))
    return [(number / rate, row.tobytes()) for number, row in enumerate(frames)]


SYN_TO_C = build_frame(6, build_tcp(SYN), "10.9.9.9", C)
GRE_TO_C = build_frame(47, b"\0\0\x08\0" + p.build_ip(17, build_udp()), "10.9.9.9", C)
FLOODS = {
    "one source": (SYN_TO_C, [34, 35, 36, 37]),
    "forged sources": (SYN_TO_C, [26, 27, 28, 29]),
    "forged sources, many targets": (SYN_TO_C, [26, 27, 28, 29, 32]),
    "gre": (GRE_TO_C, list(range(50, 58))),
}


def meter_with_checkpoints(path, chunks_per_run):
    """Meter `path`, saving and loading the meter after every `chunks_per_run` reads."""
    meter, batches = FlowMeter(MeterSettings()), []
    with CaptureReader(path) as reader:
        for number, chunk in enumerate(reader, 1):
            batches += meter.feed(chunk)
            if number % chunks_per_run == 0:
                meter = FlowMeter.load(MeterSettings(), meter.save())
    return pl.concat([*batches, *meter.flush()])


@pytest.mark.parametrize("name", FLOODS)
def test_flood_does_not_evict_other_hosts(run, tmp_path, name):
    scan = [(i / 2 - 10, build_frame(6, build_tcp(SYN, dport=i), A, B)) for i in range(32)]
    (tmp_path / "x").write_bytes(build_pcap(sorted(scan + build_flood(*FLOODS[name], 45_000, 1e4))))
    flows = run("extract", tmp_path / "x").frame
    missing_counts = np.arange(32) - flows.filter(src_ip=A)["src_ports_60s"].to_numpy()
    # A source's first flow is indistinguishable from a forged one to a quiet target.
    assert set(missing_counts) <= ({0, 1} if "many targets" in name else {0})
    if name == "gre":
        assert meter_with_checkpoints(tmp_path / "x", 4).equals(flows)


def test_long_window_is_bounded_and_keeps_a_slow_scanner(run):
    scan = [(i * 15, build_frame(6, build_tcp(SYN, dport=i), A, B)) for i in range(20)]
    capture = build_pcap(sorted(scan + build_flood(*FLOODS["one source"], 72_000, 250)))
    flows = run("extract", stdin=capture).frame
    assert flows.filter(src_ip=A)["src_ports_600s"].to_list() == list(range(20))
    assert 65_000 < flows["src_flows_600s"].max() < dtypes.MAX_EVENTS
    assert flows["src_flows_60s"].max() == pytest.approx(250 * 60, abs=2)


def test_gre_flood_is_counted_by_its_outer_addresses(run):
    flows = run("extract", stdin=build_pcap(build_flood(*FLOODS["gre"], 200, 1000))).frame
    outer = flows.select("outer_src_ip", "outer_dst_ip", "outer_protocol").unique()
    assert outer.rows() == [("10.9.9.9", C, 47)]
    for name in ("outer_src_flows_60s", "outer_dst_flows_60s", "outer_dst_failed_flows_60s"):
        assert flows[name].to_list() == list(range(200))


def test_outer_addresses_follow_the_flow_and_exclude_mirrors(run):
    syn_ack = p.build_ip(6, build_tcp(SYN | ACK, sport=80, dport=1000), B, A)
    frames = [build_frame(4, syn_ack, p.B6, p.A6), p.TUNNELS["erspan"], p.build_arp(1, A, B)]
    flows = run("extract", stdin=build_pcap(frames)).frame
    expected = [(A, p.A6, p.B6), (A, None, None), (A, None, None)]
    assert flows.select("src_ip", "outer_src_ip", "outer_dst_ip").rows() == expected


def test_flood_on_one_socket_shows_in_the_volumes(run):
    flood = [(i / 200, build_frame(17, build_udp(50), datagram_id=i)) for i in range(4000)]
    flows = run("extract", stdin=build_pcap([*flood, build_frame(17, build_udp(1), C, B)])).frame
    flood_row, later_row = flows.to_dicts()
    assert flood_row["src_peak_packets_2s"] == flood_row["dst_peak_packets_2s"] == 400
    assert flood_row["src_peak_bytes_2s"] == pytest.approx(400 * 50, abs=2)
    assert flood_row["src_peak_packets_60s"] == pytest.approx(12_000 * (1 - np.exp(-1 / 3)), abs=2)
    assert (later_row["src_peak_packets_2s"], later_row["dst_peak_packets_2s"]) == (1, 401)


def build_dhcp_request(mac, name):
    fixed = b"\1\1\6" + bytes(25) + mac.to_bytes(6) + bytes(202) + struct.pack(">I", 0x63825363)
    options = b"\x35\1\3\0" + bytes([12, len(name)]) + name + b"\xff"
    return build_frame(17, build_udp(0, 68, 67, fixed + options), "0.0.0.0", "255.255.255.255")


def test_host_names_are_bounded_and_survive_a_checkpoint(tmp_path):
    requests = [(mac, b"filler") for mac in range(2, 1500)]
    requests += [(1, b"camera"), (1, b"camera"), (1, b"new\n\xff\0")]
    (tmp_path / "x").write_bytes(build_pcap(build_dhcp_request(*request) for request in requests))
    meter = FlowMeter(MeterSettings())
    with CaptureReader(tmp_path / "x") as reader:
        assert not [batch for chunk in reader for batch in meter.feed(chunk)]
    names = FlowMeter.load(MeterSettings(), meter.save()).stats.host_names
    times = [p.EPOCH_US + 1000 * number for number in (1499, 1501)]
    assert names["00:00:00:00:00:01"] == list(zip(times, ["camera", "new??"], strict=True))
    assert len(names) == dtypes.MAX_HOST_NAMES - 1


def test_meter_builds_only_the_requested_columns(run, tmp_path):
    (tmp_path / "x").write_bytes(build_pcap(p.read_demo_packets()[:500]))
    columns = ["dst_ip", "end_reason", "packets_per_s", "src_flows_600s", "src_mac"]
    meter = FlowMeter(MeterSettings(), [*reversed(columns), "label"])
    with CaptureReader(tmp_path / "x") as reader:
        assert not [batch for chunk in reader for batch in meter.feed(chunk)]
    assert pl.concat(meter.flush()).equals(run("extract", tmp_path / "x").frame.select(columns))


def test_checkpoint_of_version_1_resumes_with_the_same_values(run):
    directory = ROOT / "tests/formats/v1"
    (stream,) = json.loads((directory / "state/state.json").read_text())["streams"]
    settings = MeterSettings.from_json(stream["settings"])
    with np.load(directory / "state" / stream["meter"]) as arrays:
        meter = FlowMeter.load(settings, arrays)
    batches, saved_time = [], meter.clock_us
    with CaptureReader(directory / "spool.pcap.zst") as reader:
        for chunk in reader:
            batches += meter.feed(
                chunk._replace(frames=chunk.frames[chunk.frames["time"] > saved_time])
            )
    resumed = pl.concat([*batches, *meter.flush()])
    assert resumed["timestamp"].dt.epoch("us").min() < saved_time < meter.stats.last_packet_us

    flags = "--flow-timeout", settings.flow_timeout
    expected = run("extract", directory / "spool.pcap.zst", *flags).frame.tail(resumed.height)
    released_names = ["timestamp", "src_ip", "dst_ip", *(column.name for column in FEATURES[:114])]
    assert resumed.select(released_names).equals(expected.select(released_names))


def test_checkpoint_record_sizes_are_those_of_version_2():
    names = "FLOW FRAGMENT ARP_BINDING HOST_NAME SAVED_EVENT SAVED_VOLUME HELD_FRAME FINGERPRINT"
    sizes = [getattr(dtypes, name).itemsize for name in names.split()]
    expected = [968, 344, 72, 128, 80, 80, 2088, 24]
    assert sizes == expected, "a changed layout needs a new checkpoint version and a migration"
