"""Decode compressed IPv6 and UDP headers: IPHC and NHC of RFC 6282, and HC1 of RFC 4944.

Headers are not expanded. Each decoder stores their fields in `packet` and returns the next layer
as in `kernel.links`, so offsets still index the captured `frame`. `lowpan` is a `LOWPAN` record.
"""

from iotctl.capture.kernel.base import Array, Record, kernel, read_u8, read_u16, read_u64
from iotctl.capture.kernel.ieee802154 import SHORT_ADDRESS_PREFIX, read_integer
from iotctl.capture.kernel.links import DONE, MALFORMED, TRANSPORT, NextLayer
from iotctl.capture.kernel.tunnels import IPHC_IN_IP
from iotctl.capture.protocols import FRAGMENT_HEADER, ICMPV6, TCP, UDP

# The high words of fe80::/64 and ff00::/8, as signed integers.
LINK_LOCAL_PREFIX, MULTICAST_PREFIX = (0xFE80 << 48) - (1 << 64), (0xFF00 << 48) - (1 << 64)
COMPRESSED_PORT_8, COMPRESSED_PORT_4 = 0xF000, 0xF0B0  # the bases of 8-bit and 4-bit ports
ROUTER_ADVERTISEMENT, CONTEXT_OPTION = 134, 34
BROADCAST_PAN_ID = 0xFFFF
MOBILITY_HEADER = 135

# The flags of an IPHC header.
NEXT_HEADER_COMPRESSED, HOP_LIMIT_MASK, HAS_CONTEXT_IDS, IS_MULTICAST = 0x400, 0x300, 0x80, 0x08
# The identifiers of NHC extension headers that are not simply skipped.
NHC_FRAGMENT, NHC_MOBILITY, NHC_IPV6 = 2, 4, 7

# The high and the low word of an address, and the offset after its inline bytes.
Address = tuple[int, int, int]


@kernel
def record_contexts(frame: Array, packet: Record, lowpan: Record) -> None:
    """Store in `lowpan` the context options (RFC 6775) of the router advertisement `packet`."""
    offset = packet.payload_offset + 8
    while True:
        size = 8 * read_u8(frame, offset + 1)
        if size == 0 or offset + size > min(packet.end_offset, len(frame)):
            break
        prefix_length = read_u8(frame, offset + 2)
        if read_u8(frame, offset) == CONTEXT_OPTION and prefix_length <= min(8 * size - 64, 128):
            context = lowpan.contexts[read_u8(frame, offset + 3) & 15]
            context.pan_id, context.prefix_length = lowpan.pan_id, prefix_length
            for index in range(2):
                word = read_u64(frame, offset + 8 + 8 * index)
                context.prefix[index] = word & build_prefix_mask(prefix_length - 64 * index)
        offset += size


@kernel
def build_prefix_mask(bit_count: int) -> int:
    """Return a word whose `bit_count` high bits are set; `bit_count` is clamped to 0 to 64."""
    return -1 << max(64 - bit_count, 0) if bit_count > 0 else 0


@kernel
def get_context(lowpan: Record, context_id: int) -> tuple[int, int, int]:
    """Return the two prefix words and the prefix length of `context_id`; ::/0 if it is unknown."""
    context = lowpan.contexts[context_id]
    if context.pan_id in (lowpan.pan_id, BROADCAST_PAN_ID):
        return context.prefix[0], context.prefix[1], context.prefix_length
    return 0, 0, 0


@kernel
def read_unicast_address(
    frame: Array, offset: int, mode: int, interface_id: int, context: tuple[int, int, int]
) -> Address:
    """Read the address at `offset`. `mode` is IPHC's context flag and two address mode bits.

    Elided bits come from the link's `interface_id`, and from `context` or the link-local prefix.
    """
    if mode == 0:
        return read_u64(frame, offset), read_u64(frame, offset + 8), offset + 16
    if mode == 4:  # the unspecified address
        return 0, 0, offset
    if mode & 3 == 1:
        interface_id, offset = read_u64(frame, offset), offset + 8
    elif mode & 3 == 2:
        interface_id, offset = SHORT_ADDRESS_PREFIX | read_u16(frame, offset), offset + 2
    if not mode & 4:
        return LINK_LOCAL_PREFIX, interface_id, offset
    high, low, prefix_length = context
    return high, low | interface_id & ~build_prefix_mask(prefix_length - 64), offset


