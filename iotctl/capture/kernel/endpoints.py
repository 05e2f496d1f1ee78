"""The key of a flow, and the addresses and scope of its two ends."""

from iotctl.capture.dtypes import BROADCAST, FORWARD, MULTICAST, UNICAST
from iotctl.capture.kernel.base import HashKey, Record, kernel
from iotctl.capture.protocols import ARP

BROADCAST_MAC = (1 << 48) - 1
# Networks and prefix lengths: unspecified, RFC 1918, carrier-grade NAT, loopback and link-local.
PRIVATE_IPV4_NETWORKS = (
    *((0x00000000, 8), (0x0A000000, 8), (0xAC100000, 12), (0xC0A80000, 16)),
    *((0x64400000, 10), (0x7F000000, 8), (0xA9FE0000, 16)),
)


@kernel
def build_flow_key(packet: Record) -> tuple[HashKey, bool]:
    """Return the direction-independent key of `packet`, and whether its endpoints were swapped."""
    words = packet.addresses
    src, dst = (words[0], words[1], packet.src_port), (words[2], words[3], packet.dst_port)
    is_swapped = dst < src
    first, second = (dst, src) if is_swapped else (src, dst)
    tag = packet.is_ipv6 << 48 | packet.protocol << 32 | first[2] << 16 | second[2]
    return (first[0], first[1], second[0], second[1], tag), is_swapped


@kernel
def get_endpoint(flow: Record, is_source: bool) -> tuple[int, int, int]:
    """Return the two address words and the port of the source of `flow`, or of its destination."""
    key = flow.key
    if flow.is_swapped == is_source:
        return key[2], key[3], key[4] & 0xFFFF
    return key[0], key[1], key[4] >> 16 & 0xFFFF


@kernel
def get_protocol(flow: Record) -> int:
    """Return the IP protocol number of `flow`, or ARP."""
    return int(flow.key[4] >> 32 & 0xFFFF)


@kernel
def is_ipv6_flow(flow: Record) -> bool:
    """Return True if the addresses of `flow` are IPv6."""
    return bool(flow.key[4] >> 48)


@kernel
def get_cast(flow: Record, is_source: bool) -> int:
    """Return UNICAST, MULTICAST or BROADCAST for the address of one end of `flow`."""
    high, low, _ = get_endpoint(flow, is_source)
    if is_ipv6_flow(flow):
        return MULTICAST if high >> 56 & 0xFF == 0xFF else UNICAST
    if low >> 28 & 15 == 14:
        return MULTICAST
    return BROADCAST if low & 0xFFFFFFFF == 0xFFFFFFFF else UNICAST


@kernel
def is_private(flow: Record, is_source: bool) -> bool:
    """Return True if the address of one end of `flow` is unicast and not globally routable."""
    high, low, _ = get_endpoint(flow, is_source)
    if is_ipv6_flow(flow):
        # Unique local; link-local and site-local; unspecified and loopback.
        return high >> 57 & 0x7F == 0x7E or high >> 55 & 0x1FF == 0x1FD or not (high or low >> 1)
    is_match = False
    for network, length in PRIVATE_IPV4_NETWORKS:
        is_match |= (low & 0xFFFFFFFF ^ network) >> 32 - length == 0
    return is_match


@kernel
def initialize_endpoints(flow: Record, packet: Record, direction: int) -> None:
    """Store in `flow` the MAC and outer addresses of `packet`, which was sent in `direction`."""
    flow.macs[direction], flow.macs[1 - direction] = packet.src_mac, packet.dst_mac
    flow.outer_type, flow.outer_protocol = packet.outer_type, packet.outer_protocol
    for index in range(4):
        flow.outer_addresses[index ^ 2 * direction] = packet.outer_addresses[index]
    flow.dst_cast = get_cast(flow, False)
    if flow.dst_cast == UNICAST and direction == FORWARD and packet.protocol != ARP:
        # A subnet's broadcast address is known only from the link layer. Without one, assume /24.
        ends_in_255 = not packet.is_ipv6 and packet.addresses[3] & 0xFF == 0xFF
        is_assumed = ends_in_255 and not packet.dst_mac and is_private(flow, False)
        if is_assumed or (packet.dst_mac == BROADCAST_MAC and not packet.is_ipv6):
            flow.dst_cast = BROADCAST
