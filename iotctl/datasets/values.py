"""Conversion of text columns to numbers or to normalized text."""

import math
from collections.abc import Sequence

import polars as pl

from iotctl.errors import IotctlError
from iotctl.table.roles import TEST, TRAIN, VALID
from iotctl.table.write import FORMULA_PATTERN

TEXT_NULL_VALUES = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>")
# `NULL` is the name of a port scan. The last two are CICFlowMeter's placeholders.
LABEL_NULL_VALUES = (
    *(value for value in TEXT_NULL_VALUES if value.lower() != "null"),
    *("No Label", "NeedManualLabel"),
)
# The edit that removes the apostrophe with which a CSV file keeps a formula from being evaluated.
UNESCAPE_FORMULA = ("^'" + FORMULA_PATTERN.removeprefix("^"), "$1")
NUMERIC_NULL_VALUES = (
    *("", "na", "n/a", "null", "none", "#n/a", "<na>", "-", "--", "?", "(empty)", "\\n"),
    *("∞", "-∞", "#div/0!", "#num!", "#name?", "\u2013", "\u2014"),
)
_IPV4_PATTERN = r"^\d{1,3}(\.\d{1,3}){3}$"

_NUMBER_PATTERN = r"^[-+\u2212]?(?:0x[0-9a-f]+|[\d.,'\s]*\d\.?(?:e[-+]?\d+)?|inf|infinity|nan)$"
_BOOLEANS = {"true": "1", "false": "0"}
# A float64 represents every integer up to this value exactly.
_MAX_EXACT_INTEGER = 2**53


def _build_grouped_pattern(thousands_separators: str, decimal: str) -> str:
    """Return a regex for numbers with one of `thousands_separators` and optionally `decimal`."""
    return rf"^[-+]?[1-9]\d{{0,2}}(?:[{thousands_separators}]\d{{3}})+(?:[{decimal}]\d+)?$"


def detect_decimal_separator(values: pl.Series) -> str | None:
    """Return the decimal separator that most unambiguous `values` use, or None.

    For example, `1,5` is unambiguous and `1,500` is not.
    """
    evidence_counts = {}
    for separator, other in ((".", ","), (",", ".")):
        has_fraction = values.str.contains(rf"^[-+]?\d*[{separator}]\d+(?:[eE][-+]?\d+)?$")
        may_be_thousands = values.str.contains(_build_grouped_pattern(separator, other))
        has_both_separators = values.str.contains(_build_grouped_pattern(other, separator))
        has_both_separators &= values.str.contains(separator, literal=True)
        is_evidence = (has_fraction & ~may_be_thousands) | has_both_separators
        evidence_counts[separator] = int(is_evidence.sum())
    if not any(evidence_counts.values()):
        return None
    return max(evidence_counts, key=evidence_counts.__getitem__)


def parse_numbers(
    text: pl.Series, decimal_separator: str | None, null_values: Sequence[str]
) -> pl.Series | str:
    """Parse `text` as integers or floats, given its `decimal_separator` and extra `null_values`.

    If a value is not a number, that value is returned instead of a series.
    """
    numbers = text.cast(pl.Float64, strict=False)
    unparsed = text.filter(numbers.is_null()).drop_nulls()
    if decimal_separator != "," and not null_values and unparsed.is_empty():
        return _downcast_numbers(text, numbers)
    # The first few values identify most text columns, which avoids the scan of all values.
    for candidates in (unparsed.head(8), unparsed.unique(maintain_order=True)):
        normalized = candidates.str.strip_chars().str.to_lowercase()
        is_keyword = normalized.is_in(
            [*NUMERIC_NULL_VALUES, *_BOOLEANS, *map(str.lower, null_values)]
        )
        is_number = normalized.str.contains(_NUMBER_PATTERN)
        if (non_numeric := candidates.filter(~is_keyword & ~is_number).first()) is not None:
            return str(non_numeric)
    distinct = text.unique(maintain_order=True).drop_nulls()
    canonical = _normalize_numbers(distinct, decimal_separator, null_values)
    if (non_numeric := distinct.filter(_is_non_numeric(canonical)).first()) is not None:
        return str(non_numeric)
    numbers = _downcast_numbers(canonical, canonical.cast(pl.Float64))
    return text.replace_strict(distinct, numbers, default=None).cast(numbers.dtype)


def _is_non_numeric(text: pl.Series) -> pl.Series:
    """Return, for each value of `text`, whether it is present and does not parse as a float."""
    return text.is_not_null() & text.cast(pl.Float64, strict=False).is_null()


