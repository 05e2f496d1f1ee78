"""`extract` against outside references: CICFlowMeter's own output, and tshark."""

import gzip
import io
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

from iotctl.capture.columns import FROM_CICFLOWMETER
from iotctl.capture.meter import FlowMeter
from iotctl.capture.streams import find_captures
from tests.conftest import DEMO

EXPECTED = [
    "iot-sentinel/HueBridge/Setup-A-1-STA.pcap",
    "hcrl-iot-nid/dos-synflooding-5-dec.pcap",
    "hcrl-iot-nid/scan-portos-4-dec.pcap",
    "mqttset/slowite.pcap",
    "westermo/right.pcap",
]
KEY = ["Src IP", "Src Port", "Dst IP", "Dst Port", "Protocol"]
# Ports of the connections that hold a packet corrupted over the radio: an invalid TCP header size,
# IP version, length or fragment offset. On these iotctl agrees with tshark, and the fork does not.
CORRUPT_PORTS = {
    "hcrl-iot-nid/dos-synflooding-5-dec.pcap": [0, 1567, 3864, 3999, 7123, 8004, 8147, 21985],
    "hcrl-iot-nid/scan-portos-4-dec.pcap": [0, 23, 10000, 20049, 42432, 49053],
}


@pytest.fixture(autouse=True)
def keep_duplicates(monkeypatch):
    """Count every frame, as the references do. Some public captures have copies of packets."""
    initialize = FlowMeter.__init__

    def initialize_without_filter(meter, *arguments):
        initialize(meter, *arguments)
        meter._state["skips_duplicates"] = False

    monkeypatch.setattr(FlowMeter, "__init__", initialize_without_filter)


def has_port(ports):
    return pl.any_horizontal(pl.col("Src Port", "Dst Port").cast(int).is_in(ports))


def read_expected_csv(public_data, tool, capture):
    name = capture.split("/", 1)[1].replace("/", "-")
    return gzip.decompress((public_data / "expected" / tool / f"{name}_Flow.csv.gz").read_bytes())


def select_tcp_and_udp(rows):
    phantom = pl.col("Src IP").str.contains(r"^(8\.6\.0\.1$|134\.221\.)")
    real = (
        pl.col("Protocol").cast(int).is_in([6, 17]) & ~phantom & ~pl.col("Src IP").str.contains(":")
    )
    order = [*KEY, "Timestamp", "Flow Duration", "Total Fwd Packet", "Fwd Header Length"]
    return rows.filter(real).sort(order)


def read_csv(text):
    rows = pl.read_csv(io.BytesIO(text), infer_schema=False)
    numbers = pl.exclude("Flow ID", "Src IP", "Dst IP", "Timestamp", "Label")
    return rows.with_columns(numbers.cast(pl.Float64))


def count_differences(actual, expected, names):
    assert actual.height == expected.height > 0

    def count_in_column(name):
        if not expected[name].dtype.is_numeric():
            return (actual[name] != expected[name]).sum()
        return (~np.isclose(actual[name], expected[name], rtol=1e-7, atol=0, equal_nan=True)).sum()

    return {name: count for name in names if (count := count_in_column(name))}


@pytest.mark.parametrize("capture", EXPECTED)
def test_the_v4_dialect_matches_v4_on_every_tcp_and_udp_row(run, public_data, capture):
    path = public_data / "captures/labelled" / capture
    actual = run("extract", path, "--dialect", "cicflowmeter-v4", "--format", "csv").stdout
    expected = read_expected_csv(public_data, "cicflowmeter-v4", capture)
    assert actual.splitlines()[0] == expected.splitlines()[0]
    actual, expected = select_tcp_and_udp(read_csv(actual)), select_tcp_and_udp(read_csv(expected))
    assert count_differences(actual, expected, expected.columns) == {}


@pytest.mark.parametrize("capture", EXPECTED)
def test_the_default_dialect_matches_the_corrected_fork(run, public_data, capture):
    names = {name: v4_name for v4_name, name in FROM_CICFLOWMETER.items()} | {
        "fwd_rst_packets": "Fwd RST Flags",
        "bwd_rst_packets": "Bwd RST Flags",
        "bwd_data_packets": "Bwd Act Data Pkts",
    }
    actual = run("extract", public_data / "captures/labelled" / capture).frame
    actual = select_tcp_and_udp(actual.select(*names).rename(names))
    expected = read_csv(read_expected_csv(public_data, "cicflowmeter-fork", capture))
    time = pl.col("Timestamp").str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_zone="UTC")
    expected = select_tcp_and_udp(expected.with_columns(time.dt.cast_time_unit("us")))
    actual, expected = (
        rows.filter(~has_port(CORRUPT_PORTS.get(capture, []))) for rows in (actual, expected)
    )

    # The fork's own defects: each is corrected, or compared only on the unaffected rows.
    rates = ["Flow Bytes/s", "Flow Packets/s"]
    expected = expected.with_columns(pl.col(rates).replace(-1, 0))
    first_packet = ["FWD Init Win Bytes", "Fwd Seg Size Min"]
    unaffected = expected["Fwd Seg Size Min"] > 0
    assert (
        count_differences(actual.filter(unaffected), expected.filter(unaffected), first_packet)
        == {}
    )
    defective = ("Subflow", "Active", "Bwd Init Win", *first_packet)
    assert (
        count_differences(
            actual, expected, [n for n in actual.columns if not n.startswith(defective)]
        )
        == {}
    )


