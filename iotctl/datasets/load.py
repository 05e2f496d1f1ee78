"""The import pipeline: find the files, infer their schema, and write them as one table."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import polars as pl

from iotctl.datasets import import_step, roles
from iotctl.datasets.alignment import align_columns
from iotctl.datasets.column_names import GENERATED_NAME
from iotctl.datasets.column_selection import build_read_options
from iotctl.datasets.headers import open_inputs
from iotctl.datasets.inputs import ImportOptions, OpenedFile
from iotctl.datasets.lineage import find_labelling_steps, select_parent_recipes
from iotctl.datasets.role_sample import SAMPLE_ROWS, StratifiedSampler, serialize_sample
from iotctl.datasets.sampling import subsample_import
from iotctl.datasets.schema import (
    ImportSchema,
    InferredSchema,
    ReadOptions,
    SchemaMismatchError,
    get_dtype_hints,
    infer_schema,
)
from iotctl.datasets.sources import find_sources
from iotctl.errors import IotctlError, format_list
from iotctl.table.class_names import map_case_variants
from iotctl.table.collect import collect_table
from iotctl.table.concat import add_row_ids
from iotctl.table.output import Output
from iotctl.table.parts import BatchGenerator, Task, run_tasks
from iotctl.table.recipe import Json, Recipe
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.table import Table
from iotctl.workers import Workers


def import_to_output(
    paths: Sequence[Path], options: ImportOptions, workers: Workers, output: Output
) -> Recipe:
    """Import `paths` with `options` on `workers`, write to `output`, and return the recipe."""
    if not (options.sample or options.drop_duplicates):
        return _write_all_rows(paths, options, workers, output, output.path)
    table = import_to_table(paths, options, workers, output.path)
    output.write(table)
    return table.recipe


def import_to_table(
    paths: Sequence[Path], options: ImportOptions, workers: Workers, output_path: Path | None = None
) -> Table:
    """Import `paths` with `options` on `workers`, as a table in an unlinked temporary file.

    `output_path` is the table's final destination, which is excluded from the inputs.
    """
    table = collect_table(
        lambda output: _write_all_rows(paths, options, workers, output, output_path),
        workers.get_shared_directory(output_path),
    )
    return subsample_import(table, options) if options.sample or options.drop_duplicates else table


def read_dataset(
    paths: Sequence[Path],
    reference: Recipe,
    text: Iterable[str] = (),
    labelled: bool = False,
    encoding: str | None = None,
) -> Table:
    """Import new files in the same way as a model's training files.

    Args:
        paths: The files to import.
        reference: The training recipe. Its parsing options, label column and features are reused.
        text: The columns that are read as text even if all their values are numbers.
        labelled: Whether labels are required. Only then is `--label-from-name` repeated.
        encoding: The encoding of text files. Default: UTF-8.
    """
    options = ImportOptions(encoding=encoding, text_columns=list(text))
    features = [*reference.features, *(name for step in reference.steps for name in step.inputs)]
    if (steps := find_labelling_steps(reference)) and IMPORT_STEP.matches(step := steps[0]):
        settings = step.params.get("settings", {})
        # A profile that was added later must not name the columns that the model knows by number.
        is_unnamed = bool(reference.features) and all(
            map(GENERATED_NAME.fullmatch, reference.features)
        )
        options = replace(
            options,
            dataset="none" if is_unnamed else settings.get("dataset"),
            label_from_name=labelled and settings.get("label_from_name", False),
            missing=settings.get("missing", ()),
            decimal=settings.get("decimal"),
            reference_params=step.params,
            reference_features=features,
        )
    table = add_row_ids(import_to_table(paths, options, Workers()))
    return align_columns(table, reference, features)


def _write_all_rows(
    paths: Sequence[Path],
    options: ImportOptions,
    workers: Workers,
    output: Output,
    excluded_path: Path | None,
) -> Recipe:
    """Run `import_to_output` without subsampling. `excluded_path` is never read as an input."""
    skipped_files: list[str] = []
    with ExitStack() as stack:
        sources = list(find_sources(paths, excluded_path, skipped_files, stack))
        files = open_inputs(sources, options, skipped_files)
        if not files:
            others = f", only {format_list(skipped_files, 3)}" if skipped_files else ""
            raise IotctlError(
                "there is no CSV, TSV, ARFF, Zeek, JSON or Parquet table in "
                f"{format_list(paths)}{others}"
            )
        parent_recipes = select_parent_recipes([(file.source.name, file.recipe) for file in files])
        read_options = build_read_options(files, options)
        return _Importer(files, read_options, workers, parent_recipes, skipped_files).write(output)


@dataclass
class _Importer:
    """The state of one import. `inferred` widens as more rows are read."""

    files: Sequence[OpenedFile]
    read_options: ReadOptions
    workers: Workers
    parent_recipes: Sequence[Recipe]
    skipped_files: Sequence[str]
    inferred: InferredSchema = field(default_factory=InferredSchema)

    def write(self, output: Output) -> Recipe:
        """Write the table to `output` with the schema inferred from samples; return its recipe.

        On `SchemaMismatchError`, widen the schema and retry.
        """
        for file in self.files:
            frames = file.read_sample(get_dtype_hints(self.inferred.dtypes, file))
            self.inferred.merge(infer_schema(frames, file, self.read_options, self.inferred))
        if self.inferred.date_evidence.is_ambiguous:
            self._scan_files(0)
        retry_count = 0
        while True:
            try:
                return self._try_write(output)
            except SchemaMismatchError as mismatch:
                file_index, observed = mismatch.args
                self.inferred.merge(observed)
                # One retry is usually enough. After that, a full scan bounds the number of retries.
                retry_count += 1
                if retry_count > 1 or self.inferred.date_evidence.is_ambiguous:
                    self._scan_files(file_index)

    def _scan_files(self, start_index: int) -> None:
        """Widen `inferred` to fit every row of the files from `start_index` on."""
        calls = [
            partial(_scan_file, file, self.read_options, self.inferred)
            for file in self.files[start_index:]
        ]
        for observed in self.workers.run(calls):
            self.inferred.merge(observed)

    def _try_write(self, output: Output) -> Recipe:
        """Write the table to `output` with the current schema, or raise `SchemaMismatchError`."""
        schema = ImportSchema(self.read_options, self.inferred)
        options = self.read_options.options
        _, undecided = import_step.assign_initial_roles(schema, self.files)
        text_columns = [name for name in self.inferred.non_numeric_values if name in schema.dtypes]
        sample_columns = list(dict.fromkeys([*undecided, *text_columns]))
        sample_size = max(2 * roles.MIN_ROWS, SAMPLE_ROWS // len(self.files))
        # Everything that determines a part's rows, so that a resumed run reuses only valid parts.
        cache_key = (
            *(options, schema.dtypes, schema.column_renames, schema.class_renames),
            *(self.inferred.date_evidence.date_order, sample_columns, sample_size),
            self.read_options.siblings,
        )
        settings = repr(cache_key)
        tasks = [
            Task(
                [file.source.file_path],
                f"{file.source.name} {file.column_names} {file.class_name} {file.split} {settings}",
                partial(_convert_file, schema, file, index, sample_columns, sample_size),
            )
            for index, file in enumerate(self.files)
        ]
        recipes: list[Recipe] = []

        def build_recipe(summaries: list[Json]) -> Recipe:
            """Build the recipe from `summaries`, unless they reveal new case variants of labels."""
            counts = sum((Counter(summary["classes"]) for summary in summaries), Counter[str]())
            written_classes = {schema.class_renames.get(name, name) for name in counts}
            if map_case_variants(Counter(written_classes), options.reference_classes):
                raise SchemaMismatchError(len(self.files), InferredSchema(class_counts=counts))
            recipes.append(
                import_step.build_import_recipe(
                    schema, self.files, summaries, self.parent_recipes, self.skipped_files
                )
            )
            return recipes[0]

        run_tasks(tasks, build_recipe, output, self.workers)
        return recipes[0]


def _scan_file(
    file: OpenedFile, read_options: ReadOptions, known: InferredSchema
) -> InferredSchema:
    """Return the schema of all rows of `file` under `read_options`, at least as wide as `known`."""
    dtype_hints = get_dtype_hints(known.dtypes, file)
    frames = file.iter_frames(dtype_hints, read_options.options.skip_bad_rows, Counter())
    return infer_schema(frames, file, read_options, known)


def _convert_file(
    schema: ImportSchema,
    file: OpenedFile,
    file_index: int,
    sample_columns: Sequence[str],
    sample_size: int,
) -> BatchGenerator:
    """Yield the rows of `file`, the input at `file_index`, in `schema`; return its summary.

    The summary includes about `sample_size` rows of `sample_columns` for role inference.
    """
    class_counts: Counter[str] = Counter()
    skipped_rows: Counter[str] = Counter()
    sampler, row_count = StratifiedSampler(sample_columns, sample_size), 0
    dtype_hints = get_dtype_hints(schema.source_dtypes, file)
    frames = file.iter_frames(dtype_hints, schema.read_options.options.skip_bad_rows, skipped_rows)
    with ThreadPoolExecutor(1) as hasher:
        sha256 = hasher.submit(file.source.compute_sha256)  # shares the page cache with the reader
        for frame in schema.convert_frames(frames, file, file_index, class_counts):
            sampler.add_frame(frame)
            row_count += frame.height
            yield frame
    if not row_count:
        yield pl.DataFrame(schema=schema.dtypes)
    return {
        "rows": row_count,
        "classes": class_counts,
        "skipped": skipped_rows,
        "sha256": sha256.result(),
        "sample": serialize_sample(sampler.get_sample()) if sampler.batches else None,
    }
