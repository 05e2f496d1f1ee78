"""The host context: exact counts of recent flows and ARP conflicts in three sliding windows.

Each flow or conflict is an event. It is added to its counters when it happens, and subtracted when
it leaves each window. A counter is freed with its last event.

Memory is bounded by evicting events early. So that a flood evicts only its own, events are queued
in tiers by how busy their hosts are, and eviction takes the oldest event of the largest tier.
"""

import numpy as np

from iotctl.capture.dtypes import MAX_EVENTS, MAX_RECENT_EVENTS, ROLE_COUNT, SECOND, TIER_COUNT
from iotctl.capture.host_counts import (
    ARP_DESTINATION,
    ARP_SOURCE,
    CLIENT,
    DESTINATION,
    FLOWS,
    HOST_COUNTS,
    LONG,
    MEDIUM,
    OUTER_DESTINATION,
    OUTER_SOURCE,
    PAIR,
    PEERS,
    PORTS,
    SERVICE,
    SOURCE,
    SWEEP,
    WINDOWS_S,
)
from iotctl.capture.kernel.base import (
    PREFETCH_DISTANCE,
    Array,
    HashKey,
    Record,
    add_flag_counts,
    clear_record,
    copy_record,
    kernel,
    outlined_kernel,
    prefetch_element,
    prefetch_record,
)
from iotctl.capture.kernel.endpoints import get_endpoint, get_protocol
from iotctl.capture.kernel.hash_table import (
    ABSENT,
    compute_bucket,
    find_entry,
    insert_entry,
    read_key,
    remove_entry,
)

WINDOWS_US = tuple(seconds * SECOND for seconds in WINDOWS_S)
MAX_TIME = 1 << 62
NEW_SOURCE_TIER, QUIET_TIER, BUSY_TIER, FLOOD_TIER = range(TIER_COUNT)
MIN_BUSY_FLOWS, MIN_FLOOD_FLOWS = 1 << 10, 1 << 13  # of one host in the 60 s window
# The `counter_count` of an ARP conflict and of a flow outside a tunnel. A cancelled event has 0.
CONFLICT_COUNTERS, FLOW_COUNTERS = 1, CLIENT + 1
# For each role, the roles whose counters cannot exist without its own, as a bit mask.
NARROWER_ROLES = np.zeros(ROLE_COUNT, np.int64)
NARROWER_ROLES[[SOURCE, DESTINATION]] = 1 << PAIR | 1 << SWEEP, 1 << PAIR | 1 << SERVICE
NARROWER_ROLES[[PAIR, SWEEP, SERVICE]] = 1 << CLIENT
# The role, window and statistic of each of a flow's `host_counts`.
COUNT_SOURCES = np.array([(c.role, c.window, c.statistic) for c in HOST_COUNTS], np.uint8)
SRC_CONFLICTS, DST_CONFLICTS = (
    [count.role for count in HOST_COUNTS].index(role) for role in (ARP_SOURCE, ARP_DESTINATION)
)

Addresses = tuple[int, int, int, int]  # two words of the source, and two of the destination


@kernel
def build_counter_key(role: int, addresses: Addresses, service: int) -> HashKey:
    """Return the key of the counter `role`, from the parts of `addresses` and `service` it uses."""
    has_src = role in (SOURCE, PAIR, SWEEP, CLIENT, OUTER_SOURCE, ARP_SOURCE)
    has_dst = role in (DESTINATION, PAIR, SERVICE, CLIENT, OUTER_DESTINATION)
    tag = (service if role in (SWEEP, SERVICE, CLIENT) else 0) << 8 | role
    src_high, src_low, dst_high, dst_low = addresses
    return src_high * has_src, src_low * has_src, dst_high * has_dst, dst_low * has_dst, tag


@kernel
def find_counter(meter: Record, key: HashKey) -> int:
    """Return the slot of the counter with `key`, or ABSENT."""
    hosts = meter.hosts
    bucket = compute_bucket(meter.hash_seed, hosts.buckets, key)
    return find_entry(hosts.counters, hosts.buckets, bucket, key)


@kernel
def get_or_create_counter(hosts: Record, key: HashKey, bucket: int, is_absent: bool) -> int:
    """Return the slot of the counter `key` in `bucket`, allocating one if none exists.

    `is_absent` skips the search.
    """
    slot = ABSENT if is_absent else find_entry(hosts.counters, hosts.buckets, bucket, key)
    if slot == ABSENT:
        # A freed counter's counts are already zero.
        if hosts.free_list:
            slot = hosts.free_list - 1
            hosts.free_list = hosts.counters[slot].next
            prefetch_record(hosts.counters[np.uintp(max(hosts.free_list - 1, 0))])
        else:
            slot = hosts.used_count
            hosts.used_count += 1
        insert_entry(hosts.counters, hosts.buckets, bucket, slot, key)
        if key[4] <= DESTINATION:
            clear_record(hosts.volumes[slot])
    return slot


