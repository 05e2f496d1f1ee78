"""Rules that match flows by capture, address, port, protocol, time and predicted class."""

import ipaddress
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.datasets.config_csv import ConfigRow, read_config_csv
from iotctl.datasets.names import match_names, normalize_name
from iotctl.datasets.protocols import PROTOCOL_NUMBERS
from iotctl.datasets.times import get_resolution_us, parse_times
from iotctl.errors import IotctlError, format_list
from iotctl.prepare.flow_index import (
    INVALID_ADDRESS,
    FlowIndex,
    Interval,
    encode_ip_address,
    encode_mac_address,
    matches_capture,
    resolve_column,
)
from iotctl.table.roles import CAPTURE, LABEL, PREDICTION, TIMESTAMP

NO_RULE = -1
FIELDS = (
    *(LABEL, CAPTURE, "src_ip", "dst_ip", "src_port", "dst_port", "protocol", "start", "end"),
    *("src_mac", "dst_mac", "outer_src_ip", "outer_dst_ip", "direction"),
)
COLUMN_ALIASES = {normalize_name(name): name for name in FIELDS} | {
    "class": LABEL,
    "sourceip": "src_ip",
    "destinationip": "dst_ip",
    "destip": "dst_ip",
    "sourceport": "src_port",
    "destinationport": "dst_port",
    "destport": "dst_port",
    "sourcemac": "src_mac",
    "destinationmac": "dst_mac",
    "destmac": "dst_mac",
    "proto": "protocol",
}
WILDCARDS = ("*", "any")
FORWARD, BOTH = "forward", "both"
_ENDPOINT_PAIRS = {
    "src_ip": "dst_ip",
    "src_port": "dst_port",
    "src_mac": "dst_mac",
    "outer_src_ip": "outer_dst_ip",
}
OPPOSITE_COLUMNS = _ENDPOINT_PAIRS | {dst: src for src, dst in _ENDPOINT_PAIRS.items()}
OUTER_COLUMNS = {"src_ip": "outer_src_ip", "dst_ip": "outer_dst_ip"}
# IPv4 in IP, IPv6 in IP, and GRE.
TUNNEL_PROTOCOLS = ((4, 4), (41, 41), (47, 47))
# Conditions that every flow satisfies, or every flow of one IP version.
_UNRESTRICTED_VALUE = re.compile(r".*/0|0\D+65535|[*/]+(\.\*)?")


@dataclass(frozen=True)
class LabelRule:
    """One row of a rule file.

    Attributes:
        line: Its line number.
        label: The class that a labelling rule assigns, or that an allow rule is restricted to.
        capture: A glob pattern for the `capture` column.
        intervals: The inclusive minimum and maximum for each column that the rule tests.
        is_bidirectional: Whether it also matches a flow whose source and destination are swapped.
    """

    line: int
    label: str | None
    capture: str | None
    intervals: dict[str, Interval]
    is_bidirectional: bool = True

    @cached_property
    def alternatives(self) -> list[dict[str, Interval]]:
        """The variants of `intervals`, one of which a matching flow satisfies."""
        variants = [self.intervals]
        names = self.intervals.keys()
        if names & OUTER_COLUMNS.keys() and names.isdisjoint(OUTER_COLUMNS.values()):
            outer = _rename_keys(self.intervals, OUTER_COLUMNS)
            if outer.get("protocol") in TUNNEL_PROTOCOLS:
                del outer["protocol"]  # a tunnelled flow's `protocol` is that of the inner packets
            variants.append(outer)
        if self.is_bidirectional and names & OPPOSITE_COLUMNS.keys():
            variants += [_rename_keys(variant, OPPOSITE_COLUMNS) for variant in variants]
        return variants

    def restrict_conditions(self, names: Collection[str]) -> LabelRule:
        """Return this rule with only its conditions on the capture and on the columns `names`."""
        return replace(self, intervals={n: self.intervals[n] for n in names if n in self.intervals})


def _rename_keys(
    intervals: Mapping[str, Interval], new_names: Mapping[str, str]
) -> dict[str, Interval]:
    """Return `intervals` with the columns in `new_names` replaced by their values."""
    return {new_names.get(name, name): interval for name, interval in intervals.items()}


