"""Decode one frame into a `PACKET` record: ARP, IP and transport headers.

Each decoder reads `frame` at `offset`, stores fields in `packet`, and returns the next layer as
described in `kernel.links`.
"""

from iotctl.capture.dtypes import (
    FIRST_FRAGMENT,
    LATER_FRAGMENT,
    MAX_HEADERS,
    MAX_TUNNELS,
    NO_MESSAGE_TYPE,
    UNFRAGMENTED,
)
from iotctl.capture.kernel.base import (
    Array,
    Record,
    clear_record,
    kernel,
    read_u8,
    read_u16,
    read_u32,
    read_u48,
    read_u64,
)
from iotctl.capture.kernel.encapsulation import (
    record_cooked_header,
    record_link_header,
    record_outer_addresses,
)
from iotctl.capture.kernel.links import (
    DONE,
    HEADERS_TRUNCATED,
    IPV4,
    IPV6,
    MALFORMED,
    NOT_IP,
    TOO_DEEP,
    TRANSPORT,
    UNKNOWN_LINK,
    WPAN,
    NextLayer,
    decode_first_layer,
    decode_link_header,
    get_link_type,
)
from iotctl.capture.kernel.lowpan import decode_lowpan_layer, finish_lowpan_packet
from iotctl.capture.kernel.tunnels import decode_tunnel, is_mirror_tunnel
from iotctl.capture.protocols import (
    ARP,
    FRAGMENT_HEADER,
    ICMP,
    ICMPV6,
    IPV4_MAPPED_PREFIX,
    PROTOCOLS_WITH_PORTS,
    SCTP,
    TCP,
    UDP,
)
from iotctl.capture.skip_reasons import SkipReason

AUTHENTICATION_HEADER = 51
IPV6_OPTION_HEADERS = (0, 43, 60)  # hop-by-hop, routing, destination


@kernel
def set_ipv4_addresses(packet: Record, source: int, destination: int) -> None:
    """Store the IPv4 addresses `source` and `destination` in `packet`, mapped into IPv6."""
    packet.is_ipv6 = False
    packet.addresses[0] = packet.addresses[2] = 0
    packet.addresses[1] = IPV4_MAPPED_PREFIX | source
    packet.addresses[3] = IPV4_MAPPED_PREFIX | destination


@kernel
def set_end_offset(packet: Record, end_offset: int) -> None:
    """Store an IP header's `end_offset` in `packet`, limited to the end of the enclosing layer."""
    packet.end_offset = (
        end_offset if packet.fragment_type == FIRST_FRAGMENT else min(end_offset, packet.end_offset)
    )


@kernel
def decode_arp(frame: Array, offset: int, packet: Record) -> NextLayer:
    """Decode an ARP packet. Its sender and target become the source and destination."""
    if offset + 28 > len(frame):
        return HEADERS_TRUNCATED, offset
    if read_u32(frame, offset + 2) != 0x08000604:  # IPv4 over six-byte hardware addresses
        return NOT_IP, offset
    set_ipv4_addresses(packet, read_u32(frame, offset + 14), read_u32(frame, offset + 24))
    packet.protocol = ARP
    packet.header_length = 28
    packet.message_type = read_u16(frame, offset + 6)
    packet.payload_offset = offset + 28
    packet.arp_mac = read_u48(frame, offset + 8)
    return DONE, offset


@kernel
def mark_fragment(
    packet: Record, offset: int, datagram_id: int, fragment_offset: int, protocol: int
) -> NextLayer:
    """Mark `packet` as the fragment at `fragment_offset` of the datagram `datagram_id`.

    Only a first fragment has a `protocol` header at `offset` to decode next.
    """
    for index in range(4):
        packet.datagram_key[index] = packet.addresses[index]
    packet.datagram_key[4] = datagram_id
    packet.fragment_type = LATER_FRAGMENT if fragment_offset else FIRST_FRAGMENT
    packet.fragment_depth = packet.tunnel_depth
    if not fragment_offset:
        return TRANSPORT + protocol, offset
    packet.protocol = protocol
    packet.payload_offset = offset
    packet.payload_length = max(packet.end_offset - offset, 0)
    return DONE, offset


