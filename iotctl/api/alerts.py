"""Summarize the alerts in EVE logs, and extract the packets of an incident."""

import logging
import re
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from iotctl.api.reporting import Conditions, ReportPaths, ReportRequest, ReportResult
from iotctl.api.validation import PathLike, to_paths
from iotctl.errors import IotctlError, UsageError, format_list
from iotctl.io.guard import check_outputs, to_path
from iotctl.io.streams import STDIN, get_display_name, is_regular_file

if TYPE_CHECKING:
    from iotctl.detection.triage.logs import LogReader, TriageInputs
    from iotctl.detection.triage.summary import LogSummary

SECONDS_BY_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_PATTERN = re.compile(rf"([0-9]+(?:\.[0-9]+)?) ?({'|'.join(SECONDS_BY_UNIT)})")
_CLASS_METRIC_PATTERN = re.compile(r"classes\.(?P<label>.+)\.(\w+_count|severity\.[0-9])")

logger = logging.getLogger(__name__)


def summarize_alerts(
    inputs: PathLike | Sequence[PathLike],
    *,
    since: str | datetime | timedelta | None = None,
    id: str | int | None = None,
    pcap: PathLike | None = None,
    report: ReportPaths = None,
    require: Conditions = None,
) -> ReportResult:
    """Summarize EVE logs by incident, class and device.

    Args:
        inputs: Logs, or directories of them. The rotated files of each log are read too. With
            `pcap`, also the captures or the spool to search.
        since: Keep only the alerts that end at or after this time: a time in ISO 8601, which is UTC
            unless it has an offset, or a duration before now such as `30m`, `24h` or `7d`.
        id: Keep only the incident with this id, or with an alert that has this id.
        pcap: With `id`, write the incident's packets to this pcap file.
        report: Files to write the report to, each in the format of its extension.
        require: Conditions on the metrics, such as `incident_count==0`.

    Returns:
        The result, whose `metrics` are the output of `--json`. It has no table.

    Raises:
        RequirementError: A condition of `require` is false.

    Example:
        >>> capture = "examples/demo/detect.pcap.zst"
        >>> _ = iotctl.detect_attacks("model.pt", capture, output="eve.json")
        >>> incident = iotctl.summarize_alerts("eve.json").metrics["incidents"][0]
        >>> incident["severity"]
        1
        >>> _ = iotctl.summarize_alerts(["eve.json", capture], id=incident["id"], pcap="one.pcap")
    """
    paths = to_paths(inputs, "LOG")
    if not paths:
        raise UsageError("the list of inputs is empty")
    pcap_path = None if pcap is None else to_path(pcap, "--pcap")
    if pcap_path and id is None:
        raise UsageError("--pcap needs --id; the summary without --pcap lists the incidents' ids")
    since_us = None if since is None else _parse_since(since)

    from iotctl.capture.stats import format_count
    from iotctl.detection.triage.logs import LogReader, find_inputs
    from iotctl.detection.triage.report import build_alert_report

    files = find_inputs(paths, since_us)
    _check_inputs(files, paths, pcap_path)
    request = ReportRequest.from_options(report, require, files.logs)
    check_outputs({"--pcap": pcap_path, "--report": request.report_paths}, files.logs)
    reader = LogReader()
    summary = _summarize_logs(reader, files.logs, since_us, None if id is None else str(id))
    input_counts = {
        "other_event_count": reader.other_event_count,
        "skipped_line_count": reader.skipped_line_count,
    }
    if pcap_path:
        from iotctl.detection.triage.packets import write_incident_packets

        output = None if pcap_path == STDIN else pcap_path
        count = write_incident_packets(summary.incidents[0], files.captures, output)
        input_counts["written_packet_count"] = count
        logger.info("wrote %s to %s", format_count(count, "packet"), output or "standard output")
    for requirement in request.requirements:
        if match := _CLASS_METRIC_PATTERN.fullmatch(requirement.metric_name):
            summary.add_class(match["label"])  # a class without alerts has counts of 0
    return request.build_result(None, build_alert_report(summary, since_us, input_counts), None)


def _parse_since(since: str | datetime | timedelta) -> int:
    """Return the time `since`, or the time that long ago, in microseconds since 1970."""
    from iotctl.detection.triage.records import MICROSECOND, to_microseconds

    try:
        if isinstance(since, str) and (match := _DURATION_PATTERN.fullmatch(since.strip().lower())):
            since = timedelta(seconds=float(match[1]) * SECONDS_BY_UNIT[match[2]])
        if isinstance(since, timedelta):
            return max(time.time_ns() // 1000 - since // MICROSECOND, 0)
        return to_microseconds(datetime.fromisoformat(since) if isinstance(since, str) else since)
    except ValueError, OverflowError:
        raise UsageError(
            f"--since is {since!r}; use a duration such as 30m, 24h or 7d, "
            "or a time in UTC such as 2027-01-31 or '2027-01-31 14:00'"
        ) from None


def _check_inputs(files: TriageInputs, paths: Sequence[Path], pcap_path: Path | None) -> None:
    """Check that the `files` at `paths` include a log, and captures if there is a `pcap_path`."""
    if not files.logs:
        names = format_list(map(get_display_name, paths))
        hint = "; iotctl detect --format eve makes one from captures" if files.captures else ""
        raise IotctlError(f"there is no EVE log in {names}{hint}")
    if pcap_path is None:
        if capture := next((path for path in files.captures if path in paths), None):
            raise UsageError(f"{capture} is a capture, which only --id ID --pcap FILE reads")
    elif not files.captures:
        raise UsageError("--pcap needs captures; name them, or their directory, after the log")
    elif not all(map(is_regular_file, files.captures)):
        raise UsageError("--pcap reads capture files, not a pipe")


def _summarize_logs(
    reader: LogReader, logs: Sequence[Path], since_us: int | None, logged_id: str | None
) -> LogSummary:
    """Summarize the alerts in `logs` that `since_us` and `logged_id` select, using `reader`."""
    from iotctl.detection.triage.store import open_store
    from iotctl.detection.triage.summary import LogSummary

    alerts = (alert for path in logs for alert in reader.read_alerts(path))
    with open_store() as store:
        store.load_alerts(alert for alert in alerts if since_us is None or alert.end_us >= since_us)
        incident_id = None if logged_id is None else store.find_incident_id(logged_id)
        if logged_id is not None and incident_id is None:
            raise IotctlError(
                f"no incident or alert in {format_list(map(get_display_name, logs), 2)} has the id "
                f"{logged_id!r}; the summary without --id lists the ids"
            )
        return LogSummary.from_store(store, incident_id)
