"""The last stage of every pipeline: it turns the flows of one stream into scored rows or alerts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import polars as pl

from iotctl.capture.dtypes import FRAGMENT_TIMEOUT_US
from iotctl.capture.meter import FlowMeter
from iotctl.capture.stats import HostNames
from iotctl.detection.alerts.alerter import Alerter
from iotctl.detection.alerts.incidents import IncidentTracker
from iotctl.detection.alerts.provisional import MIN_FLOW_AGE_US, ProvisionalAlerter, Report
from iotctl.detection.scorer import FlowScorer
from iotctl.table.concat import add_row_ids
from iotctl.table.output import Output
from iotctl.table.recipe import Recipe
from iotctl.table.table import Table

# Alerts pass through the table writers as frames with this one column of EVE lines.
EVE_COLUMN = "eve"

# Every scored row; an alert for each period of an incident; an alert for each flagged flow.
type OutputMode = Literal["rows", "incidents", "flows"]


class OutputStage:
    """Converts batches of flows to frames of scored rows or of alerts."""

    def __init__(
        self,
        scorer: FlowScorer,
        mode: OutputMode,
        get_host_names: Callable[[], HostNames] = dict,
        tracker: IncidentTracker | None = None,
        reports: dict[int, Report] | None = None,
    ) -> None:
        """Score with `scorer`. In an alert `mode`, update `tracker`.

        `reports` enables provisional alerts, and records them.
        `get_host_names` returns the names that the stream has announced up to the current batch.
        """
        self._scorer = scorer
        self._alerter = self._provisional_alerter = None
        if mode != "rows":
            tracker = tracker or IncidentTracker()
            self._alerter = Alerter(scorer, mode == "incidents", tracker, get_host_names)
            if reports is not None:
                self._provisional_alerter = ProvisionalAlerter(self._alerter, reports)

    def process_batches(self, batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield one output frame for each frame of flows in `batches`."""
        for rows in batches:
            if self._alerter:
                yield build_alert_frame(self._alerter.process_rows(rows))
            else:
                yield self._scorer.score_rows(rows).rows
            del rows  # release it before the next batch is built

    def flush_expired(self, meter: FlowMeter) -> Iterator[pl.DataFrame]:
        """Process the expired flows of `meter`, then emit the alerts that are due by its clock.

        Without this, an alert would wait for the next flow, which is late on an idle network.
        """
        yield from self.process_batches(meter.drain())
        if self._alerter and meter.clock_us is not None:
            max_flow_age_us = meter.settings.flow_timeout_us + FRAGMENT_TIMEOUT_US
            yield build_alert_frame(self._alerter.emit_due_alerts(meter.clock_us - max_flow_age_us))

    def emit_provisional_alerts(
        self, meter: FlowMeter, is_idle: bool = False
    ) -> Iterator[pl.DataFrame]:
        """Yield the provisional alerts for `meter`, after `flush_expired`.

        If the stream `is_idle`, its newest flows have had time for a reply and also count.
        """
        if self._provisional_alerter:
            min_age_us = 0 if is_idle else MIN_FLOW_AGE_US
            yield build_alert_frame(self._provisional_alerter.emit_alerts(meter, min_age_us))

    def prepare_checkpoint(self) -> None:
        """Complete the pending alerts, so that the tracker can be serialized."""
        if self._alerter:
            self._alerter.explain_pending_alerts()

    def close_incidents(self) -> Iterator[pl.DataFrame]:
        """End the open incidents and yield their pending alerts."""
        if self._alerter:
            yield build_alert_frame(self._alerter.close_incidents())


@dataclass(frozen=True, kw_only=True)
class AlertOutput(Output):
    """An output that passes the EVE lines of each frame to `write_lines`.

    `fsync` makes the written lines durable. It is None if they only accumulate in memory.
    """

    write_lines: Callable[[Iterable[str]], None]
    fsync: Callable[[], None] | None = None

    def write_batches(
        self, batches: Iterable[pl.DataFrame], get_recipe: Callable[[], Recipe]
    ) -> None:
        """Write the alerts in `batches`, then call `get_recipe`, which totals the counters."""
        for batch in batches:
            self.write_lines(batch[EVE_COLUMN])
        get_recipe()


@dataclass(frozen=True, kw_only=True)
class MemoryOutput(Output):
    """An output that collects the rows in memory and passes them to `receive_table`."""

    receive_table: Callable[[Table], None]

    def write_batches(
        self, batches: Iterable[pl.DataFrame], get_recipe: Callable[[], Recipe]
    ) -> None:
        """Concatenate `batches` into a table with the result of `get_recipe`."""
        frame = pl.concat(batches, how="diagonal_relaxed")
        self.receive_table(add_row_ids(Table.from_frame(frame, get_recipe())))


def select_meter_columns(scorer: FlowScorer, mode: OutputMode) -> list[str] | None:
    """Return the columns that the flow meter must build for `scorer` in `mode`; None means all."""
    return None if mode == "rows" else scorer.list_alert_columns()


def build_alert_frame(lines: list[str]) -> pl.DataFrame:
    """Wrap the EVE `lines` in a frame."""
    return pl.DataFrame({EVE_COLUMN: lines}, schema={EVE_COLUMN: pl.String})


def create_empty_output(scorer: FlowScorer, mode: OutputMode, schema: pl.Schema) -> pl.DataFrame:
    """Return an empty frame with the columns that `scorer` produces in `mode`.

    This fails if the input's `schema` does not contain a required column.
    """
    return next(OutputStage(scorer, mode).process_batches([pl.DataFrame(schema=schema)]))
