"""The record types, codes and limits of the memory that Python allocates for the kernel.

Checkpoints store some records byte for byte, so a change to the order or types of their fields
needs a new `checkpoint.FORMAT_VERSION`. Times are microseconds since 1970.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from iotctl.capture.columns import ADDRESS_COLUMNS, COLUMNS, HOST_FEATURES, VOLUME_FEATURES
from iotctl.capture.host_counts import (
    HOST_COLUMNS,
    HOST_COUNTS,
    OUTER_DESTINATION,
    PORTS,
    WINDOWS_S,
)
from iotctl.capture.skip_reasons import SkipReason

SECOND = 1_000_000
UNTIMED = -1  # the time of a frame whose timestamp is missing or out of range
END_OF_INPUT = -2  # the time of the sentinel frame that ends a stream
MAX_TIMESTAMP_S = 253_402_300_799  # 9999-12-31, the last date that libraries can format

MAX_RECORD_BYTES = 16 << 20
DEFAULT_SNAP_LENGTH = 262_144  # libpcap's maximum
MAX_INTERFACES = 1024
MAX_HEADERS = 32
MAX_TUNNELS = 4
MAX_EVENTS = 1 << 16  # bounds the flows and ARP conflicts in the host context
MAX_RECENT_EVENTS = 1 << 15  # bounds those in its 60 s window
TIER_COUNT = 4
MAX_HOST_NAMES = 1 << 10
MAX_HOST_NAME_BYTES = 64
MAX_INSPECTED_BYTES = 256  # payload is read only this far from the start of the frame
MAX_HELD_FRAMES = 4
MAX_HELD_BYTES = 2048  # of a frame whose timestamp is not yet confirmed
MAX_SMALL_STEP_US = 10 * SECOND  # a step in time up to this size may be mere disorder
FINGERPRINT_TIMEOUT_US = SECOND  # how long a packet is remembered to recognize its copies
MAX_FRAGMENTS = 1 << 12
MAX_ARP_BINDINGS = 1 << 13
ARP_BINDING_TIMEOUT_US = 3600 * SECOND
FRAGMENT_TIMEOUT_US = 2 * SECOND  # how long a later fragment waits for the first one
FIRST_FRAGMENT_TIMEOUT_US = 30 * SECOND  # how long a first fragment matches later ones
# How long the direction of an idle TCP connection is kept; keep-alives are sent within 2 h.
TCP_DIRECTION_TIMEOUT_US = 3 * 3600 * SECOND
BATCH_FLOWS = 10_000  # enough for a row group, so the writer need not concatenate batches
SPARE_FLOWS = 20_000  # slots of the flow table for ended flows; at least 2 * BATCH_FLOWS
BLOCK_ROWS = 32  # rows that are transposed to columns at a time
MAX_ADDRESS_BYTES = 40  # the longest IPv6 address as text, and a separator

FORWARD, BACKWARD = 0, 1
UNICAST, MULTICAST, BROADCAST = 0, 1, 2
NO_ADDRESS, IPV4_ADDRESS, IPV6_ADDRESS, MAC_ADDRESS = range(4)
UNFRAGMENTED, FIRST_FRAGMENT, LATER_FRAGMENT = 0, 1, 2
NO_MESSAGE_TYPE = -1


class ScanStatus(IntEnum):
    """Why the scan of a container's records stopped."""

    NEEDS_BYTES = 0
    HEADER_BLOCK = 1
    BAD_LENGTH = 2
    BAD_INTERFACE = 3


class EndReason(IntEnum):
    """Why a flow ended. Checkpoints store the codes; `columns.END_REASONS` has their names."""

    OPEN = 0
    FIN = 1
    RST = 2
    TIMEOUT = 3
    NEW_MESSAGE = 4
    TABLE_FULL = 5
    CLOCK_JUMP = 6
    END_OF_INPUT = 7


def define_record(**fields: Any) -> np.dtype[np.void]:
    """Return a structured dtype with `fields` in order, aligned like a C struct."""
    return np.dtype(list(fields.items()), align=True)


