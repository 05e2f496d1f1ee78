"""Distinguish a real step in time from a wrong timestamp, by the frames that follow it.

A frame whose time is far from the clock is held in a queue, together with the frames after it. If
one of those returns to the clock, the timestamp is an outlier. Otherwise the step is sustained:
forward it is a pause in the traffic, and backward it is a clock jump.
"""

from iotctl.capture.dtypes import MAX_HELD_BYTES, MAX_HELD_FRAMES, MAX_SMALL_STEP_US, SECOND
from iotctl.capture.kernel.base import Array, Record, copy_record, kernel, outlined_kernel

MAX_TRUSTED_STEP_US = SECOND
UNDECIDED = -3


@kernel
def get_max_delay(meter: Record) -> int:
    """Return how far behind the clock a packet is still only out of order."""
    return int(meter.flow_timeout if meter.is_v4 else min(meter.flow_timeout, MAX_SMALL_STEP_US))


@kernel
def needs_confirmation(meter: Record, time: int) -> bool:
    """Return True if a frame with `time` must be held. CICFlowMeter v4 trusts every timestamp."""
    clock = meter.progress.clock
    is_step = time - clock > MAX_TRUSTED_STEP_US or clock - time > get_max_delay(meter)
    return bool(is_step and time >= 0 and clock >= 0 and not meter.is_v4)


@outlined_kernel
def hold_frame(meter: Record, frame: Record, content: Array) -> None:
    """Append `frame` and its bytes, `content`, to the queue of `meter`."""
    queue = meter.held_frames
    entry = queue.entries[queue.added_count % MAX_HELD_FRAMES]
    queue.added_count += 1
    copy_record(entry.frame, frame)
    entry.capture_index = meter.capture_index
    entry.frame.captured = min(len(content), MAX_HELD_BYTES)
    for index in range(entry.frame.captured):
        entry.data[index] = content[index]


@kernel
def get_held_frame(queue: Record, index: int) -> Record:
    """Return the entry of `queue` that is `index` positions after the first."""
    return queue.entries[(queue.removed_count + index) % MAX_HELD_FRAMES]


@outlined_kernel
def resolve_time(meter: Record, is_end: bool) -> tuple[int, bool]:
    """Return the time to use for the first held frame, and whether it is a clock jump.

    The time is UNDECIDED while more frames are needed, unless `is_end` says that none will come.
    """
    queue, clock = meter.held_frames, meter.progress.clock
    time = get_held_frame(queue, 0).frame.time
    if not needs_confirmation(meter, time):
        return time, False
    is_forward = time > clock
    required_count = 1 if is_forward and time - clock <= MAX_SMALL_STEP_US else MAX_HELD_FRAMES - 1
    follower_count = min(queue.added_count - queue.removed_count - 1, required_count)
    has_returned = is_end and not is_forward and follower_count == 0
    for index in range(1, follower_count + 1):
        next_time = get_held_frame(queue, index).frame.time
        if next_time >= max(clock - get_max_delay(meter), 0):
            # A follower that is only slightly earlier, and nearer than the clock, is out of order.
            tolerance = max(min(next_time - clock, MAX_SMALL_STEP_US), MAX_TRUSTED_STEP_US)
            has_returned |= not is_forward or time - next_time > tolerance
    if has_returned:
        is_late = not is_forward and clock - time <= meter.flow_timeout
        return (time if is_late else clock), False
    if follower_count < required_count and not is_end:
        return UNDECIDED, False
    return time, not is_forward
