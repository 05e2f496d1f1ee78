"""Assign IP fragments to flows. Only the first fragment of a datagram contains the ports.

A later fragment that arrives before the first one is pending until that arrives or a timeout
passes. Fragments are numbered in order of arrival and stored in a ring buffer.
"""

from iotctl.capture.dtypes import (
    FIRST_FRAGMENT_TIMEOUT_US,
    FRAGMENT_TIMEOUT_US,
    LATER_FRAGMENT,
    MAX_FRAGMENTS,
)
from iotctl.capture.kernel.base import Record, copy_record, kernel
from iotctl.capture.kernel.hash_table import (
    ABSENT,
    compute_bucket,
    find_entry,
    insert_entry,
    read_key,
    remove_entry,
)

NO_FRAGMENT = -1


@kernel
def inherit_first_fragment(packet: Record, first: Record, time: int, length: int) -> None:
    """Turn `packet` into a later fragment of `first`, with `time` and `length` payload bytes."""
    capture_index = packet.capture_index
    copy_record(packet, first)
    packet.capture_index = capture_index
    packet.time = time
    packet.fragment_type = LATER_FRAGMENT
    packet.header_length = packet.flags = packet.window = 0
    # In a fragmented tunnel packet, the inner IP header has already given the total length.
    packet.payload_length = length if first.tunnel_depth == first.fragment_depth else 0


@kernel
def register_fragment(meter: Record) -> tuple[bool, int]:
    """Store the fragment `meter.packet`, or complete it from its stored first fragment.

    Return whether it can be added to a flow now, and the number of the latest fragment that was
    pending on it.
    """
    fragments, packet = meter.fragments, meter.packet
    entries, buckets = fragments.entries, fragments.buckets
    key = read_key(packet.datagram_key)
    bucket = compute_bucket(meter.hash_seed, buckets, key)
    slot = find_entry(entries, buckets, bucket, key)
    previous = NO_FRAGMENT
    if slot != ABSENT:
        existing = entries[slot]
        if existing.is_pending:
            previous = (
                fragments.added_count - 1 - (fragments.added_count - 1 - slot) % MAX_FRAGMENTS
            )
        elif (
            packet.fragment_type == LATER_FRAGMENT
            and abs(packet.time - existing.packet.time) <= FIRST_FRAGMENT_TIMEOUT_US
        ):
            inherit_first_fragment(packet, existing.packet, packet.time, packet.payload_length)
            return True, NO_FRAGMENT
        remove_entry(entries, buckets, slot)
    slot = fragments.added_count % MAX_FRAGMENTS
    fragments.added_count += 1
    remove_entry(entries, buckets, slot)
    insert_entry(entries, buckets, bucket, slot, key)
    entry = entries[slot]
    copy_record(entry.packet, packet)
    entry.previous = previous
    entry.is_pending = packet.fragment_type == LATER_FRAGMENT
    return (False, NO_FRAGMENT) if entry.is_pending else (True, previous)


@kernel
def pop_pending_fragment(meter: Record, number: int) -> int:
    """Load the pending fragment `number` into `meter.packet`, with the newest entry's ports.

    Return the number of the previous pending fragment of the same datagram.
    """
    fragments = meter.fragments
    first = fragments.entries[(fragments.added_count - 1) % MAX_FRAGMENTS].packet
    entry = fragments.entries[number % MAX_FRAGMENTS]
    entry.is_pending = False
    inherit_first_fragment(meter.packet, first, first.time, entry.packet.payload_length)
    return int(entry.previous)


@kernel
def expire_fragment(meter: Record, now: int) -> bool:
    """Load a pending fragment that has timed out by `now` into `meter.packet`, without ports.

    Return False if there is none.
    """
    fragments = meter.fragments
    while fragments.resolved_count < fragments.added_count:
        slot = fragments.resolved_count % MAX_FRAGMENTS
        entry = fragments.entries[slot]
        is_full = fragments.added_count - fragments.resolved_count == MAX_FRAGMENTS
        if entry.is_pending and now - entry.packet.time <= FRAGMENT_TIMEOUT_US and not is_full:
            break
        fragments.resolved_count += 1
        if entry.is_pending:
            entry.is_pending = False
            remove_entry(fragments.entries, fragments.buckets, slot)
            copy_record(meter.packet, entry.packet)
            return True
    return False
