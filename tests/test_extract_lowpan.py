"""6LoWPAN over IEEE 802.15.4."""

import subprocess
from collections import Counter
from ipaddress import ip_address

import pytest

from tests import lowpan_packets as lp
from tests import packets as p
from tests.lowpan_packets import DATAGRAM, DST_IP, SRC_IP, build_wpan
from tests.test_extract_references import needs_tshark

COLUMNS = ("src_ip", "dst_ip", "src_port", "dst_port", "fwd_packets", "fwd_payload_bytes")
CONTEXT_DATAGRAM = b"\x7e\xf7\x12" + lp.NHC_UDP  # source context 1, destination context 2


def extract_rows(run, frames, *options, link=230):
    return run("extract", *options, stdin=p.build_pcap(frames, link)).frame.select(COLUMNS).rows()


def assign_distant_times(frames):
    """Timestamp `frames` so that each is a flow of its own."""
    return [(1000 * index, frame) for index, frame in enumerate(frames)]


@pytest.mark.parametrize("name", lp.LINKS)
def test_encapsulations(run, name):
    link, wrap = lp.LINKS[name]
    rows = extract_rows(run, [wrap(build_wpan(DATAGRAM))], link=link)
    assert rows == [(SRC_IP, DST_IP, 1000, 2000, 1, 10)]


@needs_tshark
def test_every_header_form_matches_tshark(run, tmp_path):
    contexts = [(0, "2001:db8:1:2::", 64), (1, "2001:db8:ffff::", 44), (2, "fd00::ffff:0:0:0", 77)]
    frames = [lp.build_router_advertisement(*context) for context in contexts]
    frames += lp.build_header_variants()
    path = tmp_path / "variants.pcap"
    path.write_bytes(p.build_pcap(assign_distant_times(frames), 230))
    # The heuristic that detects 6LoWPAN rejects some valid forms, so name the protocol.
    command = ["tshark", "-n", "-r", path, "-T", "fields", "-E", "occurrence=l", "-Y", "udp"]
    command += [f"-dwpan.panid=={pan_id},6lowpan" for pan_id in (0, 1, 2, 0xABCD)]
    command += ["-eipv6.src", "-eipv6.dst", "-eudp.srcport", "-eudp.dstport"]
    text = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    expected = [
        (str(ip_address(src)), str(ip_address(dst)), int(src_port), int(dst_port), 1, 10)
        for src, dst, src_port, dst_port in map(str.split, text.splitlines())
    ]
    assert run("extract", path).frame.select(COLUMNS).rows()[len(contexts) :] == expected
    assert len(expected) == len(frames) - len(contexts)


@needs_tshark
@pytest.mark.parametrize(
    "name", ["sites/cooja-rpl/VN-10N1R.pcap.zst", "formats/link/foren6_example1-rpl-collect.pcap"]
)
def test_public_captures_have_the_addresses_and_counts_of_tshark(run, public_data, name):
    path = public_data / "captures" / name
    fields = [
        "wpan.src64",
        "6lowpan.frag.tag",
        "6lowpan.src",
        "ipv6.src",
        "6lowpan.dst",
        "ipv6.dst",
    ]
    command = ["tshark", "-n", "-r", path, "-T", "fields", "-Y", "6lowpan"]
    command += [f"-e{field}" for field in fields]
    text = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    expected, datagram_addresses = Counter(), {}
    for line in text.splitlines():
        sender, tag, lowpan_src, src, lowpan_dst, dst = line.split("\t")
        if lowpan_src or src:  # else a later fragment
            datagram_addresses[sender, tag] = lowpan_src or src, lowpan_dst or dst
        expected[datagram_addresses[sender, tag]] += 1
    actual = Counter()
    for row in run("extract", path).frame.iter_rows(named=True):
        actual[row["src_ip"], row["dst_ip"]] += row["fwd_packets"]
        actual[row["dst_ip"], row["src_ip"]] += row["bwd_packets"]
    assert actual == expected


