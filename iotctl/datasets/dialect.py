"""Detection of a text table's dialect (separator, quoting, header) from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import polars as pl

from iotctl.datasets.values import NUMERIC_NULL_VALUES, detect_decimal_separator
from iotctl.errors import IotctlError
from iotctl.io.formats import FileFormat, classify_header

SEPARATORS = ",;\t|"
HEAD_BYTES = 256 << 10
MAX_HEADER_ROWS = 60
MAX_SEPARATOR_LINES = 99
MIN_ROWS_FOR_UNITS = 3
MAX_COLUMNS = 10_000
MAX_ROW_BYTES = 16 << 20
# IoT-23 appends its label columns to Zeek's rows with three spaces in place of a tab.
IOT23_LABEL_SEPARATOR = "   "

_NUMBER = re.compile(r"[-+]?([\d.,]*\d\.?(e[-+]?\d+)?|inf|infinity|nan|0x[0-9a-f]+)", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""\s*@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))""", re.IGNORECASE)
_ADVICE_BY_FORMAT = {
    FileFormat.CAPTURE: "read it with iotctl extract",
    FileFormat.PARQUET: "save it as CSV",
    FileFormat.ZIP: "extract it first",
    FileFormat.ARCHIVE: "extract it first",
    FileFormat.LFS_POINTER: "fetch the file with git lfs pull",
}
# The start of an .xls file, and the first archive members of .xlsx and .ods files.
_SPREADSHEET = re.compile(
    rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetype)", re.DOTALL
)
_TAR_ARCHIVE = re.compile(rb".{257}ustar(\x00|  \x00)", re.DOTALL)
_MESSAGE_BY_PREFIXES = {
    ("{", "[{", "[\n", "[\r"): "is a JSON document; convert it to CSV",
    ("<!DOCTYPE", "<!doctype", "<html"): "is a web page; download the file again",
}

# The csv module has only this process-wide limit, so it is raised and never lowered.
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


@dataclass(frozen=True)
class CsvDialect:
    """The syntax of one text table.

    Attributes:
        header: The column names, or None if the file has none.
        column_count: The number of fields in a row.
        data_line_index: The index of the first line after the header.
        separator: The field separator.
        quote: The quote character, or None if fields are never quoted.
        comment_prefix: The character that starts a comment line.
        null_values: The format's own notations for a missing value.
        decimal_separator: `.` or `,`, or None if the first lines do not determine it.
        tab_alias: A string that is replaced by a tab before parsing.
        edits: A profile's patterns and replacements, for a block that does not parse otherwise.
        has_cr_line_ends: Whether lines end in a carriage return alone.
        title_row_count: The number of non-blank rows above the table.
        first_row: The fields of the first data row of a delimited file.
    """

    header: Sequence[str] | None
    column_count: int
    data_line_index: int
    separator: str = ","
    quote: str | None = '"'
    comment_prefix: str | None = None
    null_values: Sequence[str] = ()
    decimal_separator: str | None = "."
    tab_alias: str | None = None
    edits: Sequence[Sequence[str]] = ()
    has_cr_line_ends: bool = False
    title_row_count: int = 0
    first_row: Sequence[str] = ()


class TextRow(NamedTuple):
    """The `fields` of the row that occupies `lines[start_index:end_index]`."""

    start_index: int
    end_index: int
    fields: list[str]


def detect_dialect(head: bytes, file_name: str) -> CsvDialect:
    """Return the dialect of the file `file_name`, given its first `HEAD_BYTES` as `head`."""
    check_text_format(head, file_name)
    text = head.decode("utf-8-sig", "replace")  # the reader reports invalid bytes by line
    check_text_table(text, file_name)
    lines = split_lines(text)
    if len(head) >= HEAD_BYTES and len(lines) > 1:
        lines.pop()  # the last line may be incomplete
    if not any(line.strip() for line in lines):
        raise IotctlError(f"{file_name} is empty")
    dialect = (
        _detect_zeek(lines) or _detect_arff(lines, file_name) or _detect_delimited(lines, file_name)
    )
    if dialect.column_count > MAX_COLUMNS:
        raise IotctlError(
            f"{file_name} has {dialect.column_count:,} columns; the limit is {MAX_COLUMNS:,}"
        )
    return replace(dialect, has_cr_line_ends=head.count(b"\r") > 2 * head.count(b"\n"))


