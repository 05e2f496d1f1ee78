"""The content of state.json: which packets of a spool earlier runs have read."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from iotctl.capture.headers import Position
from iotctl.capture.settings import MeterSettings
from iotctl.detection.alerts.alerter import CLOCK_JUMP_US
from iotctl.detection.alerts.incidents import IncidentTracker
from iotctl.detection.alerts.provisional import Report
from iotctl.detection.counts import Counts
from iotctl.detection.health import SensorHealth
from iotctl.detection.spool.directory import DOCUMENT_NAME, StateDirectory
from iotctl.detection.spool.scan import CaptureIdentity, FileSignature
from iotctl.detection.spool.tail import Tail, is_same_capture
from iotctl.table.recipe import Json

MAX_DELETED_CAPTURES = 256  # their progress is retained in case they reappear
MAX_OVERLAP_US = 1_000_000  # between the end of a capture and the start of the next in a stream
_SEQUENCE_PART = re.compile(r"[-_.]?[0-9]{4}|\.pcap")


class FileRecord(NamedTuple):
    """The last observation of one path.

    `signature` is None until the file has been read to its end. `capture_id` is None if the file
    has no packet or is not a capture.
    """

    signature: FileSignature | None
    capture_id: str | None


@dataclass
class CaptureProgress:
    """How much of one capture has been read, independent of its current file name.

    `tail` describes the bytes before `position`. It is None if no run has recorded them.
    """

    first_us: int
    last_us: int
    position: Position = field(default_factory=Position)
    is_truncated: bool = False
    is_corrupt: bool = False
    tail: Tail | None = None

    def to_json(self) -> Json:
        """Serialize the progress with the keys of state.json."""
        return {
            "first_us": self.first_us,
            "last_us": self.last_us,
            "position": self.position.to_json(),
            "cut_off": self.is_truncated,
            "damaged": self.is_corrupt,
            "tail": self.tail,
        }

    @staticmethod
    def from_json(document: Json) -> CaptureProgress:
        """Deserialize `document`, the result of `to_json`."""
        return CaptureProgress(
            first_us=document["first_us"],
            last_us=document["last_us"],
            position=Position.from_json(document["position"]),
            is_truncated=document["cut_off"],
            is_corrupt=document["damaged"],
            tail=document["tail"] and Tail(*document["tail"]),
        )


@dataclass(eq=False)
class Stream:
    """A sequence of rotated captures that share flows and incidents.

    Attributes:
        current_capture_id, current_path: The capture that was read last.
        first_us, last_us: The timestamps of the first and the last packet.
        idle_run_count: The number of consecutive runs that found no new packet.
        is_silent: Whether its packets have stopped while those of another interface continued.
        meter_file: The name of the flow meter's checkpoint; None if the stream has been closed.
        reports: The last provisional event of each pending alert, by alert id.
    """

    link_type: int
    settings: MeterSettings
    current_capture_id: str = ""
    current_path: str = ""
    first_us: int = 0
    last_us: int = 0
    idle_run_count: int = 0
    is_silent: bool = False
    meter_file: str | None = None
    incidents: IncidentTracker = field(default_factory=IncidentTracker)
    reports: dict[int, Report] = field(default_factory=dict)

    @property
    def interface(self) -> tuple[Path, str, int]:
        """The directory, name prefix and link type, which distinguish concurrent captures."""
        path = Path(self.current_path)
        return path.parent, _get_name_prefix(path), self.link_type

    def to_json(self) -> Json:
        """Serialize the stream with the keys of state.json."""
        return {
            "link": self.link_type,
            "settings": self.settings.to_json(),
            "head": self.current_capture_id,
            "path": self.current_path,
            "first_us": self.first_us,
            "last_us": self.last_us,
            "idle_runs": self.idle_run_count,
            "silent": self.is_silent,
            "meter": self.meter_file,
            "incidents": self.incidents.to_json(),
            "reports": [(key, report.to_json()) for key, report in self.reports.items()],
        }

    @staticmethod
    def from_json(document: Json) -> Stream:
        """Deserialize `document`, the result of `to_json`."""
        return Stream(
            link_type=document["link"],
            settings=MeterSettings.from_json(document["settings"]),
            current_capture_id=document["head"],
            current_path=document["path"],
            first_us=document["first_us"],
            last_us=document["last_us"],
            idle_run_count=document["idle_runs"],
            is_silent=document["silent"],
            meter_file=document["meter"],
            incidents=IncidentTracker.from_json(document["incidents"]),
            reports={key: Report.from_json(report) for key, report in document["reports"]},
        )


@dataclass
class SpoolState:
    """Everything that a run passes to the next, except the checkpoints of the flow meters.

    Attributes:
        files: The records by absolute path.
        failed_paths: The absolute paths whose failure has been reported.
        captures: The progress by capture id: the hash of the first packet, with a suffix such as
            `-1` if another capture has the same one.
        streams: The streams, least recently read first.
        previous_counts: The sum of the counters of the runs before the current one.
        drift: The result of `Drift.to_json`.
        health: The condition of the sensor after the last run.
    """

    files: dict[str, FileRecord] = field(default_factory=dict)
    failed_paths: set[str] = field(default_factory=set)
    captures: dict[str, CaptureProgress] = field(default_factory=dict)
    streams: list[Stream] = field(default_factory=list)
    previous_counts: Counts = field(default_factory=Counts)
    drift: Json = field(default_factory=dict)
    health: SensorHealth = field(default_factory=SensorHealth)

    def __post_init__(self) -> None:
        """Index the files by capture, and the captures by their first packet."""
        self._paths_by_capture: defaultdict[str | None, set[str]] = defaultdict(set)
        for key, record in self.files.items():
            self._paths_by_capture[record.capture_id].add(key)
        self._ids_by_first_packet: defaultdict[str, list[str]] = defaultdict(list)
        for capture_id in self.captures:
            self._ids_by_first_packet[capture_id.partition("-")[0]].append(capture_id)

    def to_json(self, run_counts: Counts) -> Json:
        """Serialize the state with the keys of state.json, adding the current `run_counts`."""
        return {
            "files": {
                path: {"stamp": record.signature, "identity": record.capture_id}
                for path, record in self.files.items()
            },
            "failed": sorted(self.failed_paths),
            "pieces": {key: progress.to_json() for key, progress in self.captures.items()},
            "streams": [stream.to_json() for stream in self.streams],
            "counts": (self.previous_counts + run_counts).to_json(),
            "drift": self.drift,
            "health": self.health.to_json(),
        }

    @staticmethod
    def from_json(document: Json) -> SpoolState:
        """Deserialize `document`, the result of `to_json`."""
        return SpoolState(
            files={
                path: FileRecord(record["stamp"], record["identity"])
                for path, record in document["files"].items()
            },
            failed_paths=set(document["failed"]),
            captures={
                key: CaptureProgress.from_json(progress)
                for key, progress in document["pieces"].items()
            },
            streams=[Stream.from_json(stream) for stream in document["streams"]],
            previous_counts=Counts.from_json(document["counts"]),
            drift=document["drift"],
            health=SensorHealth.from_json(document["health"]),
        )

    @staticmethod
    def load(directory: StateDirectory) -> SpoolState:
        """Return the state that was last committed to `directory`, or an empty one."""
        document = directory.read_document()
        try:
            return SpoolState() if document is None else SpoolState.from_json(document)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise directory.create_corruption_error(DOCUMENT_NAME) from error

    @property
    def meter_files(self) -> set[str]:
        """The names of the checkpoints that the streams refer to."""
        return {stream.meter_file for stream in self.streams if stream.meter_file}

    @property
    def known_paths(self) -> list[str]:
        """The absolute paths of the files in the spool, including the unreadable ones."""
        return [*self.files, *self.failed_paths]

    def is_capture_present(self, capture_id: str) -> bool:
        """Return whether a file in the spool contains the capture `capture_id`."""
        return bool(self._paths_by_capture.get(capture_id))

    def register_capture(self, path: Path, identity: CaptureIdentity) -> CaptureIdentity:
        """Return `identity` with the id of the capture at `path`, which is added if it is new."""
        capture_ids = self._ids_by_first_packet[identity.id]
        for capture_id in capture_ids:
            progress = self.captures[capture_id]
            other_paths = map(Path, self._paths_by_capture[capture_id] - {get_path_key(path)})
            offset, tail = progress.position.offset, progress.tail
            if tail is None or is_same_capture(path, offset, tail, other_paths):
                return identity._replace(id=capture_id)
        suffixes = (f"-{number}" if number else "" for number in range(len(capture_ids) + 1))
        capture_id = next(identity.id + s for s in suffixes if identity.id + s not in self.captures)
        capture_ids.append(capture_id)
        self.captures[capture_id] = CaptureProgress(identity.first_us, identity.first_us)
        return identity._replace(id=capture_id)

    def is_fully_read(self, path: Path, signature: FileSignature) -> bool:
        """Return whether `path` was read to its end when it had this `signature`."""
        record = self.files.get(get_path_key(path))
        return record is not None and record.signature == signature

    def record_file(
        self, path: Path, signature: FileSignature | None, identity: CaptureIdentity | None
    ) -> None:
        """Record the `identity` of the capture at `path`. A `signature` marks it as fully read."""
        key = get_path_key(path)
        capture_id = identity.id if identity else None
        self._remove_file(key)
        self.files[key] = FileRecord(signature, capture_id)
        self._paths_by_capture[capture_id].add(key)
        if signature:
            self.failed_paths.discard(key)

    def record_changed_file(self, path: Path, identity: CaptureIdentity) -> None:
        """Record that `path` may have unread packets, and that it starts as `identity` says."""
        record = self.files.get(get_path_key(path))
        capture_id = record.capture_id if record else None
        if capture_id and capture_id in self._ids_by_first_packet.get(identity.id, ()):
            identity = identity._replace(id=capture_id)
        self.record_file(path, None, identity)

    def record_failure(self, path: Path) -> bool:
        """Record `path` as failed. Return True on its first failure."""
        if is_first_failure := get_path_key(path) not in self.failed_paths:
            self.failed_paths.add(get_path_key(path))
        return is_first_failure

    def prune_deleted_files(self, scanned_paths: Iterable[Path]) -> None:
        """Drop the records of deleted files, so that the state does not outgrow the spool.

        Nothing is dropped if `scanned_paths` is empty, because the spool may only be unmounted.
        """
        if not (scanned_keys := set(map(get_path_key, scanned_paths))):
            return

        def is_present(key: str) -> bool:
            return key in scanned_keys or os.path.lexists(key)  # other runs may have other inputs

        for key in [key for key in self.files if not is_present(key)]:
            self._remove_file(key)
        self.failed_paths = set(filter(is_present, self.failed_paths))
        used_ids = {record.capture_id for record in self.files.values()}
        used_ids |= {stream.current_capture_id for stream in self.streams}
        deleted_ids = [capture_id for capture_id in self.captures if capture_id not in used_ids]
        for capture_id in deleted_ids[:-MAX_DELETED_CAPTURES]:
            del self.captures[capture_id]
            self._ids_by_first_packet[capture_id.partition("-")[0]].remove(capture_id)

    def find_stream(self, path: Path, identity: CaptureIdentity) -> Stream | None:
        """Return the stream that the capture at `path`, with this `identity`, belongs to.

        That is the stream which was reading it, or else one that it can continue: in the same
        directory, with the same link type and not later in time.
        """
        for stream in self.streams:
            if stream.current_capture_id == identity.id:
                return stream
        resume_us = self.captures[identity.id].last_us
        candidates = [
            stream
            for stream in self._find_related_streams(path, identity)
            if resume_us >= self._get_earliest_time(stream)
            and resume_us >= stream.last_us - MAX_OVERLAP_US
        ]

        def rank_stream(stream: Stream) -> tuple[bool, int]:
            has_same_prefix = _get_name_prefix(Path(stream.current_path)) == _get_name_prefix(path)
            return has_same_prefix, stream.last_us

        return max(candidates, key=rank_stream, default=None)

    def is_clock_jump(self, path: Path, identity: CaptureIdentity) -> bool:
        """Return whether the new capture at `path`, with `identity`, predates one that was read."""
        return any(
            identity.first_us < self._get_earliest_time(stream) - CLOCK_JUMP_US
            for stream in self._find_related_streams(path, identity)
        )

    def _get_earliest_time(self, stream: Stream) -> int:
        """Return the start of the current capture of `stream`, or its end after a backward jump."""
        return min(self.captures[stream.current_capture_id].first_us, stream.last_us)

    def _find_related_streams(self, path: Path, identity: CaptureIdentity) -> list[Stream]:
        """Return the streams in the directory of `path` that have the link type of `identity`."""
        directory = os.path.dirname(get_path_key(path))  # noqa: PTH120
        return [
            stream
            for stream in self.streams
            if stream.link_type == identity.link_type
            and os.path.dirname(stream.current_path) == directory  # noqa: PTH120
        ]

    def _remove_file(self, key: str) -> None:
        """Remove the record of the path `key`, if there is one."""
        if record := self.files.pop(key, None):
            self._paths_by_capture[record.capture_id].discard(key)


def get_path_key(path: Path) -> str:
    """Return `path` in the form in which the state stores it."""
    return os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118 (Path.absolute is much slower)


def _get_name_prefix(path: Path) -> str:
    """Return the part of the name of `path` that rotation preserves: eth0 in eth0-20240325.pcap."""
    return _SEQUENCE_PART.split(path.name)[0]
