"""Build frames and capture files byte by byte. Nothing here is ever sent."""

import struct
from functools import cache
from ipaddress import ip_address

from iotctl.capture.reader import CaptureReader
from tests.conftest import DEMO

A, B, C = "10.0.0.1", "10.0.0.2", "10.0.0.3"
A6, B6 = "2001:db8::1", "2001:db8::2"
FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
EPOCH_US = 1_700_000_000 * 10**6
SNAP = b"\xaa\xaa\x03\0\0\0\x08\0"


def build_ethernet(body, ether_type=0x800):
    return b"\x02" * 6 + b"\x04" * 6 + struct.pack(">H", ether_type) + body


def build_ip(protocol, body, src=A, dst=B, datagram_id=0, fragment_field=0, total=None):
    addresses = ip_address(src).packed + ip_address(dst).packed
    if ":" in src:
        size = len(body) if total is None else total
        return struct.pack(">IHBB", 6 << 28, size, protocol, 64) + addresses + body
    total = 20 + len(body) if total is None else total
    header = struct.pack(">BBHHHBBH", 0x45, 0, total, datagram_id, fragment_field, 64, protocol, 0)
    return header + addresses + body


def build_udp(size=10, sport=1000, dport=53, body=b""):
    body = body or bytes(size)
    return struct.pack(">HHHH", sport, dport, 8 + len(body), 0) + body


def build_tcp(flags=ACK, size=0, sport=1000, dport=80, window=512):
    return struct.pack(">HH8xBBH4x", sport, dport, 0x50, flags, window) + bytes(size)


def build_frame(protocol, body, src=A, dst=B, **fields):
    return build_ethernet(
        build_ip(protocol, body, src, dst, **fields), 0x86DD if ":" in src else 0x800
    )


def build_forward_frame(flags=ACK, size=0, **fields):
    return build_frame(6, build_tcp(flags, size, **fields))


def build_backward_frame(flags=ACK, size=0, **fields):
    return build_frame(6, build_tcp(flags, size, sport=80, dport=1000, **fields), B, A)


def build_arp(operation, src, dst, mac=1):
    body = struct.pack(">HHBBH", 1, 0x800, 6, 4, operation) + mac.to_bytes(6)
    return build_ethernet(body + ip_address(src).packed + bytes(6) + ip_address(dst).packed, 0x806)


def build_fragments(datagram, size, protocol=17, src=A, dst=B, datagram_id=7):
    parts = []
    for offset in range(0, len(datagram), size):
        content, more = datagram[offset : offset + size], offset + size < len(datagram)
        if ":" in src:
            header = struct.pack(">BxHI", protocol, offset | more, datagram_id)
            parts.append(build_frame(44, header + content, src, dst))
        else:
            fragment_field = offset // 8 | more << 13
            parts.append(
                build_frame(
                    protocol,
                    content,
                    src,
                    dst,
                    datagram_id=datagram_id,
                    fragment_field=fragment_field,
                )
            )
    return parts


def assign_times(packets):
    """Each packet is (seconds, frame), or a bare frame, a millisecond after the one before."""
    time = EPOCH_US
    for packet in packets:
        is_bare = isinstance(packet, bytes)
        time = time + 1000 if is_bare else EPOCH_US + round(packet[0] * 1e6)
        yield time, packet if is_bare else packet[1]


def build_pcap(packets, link=1, order="<", nano=False, snap=262_144):
    magic, scale = (0xA1B23C4D, 1000) if nano else (0xA1B2C3D4, 1)
    records = [struct.pack(f"{order}IHHiIII", magic, 2, 4, 0, 0, snap, link)]
    for time, data in assign_times(packets):
        sizes = len(data[:snap]), len(data)
        records += [struct.pack(f"{order}4I", time // 10**6, time % 10**6 * scale, *sizes)]
        records += [data[:snap]]
    return b"".join(records)


def build_block(block_type, body, order="<"):
    body += bytes(-len(body) % 4)
    size = struct.pack(f"{order}I", 12 + len(body))
    return struct.pack(f"{order}I", block_type) + size + body + size


def build_section(order="<"):
    return build_block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1), order)


