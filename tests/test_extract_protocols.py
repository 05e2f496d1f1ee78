"""The features of endpoints, services and application messages."""

import math
import struct
import subprocess
from collections import Counter

import polars as pl
import pytest

from iotctl.capture.columns import PROTOCOL_FEATURES
from tests import packets as p
from tests.packets import ACK, FIN, RST, SYN, A, B, C, build_frame, build_pcap, build_tcp, build_udp
from tests.test_extract_references import needs_tshark


@pytest.fixture
def extract(run):
    return lambda frames, **options: run("extract", stdin=build_pcap(frames, **options)).frame


def build_exchange(protocol, port, *payloads, client_port=40_000):
    """Return frames with `payloads`, alternately from the client A and from B's `port`."""
    frames, sent_bytes = [], [1, 1]
    for number, payload in enumerate(payloads):
        side = number % 2
        ports, hosts = [client_port, port][:: 1 - 2 * side], [A, B][:: 1 - 2 * side]
        header = struct.pack(">HHIIBBH4x", *ports, sent_bytes[side], 1, 0x50, ACK, 512)
        sent_bytes[side] += len(payload)
        body = header + payload if protocol == 6 else build_udp(0, *ports, payload)
        frames += [build_frame(protocol, body, *hosts)] if payload else []
    return frames


def build_dns(name, record_type=1, flags=0x0100):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack(">6H", 7, flags, 1, 0, 0, 0) + labels + struct.pack(">xHH", record_type, 1)


def build_modbus(function_code, data=bytes(4)):
    return struct.pack(">HHHBB", 1, 0, 2 + len(data), 1, function_code) + data


def build_echo(message_type, sequence_number, data, src=A, dst=B):
    header = struct.pack(">BxxxHH", message_type, 1, sequence_number)
    return build_frame(58 if ":" in src else 1, header + data, src, dst)


