"""Compute the values of a flow's row from its running statistics.

Each `compute_*_features` function reads `flow` and writes fields of `row`. With `is_v4` it
reproduces the defects of CICFlowMeter v4.
"""

import math

import numpy as np

from iotctl.capture.dtypes import BACKWARD, FORWARD, SECOND
from iotctl.capture.host_counts import FLOWS, HOST_COLUMNS, HOST_COUNTS
from iotctl.capture.kernel.base import Record, kernel
from iotctl.capture.kernel.endpoints import get_endpoint, get_protocol
from iotctl.capture.kernel.protocol_features import compute_protocol_features
from iotctl.capture.kernel.tcp import (
    ACK_BIT,
    CWR_BIT,
    ECE_BIT,
    FIN_BIT,
    PSH_BIT,
    RST_BIT,
    SYN_BIT,
    URG_BIT,
)
from iotctl.capture.protocols import ARP, PSH, URG

Series = tuple[float, float, float, float, float]  # the fields of dtypes.SERIES

# Indices into a flow's `host_counts`: of the integer columns, and of each fraction's two terms.
_INDICES = {(c.role, c.statistic, c.window): index for index, c in enumerate(HOST_COUNTS)}
COUNT_INDICES = np.array([index for index, c in enumerate(HOST_COUNTS) if not c.is_fraction])
_FRACTIONS = [column for column in HOST_COLUMNS if column.is_fraction]
DIVIDEND_INDICES = np.array([_INDICES[c.role, c.statistic, c.window] for c in _FRACTIONS])
DIVISOR_INDICES = np.array([_INDICES[c.role, FLOWS, c.window] for c in _FRACTIONS])


@kernel
def divide_or_zero(dividend: float, divisor: float) -> float:
    """Return `dividend / divisor`, or 0 unless `divisor` is positive."""
    return dividend / divisor if divisor > 0 else 0.0


@kernel
def divide_for_dialect(dividend: float, divisor: float, is_v4: bool) -> float:
    """Return `divide_or_zero(dividend, divisor)`, truncated to an integer if `is_v4`."""
    value = divide_or_zero(dividend, divisor)
    return float(np.trunc(value)) if is_v4 else value


@kernel
def read_series(series: Record) -> Series:
    """Return the fields of the record `series` as a tuple."""
    return series.count, series.total, series.m2, series.minimum, series.maximum


@kernel
def create_series(value: float) -> Series:
    """Return a series that contains only `value`."""
    return 1.0, value, 0.0, value, value


@kernel
def merge_series(a: Series, b: Series) -> Series:
    """Return the series of the values of both `a` and `b`."""
    if not a[0] or not b[0]:
        return a if a[0] else b
    count = a[0] + b[0]
    deviation = a[1] * b[0] - b[1] * a[0]
    m2 = a[2] + b[2] + deviation * deviation / (a[0] * b[0] * count)
    return count, a[1] + b[1], m2, min(a[3], b[3]), max(a[4], b[4])


@kernel
def summarize_series(series: Series) -> tuple[float, float, float, float]:
    """Return the mean, sample standard deviation, minimum and maximum of `series`."""
    count, total, m2, minimum, maximum = series
    return divide_or_zero(total, count), math.sqrt(divide_or_zero(m2, count - 1)), minimum, maximum


