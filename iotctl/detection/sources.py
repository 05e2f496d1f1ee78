"""Open the input of a model: captures, which are metered as in training, or tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from iotctl.capture.dataframe import SCHEMA
from iotctl.capture.settings import V4_DIALECT, MeterSettings
from iotctl.capture.stats import CaptureStats
from iotctl.capture.streams import find_captures, group_streams, read_streams
from iotctl.detection.spool.scan import CAPTURE_NAME_PATTERN
from iotctl.errors import IotctlError, UsageError, format_list
from iotctl.inference.detector import Detector
from iotctl.io.discovery import find_files
from iotctl.io.formats import FileFormat, detect_format
from iotctl.io.streams import STDIN, get_display_name
from iotctl.table.concat import concatenate_tables
from iotctl.table.meter_settings import check_meter_settings
from iotctl.table.read import is_table_directory, open_table
from iotctl.table.roles import LABEL, SYNTHETIC
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.table import Table


@dataclass(frozen=True)
class CaptureInput:
    """Independent `streams` of captures, to be metered with `settings`. A path may be `STDIN`."""

    streams: list[list[Path]]
    settings: MeterSettings
    warnings: Sequence[str] = ()

    def select_benign(self) -> CaptureInput:
        """Return the input unchanged, because packets have no labels."""
        return self

    def iter_batches(self, stats: CaptureStats) -> Iterator[pl.DataFrame]:
        """Yield the flows of each stream in turn, and add their packets to `stats`."""
        stats.warnings += self.warnings
        return read_streams(self.streams, self.settings, stats)


@dataclass(frozen=True)
class TableInput:
    """A table of flows.

    Attributes:
        parts: The path and row count of each table, if `table` only concatenates Parquet tables.
        benign_classes: The benign classes of the model that reads the table.
    """

    table: Table
    parts: Sequence[tuple[Path, int]] = ()
    benign_classes: Sequence[str] = ()

    def select_benign(self) -> TableInput:
        """Keep the non-synthetic rows that are unlabelled, or benign for the model or the table."""
        table = self.table
        if SYNTHETIC in table.schema:
            table = table.filter(~table.compute_mask(pl.col(SYNTHETIC)))
        if LABEL in table.schema:
            _, classes = table.encode_column(LABEL)
            model_recipe = replace(table.recipe, benign=tuple(self.benign_classes))
            benign = [*model_recipe.select_benign(classes), *table.recipe.select_benign(classes)]
            table = table.filter(~table.compute_mask(~pl.col(LABEL).is_in(benign)))
        return replace(self, table=table, parts=())

    def iter_batches(self, stats: CaptureStats) -> Iterator[pl.DataFrame]:
        """Yield the rows. A table has no packets, so `stats` is unchanged."""
        return self.table.iter_batches()


def get_meter_settings(detector: Detector) -> MeterSettings:
    """Return the settings that reproduce the features on which `detector` was trained."""
    if unknown_columns := [name for name in detector.columns if name not in SCHEMA]:
        raise IotctlError(
            "the model was trained on features that iotctl cannot compute from packets "
            f"({format_list(unknown_columns, 3)}); "
            "give it a table, or train it on rows from iotctl extract"
        )
    if detector.manifest.extract:
        return MeterSettings.from_json(detector.manifest.extract)
    from iotctl.datasets.profiles import load_profiles

    import_step = detector.manifest.recipe.find_last_step(IMPORT_STEP)
    dataset = import_step.params.get("dataset") if import_step else None
    profile = load_profiles().get(dataset or "")
    if profile and profile.is_cicflowmeter:
        return MeterSettings(V4_DIALECT)
    raise IotctlError(
        "the model does not record the flow meter settings of its training rows; pipe the captures "
        "through iotctl extract with the flags that were used for training"
    )


def open_input(
    inputs: Sequence[Path | Table], detector: Detector, encoding: str | None = None
) -> CaptureInput | TableInput:
    """Open `inputs`, all captures or all tables, for `detector`. Text files have `encoding`."""
    capture_paths = [item for item in inputs if isinstance(item, Path) and not _is_table(item)]
    capture_set = set(capture_paths)
    table_items = [item for item in inputs if isinstance(item, Table) or item not in capture_set]
    if not table_items:
        return _open_captures(capture_paths, get_meter_settings(detector))
    if capture_paths:
        raise UsageError(
            f"{get_display_name(capture_paths[0])} is read as a capture and "
            f"{_get_table_name(table_items[0])} as a table; give captures or tables, not both"
        )
    return _open_tables(table_items, detector, encoding)


def open_parquet(path: Path) -> Table:
    """Open the Parquet table at `path`, and infer its column roles if it has no recipe."""
    from iotctl.datasets.foreign import import_foreign_table

    return open_table(path, import_foreign_table)


def _open_captures(paths: Sequence[Path], settings: MeterSettings) -> CaptureInput:
    """Find the captures at `paths`, and group them into streams under `settings`."""
    captures, skipped_paths = find_captures(paths)
    streams = group_streams(captures, settings)
    misnamed = [
        path
        for path in skipped_paths
        if CAPTURE_NAME_PATTERN.search(path.name) and path.stat().st_size
    ]
    warnings = [f"skipped, not a capture: {format_list(misnamed, 3)}"] if misnamed else []
    return CaptureInput(streams, settings, warnings)


def _open_tables(
    items: Sequence[Path | Table], detector: Detector, encoding: str | None
) -> TableInput:
    """Concatenate the tables in `items`, which must have the meter settings of `detector`.

    Each file is read once. Text files, in `encoding`, are parsed like the model's training files.
    """
    manifest = detector.manifest
    paths = [item for item in items if isinstance(item, Path)]
    if all(map(_is_parquet, paths)):
        files = find_files(paths, is_leaf=is_table_directory)
        tables = {file.path: open_parquet(file.path) for file in files}
        parts = [(path, table.row_count) for path, table in tables.items()]
    else:
        from iotctl.datasets.load import read_dataset

        dataset = read_dataset(paths, manifest.recipe, text=manifest.codes, encoding=encoding)
        tables, parts = {paths[0]: dataset}, []
    named_tables = [
        (_get_table_name(item), table)
        for item in items
        if (table := item if isinstance(item, Table) else tables.pop(item, None))
    ]
    recipes = [(name, table.recipe) for name, table in named_tables]
    check_meter_settings([*recipes, ("the model's training data", manifest.extract)])
    has_only_files = len(paths) == len(items)
    table = concatenate_tables(named_tables)
    if not table.schema.keys() >= set(detector.columns):
        from iotctl.datasets.alignment import align_columns

        table, parts = align_columns(table, manifest.recipe, detector.columns), []
    return TableInput(table, parts if has_only_files else (), manifest.benign)


def _get_table_name(item: Path | Table) -> str:
    """Return the name that messages use for `item`."""
    return get_display_name(item) if isinstance(item, Path) else "the table in memory"


def _is_table(path: Path) -> bool:
    """Return whether to read `path` as a table. Otherwise it is read as captures."""
    if path != STDIN and path.is_dir():
        if is_table_directory(path):
            return True
        files = [file.path for file in find_files([path], compare_compressed=False)]
        has_captures = any(detect_format(file) == FileFormat.CAPTURE for file in files)
        return not has_captures and any(file.stat().st_size for file in files)
    if CAPTURE_NAME_PATTERN.search(path.name):  # the capture reader diagnoses other content
        return False
    file_format = detect_format(path)
    if path == STDIN and file_format == FileFormat.EMPTY:
        raise IotctlError("standard input is empty; did an earlier stage fail?")
    return file_format not in (FileFormat.CAPTURE, FileFormat.EMPTY)


def _is_parquet(path: Path) -> bool:
    """Return whether `path` is a Parquet file or a directory of parts."""
    if path != STDIN and path.is_dir():
        return is_table_directory(path)
    return detect_format(path) == FileFormat.PARQUET