def _downcast_numbers(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """Return `numbers`, which were parsed from `text`, as `Null`, `Int64` or `Float64`."""
    numbers = nullify_non_finite(numbers)
    if numbers.null_count() == len(numbers):
        return numbers.cast(pl.Null)
    integers = text.cast(pl.Int64, strict=False)
    return integers if integers.null_count() == numbers.null_count() else numbers


def _normalize_numbers(
    column: pl.Series, decimal_separator: str | None, null_values: Sequence[str]
) -> pl.Series:
    """Rewrite `column` in the syntax that polars parses, with `null_values` as null.

    This converts booleans, hexadecimals, thousands separators and the `decimal_separator`, which
    is detected from `column` if it is None.
    """
    text = column.str.strip_chars().str.to_lowercase().replace(_BOOLEANS)
    text = text.set(text.is_in([*NUMERIC_NULL_VALUES, *map(str.lower, null_values)]), None)
    text = text.str.replace("\u2212", "-", literal=True)
    from_hex = text.str.extract(r"^0x(.+)").str.to_integer(base=16, strict=False)
    text = from_hex.cast(pl.String).fill_null(text)
    if decimal_separator is None and text.str.contains(",", literal=True).any():
        decimal_separator = detect_decimal_separator(text)
        if decimal_separator is None and (
            ambiguous := text.filter(text.str.contains(_build_grouped_pattern(",", "."))).first()
        ):
            raise IotctlError(
                f"the comma in {ambiguous!r} (column {column.name}) may separate decimals or "
                "thousands; give --decimal comma or --decimal point"
            )
    decimal_separator = decimal_separator or "."
    thousands = r"'\s" + ("." if decimal_separator == "," else ",")
    grouped = text.str.contains(_build_grouped_pattern(thousands, decimal_separator))
    grouped &= ~text.str.contains(_IPV4_PATTERN)
    # In a column that also contains an ungrouped 8080, the value 80,443 is a list.
    if grouped.any() and not text.str.contains(r"^[-+]?\d{4}").any():
        text = text.str.replace_all(f"[{thousands}]", "").zip_with(grouped, text)
    return text.str.replace(",", ".", literal=True) if decimal_separator == "," else text


def nullify_non_finite(numbers: pl.Series) -> pl.Series:
    """Return `numbers` with infinities and NaN replaced by null."""
    if not numbers.dtype.is_float() or math.isfinite(numbers.sum()):
        return numbers
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def downcast_to_integer(numbers: pl.Series) -> pl.Series:
    """Return `numbers` as `Int64` if that loses nothing, else unchanged."""
    if (
        numbers.dtype.is_float()
        and ((numbers == numbers.floor()) & (numbers.abs() < _MAX_EXACT_INTEGER)).all()
    ):
        return numbers.cast(pl.Int64)
    return numbers


def normalize_text(
    column: pl.Series, null_values: Sequence[str], edits: Sequence[Sequence[str]] = ()
) -> pl.Series:
    """Return `column` as stripped text, with `null_values` as null and `0.0` as `0`.

    `edits` holds pairs of a regex and its replacement.
    """
    if column.dtype.is_nested():
        raise IotctlError(
            f"column {column.name.removeprefix('source_')} has the type "
            f"{column.dtype.base_type()}; it must hold one text or number in each row"
        )
    text = nullify_non_finite(column).cast(pl.String)
    distinct = text.unique().drop_nulls()
    normalized = distinct.str.strip_chars().str.replace(r"^(-?\d+)[.,]0+$", "$1")
    for pattern, replacement in edits:
        normalized = normalized.str.replace_all(pattern, replacement)
    normalized = normalized.set(normalized.is_in(["", *null_values]), None)
    changed = normalized.ne_missing(distinct)
    return (
        text.replace(distinct.filter(changed), normalized.filter(changed))
        if changed.any()
        else text
    )


def normalize_labels(
    column: pl.Series, null_values: Sequence[str] = (), edits: Sequence[Sequence[str]] = ()
) -> pl.Series:
    """Return `normalize_text` for a `column` of classes, with `LABEL_NULL_VALUES` as null too."""
    return normalize_text(column, [*null_values, *LABEL_NULL_VALUES], edits)


def normalize_split_names(column: pl.Series) -> pl.Series:
    """Return `column` in lower case, with aliases such as `val` replaced by the split names."""
    aliases = {"training": TRAIN, "val": VALID, "validation": VALID, "testing": TEST}
    return column.str.to_lowercase().replace(aliases)


def find_supertype(left: pl.DataType, right: pl.DataType) -> pl.DataType:
    """Return a dtype that holds the values of both `left` and `right`."""
    if left == right or right == pl.Null:
        return left
    if left == pl.Null:
        return right
    if left.is_integer() and right.is_integer():
        return pl.Int64()
    return pl.Float64() if left.is_numeric() and right.is_numeric() else pl.String()