@kernel
def compute_size_features(flow: Record, row: Record, is_v4: bool) -> None:
    """Write the packet counts, payload sizes, subflows and bulks."""
    fwd, bwd = flow.sides[FORWARD], flow.sides[BACKWARD]
    row.fwd_packets, row.fwd_payload_bytes = fwd.sizes.count, fwd.sizes.total
    row.bwd_packets, row.bwd_payload_bytes = bwd.sizes.count, bwd.sizes.total
    mean, std, row.fwd_payload_min_bytes, row.fwd_payload_max_bytes = summarize_series(
        read_series(fwd.sizes)
    )
    row.fwd_payload_mean_bytes = row.fwd_segment_mean_bytes = mean
    row.fwd_payload_std_bytes = std
    mean, std, row.bwd_payload_min_bytes, row.bwd_payload_max_bytes = summarize_series(
        read_series(bwd.sizes)
    )
    row.bwd_payload_mean_bytes = row.bwd_segment_mean_bytes = mean
    row.bwd_payload_std_bytes = std

    sizes = merge_series(read_series(fwd.sizes), read_series(bwd.sizes))
    packets = sizes[0]
    if is_v4:  # counts the first packet twice
        sizes = merge_series(sizes, create_series(float(flow.first_length)))
    row.payload_mean_bytes, std, row.payload_min_bytes, row.payload_max_bytes = summarize_series(
        sizes
    )
    row.payload_std_bytes = std
    row.payload_variance_bytes2 = divide_or_zero(sizes[2], sizes[0] - 1)
    row.segment_mean_bytes = sizes[1] / packets
    row.down_up_ratio = divide_for_dialect(bwd.sizes.count, fwd.sizes.count, is_v4)

    subflows = float(flow.subflow_gaps + (not is_v4))
    row.fwd_subflow_packets = divide_for_dialect(fwd.sizes.count, subflows, is_v4)
    row.fwd_subflow_bytes = divide_for_dialect(fwd.sizes.total, subflows, is_v4)
    row.bwd_subflow_packets = divide_for_dialect(bwd.sizes.count, subflows, is_v4)
    row.bwd_subflow_bytes = divide_for_dialect(bwd.sizes.total, subflows, is_v4)
    row.fwd_bulk_mean_bytes, row.fwd_bulk_mean_packets, row.fwd_bulk_bytes_per_s = (
        compute_bulk_features(fwd, is_v4)
    )
    row.bwd_bulk_mean_bytes, row.bwd_bulk_mean_packets, row.bwd_bulk_bytes_per_s = (
        compute_bulk_features(bwd, is_v4)
    )


@kernel
def compute_bulk_features(side: Record, is_v4: bool) -> tuple[float, float, float]:
    """Return the bytes per bulk, packets per bulk and bulk rate of `side`."""
    size, count = float(side.bulk_bytes), float(side.bulk_count)
    rate = divide_for_dialect(size, side.bulk_duration / SECOND, is_v4)
    return (
        divide_for_dialect(size, count, is_v4),
        divide_for_dialect(float(side.bulk_packets), count, is_v4),
        rate,
    )


@kernel
def compute_time_features(flow: Record, row: Record, is_v4: bool) -> None:
    """Write the duration, rates, inter-arrival times and active and idle periods."""
    fwd, bwd = flow.sides[FORWARD], flow.sides[BACKWARD]
    row.duration_us = flow.last_time - flow.start_time
    seconds = row.duration_us / SECOND
    payload, packets = fwd.sizes.total + bwd.sizes.total, fwd.sizes.count + bwd.sizes.count
    row.payload_bytes_per_s = payload / seconds if is_v4 else divide_or_zero(payload, seconds)
    row.packets_per_s = packets / seconds if is_v4 else divide_or_zero(packets, seconds)
    row.fwd_packets_per_s = divide_or_zero(fwd.sizes.count, seconds)
    row.bwd_packets_per_s = divide_or_zero(bwd.sizes.count, seconds)

    row.iat_mean_us, row.iat_std_us, row.iat_min_us, row.iat_max_us = summarize_series(
        read_series(flow.iats)
    )
    iats = summarize_series(read_series(fwd.iats))
    row.fwd_iat_mean_us, row.fwd_iat_std_us, row.fwd_iat_min_us, row.fwd_iat_max_us = iats
    iats = summarize_series(read_series(bwd.iats))
    row.bwd_iat_mean_us, row.bwd_iat_std_us, row.bwd_iat_min_us, row.bwd_iat_max_us = iats
    row.fwd_iat_total_us, row.bwd_iat_total_us = fwd.iats.total, bwd.iats.total

    active = read_series(flow.active)
    if flow.last_time > flow.active_start_time and not is_v4:
        active = merge_series(active, create_series(float(flow.last_time - flow.active_start_time)))
    row.active_mean_us, row.active_std_us, row.active_min_us, row.active_max_us = summarize_series(
        active
    )
    row.idle_mean_us, row.idle_std_us, row.idle_min_us, row.idle_max_us = summarize_series(
        read_series(flow.idle)
    )


