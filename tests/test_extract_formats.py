"""Containers, link types and IP forms, and the handling of invalid files."""

import bz2
import gzip
import io
import lzma
import os
import struct
import subprocess
from compression import zstd
from ipaddress import ip_address

import numpy as np
import polars as pl
import pytest

from tests import packets as p
from tests.conftest import IOTCTL
from tests.packets import (
    A6,
    B6,
    A,
    B,
    build_frame,
    build_ip,
    build_pcap,
    build_pcapng,
    build_udp,
    get_packet_counts,
)

TCP_EXCHANGE = [
    p.build_forward_frame(p.SYN),
    p.build_backward_frame(p.SYN | p.ACK),
    p.build_forward_frame(size=100),
    p.build_backward_frame(size=700),
]
ENDPOINT_COLUMNS = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "fwd_payload_bytes")


@pytest.mark.parametrize(
    "capture",
    [
        build_pcap(TCP_EXCHANGE, order=">"),
        build_pcap(TCP_EXCHANGE, nano=True),
        build_pcap(TCP_EXCHANGE, order=">", nano=True),
        build_pcap(TCP_EXCHANGE, snap=54),
        build_pcapng(TCP_EXCHANGE),
        build_pcapng(TCP_EXCHANGE, order=">"),
        gzip.compress(build_pcapng(TCP_EXCHANGE)),
        gzip.compress(build_pcap(TCP_EXCHANGE)[:50]) + gzip.compress(build_pcap(TCP_EXCHANGE)[50:]),
        zstd.compress(build_pcap(TCP_EXCHANGE)),
        lzma.compress(build_pcap(TCP_EXCHANGE)),
        bz2.compress(build_pcap(TCP_EXCHANGE)),
    ],
    ids=range(11),
)
def test_every_container_gives_the_same_rows(run, capture):
    assert run("extract", stdin=capture).frame.equals(
        run("extract", stdin=build_pcap(TCP_EXCHANGE)).frame
    )


def test_pcapng_sections_interfaces_resolutions_and_simple_blocks(run):
    def build_datagram(port):
        return build_ip(17, build_udp(sport=port))

    capture = (
        p.build_section()
        + p.build_interface(1, resolution=9)
        + p.build_interface(101, "<", 0x80 | 10, 100)
    )
    capture += p.build_enhanced_block(
        100_250_000_999, p.build_ethernet(build_datagram(1))
    ) + p.build_block(4, bytes(8))
    capture += p.build_enhanced_block(512, build_datagram(2), number=1)
    capture += p.build_section(">") + p.build_interface(101, ">", resolution=3)
    capture += p.build_enhanced_block(101_000, build_datagram(3), order=">")
    capture += p.build_block(3, struct.pack(">I", 38) + build_datagram(4), ">")
    capture += p.build_enhanced_block(2**64 - 1, build_datagram(5), order=">")
    result = run("extract", stdin=capture)
    assert result.frame["src_port"].to_list() == [1, 2, 3, 4, 5]
    assert result.frame["timestamp"].dt.epoch("ms").to_list() == [100_250, 100_500, *[101_000] * 3]
    assert get_packet_counts(result)["untimed"] == 2


@pytest.mark.parametrize("name", p.LINKS)
def test_link_types(run, name):
    link, data = p.LINKS[name]
    flows = run("extract", stdin=build_pcap([data], link)).frame
    assert flows.select(ENDPOINT_COLUMNS).rows() == [(A, 1000, B, 53, 17, 10)]


@pytest.mark.parametrize("name", p.TUNNELS)
def test_tunnel_gives_inner_flow_unless_disabled(run, name):
    capture = build_pcap([p.TUNNELS[name]])
    assert run("extract", stdin=capture).frame.select(ENDPOINT_COLUMNS).rows() == [
        (A, 1000, B, 53, 17, 10)
    ]
    assert run("extract", "--no-tunnels", stdin=capture).frame["src_ip"].item() == "192.0.2.1"


def test_tunnel_with_unreadable_payload_gives_outer_flow(run):
    capture = build_pcap(
        [
            build_frame(17, build_udp(dport=4789, body=b"\x08 not a frame")),
            build_frame(47, bytes(4)),
        ]
    )
    assert run("extract", stdin=capture).frame["protocol"].to_list() == [17, 47]


@pytest.mark.parametrize(
    ("port", "header"),
    [
        (2152, b"\x30\x01\0\x26teid"),  # an echo request
        (2152, b"\x34\xff\0\x26teid\0\0\0\x85\0\0\0\0"),  # an extension header of size 0
        (37008, b"\1\4\0\1\1" + p.build_ethernet(b"")),  # a keep-alive
        (8472, bytes(8) + p.build_ethernet(b"")),
        (17754, b"EX\2\2"),  # an acknowledgment
    ],
    ids=range(5),
)
def test_tunnel_signalling_gives_outer_flow(run, port, header):
    capture = build_pcap([p.build_udp_tunnel(port, header + build_ip(17, build_udp()))])
    assert run("extract", stdin=capture).frame["dst_port"].to_list() == [port]


