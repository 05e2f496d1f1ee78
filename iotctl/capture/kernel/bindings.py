"""What hosts announce about themselves: their MAC address by ARP, and their name by DHCP."""

from iotctl.capture.dtypes import ARP_BINDING_TIMEOUT_US, MAX_HOST_NAME_BYTES
from iotctl.capture.kernel.base import (
    Array,
    Record,
    hash_bytes,
    kernel,
    outlined_kernel,
    read_u8,
    read_u32,
    read_u48,
)
from iotctl.capture.kernel.hash_table import get_or_add_entry, remove_entry
from iotctl.capture.kernel.hosts import record_conflict

ARP_KEY_TAG = 8  # the last word of a binding's key, as checkpoints store it
DHCP_SERVER_PORT = 67
DHCP_ETHERNET_REQUEST, DHCP_COOKIE = 0x010106, 0x63825363
DHCP_PAD, DHCP_HOST_NAME, DHCP_END = 0, 12, 255


@kernel
def record_arp_binding(meter: Record) -> None:
    """Store the binding that the ARP packet `meter.packet` claims; a changed MAC is a conflict.

    Bindings are kept much longer than the windows, because a host may send no ARP for minutes.
    """
    packet, now = meter.packet, meter.progress.clock
    address = packet.addresses[1]
    if not address & 0xFFFFFFFF:  # a probe from 0.0.0.0 claims no address
        return
    key = (0, address, 0, 0, ARP_KEY_TAG)
    slot, is_known = get_or_add_entry(meter.hash_seed, meter.arp_table, key)
    binding = meter.arp_table.entries[slot]
    is_current = is_known and abs(now - binding.time) <= ARP_BINDING_TIMEOUT_US
    if not is_current:
        binding.first_mac = packet.arp_mac
    elif binding.mac != packet.arp_mac:
        packet.is_arp_conflict = True
        record_conflict(meter)
    packet.is_first_owner = binding.first_mac == packet.arp_mac
    binding.mac, binding.time = packet.arp_mac, now


@kernel
def store_host_name(meter: Record, mac: int, name: Array) -> None:
    """Append `name` to the host names of `meter`, unless it is the latest name of `mac`."""
    table, key = meter.host_names, (mac, 0, 0, 0, 0)
    slot, is_known = get_or_add_entry(meter.hash_seed, table, key)
    if is_known:
        entry = table.entries[slot]
        if hash_bytes(0, entry.text[:], 0, entry.length) == hash_bytes(0, name, 0, len(name)):
            return
        remove_entry(table.entries, table.buckets, slot)  # it stays in the ring buffer
        slot, _ = get_or_add_entry(meter.hash_seed, table, key)
    entry = table.entries[slot]
    entry.time, entry.length = meter.packet.time, len(name)
    for index in range(len(name)):
        entry.text[index] = name[index]


@outlined_kernel
def record_host_name(meter: Record, frame: Array) -> None:
    """If `meter.packet` is a DHCP request with a host name in `frame`, store the name by MAC."""
    start = meter.packet.payload_offset
    if read_u32(frame, start) >> 8 != DHCP_ETHERNET_REQUEST:
        return
    if read_u32(frame, start + 236) != DHCP_COOKIE:
        return
    offset, stop = start + 240, min(start + meter.packet.payload_length, len(frame))
    while offset < stop and read_u8(frame, offset) != DHCP_END:
        option, length = read_u8(frame, offset), read_u8(frame, offset + 1)
        if option == DHCP_HOST_NAME and 0 < length <= stop - offset - 2:
            name = frame[offset + 2 : offset + 2 + min(length, MAX_HOST_NAME_BYTES)]
            store_host_name(meter, read_u48(frame, start + 28), name)
            return
        offset += 1 if option == DHCP_PAD else 2 + length
