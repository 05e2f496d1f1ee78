"""The flow table: assign packets to flows, and end flows.

The timeout runs from a flow's first packet, so flows expire in the order in which they opened and
the table is a ring buffer. A written flow stays in the hash table until its slot is reused, so
that a continuation of the flow can inherit its direction.
"""

from iotctl.capture.dtypes import (
    BACKWARD,
    FORWARD,
    LATER_FRAGMENT,
    TCP_DIRECTION_TIMEOUT_US,
    UNICAST,
    EndReason,
)
from iotctl.capture.host_counts import (
    EMPTY,
    ERROR,
    FAILED,
    FLOWS,
    OPEN,
    RESET,
    UNANSWERED,
    UNUSUAL_DNS,
)
from iotctl.capture.kernel.applications import guess_application, inspect_packet
from iotctl.capture.kernel.base import (
    PREFETCH_DISTANCE,
    Array,
    HashKey,
    Record,
    clear_record,
    copy_record,
    kernel,
    outlined_kernel,
    prefetch_element,
    prefetch_record,
)
from iotctl.capture.kernel.endpoints import build_flow_key, get_endpoint, initialize_endpoints
from iotctl.capture.kernel.hash_table import (
    ABSENT,
    compute_bucket,
    find_entry,
    insert_entry,
    remove_entry,
)
from iotctl.capture.kernel.hosts import cancel_flow, record_flow, record_status, record_volume
from iotctl.capture.kernel.statistics import add_packet
from iotctl.capture.kernel.tcp import (
    RST_BIT,
    SYN_BIT,
    count_connection,
    is_open_connection,
    track_close,
    track_v4_close,
)
from iotctl.capture.protocols import ACK, ICMP, ICMPV6, RST, SYN, TCP, UDP
from iotctl.capture.skip_reasons import SkipReason

MIN_UNUSUAL_LABEL_BYTES = 32


@kernel
def end_flow(flow: Record, reason: int) -> None:
    """End `flow` if it is open. A TCP close takes precedence over `reason`, except for eviction."""
    if flow.end_reason == EndReason.OPEN.value:
        is_evicted = reason == EndReason.TABLE_FULL.value
        flow.end_reason = flow.close_reason if flow.close_reason and not is_evicted else reason


@kernel
def release_oldest_flow(meter: Record, flows: Array, reason: int) -> None:
    """End the oldest unreleased one of `flows` with `reason`, and let it be written."""
    flow = flows[meter.progress.ended % len(flows)]
    prefetch_record(flows[(meter.progress.ended + PREFETCH_DISTANCE) % len(flows)])
    end_flow(flow, reason)
    count_connection(meter, flow)
    meter.progress.ended += 1


@kernel
def expire_flows(meter: Record, flows: Array, now: int, reason: int) -> None:
    """End the `flows` that have timed out by `now`, with `reason`."""
    progress = meter.progress
    while progress.ended < progress.opened:
        if now - flows[progress.ended % len(flows)].start_time <= meter.flow_timeout:
            break
        release_oldest_flow(meter, flows, reason)


@kernel
def open_flow(meter: Record, flows: Array, buckets: Array, bucket: int, key: HashKey) -> int:
    """Create a flow with `key` in `bucket` for `meter.packet`, and return its slot."""
    progress, packet = meter.progress, meter.packet
    if progress.opened - progress.ended == meter.max_flows:
        release_oldest_flow(meter, flows, EndReason.TABLE_FULL.value)
    slot: int = progress.opened % len(flows)
    progress.opened += 1
    flow = flows[slot]
    prefetch_record(flows[(slot + PREFETCH_DISTANCE) % len(flows)])
    remove_entry(flows, buckets, slot)
    clear_record(flow)
    insert_entry(flows, buckets, bucket, slot, key)
    flow.start_time = flow.last_time = flow.active_start_time = packet.time
    flow.generation = progress.generation
    flow.capture_index = packet.capture_index
    flow.message_type = packet.message_type
    return slot


@kernel
def starts_new_flow(flow: Record, packet: Record) -> bool:
    """Return True if `packet` starts a new exchange although it has the key of the open `flow`."""
    if packet.protocol in (ICMP, ICMPV6) and packet.fragment_type != LATER_FRAGMENT:
        difference = packet.message_type ^ flow.message_type
        return bool(difference >> 8 and difference & 0xFF)  # in both type and code
    return bool(flow.close_reason and packet.flags & SYN)


@kernel
def keeps_direction(meter: Record, flow: Record) -> bool:
    """Return True if `meter.packet` continues `flow`, which has timed out or was evicted."""
    idle_time, protocol = meter.packet.time - flow.last_time, meter.packet.protocol
    if flow.generation != meter.progress.generation:
        return False
    if meter.is_v4 or (protocol == TCP and idle_time <= TCP_DIRECTION_TIMEOUT_US):
        return True
    return bool(protocol == UDP and idle_time <= meter.flow_timeout)


@outlined_kernel
def reverse_flow(meter: Record, flow: Record) -> None:
    """Exchange the source and the destination of `flow`, and remove it from the host context."""
    cancel_flow(meter.hosts, flow)
    flow.is_swapped = not flow.is_swapped
    flow.fin_directions = flow.fin_directions >> 1 | (flow.fin_directions & 1) << 1
    copy_record(meter.swap_buffer, flow.sides[FORWARD])
    copy_record(flow.sides[FORWARD], flow.sides[BACKWARD])
    copy_record(flow.sides[BACKWARD], meter.swap_buffer)
    for index in range(4):
        flow.volume_peaks[FORWARD, index] = flow.volume_peaks[BACKWARD, index] = 0


