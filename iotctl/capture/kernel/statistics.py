"""The running statistics of one flow."""

from iotctl.capture.dtypes import BACKWARD, FORWARD, LATER_FRAGMENT, SECOND
from iotctl.capture.kernel.base import Record, kernel
from iotctl.capture.protocols import PSH, URG

BULK_PACKETS = 4
BULK_GAP_US = SUBFLOW_GAP_US = SECOND


@kernel
def add_value(series: Record, value: float) -> None:
    """Add `value` to `series`. Updating `m2` avoids the cancellation error of a sum of squares."""
    count = series.count
    if count:
        deviation = value * count - series.total
        series.m2 += deviation * deviation / (count * (count + 1))
        series.minimum = min(series.minimum, value)
        series.maximum = max(series.maximum, value)
    else:
        series.minimum = series.maximum = value
    series.count = count + 1
    series.total += value


@kernel
def count_packets(flow: Record) -> float:
    """Return the number of packets of `flow` in both directions."""
    return float(flow.sides[FORWARD].sizes.count + flow.sides[BACKWARD].sizes.count)


@kernel
def extend_bulk(side: Record, other: Record, time: int, length: int) -> None:
    """Add `length` payload bytes at `time` to the run of `side`; `other` is the opposite side."""
    interrupted = other.run_packets and other.run_last_time > side.run_start_time
    if not side.run_packets or interrupted or time - side.run_last_time > BULK_GAP_US:
        side.run_start_time = time
        side.run_packets = side.run_bytes = 0
    side.run_packets += 1
    side.run_bytes += length
    if side.run_packets == BULK_PACKETS:
        side.bulk_count += 1
        side.bulk_packets += BULK_PACKETS
        side.bulk_bytes += side.run_bytes
        side.bulk_duration += time - side.run_start_time
    elif side.run_packets > BULK_PACKETS:
        side.bulk_packets += 1
        side.bulk_bytes += length
        side.bulk_duration += time - side.run_last_time
    side.run_last_time = time


@kernel
def add_packet(meter: Record, flow: Record, direction: int) -> None:
    """Add `meter.packet`, sent in `direction`, to the statistics of `flow`."""
    packet, side, is_v4 = meter.packet, flow.sides[direction], meter.is_v4
    time = packet.time if is_v4 else max(packet.time, flow.last_time)
    is_first = count_packets(flow) == 0
    if not is_first:
        iat = time - flow.last_time
        add_value(flow.iats, float(iat))
        flow.subflow_gaps += iat > SUBFLOW_GAP_US
        if iat > meter.activity_timeout:
            if flow.last_time > flow.active_start_time:
                add_value(flow.active, float(flow.last_time - flow.active_start_time))
            add_value(flow.idle, float(iat))
            flow.active_start_time = time
    flow.last_time = time

    if side.sizes.count:
        add_value(side.iats, float(time - side.last_time))
    if not side.sizes.count or (is_v4 and direction == BACKWARD):
        side.window = packet.window
    side.last_time = time
    add_value(side.sizes, float(packet.payload_length))
    side.header_bytes += packet.header_length
    if packet.fragment_type != LATER_FRAGMENT and (
        packet.header_length < side.header_min or not side.header_min
    ):
        side.header_min = packet.header_length
    for bit in range(8):
        side.flag_counts[bit] += packet.flags >> bit & 1
    if is_first:
        flow.first_length = packet.payload_length
        flow.first_flags = packet.flags & (PSH | URG)
    if packet.payload_length:
        side.data_packets += not (is_v4 and is_first)
        bulk_direction = BACKWARD if is_v4 else direction
        extend_bulk(
            flow.sides[bulk_direction], flow.sides[1 - bulk_direction], time, packet.payload_length
        )