@kernel
def decode_ipv4(frame: Array, offset: int, packet: Record) -> NextLayer:
    """Decode an IPv4 header."""
    if offset + 20 > len(frame):
        return HEADERS_TRUNCATED, offset
    size, total_length = (read_u8(frame, offset) & 15) * 4, read_u16(frame, offset + 2)
    packet.is_anomalous = total_length == 0  # an offloaded segment
    if total_length:
        set_end_offset(packet, offset + total_length)
    if read_u8(frame, offset) >> 4 != 4 or size < 20 or offset + size > packet.end_offset:
        return MALFORMED, offset
    set_ipv4_addresses(packet, read_u32(frame, offset + 12), read_u32(frame, offset + 16))
    packet.ip_id, packet.ttl = read_u16(frame, offset + 4), read_u8(frame, offset + 8)
    protocol, fragment_field = read_u8(frame, offset + 9), read_u16(frame, offset + 6)
    if fragment_field & 0x3FFF:
        datagram_id = protocol << 32 | read_u16(frame, offset + 4)
        return mark_fragment(packet, offset + size, datagram_id, fragment_field & 0x1FFF, protocol)
    return TRANSPORT + protocol, offset + size


@kernel
def decode_ipv6(frame: Array, offset: int, packet: Record) -> NextLayer:
    """Decode the fixed IPv6 header."""
    if offset + 40 > len(frame):
        return HEADERS_TRUNCATED, offset
    if read_u8(frame, offset) >> 4 != 6:
        return MALFORMED, offset
    payload, protocol = read_u16(frame, offset + 4), read_u8(frame, offset + 6)
    if payload or protocol not in (0, TCP, UDP):  # else a jumbogram or an offloaded segment
        set_end_offset(packet, offset + 40 + payload)
    packet.is_ipv6 = True
    packet.ip_id, packet.ttl = 0, read_u8(frame, offset + 7)
    for index in range(4):
        packet.addresses[index] = read_u64(frame, offset + 8 + 8 * index)
    return TRANSPORT + protocol, offset + 40


@kernel
def decode_transport(frame: Array, protocol: int, offset: int, packet: Record) -> NextLayer:
    """Decode the transport header of the IP protocol `protocol`."""
    remaining_bytes = packet.end_offset - offset
    header_length = required_bytes = 0
    if protocol == TCP:
        # Attack tools send invalid header sizes, and split the header across fragments.
        # Such packets must still be added to a flow.
        header_length, required_bytes = (read_u8(frame, offset + 12) >> 4) * 4, 14
        if remaining_bytes < required_bytes:
            header_length, required_bytes = remaining_bytes, 4
        packet.is_anomalous |= not 20 <= header_length <= remaining_bytes
        header_length = min(header_length, remaining_bytes)
        packet.flags = read_u8(frame, offset + 13) if remaining_bytes > 13 else 0
        packet.window = read_u16(frame, offset + 14) if remaining_bytes > 15 else 0
    elif protocol in (UDP, SCTP):
        header_length, required_bytes = (8 if protocol == UDP else 12), 4
    elif protocol in (ICMP, ICMPV6):
        header_length, required_bytes = min(remaining_bytes, 8), 2
        packet.message_type = read_u16(frame, offset)
    if remaining_bytes < max(header_length, required_bytes):
        return MALFORMED, offset
    if required_bytes and offset + required_bytes > len(frame):
        return HEADERS_TRUNCATED, offset
    if protocol in PROTOCOLS_WITH_PORTS:
        packet.src_port = read_u16(frame, offset)
        packet.dst_port = read_u16(frame, offset + 2)
    packet.protocol = protocol
    packet.header_length = header_length
    packet.payload_length = remaining_bytes - header_length
    packet.payload_offset = offset + header_length
    return DONE, offset


@kernel
def decode_ip_payload(
    frame: Array, protocol: int, offset: int, packet: Record, max_depth: int
) -> NextLayer:
    """Decode the extension, tunnel or transport header of the IP protocol `protocol`.

    A tunnel is entered only while the packet's depth is less than `max_depth`.
    """
    is_extension = packet.is_ipv6 and (
        protocol == FRAGMENT_HEADER or protocol in IPV6_OPTION_HEADERS
    )
    if is_extension or protocol == AUTHENTICATION_HEADER:
        if offset + 8 > len(frame):
            return HEADERS_TRUNCATED, offset
        next_protocol, size = read_u8(frame, offset), read_u8(frame, offset + 1)
        fragment_field = read_u16(frame, offset + 2)
        if protocol == AUTHENTICATION_HEADER:
            return TRANSPORT + next_protocol, offset + 8 + 4 * size
        if protocol != FRAGMENT_HEADER:
            return TRANSPORT + next_protocol, offset + 8 + 8 * size
        if fragment_field & 0xFFF9:
            return mark_fragment(
                packet, offset + 8, read_u32(frame, offset + 4), fragment_field >> 3, next_protocol
            )
        return TRANSPORT + next_protocol, offset + 8
    if packet.tunnel_depth < max_depth:
        inner_layer, inner_offset = decode_tunnel(frame, protocol, offset)
        if inner_layer != DONE:
            packet.tunnel_depth += 1
            record_outer_addresses(packet, protocol, is_mirror_tunnel(frame, protocol, offset))
            return (inner_layer if packet.tunnel_depth <= MAX_TUNNELS else TOO_DEEP), inner_offset
    return decode_transport(frame, protocol & 0xFF, offset, packet)  # see IPHC_IN_IP


