"""Detection of each input file's format, header and profile."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from iotctl.datasets import file_labels, values
from iotctl.datasets.column_names import INDEX, assign_column_names
from iotctl.datasets.dialect import HEAD_BYTES, CsvDialect, check_text_format, detect_dialect
from iotctl.datasets.encoding import UTF8, decode_text
from iotctl.datasets.inputs import ImportOptions, OpenedFile, list_imported_columns, open_parquet
from iotctl.datasets.json_reader import JsonReader, is_json_lines
from iotctl.datasets.lineage import get_dataset_name
from iotctl.datasets.profiles import Profile, detect_profile, get_equivalent_names
from iotctl.datasets.sources import InputFile
from iotctl.errors import IotctlError
from iotctl.io.compression import CorruptInputError, TruncatedInputError
from iotctl.io.formats import FileFormat, classify_header
from iotctl.table.roles import RESERVED

# The last column of IoT-23 after a conversion that splits only at tabs.
_JOINED_COLUMNS = re.compile(r"tunnel_parents\s+label\s+detailed.label")


def open_inputs(
    sources: Sequence[InputFile], options: ImportOptions, skipped_files: list[str]
) -> list[OpenedFile]:
    """Open the tables among `sources` with `options`, and give their columns consistent names.

    The names of the other sources are appended to `skipped_files`.
    """
    files = []
    for source in sources:
        file = _open_input(source, options)
        if file:
            files.append(file)
        else:
            skipped_files.append(source.name)
    if not files:
        return []
    profile = _find_common_profile(files)
    files = _add_omitted_keys(files, profile, options.reference_features)
    if options.label_from_name:
        files = _add_file_labels(files, options)
    existing_names = dict.fromkeys(options.reference_features)
    fixed_names = existing_names.keys() - RESERVED
    names_by_header: dict[tuple[str, ...], list[str]] = {}
    for header in dict.fromkeys(tuple(file.header) for file in files):
        names_by_header[header] = assign_column_names(header, profile, existing_names, fixed_names)
        existing_names |= dict.fromkeys(names_by_header[header])
    return [
        replace(
            file,
            dialect=file.dialect and replace(file.dialect, edits=profile.byte_edits),
            profile=profile,
            column_names=names_by_header[tuple(file.header)],
        )
        for file in files
    ]


def _add_omitted_keys(
    files: Sequence[OpenedFile], profile: Profile, features: Sequence[str]
) -> list[OpenedFile]:
    """Extend the header of each JSON log in `files` by the keys that it omits because of nulls.

    Those are the optional keys of `profile` that another of `files` has, or that are among
    `features` under any data set's name.
    """
    equivalents = [get_equivalent_names().get(name, name) for name in features]
    candidates = [*(name for file in files for name in file.header), *features, *equivalents]
    names = [name for name in candidates if name in profile.optional]
    return [
        replace(file, header=[*dict.fromkeys([*file.header, *names])]) if file.layout else file
        for file in files
    ]


def _add_file_labels(files: Sequence[OpenedFile], options: ImportOptions) -> list[OpenedFile]:
    """Return `files` with the classes and splits in their names, given the classes in `options`."""
    names = [file.source.name for file in files]
    classes = file_labels.assign_classes(names, options.reference_classes)
    splits = file_labels.assign_splits(names) or [""] * len(files)
    return [
        replace(file, class_name=class_name, split=split)
        for file, class_name, split in zip(files, classes, splits, strict=True)
    ]


def _find_common_profile(files: Sequence[OpenedFile]) -> Profile:
    """Return the first profile detected in `files`; raise `IotctlError` if another conflicts."""
    first, *others = [file for file in files if file.profile.name] or files[:1]
    for other in others:
        if (
            other.profile.root_name != first.profile.root_name
            or other.profile.context_reasons != first.profile.context_reasons
        ):
            raise IotctlError(
                f"{first.source.name} is {first.profile.title} and {other.source.name} is "
                f"{other.profile.title}; import them separately"
            )
    return first.profile


def _read_head(source: InputFile) -> bytes:
    """Return the first `HEAD_BYTES` of `source`."""
    with source.open() as stream:
        return stream.read(HEAD_BYTES)


def _open_input(source: InputFile, options: ImportOptions) -> OpenedFile | None:
    """Detect the format, header and profile of `source`, unless `options` override them.

    Returns None for a file that the user did not name and that appears to be documentation.
    """
    try:
        head = _read_head(source)
        if classify_header(head) == FileFormat.PARQUET:
            return _open_parquet_input(source, options)
        if options.encoding and codecs.lookup(options.encoding).name != UTF8:
            check_text_format(head, source.name)
            source = replace(source, encoding=options.encoding)
            head = _read_head(source)
        dialect = None if is_json_lines(head) else detect_dialect(head, source.name)
    except IotctlError as error:
        if source.is_explicit or isinstance(error, TruncatedInputError | CorruptInputError):
            raise
        return None
    if dialect is None:
        return _open_json_input(source, head, options)
    return _open_delimited_input(source, head, dialect, options)


def _open_parquet_input(source: InputFile, options: ImportOptions) -> OpenedFile:
    """Run `_open_input` for the Parquet table `source`."""
    with open_parquet(source) as table:
        header, has_joined_columns = _split_joined_columns(list_imported_columns(table))
        steps = tuple(replace(step, arrays={}) for step in table.recipe.steps)
    return OpenedFile(
        source,
        None,
        detect_profile(header, (), options.dataset or get_dataset_name(table.recipe)),
        header,
        recipe=replace(table.recipe, steps=steps) if steps else None,
        has_joined_columns=has_joined_columns,
    )


def _open_json_input(source: InputFile, head: bytes, options: ImportOptions) -> OpenedFile | None:
    """Run `_open_input` for `source`, a file of JSON lines that starts with `head`."""
    if not source.is_explicit and b"\n{" not in head:  # a document, such as metadata.json
        return None
    layout = JsonReader(source, options.skip_bad_rows).scan_layout(head)
    header = layout.column_names
    dataset = options.dataset or ("suricata" if layout.is_eve else None)
    return OpenedFile(source, None, detect_profile(header, (), dataset), header, layout=layout)


def _open_delimited_input(
    source: InputFile, head: bytes, dialect: CsvDialect, options: ImportOptions
) -> OpenedFile | None:
    """Run `_open_input` for `source`, a text table in `dialect` that starts with `head`."""
    # Prose with commas has no number in its first row. Only Zeek and ARFF have comments.
    has_numbers = any(value[:1].isdigit() for value in dialect.first_row[1:])
    if not (source.is_explicit or dialect.comment_prefix or has_numbers):
        return None
    header_lines = head.splitlines(keepends=True)[: dialect.data_line_index]
    decode_text(b"".join(header_lines), UTF8, source.name)  # raises an error for invalid bytes
    if options.decimal:
        dialect = replace(dialect, decimal_separator={"point": ".", "comma": ","}[options.decimal])
    names = pl.Series(dialect.header or (), dtype=pl.String).str.replace(*values.UNESCAPE_FORMULA)
    header, has_joined_columns = _split_joined_columns(names.to_list())
    profile = detect_profile(header, dialect.first_row, options.dataset)
    header = header or _generate_header(source, dialect, profile)
    return OpenedFile(source, dialect, profile, header, has_joined_columns=has_joined_columns)


def _split_joined_columns(header: list[str]) -> tuple[list[str], bool]:
    """Return `header` with IoT-23's joined last column as three, and whether it had that column."""
    if header and _JOINED_COLUMNS.fullmatch(header[-1]):
        return [*header[:-1], *header[-1].split()], True
    return header, False


def _generate_header(source: InputFile, dialect: CsvDialect, profile: Profile) -> list[str]:
    """Return column names for `source`, whose `dialect` has no header, from `profile` if known."""
    if not profile.name:
        return [f"column_{index + 1}" for index in range(dialect.column_count)]
    row = dialect.first_row
    has_index = not profile.matches_row(row) and profile.matches_row(row[1:])
    header = [INDEX, *profile.header] if has_index else profile.header
    # A copy of the data set may omit up to two trailing label columns.
    if not 0 <= len(header) - dialect.column_count <= 2:
        raise IotctlError(
            f"{source.name} has no header and {dialect.column_count} columns, but {profile.title} "
            f"has {len(header)}; add a header line"
        )
    return header[: dialect.column_count]