def check_text_format(head: bytes, file_name: str) -> None:
    """Raise `IotctlError` if `head`, the start of the file `file_name`, is of a binary format."""
    if _SPREADSHEET.match(head):
        raise IotctlError(f"{file_name} is a spreadsheet; save it as CSV")
    if _TAR_ARCHIVE.match(head):
        raise IotctlError(f"{file_name} is a tar archive; extract it first")
    if (file_format := classify_header(head)) in _ADVICE_BY_FORMAT:
        raise IotctlError(f"{file_name} is {file_format.value}; {_ADVICE_BY_FORMAT[file_format]}")


def check_text_table(text: str, file_name: str) -> None:
    """Raise `IotctlError` if `text`, the start of the file `file_name`, is not a text table."""
    for prefixes, message in _MESSAGE_BY_PREFIXES.items():
        if text.startswith(prefixes):
            raise IotctlError(f"{file_name} {message}")
    if "\0" in text[:4096]:
        raise IotctlError(
            f"{file_name}, line {text.count('\n', 0, text.index('\0')) + 1}: the file contains "
            "binary data; if it is UTF-16 text, give --encoding utf-16"
        )


def split_lines(text: str) -> list[str]:
    """Split `text` after each LF, CRLF or CR, and convert these line ends to LF."""
    return io.StringIO(text, None).readlines()