@kernel
def get_counter(hosts: Record, event: Record, role: int) -> Record:
    """Return the counter `role` of `event` in `hosts`."""
    return hosts.counters[np.uintp(event.counters[role])]


@kernel
def count_event(hosts: Record, event: Record, window: int, step: int) -> None:
    """Add `event` to its counters in `window` if `step` is 1, or subtract it if `step` is -1."""
    added, removed = (event.status_flags, 0) if step > 0 else (0, event.status_flags)
    for role in range(event.counter_count):
        add_flag_counts(get_counter(hosts, event, role).counts[window], added, removed)
    if event.counter_count < FLOW_COUNTERS:
        return
    # A counter's first or last flow changes the distinct counts of the counters that contain it.
    boundary = max(step, 0)
    src = get_counter(hosts, event, SOURCE).counts
    dst = get_counter(hosts, event, DESTINATION).counts
    pair = get_counter(hosts, event, PAIR).counts
    sweep = get_counter(hosts, event, SWEEP).counts
    service = get_counter(hosts, event, SERVICE).counts
    client = get_counter(hosts, event, CLIENT).counts
    if client[window, FLOWS] != boundary:
        return
    sweep[window, PEERS] += step
    service[window, PEERS] += step
    pair[window, PORTS] += step
    if pair[window, FLOWS] == boundary:
        src[window, PEERS] += step
        dst[window, PEERS] += step
    if sweep[window, FLOWS] == boundary:
        src[window, PORTS] += step
    if service[window, FLOWS] == boundary:
        dst[window, PORTS] += step


@kernel
def subtract_event(hosts: Record, event: Record, window: int) -> None:
    """Subtract `event` from `window`. After the last window, free the counters that are empty."""
    count_event(hosts, event, window, -1)
    if window != LONG:
        return
    hosts.conflict_count -= event.counter_count == CONFLICT_COUNTERS
    for role in range(event.counter_count):
        slot = event.counters[role]
        if hosts.counters[slot].counts[LONG, FLOWS] == 0:
            remove_entry(hosts.counters, hosts.buckets, slot)
            hosts.counters[slot].next = hosts.free_list
            hosts.free_list = slot + 1


@kernel
def get_event(tier: Record, number: int) -> Record:
    """Return the event `number` of `tier`."""
    return tier.events[np.uintp(number & MAX_EVENTS - 1)]


@kernel
def advance_window(hosts: Record, tier: Record, window: int, stop: int) -> None:
    """Remove the events of `tier` that are numbered below `stop` from `window`."""
    while tier.oldest[window] < stop:
        later_event = get_event(tier, tier.oldest[window] + PREFETCH_DISTANCE)
        for role in range(later_event.counter_count):
            prefetch_record(get_counter(hosts, later_event, role))
        subtract_event(hosts, get_event(tier, tier.oldest[window]), window)
        tier.oldest[window] += 1
        hosts.window_sizes[window] -= 1


@kernel
def evict_event(hosts: Record, window: int) -> None:
    """Make room in the full `window`, at the expense of the tier that has most events in it.

    For the long window, only events that have left the shorter ones are considered.
    """
    largest_index = largest_size = 0
    for index in range(TIER_COUNT):
        tier = hosts.tiers[index]
        size = (tier.oldest[MEDIUM] if window == LONG else tier.added_count) - tier.oldest[window]
        if size > largest_size:
            largest_index, largest_size = index, size
    tier = hosts.tiers[largest_index]
    stop = tier.oldest[window] + 1
    for each_window in range(LONG + 1):
        advance_window(hosts, tier, each_window, stop)


@kernel
def expire_events(hosts: Record, now: int) -> None:
    """Remove the events that are too old for each window at `now`, and make room for one more."""
    for index in range(TIER_COUNT):
        tier = hosts.tiers[index]
        for window in range(LONG + 1):
            stop, earliest_time = tier.oldest[window], now - WINDOWS_US[window]
            while stop < tier.added_count and get_event(tier, stop).time < earliest_time:
                stop += 1
            if stop > tier.oldest[window]:
                advance_window(hosts, tier, window, stop)
    if hosts.window_sizes[MEDIUM] >= MAX_RECENT_EVENTS:
        evict_event(hosts, MEDIUM)
    if hosts.window_sizes[LONG] >= MAX_EVENTS - 1:  # so that every count fits 16 bits
        evict_event(hosts, LONG)


