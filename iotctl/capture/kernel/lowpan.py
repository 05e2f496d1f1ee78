"""Decode the 6LoWPAN adaptation layer (RFC 4944): mesh, broadcast, fragment and routing headers.

Results are as in `kernel.links`. `lowpan` is a `LOWPAN` record.
"""

from iotctl.capture.dtypes import FIRST_FRAGMENT, LATER_FRAGMENT
from iotctl.capture.kernel.base import Array, Record, kernel, outlined_kernel, read_u8, read_u32
from iotctl.capture.kernel.ieee802154 import (
    EXTENDED_ADDRESS_SIZE,
    NOT_LOWPAN,
    SHORT_ADDRESS_SIZE,
    decode_wpan,
    derive_interface_id,
    read_integer,
)
from iotctl.capture.kernel.links import (
    DONE,
    HEADERS_TRUNCATED,
    IPHC,
    IPV6,
    LOWPAN,
    MALFORMED,
    NextLayer,
)
from iotctl.capture.kernel.lowpan_compression import (
    LINK_LOCAL_PREFIX,
    ROUTER_ADVERTISEMENT,
    decode_hc1,
    decode_iphc,
    record_contexts,
)
from iotctl.capture.protocols import FRAGMENT_HEADER, ICMPV6

# Dispatch bytes. A fragment's has the high bits of the datagram size in its three low bits.
UNCOMPRESSED, HC1, BROADCAST, FRAG1, FRAGN, PAGE_1 = 0x41, 0x42, 0x50, 0xC0, 0xE0, 0xF1
RPL_INFORMATION = 5  # a type of critical routing header; lower types are source routes
# Separates the keys of 6LoWPAN datagrams from those of IP datagrams, which are not negative.
DATAGRAM_KEY_FLAG = -1 << 63


@kernel
def decode_mesh_header(frame: Array, offset: int, lowpan: Record) -> int:
    """Replace the link addresses in `lowpan` by the mesh header's at `offset`; return its end."""
    flags = read_u8(frame, offset)
    offset += 2 if flags & 15 == 15 else 1  # a large hop count has its own byte
    src_size = SHORT_ADDRESS_SIZE if flags & 0x20 else EXTENDED_ADDRESS_SIZE
    dst_size = SHORT_ADDRESS_SIZE if flags & 0x10 else EXTENDED_ADDRESS_SIZE
    src_address = read_integer(frame, offset, src_size, True)
    dst_address = read_integer(frame, offset + src_size, dst_size, True)
    lowpan.src_interface_id = derive_interface_id(src_address, src_size)
    lowpan.dst_interface_id = derive_interface_id(dst_address, dst_size)
    return offset + src_size + dst_size


@kernel
def skip_routing_headers(frame: Array, offset: int) -> int:
    """Return the offset after the 6LoRH headers (RFC 8138) at `offset`."""
    while read_u8(frame, offset) >> 6 == 2:
        flags, header_type = read_u8(frame, offset), read_u8(frame, offset + 1)
        if flags & 0x20:  # elective: the length is explicit
            offset += 2 + (flags & 31)
        elif header_type == RPL_INFORMATION:  # the instance and a byte of the rank may be elided
            offset += 5 - (flags >> 1 & 1) - (flags & 1)
        elif header_type < RPL_INFORMATION:
            offset += 2 + (((flags & 31) + 1) << header_type)
        else:
            break
    return offset


@kernel
def decode_dispatch(frame: Array, offset: int, packet: Record, lowpan: Record) -> NextLayer:
    """Decode the headers from `offset` up to IPHC or IPv6, in the order that RFC 4944 requires."""
    if read_u8(frame, offset) >> 6 == 2:
        offset = decode_mesh_header(frame, offset, lowpan)
    if read_u8(frame, offset) == BROADCAST:
        offset += 2
    packet.is_lowpan = packet.is_ipv6 = True
    key = lowpan.datagram_key
    key[4] = 0
    dispatch = read_u8(frame, offset) & 0xF8
    if dispatch in (FRAG1, FRAGN):
        key[0] = key[2] = LINK_LOCAL_PREFIX
        key[1], key[3] = lowpan.src_interface_id, lowpan.dst_interface_id
        key[4] = DATAGRAM_KEY_FLAG | read_u32(frame, offset) & 0x7FF_FFFF  # size and tag
        offset += 4
    if dispatch == FRAGN:
        # These values remain only if the first fragment is never found.
        for index in range(4):
            packet.addresses[index] = key[index]
        packet.protocol, packet.fragment_type = FRAGMENT_HEADER, LATER_FRAGMENT
        packet.payload_length = packet.end_offset - (offset + 1)
        return DONE, offset + 1
    if read_u8(frame, offset) == PAGE_1:
        offset = skip_routing_headers(frame, offset + 1)
    dispatch = read_u8(frame, offset)
    if dispatch == UNCOMPRESSED:
        return IPV6, offset + 1
    if dispatch == HC1:
        return decode_hc1(frame, offset + 1, packet, lowpan)
    return (IPHC if dispatch >> 5 == 3 else NOT_LOWPAN), offset


@outlined_kernel
def decode_lowpan_layer(
    frame: Array, layer: int, offset: int, packet: Record, lowpan: Record
) -> NextLayer:
    """Decode the 802.15.4 or 6LoWPAN header of type `layer` at `offset`."""
    if layer == IPHC:
        layer, offset = decode_iphc(frame, offset, packet, lowpan)
    elif layer == LOWPAN:
        layer, offset = decode_dispatch(frame, offset, packet, lowpan)
    else:
        return decode_wpan(frame, layer, offset, packet, lowpan)
    if layer != NOT_LOWPAN and offset > packet.end_offset:
        return MALFORMED, offset
    return (HEADERS_TRUNCATED if offset > len(frame) else layer), offset


@outlined_kernel
def finish_lowpan_packet(frame: Array, packet: Record, lowpan: Record) -> None:
    """Mark the decoded `packet` if it is a 6LoWPAN fragment, and learn its contexts.

    A first fragment is marked only now, so that the IP headers in it cannot extend `end_offset`
    past the frame. Each fragment then counts its own payload bytes.
    """
    if lowpan.datagram_key[4]:
        for index in range(5):
            packet.datagram_key[index] = lowpan.datagram_key[index]
        if packet.protocol != FRAGMENT_HEADER or packet.fragment_type != LATER_FRAGMENT:
            packet.fragment_type = FIRST_FRAGMENT
        packet.fragment_depth = packet.tunnel_depth
    if packet.protocol == ICMPV6 and packet.message_type == ROUTER_ADVERTISEMENT << 8:
        record_contexts(frame, packet, lowpan)
