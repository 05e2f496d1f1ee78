"""Find captures, group the files of one rotation into a stream, and meter streams."""

import bisect
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import polars as pl

from iotctl.capture.dtypes import MAX_SMALL_STEP_US
from iotctl.capture.meter import FlowMeter
from iotctl.capture.reader import CaptureReader, get_capture_name, is_capture
from iotctl.capture.settings import MeterSettings
from iotctl.capture.stats import CaptureStats, format_skip_counts
from iotctl.io.discovery import find_files
from iotctl.io.streams import is_regular_file, resolve_path

# Packets from several queues of a network card are slightly out of order, also across files.
MAX_OVERLAP_US = 1000
MAX_ROTATIONS = 64  # concurrent rotations that are distinguished in one directory


class CaptureSearch(NamedTuple):
    """The result of `find_captures`. `skipped_paths` are the files that are not captures."""

    captures: list[Path]
    skipped_paths: list[Path]


class TimeRange(NamedTuple):
    """A file's link type, and the times of its first and last packets.

    The times of their neighbours stand in for them if they turn out to be outliers.
    """

    link: int
    first_us: int
    last_us: int
    second_us: int
    next_to_last_us: int


def _get_sort_key(name: str) -> list[str | int]:
    """Return a key for the file `name` that sorts `cap2` before `cap10`."""
    return [int(text) if i % 2 else text for i, text in enumerate(re.split("([0-9]+)", name))]


def find_captures(paths: Iterable[Path]) -> CaptureSearch:
    """List the files named in `paths`, and the captures below its directories, each once."""
    search = CaptureSearch([], [])
    for path, is_explicit in find_files(paths, sort_key=_get_sort_key):
        if is_explicit or is_capture(path):
            search.captures.append(path)
        else:
            search.skipped_paths.append(path)
    return search


def _read_time_range(path: Path) -> TimeRange | None:
    """Return the time range of the capture `path`, or None if no packet has a timestamp."""
    link, first_times, last_times = None, list[int](), list[int]()
    with CaptureReader(path) as reader:
        for chunk in reader:
            times = chunk.frames["time"]
            if len(times := times[times >= 0]):
                link = int(chunk.frames["link"][0]) if link is None else link
                first_times = [*first_times, *times[:2].tolist()][:2]
                last_times = [*last_times, *times[-2:].tolist()][-2:]
    if link is None:
        return None
    return TimeRange(link, first_times[0], last_times[-1], first_times[-1], last_times[0])


def _replace_outliers(ranges: dict[Path, TimeRange]) -> dict[Path, TimeRange]:
    """Return `ranges` without the first and last times that are wrong, as their neighbours show.

    A long step from the first packet or to the last is wrong if it goes backward, or if another
    file ends just before the second packet or starts just after the next to last.
    """
    first_times = sorted(time_range.first_us for time_range in ranges.values())
    last_times = sorted(time_range.last_us for time_range in ranges.values())

    def contains_time(times: list[int], start: int, stop: int) -> bool:
        return bisect.bisect_left(times, start) < bisect.bisect_left(times, stop)

    corrected = {}
    for path, (link, first, last, second, next_to_last) in ranges.items():
        is_first_wrong = first - second > MAX_SMALL_STEP_US or (
            second - first > 2 * MAX_SMALL_STEP_US
            and contains_time(last_times, second - MAX_SMALL_STEP_US, min(second + 1, last))
        )
        is_last_wrong = next_to_last - last > MAX_SMALL_STEP_US or (
            last - next_to_last > 2 * MAX_SMALL_STEP_US
            and contains_time(
                first_times, max(next_to_last, first + 1), next_to_last + MAX_SMALL_STEP_US
            )
        )
        ends = second if is_first_wrong else first, next_to_last if is_last_wrong else last
        corrected[path] = TimeRange(link, *ends, *ends)
    return corrected


def group_streams(
    captures: Sequence[Path], settings: MeterSettings, jobs: int = 1
) -> list[list[Path]]:
    """Group `captures` into independent streams, in the given order, reading with `jobs` threads.

    The flow timeout of `settings` is the longest pause between two files of one stream.
    """
    paths_by_directory = defaultdict(list)
    for path in filter(is_regular_file, captures):  # a pipe can be read only once
        paths_by_directory[os.path.abspath(path.parent)].append(path)  # noqa: PTH100
    siblings = [
        (directory, path)
        for directory, paths in paths_by_directory.items()
        if len(paths) > 1
        for path in paths
    ]
    groups: dict[tuple[str, int], dict[Path, TimeRange]] = defaultdict(dict)
    with ThreadPoolExecutor(jobs) as pool:
        time_ranges = pool.map(_read_time_range, [path for _, path in siblings])
        for (directory, path), time_range in zip(siblings, time_ranges, strict=True):
            if time_range:
                groups[directory, time_range.link][path] = time_range
    rotation_by_path = {
        path: rotation
        for group in groups.values()
        for rotation in _find_rotations(_replace_outliers(group), settings.flow_timeout_us)
        for path in rotation
    }
    streams = (rotation_by_path.get(path, [path]) for path in captures)
    return list({stream[0]: stream for stream in streams}.values())


