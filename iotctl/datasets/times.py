"""Parsing of dates and times in common formats. A time without a zone is UTC."""

import re
from dataclasses import astuple, dataclass

import polars as pl

TIME_DTYPE = pl.Datetime("us", "UTC")
DAY_FIRST, MONTH_FIRST = 0, 1  # indices into the result of `parse_times`
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# 1990 to 2100. Smaller numbers are more likely offsets, codes or a spreadsheet's day counts.
EPOCH_SECONDS_RANGE = (631_152_000, 4_102_444_800)

_TIME_PATTERN = r"""(?x)^
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?
    (?<first>[0-9]{1,4}|[a-z]{3,9}) (?:st|nd|rd|th)? (?<separator>[-/.\s])\s*
    (?<second>[0-9]{1,2}|[a-z]{3,9}) (?:st|nd|rd|th)? [-/.,\s]+
    (?<third>[0-9]{1,4})
    (?: (?:t|,?\s+) (?<hour>[0-9]{1,2}) : (?<minute>[0-9]{2})
        (?: : (?<seconds>[0-9]{2} (?:[.,][0-9]+)?) )?
        \s* (?: (?<meridiem>[ap]) \.?m\.? )?
        \s* (?:z|utc|gmt)? (?: (?<sign>[+-]) (?<hours>[0-9]{2}) :? (?<minutes>[0-9]{2})? )?
    )?$"""
_ISO_FORMATS = ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f%#z")


