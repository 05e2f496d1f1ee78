"""The counters of a detection run."""

from collections import Counter
from dataclasses import dataclass, field

from iotctl.capture.stats import CaptureStats
from iotctl.table.recipe import Json


@dataclass
class Counts:
    """Counters that can be summed over tasks and runs.

    Attributes:
        totals: Counters by name. `prometheus.TOTAL_DESCRIPTIONS` lists the names, which are
            also keys in state.json.
        flagged: Flows that were predicted to be attacks and not allowed, by class.
        alerts, provisional_alerts: Final and provisional alerts, by class.
        allowed: Flows that were predicted to be attacks and allowed, by `AllowList.keys`.
    """

    totals: Counter[str] = field(default_factory=Counter)
    flagged: Counter[str] = field(default_factory=Counter)
    alerts: Counter[str] = field(default_factory=Counter)
    provisional_alerts: Counter[str] = field(default_factory=Counter)
    allowed: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: Counts) -> Counts:
        """Return the sum of these counters and those of `other`."""
        total = Counts()
        for counts in (self, other):
            for name, counter in vars(counts).items():
                getattr(total, name).update(counter)  # unlike `+`, this keeps zero counters
        return total

    @staticmethod
    def from_capture_stats(stats: CaptureStats) -> Counts:
        """Return the packet counters of `stats`."""
        return Counts(
            Counter(
                packets=stats.packets,
                skipped_packets=stats.skipped.total(),
                duplicate_packets=stats.skipped["duplicate"],
                one_way_flows=stats.one_way_flows,
                two_way_flows=stats.two_way_flows,
                clock_jumps=stats.clock_jumps,
                evicted_flows=stats.table_full,
            )
        )

    def to_json(self) -> Json:
        """Serialize the counters with the keys of state.json."""
        return {
            "totals": dict(self.totals),
            "flagged": dict(self.flagged),
            "alerts": dict(self.alerts),
            "provisional_alerts": dict(self.provisional_alerts),
            "allowed": dict(self.allowed),
        }

    @staticmethod
    def from_json(document: Json) -> Counts:
        """Deserialize `document`, the result of `to_json`."""
        return Counts(
            totals=Counter(document["totals"]),
            flagged=Counter(document["flagged"]),
            alerts=Counter(document["alerts"]),
            provisional_alerts=Counter(document["provisional_alerts"]),
            allowed=Counter(document["allowed"]),
        )
