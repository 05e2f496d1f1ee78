"""Assign a batch of flagged flows to incidents.

Few flows of an attack change the set of incidents. Those that do are processed one at a time, and
the runs of flows between them with array operations, which give the same result.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.detection.alerts.alert import EVIDENCE_UNIT, Alert
from iotctl.detection.alerts.conventions import ARP_SPOOF
from iotctl.detection.alerts.flows import get_flow
from iotctl.detection.alerts.incidents import Incident, IncidentTracker
from iotctl.models.evidence import compute_evidence

SEQUENTIAL_ROWS = 256  # about the cost of one attempt to match a run with array operations
RUN_GROWTH_FACTOR = 8  # each attempt covers this many times the rows of the previous step
NO_INCIDENT = -1


class Assignment(NamedTuple):
    """An `alert` of `incident` that receives flows, and had `previous_flow_count` before."""

    incident: Incident
    alert: Alert
    previous_flow_count: int


class BatchAssigner:
    """Assigns the rows of one batch to alerts, and adds their evidence to those alerts.

    Attributes:
        assignments: The alerts that receive rows.
        assignment_indices: For each row, its index in `assignments`.
        due_alerts: The alerts whose period ended before the last row.
    """

    def __init__(
        self, tracker: IncidentTracker, flows: pl.DataFrame, times_us: NDArray[np.int64]
    ) -> None:
        """Prepare to update `tracker` with `flows`. `times_us` is the stream's clock at each."""
        self._tracker, self._flows, self._times_us = tracker, flows, times_us
        evidence = compute_evidence(flows["score"], flows["fwd_packets"]) / EVIDENCE_UNIT
        self._evidence = evidence.round().astype(np.int64)
        # The source address of a forged ARP packet is a victim's, so its MAC is the attacker.
        is_forged = (pl.col("label") == ARP_SPOOF) & (pl.col("src_mac") != "")
        source = pl.when(is_forged).then("src_mac").otherwise("src_ip")
        self._keys = flows.select(
            "label",
            pl.concat_str("label", source, separator=" ").alias("source_key"),
            pl.concat_str("label", "dst_ip", separator=" ").alias("target_key"),
            "fwd_packets",
        )
        self.assignments: list[Assignment] = []
        self.assignment_indices = np.empty(len(flows), np.intp)
        self.due_alerts: list[Alert] = []
        self._indices_by_identity: dict[int, int] = {}

    @property
    def alerts(self) -> list[Alert]:
        """The alert of each of `assignments`."""
        return [assignment.alert for assignment in self.assignments]

    def assign_rows(self) -> None:
        """Assign every row, in order."""
        start = 0
        step_rows = row_count = len(self._flows)
        while start < row_count:
            stop = min(start + step_rows, row_count)
            if stop - start > SEQUENTIAL_ROWS:
                start = self._assign_run(start, stop)
            if start < stop:
                stop, step_rows = min(start + SEQUENTIAL_ROWS, row_count), SEQUENTIAL_ROWS
                self._assign_sequentially(start, stop)
            start, step_rows = stop, step_rows * RUN_GROWTH_FACTOR

    def _assign_sequentially(self, start: int, stop: int) -> None:
        """Assign the rows from `start` up to `stop`, which may open, change or end incidents."""
        tracker = self._tracker
        for row, keys, now_us, evidence in zip(
            range(start, stop),
            self._keys[start:stop].rows(),
            self._times_us[start:stop].tolist(),
            self._evidence[start:stop].tolist(),
            strict=True,
        ):
            if now_us >= tracker.next_due_us:
                self.due_alerts += tracker.pop_due_alerts(now_us)
            label, source_key, target_key, packet_count = keys
            incident = tracker.assign_incident(label, source_key, target_key, packet_count, now_us)
            if incident.pending_alert is None:
                incident.pending_alert = Alert.create_empty(get_flow(self._flows, row), incident.id)
                incident.id = incident.pending_alert.incident_id
            self.assignment_indices[row] = self._add_evidence(incident, evidence)

    def _assign_run(self, start: int, stop: int) -> int:
        """Assign the rows from `start` until one would change an incident; return its index.

        The result is at most `stop`.
        """
        incidents = self._tracker.open_incidents
        if not incidents:
            return start
        stop = min(stop, int(self._times_us.searchsorted(self._tracker.next_due_us)))
        keys = self._keys[start : max(start, stop)]
        by_source = _find_indices(keys["source_key"], [i.source_key for i in incidents])
        by_target = _find_indices(keys["target_key"], [i.target_key for i in incidents])
        matches = np.where(by_source == NO_INCIDENT, by_target, by_source)
        has_both_keys = np.array([bool(i.source_key and i.target_key) for i in incidents])
        has_no_alert = np.array([i.pending_alert is None for i in incidents])
        is_change = (matches == NO_INCIDENT) | has_no_alert[matches]
        is_change |= has_both_keys[matches] & (by_source != by_target)
        if is_change.any():
            matches = matches[: is_change.argmax()]
        stop = start + len(matches)
        evidence_sums = np.bincount(matches, self._evidence[start:stop])
        assignment_indices = np.zeros(len(incidents), np.intp)
        for index in np.flatnonzero(np.bincount(matches)):
            evidence = int(evidence_sums[index])
            assignment_indices[index] = self._add_evidence(incidents[index], evidence)
        self.assignment_indices[start:stop] = assignment_indices[matches]
        return stop

    def _add_evidence(self, incident: Incident, evidence: int) -> int:
        """Add `evidence` to the pending alert of `incident`; return its index in `assignments`."""
        alert = incident.pending_alert
        assert alert is not None
        alert.evidence += evidence
        index = self._indices_by_identity.setdefault(id(alert), len(self.assignments))
        if index == len(self.assignments):
            self.assignments.append(Assignment(incident, alert, alert.flow_count))
        return index


def _find_indices(keys: pl.Series, incident_keys: list[str | None]) -> NDArray[np.int64]:
    """Return the index in `incident_keys` of each of `keys`, or NO_INCIDENT."""
    indices = {key: index for index, key in enumerate(incident_keys) if key}
    if not indices:
        return np.full(len(keys), NO_INCIDENT)
    return keys.replace_strict(indices, default=NO_INCIDENT, return_dtype=pl.Int64).to_numpy()
