"""The flow meter: it takes packets, and yields ended flows in the order of their first packets."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import Executor, Future
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.capture import checkpoint
from iotctl.capture.dataframe import select_schema, tabulate_flows
from iotctl.capture.dtypes import (
    BATCH_FLOWS,
    END_OF_INPUT,
    FLOW,
    FRAME,
    METER,
    SPARE_FLOWS,
    UNTIMED,
    EndReason,
)
from iotctl.capture.loader import METER_KERNEL
from iotctl.capture.reader import Chunk
from iotctl.capture.settings import MeterSettings
from iotctl.capture.skip_reasons import SKIP_REASONS, SkipReason
from iotctl.capture.stats import CaptureStats, HostNames

_UNPRINTABLE = re.compile(rb"[^ -~]")


class FlowMeter:
    """The open flows and host context of one stream, metered with `settings`.

    Batches have only the named `columns`, if these are given.
    Exhaust each returned iterator before calling another method.

    With an `executor`, each batch is built there while more packets are metered, and is yielded
    when the next one is due, or by `drain`. Call `drain` before `save` or `read_open_flows`.
    """

    def __init__(
        self,
        settings: MeterSettings,
        columns: Collection[str] | None = None,
        executor: Executor | None = None,
    ) -> None:
        self.settings = settings
        self._executor = executor
        self._pending_batch: Future[pl.DataFrame] | None = None
        self._column_names = select_schema(columns).names()
        # Zeroed pages use no memory until they are written to.
        self._meters = np.zeros(1, METER)
        self._flows = np.zeros(settings.max_flows + SPARE_FLOWS, FLOW)
        self._buckets = np.zeros(2 << len(self._flows).bit_length(), np.int32)
        self._capture_names: list[str] = []
        self._flow_stats = CaptureStats()

        self._state = state = self._meters[0]
        self._progress = state["progress"]
        self._progress["clock"] = UNTIMED
        state["is_v4"], state["decodes_tunnels"] = settings.is_v4, settings.tunnels
        state["skips_duplicates"] = not settings.is_v4
        state["flow_timeout"] = settings.flow_timeout_us
        state["activity_timeout"] = round(settings.activity_timeout * 1e6)
        state["max_flows"] = settings.max_flows
        state["hash_seed"] = np.frombuffer(os.urandom(state["hash_seed"].nbytes), np.uint64)

    def feed(self, chunk: Chunk) -> Iterator[pl.DataFrame]:
        """Meter the packets of `chunk`, and yield each full batch of ended flows."""
        if len(chunk.frames) and self._capture_names[-1:] != [chunk.capture]:
            self._capture_names.append(chunk.capture)
        self._state["capture_index"] = len(self._capture_names) - 1
        return self._feed_frames(chunk.data, chunk.frames)

    def drain(self) -> Iterator[pl.DataFrame]:
        """Yield all flows that have ended so far."""
        yield from self._emit_batches(min_flow_count=1)
        yield from self._emit_pending_batch()

    def end_stream(self) -> Iterator[pl.DataFrame]:
        """End every flow and clear the host context. Like `feed`, yield only full batches."""
        self._flow_stats += CaptureStats(last_packet_us=self.last_packet_us)
        sentinel = np.zeros(1, FRAME)
        sentinel["time"] = END_OF_INPUT
        return self._feed_frames(np.empty(0, np.uint8), sentinel)

    def flush(self) -> Iterator[pl.DataFrame]:
        """End the stream, and yield every remaining flow."""
        yield from self.end_stream()
        yield from self.drain()

    def read_open_flows(self, since_us: int | None = None) -> Iterator[pl.DataFrame]:
        """Yield a snapshot of the unwritten flows: all, or those with a packet since `since_us`."""
        slots = self._get_slots(self._progress["written"], self._progress["opened"])
        if since_us is not None:
            slots = slots[self._flows["last_time"][slots] >= since_us]
        slots = self._select_reportable(slots)
        for start in range(0, len(slots), BATCH_FLOWS):
            yield self._tabulate_flows(slots[start : start + BATCH_FLOWS])

    @property
    def clock_us(self) -> int | None:
        """The newest confirmed packet time, or None before the first."""
        clock = int(self._progress["clock"])
        return clock if clock >= 0 else None

    @property
    def last_packet_us(self) -> int | None:
        """Like `clock_us`, but including the packets whose times are not yet confirmed."""
        queue = self._state["held_frames"]
        numbers = np.arange(queue["removed_count"], queue["added_count"])
        times = queue["entries"]["frame"]["time"].take(numbers, mode="wrap")
        times = times[times >= 0]
        return int(times[-1]) if len(times) else self.clock_us

    def read_host_names(self) -> HostNames:
        """Return the host names from recent DHCP requests, as printable ASCII."""
        table, names = self._state["host_names"], defaultdict(list)
        entries = table["entries"][: table["added_count"]]
        macs, times = entries["key"][:, 0].tolist(), entries["time"].tolist()
        for index in np.roll(np.arange(len(entries)), -table["added_count"]).tolist():
            text = entries["text"][index, : entries["length"][index]].tobytes().rstrip(b"\0")
            name = _UNPRINTABLE.sub(b"?", text).decode()
            names[macs[index].to_bytes(6).hex(":")].append((times[index], name))
        return dict(names)

    @property
    def stats(self) -> CaptureStats:
        """The counts since the meter was created or loaded, and the known host names."""
        stats = self.read_counts()
        stats.host_names = self.read_host_names()
        return stats

    def read_counts(self) -> CaptureStats:
        """Return `stats` without the host names."""
        state = self._state
        skipped = {key: int(state["skip_counts"][code]) for code, (key, _) in SKIP_REASONS.items()}
        stats = CaptureStats(
            packets=int(state["packet_count"]),
            out_of_order=int(state["out_of_order_count"]),
            clock_jumps=int(state["clock_jump_count"]),
            untimed=int(state["untimed_count"]),
            outlier_timestamps=int(state["outlier_count"]),
            one_way_flows=int(state["one_way_count"]),
            two_way_flows=int(state["two_way_count"]),
            last_packet_us=self.last_packet_us,
            skipped=+Counter(skipped),
        )
        if state["skip_counts"][SkipReason.UNKNOWN_LINK]:
            counts = state["unknown_link_counts"]
            stats.unknown_links.update({int(n): int(counts[n]) for n in np.flatnonzero(counts)})
        stats += self._flow_stats
        return stats

    def save(self) -> checkpoint.Arrays:
        """Return the arrays from which `load` resumes this meter in another process."""
        return checkpoint.save_meter(self._state, self._flows, self._capture_names)

    @classmethod
    def load(
        cls,
        settings: MeterSettings,
        arrays: checkpoint.Arrays,
        columns: Collection[str] | None = None,
    ) -> Self:
        """Return a meter with `settings` and `columns` from the checkpoint `arrays`."""
        meter = cls(settings, columns)
        meter._capture_names = checkpoint.load_meter(
            arrays, meter._meters, meter._flows, meter._buckets
        )
        return meter

    def _feed_frames(
        self, data: NDArray[np.uint8], frames: NDArray[np.void]
    ) -> Iterator[pl.DataFrame]:
        """Meter `frames`, which index into `data`, and yield each full batch of ended flows."""
        while len(frames):
            consumed_count = METER_KERNEL.call_function(
                "feed_frames", self._meters, self._flows, self._buckets, data, frames
            )
            frames = frames[consumed_count:]
            yield from self._emit_batches(min_flow_count=BATCH_FLOWS)

    def _emit_batches(self, min_flow_count: int) -> Iterator[pl.DataFrame]:
        """Yield batches of ended flows while at least `min_flow_count` are unwritten."""
        progress = self._progress
        while (
            count := min(progress["ended"] - progress["written"], BATCH_FLOWS)
        ) >= min_flow_count:
            # `SPARE_FLOWS` keeps the slots of only one written batch from being reused.
            yield from self._emit_pending_batch()
            slots = self._get_slots(progress["written"], progress["written"] + count)
            slots = self._select_reportable(slots)
            progress["written"] += count
            self._state["skip_counts"][SkipReason.V4_SINGLE_PACKET] += count - len(slots)
            is_evicted = self._flows["end_reason"][slots] == EndReason.TABLE_FULL
            self._flow_stats.flows += len(slots)
            self._flow_stats.table_full += int(is_evicted.sum())
            if len(slots) and self._executor:
                self._pending_batch = self._executor.submit(self._tabulate_flows, slots)
            elif len(slots):
                yield self._tabulate_flows(slots)

    def _emit_pending_batch(self) -> Iterator[pl.DataFrame]:
        """Wait for the batch that the executor is building, if there is one, and yield it."""
        if self._pending_batch:
            future, self._pending_batch = self._pending_batch, None
            yield future.result()

    def _tabulate_flows(self, slots: NDArray[np.int64]) -> pl.DataFrame:
        """Return the rows of the flows in `slots`."""
        kernel = METER_KERNEL.load_kernel()
        return tabulate_flows(
            kernel, self._meters, self._flows, slots, self._capture_names, self._column_names
        )

    def _get_slots(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the slots of the flows numbered from `start` up to `stop`."""
        return np.arange(start, stop, dtype=np.int64) % len(self._flows)

    def _select_reportable(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return `slots`, without the one-packet flows if the dialect discards them."""
        return slots[self._flows["iats"]["count"][slots] > 0] if self.settings.is_v4 else slots
