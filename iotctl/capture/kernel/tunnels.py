"""Decode the headers of tunnels that run over IP. Results are as in `kernel.links`."""

from iotctl.capture.kernel.base import Array, kernel, outlined_kernel, read_u8, read_u16
from iotctl.capture.kernel.links import (
    ANY_IP,
    DONE,
    ETHERNET,
    IPHC,
    IPV4,
    IPV6,
    PRISM,
    RADIOTAP,
    WIFI,
    WPAN,
    NextLayer,
)
from iotctl.capture.protocols import GRE, UDP

IP_IN_IP, IPV6_IN_IP = 4, 41
IPHC_IN_IP = 0x100 | IPV6_IN_IP  # the inner header is compressed; the low byte is the protocol
VXLAN_PORTS = (4789, 8472)  # IANA's, and the default of Linux
GENEVE_PORT, GTP_U_PORT, TZSP_PORT, ZEP_PORT = 6081, 2152, 37008, 17754
TZSP_END_TAG = 1
ERSPAN, ERSPAN_3 = 0x88BE, 0x22EB


@kernel
def decode_gre(frame: Array, offset: int) -> NextLayer:
    """Decode the GRE header of `frame` at `offset`, and an ERSPAN header after it."""
    flags, ether_type = read_u16(frame, offset), read_u16(frame, offset + 2)
    offset += 4
    for optional_field in (0xC000, 0x2000, 0x1000, 0x80):  # checksum, key, sequence, acknowledgment
        offset += 4 if flags & optional_field else 0
    if ether_type == ERSPAN:
        return ETHERNET, offset + (8 if flags & 0x1000 else 0)
    if ether_type == ERSPAN_3:
        return ETHERNET, offset + (20 if read_u8(frame, offset + 11) & 1 else 12)
    return ether_type, offset


@outlined_kernel
def decode_gtp(frame: Array, offset: int) -> NextLayer:
    """Decode the GTP-U header at `offset` and its extension headers; DONE if it is signalling."""
    flags = read_u8(frame, offset)
    if flags >> 4 != 3 or read_u8(frame, offset + 1) != 0xFF:  # version 1, a G-PDU
        return DONE, offset
    offset += 12 if flags & 7 else 8
    while flags & 4 and read_u8(frame, offset - 1):  # a header ends with the next one's type
        size = 4 * read_u8(frame, offset)
        if size == 0:
            return DONE, offset
        offset += size
    return ANY_IP, offset


@outlined_kernel
def decode_tzsp(frame: Array, offset: int) -> NextLayer:
    """Decode the TZSP header at `offset` and its tagged fields; DONE if it carries no frame."""
    if read_u16(frame, offset) >> 1 != 0x80:  # version 1, a received or a transmitted frame
        return DONE, offset
    encapsulation = read_u16(frame, offset + 2)
    offset += 4
    while offset < len(frame) and read_u8(frame, offset) != TZSP_END_TAG:
        is_padding = read_u8(frame, offset) == 0
        offset += 1 if is_padding else 2 + read_u8(frame, offset + 1)
    offset += 1
    if encapsulation == 1:
        return ETHERNET, offset
    if encapsulation in (119, 127):
        return PRISM, offset
    return (WIFI if encapsulation == 18 else RADIOTAP if encapsulation == 126 else DONE), offset


@outlined_kernel
def decode_zep(frame: Array, offset: int) -> NextLayer:
    """Decode the ZEP header at `offset`, with which sniffers forward 802.15.4 frames."""
    if read_u16(frame, offset) != 0x4558:  # "EX"
        return DONE, offset
    if read_u8(frame, offset + 2) == 1:
        return WPAN, offset + 16
    return (WPAN if read_u16(frame, offset + 2) == 0x0201 else DONE), offset + 32  # version 2 data


@kernel
def is_mirror_tunnel(frame: Array, protocol: int, offset: int) -> bool:
    """Return True if the tunnel whose `protocol` header is at `offset` carries captured frames.

    The outer addresses of such a tunnel are the sniffer's and the collector's.
    """
    selector = read_u16(frame, offset + 2)  # GRE's EtherType, or UDP's destination port
    if protocol == GRE:
        return selector in (ERSPAN, ERSPAN_3)
    return protocol == UDP and selector in (TZSP_PORT, ZEP_PORT)


@kernel
def decode_tunnel(frame: Array, protocol: int, offset: int) -> NextLayer:
    """Return the layer inside the `protocol` header at `offset`, or DONE if it is no tunnel."""
    if protocol == UDP:
        port, first_byte = read_u16(frame, offset + 2), read_u8(frame, offset + 8)
        if port in VXLAN_PORTS and first_byte & 0x08:
            return ETHERNET, offset + 16
        if port == GENEVE_PORT and first_byte >> 6 == 0:
            return read_u16(frame, offset + 10), offset + 16 + 4 * first_byte
        if port == GTP_U_PORT:
            return decode_gtp(frame, offset + 8)
        if port == TZSP_PORT:
            return decode_tzsp(frame, offset + 8)
        if port == ZEP_PORT:
            return decode_zep(frame, offset + 8)
    elif protocol == GRE:
        return decode_gre(frame, offset)
    elif protocol in (IP_IN_IP, IPV6_IN_IP):
        return (IPV4 if protocol == IP_IN_IP else IPV6), offset
    elif protocol == IPHC_IN_IP:
        return IPHC, offset
    return DONE, offset