INTERFACE = define_record(link="i8", snap_length="i8", ticks_per_s="u8", offset_s="i8")
CURSOR = define_record(
    offset="i8",
    frame_count="i8",
    is_pcapng="?",
    is_big_endian="?",
    record_header_size="i8",
    interface_count="i8",
    interfaces=(INTERFACE, MAX_INTERFACES),
)
# `length` is the size on the wire; `start` and `captured` locate the bytes in the read buffer.
FRAME = define_record(time="i8", length="i8", start="i4", captured="i4", link="i4")

PACKET = define_record(
    time="i8",
    capture_index="i8",
    addresses=("i8", 4),  # source and destination, two words each; IPv4 is mapped into IPv6
    is_ipv6="?",
    protocol="i8",
    src_port="i8",
    dst_port="i8",
    header_length="i8",  # of the transport header
    payload_length="i8",
    flags="i8",
    window="i8",
    message_type="i8",  # ICMP's type and code, or ARP's operation
    arp_mac="i8",  # the sender hardware address of an ARP packet
    payload_offset="i8",
    end_offset="i8",  # the end of the packet according to its IP header
    is_anomalous="?",  # has a length field that keeps CICFlowMeter v4 from reading its ports
    is_lowpan="?",  # was carried by 6LoWPAN
    tunnel_depth="i8",
    fragment_type="i8",
    fragment_depth="i8",  # the `tunnel_depth` of the fragmented IP header
    datagram_key=("i8", 5),
    src_mac="i8",  # 0 if the link has none
    dst_mac="i8",
    link_path="u8",  # a hash of the link-layer fields, other than MACs, that can differ in a copy
    outer_addresses=("i8", 4),  # of the innermost tunnel
    outer_type="u1",  # the type of `outer_addresses`, or NO_ADDRESS
    outer_protocol="u1",
    ttl="u1",
    ip_id="u2",
    is_arp_conflict="?",
    is_first_owner="?",  # `arp_mac` is the earliest known claimant of the address
)

# The address prefix that a 6LoWPAN compression context stands for in the network `pan_id`.
LOWPAN_CONTEXT = define_record(pan_id="i8", prefix_length="i8", prefix=("i8", 2))
# The learned contexts, and the link-layer fields of the 802.15.4 frame that is being decoded.
LOWPAN = define_record(
    contexts=(LOWPAN_CONTEXT, 16),
    pan_id="i8",
    src_interface_id="i8",
    dst_interface_id="i8",
    datagram_key=("i8", 5),  # the last word is 0 if the frame is not a fragment
)

# The fields that make a record an entry of a hash table. `next` is the next slot in the chain.
# `bucket` is the bucket of a chain's first entry, and the negated previous slot of any other.
# Both count from 1, so that zeroed memory is an empty table and a small capture touches few pages.
_HASH_ENTRY = {"key": ("i8", 5), "next": "i4", "bucket": "i4"}

FRAGMENT = define_record(**_HASH_ENTRY, is_pending="?", previous="i8", packet=PACKET)
FRAGMENT_TABLE = define_record(
    added_count="i8",
    resolved_count="i8",
    buckets=("i4", 2 * MAX_FRAGMENTS),
    entries=(FRAGMENT, MAX_FRAGMENTS),
)

HELD_FRAME = define_record(frame=FRAME, capture_index="i8", data=("u1", MAX_HELD_BYTES))
FRAME_QUEUE = define_record(
    added_count="i8", removed_count="i8", entries=(HELD_FRAME, MAX_HELD_FRAMES)
)

# A recent packet, and its repetitions; see `kernel.duplicates`.
FINGERPRINT = define_record(
    value="u8",
    time="i8",
    path="u2",
    ttl="u1",
    repeat_count="u1",
    copy_count="u1",
    evidence="u1",
    was_skipped="?",
    was_scored="?",
)
PAIR_SCORE = define_record(tag="u2", score="i2")
DUPLICATE_FILTER = define_record(
    score="i8", pairs=(PAIR_SCORE, 1 << 10), fingerprints=(FINGERPRINT, 1 << 12)
)