@dataclass(frozen=True)
class RuleSet:
    """The `rules` of the file `path`, in order of priority.

    If `is_allow_list`, a rule's label is a condition on the column `prediction`.
    """

    path: Path
    rules: Sequence[LabelRule]
    is_allow_list: bool = False

    def select_columns(self, available: Collection[str]) -> list[str]:
        """Return the `available` columns that the rules read; raise if a required one is missing.

        The result does not include `prediction`.
        """
        tested = {name for rule in self.rules for name in rule.intervals}
        tested |= {CAPTURE for rule in self.rules if rule.capture}
        required = {resolve_column(name, available) for name in tested}
        if missing := sorted(required - set(available)):
            raise IotctlError(
                f"{self.path} has a condition on {missing[0]}, but the table has no such column"
            )
        optional = {name for rule in self.rules for names in rule.alternatives for name in names}
        return sorted(required | optional.intersection(available))

    def check_classes(self, classes: Collection[str]) -> None:
        """Raise `IotctlError` if a rule's label is not one of a model's `classes`."""
        for rule in self.rules:
            if rule.label and not match_names(rule.label, classes):
                raise IotctlError(
                    f"{self.path}, line {rule.line}: the model has no class {rule.label}; "
                    f"it has {format_list(classes)}"
                )

    def find_first_match(self, flows: pl.DataFrame) -> NDArray[np.int32]:
        """Return the index of the first rule that each of `flows` matches, or `NO_RULE`."""
        self.select_columns(flows.columns)
        index = FlowIndex(flows)
        rule_indices = np.full(flows.height, NO_RULE, np.int32)
        for rule_index, rule in enumerate(self.rules):
            for intervals in rule.alternatives:
                rows = index.find_rows(intervals)
                rows = rows[rule_indices[rows] == NO_RULE]
                if rule.capture:
                    rows = index.filter_rows(rows, CAPTURE, matches_capture, rule.capture)
                if rule.label and self.is_allow_list:
                    rows = index.filter_rows(rows, PREDICTION, _matches_class, rule.label)
                rule_indices[rows] = rule_index
        return rule_indices


def _matches_class(prediction: str, label: str) -> bool:
    """Return whether an allow rule's `label` names the class `prediction`."""
    return bool(match_names(label, [prediction]))


def read_rules(path: Path, labelled: bool = True, encoding: str | None = None) -> RuleSet:
    """Parse the rule file `path`, whose `encoding` defaults to UTF-8.

    If `labelled` is false, the file is an allow list: a label is optional and is a condition,
    the default direction is `forward`, and a rule without a condition is an error.
    """
    rows = read_config_csv(path, COLUMN_ALIASES, encoding)
    times = _parse_rule_times(rows, path)
    rules = [_parse_rule(row, times, labelled, f"{path}, line {row.line}") for row in rows]
    return RuleSet(path, rules, is_allow_list=not labelled)


def _parse_rule(
    row: ConfigRow, times: Mapping[str, Interval], labelled: bool, location: str
) -> LabelRule:
    """Parse `row`, which is at `location`. `times` holds the interval of each time by its text."""
    if labelled and LABEL not in row.cells:
        raise IotctlError(f"{location}: the rule has no label")
    conditions = {name: text for name, text in row.cells.items() if text.lower() not in WILDCARDS}
    conditions.pop("direction", None)
    direction = row.cells.get("direction", BOTH if labelled else FORWARD)
    if direction.lower() not in (FORWARD, BOTH, *WILDCARDS):
        raise IotctlError(f"{location}: direction is {direction!r}; write {FORWARD} or {BOTH}")
    intervals = {}
    for name, (parse, expected) in _PARSERS.items():
        try:
            if name in conditions:
                intervals[name] = parse(conditions[name])
        except ValueError:
            raise IotctlError(
                f"{location}: {name} is {conditions[name]!r}; write {expected}"
            ) from None
    if "start" in conditions or "end" in conditions:
        start = times[conditions["start"]][0] if "start" in conditions else -(1 << 62)
        end = times[conditions["end"]][1] if "end" in conditions else 1 << 62
        if start > end:
            raise IotctlError(f"{location}: the rule ends before it starts")
        intervals[TIMESTAMP] = (start, end)
    if not labelled and all(map(_UNRESTRICTED_VALUE.fullmatch, conditions.values())):
        raise IotctlError(
            f"{location}: the rule allows every flow; give it an address, a port or a class"
        )
    label = (row.cells if labelled else conditions).get(LABEL)
    return LabelRule(
        row.line, label, conditions.get(CAPTURE), intervals, direction.lower() != FORWARD
    )