@kernel
def read_multicast_address(
    frame: Array, offset: int, mode: int, context: tuple[int, int, int]
) -> Address:
    """Read the compressed address at `offset`; `mode`, from 1 to 4, is as for a unicast one."""
    if mode == 3:  # ff02::00XX
        return MULTICAST_PREFIX | 2 << 48, read_u8(frame, offset), offset + 1
    high = MULTICAST_PREFIX | read_u8(frame, offset) << 48
    group_size = 5 if mode == 1 else 3 if mode == 2 else 4
    group_offset = offset + (2 if mode == 4 else 1)
    low = read_integer(frame, group_offset, group_size, True)
    if mode == 4:  # based on a unicast prefix (RFC 3306)
        prefix, _, prefix_length = context
        high |= read_u8(frame, offset + 1) << 40 | min(prefix_length, 64) << 32
        high |= prefix >> 32 & 0xFFFF_FFFF
        low |= prefix << 32
    return high, low, group_offset + group_size


@kernel
def set_udp_fields(packet: Record, src_port: int, dst_port: int, offset: int) -> NextLayer:
    """Store a compressed UDP header that ends at `offset` in `packet`, as if it had 8 bytes."""
    packet.protocol, packet.src_port, packet.dst_port = UDP, src_port, dst_port
    packet.header_length = 8
    packet.payload_offset, packet.payload_length = offset, packet.end_offset - offset
    return DONE, offset


@kernel
def decode_nhc_udp(frame: Array, offset: int, packet: Record) -> NextLayer:
    """Decode the NHC header of UDP at `offset`."""
    flags = read_u8(frame, offset)
    if flags & 3 == 3:
        ports = read_u8(frame, offset + 1)
        src_port, dst_port = COMPRESSED_PORT_4 | ports >> 4, COMPRESSED_PORT_4 | ports & 15
        offset += 2
    else:
        src_size, dst_size = 2 - (flags >> 1 & 1), 2 - (flags & 1)
        src_port = read_integer(frame, offset + 1, src_size, True)
        dst_port = read_integer(frame, offset + 1 + src_size, dst_size, True)
        src_port |= COMPRESSED_PORT_8 if src_size == 1 else 0
        dst_port |= COMPRESSED_PORT_8 if dst_size == 1 else 0
        offset += 1 + src_size + dst_size
    checksum_size = 0 if flags & 4 else 2
    return set_udp_fields(packet, src_port, dst_port, offset + checksum_size)


@kernel
def decode_nhc(frame: Array, offset: int, packet: Record) -> NextLayer:
    """Decode the chain of NHC headers at `offset`."""
    while read_u8(frame, offset) >> 4 == 0xE:  # an extension header
        flags = read_u8(frame, offset)
        header_id, is_next_inline = flags >> 1 & 7, 1 - (flags & 1)
        offset += 1
        if header_id == NHC_IPV6:
            return TRANSPORT + IPHC_IN_IP, offset
        if header_id == NHC_MOBILITY:
            return TRANSPORT + MOBILITY_HEADER, offset
        if header_id == NHC_FRAGMENT and is_next_inline:  # identical to the uncompressed form
            return TRANSPORT + FRAGMENT_HEADER, offset
        next_protocol = read_u8(frame, offset)
        offset += is_next_inline
        offset += 7 if header_id == NHC_FRAGMENT else 1 + read_u8(frame, offset)
        if is_next_inline:
            return TRANSPORT + next_protocol, offset
    if read_u8(frame, offset) >> 3 == 0x1E:
        return decode_nhc_udp(frame, offset, packet)
    return MALFORMED, offset + 1