def parse_rows(
    lines: Iterable[str], separator: str, max_rows: int | None = None
) -> Iterator[TextRow]:
    """Yield the non-blank rows among the first `max_rows` of `lines`, split at `separator`.

    Fields are stripped of padding. A quoted field may span lines.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start_index = 0
    for row in islice(reader, max_rows):
        if any(fields := [field.strip() for field in row]):
            yield TextRow(start_index, reader.line_num, fields)
        start_index = reader.line_num


def _detect_zeek(lines: Sequence[str]) -> CsvDialect | None:
    """Return the dialect of `lines` if they start a Zeek log, else None."""
    for index, line in enumerate(lines[:MAX_HEADER_ROWS]):
        if line.startswith("#fields\t"):
            header = line.strip().replace(IOT23_LABEL_SEPARATOR, "\t").split("\t")[1:]
            has_types_line = "".join(lines[index + 1 : index + 2]).startswith("#types")
            return CsvDialect(
                header,
                len(header),
                index + 1 + has_types_line,
                separator="\t",
                quote=None,
                comment_prefix="#",
                null_values=("-", "(empty)"),
                tab_alias=IOT23_LABEL_SEPARATOR if IOT23_LABEL_SEPARATOR in line else None,
            )
    return None


def _detect_arff(lines: Sequence[str], file_name: str) -> CsvDialect | None:
    """Return the dialect of `lines`, the start of `file_name`, if they are ARFF, else None."""
    first_line = next((line for line in lines if line.strip() and not line.startswith("%")), "")
    if not first_line.lstrip().lower().startswith("@relation"):
        return None
    header = []
    for index, line in enumerate(lines):
        if attribute := _ATTRIBUTE.match(line):
            header.append("".join(attribute.groups("")))
        elif line.strip().lower() == "@data" and header:
            data = "".join(row for row in lines[index + 1 :] if not row.startswith("%"))
            if data.lstrip().startswith("{"):
                raise IotctlError(f"{file_name} is sparse ARFF; save it as dense ARFF")
            quote = '"' if data.count('"') > data.count("'") else "'"
            return CsvDialect(
                header, len(header), index + 1, quote=quote, comment_prefix="%", null_values=("?",)
            )
    raise IotctlError(
        f"{file_name} is ARFF without @attribute and @data lines in its first {HEAD_BYTES >> 10} KB"
    )


def _detect_delimited(lines: Sequence[str], file_name: str) -> CsvDialect:
    """Return the dialect of `lines`, the start of the CSV or TSV file `file_name`."""
    separator, rows = _detect_separator(lines)
    column_count, _ = _find_dominant_width(rows)
    if column_count < 2:
        raise IotctlError(
            f"{file_name} has no columns separated by commas, semicolons, tabs or vertical bars"
        )
    title_row_count = _count_title_rows(rows, column_count)
    start_index, end_index, first_row = rows[title_row_count]
    later_rows = [row.fields for row in rows[title_row_count + 1 :]]
    dialect = CsvDialect(
        None,
        column_count,
        start_index,
        separator,
        decimal_separator=_infer_decimal_separator(later_rows, separator),
        title_row_count=title_row_count,
        first_row=first_row,
    )
    if not _is_header(first_row, later_rows):
        return dialect
    if _starts_with_units(first_row, later_rows):
        raise IotctlError(
            f"{file_name}, line {rows[title_row_count + 1].start_index + 1}: the row has text in "
            "numeric columns; if it holds units or a second header, delete it"
        )
    header = first_row
    if len(header) == column_count - 1:
        # Either each data row starts with R's unnamed row name, or it ends in a separator.
        header = ["", *header] if any(row[-1] for row in later_rows) else [*header, ""]
    elif not any(header[column_count:]):
        header = header[:column_count]
    return replace(
        dialect,
        header=None if _is_index_sequence(header) else header,
        column_count=len(header),
        data_line_index=end_index,
        first_row=later_rows[0] if later_rows else (),
    )


def _detect_separator(lines: Sequence[str]) -> tuple[str, list[TextRow]]:
    """Return the separator that splits the most `lines` into equal field counts, and the rows."""
    rows_by_separator = {
        separator: list(parse_rows(lines, separator, MAX_HEADER_ROWS))
        for separator in SEPARATORS
        if any(separator in line for line in lines[:MAX_SEPARATOR_LINES])
    }

    def score_separator(separator: str) -> tuple[int, bool, int]:
        width, row_count = _find_dominant_width(rows_by_separator[separator])
        # The comma loses a tie, because decimal commas can be as regular as the separators.
        return row_count * (width > 1), separator != ",", width

    separator = max(rows_by_separator, key=score_separator, default=",")
    return separator, rows_by_separator.get(separator, [])


def _infer_decimal_separator(rows: Sequence[Sequence[str]], separator: str) -> str | None:
    """Return the decimal separator of `rows`, which were split at `separator`, or None."""
    fields = [field for row in rows for field in row if "," in field or "." in field]
    if detected := detect_decimal_separator(pl.Series(fields[:2000], dtype=pl.String)):
        return detected
    # Spreadsheets separate with semicolons in the locales that have a decimal comma.
    has_comma_number = any(re.fullmatch(r"-?\d+,\d+", field) for field in fields)
    return "," if separator == ";" and has_comma_number else None


def _find_dominant_width(rows: Sequence[TextRow]) -> tuple[int, int]:
    """Return the field count that accounts for the most fields in `rows`, and its row count."""
    row_counts = Counter(len(row.fields) for row in rows)
    width = max(row_counts, key=lambda width: (width > 1) * width * row_counts[width], default=0)
    return width, row_counts[width]


def _count_title_rows(rows: Sequence[TextRow], column_count: int) -> int:
    """Return how many `rows` precede the table, which has `column_count` columns.

    A title row has few non-empty fields, or a different field count from a header below it.
    """
    value_counts = [sum(map(bool, row.fields)) for row in rows]
    dense_indices = [i for i, count in enumerate(value_counts) if count > max(value_counts) / 2]
    for index in dense_indices:
        fields = rows[index].fields
        if len(fields) == column_count and not fields[0].startswith("# "):
            later_rows = [row.fields for row in rows[index + 1 :]]
            return index if _is_header(fields, later_rows) else dense_indices[0]
    return dense_indices[0]


def _is_index_sequence(fields: Sequence[str]) -> bool:
    """Return whether `fields` are 0, 1, 2 and so on, the header of unnamed pandas columns."""
    names = [field for field in fields if field]
    return len(names) > 2 and names == [str(index) for index in range(len(names))]


def _is_header(fields: Sequence[str], later_rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `fields` are the column names of `later_rows`.

    A header has no numbers, or is an index sequence, or has text above a numeric column.
    """
    if _is_index_sequence(fields) or not any(_NUMBER.fullmatch(field) for field in fields):
        return True
    if _is_index_sequence(fields[:-1]) and not any(fields[-1] in row for row in later_rows):
        return True
    return bool(_find_text_above_numbers(fields, later_rows))


def _starts_with_units(header: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the first of `rows`, below `header`, has units instead of values."""
    if len(rows) < MIN_ROWS_FOR_UNITS or any(map(_NUMBER.fullmatch, rows[0])):
        return False
    texts = _find_text_above_numbers(rows[0], rows[1:])
    units = texts - {name.lower() for name in header} - {"true", "false"}
    # In a row that has other values, one repeated text may be a null value for `--missing`.
    return len(units) > 1 or {field.lower() for field in rows[0]} <= {*units, "", "-"}


def _find_text_above_numbers(fields: Sequence[str], rows: Sequence[Sequence[str]]) -> set[str]:
    """Return, in lower case, the non-numeric `fields` whose column in `rows` has only numbers."""
    return {
        field.lower()
        for field, *column in zip(fields, *rows, strict=False)
        if column and not _NUMBER.fullmatch(field) and all(map(_NUMBER.fullmatch, column))
    } - set(NUMERIC_NULL_VALUES)
