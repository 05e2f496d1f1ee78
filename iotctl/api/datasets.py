"""Import data-set files, and set or remap the classes of a table."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack, get_args, overload

from iotctl.api.tables import TableSource, create_output, read_table
from iotctl.api.validation import (
    DEFAULT_SEED,
    PathLike,
    check_choice,
    check_encoding,
    check_range,
    check_seed,
    to_paths,
    to_strings,
)
from iotctl.errors import UsageError
from iotctl.io.guard import to_path
from iotctl.workers import Workers

if TYPE_CHECKING:
    from iotctl.table.output import Output
    from iotctl.table.table import Table

DecimalSeparator = Literal["point", "comma"]


class ImportKeywords(TypedDict, total=False):
    """The keywords of `import_dataset` other than `output`, for its overloads."""

    dataset: str | None
    label: str | None
    label_from_name: bool
    feature: str | Sequence[str] | None
    context: str | Sequence[str] | None
    missing: str | Sequence[str] | None
    decimal: DecimalSeparator | None
    encoding: str | None
    skip_bad_rows: bool
    drop_duplicates: bool
    sample: int | None
    seed: int
    jobs: int
    scheduler: str | None


@overload
def import_dataset(
    paths: PathLike | Sequence[PathLike], *, output: None = None, **options: Unpack[ImportKeywords]
) -> Table: ...
@overload
def import_dataset(
    paths: PathLike | Sequence[PathLike],
    *,
    output: PathLike | Output,
    **options: Unpack[ImportKeywords],
) -> None: ...
def import_dataset(
    paths: PathLike | Sequence[PathLike],
    *,
    dataset: str | None = None,
    label: str | None = None,
    label_from_name: bool = False,
    feature: str | Sequence[str] | None = None,
    context: str | Sequence[str] | None = None,
    missing: str | Sequence[str] | None = None,
    decimal: DecimalSeparator | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    drop_duplicates: bool = False,
    sample: int | None = None,
    seed: int = DEFAULT_SEED,
    jobs: int = 1,
    scheduler: str | None = None,
    output: PathLike | Output | None = None,
) -> Table | None:
    """Read CSV, TSV, ARFF, Zeek, JSON lines or Parquet as one table, and infer column roles.

    Row counters, addresses, ports, times and columns that duplicate the label become context,
    which models do not read. A summary is logged at the INFO level.

    Args:
        paths: Files, zip archives or directories. Files may be compressed.
        dataset: The name of a profile, or `none`. Default: detected from the header.
        label: The name or number of the class column.
        label_from_name: Label each file's rows with the class in its name, and keep a split
            that the names give.
        feature: Columns that are features regardless of their inferred role.
        context: Columns that are context regardless of their inferred role.
        missing: Additional values that are read as missing.
        decimal: The decimal separator, for files that do not determine it.
        encoding: The encoding of text files, such as `cp1252`. Default: UTF-8.
        skip_bad_rows: Skip and count rows with the wrong number of fields.
        drop_duplicates: Keep only the first of the rows with equal features, label and split.
        sample: The number of rows to keep, drawn within each class.
        seed: The random seed of `sample`.
        jobs: The number of local processes.
        scheduler: The address of a Dask scheduler, whose workers share this file system.
        output: Write the table there, as `write_table` would, without a temporary copy.

    Returns:
        The table, which is stored in a temporary file; None if `output` is given.

    Example:
        >>> iotctl.write_table("flows.parquet", "flows.csv")
        >>> iotctl.import_dataset("flows.csv", sample=500).row_count
        500
    """
    input_paths = to_paths(paths, "an input")
    if not input_paths:
        raise UsageError("the list of inputs is empty")
    if label and label_from_name:
        raise UsageError("give --label or --label-from-name, not both")
    check_choice("--decimal", decimal, get_args(DecimalSeparator))
    check_encoding(encoding)
    check_range("--sample", sample, 1)
    workers = Workers(jobs, scheduler)
    check_seed(seed)
    if isinstance(output, str | os.PathLike):
        output = create_output(output, None, input_paths)

    from iotctl.datasets.inputs import ImportOptions
    from iotctl.datasets.load import import_to_output, import_to_table
    from iotctl.datasets.summary import log_import_summary
    from iotctl.table.concat import add_row_ids

    options = ImportOptions(
        dataset=dataset or None,
        label=label or None,
        label_from_name=label_from_name,
        feature=to_strings(feature),
        context=to_strings(context),
        missing=to_strings(missing),
        decimal=decimal,
        encoding=encoding,
        skip_bad_rows=skip_bad_rows,
        drop_duplicates=drop_duplicates,
        sample=sample,
        seed=seed,
    )
    if output is not None:
        log_import_summary(import_to_output(input_paths, options, workers, output))
        return None
    table = import_to_table(input_paths, options, workers)
    log_import_summary(table.recipe)
    return add_row_ids(table)


def label_rows(
    table: TableSource,
    *,
    rules: PathLike | None = None,
    name: str | None = None,
    map: PathLike | None = None,
    group: str | None = None,
    drop: str | Sequence[str] | None = None,
    benign: str | Sequence[str] | None = None,
    binary: bool = False,
    allow_unmatched: bool = False,
    encoding: str | None = None,
) -> Table:
    """Set each row's class, or remap the classes. The options apply in the order below.

    Args:
        table: The table, in any form that `read_table` accepts.
        rules: A CSV file of rules. The first matching rule labels a row. Other rows keep their
            label, or are benign if they have none.
        name: The class of every row. The flag is `--as`.
        map: A CSV file with the columns `from` and `to`, which renames classes.
        group: A grouping of a data-set profile, as `NAME` or `DATASET:NAME`.
        drop: Classes whose rows are removed.
        benign: The benign classes, which replace those of the profile.
        binary: Reduce the classes to `benign` and `attack`.
        allow_unmatched: Accept `rules` in which a class gets no row.
        encoding: The encoding of `rules` and `map`. Default: UTF-8.

    Returns:
        The table with the column `label`.

    Example:
        >>> table = iotctl.label_rows("flows.parquet", binary=True)
        >>> sorted(table.to_polars()["label"].unique())
        ['attack', 'benign']
    """
    rules_path = None if rules is None else to_path(rules, "--rules")
    map_path = None if map is None else to_path(map, "--map")
    drop, benign = to_strings(drop), to_strings(benign)
    if name is not None and not name.strip():
        raise UsageError("--as is empty; give a class name")
    check_encoding(encoding)
    if rules_path and name:
        raise UsageError("give --rules or --as, not both")
    if not any((rules_path, name, map_path, group, drop, benign, binary)):
        raise UsageError(
            "nothing to do; give --rules, --as, --map, --group, --drop, --benign or --binary"
        )

    from iotctl.datasets.encoding import UTF8
    from iotctl.prepare.label import LabelOptions, label_table

    options = LabelOptions(
        rules_path,
        name,
        map_path,
        group or None,
        drop,
        benign,
        binary,
        allow_unmatched,
        encoding or UTF8,
    )
    return label_table(read_table(table), options)
