"""Build IEEE 802.15.4 frames with 6LoWPAN payloads. Nothing here is ever sent."""

import random
import struct
from ipaddress import ip_address
from itertools import product

from tests import packets as p

SRC, DST = bytes.fromhex("0012740100010101"), bytes.fromhex("0012740200020202")
SRC_IP, DST_IP = "fe80::212:7401:1:101", "fe80::212:7402:2:202"
ADDRESS_MODES = {0: 0, 2: 2, 8: 3}  # by address size
IPHC_INLINE, IPHC_NHC = b"\x7a\x33", b"\x7e\x33"  # both addresses are elided
NHC_UDP = b"\xf0" + struct.pack(">HHH", 1000, 2000, 0)
UDP = p.build_udp(dport=2000)
DATAGRAM = IPHC_NHC + NHC_UDP + bytes(10)
RPL_OPTION = b"\x63\4\0\x1e\1\0"


def build_wpan(body, src=SRC, dst=DST, control=0x41, pan_ids=(0xABCD, None)):
    """Build a frame without a checksum. `pan_ids` has the destination's and the source's."""
    control |= ADDRESS_MODES[len(dst)] << 10 | ADDRESS_MODES[len(src)] << 14
    frame = struct.pack("<H", control) + (b"" if control & 0x100 else b"\7")
    for pan_id, address in zip(pan_ids, (dst, src), strict=True):
        frame += (b"" if pan_id is None else struct.pack("<H", pan_id)) + address[::-1]
    return frame + body


def append_checksum(frame):
    checksum = 0
    for byte in frame:
        checksum ^= byte
        for _ in range(8):
            checksum = checksum >> 1 ^ 0x8408 * (checksum & 1)
    return frame + struct.pack("<H", checksum)


def build_tap(frame, checksum_type):
    channel = struct.pack("<HHHBx", 3, 3, 11, 0)
    return struct.pack("<xxH", 20) + channel + struct.pack("<HHB3x", 0, 1, checksum_type) + frame


def build_zep(header, frame):
    return p.build_udp_tunnel(17754, header + bytes([len(frame) + 2]) + append_checksum(frame))


# For each encapsulation: its link type, and a function that wraps a frame without a checksum.
LINKS = {
    "checksum": (195, append_checksum),
    "no checksum": (230, bytes),
    "physical header": (215, lambda f: b"\0\0\0\0\xa7" + bytes([len(f) + 2]) + append_checksum(f)),
    "tap": (283, lambda frame: build_tap(frame, 0)),
    "tap with 16-bit checksum": (283, lambda frame: build_tap(append_checksum(frame), 1)),
    "tap with 32-bit checksum": (283, lambda frame: build_tap(frame + bytes(4), 2)),
    "zep 1": (1, lambda frame: build_zep(b"EX\1\x0b\0\0\1" + bytes(8), frame)),
    "zep 2": (1, lambda frame: build_zep(b"EX\2\1\x0b\0\0\1" + bytes(23), frame)),
}


def build_router_advertisement(context_id, prefix, prefix_length, **fields):
    option = struct.pack(">BBBBxxH", 34, 3, prefix_length, 0x10 | context_id, 60)
    link_address_option = b"\1\2" + SRC + bytes(6)
    message = b"\x86" + bytes(15) + link_address_option + option + ip_address(prefix).packed
    return build_wpan(IPHC_INLINE + b"\x3a" + message, **fields)


def build_fragments(first_content=IPHC_NHC + NHC_UDP + bytes(48), tag=1, **fields):
    """Build the three fragments of a 200-byte datagram. `first_content` stands for 96 bytes."""
    header = struct.pack(">BH", 200, tag)
    bodies = [b"\xc0" + header + first_content]
    bodies += [b"\xe0" + header + b"\x0c" + bytes(64), b"\xe0" + header + b"\x14" + bytes(40)]
    return [build_wpan(body, **fields) for body in bodies]


def build_iphc_variants(rng):
    """Yield a payload for each valid pair of address modes, with random other fields."""
    src_sizes = dict(enumerate([16, 8, 2, 0, 0, 8, 2, 0]))
    dst_sizes = {0: 16, 1: 8, 2: 2, 3: 0, 5: 8, 6: 2, 7: 0, 8: 16, 9: 6, 10: 4, 11: 1, 12: 6}
    for src_mode, dst_mode in product(src_sizes, dst_sizes):
        flow_mode, hop_mode, has_context_ids = rng.randrange(4), rng.randrange(4), rng.randrange(2)
        flags = 3 << 13 | flow_mode << 11 | hop_mode << 8 | has_context_ids << 7
        header = struct.pack(">H", flags | src_mode << 4 | dst_mode)
        header += bytes([rng.randrange(4) << 4 | rng.randrange(4)] * has_context_ids)
        header += bytes([4, 3, 1, 0][flow_mode]) + b"\x11" + b"\x40" * (hop_mode == 0)
        yield header + rng.randbytes(src_sizes[src_mode] + dst_sizes[dst_mode]) + UDP


