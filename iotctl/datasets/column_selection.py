"""Selection of the label column, the time column, and the columns that options name."""

from collections import Counter
from collections.abc import Iterator, Sequence

import polars as pl

from iotctl.datasets import values
from iotctl.datasets.column_names import (
    SOURCE_PREFIX,
    find_label_column,
    find_time_column,
    get_canonical_name,
)
from iotctl.datasets.inputs import ImportOptions, OpenedFile
from iotctl.datasets.label_siblings import LabelSiblings, find_label_siblings
from iotctl.datasets.names import match_names, normalize_name, resolve_name
from iotctl.datasets.profiles import FREE_TEXT
from iotctl.datasets.schema import SOURCE_SPLIT, ReadOptions
from iotctl.errors import IotctlError
from iotctl.table.roles import CAPTURE, LABEL

TEXT_COLUMNS = (
    *("src_ip", "dst_ip", "src_mac", "dst_mac", "outer_src_ip", "outer_dst_ip"),
    *(CAPTURE, SOURCE_SPLIT),
)


def resolve_column(name: str, files: Sequence[OpenedFile], flag: str) -> str:
    """Return the canonical name of the column of `files` that the option `flag` selects.

    `name` is the column's name in a file or in the table, or its number, counted from 1.
    """
    canonical_names = {column: column for file in files for column in file.column_names}
    for file in files:
        canonical_names |= zip(map(str.strip, file.header), file.column_names, strict=True)
    if not match_names(name, canonical_names):
        if name.isdecimal() and 0 < int(name) <= len(files[0].column_names):
            return files[0].column_names[int(name) - 1]
        if (canonical := get_canonical_name(name, files[0].profile)) in canonical_names.values():
            return canonical
    return canonical_names[resolve_name(name, canonical_names, flag, "column")[0]]


def build_read_options(files: Sequence[OpenedFile], options: ImportOptions) -> ReadOptions:
    """Select the label, time and text columns from the headers of `files` and from `options`."""
    profile = files[0].profile
    names = list(dict.fromkeys(name for file in files for name in file.column_names))
    label = _select_label_column(files, names, options)
    if siblings := _find_siblings(files, label, options):
        label = siblings.label_column
    for file in files:
        if label and label not in file.column_names:
            raise IotctlError(
                f"{file.source.name} has no column {label.removeprefix(SOURCE_PREFIX)}, which "
                "other files have; import it separately, or give --label-from-name"
            )
    free_text = set(profile.context.get(FREE_TEXT, ())) - set(options.reference_features)
    text_columns = frozenset([*TEXT_COLUMNS, *free_text, *options.text_columns])
    return ReadOptions(
        profile,
        options,
        names,
        label,
        find_time_column([name for name in names if name != label], profile),
        text_columns,
        has_multiple_files=len(files) > 1,
        has_file_splits=bool(files[0].split) and SOURCE_SPLIT not in names,
        siblings=siblings,
    )


def _find_siblings(
    files: Sequence[OpenedFile], label: str | None, options: ImportOptions
) -> LabelSiblings | None:
    """Run `find_label_siblings` on `files`, where `options` select the column `label` so far."""
    if options.label_from_name or (not options.label and all(file.recipe for file in files)):
        return None

    def read_columns(names: list[str]) -> Iterator[pl.DataFrame]:
        for file in files:
            for frame in file.iter_frames({}, options.skip_bad_rows, Counter()):
                texts = [frame[name] for name in names]
                yield pl.DataFrame(texts).with_columns(
                    pl.col(pl.String).str.replace(*values.UNESCAPE_FORMULA)
                )

    names = [name for name in files[0].column_names if all(name in f.column_names for f in files)]
    is_label_fixed = bool(label and (options.label or options.reference_params.get("label")))
    return find_label_siblings(names, read_columns, files[0].profile, label, is_label_fixed)


def _select_label_column(
    files: Sequence[OpenedFile], names: Sequence[str], options: ImportOptions
) -> str | None:
    """Return the label column among `names`, the columns of `files`, according to `options`."""
    if options.label:
        return resolve_column(options.label, files, "--label")
    if options.label_from_name:
        return None
    profile = files[0].profile
    if "label" in options.reference_params or all(file.recipe for file in files):
        previous_label = get_canonical_name(options.reference_params.get("label") or LABEL, profile)
        if previous_label in names:
            return previous_label
    common_names = [name for name in names if all(name in file.column_names for file in files)]
    if label := find_label_column(common_names, profile) or find_label_column(names, profile):
        return label
    # A copy of a known data set may have renamed its label column; accept a unique similar name.
    similar_names = [
        name
        for name in names
        if any(word in normalize_name(name) for word in ("label", "class", "attack"))
    ]
    return similar_names[0] if profile.name and len(similar_names) == 1 else None
