"""Provisional alerts: the final alerts that would follow if the stream ended now.

They are computed on a copy of the incidents, so they have no effect on the final alerts.
"""

from dataclasses import dataclass, replace

import polars as pl

from iotctl.capture.meter import FlowMeter
from iotctl.detection.alerts.aggregation import add_frequent_hosts
from iotctl.detection.alerts.alert import Alert, Example
from iotctl.detection.alerts.alerter import Alerter, compute_clock
from iotctl.detection.alerts.classes import normalize_flow_direction
from iotctl.detection.alerts.eve import NewHosts
from iotctl.detection.alerts.flows import (
    ENDPOINT_FIELDS,
    build_flow_frame,
    get_flow,
    get_start_times,
)
from iotctl.detection.alerts.incidents import IncidentTracker
from iotctl.table.recipe import Json
from iotctl.table.roles import TIMESTAMP

# A younger flow may be an incomplete handshake, which resembles a scan. It counts only if it has
# ended, if MIN_BURST_FLOWS such flows are flagged, or if those of its source have
# MIN_BURST_DESTINATIONS different addresses and ports.
MIN_FLOW_AGE_US = 1_000_000
MIN_BURST_FLOWS = 100
MIN_BURST_DESTINATIONS = 20
# An alert is repeated when its flows have multiplied by REPEAT_GROWTH_FACTOR, or when it has new
# packets after REPEAT_INTERVAL_US. That is below a minute to allow for the jitter of cron.
REPEAT_GROWTH_FACTOR = 10
REPEAT_INTERVAL_US = 55_000_000
# A new host is reported at once. After this many such reports, as in a flood from forged addresses,
# it waits for the next repetition.
MAX_IMMEDIATE_REPORTS = 10


@dataclass
class Report:
    """The content of the last provisional event of one alert, written at packet time `time_us`.

    `count` is the number of the alert's events that a new host caused.
    """

    label: str
    time_us: int
    count: int
    flow_count: int
    packet_count: int
    sources: list[str]
    targets: list[str]

    def to_json(self) -> Json:
        """Serialize the report with the keys of state.json."""
        return {
            "label": self.label,
            "time_us": self.time_us,
            "count": self.count,
            "flow_count": self.flow_count,
            "packet_count": self.packet_count,
            "sources": self.sources,
            "targets": self.targets,
        }

    @staticmethod
    def from_json(document: Json) -> Report:
        """Deserialize `document`, the result of `to_json`."""
        return Report(**document)


