"""Counts of the packets that were read: added to a flow, or skipped for a named reason."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from iotctl.capture.skip_reasons import SKIP_REASONS
from iotctl.table.steps.capture import CaptureStatsJson

_SKIP_DESCRIPTIONS = dict(SKIP_REASONS.values())
MAX_WARNINGS = 10
MAX_NAMED_LINKS = 5

# For each MAC address: when it first announced each host name, and the name, oldest first.
type HostNames = dict[str, list[tuple[int, str]]]


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized with "s" unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_skip_counts(skipped: Counter[str], unknown_links: Counter[int]) -> str:
    """Describe the packet counts in `skipped`, most frequent reason first.

    The most frequent link types of `unknown_links` are named.
    """
    descriptions = dict(_SKIP_DESCRIPTIONS)
    if unknown_links:
        numbers = ", ".join(str(link) for link, _ in unknown_links.most_common(MAX_NAMED_LINKS))
        descriptions["unknown_link"] += f" ({numbers})"
    return "; ".join(f"{count:,} {descriptions[reason]}" for reason, count in skipped.most_common())


@dataclass
class CaptureStats:
    """Counts for one or more captures; `+=` adds them. `packets` includes the skipped ones."""

    captures: int = 0
    packets: int = 0
    flows: int = 0
    out_of_order: int = 0
    clock_jumps: int = 0
    untimed: int = 0
    table_full: int = 0
    truncated_captures: int = 0
    outlier_timestamps: int = 0
    one_way_flows: int = 0  # established TCP connections that were seen in one direction only
    two_way_flows: int = 0
    last_packet_us: int | None = None
    host_names: HostNames = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    unknown_links: Counter[int] = field(default_factory=Counter)  # packets by link type
    warnings: list[str] = field(default_factory=list)

    def __iadd__(self, other: Self) -> Self:
        for name, value in vars(other).items():
            total = getattr(self, name)
            if name == "last_packet_us":
                total = value if total is None else max(total, value or 0)
            elif name == "host_names":
                total |= value
            else:
                total += value
            setattr(self, name, total)
        return self

    @property
    def is_one_way(self) -> bool:
        """Whether most TCP connections were captured in one direction only."""
        return self.one_way_flows > self.two_way_flows

    def to_json(self) -> CaptureStatsJson:
        """Return the form stored in the recipe. It has no names of files or hosts."""
        return {
            "captures": self.captures,
            "packets": self.packets,
            "flows": self.flows,
            "out_of_order": self.out_of_order,
            "clock_jumps": self.clock_jumps,
            "untimed": self.untimed,
            "table_full": self.table_full,
            "cut_off": self.truncated_captures,
            "outlier_timestamps": self.outlier_timestamps,
            "one_way_flows": self.one_way_flows,
            "two_way_flows": self.two_way_flows,
            "in_flows": self.packets - self.skipped.total(),
            "skipped": dict(sorted(self.skipped.items())),
        }

    def to_summary(self) -> dict[str, Any]:
        """Return `to_json` and the other fields but `host_names`, to pass between processes."""
        return {
            **self.to_json(),
            "unknown_links": list(self.unknown_links.items()),
            "last_packet_us": self.last_packet_us,
            "warnings": self.warnings,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Return the counts in `document`, a result of `to_json` or `to_summary`."""
        return cls(
            captures=document["captures"],
            packets=document["packets"],
            flows=document["flows"],
            out_of_order=document["out_of_order"],
            clock_jumps=document["clock_jumps"],
            untimed=document["untimed"],
            table_full=document["table_full"],
            truncated_captures=document["cut_off"],
            outlier_timestamps=document.get("outlier_timestamps", 0),
            one_way_flows=document.get("one_way_flows", 0),
            two_way_flows=document.get("two_way_flows", 0),
            last_packet_us=document.get("last_packet_us"),
            skipped=Counter(document["skipped"]),
            unknown_links=Counter(dict(document.get("unknown_links", ()))),
            warnings=list(document.get("warnings", ())),
        )

    def format_warnings(self) -> list[str]:
        """Return the first `MAX_WARNINGS` warnings, and a line that counts the others."""
        lines = self.warnings[:MAX_WARNINGS]
        if omitted_count := len(self.warnings) - len(lines):
            lines.append(f"and {format_count(omitted_count, 'more warning')} like these")
        return lines

    def format_summary(self) -> list[str]:
        """Return a line of totals, and a line for each condition that affected the rows."""
        lines = [
            f"{format_count(self.flows, 'flow')} from {format_count(self.packets, 'packet')} "
            f"in {format_count(self.captures, 'capture')}"
        ]
        if self.skipped:
            lines.append(
                f"skipped {format_count(self.skipped.total(), 'packet')}: "
                f"{format_skip_counts(self.skipped, self.unknown_links)}"
            )
        if self.out_of_order:
            lines.append(f"{format_count(self.out_of_order, 'packet')} arrived out of time order")
        if self.untimed:
            lines.append(
                f"{format_count(self.untimed, 'packet')} had no valid timestamp; "
                "the latest timestamp was used"
            )
        if self.outlier_timestamps:
            lines.append(
                f"{format_count(self.outlier_timestamps, 'packet')} had a timestamp far from "
                "those of the packets around; the latest timestamp was used"
            )
        return lines + self.format_health_warnings()

    def format_health_warnings(self) -> list[str]:
        """Return a line for each condition that makes the rows misrepresent the traffic."""
        lines = []
        if self.is_one_way:
            connections = format_count(self.one_way_flows + self.two_way_flows, "TCP connection")
            lines.append(
                f"{self.one_way_flows:,} of {connections} were captured in one direction only, "
                "so they look unanswered; check the mirror port and the capture filter"
            )
        if self.clock_jumps:
            lines.append(
                f"the clock jumped back {format_count(self.clock_jumps, 'time')}, which ends "
                "every flow; if the packets are out of order, sort the capture with reordercap"
            )
        if self.table_full:
            lines.append(
                f"{format_count(self.table_full, 'flow')} ended early because the flow table "
                "was full; extract the flows, or the model's training flows, with a higher "
                "--max-flows"
            )
        return lines
