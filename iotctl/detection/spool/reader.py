"""Read the new packets in a spool of rotated captures, resuming where the last run stopped."""

import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import polars as pl

from iotctl.capture.headers import Position
from iotctl.capture.meter import FlowMeter
from iotctl.capture.reader import CaptureReader, Chunk
from iotctl.capture.settings import MeterSettings
from iotctl.capture.stats import CaptureStats, format_skip_counts
from iotctl.detection.counts import Counts
from iotctl.detection.health import MAX_IDLE_INTERVALS
from iotctl.detection.output import OutputMode, OutputStage, select_meter_columns
from iotctl.detection.scorer import FlowScorer
from iotctl.detection.spool.directory import StateDirectory
from iotctl.detection.spool.loss import LossDetector
from iotctl.detection.spool.scan import (
    TABLE_NAME_PATTERN,
    CaptureIdentity,
    FileSignature,
    get_file_signature,
    identify_capture,
)
from iotctl.detection.spool.silence import update_silent_streams
from iotctl.detection.spool.state import CaptureProgress, SpoolState, Stream, get_path_key
from iotctl.detection.spool.tail import compute_tail
from iotctl.errors import IotctlError
from iotctl.io.discovery import find_files

MAX_STREAMS = 16
MAX_SCAN_ATTEMPTS = 3
CHECKPOINT_INTERVAL_S = 30.0

type Frames = Iterator[pl.DataFrame]

logger = logging.getLogger(__name__)


class _StaleScanError(Exception):
    """A file was deleted or replaced after the spool was scanned."""


class _ChangedFile(NamedTuple):
    """A capture that may contain unread packets, as the scan saw it."""

    path: Path
    signature: FileSignature
    identity: CaptureIdentity


class _ActiveStream(NamedTuple):
    """The only stream whose flow meter is in memory."""

    stream: Stream
    meter: FlowMeter
    stage: OutputStage


