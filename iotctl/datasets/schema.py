"""The common schema of all input files: inferred from samples, and verified on every row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from iotctl.datasets import values
from iotctl.datasets.column_names import GENERATED_NAME, SOURCE_PREFIX
from iotctl.datasets.inputs import ImportOptions, OpenedFile
from iotctl.datasets.label_siblings import LabelSiblings, fill_labels
from iotctl.datasets.profiles import Profile
from iotctl.datasets.times import DAY_FIRST, TIME_DTYPE, DateOrderEvidence, parse_times
from iotctl.errors import IotctlError
from iotctl.table.class_names import map_case_variants
from iotctl.table.roles import CAPTURE, LABEL, SPLIT, SPLITS, TIMESTAMP
from iotctl.table.table import cast_to_schema

MAX_CLASSES = 10_000
SOURCE_SPLIT = SOURCE_PREFIX + SPLIT
INTEGER_COLUMNS = ("src_port", "dst_port", "protocol")


@dataclass
class InferredSchema:
    """The properties of the rows that have been read so far.

    Attributes:
        dtypes: The narrowest dtype that holds each column's values.
        date_evidence: The date orders that the time column allows.
        has_valid_split: Whether the `split` column contains only split names.
        non_numeric_values: For each text column, a value that is not a number.
        class_counts: The row count of each label, before case variants are merged.
    """

    dtypes: dict[str, pl.DataType] = field(default_factory=dict)
    date_evidence: DateOrderEvidence = field(default_factory=DateOrderEvidence)
    has_valid_split: bool = True
    non_numeric_values: dict[str, str] = field(default_factory=dict)
    class_counts: Counter[str] = field(default_factory=Counter)

    def merge(self, other: InferredSchema) -> None:
        """Widen this schema so that it also describes the rows of `other`."""
        for name, dtype in other.dtypes.items():
            self.dtypes[name] = values.find_supertype(self.dtypes.get(name, dtype), dtype)
        self.date_evidence |= other.date_evidence
        self.has_valid_split &= other.has_valid_split
        self.non_numeric_values = other.non_numeric_values | self.non_numeric_values
        self.class_counts += other.class_counts


class SchemaMismatchError(Exception):
    """Some rows do not fit the `ImportSchema`.

    `args` holds the index of their file and their `InferredSchema`.
    """


@dataclass(frozen=True)
class ReadOptions:
    """The parsing decisions that follow from the headers and the options alone.

    Attributes:
        profile: The data set of all files.
        options: The user's options.
        column_names: The union of the files' canonical column names.
        label_column: The column that holds the classes.
        time_column: The column that may become `timestamp`.
        text_columns: The columns that are never parsed as numbers.
        has_multiple_files: Whether a `capture` column is added to name each row's file.
        has_file_splits: Whether a `split` column is added from the files' names.
        siblings: The label column's 0/1 flag, if one was detected.
    """

    profile: Profile
    options: ImportOptions
    column_names: Sequence[str]
    label_column: str | None
    time_column: str | None
    text_columns: frozenset[str]
    has_multiple_files: bool
    has_file_splits: bool
    siblings: LabelSiblings | None

    def parse_frame(
        self, frame: pl.DataFrame, file: OpenedFile, known: InferredSchema
    ) -> tuple[dict[str, pl.Series], InferredSchema]:
        """Parse `frame`, a batch of `file`; return its columns by name and their inferred schema.

        Each column gets the narrowest dtype that holds it, unless it is already `known` as text.
        """
        inferred = InferredSchema()
        null_values = [*self.profile.missing, *self.options.missing]
        null_values += file.dialect.null_values if file.dialect else ()
        text_null_values = [*null_values, *values.TEXT_NULL_VALUES]
        decimal_separator = file.dialect.decimal_separator if file.dialect else "."
        edits = [values.UNESCAPE_FORMULA] if file.dialect else []
        columns = {}
        for column in frame:
            name = column.name
            if name == self.label_column:
                column = values.normalize_labels(column, null_values, [*edits, *self.profile.edits])
            elif name in self.text_columns or known.dtypes.get(name) == pl.String:
                column = values.normalize_text(column, text_null_values, edits)
            else:
                try:
                    column, non_numeric = _parse_column(column, decimal_separator, null_values)
                except IotctlError as error:
                    raise IotctlError(f"{file.source.name}: {error}") from None
                if non_numeric:
                    column = values.normalize_text(column, text_null_values, edits)
                    inferred.non_numeric_values[name] = non_numeric[:40]
            columns[name] = (
                values.downcast_to_integer(column) if name in INTEGER_COLUMNS else column
            )
            inferred.dtypes[name] = columns[name].dtype
        if self.time_column in columns:
            inferred.date_evidence = DateOrderEvidence.from_values(
                columns[self.time_column], self.profile.dates
            )
        inferred.has_valid_split = SOURCE_SPLIT in columns and set(
            values.normalize_split_names(columns[SOURCE_SPLIT].unique())
        ) <= set(SPLITS)
        if (labels := self._get_labels(columns, file, frame.height)) is not None:
            columns[LABEL] = labels.alias(LABEL)
            label_counts = columns[LABEL].drop_nulls().value_counts()
            inferred.class_counts.update(dict(label_counts.iter_rows()))
            if len(inferred.class_counts | known.class_counts) > MAX_CLASSES:
                raise IotctlError(
                    f"{file.source.name} has over {MAX_CLASSES:,} distinct labels; "
                    "select the class column with --label COLUMN"
                )
        return columns, inferred

    def _get_labels(
        self, columns: Mapping[str, pl.Series], file: OpenedFile, row_count: int
    ) -> pl.Series | None:
        """Return the labels of the `row_count` rows of `file` in `columns`; None if unlabelled."""
        if self.options.label_from_name:
            return pl.repeat(file.class_name, row_count, eager=True)
        if self.label_column is None:
            return None
        return fill_labels(columns[self.label_column], columns, self.profile, self.siblings)


def _parse_column(
    column: pl.Series, decimal_separator: str | None, null_values: Sequence[str]
) -> tuple[pl.Series, str | None]:
    """Convert `column` to numbers if possible, given its `decimal_separator` and `null_values`.

    Returns the column and, if it remains text, one of its non-numeric values.
    """
    if column.dtype == pl.String:
        result = values.parse_numbers(column, decimal_separator, null_values)
        return (column, result) if isinstance(result, str) else (result, None)
    if column.dtype == pl.Boolean:
        return column.cast(pl.Int64), None
    if column.dtype.is_decimal():
        return column.cast(pl.Float64), None
    if column.dtype.is_numeric() and null_values:
        null_numbers = pl.Series(null_values).cast(pl.Float64, strict=False).drop_nulls()
        if len(null_numbers):
            column = column.set(column.cast(pl.Float64).is_in(null_numbers.implode()), None)
    return values.nullify_non_finite(column), None


def get_dtype_hints(dtypes: Mapping[str, pl.DataType], file: OpenedFile) -> dict[str, pl.DataType]:
    """Return the entries of `dtypes` that polars can probably parse directly from `file`."""
    has_decimal_comma = file.dialect and file.dialect.decimal_separator == ","
    parsable = (pl.Int64,) if has_decimal_comma else (pl.Int64, pl.Float64)
    return {name: dtype for name, dtype in dtypes.items() if dtype in parsable}


def infer_schema(
    frames: Iterable[pl.DataFrame],
    file: OpenedFile,
    read_options: ReadOptions,
    known: InferredSchema,
) -> InferredSchema:
    """Return the schema of `frames`, which are batches of `file`, parsed with `read_options`.

    The dtypes are at least as wide as those already `known`.
    """
    inferred = InferredSchema(dict(known.dtypes))
    for frame in frames:
        inferred.merge(read_options.parse_frame(frame, file, inferred)[1])
    return inferred


@dataclass(frozen=True)
class ImportSchema:
    """The output schema that follows from `read_options` and `inferred`, and conversion to it."""

    read_options: ReadOptions
    inferred: InferredSchema

    @cached_property
    def source_dtypes(self) -> dict[str, pl.DataType]:
        """Each input column's dtype. Only an empty, unnamed column has `Null`; it is dropped."""
        dtypes = {
            name: self.inferred.dtypes.get(name, pl.Null())
            for name in self.read_options.column_names
        }
        return {
            name: pl.Float64() if dtype == pl.Null and not GENERATED_NAME.fullmatch(name) else dtype
            for name, dtype in dtypes.items()
        }

    @cached_property
    def class_renames(self) -> dict[str, str]:
        """The canonical name of each class that is a case variant."""
        return map_case_variants(
            self.inferred.class_counts, self.read_options.options.reference_classes
        )

    @cached_property
    def column_renames(self) -> dict[str, str]:
        """The new names of the input columns that are valid as `timestamp`, `split` or `label`."""
        read_options, renames = self.read_options, {}
        if read_options.time_column and self.inferred.date_evidence.date_order is not None:
            renames[read_options.time_column] = TIMESTAMP
        if SOURCE_SPLIT in read_options.column_names and self.inferred.has_valid_split:
            renames[SOURCE_SPLIT] = SPLIT
        if read_options.label_column:
            renames[read_options.label_column] = LABEL
        return renames

    @cached_property
    def dtypes(self) -> dict[str, pl.DataType]:
        """The names and dtypes of the output columns, in order."""
        dtypes = {
            self.column_renames.get(name, name): dtype
            for name, dtype in self.source_dtypes.items()
            if dtype != pl.Null
        }
        if self.read_options.has_multiple_files:
            dtypes.setdefault(CAPTURE, pl.String())
        if self.read_options.options.label_from_name:
            dtypes[LABEL] = pl.String()
        if self.read_options.has_file_splits:
            dtypes[SPLIT] = pl.String()
        fixed_dtypes = {TIMESTAMP: TIME_DTYPE, SPLIT: pl.String(), LABEL: pl.String()}
        return {name: fixed_dtypes.get(name, dtype) for name, dtype in dtypes.items()}

    def convert_frames(
        self,
        frames: Iterable[pl.DataFrame],
        file: OpenedFile,
        file_index: int,
        class_counts: Counter[str],
    ) -> Iterator[pl.DataFrame]:
        """Yield `frames`, the batches of `file`, converted to `dtypes`.

        The labels are counted in `class_counts` before case variants are merged. A batch that does
        not fit raises `SchemaMismatchError` with `file_index`.
        """
        date_order = self.inferred.date_evidence.date_order or DAY_FIRST
        for frame in frames:
            known = InferredSchema(self.source_dtypes, class_counts=class_counts)
            columns, observed = self.read_options.parse_frame(frame, file, known)
            if not self._is_compatible(observed):
                raise SchemaMismatchError(file_index, observed)
            class_counts += observed.class_counts
            for old_name, new_name in self.column_renames.items():
                if old_name in columns and new_name == TIMESTAMP:
                    columns[TIMESTAMP] = parse_times(columns[old_name])[date_order].alias(TIMESTAMP)
                elif old_name in columns and new_name == SPLIT:
                    columns[SPLIT] = values.normalize_split_names(columns[old_name]).alias(SPLIT)
            if self.class_renames:
                columns[LABEL] = columns[LABEL].replace(self.class_renames)
            if CAPTURE in self.dtypes and CAPTURE not in columns:
                columns[CAPTURE] = pl.repeat(file.source.name, frame.height, eager=True)
            if self.read_options.has_file_splits:
                columns[SPLIT] = pl.repeat(file.split, frame.height, eager=True)
            yield cast_to_schema(pl.DataFrame(columns), self.dtypes)

    def _is_compatible(self, observed: InferredSchema) -> bool:
        """Return whether rows with the `observed` schema leave this schema unchanged."""
        has_fitting_dtypes = all(
            values.find_supertype(self.source_dtypes[name], dtype) == self.source_dtypes[name]
            for name, dtype in observed.dtypes.items()
        )
        evidence = self.inferred.date_evidence
        keeps_order = evidence.date_order in (None, (evidence | observed.date_evidence).date_order)
        keeps_split = observed.has_valid_split or not self.inferred.has_valid_split
        return has_fitting_dtypes and keeps_order and keeps_split
