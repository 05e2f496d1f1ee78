"""Convert a state.json of an earlier format to the current one."""

from iotctl.capture.protocols import PROTOCOLS_WITH_PORTS
from iotctl.detection.alerts.conventions import PERIODS_US
from iotctl.table.recipe import Json

# Format 1 stores a flow as an array of these fields.
_V1_FLOW_FIELDS = (
    *("label", "score", "start_us", "duration_us", "capture"),
    *("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "icmp_type", "icmp_code"),
    *("fwd_packets", "bwd_packets", "fwd_payload_bytes", "bwd_payload_bytes"),
)
# Format 1 reported every incident, so its pending alerts get more evidence than any threshold.
_AMPLE_EVIDENCE = 1 << 50


def migrate_v1_state(document: Json) -> Json:
    """Return the state `document` of format 1 in format 2."""
    streams = document["streams"]
    return document | {
        "pieces": {key: value | {"tail": None} for key, value in document["pieces"].items()},
        "streams": [
            stream
            | {"incidents": _migrate_tracker(stream["incidents"]), "reports": []}
            | {"first_us": document["pieces"][stream["head"]]["first_us"], "silent": False}
            for stream in streams
        ],
        "counts": document["counts"] | {"provisional_alerts": {}, "allowed": {}},
        "drift": document.get("drift", {}),
        "health": {
            "last_packet_us": max((stream["last_us"] for stream in streams), default=0),
            "idle_runs": min((stream["idle_runs"] for stream in streams), default=0),
            "one_way": False,
            "one_way_count": 0,
            "two_way_count": 0,
        },
    }


def _migrate_tracker(tracker: Json | None) -> Json:
    """Return the incidents of one stream, `tracker`, in format 2."""
    tracker = tracker or {"clock_us": 0, "open": []}
    return tracker | {"open": list(map(_migrate_incident, tracker["open"])), "overflow_packets": {}}


def _migrate_incident(incident: Json) -> Json:
    """Return `incident` in format 2."""
    label, alert_count = incident["label"], incident["reports"]
    source_key, target_key = (
        None if host is None else f"{label} {host}"
        for host in (incident["source"], incident["target"])
    )
    return {
        "source_key": source_key,
        "target_key": target_key if source_key or target_key else label,
        "start_us": incident["due_us"] - sum(PERIODS_US[: alert_count + 1]),
        "due_us": incident["due_us"],
        "id": incident["id"],
        "alert_count": alert_count,
        "pending": incident["pending"] and _migrate_alert(incident["pending"]),
        "top_features": incident.get("drivers", []),
    }


def _migrate_alert(alert: Json) -> Json:
    """Return the pending `alert` in format 2."""
    flow = dict(zip(_V1_FLOW_FIELDS, alert["example"], strict=True)) | {"score": alert["score"]}
    example = {"flow": flow, "model": alert["model"], "reasons": alert["reasons"]}
    ports = alert["ports"] if flow["protocol"] in PROTOCOLS_WITH_PORTS else {}
    return alert | {
        "incident_id": alert["incident"],
        "flow_count": alert["flows"],
        "majority_lead": alert["lead"],
        "evidence": _AMPLE_EVIDENCE,
        "ports": [(int(port), count) for port, count in ports.items() if port != "0"],
        "protocols": [(flow["protocol"], alert["flows"])],
        "top_score_example": example,
        "majority_example": example,
    }
