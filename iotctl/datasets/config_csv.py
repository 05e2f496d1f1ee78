"""The reader of configuration CSV files: rules, class maps and power logs.

These files are small and are written by hand or saved from a spreadsheet. The reader is stricter
than the data reader, because a skipped row or column would silently change the configuration.
"""

import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from iotctl.datasets.dialect import (
    MAX_HEADER_ROWS,
    SEPARATORS,
    TextRow,
    check_text_format,
    check_text_table,
    parse_rows,
    split_lines,
)
from iotctl.datasets.encoding import BOM, decode_text
from iotctl.datasets.names import normalize_name
from iotctl.errors import IotctlError, format_list

MAX_CONFIG_BYTES = 16 << 20
COMMENT_COLUMNS = (
    *("comment", "comments", "note", "notes"),
    *("remark", "remarks", "description", "reason"),
)


class ConfigRow(NamedTuple):
    """A row's `line` number, counted from 1, and its non-empty `cells` by column name."""

    line: int
    cells: dict[str, str]


def read_config_csv(
    path: Path, columns: Mapping[str, str], encoding: str | None = None
) -> list[ConfigRow]:
    """Return the rows below the header of the file `path`.

    `columns` maps each accepted column name, normalized, to its key in `ConfigRow.cells`.
    `encoding` is the value of `--encoding`, or None for UTF-8 in a command without that flag.
    """
    lines = split_lines(_read_text(path, encoding))
    try:
        separator, header = _find_header(lines, columns, path)
        names = _resolve_header(header.fields, columns, f"{path}, line {header.start_index + 1}")
        rows = []
        for start_index, _, fields in _iter_uncommented_rows(lines, separator):
            if start_index <= header.start_index or fields == header.fields:
                continue
            location = f"{path}, line {start_index + 1}"
            _check_field_count(fields, header.fields, separator, location)
            cells = {key: field for key, field in zip(names, fields, strict=False) if key and field}
            if any("\n" in cell for cell in cells.values()):
                raise IotctlError(f"{location}: a field spans several lines; close its quote")
            if cells:
                rows.append(ConfigRow(start_index + 1, cells))
    except csv.Error as error:
        raise IotctlError(f"{path} is not a CSV file ({error})") from None
    return rows


def _read_text(path: Path, encoding: str | None) -> str:
    """Return the content of `path`, which must be at most `MAX_CONFIG_BYTES` in `encoding`."""
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise IotctlError(f"{path} exceeds the limit of {MAX_CONFIG_BYTES >> 20} MB")
    check_text_format(content, str(path))
    text = decode_text(content, encoding, str(path)).removeprefix(BOM)
    check_text_table(text, str(path))
    return text


def _iter_uncommented_rows(lines: Sequence[str], separator: str) -> Iterator[TextRow]:
    """Yield the rows of `lines`, split at `separator`, that do not start with `#`."""
    return (row for row in parse_rows(lines, separator) if not row.fields[0].startswith("#"))


def _find_header(
    lines: Sequence[str], columns: Mapping[str, str], path: Path
) -> tuple[str, TextRow]:
    """Return the separator and the first row of `lines` that has the most names from `columns`.

    Title rows may precede the header. `path` names the file in errors.
    """

    def count_known_names(row: TextRow) -> int:
        return sum(normalize_name(field) in columns for field in row.fields)

    candidates = [
        (separator, row)
        for separator in SEPARATORS
        for row in islice(_iter_uncommented_rows(lines, separator), MAX_HEADER_ROWS)
        if count_known_names(row)
    ]
    if not candidates:
        expected = format_list(dict.fromkeys(columns.values()), 20)
        raise IotctlError(f"{path} has no header; its first row must name columns: {expected}")
    return max(candidates, key=lambda pair: (count_known_names(pair[1]), -pair[1].start_index))


def _resolve_header(
    header: Sequence[str], columns: Mapping[str, str], location: str
) -> list[str | None]:
    """Return the key in `columns` for each name in `header`, or None for a comment column.

    An unknown name is an error at `location`: ignoring a misspelled column would make every rule
    match more flows.
    """
    accepted = {*columns, *COMMENT_COLUMNS}
    if unknown := [name for name in header if name and normalize_name(name) not in accepted]:
        expected = format_list([*dict.fromkeys(columns.values()), "comment"], 20)
        raise IotctlError(f"{location}: unknown column {unknown[0]!r}; use {expected}")
    names = [columns.get(normalize_name(name)) for name in header]
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise IotctlError(f"{location}: there are two {duplicates[0]} columns; remove one")
    return names


def _check_field_count(
    fields: Sequence[str], header: Sequence[str], separator: str, location: str
) -> None:
    """Raise `IotctlError` at `location` if `fields`, split at `separator`, do not fit `header`."""
    if len(fields) == 1 < len(header):
        # A footer line would be parsed as a rule without conditions, which matches every flow.
        raise IotctlError(
            f"{location}: {fields[0]!r} is the only field, and the header has {len(header)}; "
            "remove the line or add the other fields"
        )
    for index, field in enumerate(fields):
        if field and not any(header[index : index + 1]):
            raise IotctlError(
                f"{location}: the field {field!r} has no column name; "
                f"quote any field that contains {separator!r}"
            )
