"""Detect packets that were deleted from a spool between two consecutively read captures."""

import re
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from iotctl.detection.spool.scan import OPTIONAL_COMPRESSION
from iotctl.detection.spool.state import CaptureProgress, SpoolState, Stream, get_path_key

MAX_NORMAL_GAP_US = 10_000_000
# Each pattern captures the prefix of a file name and its sequence number.
_TCPDUMP_NAME = re.compile(rf"(.*\.p?cap(?:ng)?)([0-9]{{0,6}}){OPTIONAL_COMPRESSION}")
_DUMPCAP_NAME = re.compile(r"(.*_)([0-9]{5})_[0-9]{14}\..*")
# A single short number, as in cap-007.pcap. It may be an hour or a minute instead of a counter.
_GENERIC_NAME = re.compile(r"((?:[^0-9]|[0-9](?![0-9]))*?)([0-9]{1,3})(?:\.[^0-9]*)?")

# The directory and name prefix of a file, or None if a pattern does not match; and its number.
type SequenceNumber = tuple[tuple[str, str] | None, int]


class LossDetector:
    """Checks the transitions between the captures that one scan of the spool found."""

    def __init__(self, state: SpoolState) -> None:
        """Use the files that `state` knows after the scan."""
        self._state = state
        self._get_present_numbers = cache(self._collect_numbers)

    def detect_loss(
        self, stream: Stream, next_path: Path, next_capture: CaptureProgress
    ) -> str | None:
        """Return a warning if packets are missing between two captures of a stream, else None.

        Args:
            stream: The stream, whose current capture is the earlier of the two.
            next_path: The file that is about to be read.
            next_capture: The progress of the capture in `next_path`.
        """
        previous, path = self._state.captures[stream.current_capture_id], stream.current_path
        gap_us = max(next_capture.last_us - previous.last_us, 0)
        is_long_gap = gap_us > (previous.last_us - previous.first_us) // 2
        gap_start = datetime.fromtimestamp(previous.last_us // 10**6, UTC)
        consequence = (
            f"up to {gap_us / 1e6:,.1f} s of packets after {gap_start:%F %T} UTC were not read; "
            "keep more files, or run more often"
        )
        patterns = [_TCPDUMP_NAME, _DUMPCAP_NAME, *([_GENERIC_NAME] if is_long_gap else [])]
        next_key = get_path_key(next_path)
        if any(self._has_missing_number(pattern, path, next_key) for pattern in patterns):
            return f"a file between {path} and {next_path.name} was deleted, and {consequence}"
        if self._state.is_capture_present(stream.current_capture_id):
            if previous.is_truncated:
                return f"{path} is truncated; its incomplete last packet was skipped"
            return None
        if previous.is_truncated or is_long_gap or gap_us > MAX_NORMAL_GAP_US:
            return f"{path} was deleted or overwritten, and {consequence}"
        return None

    def _has_missing_number(
        self, pattern: re.Pattern[str], earlier_path: str, later_path: str
    ) -> bool:
        """Return whether a sequence number between `earlier_path` and `later_path` has no file.

        `pattern` parses the file names.
        """
        series, first_number = _parse_path(pattern, earlier_path)
        later_series, last_number = _parse_path(pattern, later_path)
        if series is None or series != later_series:
            return False
        if last_number < first_number and pattern is _TCPDUMP_NAME:
            first_number = -1  # the ring buffer wrapped around, or tcpdump restarted
        return any(
            (series, number) not in self._get_present_numbers(pattern)
            for number in range(first_number + 1, last_number)
        )

    def _collect_numbers(self, pattern: re.Pattern[str]) -> set[SequenceNumber]:
        """Return the sequence numbers that `pattern` finds in the names of the spool's files."""
        return {_parse_path(pattern, path) for path in self._state.known_paths}


def _parse_path(pattern: re.Pattern[str], path: str) -> SequenceNumber:
    """Return the series and the number of the file `path`, according to `pattern`."""
    directory, _, name = path.rpartition("/")
    match = pattern.fullmatch(name)
    return ((directory, match[1]), int(match[2] or 0)) if match else (None, 0)
