"""Save and load a meter's state as plain arrays, without hash values or slots of counters.

Only the state that can still affect a row is saved. Records are stored byte for byte, so a change
to their layout needs a new `FORMAT_VERSION` and a migration like that of `checkpoint_v1`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.capture.dtypes import (
    FINGERPRINT_TIMEOUT_US,
    FRAGMENT_TIMEOUT_US,
    MAX_EVENTS,
    MAX_HELD_FRAMES,
    ROLE_COUNT,
    SAVED_EVENT,
    SAVED_VOLUME,
    TCP_DIRECTION_TIMEOUT_US,
    TIER_COUNT,
    EndReason,
)
from iotctl.capture.host_counts import (
    CLIENT,
    DESTINATION,
    LONG,
    OUTER_DESTINATION,
    OUTER_SOURCE,
    SOURCE,
)
from iotctl.capture.loader import METER_KERNEL
from iotctl.capture.protocols import TCP, UDP
from iotctl.errors import IotctlError

FORMAT_VERSION = 2
# The fields of a written flow from which a continuation inherits its direction.
_EXPIRED_FLOW = np.dtype(
    [("key", "i8", 5), ("last_time", "i8"), ("slot", "i4"), ("is_swapped", "?")]
)
_INHERITED_FIELDS = ("key", "last_time", "is_swapped")
# The meter's hash tables over ring buffers, by their keys in the checkpoint.
_RING_TABLES = {"fragments": "fragments", "owners": "arp_table", "host_names": "host_names"}

Arrays = Mapping[str, NDArray[Any]]
Records = NDArray[np.void]


def save_meter(state: np.void, flows: Records, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Return the checkpoint of the meter `state` and its `flows`, which index into `names`."""
    progress, queue, duplicates = state["progress"], state["held_frames"], state["duplicates"]
    unwritten = _copy_ring(flows, progress["written"], progress["opened"])
    tables = {
        key: _copy_ring(state[field]["entries"], 0, state[field]["added_count"])
        for key, field in _RING_TABLES.items()
    }
    for entries in (unwritten, *tables.values()):
        # `bucket` keeps only whether the entry was in its hash table.
        entries["next"], entries["bucket"] = 0, entries["bucket"] != 0
    held_frames = _copy_ring(queue["entries"], queue["removed_count"], queue["added_count"])

    packets, is_pending = tables["fragments"]["packet"], tables["fragments"]["is_pending"]
    in_use = (unwritten, held_frames, packets[is_pending])
    first_name = min(int(records["capture_index"].min(initial=len(names))) for records in in_use)
    for records in (unwritten, held_frames, packets):
        records["capture_index"] -= first_name

    fingerprints = duplicates["fingerprints"]
    is_recent = fingerprints["time"] >= progress["clock"] - FINGERPRINT_TIMEOUT_US
    fingerprint_slots = np.flatnonzero(is_recent & (fingerprints["value"] != 0))
    events, volumes = _save_hosts(state["hosts"])
    records_by_key = {
        **tables,
        "flows": unwritten,
        "remembered": _select_expired_flows(state, flows),
        "events": events,
        "volumes": volumes,
        "held_frames": held_frames,
        "fingerprints": _view_as_bytes(fingerprints)[fingerprint_slots],
        "pair_scores": duplicates["pairs"].copy(),
        "lowpan_contexts": state["lowpan"]["contexts"].copy(),
    }
    counts = [len(flows), state["fragments"]["resolved_count"], duplicates["score"]]
    return {
        "version": np.array([FORMAT_VERSION]),
        "progress": np.array([*counts, *progress.item()], np.int64),
        "table_counts": np.array([state[field]["added_count"] for field in _RING_TABLES.values()]),
        "first_events": state["hosts"]["tiers"]["oldest"][:, LONG].copy(),
        "fingerprint_slots": fingerprint_slots,
        "names": np.frombuffer(json.dumps(names[first_name:]).encode(), np.uint8),
        **{key: records.view(np.uint8) for key, records in records_by_key.items()},
    }


