"""The live pipeline: alert on packets from a pipe without waiting for their flows to end."""

import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from iotctl.capture.meter import FlowMeter
from iotctl.capture.reader import CaptureReader
from iotctl.capture.stats import CaptureStats
from iotctl.detection.health import SensorHealth
from iotctl.detection.job import DetectionJob, RunSummary
from iotctl.detection.output import OutputStage, select_meter_columns
from iotctl.detection.sources import CaptureInput
from iotctl.errors import IotctlError
from iotctl.table.output import Output
from iotctl.table.recipe import Recipe

TICK_INTERVAL_S = 1.0
TICKS_PER_METRICS_WRITE = 15
TICKS_PER_HEALTH_CHECK = 60
# If packet time advances this many times faster than the wall clock, a file is being replayed.
REPLAY_SPEED_FACTOR = 10
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run_live_pipeline(job: DetectionJob, source: CaptureInput, output: Output) -> RunSummary:
    """Run `job` on the pipe in `source` until it closes or the process receives a stop signal.

    `output` receives provisional alerts on each tick, and the final alerts that a batch run over
    the same packets would write. A stop signal takes effect after the open flows are reported.
    """
    run = _LiveRun(job, source)
    with CaptureReader(source.streams[0][0]) as reader, _defer_stop_signals() as received_signals:
        output.write_batches(run.generate_alerts(reader, received_signals), Recipe)
        job.write_metrics(summary := run.build_summary())
    return summary


@contextmanager
def _defer_stop_signals() -> Iterator[list[int]]:
    """Yield a list that receives the first of STOP_SIGNALS, and deliver that signal on exit.

    A second signal is delivered immediately. Only the main thread can handle signals.
    """
    received_signals: list[int] = []
    previous_handlers = {
        number: handler
        for number in STOP_SIGNALS
        if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
        and threading.current_thread() is threading.main_thread()
    }

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, _: object) -> None:
        received_signals.append(number)
        restore_handlers()

    for number in previous_handlers:
        signal.signal(number, record_signal)
    try:
        yield received_signals
    finally:
        restore_handlers()
    if received_signals:
        signal.raise_signal(received_signals[0])


class _LiveRun:
    """The flow meter and the incidents of a live pipe."""

    def __init__(self, job: DetectionJob, source: CaptureInput) -> None:
        """Prepare to run `job` with the meter settings of `source`."""
        self._job, self._scorer = job, job.create_scorer()
        self._meter = FlowMeter(source.settings, select_meter_columns(self._scorer, job.mode))
        self._stage = OutputStage(self._scorer, job.mode, self._meter.read_host_names, reports={})
        self._health = SensorHealth()
        self._checked_stats = CaptureStats()  # the counts at the previous health check
        self._tick_count = 0
        self._previous_tick_s = time.monotonic()
        self._previous_clock_us: int | None = None  # packet time at the previous tick
        self._idle_tick_count = 0

    def build_summary(self) -> RunSummary:
        """Return the counters so far."""
        stats = self._meter.read_counts()
        if stats.packets > self._checked_stats.packets:  # do not wait for the next health check
            self._health.last_packet_us, self._health.idle_count = stats.last_packet_us or 0, 0
        return RunSummary.from_scorer(self._scorer, stats, self._health)

    def generate_alerts(
        self, reader: CaptureReader, received_signals: list[int]
    ) -> Iterator[pl.DataFrame]:
        """Yield the alerts on the packets of `reader`, until it ends or `received_signals` has one.

        After a signal, the packets that are already in the pipe are read, for at most one tick.
        """
        chunks, read_error = iter(reader), None
        next_tick_s = time.monotonic() + TICK_INTERVAL_S
        is_readable = True  # format detection has buffered bytes that select() cannot see
        while is_readable or not received_signals:
            if is_readable:
                try:
                    chunk = next(chunks, None)
                except IotctlError as error:  # a pipe cannot be reread, so report its flows first
                    chunk, read_error = None, error
                if chunk is None:
                    break
                yield from self._stage.process_batches(self._meter.feed(chunk))
            if time.monotonic() >= next_tick_s:
                if received_signals:
                    break
                yield from self._process_tick()
                next_tick_s = time.monotonic() + TICK_INTERVAL_S
            timeout_s = 0 if received_signals else max(next_tick_s - time.monotonic(), 0)
            is_readable = bool(select.select([reader], [], [], timeout_s)[0])
        yield from self._stage.process_batches(self._meter.flush())
        yield from self._stage.close_incidents()
        self._check_health(is_last=True)
        if read_error:
            raise read_error

    def _process_tick(self) -> Iterator[pl.DataFrame]:
        """Yield the final alerts that are due and the provisional ones, and write the metrics."""
        previous_us, now_us = self._previous_clock_us, self._meter.clock_us
        elapsed_s = time.monotonic() - self._previous_tick_s
        self._previous_clock_us, self._previous_tick_s = now_us, time.monotonic()
        self._idle_tick_count = self._idle_tick_count + 1 if now_us == previous_us else 0
        yield from self._stage.flush_expired(self._meter)
        if previous_us is not None and now_us is not None and self._idle_tick_count <= 1:
            is_replay = now_us - previous_us > REPLAY_SPEED_FACTOR * elapsed_s * 1e6
            if not is_replay:
                yield from self._stage.emit_provisional_alerts(self._meter, now_us == previous_us)
        self._tick_count += 1
        if self._tick_count % TICKS_PER_HEALTH_CHECK == 0:
            self._check_health(is_last=False)
        if self._tick_count % TICKS_PER_METRICS_WRITE == 1:
            self._job.write_metrics(self.build_summary())
            if self._scorer.drift:
                self._scorer.drift.decay()

    def _check_health(self, is_last: bool) -> None:
        """Record the interval since the previous check, which `is_last` if the pipe has closed."""
        before, after = self._checked_stats, self._meter.read_counts()
        interval_stats = CaptureStats(
            packets=after.packets - before.packets,
            clock_jumps=after.clock_jumps - before.clock_jumps,
            table_full=after.table_full - before.table_full,
            one_way_flows=after.one_way_flows - before.one_way_flows,
            two_way_flows=after.two_way_flows - before.two_way_flows,
            last_packet_us=after.last_packet_us,
        )
        self._health.record_interval(interval_stats, "minutes", is_last)
        self._checked_stats = after