def test_message_names_each_unsupported_link_type(run, tmp_path):
    (tmp_path / "a.pcap").write_bytes(build_pcap([bytes(30)] * 2, 147))
    (tmp_path / "b.pcap").write_bytes(build_pcap([p.build_ppi(bytes(30), 227)], 192))
    stderr = run("extract", tmp_path).stderr
    assert "a.pcap gives no flows; its packets are: 2 of an unsupported link type (147)" in stderr
    assert "b.pcap gives no flows; its packets are: 1 of an unsupported link type (227)" in stderr
    assert "3 of an unsupported link type (147, 227)" in stderr


def test_ipv6_extension_headers_and_offloaded_segments(run):
    options = b"\x3c\0" + bytes(6) + b"\x11\1" + bytes(14)
    capture = [
        build_frame(0, options + build_udp(), A6, B6),
        build_frame(6, p.build_tcp(size=70_000), total=0),
    ]
    capture += [
        build_frame(6, p.build_tcp(size=80_000), A6, B6, total=0),
        build_frame(41, build_ip(17, build_udp(5), B6, A6)),
    ]
    flows = run("extract", stdin=build_pcap(capture)).frame
    assert flows.select("src_ip", "fwd_payload_bytes").rows() == [
        (A6, 10),
        (A, 70_000),
        (A6, 80_000),
        (B6, 5),
    ]


def test_ipv6_addresses_are_written_in_their_standard_form(run):
    groups = np.random.default_rng(0).choice([0, 0, 1, 0xAB, 0xF00, 0xFFFE], (500, 8))
    addresses = ["::", "::1", "1::", *(str(ip_address(g.astype(">u2").tobytes())) for g in groups)]
    capture = build_pcap(
        build_frame(17, build_udp(sport=i), address, B6) for i, address in enumerate(addresses)
    )
    assert run("extract", stdin=capture).frame["src_ip"].to_list() == addresses


@pytest.mark.parametrize("hosts", [(A, B), (A6, B6)])
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1, 0, 2]])
def test_fragments_join_their_datagram_in_any_order(run, hosts, order):
    parts = p.build_fragments(build_udp(3000), 1200, 17, *hosts)
    flows = run("extract", stdin=build_pcap(parts[index] for index in order)).frame
    columns = "dst_port", "fwd_packets", "fwd_payload_bytes", "fwd_header_min_bytes"
    assert flows.select(columns).rows() == [(53, 3, 3000, 8)]


def test_orphan_fragments_give_flow_without_ports(run):
    parts = [p.build_fragments(build_udp(100), 56, datagram_id=number)[1] for number in range(5000)]
    flows = run("extract", stdin=build_pcap((0, part) for part in parts)).frame
    assert flows.select("dst_port", "protocol", "fwd_packets").rows() == [(0, 17, 5000)]


def test_a_fragmented_tunnel_packet_counts_its_bytes_once(run):
    parts = p.build_fragments(
        b"\0\0\x08\0" + build_ip(17, build_udp(2000)), 1200, 47, "192.0.2.1", "192.0.2.2"
    )
    flows = run("extract", stdin=build_pcap(parts)).frame
    assert flows.select("src_ip", "fwd_packets", "fwd_payload_bytes").rows() == [(A, 2, 2000)]


def test_fragmented_or_invalid_tcp_header_gives_flow(run):
    header = bytearray(p.build_tcp(p.SYN, sport=2))
    header[12] = 0xF0
    capture = build_pcap(
        [*p.build_fragments(p.build_tcp(p.SYN, sport=1), 8, 6), build_frame(6, bytes(header))]
    )
    flows = run("extract", stdin=capture).frame
    assert flows.select("src_port", "fwd_packets").rows() == [(1, 3), (2, 1)]


def build_nested_packet(depth):
    return build_ip(4, build_nested_packet(depth - 1)) if depth else build_ip(17, build_udp())


