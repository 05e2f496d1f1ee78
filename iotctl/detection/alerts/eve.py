"""Format alerts as Suricata's EVE JSON."""

import json
import os
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from heapq import nlargest
from typing import Any, NamedTuple

from iotctl.capture.protocols import ICMP, ICMPV6, PROTOCOLS_WITH_PORTS
from iotctl.detection.alerts.alert import Alert, Example
from iotctl.detection.alerts.community_id import compute_community_id
from iotctl.detection.alerts.conventions import (
    ARP_SPOOF,
    MAX_DISTINCT_VALUES,
    MAX_REPORTED_VALUES,
    TUNNEL,
)
from iotctl.detection.alerts.flows import UNKNOWN, Flow
from iotctl.detection.alerts.summary import get_protocol_name, summarize_alert
from iotctl.detection.text import sanitize_text
from iotctl.table.recipe import Json

LOCAL_SIGNATURE_IDS = range(1_000_000, 2_000_000)  # the range that is reserved for local rules
LOW_VOLUME_CLASSES = (ARP_SPOOF, TUNNEL)  # a few packets of these do harm

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class SeverityLevel(NamedTuple):
    """An alert has `severity` with `min_flows`, or with `min_packets` at `min_packets_per_s`."""

    severity: int
    min_flows: int
    min_packets: int
    min_packets_per_s: int


SEVERITY_LEVELS = (SeverityLevel(1, 100, 10_000, 500), SeverityLevel(2, 5, 500, 50))


class NewHosts(NamedTuple):
    """The hosts that the previous provisional event of an alert did not include."""

    sources: list[str]
    targets: list[str]


@dataclass(frozen=True)
class EveFormatter:
    """Formats alerts as lines of EVE JSON.

    If the model `has_thresholds` for evidence, the signature is the alert's sentence. Otherwise it
    is `iotctl CLASS`, which must not change because users' rules match it.
    """

    has_thresholds: bool

    def format_alert(self, alert: Alert) -> str:
        """Format the final `alert`."""
        return _encode_json(self._build_event(alert, alert.select_example(self.has_thresholds)))

    def format_provisional(self, alert: Alert, example: Example, new_hosts: NewHosts) -> str:
        """Format `alert` as provisional, with the flow `example` and its `new_hosts`."""
        event = self._build_event(alert, example)
        event["alert"]["signature"] += " (provisional)"
        metadata = event["alert"]["metadata"]
        metadata |= {"alert_id": [f"{alert.id}p"], "provisional": ["true"]}
        for key, hosts in ("new_sources", new_hosts.sources), ("new_targets", new_hosts.targets):
            if hosts:
                metadata[key] = hosts[:MAX_REPORTED_VALUES]
        return _encode_json(event)

    def _build_event(self, alert: Alert, example: Example) -> Json:
        """Return the event of the final `alert`, with the flow `example`."""
        flow, start_time = example.flow, _format_timestamp(alert.start_us)
        summary = summarize_alert(alert, flow)
        event: Json = {"timestamp": start_time, "flow_id": alert.id, "event_type": "alert"}
        event |= _build_endpoints(flow)
        class_hash = zlib.crc32(flow.label.encode())
        event["alert"] = {
            "action": "allowed",
            "gid": 1,
            "signature_id": LOCAL_SIGNATURE_IDS[class_hash % len(LOCAL_SIGNATURE_IDS)],
            "rev": 1,
            "signature": summary if self.has_thresholds else f"iotctl {flow.label}",
            "category": flow.label,
            "severity": _compute_severity(alert),
            "metadata": _build_metadata(alert, example, summary),
        }
        event["flow"] = {
            "pkts_toserver": alert.fwd_packets,
            "pkts_toclient": alert.bwd_packets,
            "bytes_toserver": alert.fwd_payload_bytes,
            "bytes_toclient": alert.bwd_payload_bytes,
            "start": start_time,
            "end": _format_timestamp(alert.end_us),
        }
        event["host"] = os.uname().nodename
        if flow.capture:
            event["pcap_filename"] = flow.capture
        return event


