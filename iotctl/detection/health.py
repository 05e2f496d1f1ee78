"""The condition of the sensor: whether packets arrive, and whether they show both directions."""

import logging
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from iotctl.capture.stats import CaptureStats
from iotctl.table.recipe import Json

# A sensor is silent after this many consecutive intervals without a packet. An interval is one
# run with `--state`, or one minute on a live pipe.
MAX_IDLE_INTERVALS = 3
MIN_SAMPLE_CONNECTIONS = 20  # fewer TCP connections do not show whether a capture is one-way

logger = logging.getLogger(__name__)


@dataclass
class SensorHealth:
    """The conditions that are reported when they begin, and not again while they last.

    Attributes:
        last_packet_us: The timestamp of the last packet; 0 if there has been none.
        idle_count: The number of consecutive intervals without a packet.
        is_one_way: Whether the most recent connections were captured in only one direction.
        one_way_count, two_way_count: The connections since `is_one_way` was updated.
        has_silent_interface: Whether one of several interfaces in a spool has stopped. It is not
            stored, because each run computes it from the streams.
    """

    last_packet_us: int = 0
    idle_count: int = 0
    is_one_way: bool = False
    one_way_count: int = 0
    two_way_count: int = 0
    has_silent_interface: bool = False

    @property
    def is_silent(self) -> bool:
        """Whether packets have stopped, or have never started, on any interface."""
        return self.idle_count >= MAX_IDLE_INTERVALS or self.has_silent_interface

    def record_interval(self, stats: CaptureStats, interval_name: str, is_last: bool) -> None:
        """Update the conditions with the `stats` of one interval, and log those that begin.

        Clock jumps and evictions are logged for each interval in which they occur.

        Args:
            stats: The counts of this interval only.
            interval_name: The plural noun for an interval in messages.
            is_last: Whether the input has ended, so that no more connections can be awaited.
        """
        self.last_packet_us = stats.last_packet_us or self.last_packet_us
        self.idle_count = 0 if stats.packets else self.idle_count + 1
        if self.idle_count == MAX_IDLE_INTERVALS:
            warn_of_silence("the sensor", self.last_packet_us, interval_name)
        self.one_way_count += stats.one_way_flows
        self.two_way_count += stats.two_way_flows
        reported = replace(stats, one_way_flows=0, two_way_flows=0)
        if self.one_way_count + self.two_way_count >= (1 if is_last else MIN_SAMPLE_CONNECTIONS):
            sample = replace(
                stats, one_way_flows=self.one_way_count, two_way_flows=self.two_way_count
            )
            if not self.is_one_way:
                reported = sample
            self.is_one_way, self.one_way_count, self.two_way_count = sample.is_one_way, 0, 0
        for warning in reported.format_health_warnings():
            logger.warning("%s", warning)

    def to_json(self) -> Json:
        """Serialize the condition with the keys of state.json."""
        return {
            "last_packet_us": self.last_packet_us,
            "idle_runs": self.idle_count,
            "one_way": self.is_one_way,
            "one_way_count": self.one_way_count,
            "two_way_count": self.two_way_count,
        }

    @staticmethod
    def from_json(document: Json) -> SensorHealth:
        """Deserialize `document`, the result of `to_json`."""
        return SensorHealth(
            last_packet_us=document["last_packet_us"],
            idle_count=document["idle_runs"],
            is_one_way=document["one_way"],
            one_way_count=document["one_way_count"],
            two_way_count=document["two_way_count"],
        )


def warn_of_silence(subject: str, last_packet_us: int, interval_name: str) -> None:
    """Log that `subject` has had no packet since `last_packet_us`, counted in `interval_name`."""
    history = "none has ever arrived"
    if last_packet_us:
        last_time = datetime.fromtimestamp(last_packet_us // 10**6, UTC)
        history = f"the last was at {last_time:%F %T} UTC"
    logger.warning(
        "%s is silent: no packet in %d %s, and %s; check tcpdump and its interface",
        *(subject, MAX_IDLE_INTERVALS, interval_name, history),
    )