@pytest.mark.parametrize(
    ("capture", "reason"),
    [
        (build_pcap([p.build_ethernet(bytes(50), 0x88CC)]), "not_ip"),
        (build_pcap([p.build_ethernet(b"\x41" + bytes(40))]), "malformed"),
        (build_pcap([p.build_forward_frame()], snap=40), "headers_cut"),
        (build_pcap([p.build_ethernet(build_nested_packet(5))]), "too_deep"),
        (build_pcap([p.build_ethernet(b"\0\1\x81\0" * 1000, 0x8100)]), "too_deep"),
        (build_pcap([b"\x08\x41" + bytes(60)], 105), "wifi_encrypted"),
        (build_pcap([b"\x80\x00" + bytes(60)], 105), "wifi_control"),
        (build_pcap([p.build_ppi(p.LINKS["wifi"][1], wifi_flags=4)], 192), "malformed"),
        (build_pcap([bytes(30)], 195), "ieee_802_15_4"),
        (build_pcap([bytes(30)], 147), "unknown_link"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_capture_without_flows_reports_skip_reason(run, capture, reason):
    result = run("extract", stdin=capture)
    assert result.frame.schema == run("extract", stdin=build_pcap(TCP_EXCHANGE)).frame.schema
    assert result.frame.is_empty()
    assert get_packet_counts(result)["skipped"] == {reason: 1}
    assert "stdin gives no flows; its packets are: 1 " in result.stderr


@pytest.mark.parametrize("container", [build_pcap, build_pcapng])
@pytest.mark.parametrize("missing", [1, 300, 760])
def test_truncated_capture_keeps_complete_packets(run, container, missing):
    result = run("extract", stdin=container(TCP_EXCHANGE)[:-missing])
    assert result.frame.equals(run("extract", stdin=container(TCP_EXCHANGE[:-1])).frame)
    assert f"truncated at offset {len(container(TCP_EXCHANGE[:-1]))}" in result.stderr


def test_truncated_gzip_keeps_decodable_packets(run):
    result = run("extract", stdin=gzip.compress(build_pcap(p.read_demo_packets()[:3000]))[:-200])
    assert 2500 < get_packet_counts(result)["packets"] < 3000
    assert "truncated" in result.stderr


def overwrite_word(capture, offset, value):
    return capture[:offset] + struct.pack("<I", value) + capture[offset + 4 :]


SECOND_RECORD, SECOND_BLOCK = len(build_pcap(TCP_EXCHANGE[:1])), len(build_pcapng(TCP_EXCHANGE[:1]))


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        (
            overwrite_word(build_pcap(TCP_EXCHANGE), SECOND_RECORD + 8, 2**31),
            f"offset {SECOND_RECORD}",
        ),
        (
            overwrite_word(build_pcap(TCP_EXCHANGE), SECOND_RECORD + 8, 9000),
            f"offset {SECOND_RECORD}",
        ),
        (build_pcap(TCP_EXCHANGE[:1]) + bytes(4096), f"offset {SECOND_RECORD}"),
        (
            overwrite_word(build_pcapng(TCP_EXCHANGE), SECOND_BLOCK + 4, 2**30),
            f"offset {SECOND_BLOCK}",
        ),
        (
            overwrite_word(build_pcapng(TCP_EXCHANGE), SECOND_BLOCK + 4, 9000),
            f"offset {SECOND_BLOCK}",
        ),
        (
            overwrite_word(build_pcapng(TCP_EXCHANGE), SECOND_BLOCK + 4, 92),
            f"offset {SECOND_BLOCK}",
        ),
        (
            overwrite_word(build_pcapng(TCP_EXCHANGE), SECOND_BLOCK + 8, 1),
            "interface that was never declared",
        ),
        (p.build_section() + p.build_interface() * 1025, "more than 1,024 interfaces"),
        (overwrite_word(gzip.compress(build_pcap(TCP_EXCHANGE)), 20, 2**32 - 1), "corrupt"),
        (b"label,capture\n", "not a pcap or pcapng capture"),
        (b"PAR1" + bytes(20), "Parquet"),
        (b"", "stdin is empty"),
        (build_pcap([])[:10], "truncated inside its header"),
    ],
    ids=range(13),
)
def test_bad_input_gives_one_line_and_no_file(run, tmp_path, capture, message):
    result = run("extract", "-o", tmp_path / "flows.parquet", stdin=capture, code=1)
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_packet_larger_than_the_read_buffer(run):
    capture = build_pcapng(
        [build_frame(6, p.build_tcp(size=3_000_000), total=0), p.build_forward_frame(size=1)]
    )
    assert run("extract", stdin=capture).frame["fwd_payload_bytes"].item() == 3_000_001


def test_a_real_pipe_works_and_loads_no_heavy_library(run):
    expected = run("extract", stdin=build_pcap(TCP_EXCHANGE)).frame
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = subprocess.run(
        [IOTCTL, "extract"],
        input=build_pcap(TCP_EXCHANGE),
        env=environment,
        capture_output=True,
        check=True,
    )
    assert pl.read_parquet(io.BytesIO(process.stdout)).equals(expected)
    imported = {line.split("|")[-1].strip() for line in process.stderr.decode().splitlines()}
    assert "llvmlite" in imported
    assert not imported & {"numba", "pandas", "sklearn", "torch"}