@kernel
def compute_header_features(flow: Record, row: Record, is_v4: bool) -> None:
    """Write the TCP flag counts, header sizes, protocol and message types."""
    fwd, bwd = flow.sides[FORWARD], flow.sides[BACKWARD]
    row.fin_packets = fwd.flag_counts[FIN_BIT] + bwd.flag_counts[FIN_BIT]
    row.syn_packets = fwd.flag_counts[SYN_BIT] + bwd.flag_counts[SYN_BIT]
    row.rst_packets = fwd.flag_counts[RST_BIT] + bwd.flag_counts[RST_BIT]
    row.psh_packets = fwd.flag_counts[PSH_BIT] + bwd.flag_counts[PSH_BIT]
    row.ack_packets = fwd.flag_counts[ACK_BIT] + bwd.flag_counts[ACK_BIT]
    row.urg_packets = fwd.flag_counts[URG_BIT] + bwd.flag_counts[URG_BIT]
    row.ece_packets = fwd.flag_counts[ECE_BIT] + bwd.flag_counts[ECE_BIT]
    row.cwr_packets = fwd.flag_counts[CWR_BIT] + bwd.flag_counts[CWR_BIT]
    row.fwd_rst_packets, row.bwd_rst_packets = fwd.flag_counts[RST_BIT], bwd.flag_counts[RST_BIT]
    row.fwd_psh_packets, row.bwd_psh_packets = fwd.flag_counts[PSH_BIT], bwd.flag_counts[PSH_BIT]
    row.fwd_urg_packets, row.bwd_urg_packets = fwd.flag_counts[URG_BIT], bwd.flag_counts[URG_BIT]
    if is_v4:  # looks at the first packet only
        row.fwd_psh_packets = flow.first_flags & PSH != 0
        row.fwd_urg_packets = flow.first_flags & URG != 0
        row.bwd_psh_packets = row.bwd_urg_packets = 0
    row.fwd_header_bytes, row.bwd_header_bytes = fwd.header_bytes, bwd.header_bytes
    row.fwd_header_min_bytes, row.bwd_header_min_bytes = fwd.header_min, bwd.header_min
    row.fwd_init_window_bytes, row.bwd_init_window_bytes = fwd.window, bwd.window
    row.fwd_data_packets, row.bwd_data_packets = fwd.data_packets, bwd.data_packets

    row.protocol = get_protocol(flow)
    is_icmp = flow.message_type >= 0 and row.protocol != ARP
    row.icmp_type = flow.message_type >> 8 if is_icmp else -1
    row.icmp_code = flow.message_type & 0xFF if is_icmp else -1
    row.arp_operation = flow.message_type if row.protocol == ARP else 0


@kernel
def compute_host_features(flow: Record, row: Record) -> None:
    """Write the host counts that were recorded when the flow opened, and the volume peaks."""
    counts = flow.host_counts
    for index in range(len(COUNT_INDICES)):
        row.host_counts[index] = counts[np.uintp(COUNT_INDICES[index])]
    for index in range(len(DIVIDEND_INDICES)):
        flow_count = max(float(counts[np.uintp(DIVISOR_INDICES[index])]), 1.0)
        row.host_fractions[index] = counts[np.uintp(DIVIDEND_INDICES[index])] / flow_count
    for side in range(2):
        for index in range(4):
            row.volume_peaks[side, index] = flow.volume_peaks[side, index] + 0.5


@kernel
def compute_features(flow: Record, row: Record, is_v4: bool) -> None:
    """Write all numeric fields of `row`."""
    row.timestamp, row.capture = flow.start_time, flow.capture_index
    row.end_reason = flow.end_reason
    row.src_port, row.dst_port = get_endpoint(flow, True)[2], get_endpoint(flow, False)[2]
    row.outer_protocol = flow.outer_protocol
    compute_size_features(flow, row, is_v4)
    compute_time_features(flow, row, is_v4)
    compute_header_features(flow, row, is_v4)
    compute_host_features(flow, row)
    compute_protocol_features(flow, row)
