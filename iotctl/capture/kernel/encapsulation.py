"""Record what carries a packet: MAC addresses, its path through links, and a tunnel's addresses."""

from iotctl.capture.dtypes import IPV4_ADDRESS, IPV6_ADDRESS, NO_ADDRESS
from iotctl.capture.kernel.base import (
    Array,
    Record,
    kernel,
    mix_hash,
    read_u8,
    read_u16,
    read_u32,
    read_u48,
)
from iotctl.capture.kernel.links import ETHERNET_LAYERS, PADDED_WIFI, VLANS, WIFI

LINUX_COOKED, LINUX_COOKED_V2 = 113, 276


@kernel
def record_cooked_header(frame: Array, link: int, packet: Record) -> None:
    """If `link` is Linux cooked, store its sender, direction and interface in `packet`."""
    if link == LINUX_COOKED:
        packet.link_path = read_u32(frame, 0)
        packet.src_mac = read_u48(frame, 6) if read_u16(frame, 4) == 6 else 0
    elif link == LINUX_COOKED_V2:
        packet.link_path = read_u32(frame, 4) << 8 | read_u8(frame, 10)
        packet.src_mac = read_u48(frame, 12) if read_u8(frame, 11) == 6 else 0


@kernel
def record_link_header(frame: Array, layer: int, offset: int, packet: Record) -> None:
    """Store the MAC addresses or the VLAN of the `layer` header at `offset` in `packet`."""
    if layer in ETHERNET_LAYERS:
        packet.dst_mac, packet.src_mac = read_u48(frame, offset), read_u48(frame, offset + 6)
    elif layer in VLANS:
        packet.link_path = mix_hash(packet.link_path, 0x1000 | read_u16(frame, offset) & 0xFFF)
    elif layer in (WIFI, PADDED_WIFI):
        # The two distribution-system bits say which of the four address fields are the ends.
        direction = read_u8(frame, offset + 1) & 3
        packet.dst_mac = read_u48(frame, offset + (16 if direction & 1 else 4))
        packet.src_mac = read_u48(frame, offset + (10, 10, 16, 24)[direction])
        packet.link_path = mix_hash(packet.link_path, direction)


@kernel
def record_outer_addresses(packet: Record, protocol: int, is_mirror: bool) -> None:
    """Keep the addresses of `packet` as outer addresses, on entering a tunnel over `protocol`.

    If `is_mirror`, the tunnel only delivers captured packets, so its ends are not part of the flow.
    """
    address_type = IPV6_ADDRESS if packet.is_ipv6 else IPV4_ADDRESS
    packet.outer_type = NO_ADDRESS if is_mirror else address_type
    packet.outer_protocol = 0 if is_mirror else protocol & 0xFF
    for index in range(4):
        packet.outer_addresses[index] = 0 if is_mirror else packet.addresses[index]