@kernel
def compute_status_flags(flow: Record, tcp_flags: int) -> int:
    """Return what the host context counts of `flow`, whose latest packet has `tcp_flags`."""
    fwd, bwd = flow.sides[FORWARD], flow.sides[BACKWARD]
    is_unanswered = (fwd.sizes.count == 0) | (bwd.sizes.count == 0)
    is_rejected = bwd.flag_counts[RST_BIT] == bwd.sizes.count
    flags: int = 1 << FLOWS | flow.status_flags & 1 << RESET | (tcp_flags & RST != 0) << RESET
    flags |= is_unanswered << UNANSWERED | (fwd.sizes.total + bwd.sizes.total == 0) << EMPTY
    flags |= ((is_unanswered | is_rejected) & (flow.dst_cast == UNICAST)) << FAILED
    flags |= is_open_connection(flow) << OPEN
    if flow.application:
        messages = flow.messages
        has_long_label = messages.dns_label_max >= MIN_UNUSUAL_LABEL_BYTES
        flags |= (messages.error_count != 0) << ERROR
        flags |= (has_long_label | (messages.dns_unusual_queries != 0)) << UNUSUAL_DNS
    return flags


@kernel
def prefetch_bucket(meter: Record, buckets: Array) -> None:
    """Prefetch the element of `buckets` that `find_flow` will read for `meter.packet`."""
    key, _ = build_flow_key(meter.packet)
    prefetch_element(buckets, compute_bucket(meter.hash_seed, buckets, key))


@kernel
def find_flow(meter: Record, flows: Array, buckets: Array) -> tuple[int, int, bool]:
    """Return the slot of the flow of `meter.packet`, its direction, and whether it is new."""
    packet = meter.packet
    key, is_swapped = build_flow_key(packet)
    bucket = compute_bucket(meter.hash_seed, buckets, key)
    slot = find_entry(flows, buckets, bucket, key)
    answers_syn = packet.flags & (SYN | ACK) == SYN | ACK and not meter.is_v4
    is_flow_swapped = is_swapped != answers_syn
    is_new = slot == ABSENT
    if not is_new:
        flow = flows[slot]
        has_timed_out = packet.time - flow.start_time > meter.flow_timeout
        if flow.end_reason != EndReason.OPEN.value or has_timed_out:
            is_new = True
            end_flow(flow, EndReason.TIMEOUT.value)
            is_flow_swapped = flow.is_swapped if keeps_direction(meter, flow) else is_flow_swapped
        elif starts_new_flow(flow, packet):
            is_new = True
            end_flow(flow, EndReason.NEW_MESSAGE.value)
        if is_new:
            remove_entry(flows, buckets, slot)
    if is_new:
        slot = open_flow(meter, flows, buckets, bucket, key)
        flows[slot].is_swapped = is_flow_swapped
    flow = flows[slot]
    # CICFlowMeter v4 compares only addresses, and counts every row's first packet as forward.
    is_forward = is_swapped == flow.is_swapped or (meter.is_v4 and (is_new or key[1] == key[3]))
    return slot, (FORWARD if is_forward else BACKWARD), is_new


@kernel
def assign_packet(meter: Record, flows: Array, buckets: Array, frame: Array) -> None:
    """Add `meter.packet`, decoded from `frame`, to its flow, opening at most one flow."""
    packet, is_v4 = meter.packet, meter.is_v4
    slot, direction, is_new = find_flow(meter, flows, buckets)
    flow = flows[slot]
    if not is_new and not is_v4:
        # A server's packet may have been stored before the SYN. The SYN's sender is the source.
        is_backward_syn = direction == BACKWARD and packet.flags & (SYN | ACK) == SYN
        if is_backward_syn and not flow.sides[FORWARD].flag_counts[SYN_BIT]:
            reverse_flow(meter, flow)
            direction, is_new = FORWARD, True
        track_close(flow, packet.flags, direction)
    elif not is_new and not track_v4_close(flow, packet.flags, direction):
        meter.skip_counts[SkipReason.V4_REPEATED_FIN.value] += 1
        return

    if is_new:
        initialize_endpoints(flow, packet, direction)
        if not flow.is_identified:
            src_port, dst_port = get_endpoint(flow, True)[2], get_endpoint(flow, False)[2]
            flow.application = guess_application(packet.protocol, src_port, dst_port)
    elif not flow.sides[direction].sizes.count and packet.src_mac:
        flow.macs[direction] = packet.src_mac
    add_packet(meter, flow, direction)
    inspect_packet(meter, flow, frame, direction)

    previous_flags = flow.status_flags
    flow.status_flags = compute_status_flags(flow, packet.flags)
    if is_new:
        record_flow(meter, flow)
    elif flow.status_flags != previous_flags:
        record_status(meter.hosts, flow)
    if direction == FORWARD:
        record_volume(meter, flow)
    if is_v4 and flow.close_reason:
        flow.end_reason = flow.close_reason
        remove_entry(flows, buckets, slot)
