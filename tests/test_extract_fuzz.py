"""Mutated captures through a kernel that checks every index. FUZZ_ROUNDS=100000 is a long run."""

import os

import numpy as np
import polars as pl
import pytest

from iotctl.capture.dtypes import CURSOR, FRAME
from iotctl.capture.loader import METER_KERNEL
from iotctl.capture.meter import FlowMeter
from iotctl.capture.reader import CaptureReader
from iotctl.capture.settings import MeterSettings
from iotctl.errors import IotctlError
from tests import lowpan_packets
from tests import packets as p
from tests.test_extract_hosts import build_dhcp_request
from tests.test_extract_protocols import EXCHANGES, build_dns, build_exchange

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
SIGNIFICANT_BYTES = [0, 1, 4, 6, 8, 17, 41, 43, 44, 47, 51, 0x45, 0x4F, 0x60, 0x80, 0x81, 0xFF]


@pytest.fixture(autouse=True)
def enable_bounds_check(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")


def test_bounds_check_raises_index_error():
    cursor = np.zeros(1, CURSOR)
    cursor["record_header_size"] = 16
    data = np.frombuffer(bytearray(p.build_pcap([p.build_forward_frame()])[24:]), np.uint8)
    with pytest.raises(IndexError):
        METER_KERNEL.call_function("scan_records", cursor, data, np.empty(0, FRAME))


def build_seed_frames():
    synthetic = [
        *p.TUNNELS.values(),
        p.build_arp(1, p.A, p.B),
        p.build_frame(1, bytes([3] * 8) + p.build_ip(17, p.build_udp())),
    ]
    synthetic += p.build_fragments(p.build_udp(100), 40) + p.build_fragments(
        p.build_tcp(size=60), 32, 6, p.A6, p.B6
    )
    synthetic += [p.build_frame(0, b"\x3a\0" + bytes(30), p.A6, p.B6)]
    synthetic += [frame for frames, _ in EXCHANGES.values() for frame in frames]
    synthetic += [build_dhcp_request(1, b"camera"), p.build_forward_frame(p.SYN)]
    synthetic += [
        p.build_backward_frame(),
        *build_exchange(17, 53, build_dns("a" * 63 + ".a" * 99)),
    ]
    real = [data[:120] for _, data in p.read_demo_packets()[::500]]
    radio_frames = lowpan_packets.build_header_variants()[::8] + lowpan_packets.build_fragments()
    radio_frames.append(lowpan_packets.build_router_advertisement(3, "2001:db8::", 80))
    return [
        *p.LINKS.values(),
        *((1, data) for data in synthetic + real),
        *((link, wrap(radio_frames[0])) for link, wrap in lowpan_packets.LINKS.values()),
        *((230, data) for data in radio_frames),
    ]


def mutate_bytes(data, rng, changes):
    data = bytearray(data)
    for offset, choice in rng.integers([len(data), 512], size=(changes, 2)).tolist():
        data[offset] = (
            choice if choice < 256 else SIGNIFICANT_BYTES[choice % len(SIGNIFICANT_BYTES)]
        )
    return bytes(data[: rng.integers(1, len(data))] if rng.random() < 0.2 else data)


def build_capture(rng, frames):
    samples = [frames[index] for index in rng.integers(len(frames), size=150)]
    samples = samples if rng.random() < 0.8 else samples[:3] * 50  # copies and floods
    times = rng.choice([0, 0.001, 1, -0.5, 30, -40], 150, p=[0.3, 0.5, 0.1, 0.06, 0.03, 0.01])
    packets = [mutate_bytes(data, rng, rng.integers(4)) for _, data in samples]
    if rng.random() < 0.3:
        return p.build_pcap(zip(times.cumsum(), packets, strict=True), samples[0][0])
    links = sorted({link for link, _ in samples})
    blocks = [p.build_section(), *map(p.build_interface, links)]
    for time, (link, _), data in zip(times.cumsum(), samples, packets, strict=True):
        blocks.append(p.build_enhanced_block(p.EPOCH_US + int(time * 1e6), data, links.index(link)))
    return b"".join(blocks)


@pytest.mark.parametrize("dialect", ["iotctl", "cicflowmeter-v4"])
def test_mutated_captures_stay_in_bounds_and_every_packet_is_accounted_for(tmp_path, dialect):
    rng, frames, path = np.random.default_rng(len(dialect)), build_seed_frames(), tmp_path / "x"
    # One meter lives through many captures, so that its rings wrap around.
    settings = MeterSettings(dialect, flow_timeout=35, max_flows=40)
    meter, row_packet_count, rejected_count = FlowMeter(settings), 0, 0

    def count_packets(batches):
        counts = pl.sum_horizontal("fwd_packets", "bwd_packets").sum()
        return sum(batch.select(counts).item() for batch in batches)

    for _ in range(ROUNDS):
        content = build_capture(rng, frames)
        path.write_bytes(mutate_bytes(content, rng, 8) if rng.random() < 0.4 else content)
        try:
            with CaptureReader(path) as chunks:
                for chunk in chunks:
                    row_packet_count += count_packets(meter.feed(chunk))
        except IotctlError:
            rejected_count += 1
    stats = meter.stats
    meter = FlowMeter.load(settings, meter.save())
    row_packet_count += count_packets(meter.flush())
    stats += meter.stats
    assert row_packet_count + stats.skipped.total() == stats.packets
    assert row_packet_count
    assert 0 < rejected_count < ROUNDS / 2