def load_meter(
    arrays: Arrays, meters: Records, flows: Records, buckets: NDArray[np.int32]
) -> list[str]:
    """Load `arrays` into a new meter's `meters`, `flows` and `buckets`; return its file names."""
    try:
        if (version := arrays["version"][0]) == 1:
            from iotctl.capture.checkpoint_v1 import migrate_checkpoint

            arrays = migrate_checkpoint(arrays)
        elif version != FORMAT_VERSION:
            raise IotctlError(
                f"the saved flows have format version {version}, and this iotctl reads up to "
                f"{FORMAT_VERSION}; upgrade iotctl"
            )
        slots = _load_flows(arrays, meters, flows)
        _load_tables(arrays, meters[0])
        # The copies are aligned and writable.
        events = arrays["events"].copy().view(SAVED_EVENT)
        volumes = arrays["volumes"].copy().view(SAVED_VOLUME)
        is_valid = np.isin(events["tier"], range(TIER_COUNT))
        is_valid &= np.isin(events["counter_count"], range(ROLE_COUNT + 1))
        if len(events) >= MAX_EVENTS or not is_valid.all():
            raise ValueError("the host context is invalid")
        METER_KERNEL.call_function("restore_meter", meters, flows, buckets, slots, events, volumes)
        return json.loads(arrays["names"].tobytes())
    except (KeyError, IndexError, ValueError) as error:
        raise IotctlError(f"the saved flows are corrupt ({error})") from error


def _get_ring_slots(start: int, stop: int, size: int) -> NDArray[np.int64]:
    """Return the slots, in a ring of `size`, of the surviving entries from `start` up to `stop`."""
    return np.arange(max(start, stop - size, 0), stop, dtype=np.int64) % size


def _view_as_bytes(records: Records) -> Records:
    """Return `records` without fields. Indexing with fields is slow, and does not copy padding."""
    return records.view((np.void, records.itemsize))


def _copy_ring(ring: Records, start: int, stop: int) -> Records:
    """Return a copy of the entries of `ring` that are numbered from `start` up to `stop`."""
    return _view_as_bytes(ring)[_get_ring_slots(start, stop, len(ring))].view(ring.dtype)


def _assign_records(records: Records, slots: NDArray[np.int64], content: NDArray[Any]) -> None:
    """Copy the bytes `content` to the `slots` of `records`."""
    target = _view_as_bytes(records)
    target[slots] = content.view(target.dtype).reshape(len(slots))


def _select_expired_flows(state: np.void, flows: Records) -> Records:
    """Return the written `flows` whose direction a future packet could inherit in `state`.

    The conditions are those of the kernel's `keeps_direction`.
    """
    progress = state["progress"]
    slots = _get_ring_slots(progress["opened"] - len(flows), progress["written"], len(flows))
    is_needed = flows["bucket"][slots] != 0
    is_needed &= flows["generation"][slots] == progress["generation"]
    if not state["is_v4"]:
        earliest_packet_time = progress["clock"] - state["flow_timeout"] - FRAGMENT_TIMEOUT_US
        idle_time = earliest_packet_time - flows["last_time"][slots]
        protocol = flows["key"][slots, 4] >> 32 & 0xFFFF
        is_recent_tcp = (protocol == TCP) & (idle_time <= TCP_DIRECTION_TIMEOUT_US)
        is_needed &= is_recent_tcp | (protocol == UDP) & (idle_time <= state["flow_timeout"])
    expired_flows = np.zeros(is_needed.sum(), _EXPIRED_FLOW)
    expired_flows["slot"] = slots = slots[is_needed]
    for name in _INHERITED_FIELDS:
        expired_flows[name] = flows[name][slots]
    return expired_flows


