"""The main loop: take each frame through the clock, the decoders and the flow table."""

from iotctl.capture.dtypes import BATCH_FLOWS, END_OF_INPUT, UNFRAGMENTED, UNTIMED, EndReason
from iotctl.capture.kernel.base import Array, Record, clear_record, kernel, outlined_kernel
from iotctl.capture.kernel.bindings import DHCP_SERVER_PORT, record_arp_binding, record_host_name
from iotctl.capture.kernel.duplicates import KEEP, KEEP_TWICE, SKIP, classify_packet, reset_scores
from iotctl.capture.kernel.flows import assign_packet, expire_flows, prefetch_bucket
from iotctl.capture.kernel.fragments import (
    NO_FRAGMENT,
    expire_fragment,
    pop_pending_fragment,
    register_fragment,
)
from iotctl.capture.kernel.hash_table import remove_all_entries
from iotctl.capture.kernel.hosts import MAX_TIME, expire_events
from iotctl.capture.kernel.packets import decode_frame
from iotctl.capture.kernel.timestamps import (
    UNDECIDED,
    get_held_frame,
    hold_frame,
    needs_confirmation,
    resolve_time,
)
from iotctl.capture.protocols import ARP, UDP
from iotctl.capture.skip_reasons import SkipReason


@kernel
def advance_clock(meter: Record, flows: Array, time: int) -> None:
    """Advance the clock to `time` and expire `flows`, or count a packet that is out of order."""
    if time < meter.progress.clock:
        meter.out_of_order_count += 1
    else:
        meter.progress.clock = time
        expire_flows(meter, flows, time, EndReason.TIMEOUT.value)


@outlined_kernel
def restart_clock(meter: Record, flows: Array, time: int) -> None:
    """End all `flows` and clear the host context, for a clock jump to `time` or END_OF_INPUT."""
    is_end = time == END_OF_INPUT
    reason = EndReason.END_OF_INPUT.value if is_end else EndReason.CLOCK_JUMP.value
    expire_flows(meter, flows, MAX_TIME, reason)
    expire_events(meter.hosts, MAX_TIME)
    meter.clock_jump_count += not is_end
    meter.progress.generation += 1
    meter.progress.clock = UNTIMED if is_end else time


@outlined_kernel
def reset_stream(meter: Record) -> None:
    """Clear the state of `meter` that survives a clock jump, so that another stream can follow."""
    remove_all_entries(meter.arp_table)
    remove_all_entries(meter.fragments)
    meter.fragments.resolved_count = 0
    reset_scores(meter.duplicates)
    clear_record(meter.lowpan)


@kernel
def prepare_packet(meter: Record, content: Array) -> tuple[int, int]:
    """Pass the decoded `meter.packet`, with the bytes `content`, through the stateful filters.

    Return how often to add it to its flow, and the number of a fragment that was pending on it.
    """
    packet = meter.packet
    # Equal 802.15.4 frames are radio retransmissions, not artifacts of the capture.
    is_filtered = meter.skips_duplicates and not packet.is_lowpan
    add_count = classify_packet(meter, content) if is_filtered else KEEP
    if add_count == SKIP:
        meter.skip_counts[SkipReason.DUPLICATE.value] += 1
        return 0, NO_FRAGMENT
    if packet.protocol == ARP:
        record_arp_binding(meter)
    elif packet.protocol == UDP and packet.dst_port == DHCP_SERVER_PORT:
        record_host_name(meter, content)
    pending_number = NO_FRAGMENT
    if packet.fragment_type != UNFRAGMENTED:
        is_ready, pending_number = register_fragment(meter)
        if not is_ready:
            return 0, NO_FRAGMENT
    meter.skip_counts[SkipReason.DUPLICATE.value] -= add_count == KEEP_TWICE
    return add_count, pending_number


@kernel
def meter_frames(meter: Record, flows: Array, buckets: Array, data: Array, frames: Array) -> int:
    """Meter `frames` of `data` until a batch of flows has ended. Return the number consumed.

    Each iteration opens at most one flow, so the ring buffer never overwrites an unwritten one.
    """
    progress, packet, queue = meter.progress, meter.packet, meter.held_frames
    consumed_count = 0
    while progress.ended - progress.written < BATCH_FLOWS:
        has_frame = consumed_count < len(frames)
        is_holding = queue.added_count > queue.removed_count
        time, restarts = UNDECIDED, False
        if is_holding:
            is_end = has_frame and frames[consumed_count].time == END_OF_INPUT
            time, restarts = resolve_time(meter, is_end)
        if time != UNDECIDED:
            entry = get_held_frame(queue, 0)
            frame, capture_index = entry.frame, entry.capture_index
            content = entry.data[: frame.captured]
        elif has_frame:
            frame, capture_index = frames[consumed_count], meter.capture_index
            time, content = frame.time, data[frame.start : frame.start + frame.captured]
            if is_holding or needs_confirmation(meter, time):
                hold_frame(meter, frame, content)
                consumed_count += 1
                continue
            restarts = time == END_OF_INPUT or 0 <= time < progress.clock - meter.flow_timeout
        else:
            break

        now = time if time >= 0 else max(progress.clock, 0)
        add_count, pending_number = 1, NO_FRAGMENT
        # An expired fragment takes this iteration, and the frame is considered again in the next.
        if not expire_fragment(meter, MAX_TIME if restarts else now):
            queue.removed_count += is_holding
            consumed_count += not is_holding
            if restarts:
                restart_clock(meter, flows, time)
            elif time >= 0:
                advance_clock(meter, flows, time)
            if time == END_OF_INPUT:
                reset_stream(meter)
                break
            meter.packet_count += 1
            meter.untimed_count += time < 0
            meter.outlier_count += time != frame.time
            reason = decode_frame(meter, content, frame.link, frame.length)
            if reason:
                meter.skip_counts[reason] += 1
                continue
            packet.time, packet.capture_index = now, capture_index
            prefetch_bucket(meter, buckets)
            add_count, pending_number = prepare_packet(meter, content)
        while add_count:
            assign_packet(meter, flows, buckets, content)
            add_count -= 1
            if not add_count and pending_number >= meter.fragments.resolved_count:
                add_count, pending_number = 1, pop_pending_fragment(meter, pending_number)
    return consumed_count
