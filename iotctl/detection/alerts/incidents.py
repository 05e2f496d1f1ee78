"""The open incidents of a stream: flagged flows grouped by class, hosts and time.

The result depends only on the sequence of flows, not on its division into batches or runs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from iotctl.detection.alerts.alert import EVIDENCE_UNIT, Alert
from iotctl.detection.alerts.conventions import PERIODS_US
from iotctl.models.evidence import EVIDENCE_WINDOW_US
from iotctl.table.recipe import Json

# With each INCIDENTS_PER_TIER open incidents, a new host must send TIER_PACKET_FACTOR times as
# many packets to get its own. Until then, its flows go to one overflow incident for the class.
INCIDENTS_PER_TIER = 200
TIER_PACKET_FACTOR = 4
MAX_OVERFLOW_HOSTS = 10_000
MAX_TIME_US = 1 << 63


@dataclass(slots=True, eq=False)
class Incident:
    """Flagged flows of one class that have a common source or a common target.

    A key is the class and a host, separated by a space. An incident starts with both keys, and one
    becomes None when a flow matches only the other. The `target_key` of an overflow incident is
    the class alone.

    Attributes:
        start_us: The packet time at which the incident was opened.
        due_us: The packet time at which the current period ends.
        id: The id of the incident's first alert.
        alert_count: The number of completed periods, each of which emitted one alert.
        pending_alert: The alert that accumulates the flows of the current period.
        top_features: With `--no-group`, the attribution of the last flow for which it was computed.
    """

    source_key: str | None
    target_key: str | None
    start_us: int
    due_us: int
    id: int | None = None
    alert_count: int = 0
    pending_alert: Alert | None = None
    top_features: list[str] = field(default_factory=list)

    def to_json(self) -> Json:
        """Serialize the incident with the keys of state.json."""
        return {
            "source_key": self.source_key,
            "target_key": self.target_key,
            "start_us": self.start_us,
            "due_us": self.due_us,
            "id": self.id,
            "alert_count": self.alert_count,
            "pending": self.pending_alert.to_json() if self.pending_alert else None,
            "top_features": self.top_features,
        }

    @staticmethod
    def from_json(document: Json) -> Incident:
        """Deserialize `document`, the result of `to_json`."""
        return Incident(
            source_key=document["source_key"],
            target_key=document["target_key"],
            start_us=document["start_us"],
            due_us=document["due_us"],
            id=document["id"],
            alert_count=document["alert_count"],
            pending_alert=Alert.from_json(document["pending"]) if document["pending"] else None,
            top_features=document["top_features"],
        )


@dataclass(eq=False)
class IncidentTracker:
    """The open incidents of one packet stream.

    Attributes:
        clock_us: The latest start time of a flow.
        overflow_packets: For each key, the packets of its flows in an overflow incident.
        thresholds: The evidence that an alert of each class needs. It is the model's, and is not
            stored. A class without an entry needs none.
    """

    clock_us: int = 0
    open_incidents: list[Incident] = field(default_factory=list)
    overflow_packets: dict[str, int] = field(default_factory=dict)
    thresholds: Mapping[str, float] = field(default_factory=dict)
    next_due_us: int = field(init=False)

    def __post_init__(self) -> None:
        """Index the open incidents by key and due time."""
        self._by_source = {i.source_key: i for i in self.open_incidents if i.source_key}
        self._by_target = {i.target_key: i for i in self.open_incidents if i.target_key}
        self._update_next_due_time()

    def to_json(self) -> Json:
        """Serialize the tracker with the keys of state.json."""
        return {
            "clock_us": self.clock_us,
            "open": [incident.to_json() for incident in self.open_incidents],
            "overflow_packets": self.overflow_packets,
        }

    @staticmethod
    def from_json(document: Json) -> IncidentTracker:
        """Deserialize `document`, the result of `to_json`, without sharing its mutable values."""
        incidents = [Incident.from_json(incident) for incident in document["open"]]
        return IncidentTracker(document["clock_us"], incidents, dict(document["overflow_packets"]))

    @property
    def pending_alerts(self) -> list[Alert]:
        """The alerts of the current periods, with or without enough evidence."""
        return [i.pending_alert for i in self.open_incidents if i.pending_alert]

    def has_evidence(self, alert: Alert, fraction: float = 1) -> bool:
        """Return whether `fraction` of the evidence of `alert` reaches its class's threshold."""
        threshold = round(self.thresholds.get(alert.label, 0) / EVIDENCE_UNIT)
        return fraction * alert.evidence >= threshold

    def assign_incident(
        self, label: str, source_key: str, target_key: str, packet_count: int, now_us: int
    ) -> Incident:
        """Return the incident of a `label` flow with `source_key`, `target_key` and `packet_count`.

        If no open incident matches, one is opened at `now_us`.
        """
        if incident := self._by_source.get(source_key):
            if incident.target_key not in (None, target_key):
                del self._by_target[incident.target_key]
                incident.target_key = None
        elif incident := self._by_target.get(target_key):
            if incident.source_key is not None:
                del self._by_source[incident.source_key]
                incident.source_key = None
        elif self._check_admission(source_key, target_key, packet_count):
            incident = self._open_incident(source_key, target_key, now_us)
        else:
            incident = self._by_target.get(label) or self._open_incident(None, label, now_us)
        return incident

    def pop_due_alerts(self, now_us: int) -> Iterator[Alert]:
        """Yield the alerts whose period has ended by `now_us`, earliest first.

        The first period is extended, up to EVIDENCE_WINDOW_US, until it has enough evidence.
        """
        while self.next_due_us <= now_us:
            incident = min(self.open_incidents, key=lambda candidate: candidate.due_us)
            alert = incident.pending_alert
            if alert and self.has_evidence(alert):
                yield alert
                incident.pending_alert = None
                incident.alert_count += 1
                incident.due_us += PERIODS_US[min(incident.alert_count, len(PERIODS_US) - 1)]
            elif incident.due_us < incident.start_us + EVIDENCE_WINDOW_US:
                incident.due_us += PERIODS_US[0]
            else:
                self._remove_incident(incident)
            self._update_next_due_time()

    def close_incidents(self) -> list[Alert]:
        """End every incident, reset the clock, and return the alerts with enough evidence."""
        self.clock_us = 0
        return list(self.pop_due_alerts(MAX_TIME_US - 1))

    def _check_admission(self, source_key: str, target_key: str, packet_count: int) -> bool:
        """Add `packet_count` to both keys, and return whether one has enough for a new incident."""
        if not (tier := len(self.open_incidents) // INCIDENTS_PER_TIER):
            return True
        totals = self.overflow_packets
        if len(totals) >= MAX_OVERFLOW_HOSTS:
            totals.clear()
        for key in source_key, target_key:
            totals[key] = totals.get(key, 0) + max(packet_count, 1)
        return bool(max(totals[source_key], totals[target_key]) >= TIER_PACKET_FACTOR**tier)

    def _open_incident(self, source_key: str | None, target_key: str, now_us: int) -> Incident:
        """Open an incident with `source_key` and `target_key`, whose period starts at `now_us`."""
        incident = Incident(source_key, target_key, now_us, now_us + PERIODS_US[0])
        self.open_incidents.append(incident)
        self._by_target[target_key] = incident
        if source_key:
            self._by_source[source_key] = incident
        self.next_due_us = min(self.next_due_us, incident.due_us)
        return incident

    def _remove_incident(self, incident: Incident) -> None:
        """Remove `incident` from the open incidents and their indexes."""
        self.open_incidents.remove(incident)
        if incident.source_key:
            del self._by_source[incident.source_key]
        if incident.target_key:
            del self._by_target[incident.target_key]
        if len(self.open_incidents) < INCIDENTS_PER_TIER:
            self.overflow_packets.clear()

    def _update_next_due_time(self) -> None:
        """Set `next_due_us` to the earliest end of a period."""
        due_times_us = (incident.due_us for incident in self.open_incidents)
        self.next_due_us = min(due_times_us, default=MAX_TIME_US)