@kernel
def build_event_key(
    role: int, addresses: Addresses, outer: Array, service: int, count: int
) -> HashKey:
    """Return the key of the counter `role` of an event with `count` counters.

    The event has `addresses` and `service`, and `outer` has its tunnel's addresses.
    """
    if role >= FLOW_COUNTERS:
        addresses = (outer[0], outer[1], outer[2], outer[3])
    return build_counter_key(ARP_SOURCE if count == CONFLICT_COUNTERS else role, addresses, service)


@kernel
def prepare_event(
    meter: Record,
    addresses: Addresses,
    outer_addresses: Array,
    service: int,
    counter_count: int,
    is_restored: bool,
) -> Record:
    """Look up `counter_count` counters for `hosts.new_event`, which they do not yet include.

    Unless the event `is_restored` from a checkpoint, old events expire first.
    """
    hosts, event = meter.hosts, meter.hosts.new_event
    event.counter_count = counter_count
    for role in range(counter_count):  # separate passes let the cache misses overlap
        key = build_event_key(role, addresses, outer_addresses, service, counter_count)
        hosts.new_buckets[role] = compute_bucket(meter.hash_seed, hosts.buckets, key)
        prefetch_element(hosts.buckets, hosts.new_buckets[role])
    if not is_restored:
        expire_events(hosts, meter.progress.clock)
    for role in range(counter_count):
        first_slot = hosts.buckets[np.uintp(hosts.new_buckets[role])] - 1
        prefetch_record(hosts.counters[np.uintp(max(first_slot, 0))])
    absent_roles = 0
    for role in range(counter_count):
        key = build_event_key(role, addresses, outer_addresses, service, counter_count)
        is_absent = absent_roles >> role & 1 != 0
        event.counters[role] = get_or_create_counter(hosts, key, hosts.new_buckets[role], is_absent)
        if get_counter(hosts, event, role).counts[LONG, FLOWS] == 0:
            absent_roles |= NARROWER_ROLES[role]
    return event


@kernel
def insert_event(hosts: Record, tier_index: int, time: int, status_flags: int) -> int:
    """Count `hosts.new_event` with `time` and `status_flags` in `tier_index`; return its id."""
    tier, event = hosts.tiers[tier_index], hosts.new_event
    event.time, event.status_flags = time, status_flags
    for window in range(LONG + 1):
        count_event(hosts, event, window, 1)
        hosts.window_sizes[window] += 1
    hosts.conflict_count += event.counter_count == CONFLICT_COUNTERS
    copy_record(get_event(tier, tier.added_count), event)
    tier.added_count += 1
    return int(tier.added_count - 1) * TIER_COUNT + tier_index


@kernel
def select_tier(hosts: Record, event: Record) -> int:
    """Return the tier for the new `event`, by the recent flows of its busiest host."""
    src = get_counter(hosts, event, SOURCE).counts
    flow_count, is_new_source = src[MEDIUM, FLOWS], src[LONG, FLOWS] == 0
    if event.counter_count >= FLOW_COUNTERS:
        flow_count = max(flow_count, get_counter(hosts, event, DESTINATION).counts[MEDIUM, FLOWS])
    if event.counter_count == ROLE_COUNT and is_new_source:  # the inner addresses may be forged
        flow_count = max(
            flow_count, get_counter(hosts, event, OUTER_DESTINATION).counts[MEDIUM, FLOWS]
        )
    if flow_count >= MIN_BUSY_FLOWS:
        return FLOOD_TIER if flow_count >= MIN_FLOOD_FLOWS else BUSY_TIER
    return NEW_SOURCE_TIER if is_new_source else QUIET_TIER


@kernel
def count_conflicts(meter: Record, high: int, low: int) -> int:
    """Return the recent ARP conflicts of the address with the words `high` and `low`."""
    slot = find_counter(meter, build_counter_key(ARP_SOURCE, (high, low, 0, 0), 0))
    return 0 if slot == ABSENT else int(meter.hosts.counters[slot].counts[MEDIUM, FLOWS])


