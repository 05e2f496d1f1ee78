"""Convert the flows of one stream to final alerts, as lines of EVE JSON."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.capture.stats import HostNames
from iotctl.detection.alerts.aggregation import add_flows_to_alerts
from iotctl.detection.alerts.alert import Alert, Example
from iotctl.detection.alerts.assignment import BatchAssigner
from iotctl.detection.alerts.classes import normalize_flow_direction
from iotctl.detection.alerts.eve import EveFormatter
from iotctl.detection.alerts.flows import Flow, add_host_names, build_flow_frame, get_start_times
from iotctl.detection.alerts.incidents import IncidentTracker
from iotctl.detection.scorer import FlowScorer
from iotctl.inference.attribution import Explainer

CLOCK_JUMP_US = 60_000_000  # a longer backward step in time ends every incident


class Alerter:
    """Produces final alerts: one for each period of an incident, or one for each flow.

    Attributes:
        has_thresholds: Whether the model has evidence thresholds, which determines the signature
            and the example of an alert.
        flagged_rows_callback: Receives the flagged rows of each batch that `tracker` receives.
    """

    def __init__(
        self,
        scorer: FlowScorer,
        is_grouped: bool,
        tracker: IncidentTracker,
        get_host_names: Callable[[], HostNames],
    ) -> None:
        """Score with `scorer` and update `tracker`. Unless `is_grouped`, alert on each flow.

        `get_host_names` returns the names that the stream has announced so far.
        """
        self._get_host_names = get_host_names
        self.scorer, self.tracker, self._is_grouped = scorer, tracker, is_grouped
        self.has_thresholds = bool(scorer.detector.manifest.evidence)
        self.formatter = EveFormatter(self.has_thresholds)
        self.flagged_rows_callback: Callable[[pl.DataFrame], None] = lambda _: None
        self._explainer = Explainer(scorer.detector)
        tracker.thresholds = scorer.detector.manifest.evidence

    def process_rows(self, rows: pl.DataFrame) -> list[str]:
        """Score `rows`, which are sorted by start time, and return the alerts that become due."""
        start_times_us = get_start_times(rows).to_numpy()
        _, classified, is_flagged = self.scorer.score_rows(rows)
        time_steps_us = np.diff(start_times_us, prepend=self.tracker.clock_us)
        jump_indices = np.flatnonzero(time_steps_us < -CLOCK_JUMP_US).tolist()
        lines: list[str] = []
        for segment_index, (start, end) in enumerate(pairwise([0, *jump_indices, len(rows)])):
            if segment_index:
                lines += self.close_incidents()
            if start < end:
                clock_us = compute_clock(start_times_us[start:end], self.tracker)
                if (mask := is_flagged[start:end]).any():
                    flagged_rows = classified[start:end].filter(mask)
                    lines += self._process_flagged_rows(flagged_rows, clock_us[mask.to_numpy()])
                self.tracker.clock_us = int(clock_us[-1])
                lines += self.emit_due_alerts(self.tracker.clock_us)
        return lines

    def emit_due_alerts(self, now_us: int) -> list[str]:
        """Return the alerts that are complete, given that no flow will start before `now_us`."""
        return self._emit_period_alerts(list(self.tracker.pop_due_alerts(now_us)))

    def close_incidents(self) -> list[str]:
        """End every incident and return its pending alert."""
        return self._emit_period_alerts(self.tracker.close_incidents())

    def explain_pending_alerts(self) -> None:
        """Compute the reasons of every pending example. Call this before serializing `tracker`."""
        alerts = self.tracker.pending_alerts
        self.explain_examples(e for a in alerts for e in (a.top_score_example, a.majority_example))

    def explain_examples(self, examples: Iterable[Example]) -> None:
        """Compute the reasons of those `examples` that do not have them yet."""
        pending = [(e, e.model_input) for e in examples if e.model_input is not None]
        if pending:
            matrix = self.scorer.detector.build_matrix(pl.concat(row for _, row in pending))
            top_features = self._explainer.find_top_features(matrix)
            for (example, _), values, features in zip(pending, matrix, top_features, strict=True):
                example.reasons = self._explainer.describe(values, features)
                example.model_input = None

    def set_example_context(self, examples: dict[int, Example], flagged_rows: pl.DataFrame) -> None:
        """Add the model, its input and host names to `examples`, which index `flagged_rows`."""
        if examples:
            detector, host_names = self.scorer.detector, self._get_host_names()
            rows = flagged_rows[list(examples)]  # a copy, which does not retain the whole batch
            for example, row in zip(examples.values(), rows.iter_slices(1), strict=True):
                example.flow = add_host_names(example.flow, host_names)
                example.model_id, example.model_input = detector.manifest.id, row

    def add_flagged_rows(
        self, tracker: IncidentTracker, flagged_rows: pl.DataFrame, times_us: NDArray[np.int64]
    ) -> tuple[pl.DataFrame, BatchAssigner]:
        """Add `flagged_rows` to `tracker`, with the stream's clock at `times_us`.

        Return the rows as a frame of `Flow` fields, and their assignment.
        """
        flows = build_flow_frame(normalize_flow_direction(flagged_rows))
        assigner = BatchAssigner(tracker, flows, times_us)
        assigner.assign_rows()
        examples = add_flows_to_alerts(
            flows, assigner.alerts, assigner.assignment_indices, self.has_thresholds
        )
        self.set_example_context(examples, flagged_rows)
        return flows, assigner

    def _process_flagged_rows(
        self, flagged_rows: pl.DataFrame, times_us: NDArray[np.int64]
    ) -> list[str]:
        """Add `flagged_rows` to the incidents at `times_us`; return the alerts that become due."""
        self.flagged_rows_callback(flagged_rows)
        flows, assigner = self.add_flagged_rows(self.tracker, flagged_rows, times_us)
        if self._is_grouped:
            return self._emit_period_alerts(assigner.due_alerts)
        return self._emit_alerts(list(self._create_flow_alerts(flagged_rows, flows, assigner)))

    def _emit_period_alerts(self, alerts: Sequence[Alert]) -> list[str]:
        """Explain and format `alerts`, unless their flows have been reported individually."""
        if not self._is_grouped:
            return []
        self.explain_examples(alert.select_example(self.has_thresholds) for alert in alerts)
        return self._emit_alerts(alerts)

    def _emit_alerts(self, alerts: Sequence[Alert]) -> list[str]:
        """Count `alerts` by class and format them as EVE lines."""
        self.scorer.counts.alerts.update(alert.label for alert in alerts)
        return [self.formatter.format_alert(alert) for alert in alerts]

    def _create_flow_alerts(
        self, flagged_rows: pl.DataFrame, flows: pl.DataFrame, assigner: BatchAssigner
    ) -> Iterator[Alert]:
        """Yield an alert for each of `flows`, which `assigner` assigned, from `flagged_rows`.

        An attribution costs as much as hundreds of predictions, so it is computed only for flows
        1, 2, 4, 8... of each period. The other flows report their own values of the same features.
        """
        detector, host_names = self.scorer.detector, self._get_host_names()
        matrix = detector.build_matrix(flagged_rows)
        assignment_indices = assigner.assignment_indices.tolist()
        flow_counts = [assignment.previous_flow_count for assignment in assigner.assignments]
        explained_rows = []
        for row, index in enumerate(assignment_indices):
            flow_counts[index] += 1
            if flow_counts[index].bit_count() == 1:
                explained_rows.append(row)
        top_features = self._explainer.find_top_features(matrix[explained_rows])
        features_by_row = dict(zip(explained_rows, top_features, strict=True))
        for row, flow in enumerate(map(Flow._make, flows.iter_rows())):
            incident = assigner.assignments[assignment_indices[row]].incident
            incident.top_features = features_by_row.get(row, incident.top_features)
            alert = Alert.from_flow(add_host_names(flow, host_names), incident.id)
            example = alert.top_score_example
            example.reasons = self._explainer.describe(matrix[row], incident.top_features)
            example.model_id = detector.manifest.id
            yield alert


def compute_clock(start_times_us: NDArray[np.int64], tracker: IncidentTracker) -> NDArray[np.int64]:
    """Return the clock of `tracker` after each of `start_times_us`. It never runs backward."""
    return np.maximum.accumulate(start_times_us).clip(tracker.clock_us)