def parse_times(values: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Parse `values` as day-first and as month-first times, with null for invalid values.

    The two results differ only for formats such as 03/04/2024.
    """
    if values.dtype in (pl.Datetime, pl.Date):
        times = values.cast(TIME_DTYPE)
    elif values.dtype != pl.String:
        times = _parse_epoch(values)
    elif (iso := _parse_iso(values)) is not None:
        times = iso
    else:
        distinct = values.unique().drop_nulls()
        day_first, month_first = (
            values.replace_strict(distinct, parsed, default=None, return_dtype=TIME_DTYPE).cast(
                TIME_DTYPE
            )
            for parsed in _parse_text(distinct)
        )
        return day_first, month_first
    return times, times


def get_resolution_us(text: str) -> int:
    """Return the duration of the last unit in the time `text`; a Unix time has the minimum, 1."""
    if re.fullmatch(r"[\d.,]+(e\+?\d+)?", text, re.IGNORECASE) and text.count(".") < 2:
        return 1
    if not (clock := re.search(r"\d:\d\d(?P<seconds>:\d\d(?:[.,](?P<fraction>\d+))?)?", text)):
        return 86_400_000_000
    fraction_length = min(len(clock["fraction"] or ""), 6)
    return 1_000_000 // int(10**fraction_length) if clock["seconds"] else 60_000_000


@dataclass(frozen=True)
class DateOrderEvidence:
    """The date orders that a column's values exclude, and whether the order changes any time."""

    excludes_day_first: bool = False
    excludes_month_first: bool = False
    is_order_dependent: bool = False

    @staticmethod
    def from_values(values: pl.Series, date_convention: str | None) -> DateOrderEvidence:
        """Return the evidence in `values`. `date_convention` is a profile's `dates` entry."""
        lacks_am_pm = date_convention == "no-am-pm" and values.dtype == pl.String
        if lacks_am_pm and values.str.contains(r"^\d\d?/\d\d?/\d+ [\d:]+$").any():
            return DateOrderEvidence(True, True)
        day_first, month_first = parse_times(values)
        return DateOrderEvidence(
            day_first.count() < values.count(),
            month_first.count() < values.count(),
            not date_convention and not day_first.equals(month_first),
        )

    def __or__(self, other: DateOrderEvidence) -> DateOrderEvidence:
        """Return the combined evidence of this batch and `other`."""
        return DateOrderEvidence(*map(max, astuple(self), astuple(other), strict=True))

    @property
    def is_ambiguous(self) -> bool:
        """Whether both orders are valid and give different times."""
        return self == DateOrderEvidence(is_order_dependent=True)

    @property
    def date_order(self) -> int | None:
        """`DAY_FIRST` or `MONTH_FIRST`; None if the column is ambiguous or invalid in both."""
        if self.is_ambiguous or (self.excludes_day_first and self.excludes_month_first):
            return None
        return MONTH_FIRST if self.excludes_day_first else DAY_FIRST


def _parse_epoch(values: pl.Series) -> pl.Series:
    """Parse `values` as Unix times in s, ms, us or ns, whose plausible ranges are disjoint."""
    if not values.dtype.is_numeric():
        return pl.Series(values.name, [None] * len(values), TIME_DTYPE)
    number = pl.first().cast(pl.Float64)
    units = [
        pl.when((number / per_second).is_between(*EPOCH_SECONDS_RANGE)).then(
            number * (1e6 / per_second)
        )
        for per_second in (1, 1e3, 1e6, 1e9)
    ]
    microseconds = pl.coalesce(units).round().cast(pl.Int64)
    return values.to_frame().select(microseconds.cast(TIME_DTYPE)).to_series()


def _parse_iso(values: pl.Series) -> pl.Series | None:
    """Parse `values` if all have one ISO 8601 format, ten times as fast as `_parse_text`."""
    if not values.str.contains(r"^[0-9]{4}-").all():
        return None
    for time_format in _ISO_FORMATS:
        times = values.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
        if times.null_count() == values.null_count():
            return times.cast(TIME_DTYPE)
    return None


def _parse_text(values: pl.Series) -> list[pl.Series]:
    """Parse `values` in any supported format; return the day-first and month-first results."""
    text = values.str.strip_chars().str.to_lowercase()
    parts = text.str.extract_groups(_TIME_PATTERN).struct.unnest()
    epoch = _parse_epoch(text.str.replace(",", ".").cast(pl.Float64, strict=False))
    return [
        parts.select(_build_time_expression(day_first)).to_series().fill_null(epoch)
        for day_first in (True, False)
    ]


def _build_time_expression(day_first: bool) -> pl.Expr:
    """Return an expression that builds a time from the groups of `_TIME_PATTERN`.

    `day_first` selects the order of dates such as 03/04/2024.
    """

    def parse_number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64, strict=False)

    def parse_month_name(name: str) -> pl.Expr:
        return pl.col(name).str.head(3).replace_strict(MONTHS, range(1, 13), default=None)

    first, second, third = map(parse_number, ("first", "second", "third"))
    year_first = first > 999
    # 10.03.2023 and 10 Mar 2023 are always day-first; Mar 10, 2023 is always month-first.
    starts_with_day = first.is_not_null() & (
        second.is_null() | (pl.col("separator") == ".") | day_first
    )
    year = pl.when(year_first).then(first).when(third < 100).then(third + 2000).otherwise(third)
    month = pl.coalesce(
        parse_month_name("first"),
        parse_month_name("second"),
        pl.when(year_first | starts_with_day).then(second).otherwise(first),
    )
    day = pl.when(year_first).then(third).when(starts_with_day).then(first).otherwise(second)
    date = pl.format("{}-{}-{}", year, month, day).str.to_date("%Y-%m-%d", strict=False)

    hour, minute = parse_number("hour").fill_null(0), parse_number("minute").fill_null(0)
    seconds = pl.col("seconds").str.replace(",", ".").cast(pl.Float64).fill_null(0)
    is_valid_time = (hour < 24) & (minute < 60) & (seconds < 61)
    hour = (hour % 12 + 12 * (pl.col("meridiem") == "p")).fill_null(hour)
    zone = parse_number("hours").fill_null(0) * 60 + parse_number("minutes").fill_null(0)
    minutes = hour * 60 + minute - pl.when(pl.col("sign") == "-").then(-zone).otherwise(zone)
    since_midnight = minutes * 60_000_000 + (seconds * 1e6).round().cast(pl.Int64)
    return pl.when(is_valid_time).then(
        (date.cast(TIME_DTYPE).dt.epoch("us") + since_midnight).cast(TIME_DTYPE)
    )