@kernel
def decode_layers(frame: Array, link: int, length: int, meter: Record, max_depth: int) -> int:
    """Decode `frame`, of link type `link` and wire size `length`, through `max_depth` tunnels.

    The fields go to `meter.packet`. Return DONE, or a negated `SkipReason`.
    """
    packet = meter.packet
    clear_record(packet)
    packet.end_offset = length
    packet.message_type = NO_MESSAGE_TYPE
    record_cooked_header(frame, link, packet)
    layer, offset = decode_first_layer(frame, link)
    for _ in range(MAX_HEADERS):
        if layer < 0:
            return layer
        if layer >= TRANSPORT:
            layer, offset = decode_ip_payload(frame, layer - TRANSPORT, offset, packet, max_depth)
        elif offset >= len(frame):
            return HEADERS_TRUNCATED
        elif layer == IPV4:
            layer, offset = decode_ipv4(frame, offset, packet)
        elif layer == IPV6:
            layer, offset = decode_ipv6(frame, offset, packet)
        elif layer == ARP:
            layer, offset = decode_arp(frame, offset, packet)
        elif layer >= WPAN:
            layer, offset = decode_lowpan_layer(frame, layer, offset, packet, meter.lowpan)
        else:
            record_link_header(frame, layer, offset, packet)
            layer, offset = decode_link_header(frame, layer, offset)
        if layer == DONE:
            return DONE
    return TOO_DEEP


@kernel
def apply_v4_quirks(frame: Array, packet: Record) -> int:
    """Change `packet` to what CICFlowMeter v4 reads from `frame`. Return 0 or a `SkipReason`."""
    if packet.is_ipv6 or packet.protocol == ARP:
        return SkipReason.V4_NOT_IPV4.value
    quoted_offset = packet.payload_offset
    is_error = packet.protocol == ICMP and packet.message_type >> 8 in (3, 4, 5, 11, 12)
    if is_error and read_u8(frame, quoted_offset + 9) == UDP:
        decode_transport(
            frame, UDP, quoted_offset + (read_u8(frame, quoted_offset) & 15) * 4, packet
        )
    if (
        packet.protocol in (TCP, UDP)
        and packet.fragment_type != LATER_FRAGMENT
        and not packet.is_anomalous
    ):
        packet.payload_length = max(
            min(packet.payload_length, len(frame) - packet.payload_offset), 0
        )
    else:
        packet.protocol = packet.src_port = packet.dst_port = 0
        packet.header_length = packet.payload_length = packet.flags = packet.window = 0
    packet.fragment_type = UNFRAGMENTED
    packet.message_type = NO_MESSAGE_TYPE
    return 0


@kernel
def decode_frame(meter: Record, frame: Array, link: int, length: int) -> int:
    """Decode `frame`, of link type `link` and wire size `length`, into `meter.packet`.

    Return 0, or the `SkipReason` of a frame that belongs to no flow.
    """
    packet = meter.packet
    max_depth = MAX_TUNNELS + 1 if meter.decodes_tunnels else 0
    while True:
        status = decode_layers(frame, link, length, meter, max_depth)
        if status == DONE:
            if packet.is_lowpan:
                finish_lowpan_packet(frame, packet, meter.lowpan)
            return apply_v4_quirks(frame, packet) if meter.is_v4 else 0
        if status == UNKNOWN_LINK:
            meter.unknown_link_counts[get_link_type(frame, link) & 0xFFFF] += 1
        if status == HEADERS_TRUNCATED and len(frame) == length:
            status = MALFORMED  # the capture is complete, so the packet itself is too short
        if status == TOO_DEEP or packet.tunnel_depth == 0:
            return -status
        max_depth = packet.tunnel_depth - 1  # the inner packet is unreadable: use the outer one
