"""Copies of packets, wrong timestamps, late SYNs and captures of one direction."""

import polars as pl
import pytest

from iotctl.capture.dtypes import BATCH_FLOWS
from iotctl.capture.meter import FlowMeter
from iotctl.capture.reader import CaptureReader
from iotctl.capture.settings import MeterSettings
from tests import packets as p
from tests.packets import ACK, RST, SYN, A, B, build_frame, build_pcap, get_packet_counts

PACKET_COUNT = 12_000


@pytest.fixture(scope="module")
def packets():
    return p.read_demo_packets()[-PACKET_COUNT:]  # includes the password guessing


@pytest.fixture(scope="module")
def clean_flows(run, packets):
    return run("extract", stdin=build_pcap(packets)).frame


def add_vlan_tag(frame):
    return frame[:12] + b"\x81\0\0\7" + frame[12:]


def route_frame(frame):
    """Return `frame` with other MAC addresses and, for IPv4, a lower TTL."""
    frame = bytearray(b"\6" * 12 + frame[12:])
    frame[22] -= frame[12:14] == b"\x08\0"
    return bytes(frame)


@pytest.mark.parametrize("copy_frame", [bytes, add_vlan_tag, route_frame])
def test_mirrored_capture_gives_the_clean_rows(run, packets, clean_flows, copy_frame):
    mirrored = [(time, data) for time, frame in packets for data in (frame, copy_frame(frame))]
    result = run("extract", stdin=build_pcap(mirrored))
    assert result.frame.equals(clean_flows)
    assert get_packet_counts(result)["skipped"] == {"duplicate": PACKET_COUNT}


def test_copies_that_arrive_after_other_packets_are_skipped(run, packets):
    mirrored = sorted([*packets, *((time + 0.0005, frame) for time, frame in packets)])
    skipped = get_packet_counts(run("extract", stdin=build_pcap(mirrored)))["skipped"]
    assert 0.99 * PACKET_COUNT < skipped["duplicate"] <= PACKET_COUNT


def test_copies_of_one_pair_of_hosts_are_skipped(run, packets):
    mixed = []
    for number, (time, frame) in enumerate(packets):
        mixed.append((time, frame))
        if number % 100 == 99:
            mixed += [(time, build_frame(17, p.build_udp(), datagram_id=number))] * 2
    flows = run("extract", stdin=build_pcap(mixed)).frame.filter(src_ip=A)
    assert flows["fwd_packets"].sum() == PACKET_COUNT // 100 + 3  # three copies are the evidence


@pytest.mark.parametrize("datagram_id", [0, 1])
@pytest.mark.parametrize("interval", [0.00001, 0.002, 0.2])
def test_equal_packets_of_a_flood_or_retransmission_are_kept(run, datagram_id, interval):
    frame = build_frame(17, p.build_udp(), datagram_id=datagram_id)
    result = run("extract", stdin=build_pcap((i * interval, frame) for i in range(500)))
    assert result.frame["fwd_packets"].to_list() == [500]
    assert get_packet_counts(result)["skipped"] == {}


@pytest.mark.parametrize("copy_frame", [bytes, add_vlan_tag])
@pytest.mark.parametrize("interval", [0.00001, 0.2])
def test_mirrored_flood_or_retransmission_is_counted_once(run, packets, copy_frame, interval):
    start, frame = packets[100][0], build_frame(17, p.build_udp(), datagram_id=1)
    sent = [*packets[:100], *((start + i * interval, frame) for i in range(500))]
    mirrored = [(time, data) for time, frame in sent for data in (frame, copy_frame(frame))]
    flows = run("extract", stdin=build_pcap(mirrored)).frame
    assert flows.filter(src_ip=A)["fwd_packets"].to_list() == [500]


@pytest.mark.parametrize(
    ("error", "outlier_count"),
    [(3, 1), (100, 1), (100, 3), (10**8, 1), (-(10**8), 1), (-(10**8), 3)],
)
def test_wrong_timestamp_changes_no_other_row(run, packets, clean_flows, error, outlier_count):
    outliers = [
        (packets[5000][0] + error, build_frame(17, p.build_udp(i))) for i in range(outlier_count)
    ]
    result = run("extract", stdin=build_pcap([*packets[:5000], *outliers, *packets[5000:]]))
    assert result.frame.filter(pl.col("src_ip") != A).equals(clean_flows)
    counts = get_packet_counts(result)
    assert (counts["outlier_timestamps"], counts["clock_jumps"]) == (outlier_count, 0)


