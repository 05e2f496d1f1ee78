"""Total the alerts of one incident, counting each flow once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from iotctl.detection.alerts.conventions import ARP_SPOOF, MAX_DISTINCT_VALUES, MAX_REPORTED_VALUES
from iotctl.detection.triage.records import AlertRecord, to_datetime


class DeviceSighting(NamedTuple):
    """One host of one incident. `peer_count` is the number of hosts that have the same role."""

    ip: str
    mac: str | None
    name: str | None
    is_source: bool
    label: str
    severity: int
    peer_count: int
    end_us: int


@dataclass
class DistinctValues[Value]:
    """The sources, targets or ports of an incident. An alert lists only its most frequent ones.

    Attributes:
        values: The listed values in the order of their first appearance, as keys.
        count: The number of distinct values.
        is_exact: False if `count` is only a lower bound.
        is_complete: Whether `values` has every value.
    """

    values: dict[Value, None] = field(default_factory=dict)
    count: int = 0
    is_exact: bool = True
    is_complete: bool = True

    def add_values(self, values: list[Value], count: int) -> None:
        """Add the listed `values` of an alert that has `count` distinct values."""
        is_first = not self.count
        if len(self.values) < MAX_DISTINCT_VALUES:
            self.values |= dict.fromkeys(values)
        self.count = max(self.count, count, len(self.values))
        self.is_complete &= count <= len(values) and len(self.values) < MAX_DISTINCT_VALUES
        self.is_exact = self.is_complete or (is_first and count < MAX_DISTINCT_VALUES)

    def list_first(self) -> list[Value]:
        """Return the values that a summary names."""
        return list(self.values)[:MAX_REPORTED_VALUES]


@dataclass
class IncidentSummary:
    """The totals of one incident.

    Attributes:
        example: The alert with the most flows, preferring a final one.
        severity: The most severe, which is the lowest, of the alerts' severities.
        alert_count: The final alerts, and the provisional ones that no final alert confirms.
        provisional_flow_count: The part of `flow_count` that no final alert has reported.
        has_tunnel: An alert names the endpoints of a tunnel instead of the hosts inside it.
        identities: The MAC address and the name of each example host, by `is_source` and address.
    """

    id: str
    example: AlertRecord
    severity: int
    start_us: int
    end_us: int
    alert_count: int = 0
    flow_count: int = 0
    provisional_flow_count: int = 0
    packet_count: int = 0
    sources: DistinctValues[str] = field(default_factory=DistinctValues)
    targets: DistinctValues[str] = field(default_factory=DistinctValues)
    ports: DistinctValues[int] = field(default_factory=DistinctValues)
    protocols: DistinctValues[str] = field(default_factory=DistinctValues)
    has_tunnel: bool = False
    identities: dict[tuple[bool, str], tuple[str | None, str | None]] = field(default_factory=dict)

    @staticmethod
    def from_alerts(
        incident_id: str, alerts: Iterator[tuple[AlertRecord, bool]]
    ) -> IncidentSummary:
        """Total `alerts`, each paired with whether a final alert supersedes it."""
        first_alert, _ = first_pair = next(alerts)
        incident = IncidentSummary(
            incident_id, first_alert, first_alert.severity, first_alert.start_us, first_alert.end_us
        )
        for alert, is_superseded in chain([first_pair], alerts):
            incident.start_us = min(incident.start_us, alert.start_us)
            incident.end_us = max(incident.end_us, alert.end_us)
            if not is_superseded:
                incident._add_alert(alert)
        return incident

    @property
    def is_provisional(self) -> bool:
        """Whether no final alert has confirmed the incident."""
        return self.example.is_provisional

    def get_identity(self, is_source: bool, ip: str) -> tuple[str | None, str | None]:
        """Return the MAC address and the name of `ip`, a source if `is_source`, else a target."""
        return self.identities.get((is_source, ip), (None, None))

    def list_sightings(self) -> Iterable[DeviceSighting]:
        """Yield a sighting for each host that a summary of the incident names."""
        for is_source, hosts in ((True, self.sources), (False, self.targets)):
            for ip in filter(None, hosts.list_first()):
                mac, name = self.get_identity(is_source, ip)
                label, severity = self.example.label, self.severity
                yield DeviceSighting(
                    ip, mac, name, is_source, label, severity, hosts.count, self.end_us
                )

    def to_json(self) -> dict[str, Any]:
        """Return the incident's entry in the output of `--json`."""

        def list_hosts(is_source: bool, hosts: DistinctValues[str]) -> list[dict[str, str | None]]:
            identities = ((ip, *self.get_identity(is_source, ip)) for ip in hosts.list_first())
            return [{"ip": ip, "mac": mac, "name": name} for ip, mac, name in identities]

        return {
            "id": self.id,
            "engine": self.example.engine,
            "class": self.example.label,
            "description": self.example.description,
            "severity": self.severity,
            "provisional": self.is_provisional,
            "start": format_time(self.start_us),
            "end": format_time(self.end_us),
            "alert_count": self.alert_count,
            "flow_count": self.flow_count,
            "provisional_flow_count": self.provisional_flow_count,
            "packet_count": self.packet_count,
            "source_count": self.sources.count,
            "target_count": self.targets.count,
            "port_count": self.ports.count,
            "sources": list_hosts(True, self.sources),
            "targets": list_hosts(False, self.targets),
            "protocols": self.protocols.list_first(),
            "ports": self.ports.list_first(),
            "reasons": self.example.reasons,
        }

    def _add_alert(self, alert: AlertRecord) -> None:
        """Add the flows and the hosts of `alert`."""
        is_first = not self.alert_count
        self.severity = alert.severity if is_first else min(self.severity, alert.severity)
        if is_first or _rank_example(alert) > _rank_example(self.example):
            self.example = alert
        self.alert_count += 1
        self.flow_count += alert.flow_count
        self.provisional_flow_count += alert.flow_count * alert.is_provisional
        self.packet_count += alert.packet_count
        self.sources.add_values(alert.sources, alert.source_count)
        self.targets.add_values(alert.targets, alert.target_count)
        self.ports.add_values(alert.ports, alert.port_count)
        self.protocols.add_values(alert.protocols, alert.protocol_count)
        self.has_tunnel |= alert.is_tunnel
        # The sources of ARP spoofing are forged addresses, which all belong to one MAC address.
        for source in alert.sources if alert.label == ARP_SPOOF else [alert.source]:
            self._add_identity(True, source, alert.source_mac, alert.source_name)
        self._add_identity(False, alert.target, alert.target_mac, alert.target_name)

    def _add_identity(self, is_source: bool, ip: str, mac: str | None, name: str | None) -> None:
        """Record the `mac` and `name` of `ip`, which is a source if `is_source`, else a target."""
        if ip in (self.sources if is_source else self.targets).values:
            known_mac, known_name = self.get_identity(is_source, ip)
            self.identities[is_source, ip] = mac or known_mac, name or known_name


def format_time(time_us: int) -> str:
    """Format `time_us`, in microseconds since 1970, in ISO 8601."""
    return to_datetime(time_us).isoformat(timespec="microseconds")


def _rank_example(alert: AlertRecord) -> tuple[bool, int]:
    """Return a key that is highest for the `alert` that best represents its incident."""
    return not alert.is_provisional, alert.flow_count