def _build_endpoints(flow: Flow) -> Json:
    """Return the EVE fields that identify `flow`."""
    fields: Json = _omit_empty_values({"src_ip": flow.src_ip, "dest_ip": flow.dst_ip})
    selectors = flow.src_port, flow.dst_port
    has_ports = flow.protocol in PROTOCOLS_WITH_PORTS
    if has_ports and not flow.inner_flow:  # the meter does not record the ports of a tunnel
        fields["src_port"], fields["dest_port"] = selectors
    elif flow.protocol in (ICMP, ICMPV6):
        selectors = flow.icmp_type, flow.icmp_code
        if flow.icmp_type != UNKNOWN:
            fields["icmp_type"], fields["icmp_code"] = selectors
    if flow.protocol != UNKNOWN:
        fields["proto"] = get_protocol_name(flow.protocol)
    community_id = compute_community_id(flow.protocol, flow.src_ip, flow.dst_ip, *selectors)
    if community_id and not (has_ports and flow.inner_flow):
        fields["community_id"] = community_id
    if ether := _omit_empty_values({"src_mac": flow.src_mac, "dest_mac": flow.dst_mac}):
        fields["ether"] = ether
    return fields


def _compute_severity(alert: Alert) -> int:
    """Return the severity of `alert`, from its flows, packets and packet rate. 1 is highest."""
    packets_per_s = alert.fwd_packets / max((alert.end_us - alert.start_us) / 1e6, 1)
    for severity, min_flows, min_packets, min_packets_per_s in SEVERITY_LEVELS:
        is_intense = alert.fwd_packets >= min_packets and packets_per_s >= min_packets_per_s
        if is_intense or alert.flow_count >= min_flows:
            return severity
    return 2 if alert.label in LOW_VOLUME_CLASSES else 3


def _build_metadata(alert: Alert, example: Example, summary: str) -> dict[str, list[str]]:
    """Build the `alert.metadata` object of the final `alert`, with `example` and `summary`.

    The EVE schema allows custom keys only in this object, and only with lists of strings.
    """
    flow = example.flow
    metadata = {
        "alert_id": [str(alert.id)],
        "incident_id": [str(alert.incident_id)],
        "summary": [summary],
        "model": [example.model_id],
        "score": [f"{alert.top_score_example.flow.score:.4f}"],
        "provisional": ["false"],
        "flows": [str(alert.flow_count)],
        "source_count": [_format_distinct_count(alert.sources)],
        "target_count": [_format_distinct_count(alert.targets)],
        "port_count": [_format_distinct_count(alert.ports)] if alert.ports else [],
        "sources": _select_top_values(alert.sources),
        "targets": _select_top_values(alert.targets),
        "ports": _select_top_values(alert.ports),
        "protocols": [get_protocol_name(number) for number in alert.protocols if number != UNKNOWN],
        "src_name": [sanitize_text(flow.src_name)] if flow.src_name else [],
        "dest_name": [sanitize_text(flow.dst_name)] if flow.dst_name else [],
        "example_start": [_format_timestamp(flow.start_us)],
        "inner_flow": flow.inner_flow.split(),
        "reasons": example.reasons,
    }
    return _omit_empty_values(metadata)


def _omit_empty_values[Value](fields: dict[str, Value]) -> dict[str, Value]:
    """Return the entries of `fields` whose values are not empty."""
    return {key: value for key, value in fields.items() if value}


def _format_distinct_count(counts: Mapping[Any, int]) -> str:
    """Format the number of keys in `counts`, with a plus sign if it has reached the limit."""
    return f"{MAX_DISTINCT_VALUES}+" if len(counts) >= MAX_DISTINCT_VALUES else str(len(counts))


def _select_top_values(counts: Mapping[Any, int]) -> list[str]:
    """Return the MAX_REPORTED_VALUES most frequent keys of `counts`, as strings."""
    if len(counts) == 1:  # the case of every alert under --no-group
        return [str(value) for value in counts]
    return [str(value) for value in nlargest(MAX_REPORTED_VALUES, counts, key=counts.__getitem__)]


def _format_timestamp(time_us: int) -> str:
    """Format the Unix time `time_us` as an EVE timestamp in UTC."""
    seconds, microseconds = divmod(time_us, 1_000_000)
    return f"{_format_seconds(seconds)}.{microseconds:06}+0000"


@lru_cache(256)
def _format_seconds(seconds: int) -> str:
    """Format the Unix time `seconds` in ISO 8601, without a time zone."""
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