def build_nhc_variants(rng):
    for flags in range(8):
        field_size = [4, 3, 3, 1][flags & 3] + (0 if flags & 4 else 2)
        yield IPHC_NHC + bytes([0xF0 | flags]) + rng.randbytes(field_size) + bytes(10)
    yield IPHC_NHC + b"\xe0\x11\6" + RPL_OPTION + UDP
    yield IPHC_NHC + b"\xe1\6" + RPL_OPTION + b"\xe7\2\1\0" + NHC_UDP + bytes(10)
    yield IPHC_NHC + b"\xe3\6\3\0\0\0\0\0" + NHC_UDP + bytes(10)
    yield IPHC_NHC + b"\xe4\x11\0\0\0\0\0\0\1" + UDP
    yield IPHC_NHC + b"\xe5\0\0\0\0\0\0\1" + NHC_UDP + bytes(10)
    yield IPHC_INLINE + b"\0\x11\0" + RPL_OPTION + UDP
    yield IPHC_INLINE + b"\x29" + p.build_ip(17, UDP, p.A6, p.B6)
    yield b"\x7e\0" + rng.randbytes(32) + b"\xe1\6" + RPL_OPTION + b"\xee" + DATAGRAM


def build_hc1_variants(rng):
    for address_flags in range(16):
        addresses = rng.randbytes(8 * (4 - address_flags.bit_count()))
        yield bytes([0x42, address_flags << 4 | 0x0A, 64]) + addresses + UDP
    yield b"\x42\xf8\x40\x11" + UDP
    yield b"\x42\xf0\x40\0\0\0\1\x10" + UDP
    for port_flags, has_flow_label in product(range(4), range(2)):
        nibble_count = 7 * has_flow_label + 12 - 3 * port_flags.bit_count()
        header = bytes([0x42, 0xF3 if has_flow_label else 0xFB, port_flags << 6 | 0x20, 64])
        yield header + rng.randbytes((nibble_count + 1) // 2) + bytes(10)


def build_dispatch_variants(rng):
    yield b"\x41" + p.build_ip(17, UDP, p.A6, p.B6)
    for flags, size in [(0x85, 16), (0x95, 10), (0xA5, 10), (0xB5, 4), (0xBF, 5)]:
        yield bytes([flags]) + rng.randbytes(size) + DATAGRAM
    yield b"\xb5\0\1\x80\1\x50\7" + DATAGRAM
    for routing_header in (b"\x80\5\1\2\3", b"\x83\5\1", b"\x81\1abcd\x82\5\1\2"):
        yield b"\xf1" + routing_header + DATAGRAM


def build_mac_variants():
    short_src, short_dst = b"\x12\x34", b"\x56\x78"
    for src, dst, control in product((SRC, short_src), (DST, short_dst), (1, 0x1001, 0x2001)):
        has_one_pan_id = control == 0x2001 and (src, dst) == (SRC, DST)
        yield build_wpan(DATAGRAM, src, dst, control, (1, None if has_one_pan_id else 2))
        yield build_wpan(DATAGRAM, src, dst, control | 0x40, (None if has_one_pan_id else 1, None))
    inline_datagram = b"\x7e\x22\0\1\0\2" + NHC_UDP + bytes(10)
    for src, dst, control, pan_ids in [
        (SRC, b"", 0x0001, (None, 1)),
        (b"", DST, 0x0001, (1, None)),
        (SRC, b"", 0x2001, (None, 1)),
        (SRC, b"", 0x2041, (None, None)),
        (b"", DST, 0x2001, (1, None)),
        (b"", DST, 0x2041, (None, None)),
        (b"", b"", 0x2001, (None, None)),
        (b"", b"", 0x2041, (1, None)),
    ]:
        yield build_wpan(inline_datagram, src, dst, control, pan_ids)
    yield build_wpan(DATAGRAM, control=0x2101)
    yield build_wpan(b"\2\x0f\0\0\x80\x3f" + DATAGRAM, control=0x2201)
    yield build_wpan(b"\0\x3f\4\x90abcd\0\xf8" + DATAGRAM, control=0x2201)


def build_header_variants():
    """Return frames that cover every header form. Each is UDP with 10 bytes of payload."""
    rng = random.Random(0)
    builders = build_iphc_variants, build_nhc_variants, build_hc1_variants, build_dispatch_variants
    return [*build_mac_variants(), *(build_wpan(body) for build in builders for body in build(rng))]
