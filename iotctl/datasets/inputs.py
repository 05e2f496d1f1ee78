"""The import options, and each input file as a stream of frames with canonical column names."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from iotctl.datasets.csv_reader import CsvReader
from iotctl.datasets.dialect import IOT23_LABEL_SEPARATOR, CsvDialect
from iotctl.datasets.json_reader import JsonLayout, JsonReader
from iotctl.datasets.profiles import Profile
from iotctl.datasets.sources import InputFile
from iotctl.errors import IotctlError
from iotctl.io.temporary import create_temporary_file
from iotctl.table.read import open_directory, open_file
from iotctl.table.recipe import Recipe
from iotctl.table.roles import ROW_ID, SYNTHETIC, TWIN
from iotctl.table.steps.datasets import ImportParams, ImportSettingsJson
from iotctl.table.table import Table, cast_to_schema

SYNTHETIC_ROWS = "synthetic rows"  # a key of the import step's `skipped`


@dataclass(frozen=True)
class ImportOptions:
    """The options of one import. `iotctl.import_dataset` documents those that are flags.

    Attributes:
        text_columns: Columns that are read as text even if all their values are numbers.
        reference_params: The params of an earlier import, whose label column and class names
            this import reuses where it can.
        reference_features: The features of that earlier import, which remain features.
    """

    dataset: str | None = None
    label: str | None = None
    label_from_name: bool = False
    feature: Sequence[str] = ()
    context: Sequence[str] = ()
    missing: Sequence[str] = ()
    decimal: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    drop_duplicates: bool = False
    sample: int | None = None
    seed: int = 0
    text_columns: Sequence[str] = ()
    reference_params: ImportParams = field(default_factory=lambda: ImportParams())
    reference_features: Sequence[str] = ()

    @property
    def reference_classes(self) -> list[str]:
        """The classes of the earlier import."""
        return list(self.reference_params.get("classes", ()))

    def to_json(self) -> ImportSettingsJson:
        """Return the import step's `settings`."""
        settings: ImportSettingsJson = {
            "dataset": self.dataset,
            "label": self.label,
            "label_from_name": self.label_from_name,
            "feature": list(self.feature),
            "context": list(self.context),
            "missing": list(self.missing),
            "decimal": self.decimal,
            "skip_bad_rows": self.skip_bad_rows,
            "drop_duplicates": self.drop_duplicates,
            "sample": self.sample,
        }
        if self.encoding:
            settings["encoding"] = self.encoding
        return settings