@pytest.mark.parametrize(("index", "error"), [(2999, 500), (2999, -500), (3000, 500), (3000, -500)])
def test_wrong_timestamp_at_the_edge_of_a_file_keeps_the_rotation(
    run, tmp_path, packets, index, error
):
    changed = list(packets)
    changed[index] = (packets[index][0] + error, packets[index][1])
    (tmp_path / "a").write_bytes(build_pcap(changed[:3000]))
    (tmp_path / "b").write_bytes(build_pcap(changed[3000:]))
    expected = run("extract", stdin=build_pcap(changed)).frame
    assert run("extract", tmp_path).frame.drop("capture").equals(expected.drop("capture"))


@pytest.mark.parametrize("step", [-30, -1000])
def test_sustained_backward_step_is_one_clock_jump(run, packets, step):
    before, after = packets[:5000], [(time + step, frame) for time, frame in packets[5000:]]
    result = run("extract", stdin=build_pcap(before + after))
    expected = pl.concat(run("extract", stdin=build_pcap(part)).frame for part in (before, after))
    assert result.frame.drop("end_reason").equals(expected.drop("end_reason"))
    assert "the clock jumped back 1 time" in result.stderr


def test_real_outliers_are_not_clock_jumps(run, public_data):
    path = next(public_data.glob("captures/sites/graphtunnel/normal*"))
    counts = get_packet_counts(run("extract", path))
    assert counts["outlier_timestamps"] > 300
    assert counts["clock_jumps"] == 0


def test_packet_after_a_pause_is_held_across_a_checkpoint(tmp_path):
    frames = [(0, p.build_forward_frame(sport=1)), (500, p.build_forward_frame(sport=2))]
    (tmp_path / "x").write_bytes(build_pcap(frames))
    meter = FlowMeter(MeterSettings())
    with CaptureReader(tmp_path / "x", name="x") as reader:
        assert not [batch for chunk in reader for batch in meter.feed(chunk)]
    meter = FlowMeter.load(MeterSettings(), meter.save())
    assert (meter.clock_us, meter.last_packet_us) == (p.EPOCH_US, p.EPOCH_US + 500 * 10**6)
    rows = pl.concat(meter.flush()).select("capture", "end_reason", "src_flows_600s").rows()
    assert rows == [("x", "timeout", 0), ("x", "end_of_input", 1)]
    assert meter.stats.last_packet_us == p.EPOCH_US + 500 * 10**6


def test_untimed_packets_can_follow_a_pause_that_ends_a_full_batch(run):
    frames = [p.build_forward_frame(sport=port) for port in range(BATCH_FLOWS + 1)]
    simple_block = p.build_block(3, len(frames[0]).to_bytes(4, "little") + frames[0])
    capture = p.build_pcapng([*frames[:-1], (500, frames[-1])]) + 3 * simple_block
    counts = get_packet_counts(run("extract", stdin=capture))
    assert (counts["in_flows"], counts["untimed"]) == (BATCH_FLOWS + 4, 3)


def test_sender_of_a_late_syn_is_the_source(run):
    handshake = [p.build_forward_frame(SYN), p.build_backward_frame(SYN | ACK)]
    later = [p.build_forward_frame(SYN, sport=7), build_frame(17, p.build_udp(), B, A)]
    capture = build_pcap([p.build_backward_frame(size=4), *handshake, *later])
    columns = "src_ip", "fwd_packets", "bwd_payload_bytes", "src_flows_60s", "dst_flows_60s"
    flows = run("extract", stdin=capture).frame
    assert flows.select(columns).rows() == [(A, 1, 4, 0, 0), (A, 1, 0, 1, 1), (B, 1, 0, 0, 0)]


@pytest.mark.parametrize(("replies", "expected"), [((), 1), ((RST,), 1), ((ACK,), 0)])
def test_unsolicited_syn_ack(run, replies, expected):
    frames = [p.build_backward_frame(SYN | ACK), *map(p.build_forward_frame, replies)]
    flows = run("extract", stdin=build_pcap(frames)).frame
    assert flows.select("src_ip", "unsolicited_syn_ack").rows() == [(A, expected)]


@pytest.mark.parametrize("keeps_clients", [True, False])
def test_capture_of_one_direction_is_reported(run, packets, keeps_clients):
    def is_from_client(frame):
        return frame[34:36] > frame[36:38]  # the source port is the higher one

    one_direction = [item for item in packets if is_from_client(item[1]) == keeps_clients]
    result = run("extract", stdin=build_pcap(one_direction))
    assert "captured in one direction only" in result.stderr
    assert get_packet_counts(result)["one_way_flows"] > 300


def test_scans_and_floods_are_not_reported_as_one_direction(run):
    probes = [p.build_forward_frame(flags, sport=i) for i, flags in enumerate([SYN, ACK] * 50)]
    result = run("extract", stdin=build_pcap(probes * 3))
    assert get_packet_counts(result)["one_way_flows"] == 0
