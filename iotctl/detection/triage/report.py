"""Build the report of `iotctl alerts` from the summary of a log."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from iotctl.capture.stats import format_count
from iotctl.detection.alerts.conventions import ARP_SPOOF
from iotctl.detection.triage.incidents import DistinctValues, IncidentSummary
from iotctl.detection.triage.records import SEVERITIES, to_datetime
from iotctl.detection.triage.summary import LogSummary
from iotctl.errors import format_list
from iotctl.reports.report import Block, Cell, Paragraph, Report, ReportTable
from iotctl.reports.timeline import Interval, Timeline

MAX_TIMELINE_SOURCES = 30  # pairs of a class and a source that get a row of their own
INCIDENT_HEADER = (
    *("incident", "start (UTC)", "duration", "class", "severity", "flows", "source", "target"),
)
DEVICE_HEADER = ("address", "MAC", "name", "as source", "as target", "severity", "classes")
CLASS_HEADER = ("class", "incidents", "provisional", "severity", "alerts", "flows", "packets")


def build_alert_report(
    summary: LogSummary, since_us: int | None, input_counts: Mapping[str, int]
) -> Report:
    """Return the report on `summary`, of the alerts since `since_us`.

    `input_counts` are further metrics, about the lines and packets that were read.
    """
    incidents = [incident.to_json() for incident in summary.incidents]
    metrics = {
        **summary.totals.to_json(),
        "device_count": summary.device_count,
        **input_counts,
        "classes": {label: totals.to_json() for label, totals in summary.list_classes()},
        "incidents": incidents,
        "devices": [device.to_json() for device in summary.devices],
    }
    title = format_count(summary.totals.incident_count, "incident")
    if since_us is not None:
        title += f" since {_format_time(since_us)} UTC"
    return Report(title, metrics, list(_build_blocks(summary)), _build_records(incidents))


def _build_blocks(summary: LogSummary) -> Iterator[Block]:
    """Yield the paragraphs, the timeline and the tables for `summary`."""
    totals, incidents = summary.totals, summary.incidents
    if len(incidents) == 1:
        example = incidents[0].example
        yield Paragraph(example.description)
        if example.reasons:
            yield Paragraph(f"Reasons: {', '.join(example.reasons)}")
    if totals.provisional_incident_count:
        count = totals.provisional_incident_count
        yield Paragraph(f"Provisional, because no final alert has confirmed them: {count:,}.")
    if incidents:
        yield _build_timeline(incidents)
    yield ReportTable(
        _format_title("Incidents", len(incidents), totals.incident_count),
        INCIDENT_HEADER,
        [_build_incident_row(incident) for incident in incidents],
        on_terminal=bool(incidents),
    )
    if not incidents:
        return
    class_rows: list[list[Cell]] = [
        [
            *(label, sums.incident_count, sums.provisional_incident_count, min(sums.severities)),
            *(sums.alert_count, sums.flow_count, sums.packet_count),
        ]
        for label, sums in summary.list_classes()
        if sums.incident_count
    ]
    yield ReportTable("Classes", CLASS_HEADER, class_rows)
    device_rows: list[list[Cell]] = [
        [
            *(device.ip, device.mac, device.name, device.source_count, device.target_count),
            *(device.severity, format_list(sorted(device.labels), 3)),
        ]
        for device in summary.devices
    ]
    title = _format_title("Devices", len(device_rows), summary.device_count)
    yield ReportTable(title, DEVICE_HEADER, device_rows)


def _build_incident_row(incident: IncidentSummary) -> list[Cell]:
    """Return the values of `INCIDENT_HEADER` for `incident`."""
    return [
        incident.id,
        _format_time(incident.start_us),
        str(timedelta(seconds=round((incident.end_us - incident.start_us) / 1e6))),
        incident.example.label + " (provisional)" * incident.is_provisional,
        incident.severity,
        incident.flow_count,
        _format_hosts(incident, is_source=True),
        _format_hosts(incident, is_source=False) + _format_ports(incident.ports),
    ]


def _build_timeline(incidents: Sequence[IncidentSummary]) -> Timeline:
    """Return a timeline of `incidents`, with a row for each class and source."""
    rows: defaultdict[str, list[Interval]] = defaultdict(list)
    for incident in incidents:
        label = incident.example.label
        row_name = f"{label} from {_format_hosts(incident, is_source=True)}"
        if row_name not in rows and len(rows) >= MAX_TIMELINE_SOURCES:
            row_name = f"{label} from other hosts"
        start, end = to_datetime(incident.start_us), to_datetime(incident.end_us)
        caption = f"{incident.id}: {incident.example.description}"
        rows[row_name].append(Interval(start, end, SEVERITIES.index(incident.severity), caption))
    legend = [f"severity {severity}" for severity in SEVERITIES]
    return Timeline("Timeline (UTC)", rows, legend)


def _build_records(incidents: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the rows of the Parquet form of `incidents`, with times as times."""
    return [
        {**incident, **{key: datetime.fromisoformat(incident[key]) for key in ("start", "end")}}
        for incident in incidents
    ]


def _format_title(title: str, row_count: int, total_count: int) -> str:
    """Return `title`, with a note if its table lists only `row_count` of `total_count`."""
    if row_count == total_count:
        return title
    return f"{title} (the {row_count:,} most severe of {total_count:,})"


def _format_hosts(incident: IncidentSummary, is_source: bool) -> str:
    """Name the source of `incident` if `is_source`, else its target; or count several."""
    hosts = incident.sources if is_source else incident.targets
    ip = next(iter(hosts.values), "")
    mac, name = incident.get_identity(is_source, ip)
    text = ip if hosts.count == 1 else _format_distinct_count(hosts, "hosts")
    suffix = f" ({name})" if name else ""
    if is_source and mac and incident.example.label == ARP_SPOOF:
        return f"{mac}{suffix} as {text}"
    return text + suffix if hosts.count == 1 else text


def _format_ports(ports: DistinctValues[int]) -> str:
    """Return the text that follows the target: its only port, or the number of `ports`."""
    if ports.count > 1:
        return f", {_format_distinct_count(ports, 'ports')}"
    return "".join(f", port {port}" for port in ports.values)


def _format_distinct_count(values: DistinctValues[Any], unit: str) -> str:
    """Format the number of `values` in `unit`, with a plus sign if it is a lower bound."""
    return f"{values.count:,}{'' if values.is_exact else '+'} {unit}"


def _format_time(time_us: int) -> str:
    """Format `time_us` to the second, without a time zone."""
    return f"{to_datetime(time_us):%F %T}"