@dataclass(frozen=True)
class OpenedFile:
    """An input file whose header has been read.

    Attributes:
        source: The file's name and location.
        dialect: The syntax of a delimited file; None for JSON lines and Parquet.
        profile: The data set that the file belongs to.
        header: The column names in the file.
        column_names: The canonical name of each entry of `header`.
        recipe: The recipe of a table that iotctl wrote, without its arrays.
        layout: The keys of a file of JSON lines, which are the start of `header`.
        has_joined_columns: Whether the last three entries of `header` are one column in the file.
        class_name: The label that `--label-from-name` gives to the rows.
        split: The split that `--label-from-name` gives to the rows, if any.
    """

    source: InputFile
    dialect: CsvDialect | None
    profile: Profile
    header: Sequence[str]
    column_names: Sequence[str] = ()
    recipe: Recipe | None = None
    layout: JsonLayout | None = None
    has_joined_columns: bool = False
    class_name: str = ""
    split: str = ""

    def iter_frames(
        self, dtype_hints: dict[str, pl.DataType], skip_bad_rows: bool, skipped: Counter[str]
    ) -> Iterator[pl.DataFrame]:
        """Yield the rows in batches, and count the omitted rows by reason in `skipped`.

        `dtype_hints` and `skip_bad_rows` apply to text files; see `CsvReader`.
        """
        if self.dialect:
            frames = CsvReader(
                self.source, self.dialect, self._stored_names, dtype_hints, skip_bad_rows, skipped
            ).iter_frames()
        elif self.layout:
            frames = JsonReader(self.source, skip_bad_rows, skipped).iter_frames(self.layout)
        else:
            frames = self._iter_parquet_frames(skipped)
        return map(self._complete_frame, frames)

    def read_sample(self, dtype_hints: dict[str, pl.DataType]) -> Iterator[pl.DataFrame]:
        """Yield at most one frame for schema inference, parsed with `dtype_hints`."""
        if self.dialect:
            reader = CsvReader(self.source, self.dialect, self._stored_names, dtype_hints)
            yield self._complete_frame(reader.read_sample())
        elif (frame := next(self.iter_frames(dtype_hints, True, Counter()), None)) is not None:
            yield frame

    @property
    def _stored_names(self) -> Sequence[str]:
        """The canonical name of each column of a delimited or Parquet file."""
        return self.column_names[:-2] if self.has_joined_columns else self.column_names

    def _iter_parquet_frames(self, skipped: Counter[str]) -> Iterator[pl.DataFrame]:
        """Yield the rows of a Parquet table, and count its synthetic rows in `skipped` instead."""
        with open_parquet(self.source) as table:
            if table.recipe.steps and SYNTHETIC in table.schema:
                real_rows = table.filter(~table.compute_mask(pl.col(SYNTHETIC)))
                skipped[SYNTHETIC_ROWS] = table.row_count - real_rows.row_count
                table = real_rows
            yield from table.iter_batches(list_imported_columns(table))

    def _complete_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame`, which holds the stored columns in order, with all `column_names`."""
        names, profile = self.column_names, self.profile
        frame.columns = list(names[: frame.width])
        if self.has_joined_columns:
            fields = frame[:, -1].cast(pl.String).str.splitn(IOT23_LABEL_SEPARATOR, 3)
            frame = frame.with_columns(fields.struct.rename_fields(names[-3:]).struct.unnest())
        if self.layout:
            frame = _complete_json_frame(frame, names, profile)
        edits = [pl.coalesce(n, f"{n}_2") for n in profile.coalesce if f"{n}_2" in names]
        if profile.date_and_time and {*profile.date_and_time} <= {*names}:
            parts = [pl.col(n).cast(pl.String).str.strip_chars() for n in profile.date_and_time]
            edits.append(pl.concat_str(parts, separator=" ").alias(profile.date_and_time[1]))
        return frame.with_columns(edits) if edits else frame


def _complete_json_frame(
    frame: pl.DataFrame, names: Sequence[str], profile: Profile
) -> pl.DataFrame:
    """Return `frame` with all columns in `names`, and the implied values that `profile` gives."""
    frame = cast_to_schema(frame, dict.fromkeys(names, pl.String()))
    return frame.with_columns(
        *(pl.col(name).fill_null("false") for name in profile.false_if_absent if name in names),
        *(("0x" + pl.col(name)).alias(name) for name in profile.hexadecimal if name in names),
        *(
            pl.col(name).replace({"true": "T", "false": "F"})
            for name in profile.letter_booleans
            if name in names
        ),
    )


@contextmanager
def open_parquet(source: InputFile) -> Iterator[Table]:
    """Open the Parquet table `source`, decompressing it to a temporary file if necessary."""
    try:
        if source.path.is_dir():
            yield open_directory(source.path)
        elif source.has_random_access:
            yield open_file(source.path)[0]
        else:
            with source.open() as stream, create_temporary_file() as temporary_file:
                shutil.copyfileobj(stream, temporary_file)
                temporary_file.flush()
                yield open_file(Path(f"/dev/fd/{temporary_file.fileno()}"))[0]
    except IotctlError as error:
        # Replace the absolute or temporary path in the message with the user's name for the file.
        message = re.sub(rf"^({re.escape(str(source.path))}|/dev/fd/\d+)", "", str(error))
        raise IotctlError(source.name + message if message != str(error) else message) from error


def list_imported_columns(table: Table) -> list[str]:
    """Return the columns of `table`, except those that are valid only within that table."""
    stale_columns = (ROW_ID, TWIN, SYNTHETIC) if table.recipe.steps else ()
    return [name for name in table.schema if name not in stale_columns]