def _parse_network(text: str) -> Interval:
    """Return the first and last encoded address of the address or CIDR network `text`."""
    network = ipaddress.ip_network(text, strict=False)
    return encode_ip_address(str(network[0])), encode_ip_address(str(network[-1]))


def _parse_mac_address(text: str) -> Interval:
    """Return the interval that contains only the encoded MAC address `text`."""
    if (number := encode_mac_address(text)) == INVALID_ADDRESS:
        raise ValueError(text)
    return number, number


def _parse_port_range(text: str) -> Interval:
    """Return the first and last port of `text`, which is a port or a range."""
    bounds = [
        _parse_integer(bound) for bound in re.split(r"\s*(?:-|\u2013|:|\.\.)\s*", text, maxsplit=1)
    ]
    if not bounds[0] <= bounds[-1] <= 0xFFFF:
        raise ValueError(text)
    return bounds[0], bounds[-1]


def _parse_protocol(text: str) -> Interval:
    """Return the interval that contains only the protocol name or number `text`."""
    number = PROTOCOL_NUMBERS.get(text.lower()) or _parse_integer(text)
    if not 0 <= number <= 0xFF and number not in PROTOCOL_NUMBERS.values():
        raise ValueError(text)
    return number, number


def _parse_integer(text: str) -> int:
    """Parse `text`, accepting 22.0 as pandas writes it, but not 22.000, which may be 22,000."""
    return int(re.sub(r"[.,]00?$", "", text))


_PARSERS: dict[str, tuple[Callable[[str], Interval], str]] = {
    **dict.fromkeys(
        ("src_ip", "dst_ip", "outer_src_ip", "outer_dst_ip"),
        (_parse_network, "an address or a network, such as 10.0.0.0/8"),
    ),
    **dict.fromkeys(
        ("src_mac", "dst_mac"), (_parse_mac_address, "a MAC address, such as 02:00:5e:10:00:01")
    ),
    **dict.fromkeys(
        ("src_port", "dst_port"), (_parse_port_range, "a port or a range, such as 1024-65535")
    ),
    "protocol": (_parse_protocol, "a number up to 255 or a name, such as tcp, udp, icmp or arp"),
}


def _parse_rule_times(rows: Sequence[ConfigRow], path: Path) -> dict[str, Interval]:
    """Return the first and last microsecond of each `start` and `end` in `rows`, by its text.

    All times in the file `path` must have the same date order.
    """
    line_by_text = {
        cells[name]: line
        for line, cells in reversed(rows)
        for name in ("start", "end")
        if name in cells and cells[name].lower() not in WILDCARDS
    }
    if not line_by_text:
        return {}
    texts = sorted(line_by_text, key=line_by_text.__getitem__)
    candidates = [times.dt.epoch("us").to_list() for times in parse_times(pl.Series(texts))]
    valid_candidates = [candidate for candidate in candidates if None not in candidate]

    def create_error(text: str, problem: str) -> IotctlError:
        example = "write it as 2024-03-25T14:30:00Z"
        return IotctlError(f"{path}, line {line_by_text[text]}: {text!r} {problem}; {example}")

    if not valid_candidates:
        closest = min(candidates, key=lambda candidate: candidate.count(None))
        raise create_error(texts[closest.index(None)], "is not a date and time")
    for text, day_first, month_first in zip(
        texts, valid_candidates[0], valid_candidates[-1], strict=True
    ):
        if day_first != month_first:
            raise create_error(text, "may be day-first or month-first")
    return {
        text: (time, time + get_resolution_us(text) - 1)
        for text, time in zip(texts, valid_candidates[0], strict=True)
    }
