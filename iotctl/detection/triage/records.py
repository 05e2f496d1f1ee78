"""Validate an EVE alert from `detect` or from Suricata, and keep the fields that triage uses."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from iotctl.detection.alerts.conventions import MAX_REPORTED_VALUES, PERIODS_US, compute_id
from iotctl.detection.text import sanitize_text

MAX_DESCRIPTION_LENGTH = 300
MAX_COUNT = 1 << 48
SEVERITIES = (1, 2, 3)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
DAY_US = 86_400_000_000
# What parsing raises for JSON of another shape.
MALFORMED_EVENT_ERRORS = (AttributeError, LookupError, OverflowError, TypeError, ValueError)

type Event = Mapping[str, Any]


class AlertRecord(NamedTuple):
    """One alert. Every text is printable and bounded in length.

    Attributes:
        id: Equal for repeated writes of one alert, of which the most complete is kept.
        engine: `iotctl` or `suricata`.
        label: The attack class.
        is_tunnel: The addresses are those of a tunnel, and the ports and protocols are inside it.
        source, target: The addresses of the example flow, whose MAC addresses and names follow.
        sources, targets, ports: The most frequent values among the alert's flows.
        source_count, target_count, port_count, protocol_count: The numbers of distinct values.
    """

    id: str
    incident_id: str
    engine: str
    label: str
    description: str
    is_provisional: bool
    is_tunnel: bool
    severity: int
    start_us: int
    end_us: int
    flow_count: int
    packet_count: int
    protocols: list[str]
    source: str
    source_mac: str | None
    source_name: str | None
    target: str
    target_mac: str | None
    target_name: str | None
    sources: list[str]
    targets: list[str]
    ports: list[int]
    source_count: int
    target_count: int
    port_count: int
    protocol_count: int
    reasons: list[str]

    def is_confirmation_of(self, provisional: AlertRecord) -> bool:
        """Return whether this final alert overlaps `provisional` and can include its hosts."""
        is_later_period = (
            provisional.incident_id == self.incident_id
            and provisional.start_us >= self.start_us + min(PERIODS_US)
            and provisional.end_us > self.end_us
        )
        return (
            not is_later_period
            and self.start_us <= provisional.end_us
            and provisional.start_us <= self.end_us
            and (provisional.source in self.sources or self.source_count > len(self.sources))
            and (provisional.target in self.targets or self.target_count > len(self.targets))
        )


def parse_alert(event: Event) -> AlertRecord:
    """Convert the EVE `event` of type `alert`. Raise one of `MALFORMED_EVENT_ERRORS` if invalid."""
    alert, flow, ether = event["alert"], event.get("flow") or {}, event.get("ether") or {}
    metadata = alert.get("metadata") or {}
    signature = sanitize_text(alert["signature"], MAX_DESCRIPTION_LENGTH)
    source, target = sanitize_text(event.get("src_ip", "")), sanitize_text(event.get("dest_ip", ""))
    time_us = to_microseconds(datetime.fromisoformat(event["timestamp"]))
    if is_iotctl := "alert_id" in metadata and "incident_id" in metadata:
        alert_id, incident_id = metadata["alert_id"][0], metadata["incident_id"][0]
        start_us, end_us = time_us, to_microseconds(datetime.fromisoformat(flow["end"]))
    else:
        metadata = {}  # a rule's own keys, whose names may equal ours by chance
        rule = alert.get("gid"), alert["signature_id"]
        alert_id = _compute_suricata_id(rule, event.get("flow_id", time_us), source, target)
        incident_id = _compute_suricata_id(rule, source, target, time_us // DAY_US)
        flow_start = flow.get("start") or event["timestamp"]
        start_us, end_us = to_microseconds(datetime.fromisoformat(flow_start)), time_us
    sources = [
        sanitize_text(text) for text in metadata.get("sources", [source])[:MAX_REPORTED_VALUES]
    ]
    targets = [
        sanitize_text(text) for text in metadata.get("targets", [target])[:MAX_REPORTED_VALUES]
    ]
    ports = metadata.get("ports", [event["dest_port"]] if "dest_port" in event else [])
    protocols = metadata.get("protocols", [event["proto"]] if "proto" in event else [])
    return AlertRecord(
        id=sanitize_text(alert_id),
        incident_id=sanitize_text(incident_id),
        engine="iotctl" if is_iotctl else "suricata",
        label=sanitize_text(alert.get("category") or signature),
        description=sanitize_text(metadata.get("summary", [signature])[0], MAX_DESCRIPTION_LENGTH),
        is_provisional=metadata.get("provisional") == ["true"],
        is_tunnel="inner_flow" in metadata,
        severity=min(max(int(alert["severity"]), SEVERITIES[0]), SEVERITIES[-1]),
        start_us=start_us,
        end_us=max(start_us, end_us),
        flow_count=_get_count(metadata, "flows", 1),
        packet_count=sum(_to_count(flow.get(key, 0)) for key in ("pkts_toserver", "pkts_toclient")),
        protocols=[sanitize_text(name) for name in protocols[:MAX_REPORTED_VALUES]],
        source=source,
        source_mac=sanitize_text(ether.get("src_mac", "")) or None,
        source_name=sanitize_text(metadata.get("src_name", [""])[0]) or None,
        target=target,
        target_mac=sanitize_text(ether.get("dest_mac", "")) or None,
        target_name=sanitize_text(metadata.get("dest_name", [""])[0]) or None,
        sources=sources,
        targets=targets,
        ports=[_to_count(port) for port in ports[:MAX_REPORTED_VALUES]],
        source_count=_get_count(metadata, "source_count", len(sources)),
        target_count=_get_count(metadata, "target_count", len(targets)),
        port_count=_get_count(metadata, "port_count", len(ports)),
        protocol_count=len(protocols),
        reasons=[
            sanitize_text(reason, MAX_DESCRIPTION_LENGTH)
            for reason in metadata.get("reasons", [])[:MAX_REPORTED_VALUES]
        ],
    )


def to_microseconds(time: datetime) -> int:
    """Return `time` in microseconds since 1970. A time without a zone is UTC."""
    utc_time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    return (utc_time - EPOCH) // MICROSECOND


def to_datetime(time_us: int) -> datetime:
    """Return `time_us`, in microseconds since 1970, as a time in UTC."""
    return EPOCH + time_us * MICROSECOND


def _get_count(metadata: Event, key: str, default: int) -> int:
    """Return the count under `key` in `metadata`, such as 1000 for `1000+`, or else `default`."""
    return _to_count(metadata[key][0].rstrip("+")) if key in metadata else default


def _to_count(value: int | str) -> int:
    """Convert `value` to an integer from 0 to `MAX_COUNT`, or raise `ValueError`."""
    if not 0 <= (count := int(value)) <= MAX_COUNT:
        raise ValueError(f"the count {count} is out of range")
    return count


def _compute_suricata_id(*fields: object) -> str:
    """Return an id for `fields` of a Suricata alert, in the form of `detect`'s ids."""
    return str(compute_id(ascii(fields)))
