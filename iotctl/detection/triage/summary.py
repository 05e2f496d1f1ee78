"""Total the incidents of a log by class and by device."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import groupby
from operator import attrgetter
from typing import Any

from iotctl.detection.alerts.conventions import MAX_REPORTED_VALUES
from iotctl.detection.triage.incidents import DeviceSighting, IncidentSummary, format_time
from iotctl.detection.triage.records import SEVERITIES
from iotctl.detection.triage.store import AlertStore

MAX_REPORTED_ENTRIES = 1000  # incidents or devices; the totals include the others


@dataclass
class Totals:
    """The sums over some incidents."""

    incident_count: int = 0
    provisional_incident_count: int = 0
    alert_count: int = 0
    flow_count: int = 0
    packet_count: int = 0
    severities: Counter[int] = field(default_factory=Counter)

    def add_incident(self, incident: IncidentSummary) -> None:
        """Add `incident` to the sums."""
        self.incident_count += 1
        self.provisional_incident_count += incident.is_provisional
        self.alert_count += incident.alert_count
        self.flow_count += incident.flow_count
        self.packet_count += incident.packet_count
        self.severities[incident.severity] += 1

    def to_json(self) -> dict[str, Any]:
        """Return the sums with the keys of `--json`."""
        return {
            "incident_count": self.incident_count,
            "confirmed_incident_count": self.incident_count - self.provisional_incident_count,
            "provisional_incident_count": self.provisional_incident_count,
            "alert_count": self.alert_count,
            "flow_count": self.flow_count,
            "packet_count": self.packet_count,
            "severity": {str(severity): self.severities[severity] for severity in SEVERITIES},
        }


@dataclass
class Device:
    """A pair of an IP address and a MAC address, with the incidents that name it.

    Attributes:
        source_count, target_count: The incidents in which it is a source, and a target.
        peer_count: The fewest hosts with which it shares its role in an incident. A large number
            suggests a forged source, or one of the many targets of a scan.
    """

    ip: str
    mac: str | None
    severity: int
    peer_count: int
    name: str | None = None
    source_count: int = 0
    target_count: int = 0
    end_us: int = 0
    labels: set[str] = field(default_factory=set)

    def add_sighting(self, sighting: DeviceSighting) -> None:
        """Count `sighting`, which is not earlier than the previous one."""
        self.name, self.end_us = sighting.name or self.name, sighting.end_us
        self.source_count += sighting.is_source
        self.target_count += not sighting.is_source
        self.severity = min(self.severity, sighting.severity)
        self.peer_count = min(self.peer_count, sighting.peer_count)
        self.labels.add(sighting.label)

    def to_json(self) -> dict[str, Any]:
        """Return the device's entry in the output of `--json`."""
        return {
            "ip": self.ip,
            "mac": self.mac,
            "name": self.name,
            "source_incident_count": self.source_count,
            "target_incident_count": self.target_count,
            "severity": self.severity,
            "classes": sorted(self.labels)[:MAX_REPORTED_VALUES],
            "last_seen": format_time(self.end_us),
        }


@dataclass
class LogSummary:
    """The totals of a log, with its first `MAX_REPORTED_ENTRIES` incidents and devices."""

    totals: Totals = field(default_factory=Totals)
    totals_by_class: defaultdict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    incidents: list[IncidentSummary] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    device_count: int = 0

    @staticmethod
    def from_store(store: AlertStore, incident_id: str | None) -> LogSummary:
        """Summarize the incident `incident_id` in `store`, or every incident for None."""
        summary = LogSummary()
        incidents = summary._count_incidents(store.read_incidents(incident_id))
        summary.incidents = nsmallest(MAX_REPORTED_ENTRIES, incidents, _rank_incident)
        devices = summary._count_devices(store.read_sightings())
        summary.devices = nsmallest(MAX_REPORTED_ENTRIES, devices, _rank_device)
        return summary

    def add_class(self, label: str) -> None:
        """List the class `label`, even if it has no incident."""
        self.totals_by_class.setdefault(label, Totals())

    def list_classes(self) -> list[tuple[str, Totals]]:
        """Return each class with its totals, those with the most incidents first."""
        return sorted(
            self.totals_by_class.items(), key=lambda item: (-item[1].incident_count, item[0])
        )

    def _count_incidents(self, incidents: Iterable[IncidentSummary]) -> Iterator[IncidentSummary]:
        """Yield `incidents`, adding each to the totals."""
        for incident in incidents:
            self.totals.add_incident(incident)
            self.totals_by_class[incident.example.label].add_incident(incident)
            yield incident

    def _count_devices(self, sightings: Iterable[DeviceSighting]) -> Iterator[Device]:
        """Yield and count the devices of `sightings`, which are sorted by IP address and time."""
        for _, address_sightings in groupby(sightings, attrgetter("ip")):
            devices = _split_by_mac(address_sightings)
            self.device_count += len(devices)
            yield from devices


def _split_by_mac(sightings: Iterable[DeviceSighting]) -> list[Device]:
    """Return a device for each MAC address in `sightings`, which have one IP address.

    An alert has the MAC addresses of one flow only. A sighting without one belongs to the device
    that had the IP address most recently, or else to the first device that has it later.
    """
    devices: dict[str | None, Device] = {}
    mac = None
    for sighting in sightings:
        mac = sighting.mac or mac
        if mac not in devices:
            new_device = Device(sighting.ip, mac, sighting.severity, sighting.peer_count)
            devices[mac] = devices.pop(None, new_device)
            devices[mac].mac = mac
        devices[mac].add_sighting(sighting)
    return list(devices.values())


def _rank_incident(incident: IncidentSummary) -> tuple[int, int]:
    """Return a key that sorts `incident` by severity, and then the most recent first."""
    return incident.severity, -incident.end_us


def _rank_device(device: Device) -> tuple[bool, int, int, int]:
    """Return a key that sorts `device` first if it stands out as the source of severe incidents."""
    is_one_of_many = device.peer_count > MAX_REPORTED_VALUES
    return is_one_of_many, device.severity, -device.source_count, -device.target_count