def _find_rotations(ranges: dict[Path, TimeRange], timeout_us: int) -> list[list[Path]]:
    """Chain the files of `ranges` that start less than `timeout_us` after another one ends."""
    rotations: list[list[Path]] = []
    ends: list[tuple[int, int]] = []  # the last time and the index of each rotation, sorted
    for path in sorted(ranges, key=lambda path: (ranges[path], _get_sort_key(path.name))):
        first_us = ranges[path].first_us
        stop = bisect.bisect(ends, (first_us + MAX_OVERLAP_US, len(rotations)))
        candidates = [
            # Prefer the rotation with the most similar file name, then the one that ends last.
            (_count_common_prefix(path.name, rotations[index][-1].name), last_us, index)
            for last_us, index in ends[max(stop - MAX_ROTATIONS, 0) : stop]
            if -MAX_OVERLAP_US <= first_us - last_us < timeout_us
            and not first_us == ranges[rotations[index][-1]].first_us < last_us  # a copy
        ]
        if candidates:
            _, last_us, index = max(candidates)
            del ends[bisect.bisect_left(ends, (last_us, index))]
        else:
            index = len(rotations)
            rotations.append([])
        rotations[index].append(path)
        bisect.insort(ends, (ranges[path].last_us, index))
    return rotations


def _count_common_prefix(name: str, other_name: str) -> int:
    """Return the length of the common prefix of `name` and `other_name`."""
    return len(os.path.commonprefix([name, other_name]))  # noqa: RUF071


def read_streams(
    streams: Iterable[Sequence[Path]],
    settings: MeterSettings,
    stats: CaptureStats,
    base: Path = Path(),
    columns: Collection[str] | None = None,
    is_pipelined: bool = False,
) -> Iterator[pl.DataFrame]:
    """Yield the flows of each of `streams`, metered with `settings`, and add to `stats`.

    A path may be `STDIN`. Relative paths are resolved against `base`, which does not appear in the
    rows. Batches have only the named `columns`, if these are given. `stats.host_names` is updated
    before each batch, and the counts after the last. If `is_pipelined`, a second thread builds
    the batches.
    """
    with ThreadPoolExecutor(1) as executor:
        meter = FlowMeter(settings, columns, executor if is_pipelined else None)
        for batch in _meter_streams(meter, streams, stats, base):
            stats.host_names |= meter.read_host_names()
            yield batch
            del batch  # frees it while the next one is built
    stats += meter.stats


def _meter_streams(
    meter: FlowMeter, streams: Iterable[Sequence[Path]], stats: CaptureStats, base: Path
) -> Iterator[pl.DataFrame]:
    """Pass `streams`, relative to `base`, through `meter`, and count their files in `stats`.

    Small streams share a batch, because building one costs more than metering them.
    """
    for stream in streams:
        for number, path in enumerate(stream, 1):
            counts_before = meter.read_counts()
            with CaptureReader(resolve_path(path, base), name=get_capture_name(path)) as reader:
                for chunk in reader:
                    yield from meter.feed(chunk)
            if number == len(stream):
                yield from meter.end_stream()
            stats += _build_file_stats(reader, counts_before, meter.read_counts())
    yield from meter.drain()


def _build_file_stats(
    reader: CaptureReader, before: CaptureStats, after: CaptureStats
) -> CaptureStats:
    """Return the counts and warnings of `reader`'s file, from the meter's `before` and `after`."""
    name, offset = reader.name, reader.position.offset
    if not offset:
        problem = "truncated inside its header" if reader.is_truncated else "empty"
        return CaptureStats(warnings=[f"{name} is {problem}"])
    stats = CaptureStats(captures=1, truncated_captures=int(reader.is_truncated))
    if reader.is_truncated:
        stats.warnings.append(f"{name} is truncated at offset {offset}; kept the packets before it")
    packet_count, skipped = after.packets - before.packets, after.skipped - before.skipped
    if packet_count and packet_count == skipped.total():
        reasons = format_skip_counts(skipped, after.unknown_links - before.unknown_links)
        stats.warnings.append(f"{name} gives no flows; its packets are: {reasons}")
    return stats