CONNECT = b"\x10\x0c\0\4MQTT\4\2\0\x3c\0\0"
PUBLISH = b"\x30\x05\0\1tab"
LONG_PUBLISH = b"\x30\x83\x04\0\1t" + b"1" * 512
TUNNEL_NAME = "0123456789abcdefghijklmnopqrstuvwxyzABCD.t.example.com"
TUNNEL_DNS = build_dns(TUNNEL_NAME, 16)
EXCHANGES = {
    "dns": (
        build_exchange(
            17,
            53,
            *(build_dns("aB.ab"), build_dns("aB.ab", flags=0x8183)),
            *(build_dns("ab.ab", 28), build_dns("ab.ab", 28, 0x8180)),
            build_dns("ab.ab.ab", 10),
        ),
        {"service_class": 3, "dns_queries": 3, "dns_name_max_bytes": 8, "dns_label_max_bytes": 2}
        | {"dns_name_entropy": 1, "dns_unusual_queries": 1, "dns_subdomain_changes": 1}
        | {"dns_failures": 1},
    ),
    "dns over tcp": (
        build_exchange(6, 53, b"\0\x13" + build_dns("a")),
        {"service_class": 3, "dns_queries": 1, "dns_name_max_bytes": 1, "dns_label_max_bytes": 1},
    ),
    "mqtt": (
        build_exchange(6, 1883, CONNECT, b"\x20\2\0\0", PUBLISH * 2, LONG_PUBLISH),
        {"service_class": 4, "mqtt_connects": 1, "mqtt_publishes": 3},
    ),
    "mqtt on another port": (
        build_exchange(6, 999, CONNECT, b"\x20\2\0\5"),
        {"service_class": 4, "mqtt_connects": 1, "mqtt_refusals": 1, "login_failures": 1},
    ),
    "mqtt continuation": (build_exchange(6, 1883, b"1234, 5678"), {"service_class": 4}),
    "coap": (
        build_exchange(17, 5683, b"\x40\1\0\1", b"\x60\x84\0\1", b"\x40\2\0\2", b"\x60\x44\0\2"),
        {"service_class": 4, "coap_requests": 2, "coap_errors": 1},
    ),
    "modbus": (
        build_exchange(
            6,
            502,
            build_modbus(3) + build_modbus(6),
            build_modbus(6),
            build_modbus(5),
            build_modbus(0x85, b"\2"),
        ),
        {"service_class": 5, "modbus_writes": 2, "modbus_exceptions": 1},
    ),
    "http": (
        build_exchange(6, 999, b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1.0 401 No\r\n\r\n"),
        {"service_class": 2, "http_requests": 1, "login_failures": 1},
    ),
    "rtsp": (
        build_exchange(6, 999, b"OPTIONS rtsp://b RTSP/1.0\r\n\r\n", b"RTSP/1.0 401 No\r\n\r\n"),
        {"service_class": 8, "login_failures": 1},
    ),
    "ftp": (
        build_exchange(6, 21, b"USER a\r\n", b"331 Ok\r\n", b"PASS b\r\n", b"530 No\r\n"),
        {"service_class": 1, "login_failures": 1},
    ),
    "telnet": (
        build_exchange(6, 999, b"\xff\xfd\1", b"login: ", b"a\r\n", b"\r\nLogin Incorrect\r\n"),
        {"service_class": 1, "login_failures": 1},
    ),
    "ssh": (build_exchange(6, 902, b"SSH-2.0-a\r\n", b"SSH-2.0-b\r\n"), {"service_class": 1}),
    "tls": (build_exchange(6, 999, b"\x16\3\1\0\0"), {"service_class": 2}),
    "mqtt over tls": (build_exchange(6, 8883, b"\x16\3\1\0\0"), {"service_class": 4}),
    "reflection": (
        build_exchange(17, 999, b"data", client_port=123),
        {"service_class": 7, "src_reflector_port": 1},
    ),
    "ping": (
        [build_echo(8, 1, b"abc"), build_echo(0, 1, b"abc", B, A)],
        {"icmp_echo_max_bytes": 3},
    ),
    "icmp tunnel": (
        [
            *(build_echo(128, 1, b"abc", p.A6, p.B6), build_echo(129, 1, b"xyz", p.B6, p.A6)),
            build_echo(128, 2, bytes(900), p.A6, p.B6),
        ],
        {"icmp_echo_max_bytes": 900, "icmp_echo_size_changes": 1, "icmp_echo_mismatches": 1},
    ),
    "arp announcement": ([p.build_arp(1, A, A)], {"arp_announcements": 1}),
    "arp interception": (
        [p.build_arp(2, A, B, mac=9), p.build_arp(2, B, A, mac=9)],
        {"arp_unsolicited_replies": 2, "arp_shared_mac": 1},
    ),
    "arp spoofing": (
        [p.build_arp(1, A, B), p.build_arp(2, B, A, mac=2), p.build_arp(2, B, A, mac=9)],
        {"arp_conflict_packets": 1, "arp_unsolicited_replies": 1},
    ),
}


@pytest.mark.parametrize("name", EXCHANGES)
def test_message_features(extract, name):
    frames, expected = EXCHANGES[name]
    flows = extract(frames)
    features = flows.select(column.name for column in PROTOCOL_FEATURES)
    (row,) = features.drop("src_private", "dst_private", "tcp_state").to_dicts()
    assert {column: value for column, value in row.items() if value} == expected
    assert extract(frames, snap=256).equals(flows)


def test_dns_name_entropy_and_unusual_queries_in_the_host_context(extract):
    frames = [build_exchange(17, 53, TUNNEL_DNS, client_port=port)[0] for port in (1, 2)]
    counts = Counter(TUNNEL_NAME.lower().replace(".", ""))
    entropy = -sum(n / counts.total() * math.log2(n / counts.total()) for n in counts.values())
    flows = extract(frames)
    assert flows["dns_name_entropy"][0] == round(entropy, 4)
    assert flows["client_unusual_dns_flows_600s"].to_list() == [0, 1]
    assert flows["client_unusual_dns_share_600s"].to_list() == [0, 1]


def test_arp_conflict_names_the_forger_even_after_the_owner_answers(extract):
    claims = [p.build_arp(2, B, A, mac) for mac in (2, 9, 2)]
    flows = extract([*claims, p.build_arp(1, C, A)])
    assert flows["arp_conflict_mac"].to_list() == ["00:00:00:00:00:09", None]


@pytest.mark.parametrize(
    ("address", "cast", "is_private"),
    [
        *((address, 0, 1) for address in ("172.31.0.1", "100.64.0.1", "169.254.1.1", "10.1.0.255")),
        *((address, 0, 1) for address in ("fd00::1", "fe80::1", "::1")),
        *((address, 0, 0) for address in ("172.32.0.1", "8.8.8.8", "2001:db8::5", "240.0.0.1")),
        *((address, 1, 0) for address in ("239.255.255.250", "ff02::fb")),
        ("255.255.255.255", 2, 0),
    ],
)
def test_address_scope(extract, address, cast, is_private):
    other = p.A6 if ":" in address else A
    frames = [build_frame(17, build_udp(), other, address), build_frame(2, b"", address, other)]
    flows = extract(frames)
    assert flows.select("dst_cast", "dst_private").row(0) == (cast, is_private)
    assert flows.select("src_cast", "src_private").row(1) == (cast, is_private)


def test_subnet_broadcast_is_recognized_and_never_fails(extract):
    frames = [
        b"\xff" * 6 + build_frame(17, build_udp(sport=i), A, "10.0.0.127")[6:] for i in (1, 2)
    ]
    assert extract(frames).select("dst_cast", "src_failed_flows_60s").rows() == [(2, 0)] * 2
    raw_flows = extract([p.build_ip(17, build_udp(), A, "10.0.0.255")], link=101)
    assert raw_flows.select("dst_cast", "src_mac", "dst_mac").rows() == [(2, None, None)]


# Upper case is forward, as in Zeek's history: SYN, SYN+ACK, ACK, FIN and RST.
HISTORIES = "S Sr SF SR hf hr A ShA ShAF ShAf ShAR ShAr ShAFfA"


def test_tcp_state(extract):
    flags = {"s": SYN, "h": SYN | ACK, "a": ACK, "f": FIN | ACK, "r": RST}
    frames = [
        build_frame(6, build_tcp(flags[letter.lower()], 0, port, 80), A, B)
        if letter.isupper()
        else build_frame(6, build_tcp(flags[letter], 0, 80, port), B, A)
        for port, history in enumerate(HISTORIES.split(), 1000)
        for letter in history
    ]
    assert extract([build_frame(17, build_udp()), *frames])["tcp_state"].to_list() == [*range(14)]


# For each column: the tshark field, and the values that the column counts.
TSHARK_COUNTS = {
    "dns_queries": ("dns.flags.response", ("0", "False")),
    "dns_failures": ("dns.flags.rcode", [str(code) for code in range(1, 16)]),
    "mqtt_connects": ("mqtt.msgtype", ["1"]),
    "mqtt_publishes": ("mqtt.msgtype", ["3"]),
    "mqtt_refusals": ("mqtt.conack.val", "12345"),
    "coap_requests": ("coap.code", "1234567"),
    "coap_errors": ("coap.code", [str(code) for code in range(128, 192)]),
    "modbus_exceptions": ("modbus.exception_code", "123456"),
    "http_requests": ("http.request.method", ["GET"]),
}


@needs_tshark
def test_message_counts_and_macs_agree_with_tshark(run, tmp_path):
    names = ("dns", "coap", "modbus")
    synthetic = [frame for name in names for frame in EXCHANGES[name][0]]
    demo = p.read_demo_packets()
    path = tmp_path / "x"
    path.write_bytes(build_pcap([*demo[:3000], *demo[-6000:], *synthetic]))
    fields = [*dict(TSHARK_COUNTS.values()), "dns.qry.name.len", "ip.src", "eth.src"]
    command = ["tshark", "-n", "-r", path, "-Y", "!icmp && !mdns", "-T", "fields"]
    command += [f"-e{field}" for field in fields]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    rows = [dict(zip(fields, line.split("\t"), strict=True)) for line in lines]
    expected = {
        column: sum(value in list(values) for row in rows for value in row[field].split(","))
        for column, (field, values) in TSHARK_COUNTS.items()
    }

    flows = run("extract", path).frame
    assert all(expected.values())
    assert flows.select(*expected).sum().row(0, named=True) == expected
    assert flows["dns_name_max_bytes"].max() == max(
        int(row["dns.qry.name.len"] or 0) for row in rows
    )
    macs = {(row["ip.src"], row["eth.src"]) for row in rows if row["ip.src"]}
    answered = flows.filter(pl.col("protocol").is_in([6, 17]), pl.col("bwd_packets") > 0)
    for side in ("src", "dst"):
        assert set(answered.select(f"{side}_ip", f"{side}_mac").rows()) <= macs
