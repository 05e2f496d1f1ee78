"""The functions that Python calls, with the array types in `dtypes.SIGNATURES`.

A single record is passed as an array of length 1.
"""

import numpy as np

from iotctl.capture.dtypes import IPV4_ADDRESS, IPV6_ADDRESS, MAC_ADDRESS, NO_ADDRESS, ROW
from iotctl.capture.kernel.addresses import write_address_lines
from iotctl.capture.kernel.base import (
    CACHE_LINE_BYTES,
    PREFETCH_DISTANCE,
    Array,
    Record,
    kernel,
    prefetch_element,
    prefetch_record,
)
from iotctl.capture.kernel.endpoints import get_endpoint, is_ipv6_flow
from iotctl.capture.kernel.features import compute_features
from iotctl.capture.kernel.hash_table import rehash_entry, rehash_table
from iotctl.capture.kernel.hosts import restore_hosts
from iotctl.capture.kernel.loop import meter_frames
from iotctl.capture.kernel.pcap import scan_pcap, scan_pcapng

WORDS_PER_ROW = ROW.itemsize // 8
WORDS_PER_CACHE_LINE = CACHE_LINE_BYTES // 8


@kernel
def scan_records(cursors: Array, data: Array, frames: Array) -> int:
    """Append the packets of `data` to `frames`, advancing `cursors[0]`. Return a `ScanStatus`."""
    cursor = cursors[0]
    return (
        scan_pcapng(cursor, data, frames) if cursor.is_pcapng else scan_pcap(cursor, data, frames)
    )


@kernel
def feed_frames(meters: Array, flows: Array, buckets: Array, data: Array, frames: Array) -> int:
    """Meter `frames`, which index into `data`. Return the number of frames consumed."""
    return meter_frames(meters[0], flows, buckets, data, frames)


@kernel
def set_address(address: Record, high: int, low: int, address_type: int) -> None:
    """Store `high`, `low` and `address_type` in the record `address`."""
    address.high, address.low, address.address_type = high, low, address_type


@kernel
def copy_addresses(flow: Record, addresses: Array, index: int, stride: int) -> None:
    """Copy the `ADDRESS_COLUMNS` of `flow` to `addresses`, from `index` in steps of `stride`."""
    ip_type = IPV6_ADDRESS if is_ipv6_flow(flow) else IPV4_ADDRESS
    for side in range(2):
        high, low, _ = get_endpoint(flow, side == 0)
        set_address(addresses[index + side * stride], high, low, ip_type)
        mac_type = MAC_ADDRESS if flow.macs[side] else NO_ADDRESS
        set_address(addresses[index + (2 + side) * stride], 0, flow.macs[side], mac_type)
        high, low = flow.outer_addresses[2 * side], flow.outer_addresses[2 * side + 1]
        set_address(addresses[index + (4 + side) * stride], high, low, flow.outer_type)
    mac = flow.messages.arp_conflict_mac
    set_address(addresses[index + 6 * stride], 0, mac, MAC_ADDRESS if mac else NO_ADDRESS)


@kernel
def tabulate_flows(
    meters: Array,
    flows: Array,
    slots: Array,
    rows: Array,
    words: Array,
    word_indices: Array,
    columns: Array,
    addresses: Array,
) -> int:
    """Write the row words `word_indices` of the flows in `slots` to `columns`, and their addresses.

    `rows` and `words` are two views of one small buffer. Transposing a block of rows at a time
    writes whole cache lines of each column.
    """
    for first in range(0, len(slots), len(rows)):
        row_count = min(len(rows), len(slots) - first)
        for index in range(row_count):
            flow = flows[slots[first + index]]
            prefetch_record(flows[slots[min(first + index + PREFETCH_DISTANCE, len(slots) - 1)]])
            compute_features(flow, rows[index], meters[0].is_v4)
            copy_addresses(flow, addresses, first + index, len(slots))
        for column in range(len(word_indices)):
            word_index, start = word_indices[column], column * len(slots) + first
            for index in range(0, len(rows), WORDS_PER_CACHE_LINE):
                prefetch_element(columns, start + len(rows) + index)  # for the next block
            for index in range(row_count):
                position = np.uintp(start + index)
                columns[position] = words[np.uintp(index * WORDS_PER_ROW + word_index)]
    return 0


@kernel
def format_addresses(addresses: Array, cache: Array, line_numbers: Array, text: Array) -> int:
    """Call `write_address_lines` with `addresses`, `cache`, `line_numbers` and `text`."""
    return write_address_lines(addresses, cache, line_numbers, text)


@kernel
def restore_meter(
    meters: Array, flows: Array, buckets: Array, slots: Array, events: Array, volumes: Array
) -> int:
    """Rehash the loaded tables and the flows in `slots`, and replay `events` and `volumes`."""
    meter = meters[0]
    for slot in slots:
        rehash_entry(meter.hash_seed, flows, buckets, slot)
    rehash_table(meter.hash_seed, meter.fragments)
    rehash_table(meter.hash_seed, meter.arp_table)
    rehash_table(meter.hash_seed, meter.host_names)
    restore_hosts(meter, events, volumes)
    return 0
