"""Migrate a checkpoint of format version 1, whose record layouts are frozen here.

Fields that version 1 lacks start at zero, so the flows that are open during the upgrade have
partial values in the columns that it did not compute.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.capture.dtypes import (
    ARP_BINDING,
    FLOW,
    FRAGMENT,
    SAVED_EVENT,
    TIER_COUNT,
    define_record,
)
from iotctl.capture.host_counts import (
    ARP_DESTINATION,
    ARP_SOURCE,
    CLIENT,
    DESTINATION,
    EMPTY,
    FLOWS,
    HOST_COUNTS,
    LONG,
    PAIR,
    PEERS,
    PORTS,
    RESET,
    SERVICE,
    SOURCE,
    UNANSWERED,
)

_TIER = 1  # version 1 had a single queue of events
_STATISTICS = (FLOWS, PEERS, PORTS, UNANSWERED, RESET, EMPTY)  # in version 1's order


def _define_fields(dtype: str, names: str) -> dict[str, str]:
    """Return fields of `dtype` with the space-separated `names`."""
    return dict.fromkeys(names.split(), dtype)


_HASH_ENTRY = {"key": ("i8", 5), "next": "i4", "bucket": "i4"}
_PACKET = define_record(
    **_define_fields("i8", "time capture_index"),
    addresses=("i8", 4),
    is_ipv6="?",
    **_define_fields("i8", "protocol src_port dst_port header_length payload_length flags window"),
    **_define_fields("i8", "message_type arp_mac payload_offset end_offset"),
    is_anomalous="?",
    **_define_fields("i8", "tunnel_depth fragment_type fragment_depth"),
    datagram_key=("i8", 5),
)
_FRAGMENT = define_record(**_HASH_ENTRY, is_pending="?", previous="i8", packet=_PACKET)
_ARP_BINDING = define_record(**_HASH_ENTRY, mac="i8", time="i8")
_EVENT = define_record(
    time="i8",
    addresses=("i8", 4),
    service="i4",
    status_flags="u1",
    is_conflict="?",
    counters=("i4", 5),
)
_SERIES = define_record(**_define_fields("f8", "count total m2 minimum maximum"))
_SIDE = define_record(
    last_time="i8",
    sizes=_SERIES,
    iats=_SERIES,
    header_bytes="i8",
    flag_counts=("u4", 8),
    data_packets="u4",
    **_define_fields("u2", "window header_min"),
    **_define_fields("i8", "run_start_time run_last_time run_bytes"),
    **_define_fields("u4", "run_packets bulk_count"),
    **_define_fields("i8", "bulk_packets bulk_bytes bulk_duration"),
)
_FLOW = define_record(
    **_HASH_ENTRY,
    **_define_fields("i8", "start_time last_time"),
    **_define_fields("u1", "end_reason close_reason fin_directions"),
    is_swapped="?",
    **_define_fields("u1", "status_flags first_flags"),
    **_define_fields("i4", "message_type generation capture_index"),
    **_define_fields("u4", "first_length subflow_gaps"),
    **_define_fields("i8", "event_number active_start_time"),
    iats=_SERIES,
    sides=(_SIDE, 2),
    active=_SERIES,
    idle=_SERIES,
    host_counts_v1=("u2", (2, 2, 6)),  # by source or destination, window and statistic
    flow_counts=("u2", (2, 2)),  # by pair or service, and window
    conflict_counts=("u2", 2),
)


def migrate_checkpoint(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the version 1 checkpoint `arrays` in version 2."""
    capacity, first_event, fragment_count, resolved_count, arp_count, *progress = arrays["progress"]
    old_events = arrays["events"].view(_EVENT)
    events = _copy_fields(old_events, SAVED_EVENT)
    events["tier"] = _TIER
    events["counter_count"] = np.where(old_events["is_conflict"], 1, CLIENT + 1)
    events["status_flags"] = _convert_status_flags(old_events["status_flags"])
    bindings = _copy_fields(arrays["owners"].view(_ARP_BINDING), ARP_BINDING)
    bindings["first_mac"] = bindings["mac"]
    empty_keys = "host_names volumes held_frames fingerprints pair_scores lowpan_contexts"
    return {
        **{key: arrays[key] for key in ("names", "remembered")},
        **{key: np.empty(0, np.uint8) for key in empty_keys.split()},
        "progress": np.array([capacity, resolved_count, 0, *progress]),
        "table_counts": np.array([fragment_count, arp_count, 0]),
        "first_events": np.where(np.arange(TIER_COUNT) == _TIER, first_event, 0),
        "fingerprint_slots": np.empty(0, np.int64),
        "flows": _convert_flows(arrays["flows"].view(_FLOW)).view(np.uint8),
        "fragments": _copy_fields(arrays["fragments"].view(_FRAGMENT), FRAGMENT).view(np.uint8),
        "owners": bindings.view(np.uint8),
        "events": events.view(np.uint8),
    }


def _copy_fields(records: NDArray[np.void], dtype: np.dtype[np.void]) -> NDArray[np.void]:
    """Return zeroed records of `dtype` with the fields that `records` has under the same name."""
    converted = np.zeros(records.shape, dtype)
    for name in set(dtype.names or ()) & set(records.dtype.names or ()):
        field_dtype = dtype[name].base
        is_nested = field_dtype.names is not None
        converted[name] = _copy_fields(records[name], field_dtype) if is_nested else records[name]
    return converted


def _convert_status_flags(flags: NDArray[Any]) -> NDArray[Any]:
    """Convert `flags`, whose bits 3 to 5 were UNANSWERED, RESET and EMPTY."""
    return flags >> 3 << UNANSWERED | 1 << FLOWS


def _convert_flows(old_flows: NDArray[np.void]) -> NDArray[np.void]:
    """Return `old_flows` as `FLOW` records."""
    flows = _copy_fields(old_flows, FLOW)
    flows["status_flags"] = _convert_status_flags(old_flows["status_flags"])
    flows["event_id"] = old_flows["event_number"] * TIER_COUNT + _TIER
    for index, (_, role, statistic, window, *_) in enumerate(HOST_COUNTS):
        window = min(window, LONG - 1)
        if role in (SOURCE, DESTINATION) and statistic in _STATISTICS:
            side_counts = old_flows["host_counts_v1"][:, int(role == DESTINATION)]
            flows["host_counts"][:, index] = side_counts[:, window, _STATISTICS.index(statistic)]
        elif role in (PAIR, SERVICE) and statistic == FLOWS:
            flows["host_counts"][:, index] = old_flows["flow_counts"][:, int(role != PAIR), window]
        elif role in (ARP_SOURCE, ARP_DESTINATION):
            flows["host_counts"][:, index] = old_flows["conflict_counts"][:, role - ARP_SOURCE]
    return flows