ROLE_COUNT = OUTER_DESTINATION + 1
COUNTER = define_record(**_HASH_ENTRY, counts=("u2", (len(WINDOWS_S), PORTS + 1)))
# The decaying packet and byte counts of the 2 s and 60 s windows, as of `time`.
VOLUME = define_record(time="i8", values=("f8", 4))
# A flow or ARP conflict, and the slots of the counters that include it, indexed by role.
EVENT = define_record(time="i8", counters=("i4", ROLE_COUNT), counter_count="i1", status_flags="u1")
# A ring buffer of events; `oldest` is the number of the first one in each window.
TIER = define_record(added_count="i8", oldest=("i8", len(WINDOWS_S)), events=(EVENT, MAX_EVENTS))
HOST_TABLE = define_record(
    used_count="i8",
    free_list="i8",
    conflict_count="i8",
    window_sizes=("i8", len(WINDOWS_S)),
    new_event=EVENT,
    new_buckets=("i8", ROLE_COUNT),
    buckets=("i4", 4 * MAX_EVENTS),
    tiers=(TIER, TIER_COUNT),
    counters=(COUNTER, ROLE_COUNT * MAX_EVENTS),
    volumes=(VOLUME, ROLE_COUNT * MAX_EVENTS),  # by the slot of a source or destination counter
)
# The forms in which checkpoints store events and volumes, independent of slots.
SAVED_EVENT = define_record(
    time="i8",
    addresses=("i8", 4),
    outer_addresses=("i8", 4),
    service="i4",
    tier="i1",
    counter_count="i1",
    status_flags="u1",
)
SAVED_VOLUME = define_record(key=("i8", 5), volume=VOLUME)

HOST_NAME = define_record(**_HASH_ENTRY, time="i8", length="i8", text=("u1", MAX_HOST_NAME_BYTES))
HOST_NAME_TABLE = define_record(
    added_count="i8", buckets=("i4", 2 * MAX_HOST_NAMES), entries=(HOST_NAME, MAX_HOST_NAMES)
)
ARP_BINDING = define_record(**_HASH_ENTRY, mac="i8", time="i8", first_mac="i8")
ARP_TABLE = define_record(
    added_count="i8",
    buckets=("i4", 2 * MAX_ARP_BINDINGS),
    entries=(ARP_BINDING, MAX_ARP_BINDINGS),
)

# Floats hold integers exactly up to 2**53. `m2` is the sum of squared deviations from the mean.
SERIES = define_record(count="f8", total="f8", m2="f8", minimum="f8", maximum="f8")
# The statistics of one direction of a flow. A run is a candidate for a bulk.
SIDE = define_record(
    last_time="i8",
    sizes=SERIES,
    iats=SERIES,
    header_bytes="i8",
    flag_counts=("u4", 8),
    data_packets="u4",
    window="u2",
    header_min="u2",
    run_start_time="i8",
    run_last_time="i8",
    run_bytes="i8",
    run_packets="u4",
    bulk_count="u4",
    bulk_packets="i8",
    bulk_bytes="i8",
    bulk_duration="i8",
)
# What a flow's payload has shown. The `last_` fields describe the previous query or request.
MESSAGES = define_record(
    arp_conflict_mac="i8",
    last_arp_macs=("i8", 2),  # by direction
    has_shared_mac="?",
    arp_announcements="u4",
    error_count="u4",
    login_failures="u4",
    dns_queries="u4",
    dns_unusual_queries="u4",
    dns_subdomain_changes="u4",
    dns_failures="u4",
    dns_name_entropy="f4",
    dns_name_max="u2",
    dns_label_max="u2",
    mqtt_connects="u4",
    mqtt_refusals="u4",
    mqtt_publishes="u4",
    coap_requests="u4",
    coap_errors="u4",
    modbus_writes="u4",
    modbus_exceptions="u4",
    http_requests="u4",
    echo_requests="u4",
    echo_max_size="u4",
    echo_size_changes="u4",
    echo_mismatches="u4",
    arp_conflicts="u4",
    arp_unsolicited_replies="u4",
    arp_pending_requests=("u4", 2),
    last_hash="u4",
    last_domain_hash="u4",
    last_echo_id="u4",
    last_echo_size="u4",
)
FLOW = define_record(
    **_HASH_ENTRY,
    start_time="i8",
    last_time="i8",
    end_reason="u1",
    close_reason="u1",  # how TCP closed the connection; the flow may still receive packets
    fin_directions="u1",
    is_swapped="?",  # the source is the key's second endpoint
    status_flags="u1",
    first_flags="u1",
    message_type="i4",
    generation="i4",
    capture_index="i4",
    first_length="u4",
    subflow_gaps="u4",
    event_id="i8",  # the event's number within its tier times TIER_COUNT, plus the tier
    active_start_time="i8",
    iats=SERIES,
    sides=(SIDE, 2),
    active=SERIES,
    idle=SERIES,
    application="u1",
    is_identified="?",  # `application` was recognized from the payload
    dst_cast="u1",
    outer_type="u1",
    outer_protocol="u1",
    volume_peaks=("f4", (2, 4)),
    macs=("i8", 2),  # of the source and the destination
    outer_addresses=("i8", 4),
    host_counts=("u2", len(HOST_COUNTS)),
    messages=MESSAGES,
)