def _save_hosts(hosts: np.void) -> tuple[Records, Records]:
    """Return the events and volumes of the host table `hosts`, with keys instead of slots."""
    tiers = [_copy_ring(t["events"], t["oldest"][LONG], t["added_count"]) for t in hosts["tiers"]]
    events = np.concatenate(tiers)
    keys = hosts["counters"]["key"]
    slots, counter_count = events["counters"], events["counter_count"]
    saved_events = np.zeros(len(events), SAVED_EVENT)
    saved_events["tier"] = np.repeat(np.arange(len(tiers)), [len(tier) for tier in tiers])
    for name in ("time", "counter_count", "status_flags"):
        saved_events[name] = events[name]
    # The client's key has both addresses and the service. An ARP conflict has only one counter.
    is_flow, is_tunnelled = counter_count > CLIENT, counter_count == ROLE_COUNT
    event_keys = keys[np.where(is_flow, slots[:, CLIENT], slots[:, SOURCE])]
    event_keys[counter_count == 0] = 0
    saved_events["addresses"], saved_events["service"] = event_keys[:, :4], event_keys[:, 4] >> 8
    outer_slots = slots[is_tunnelled]
    outer_keys = keys[outer_slots[:, OUTER_SOURCE]] | keys[outer_slots[:, OUTER_DESTINATION]]
    saved_events["outer_addresses"][is_tunnelled] = outer_keys[:, :4]

    host_slots = np.unique(slots[is_flow][:, [SOURCE, DESTINATION]])
    volumes = np.zeros(len(host_slots), SAVED_VOLUME)
    volumes["key"], volumes["volume"] = keys[host_slots], hosts["volumes"][host_slots]
    return saved_events, volumes


def _load_flows(arrays: Arrays, meters: Records, flows: Records) -> NDArray[np.int64]:
    """Load the progress and flows of `arrays` into `meters` and `flows`; return the used slots."""
    state = meters[0]
    capacity, resolved_count, duplicate_score, *progress_fields = arrays["progress"]
    state["fragments"]["resolved_count"] = resolved_count
    state["duplicates"]["score"] = duplicate_score
    meters["progress"] = tuple(progress_fields)
    progress = state["progress"]
    if capacity != len(flows) or not progress["written"] <= progress["ended"] <= progress["opened"]:
        raise ValueError("they do not fit this flow table")

    expired_flows = arrays["remembered"].view(_EXPIRED_FLOW)
    expired_slots = expired_flows["slot"]
    for name in _INHERITED_FIELDS:
        flows[name][expired_slots] = expired_flows[name]
    flows["end_reason"][expired_slots] = EndReason.TIMEOUT
    flows["generation"][expired_slots] = progress["generation"]
    flows["bucket"][expired_slots] = 1
    slots = _get_ring_slots(progress["written"], progress["opened"], len(flows))
    _assign_records(flows, slots, arrays["flows"])
    return np.union1d(expired_slots % len(flows), slots)


def _load_tables(arrays: Arrays, state: np.void) -> None:
    """Load from `arrays` into `state` everything but the flows and the host context's counters."""
    for (key, field), count in zip(_RING_TABLES.items(), arrays["table_counts"], strict=True):
        entries, state[field]["added_count"] = state[field]["entries"], count
        _assign_records(entries, _get_ring_slots(0, count, len(entries)), arrays[key])
    tiers = state["hosts"]["tiers"]
    tiers["added_count"], tiers["oldest"] = arrays["first_events"], arrays["first_events"][:, None]

    queue, duplicates = state["held_frames"], state["duplicates"]
    queue["added_count"] = count = len(arrays["held_frames"]) // queue["entries"].itemsize
    slots = _get_ring_slots(0, count, MAX_HELD_FRAMES)
    _assign_records(queue["entries"], slots, arrays["held_frames"])
    _assign_records(duplicates["fingerprints"], arrays["fingerprint_slots"], arrays["fingerprints"])
    for records, key in (
        (duplicates["pairs"], "pair_scores"),
        (state["lowpan"]["contexts"], "lowpan_contexts"),
    ):
        _assign_records(records, np.arange(len(arrays[key]) // records.itemsize), arrays[key])