class ProvisionalAlerter:
    """Reports the pending alerts of an `Alerter`, together with the open flows of a meter."""

    def __init__(self, alerter: Alerter, reports: dict[int, Report]) -> None:
        """Preview the alerts of `alerter`, and update `reports`, which is keyed by alert id."""
        self._alerter, self._reports = alerter, reports
        self._open_rows: pl.DataFrame | None = None  # the flagged flows that are still in the meter
        self._scored_until_us: int | None = None
        self._ended_rows: pl.DataFrame | None = None  # the last flagged flows that left the meter
        alerter.flagged_rows_callback = lambda rows: setattr(self, "_ended_rows", rows)

    def emit_alerts(self, meter: FlowMeter, min_age_us: int = MIN_FLOW_AGE_US) -> list[str]:
        """Return the alerts that are new or have changed, given the open flows of `meter`.

        The final alerter must have processed the ended flows of `meter`. `min_age_us` replaces
        MIN_FLOW_AGE_US.
        """
        if (now_us := meter.clock_us) is None:
            return []
        self._score_open_flows(meter, now_us)
        open_rows = self._select_mature_rows(now_us - min_age_us)
        alerts = self._preview_alerts(open_rows)
        previous_reports = dict(self._reports)
        alert_ids = {alert.id for alert in alerts}
        orphans = [report for key, report in previous_reports.items() if key not in alert_ids]
        self._reports.clear()
        lines = []
        for alert in alerts:
            report = self._build_report(alert, now_us)
            previous = previous_reports.get(alert.id) or _find_predecessor(report, orphans)
            new_hosts = _find_new_hosts(previous, report) if previous else NewHosts([], [])
            if previous and not _is_repetition_due(previous, report, any(new_hosts)):
                self._reports[alert.id] = previous
                continue
            if previous:
                report.count = previous.count + any(new_hosts)
            self._reports[alert.id] = report
            example = self._find_example(alert, new_hosts, open_rows)
            example = example or alert.select_example(self._alerter.has_thresholds)
            self._alerter.explain_examples([example])
            self._alerter.scorer.counts.provisional_alerts[alert.label] += 1
            lines.append(self._alerter.formatter.format_provisional(alert, example, new_hosts))
        return lines

    def _score_open_flows(self, meter: FlowMeter, now_us: int) -> None:
        """Update the flagged open flows with those of `meter` that have new packets by `now_us`."""
        since_us = self._scored_until_us
        if since_us is not None and now_us < since_us:  # the capture's clock was set back
            self._open_rows = since_us = None
        key = [TIMESTAMP, *ENDPOINT_FIELDS]
        retained, flagged_batches = self._open_rows, []
        if retained is not None:  # the meter emits flows in the order of their start times
            retained = retained.filter(get_start_times(retained) > self._alerter.tracker.clock_us)
        for rows in meter.read_open_flows(since_us):
            if retained is not None:
                retained = retained.join(rows.select(key), key, "anti", maintain_order="left")
            _, classified, is_flagged = self._alerter.scorer.score_without_counting(rows)
            flagged_batches.append(classified.filter(is_flagged))
        batches = [rows for rows in (retained, *flagged_batches) if rows is not None and len(rows)]
        self._open_rows = pl.concat(batches) if batches else None
        self._scored_until_us = now_us

    def _select_mature_rows(self, max_start_us: int) -> pl.DataFrame | None:
        """Return the flagged open flows that count, given that they start by `max_start_us`."""
        if (rows := self._open_rows) is None:
            return None
        is_young = (get_start_times(rows) > max_start_us) & (rows["end_reason"] == "open")
        if 0 < is_young.sum() < MIN_BURST_FLOWS:
            destinations = pl.struct("dst_ip", "dst_port").n_unique().over("src_ip", is_young)
            rows = rows.filter(~pl.lit(is_young) | (destinations >= MIN_BURST_DESTINATIONS))
        if not rows[TIMESTAMP].is_sorted():
            rows = rows.sort(TIMESTAMP, maintain_order=True)
        return rows if len(rows) else None

    def _preview_alerts(self, open_rows: pl.DataFrame | None) -> list[Alert]:
        """Return the alerts with enough evidence, after adding `open_rows` to a copy of them."""
        tracker, due_alerts = self._alerter.tracker, []
        if open_rows is not None:
            self._alerter.explain_pending_alerts()
            tracker = IncidentTracker.from_json(tracker.to_json())
            tracker.thresholds = self._alerter.tracker.thresholds
            times_us = compute_clock(get_start_times(open_rows).to_numpy(), tracker)
            flows, assigner = self._alerter.add_flagged_rows(tracker, open_rows, times_us)
            add_frequent_hosts(flows, assigner.alerts, assigner.assignment_indices)
            due_alerts = assigner.due_alerts
        return [*due_alerts, *filter(tracker.has_evidence, tracker.pending_alerts)]

    def _build_report(self, alert: Alert, now_us: int) -> Report:
        """Return the report on `alert` at `now_us`.

        It lists the hosts whose own share of the evidence reaches the threshold.
        """
        has_evidence = self._alerter.tracker.has_evidence
        sources, targets = (
            [host for host, n in counter.items() if has_evidence(alert, n / alert.flow_count)]
            for counter in (alert.sources, alert.targets)
        )
        return Report(alert.label, now_us, 0, alert.flow_count, alert.fwd_packets, sources, targets)

    def _find_example(
        self, alert: Alert, new_hosts: NewHosts, open_rows: pl.DataFrame | None
    ) -> Example | None:
        """Return a recent flow of `alert` with one of `new_hosts`, from `open_rows` if possible."""
        if not any(new_hosts):
            return None
        source, target = pl.col("src_ip"), pl.col("dst_ip")
        is_candidate = (
            (pl.col("label") == alert.label)
            & (source.is_in(list(alert.sources)) & target.is_in(list(alert.targets)))
            & (source.is_in(new_hosts.sources) | target.is_in(new_hosts.targets))
        )
        for rows in open_rows, self._ended_rows:
            if rows is not None:
                flows = build_flow_frame(normalize_flow_direction(rows))
                row = flows.select(pl.when(is_candidate).then("score").arg_max()).item()
                if row is not None:
                    example = Example(get_flow(flows, row))
                    self._alerter.set_example_context({row: example}, rows)
                    return example
        return None


def _find_predecessor(report: Report, orphans: list[Report]) -> Report | None:
    """Return a recent one of `orphans` that has the class and all the hosts of `report`.

    An alert gets another id if its first flow is no longer flagged, which must not repeat it at
    once. The result has no packets, so that the new id is reported after REPEAT_INTERVAL_US.
    """
    for orphan in orphans:
        if (
            orphan.label == report.label
            and 0 <= report.time_us - orphan.time_us < REPEAT_INTERVAL_US
            and (report.sources or report.targets)
            and not any(_find_new_hosts(orphan, report))
        ):
            return replace(orphan, packet_count=0)
    return None


def _find_new_hosts(previous: Report, report: Report) -> NewHosts:
    """Return the hosts that are in `report` and not in `previous`."""
    known_sources, known_targets = set(previous.sources), set(previous.targets)
    return NewHosts(
        [host for host in report.sources if host not in known_sources],
        [host for host in report.targets if host not in known_targets],
    )


def _is_repetition_due(previous: Report, report: Report, has_new_hosts: bool) -> bool:
    """Return whether `report`, which `has_new_hosts` or not, adds enough to `previous`."""
    if report.time_us - previous.time_us >= REPEAT_INTERVAL_US:
        return has_new_hosts or report.packet_count > previous.packet_count
    if has_new_hosts and previous.count < MAX_IMMEDIATE_REPORTS:
        return True
    return report.flow_count >= REPEAT_GROWTH_FACTOR * previous.flow_count
