"""An index of flows that finds the rows in given intervals, and from given captures."""

import re
import socket
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from pathlib import PurePosixPath

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.datasets.protocols import find_protocol_column, parse_protocols
from iotctl.datasets.times import parse_times
from iotctl.table.roles import TIMESTAMP

INVALID_ADDRESS = -1
# IPv6 addresses are numbered after all of IPv4's, so that no network contains both.
IPV6_BASE = 1 << 32

Interval = tuple[int, int]
RowIndices = NDArray[np.intp]


class FlowIndex:
    """The indexes of one batch of flows. Each column is indexed when it is first queried."""

    def __init__(self, flows: pl.DataFrame) -> None:
        """Prepare to query `flows`."""
        self.flows = flows
        self._get_index = cache(lambda name: _build_index(flows, name))
        self._get_text_codes = cache(lambda name: _encode_text(flows[name]))
        self._match_distinct_values = cache(
            lambda name, matches, pattern: np.array(
                [matches(value, pattern) for value in self._get_text_codes(name)[0]], bool
            )
        )

    def find_rows(self, intervals: Mapping[str, Interval]) -> RowIndices:
        """Return the indices of the rows in which each column is in its entry of `intervals`."""
        conditions = [(self._get_index(name), interval) for name, interval in intervals.items()]
        if not conditions:
            return np.arange(self.flows.height)
        # Start from the most selective condition, and check the others on its rows only.
        rows = min((index.find_rows(interval) for index, interval in conditions), key=len)
        if not len(rows) or len(conditions) == 1:
            return rows
        for index, interval in conditions:
            low, high = index.to_code_interval(interval)
            codes = index.codes[rows]
            rows = rows[(low <= codes) & (codes <= high)]
        return rows

    def filter_rows(
        self, rows: RowIndices, name: str, matches: Callable[[str, str], bool], pattern: str
    ) -> RowIndices:
        """Return the `rows` whose value in the column `name` gives `matches(value, pattern)`."""
        if not len(rows):
            return rows
        is_match = self._match_distinct_values(name, matches, pattern)
        selected: RowIndices = rows[is_match[self._get_text_codes(name)[1][rows]]]
        return selected


def encode_ip_address(text: str) -> int:
    """Return the IPv4 or IPv6 address `text` as an integer, or `INVALID_ADDRESS`."""
    family, base = (socket.AF_INET6, IPV6_BASE) if ":" in text else (socket.AF_INET, 0)
    try:
        return base + int.from_bytes(socket.inet_pton(family, text))
    except OSError, ValueError:
        return INVALID_ADDRESS


def encode_mac_address(text: str) -> int:
    """Return the MAC address `text` as an integer, or `INVALID_ADDRESS`.

    The 16-bit and 64-bit addresses of IEEE 802.15.4 are accepted too.
    """
    digits = re.sub(r"^0x|[-:.]", "", text.lower())
    if len(digits) not in (4, 12, 16) or not re.fullmatch("[0-9a-f]+", digits):
        return INVALID_ADDRESS
    return int("1" + digits, 16)  # the leading digit distinguishes the three lengths


def matches_capture(path: str, glob: str) -> bool:
    """Return whether `glob` matches the trailing components of the capture's `path`."""
    glob = glob.replace("\\", "/")
    return f"/{path}".endswith(f"/{glob}") or PurePosixPath(path).match(glob)


def resolve_column(name: str, available: Collection[str]) -> str:
    """Return the column `name` or, for `protocol`, its alias among the `available` columns."""
    if name == "protocol" and name not in available:
        return find_protocol_column(available) or name
    return name


class _SortedIndex:
    """A sorted index of one column, so a query's cost is proportional to the rows it matches."""

    def __init__(self, codes: NDArray[np.int64], addresses: Sequence[int] | None = None) -> None:
        """Index `codes`, one for each row. An address column also has its sorted `addresses`."""
        # IPv6 addresses exceed int64, so an address's code is its rank in `addresses`.
        self.codes, self.addresses = codes, addresses
        self.order = np.argsort(codes)
        self.sorted = codes[self.order]

    def to_code_interval(self, interval: Interval) -> Interval:
        """Convert an `interval` of values to the corresponding interval of codes."""
        if self.addresses is None:
            return interval
        low, high = interval
        return bisect_left(self.addresses, low), bisect_right(self.addresses, high) - 1

    def find_rows(self, interval: Interval) -> RowIndices:
        """Return the indices of the rows whose value is in `interval`."""
        low, high = self.to_code_interval(interval)
        return self.order[self.sorted.searchsorted(low) : self.sorted.searchsorted(high, "right")]


def _encode_text(column: pl.Series) -> tuple[list[str], NDArray[np.uint32]]:
    """Return the distinct values of `column`, and each row's index into them."""
    text = column.cast(pl.String).fill_null("")
    values = text.unique()
    return values.to_list(), text.cast(pl.Enum(values)).to_physical().to_numpy()


def _build_index(flows: pl.DataFrame, name: str) -> _SortedIndex:
    """Index the column `name` of `flows`. A null or missing value matches no interval."""
    name = resolve_column(name, flows.columns)
    column = flows[name] if name in flows.columns else pl.repeat(None, flows.height, eager=True)
    if name.endswith(("_ip", "_mac")):
        values, value_indices = _encode_text(column)
        numbers = [*map(encode_ip_address if name.endswith("_ip") else encode_mac_address, values)]
        order = sorted(range(len(numbers)), key=numbers.__getitem__)
        return _SortedIndex(np.argsort(order)[value_indices], [numbers[index] for index in order])
    codes = parse_times(column)[0].dt.epoch("us") if name == TIMESTAMP else parse_protocols(column)
    return _SortedIndex(codes.fill_null(np.iinfo(np.int64).min).to_numpy())