@dataclass
class SpoolReader:
    """Turns the unread packets at `inputs` into output frames, and tracks them in `state`.

    The caller writes each frame of `read_frames` before it requests the next, and calls
    `commit_state` after the last. If `fsync_output` is given, it makes the written frames durable,
    and a long run also commits every CHECKPOINT_INTERVAL_S.
    """

    inputs: Sequence[Path]
    directory: StateDirectory
    scorer: FlowScorer
    mode: OutputMode
    settings: MeterSettings
    fsync_output: Callable[[], None] | None = None
    _suspended_stats: CaptureStats = field(default_factory=CaptureStats)
    _active: _ActiveStream | None = None
    _is_flushing: bool = False
    _last_commit_s: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        """Check that the inputs exist, and load the state."""
        for path in self.inputs:
            path.stat()  # unlike an unreadable file, a missing input fails every run
        self.state = SpoolState.load(self.directory)
        self._loss_detector = LossDetector(self.state)
        self.directory.remove_stale_files(self.state.meter_files)
        if self.scorer.drift:  # one run at a small site has too few flows to measure drift
            self.scorer.drift.resume(self.state.drift)

    @property
    def stats(self) -> CaptureStats:
        """The packet statistics of the current run."""
        total = self._active.meter.read_counts() if self._active else CaptureStats()
        total += self._suspended_stats
        return total

    def read_frames(self, flush: bool) -> Frames:
        """Yield the output for the unread packets. With `flush`, then close every stream."""
        self._is_flushing = flush
        for stream in self.state.streams:
            stream.idle_run_count = min(stream.idle_run_count + 1, MAX_IDLE_INTERVALS)
            if stream.settings != self.settings:  # the model was replaced
                yield from self._close_stream(stream)
                stream.settings = self.settings
        for _ in range(MAX_SCAN_ATTEMPTS):
            # If a file is compressed or overwritten meanwhile, scan again to preserve the order.
            with suppress(_StaleScanError):
                for file in self._find_changed_files():
                    yield from self._read_file(file)
                break
        if flush and self._active:
            yield from self._close_stream(self._active.stream)
        yield from self._suspend_stream()
        for stream in self.state.streams:
            if flush or stream.idle_run_count == MAX_IDLE_INTERVALS:
                yield from self._close_stream(stream)
            elif stream.idle_run_count == 1 and stream.meter_file and self.mode != "rows":
                yield from self._resume_stream(stream)  # its newest flows have not been reported
                yield from self._suspend_stream()
        self._warn_if_no_flows()
        self.state.health.record_interval(self.stats, "runs", is_last=flush)
        update_silent_streams(self.state)

    def commit_state(self) -> None:
        """Make the output durable, and only then record its packets as read."""
        if self.fsync_output:
            self.fsync_output()
        if self._active:
            self._save_meter(self._active)
        if self.scorer.drift:
            self.state.drift = self.scorer.drift.to_json()
        run_counts = Counts.from_capture_stats(self.stats) + self.scorer.counts
        self.directory.commit_document(self.state.to_json(run_counts), self.state.meter_files)
        self._last_commit_s = time.monotonic()

    def _warn_if_no_flows(self) -> None:
        """Warn if no run has produced a flow, which would otherwise look like an idle network."""
        stats = self.stats
        totals = (self.state.previous_counts + Counts.from_capture_stats(stats)).totals
        if totals["packets"] > totals["skipped_packets"]:
            return
        if stats.packets:
            reasons = format_skip_counts(stats.skipped, stats.unknown_links)
            logger.warning("the spool has produced no flows; skipped packets: %s", reasons)
        elif table_path := next(filter(TABLE_NAME_PATTERN.search, self.state.known_paths), None):
            logger.warning("--state reads only captures; omit it to read %s", table_path)

    def _find_changed_files(self) -> list[_ChangedFile]:
        """Scan the spool, and return the captures that may have unread packets in reading order."""
        state, changed_files, scanned_paths = self.state, [], []

        def handle_listing_error(error: OSError) -> None:
            scanned_paths.append(path := Path(error.filename))
            self._report_failure(path, error)

        # A compressed copy has the identity of its original, so contents need no comparison.
        files = find_files(self.inputs, on_error=handle_listing_error, compare_compressed=False)
        for path, is_explicit in files:
            scanned_paths.append(path)
            try:
                if state.is_fully_read(path, signature := get_file_signature(path)):
                    continue
                if identity := identify_capture(path, is_required=is_explicit):
                    changed_files.append(_ChangedFile(path, signature, identity))
                    state.record_changed_file(path, identity)
                else:
                    state.record_file(path, signature, None)
            except (OSError, IotctlError) as error:
                self._report_failure(path, error)
        state.prune_deleted_files(scanned_paths)
        self._loss_detector = LossDetector(state)

        def get_sort_key(file: _ChangedFile) -> tuple[Path, int, bool, int, int, str]:
            path, _, (capture_id, link_type, first_us) = file
            is_new = capture_id not in state.captures
            # The name's length sorts cap9 before cap10, and a file before its incomplete .gz.
            return path.parent, link_type, is_new, first_us, len(path.name), path.name

        return sorted(changed_files, key=get_sort_key)

    def _read_file(self, file: _ChangedFile) -> Frames:
        """Feed the unread packets of `file` to the meter of its stream, and yield the output."""
        try:
            has_changed = get_file_signature(file.path) != file.signature
            if has_changed and identify_capture(file.path, is_required=True) != file.identity:
                raise _StaleScanError
            file = file._replace(identity=self.state.register_capture(file.path, file.identity))
        except (OSError, IotctlError) as error:
            self._report_failure(file.path, error)
            return
        self.state.record_file(file.path, None, file.identity)
        progress, active = self.state.captures[file.identity.id], None
        for chunk, consumed_size, position in self._read_chunks(file, progress):
            active = active or (yield from self._select_stream(file, progress))
            yield from active.stage.process_batches(active.meter.feed(chunk))
            progress.position, progress.tail = position, compute_tail(chunk, consumed_size)
            progress.last_us = active.meter.last_packet_us or progress.last_us
            # The meter holds a packet after a step in time, because its timestamp may be wrong.
            active.stream.last_us = min(progress.last_us, active.meter.clock_us or progress.last_us)
            active.stream.idle_run_count = 0
            if self.fsync_output and time.monotonic() - self._last_commit_s > CHECKPOINT_INTERVAL_S:
                yield from active.stage.flush_expired(active.meter)
                self.commit_state()

    def _read_chunks(
        self, file: _ChangedFile, progress: CaptureProgress
    ) -> Iterator[tuple[Chunk, int, Position]]:
        """Yield each chunk of `file` after `progress`, its consumed size and the next position.

        This is a separate generator so that its handlers catch only the errors of the file, not
        those of the model or the output.
        """
        try:
            if not progress.is_corrupt:
                with CaptureReader(file.path, start := progress.position) as reader:
                    offset = start.offset
                    for chunk in reader:
                        if len(chunk.frames):
                            yield chunk, reader.position.offset - offset, reader.position
                        offset = reader.position.offset
                if reader.position.offset > start.offset:  # a shorter copy cannot show the end
                    progress.is_truncated = reader.is_truncated
        except OSError as error:
            self._report_failure(file.path, error)
            return
        except IotctlError as error:
            progress.is_corrupt = True
            self._report_failure(file.path, error)
        self.state.record_file(file.path, file.signature, file.identity)

    def _report_failure(self, path: Path, error: OSError | IotctlError) -> None:
        """Log and count `error` if it is the first for `path`. A missing file restarts the scan."""
        if isinstance(error, FileNotFoundError):
            raise _StaleScanError
        if self.state.record_failure(path):
            self.scorer.counts.totals["failed_files"] += 1
            logger.error("%s", f"{path}: {error.strerror}" if isinstance(error, OSError) else error)

    def _select_stream(
        self, file: _ChangedFile, progress: CaptureProgress
    ) -> Generator[pl.DataFrame, None, _ActiveStream]:
        """Activate the stream that `file` continues from `progress`, or a new stream."""
        path, _, identity = file
        streams = self.state.streams
        if stream := self.state.find_stream(path, identity):
            streams.remove(stream)
            is_next_capture = stream.current_capture_id != identity.id
            if is_next_capture and (
                loss := self._loss_detector.detect_loss(stream, path, progress)
            ):
                self.scorer.counts.totals["spool_gaps"] += 1
                logger.warning("%s", loss)
        else:
            if not progress.position.offset and self.state.is_clock_jump(path, identity):
                self._suspended_stats.clock_jumps += 1
            if len(streams) >= MAX_STREAMS:
                yield from self._close_stream(streams.pop(0))
            stream = Stream(identity.link_type, self.settings, first_us=identity.first_us)
        streams.append(stream)
        stream.current_capture_id, stream.current_path = identity.id, get_path_key(path)
        return (yield from self._resume_stream(stream))

    def _resume_stream(self, stream: Stream) -> Generator[pl.DataFrame, None, _ActiveStream]:
        """Load the meter of `stream` into memory, after suspending any other stream."""
        if self._active is None or self._active.stream is not stream:
            yield from self._suspend_stream()
            arrays = self.directory.read_meter(stream.meter_file) if stream.meter_file else None
            settings, columns = stream.settings, select_meter_columns(self.scorer, self.mode)
            meter = (
                FlowMeter.load(settings, arrays, columns)
                if arrays
                else FlowMeter(settings, columns)
            )
            stage = OutputStage(
                self.scorer, self.mode, meter.read_host_names, stream.incidents, stream.reports
            )
            self._active = _ActiveStream(stream, meter, stage)
        return self._active

    def _suspend_stream(self) -> Frames:
        """Yield the active stream's due and provisional output, and move its meter to disk."""
        if active := self._active:
            yield from active.stage.flush_expired(active.meter)
            if not self._is_flushing:
                is_idle = active.stream.idle_run_count > 0
                yield from active.stage.emit_provisional_alerts(active.meter, is_idle)
            self._save_meter(active)
            self._suspended_stats, self._active = self.stats, None

    def _save_meter(self, active: _ActiveStream) -> None:
        """Write a checkpoint of the meter of `active`. It takes effect at the next commit."""
        active.stage.prepare_checkpoint()
        active.stream.meter_file = self.directory.write_meter(active.meter.save())

    def _close_stream(self, stream: Stream) -> Frames:
        """End the flows and incidents of `stream`. Its position in its last capture is retained."""
        if stream.meter_file or (self._active and self._active.stream is stream):
            active = yield from self._resume_stream(stream)
            yield from active.stage.process_batches(active.meter.flush())
            yield from active.stage.close_incidents()
            stream.meter_file, stream.reports = None, {}
            self._suspended_stats, self._active = self.stats, None