@outlined_kernel
def record_conflict(meter: Record) -> None:
    """Count an ARP conflict for the sender's address of `meter.packet`."""
    hosts, packet, now = meter.hosts, meter.packet, meter.progress.clock
    addresses = (packet.addresses[0], packet.addresses[1], 0, 0)
    event = prepare_event(meter, addresses, packet.outer_addresses, 0, CONFLICT_COUNTERS, False)
    insert_event(hosts, select_tier(hosts, event), now, 1 << FLOWS)


@kernel
def record_flow(meter: Record, flow: Record) -> None:
    """Copy the counts of earlier flows into the new `flow`, then add `flow` to them."""
    hosts, now = meter.hosts, meter.progress.clock
    src, dst = get_endpoint(flow, True), get_endpoint(flow, False)
    event = prepare_event(
        meter,
        (src[0], src[1], dst[0], dst[1]),
        flow.outer_addresses,
        get_protocol(flow) << 16 | dst[2],
        ROLE_COUNT if flow.outer_type else FLOW_COUNTERS,
        False,
    )
    for index in range(len(COUNT_SOURCES)):
        role = COUNT_SOURCES[index, 0]
        window, statistic = COUNT_SOURCES[index, 1], COUNT_SOURCES[index, 2]
        has_counter = role < event.counter_count
        count = get_counter(hosts, event, role).counts[window, statistic] if has_counter else 0
        flow.host_counts[index] = count
    if hosts.conflict_count:
        flow.host_counts[SRC_CONFLICTS] = count_conflicts(meter, src[0], src[1])
        flow.host_counts[DST_CONFLICTS] = count_conflicts(meter, dst[0], dst[1])
    flow.event_id = insert_event(hosts, select_tier(hosts, event), now, flow.status_flags)


@kernel
def get_tier(hosts: Record, flow: Record) -> Record:
    """Return the tier of `hosts` in which the event of `flow` was queued."""
    return hosts.tiers[np.uintp(flow.event_id % TIER_COUNT)]


@kernel
def record_status(hosts: Record, flow: Record) -> None:
    """Apply the changed status flags of `flow` to the windows that still contain it."""
    tier, number = get_tier(hosts, flow), flow.event_id // TIER_COUNT
    if number < tier.oldest[LONG]:
        return
    event = get_event(tier, number)
    added, removed = flow.status_flags, event.status_flags
    for window in range(LONG + 1):
        if number >= tier.oldest[window]:
            for role in range(event.counter_count):
                add_flag_counts(get_counter(hosts, event, role).counts[window], added, removed)
    event.status_flags = added


@kernel
def cancel_flow(hosts: Record, flow: Record) -> None:
    """Subtract `flow` from the windows that still contain it."""
    tier, number = get_tier(hosts, flow), flow.event_id // TIER_COUNT
    if number < tier.oldest[LONG]:
        return
    for window in range(LONG + 1):
        if number >= tier.oldest[window]:
            subtract_event(hosts, get_event(tier, number), window)
    get_event(tier, number).counter_count = 0


@kernel
def record_volume(meter: Record, flow: Record) -> None:
    """Add the forward packet `meter.packet` to the volumes of the hosts, and update the peaks.

    Between packets a volume loses the fraction of the window that has passed, so at a steady rate
    it equals the amount in the window.
    """
    hosts, now = meter.hosts, meter.progress.clock
    tier, number = get_tier(hosts, flow), flow.event_id // TIER_COUNT
    if number < tier.oldest[LONG]:
        return
    event, size = get_event(tier, number), float(meter.packet.payload_length)
    for role in range(DESTINATION + 1):
        volume = hosts.volumes[np.uintp(event.counters[role])]
        elapsed, volume.time = float(now - volume.time), now
        for index in range(4):
            retained = max(1.0 - elapsed * (1.0 / WINDOWS_US[index >> 1]), 0.0)
            value = volume.values[index] * retained + (size if index & 1 else 1.0)
            volume.values[index] = value
            flow.volume_peaks[role, index] = max(flow.volume_peaks[role, index], np.float32(value))


@kernel
def restore_hosts(meter: Record, events: Array, volumes: Array) -> None:
    """Rebuild the counters of `meter` from a checkpoint's `events` and `volumes`."""
    for event in events:
        words = event.addresses
        addresses = (words[0], words[1], words[2], words[3])
        prepare_event(
            meter, addresses, event.outer_addresses, event.service, event.counter_count, True
        )
        insert_event(meter.hosts, event.tier, event.time, event.status_flags)
    for saved in volumes:
        slot = find_counter(meter, read_key(saved.key))
        if slot != ABSENT:
            copy_record(meter.hosts.volumes[slot], saved.volume)
