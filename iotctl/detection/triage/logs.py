"""Find an EVE log's rotated files, and read their alerts one line at a time."""

import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from iotctl.detection.triage.records import MALFORMED_EVENT_ERRORS, AlertRecord, parse_alert
from iotctl.errors import IotctlError
from iotctl.io.compression import COMPRESSION_SUFFIXES, TruncatedInputError, open_decompressed
from iotctl.io.discovery import find_files
from iotctl.io.formats import FileFormat, detect_format
from iotctl.io.streams import get_display_name, is_regular_file

MAX_LINE_LENGTH = 1 << 22
EVENT_PREFIX = '{"timestamp"'  # how Suricata and `detect` start every line
# What logrotate appends to a name: .1 or -20270108, and then a compression suffix.
_ROTATION_SUFFIX = rf"([.-][0-9][0-9-]*)?({'|'.join(map(re.escape, COMPRESSION_SUFFIXES))})?"
_LOG_NAME = re.compile(rf".*\.(json|jsonl|ndjson){_ROTATION_SUFFIX}", re.IGNORECASE)

logger = logging.getLogger(__name__)


class TriageInputs(NamedTuple):
    """The files that the arguments of `alerts` select."""

    logs: list[Path]
    captures: list[Path]


def find_inputs(paths: Sequence[Path], since_us: int | None) -> TriageInputs:
    """Return the logs and the captures at `paths`, with the rotated files of each named log.

    A directory gives its captures and the files that are named like a JSON log. A rotated file
    that was last written before `since_us` is omitted.
    """
    rotated_paths = [
        rotated_path
        for path in filter(is_regular_file, paths)
        for rotated_path in _find_rotated_files(path)
        if since_us is None or rotated_path.stat().st_mtime_ns // 1000 >= since_us
    ]
    inputs = TriageInputs([], [])
    for path, is_explicit in find_files([*paths, *rotated_paths]):
        if detect_format(path) == FileFormat.CAPTURE:
            inputs.captures.append(path)
        elif is_explicit or _LOG_NAME.fullmatch(path.name):
            inputs.logs.append(path)
    return inputs


def _find_rotated_files(log: Path) -> list[Path]:
    """Return the files that logrotate has made of `log`."""
    pattern = re.compile(re.escape(log.name) + _ROTATION_SUFFIX)
    return sorted(
        path
        for path in log.parent.iterdir()
        if path.name != log.name and pattern.fullmatch(path.name) and path.is_file()
    )


@dataclass
class LogReader:
    """Reads alerts, and counts the lines that are not alerts.

    Attributes:
        other_event_count: Events of other types, such as Suricata's `flow` and `dns`.
        skipped_line_count: Lines that are incomplete, or are not valid events.
    """

    other_event_count: int = 0
    skipped_line_count: int = 0

    def read_alerts(self, path: Path) -> Iterator[AlertRecord]:
        """Yield the alerts of the log `path`. Raise `IotctlError` if it is another kind of file."""
        has_event = has_other_content = False
        previous_skipped_count = self.skipped_line_count
        for line in _read_lines(path):
            try:
                record = self._parse_line(line)
            except (*MALFORMED_EVENT_ERRORS, RecursionError):
                self.skipped_line_count += 1
                has_other_content |= not EVENT_PREFIX.startswith(line[: len(EVENT_PREFIX)])
                continue
            has_event = True
            if record:
                yield record
            else:
                self.other_event_count += 1
        name = get_display_name(path)
        if has_other_content and not has_event:
            raise IotctlError(
                f"{name} is not an EVE log: no line is a JSON object with an event_type; "
                "pass the UTF-8 output of detect --format eve, or Suricata's eve.json"
            )
        if skipped_count := self.skipped_line_count - previous_skipped_count:
            logger.warning("%s: incomplete or invalid lines skipped: %s", name, skipped_count)

    def _parse_line(self, line: str) -> AlertRecord | None:
        """Return the alert in `line`, or None for an event of another type."""
        is_complete = line.startswith(EVENT_PREFIX) and line.endswith("}")
        if is_complete and '"alert"' not in line and '"event_type"' in line:
            return None  # most of Suricata's log, which is not worth parsing
        try:
            event = json.loads(line)
        except ValueError:
            # After a crash, a complete event can follow an incomplete one on the same line.
            if (offset := line.rfind(EVENT_PREFIX)) <= 0:
                raise
            event = json.loads(line[offset:])
            self.skipped_line_count += "{" in line[:offset]
        return parse_alert(event) if event["event_type"] == "alert" else None


def _read_lines(path: Path) -> Iterator[str]:
    """Yield the stripped, non-empty lines of `path`, each truncated to `MAX_LINE_LENGTH`."""
    with open_decompressed(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace")
        try:
            is_line_start = True
            while line := text.readline(MAX_LINE_LENGTH):
                # A power failure can leave a block of zeros in a file that is appended to.
                if is_line_start and (content := line.strip(" \t\n\0")):
                    yield content
                is_line_start = line.endswith("\n")
        except TruncatedInputError:
            logger.warning("%s is truncated; read its complete lines", get_display_name(path))
        finally:
            text.detach()