def test_rpl_messages_and_their_retransmissions_are_one_icmpv6_flow(run):
    message = build_wpan(b"\x7a\x3b\x3a\x1a\x9b\1" + bytes(26), dst=b"\xff\xff")
    flows = run("extract", stdin=p.build_pcap([(0, message)] * 5, 230)).frame
    rows = flows.select("src_ip", "dst_ip", "protocol", "fwd_packets").rows()
    assert rows == [(SRC_IP, "ff02::1a", 58, 5)]


def test_context_applies_after_its_advertisement_and_only_in_its_network(run):
    frames = [
        build_wpan(CONTEXT_DATAGRAM),
        lp.build_router_advertisement(1, "2001:db8::", 64),
        build_wpan(CONTEXT_DATAGRAM),
        build_wpan(CONTEXT_DATAGRAM, pan_ids=(5, None)),
    ]
    sources = [row[0] for row in extract_rows(run, assign_distant_times(frames))]
    assert sources == ["::212:7401:1:101", SRC_IP, "2001:db8::212:7401:1:101", "::212:7401:1:101"]


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1, 0, 2]])
@pytest.mark.parametrize(
    "first_content",
    [
        lp.IPHC_NHC + lp.NHC_UDP + bytes(48),
        b"\x41" + p.build_ip(17, p.build_udp(152, dport=2000), SRC_IP, DST_IP)[:96],
    ],
    ids=["compressed", "uncompressed"],
)
def test_fragments_join_their_datagram_in_any_order(run, first_content, order):
    fragments = lp.build_fragments(first_content)
    rows = extract_rows(run, [fragments[index] for index in order])
    assert rows == [(SRC_IP, DST_IP, 1000, 2000, 3, 152)]


def test_fragments_with_another_tag_or_sender_give_flows_without_ports(run):
    frames = [lp.build_fragments()[0], lp.build_fragments(tag=2)[1]]
    frames.append(lp.build_fragments(src=b"\0\7")[2])
    assert extract_rows(run, frames) == [
        (SRC_IP, DST_IP, 1000, 2000, 1, 48),
        (SRC_IP, DST_IP, 0, 0, 1, 64),
        ("fe80::ff:fe00:7", DST_IP, 0, 0, 1, 40),
    ]


def test_compressed_ip_in_ip_gives_inner_flow_unless_disabled(run):
    inner = b"\x7e\0" + ip_address(p.A6).packed + ip_address(p.B6).packed + lp.NHC_UDP
    capture = p.build_pcap([build_wpan(lp.IPHC_NHC + b"\xee" + inner)], 230)
    for options, expected in [([], (p.A6, 17)), (["--no-tunnels"], (SRC_IP, 41))]:
        flows = run("extract", *options, stdin=capture).frame
        assert flows.select("src_ip", "protocol").rows() == [expected]


@pytest.mark.parametrize(
    ("frame", "snap", "reason"),
    [
        (b"\2\0\7", 99, "ieee_802_15_4"),  # an acknowledgment
        (build_wpan(DATAGRAM, control=0x49), 99, "ieee_802_15_4"),  # secured
        (build_wpan(b"\x48\2" + bytes(20)), 99, "ieee_802_15_4"),  # Zigbee
        (build_wpan(b""), 99, "ieee_802_15_4"),
        (build_wpan(DATAGRAM)[:10], 99, "malformed"),
        (build_wpan(DATAGRAM[:5]), 99, "malformed"),
        (build_wpan(b"\x7e\x34" + DATAGRAM[2:]), 99, "malformed"),  # a reserved address mode
        (build_wpan(DATAGRAM), 10, "headers_cut"),
        (build_wpan(DATAGRAM), 22, "headers_cut"),
        (build_wpan(DATAGRAM), 26, "headers_cut"),
        (build_wpan(lp.IPHC_NHC + (b"\xee" + lp.IPHC_NHC) * 5 + lp.NHC_UDP), 99, "too_deep"),
    ],
    ids=range(11),
)
def test_frame_without_readable_ipv6_is_counted(run, frame, snap, reason):
    result = run("extract", stdin=p.build_pcap([frame], 230, snap=snap))
    assert p.get_packet_counts(result)["skipped"] == {reason: 1}