def build_connection_key(protocol, *endpoints):
    return protocol, *sorted(endpoints)


FIELDS = """frame.protocols ip.src ip.dst ip.id ip.len ip.hdr_len ip.proto ip.frag_offset ipv6.src
    ipv6.dst ipv6.plen ipv6.fraghdr.ident ipv6.fraghdr.offset ipv6.fraghdr.nxt tcp.srcport
    tcp.dstport tcp.len udp.srcport udp.dstport udp.length frame.len ip.flags.mf
    ipv6.fraghdr.more""".split()  # noqa: SIM905
PREFERENCES = ("ip.defragment", "ipv6.defragment", "tcp.desegment_tcp_streams")


def read_tshark_packets(path):
    command = ["tshark", "-n", "-r", path, "-T", "fields", "-E", "occurrence=l"]
    command += [word for name in PREFERENCES for word in ("-o", f"{name}:false")]
    command += [word for name in FIELDS for word in ("-e", name)]
    text = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    return [dict(zip(FIELDS, line.split("\t"), strict=True)) for line in text.splitlines()]


def compute_tshark_totals(path):
    """Packets and payload bytes of each TCP or UDP connection, from the innermost headers."""
    packets, payload, first_fragments, later_fragments = Counter(), Counter(), {}, []
    for row in read_tshark_packets(path):
        layers = row["frame.protocols"].split(":")
        known = [layer for layer in layers if layer in ("ip", "ipv6", "tcp", "udp", "arp")]
        if {"icmp", "icmpv6", "wpan"} & {*layers} or not known or known[-1] == "arp":
            continue
        ip = next(layer for layer in reversed(known) if layer.startswith("ip"))
        src, dst = row[f"{ip}.src"], row[f"{ip}.dst"]
        if ip == "ip":
            link_header_size = 14 if layers[0] == "eth" else 0
            size = min(int(row["ip.len"] or 0), int(row["frame.len"]) - link_header_size)
            size -= int(row["ip.hdr_len"] or 0)
            datagram_id, offset, protocol = row["ip.id"], row["ip.frag_offset"], row["ip.proto"]
        else:
            datagram_id, offset, protocol = (
                row[f"ipv6.fraghdr.{n}"] for n in ("ident", "offset", "nxt")
            )
            size = int(row["ipv6.plen"] or 0) - (8 if datagram_id else 0)
        if offset not in ("", "0"):
            later_fragments.append(((src, dst, datagram_id), int(protocol), size))
        elif (name := known[-1]) in ("tcp", "udp") and row[f"{name}.dstport"]:
            endpoints = (src, int(row[f"{name}.srcport"])), (dst, int(row[f"{name}.dstport"]))
            key = build_connection_key(6 if name == "tcp" else 17, *endpoints)
            if {row["ip.flags.mf"], row["ipv6.fraghdr.more"]} & {"1", "True"}:
                first_fragments[src, dst, datagram_id] = key
            packets[key] += 1
            is_tcp = name == "tcp"
            payload[key] += (
                int(row["tcp.len"] or 0) if is_tcp else min(int(row["udp.length"]), size) - 8
            )
    for datagram, protocol, size in later_fragments:
        key = first_fragments.get(datagram) or build_connection_key(
            protocol, (datagram[0], 0), (datagram[1], 0)
        )
        packets[key] += 1
        payload[key] += size
    return {key: (packets[key], payload[key]) for key in packets if key[0] in (6, 17)}


def compute_flow_totals(flows):
    packets, payload = Counter(), Counter()
    for row in flows.filter(pl.col("protocol").is_in([6, 17])).iter_rows(named=True):
        src, dst = (row["src_ip"], row["src_port"]), (row["dst_ip"], row["dst_port"])
        key = build_connection_key(row["protocol"], src, dst)
        packets[key] += row["fwd_packets"] + row["bwd_packets"]
        payload[key] += row["fwd_payload_bytes"] + row["bwd_payload_bytes"]
    return {key: (packets[key], payload[key]) for key in packets}


needs_tshark = pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")


def assert_agree_with_tshark(run, paths):
    with ThreadPoolExecutor(2) as pool:
        for path, expected in zip(paths, pool.map(compute_tshark_totals, paths), strict=True):
            result = run("extract", path)
            assert compute_flow_totals(result.frame) == expected, path
            in_flows = result.frame.select(pl.sum_horizontal("fwd_packets", "bwd_packets").sum())
            assert in_flows.item() == result.recipe["steps"][0]["params"]["packets"]["in_flows"]


@needs_tshark
def test_the_demo_agrees_with_tshark(run):
    assert_agree_with_tshark(run, [DEMO / "detect.pcap.zst"])


@needs_tshark
@pytest.mark.parametrize("directory", ["formats", "labelled/hcrl-iot-nid", "labelled/stopddos"])
def test_public_captures_agree_with_tshark(run, public_data, directory):
    paths = find_captures([public_data / "captures" / directory]).captures
    # tshark shows no ports for 6LoWPAN fragments; test_extract_lowpan.py compares this capture.
    assert_agree_with_tshark(run, [path for path in paths if "foren6" not in path.name])