def build_interface(link=1, order="<", resolution=6, offset_s=0):
    fields = struct.pack(f"{order}HxxI HHB3x HHq", link, 0, 9, 1, resolution, 14, 8, offset_s)
    return build_block(1, fields, order)


def build_enhanced_block(ticks, data, number=0, order="<"):
    header = struct.pack(f"{order}5I", number, ticks >> 32, ticks % 2**32, len(data), len(data))
    return build_block(6, header + data, order)


def build_pcapng(packets, link=1, order="<"):
    blocks = [build_enhanced_block(time, data, order=order) for time, data in assign_times(packets)]
    return build_section(order) + build_interface(link, order) + b"".join(blocks)


@cache
def read_demo_packets():
    with CaptureReader(DEMO / "detect.pcap.zst") as reader:
        frames = [
            (time, chunk.data[start : start + captured].tobytes())
            for chunk in reader
            for time, _, start, captured, _ in chunk.frames.tolist()
        ]
    return [((time - frames[0][0]) / 1e6, data) for time, data in frames]


def get_packet_counts(result):
    return result.recipe["steps"][0]["params"]["packets"]


# One UDP packet of 10 bytes from A:1000 to B:53, in every wrapping: (link type, frame).
_IP = build_ip(17, build_udp())
_WIFI = b"\x08\x01" + bytes(22) + SNAP + _IP
_MESH_HEADER = b"\x88\x03" + bytes(28) + b"\0\1"
_RADIOTAP = b"\0\0\x08\0\0\0\0\0"
_AVS = b"\x80\x21\x10\x01\0\0\0\x40" + bytes(56)
_OUTER = {"src": "192.0.2.1", "dst": "192.0.2.2"}


def build_ppi(body, link=105, wifi_flags=0):
    fields = struct.pack("<HH3sx HH8xH10x", 30_000, 3, b"abc", 2, 20, wifi_flags)
    return struct.pack("<BBHI", 0, 1, 8 + len(fields), link) + fields + body


def build_switch_frame(tag):
    return build_ethernet(_IP)[:12] + tag + b"\x08\0" + _IP


def build_udp_tunnel(port, body):
    return build_frame(17, build_udp(dport=port, body=body), **_OUTER)