# Flows are numbered as they open and stored in a ring buffer: written <= ended <= opened.
# `generation` increases at each clock jump and at the end of each stream.
PROGRESS = define_record(clock="i8", generation="i8", opened="i8", ended="i8", written="i8")
METER = define_record(
    is_v4="?",
    decodes_tunnels="?",
    skips_duplicates="?",
    flow_timeout="i8",
    activity_timeout="i8",
    max_flows="i8",
    hash_seed=("u8", 11),
    progress=PROGRESS,
    capture_index="i8",
    packet_count="i8",
    out_of_order_count="i8",
    clock_jump_count="i8",
    untimed_count="i8",
    outlier_count="i8",
    one_way_count="i8",
    two_way_count="i8",
    skip_counts=("i8", max(SkipReason) + 1),
    packet=PACKET,
    swap_buffer=SIDE,
    histogram=define_record(counts=("u1", 256)),
    held_frames=FRAME_QUEUE,
    duplicates=DUPLICATE_FILTER,
    fragments=FRAGMENT_TABLE,
    arp_table=ARP_TABLE,
    lowpan=LOWPAN,
    unknown_link_counts=("i8", 1 << 16),  # the skipped packets of each unsupported link type
    host_names=HOST_NAME_TABLE,
    hosts=HOST_TABLE,
)

# A row has one word for each column but the addresses; other text columns hold a code. Host
# counts and volumes come first, so that the kernel can write them in a loop.
_ARRAY_COLUMNS = (*HOST_FEATURES, *VOLUME_FEATURES)
_NAMED_COLUMNS = [c for c in COLUMNS if c not in _ARRAY_COLUMNS and c.name not in ADDRESS_COLUMNS]
_COUNT_NAMES = [count.name for count in HOST_COUNTS if not count.is_fraction]
_FRACTION_NAMES = [count.name for count in HOST_COLUMNS if count.is_fraction]
ROW = define_record(
    host_counts=("i8", len(_COUNT_NAMES)),
    host_fractions=("f8", len(_FRACTION_NAMES)),
    volume_peaks=("i8", (2, 4)),
    **{column.name: "f8" if column.value_type == "float" else "i8" for column in _NAMED_COLUMNS},
)
ROW_WORDS = (
    *_COUNT_NAMES,
    *_FRACTION_NAMES,
    *(c.name for c in (*VOLUME_FEATURES, *_NAMED_COLUMNS)),
)
ADDRESS = define_record(high="i8", low="i8", address_type="i8")

_BYTE, _INT32, _INT64 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.int64)
# For each function of `kernel.entry_points`, the dtypes of the arrays that it is compiled for.
SIGNATURES: dict[str, tuple[np.dtype[Any], ...]] = {
    "scan_records": (CURSOR, _BYTE, FRAME),
    "feed_frames": (METER, FLOW, _INT32, _BYTE, FRAME),
    "tabulate_flows": (METER, FLOW, _INT64, ROW, _INT64, _INT64, _INT64, ADDRESS),
    "format_addresses": (ADDRESS, _INT32, np.dtype(np.uint32), _BYTE),
    "restore_meter": (METER, FLOW, _INT32, _INT64, SAVED_EVENT, SAVED_VOLUME),
}
