"""Deduplicate and sort alerts in a temporary SQLite database, so that memory stays bounded."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from operator import itemgetter

from iotctl.detection.triage.incidents import DeviceSighting, IncidentSummary
from iotctl.detection.triage.records import AlertRecord
from iotctl.errors import IotctlError

MAX_CANDIDATES = 16  # final alerts of one host that are compared with a provisional alert

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -16000;
CREATE TABLE alerts (
    id TEXT PRIMARY KEY, incident_id, is_provisional, label, source, target, start_us,
    flow_count, packet_count, record
);
-- Each provisional alert that a final alert confirms, with the incidents of both.
CREATE TABLE confirmations (id TEXT PRIMARY KEY, provisional_incident_id, start_us, incident_id);
CREATE INDEX confirmations_by_incident ON confirmations (provisional_incident_id, start_us);
-- An unconfirmed alert joins the incident that confirmed the latest of its predecessors.
CREATE VIEW resolved_alerts AS
SELECT alerts.id, alerts.incident_id AS logged_incident_id, alerts.start_us, record,
    confirmations.id IS NOT NULL AS is_superseded,
    coalesce(
        confirmations.incident_id,
        CASE WHEN is_provisional THEN (
            SELECT incident_id FROM confirmations
            WHERE provisional_incident_id = alerts.incident_id ORDER BY start_us DESC LIMIT 1
        ) END,
        alerts.incident_id
    ) AS incident_id
FROM alerts LEFT JOIN confirmations USING (id);
CREATE TABLE sightings (ip, mac, name, is_source, label, severity, peer_count, end_us);
"""
# A provisional alert is written again whenever it grows, and a final one after a crash.
_INSERT_ALERT = """
INSERT INTO alerts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
SET (flow_count, packet_count, source, target, record) = (
    excluded.flow_count, excluded.packet_count, excluded.source, excluded.target, excluded.record
)
WHERE (excluded.flow_count, excluded.packet_count) > (flow_count, packet_count)
"""
_HOST_COLUMNS = ("source", "target")

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class AlertStore:
    """The alerts of some logs, grouped into incidents. Create it with `open_store`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        """Create the tables in the empty `database`."""
        self._database = database
        database.executescript(_SCHEMA)

    def load_alerts(self, alerts: Iterable[AlertRecord]) -> None:
        """Store `alerts`, and link each provisional one to a final one that confirms it."""
        rows = (
            (
                *(alert.id, alert.incident_id, alert.is_provisional, alert.label),
                *(alert.source, alert.target, alert.start_us),
                *(alert.flow_count, alert.packet_count, _encode_json(alert)),
            )
            for alert in alerts
        )
        self._database.executemany(_INSERT_ALERT, rows)
        for column in _HOST_COLUMNS:
            self._database.execute(
                f"CREATE INDEX final_by_{column} ON alerts (label, {column}, start_us) "
                "WHERE NOT is_provisional"
            )
        self._database.executemany(
            "INSERT INTO confirmations VALUES (?, ?, ?, ?)",
            (
                (alert.id, alert.incident_id, alert.start_us, final_alert.incident_id)
                for alert in self._select_alerts("is_provisional")
                if (final_alert := self._find_confirmation(alert))
            ),
        )

    def find_incident_id(self, logged_id: str) -> str | None:
        """Return the incident of `logged_id`: an `incident_id`, `alert_id` or `flow_id`."""
        row = self._database.execute(
            "SELECT incident_id FROM resolved_alerts WHERE ? IN (logged_incident_id, id) "
            "OR id = ? ORDER BY id LIMIT 1",
            (logged_id, f"{logged_id}p"),
        ).fetchone()
        return row[0] if row else None

    def read_incidents(self, incident_id: str | None) -> Iterator[IncidentSummary]:
        """Yield the incident `incident_id`, or all for None, and record their hosts' sightings."""
        rows = self._database.execute(
            "SELECT incident_id, record, is_superseded FROM resolved_alerts "
            "WHERE :id IS NULL OR incident_id = :id ORDER BY incident_id, start_us, id",
            {"id": incident_id},
        )
        for current_id, incident_rows in groupby(rows, itemgetter(0)):
            incident = IncidentSummary.from_alerts(
                current_id, ((_decode_alert(row[1]), row[2]) for row in incident_rows)
            )
            self._database.executemany(
                "INSERT INTO sightings VALUES (?, ?, ?, ?, ?, ?, ?, ?)", incident.list_sightings()
            )
            yield incident

    def read_sightings(self) -> Iterator[DeviceSighting]:
        """Yield the hosts of the incidents that were read, by IP address and then by time."""
        rows = self._database.execute("SELECT * FROM sightings ORDER BY ip, end_us, rowid")
        return map(DeviceSighting._make, rows)

    def _find_confirmation(self, provisional: AlertRecord) -> AlertRecord | None:
        """Return the final alert that reports the flows of `provisional`, if there is one."""
        same_id = provisional.id.removesuffix("p")
        if final_alert := next(self._select_alerts("NOT is_provisional AND id = ?", same_id), None):
            return final_alert
        candidates = (
            candidate
            for column in _HOST_COLUMNS
            for candidate in self._select_alerts(
                f"NOT is_provisional AND label = ? AND {column} = ? AND start_us <= ? "
                f"ORDER BY start_us DESC LIMIT {MAX_CANDIDATES}",
                *(provisional.label, getattr(provisional, column), provisional.end_us),
            )
        )
        return next((alert for alert in candidates if alert.is_confirmation_of(provisional)), None)

    def _select_alerts(self, condition: str, *parameters: object) -> Iterator[AlertRecord]:
        """Yield the alerts that meet the SQL `condition`, whose placeholders are `parameters`."""
        rows = self._database.execute(f"SELECT record FROM alerts WHERE {condition}", parameters)
        return (_decode_alert(record) for (record,) in rows)


@contextmanager
def open_store() -> Iterator[AlertStore]:
    """Yield an empty store. What exceeds its cache goes to an unnamed file in /var/tmp."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield AlertStore(database)
    except sqlite3.OperationalError as error:
        raise IotctlError(
            f"cannot sort the alerts in a temporary file: {error}; "
            "set TMPDIR to a directory with free space, or use --since"
        ) from error


def _decode_alert(record: str) -> AlertRecord:
    """Return the alert that the column `record` stores."""
    return AlertRecord._make(json.loads(record))