LINKS = {
    "padded ethernet": (1, build_ethernet(_IP) + bytes(20)),
    "stacked vlans": (1, build_ethernet(b"\0\1\x81\0\0\2\x08\0" + _IP, 0x88A8)),
    "mpls": (1, build_ethernet(b"\0\1\0\xff\0\2\1\xff" + _IP, 0x8847)),
    "pseudowire": (1, build_ethernet(b"\0\2\1\xff" + bytes(4) + build_ethernet(_IP), 0x8847)),
    "pppoe": (1, build_ethernet(b"\x11\0\0\1\0\x28\0\x21" + _IP, 0x8864)),
    "llc": (1, build_ethernet(SNAP + _IP, 46)),
    "cooked": (113, bytes(14) + b"\x08\0" + _IP),
    "cooked v2": (276, b"\x08\0" + bytes(18) + _IP),
    "raw": (101, _IP),
    "loopback": (0, b"\2\0\0\0" + _IP),
    "big-endian loopback": (108, b"\0\0\0\2" + _IP),
    "ppp": (9, b"\xff\3\0\x21" + _IP),
    "compressed ppp": (9, b"\x21" + _IP),
    "nflog": (239, b"\2\0\0\0\5\0\x0a\0x\0\0\0\x2a\0\x09\0" + _IP),
    "big-endian nflog": (239, b"\2\0\0\0\0\5\0\x0ax\0\0\0\0\x2a\0\x09" + _IP),
    "wifi": (105, _WIFI),
    "radiotap": (127, _RADIOTAP + _WIFI),
    "prism": (119, b"\x44\0\0\0\x90\0\0\0" + bytes(136) + _WIFI),
    "avs": (163, _AVS + _WIFI),
    "ppi": (192, build_ppi(_WIFI)),
    "ppi ethernet": (192, build_ppi(build_ethernet(_IP), 1)),
    "ppi radiotap": (192, build_ppi(_RADIOTAP + _WIFI, 127)),
    "mesh": (105, _MESH_HEADER + b"\0\x1f" + bytes(4) + SNAP + _IP),
    "mesh with six addresses": (105, _MESH_HEADER + b"\2\x1f" + bytes(16) + SNAP + _IP),
    "mesh multicast": (105, b"\x88\x02" + bytes(22) + b"\0\1\1\x1f" + bytes(10) + SNAP + _IP),
    "qos with the mesh bit": (105, _MESH_HEADER + SNAP + _IP),
    "dsa": (284, build_switch_frame(b"\xc0\x08\0\0")),
    "edsa": (285, build_switch_frame(b"\x12\x34\0\0\xc0\x08\0\0")),
    "edsa ethertype": (1, build_switch_frame(b"\xda\xda\0\0\xc0\x08\0\0")),
    "broadcom": (281, build_switch_frame(b"\0\0\x20\1")),
    "prepended broadcom": (282, b"\0\0\x20\1" + build_ethernet(_IP)),
    "broadcom ethertype": (1, build_switch_frame(b"\x88\x74\0\0\0\1")),
    "realtek": (1, build_switch_frame(b"\x88\x99\4\0\0\0\0\1")),
    "short realtek": (1, build_switch_frame(b"\x88\x99\xa0\1")),
    "padded qos": (127, b"\0\0\x09\0\2\0\0\0\x20\x88\x01" + bytes(26) + SNAP + _IP),
    "authenticated": (1, build_frame(51, b"\x11\1" + bytes(10) + build_udp())),
}
TUNNELS = {
    "gre": build_frame(47, b"\x20\0\x08\0kkkk" + _IP, **_OUTER),
    "gre bridge": build_frame(47, b"\0\0\x65\x58" + build_ethernet(_IP), **_OUTER),
    "erspan": build_frame(47, b"\x10\0\x88\xbe" + bytes(12) + build_ethernet(_IP), **_OUTER),
    "vxlan": build_udp_tunnel(4789, b"\x08" + bytes(7) + build_ethernet(_IP)),
    "linux vxlan": build_udp_tunnel(8472, b"\x08" + bytes(7) + build_ethernet(_IP)),
    "geneve": build_udp_tunnel(6081, b"\1\0\x08\0" + bytes(8) + _IP),
    "gtp": build_udp_tunnel(2152, b"\x30\xff\0\x26teid" + _IP),
    # Without the extension flag, the next extension type must be ignored.
    "gtp sequence": build_udp_tunnel(2152, b"\x32\xff\0\x2ateid\0\1\0\x85" + _IP),
    "gtp extensions": build_udp_tunnel(
        2152, b"\x34\xff\0\x36teid\0\0\0\x85\1\x10\1\x81\2abcdef\0" + _IP
    ),
    "tzsp": build_udp_tunnel(37008, b"\1\0\0\1\1" + build_ethernet(_IP)),
    "tzsp tags": build_udp_tunnel(37008, b"\1\0\0\x12\0\x0a\1\1\x29\2\0\1\1" + _WIFI),
    "tzsp radiotap": build_udp_tunnel(37008, b"\1\0\0\x7e\1" + _RADIOTAP + _WIFI),
    "tzsp avs": build_udp_tunnel(37008, b"\1\0\0\x7f\1" + _AVS + _WIFI),
    "ip in ip": build_frame(4, _IP, **_OUTER),
}