@kernel
def decode_iphc(frame: Array, offset: int, packet: Record, lowpan: Record) -> NextLayer:
    """Decode the IPHC header at `offset`, and the NHC headers after it."""
    flags = read_u16(frame, offset)
    offset += 2
    src_mode, dst_mode, is_multicast = flags >> 4 & 7, flags & 7, flags & IS_MULTICAST
    if flags >> 13 != 3 or (dst_mode > 4 if is_multicast else dst_mode == 4):  # reserved modes
        return MALFORMED, offset
    context_ids = 0
    if flags & HAS_CONTEXT_IDS:
        context_ids = read_u8(frame, offset)
        offset += 1
    offset += (4, 3, 1, 0)[flags >> 11 & 3]  # traffic class and flow label
    next_protocol = read_u8(frame, offset)
    offset += (flags & NEXT_HEADER_COMPRESSED == 0) + (flags & HOP_LIMIT_MASK == 0)

    words = packet.addresses
    context = get_context(lowpan, context_ids >> 4)
    words[0], words[1], offset = read_unicast_address(
        frame, offset, src_mode, lowpan.src_interface_id, context
    )
    context = get_context(lowpan, context_ids & 15)
    if is_multicast and dst_mode:
        words[2], words[3], offset = read_multicast_address(frame, offset, dst_mode, context)
    else:
        words[2], words[3], offset = read_unicast_address(
            frame, offset, dst_mode, lowpan.dst_interface_id, context
        )
    # An encapsulated IPHC header derives its addresses from this one.
    lowpan.src_interface_id, lowpan.dst_interface_id = words[1], words[3]
    if flags & NEXT_HEADER_COMPRESSED:
        return decode_nhc(frame, offset, packet)
    return TRANSPORT + next_protocol, offset


@kernel
def read_nibbles(frame: Array, nibble_offset: int, count: int) -> int:
    """Return the big-endian integer of `count` nibbles of `frame` at `nibble_offset`."""
    end_nibble = nibble_offset + count
    start, end = nibble_offset >> 1, (end_nibble + 1) >> 1
    value = read_integer(frame, start, end - start, True) >> 4 * (end_nibble & 1)
    return value & ((1 << 4 * count) - 1)


@kernel
def decode_hc1(frame: Array, offset: int, packet: Record, lowpan: Record) -> NextLayer:
    """Decode the HC1 header at `offset`, which follows its dispatch byte."""
    flags = read_u8(frame, offset)
    has_udp_flags = flags & 1
    udp_flags = read_u8(frame, offset + 1)
    offset += 2 + has_udp_flags  # the hop limit is always inline
    for index in range(4):
        if flags & 0x80 >> index:
            interface_id = lowpan.src_interface_id if index == 1 else lowpan.dst_interface_id
            packet.addresses[index] = interface_id if index & 1 else LINK_LOCAL_PREFIX
        else:
            packet.addresses[index] = read_u64(frame, offset)
            offset += 8
    # The remaining fields are not aligned to bytes: traffic class and flow label have 28 bits.
    nibble_offset = 2 * offset + (0 if flags & 8 else 7)
    protocol = (0, UDP, ICMPV6, TCP)[flags >> 1 & 3]
    if not protocol:
        protocol = read_nibbles(frame, nibble_offset, 2)
        nibble_offset += 2
    if not has_udp_flags:
        return TRANSPORT + protocol, (nibble_offset + 1) >> 1
    if protocol != UDP:
        return MALFORMED, offset
    src_count, dst_count = (1 if udp_flags & 0x80 else 4), (1 if udp_flags & 0x40 else 4)
    src_port = read_nibbles(frame, nibble_offset, src_count)
    dst_port = read_nibbles(frame, nibble_offset + src_count, dst_count)
    src_port |= COMPRESSED_PORT_4 if src_count == 1 else 0
    dst_port |= COMPRESSED_PORT_4 if dst_count == 1 else 0
    nibble_offset += src_count + dst_count + (4 if udp_flags & 0x20 else 8)  # length, checksum
    return set_udp_fields(packet, src_port, dst_port, (nibble_offset + 1) >> 1)
