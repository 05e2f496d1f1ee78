"""IP protocol names and their numbers."""

from collections.abc import Collection

import polars as pl

from iotctl.capture.protocols import ICMPV6, PROTOCOL_NAMES
from iotctl.datasets.names import normalize_name

# The normalized names of columns that hold the IP protocol, in order of preference.
PROTOCOL_COLUMNS = ("protocol", "proto", "protocoltype", "ipproto", "ipprotocol")
PROTOCOL_NUMBERS = {
    **{name.lower(): number for number, name in PROTOCOL_NAMES.items()},
    "icmpv6": ICMPV6,
    "icmp6": ICMPV6,
}


def find_protocol_column(names: Collection[str]) -> str | None:
    """Return the one of `names` that matches the earliest of `PROTOCOL_COLUMNS`, or None."""
    name_by_key = {normalize_name(name): name for name in reversed(list(names))}
    return next((name_by_key[key] for key in PROTOCOL_COLUMNS if key in name_by_key), None)


def parse_protocols(values: pl.Series) -> pl.Series:
    """Convert `values`, which are protocol names or numbers, to numbers; null if unknown."""
    if values.dtype != pl.String:
        return values.cast(pl.Int64, strict=False)
    numbers = values.str.to_lowercase().replace_strict(
        PROTOCOL_NUMBERS, default=None, return_dtype=pl.Int64
    )
    return numbers.cast(pl.Int64).fill_null(values.cast(pl.Int64, strict=False))
