"""Construction of an imported table's recipe from the summaries of its files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from iotctl.datasets import roles
from iotctl.datasets.column_names import SOURCE_PREFIX
from iotctl.datasets.column_selection import resolve_column
from iotctl.datasets.inputs import OpenedFile
from iotctl.datasets.profiles import get_benign_classes
from iotctl.datasets.role_sample import concatenate_samples
from iotctl.datasets.schema import ImportSchema
from iotctl.errors import IotctlError, UsageError, format_list
from iotctl.table.concat import has_metered_rows
from iotctl.table.recipe import Json, Recipe
from iotctl.table.roles import LABEL, RESERVED
from iotctl.table.steps.datasets import IMPORT_STEP, ImportParams

MAX_STORED_FILE_NAMES = 20


def assign_initial_roles(
    schema: ImportSchema, files: Sequence[OpenedFile]
) -> tuple[dict[str, str], list[str]]:
    """Assign the roles that follow from `schema`, the options and the headers of `files`.

    Returns the reason for each context column, and the columns whose role depends on their values.
    """
    options = schema.read_options.options
    reasons, undecided = roles.find_context_by_name(schema.dtypes, schema.read_options.profile)
    if siblings := schema.read_options.siblings:
        reasons[siblings.flag_column] = roles.DUPLICATES_LABEL
    candidates = [name for name in schema.dtypes if name not in reasons and name not in RESERVED]
    for file in files:
        # The roles in an existing recipe take precedence, because the user may have set them.
        if file.recipe:
            old_names = dict(zip(file.column_names, file.header, strict=True))
            old_features = {name for name in old_names if old_names[name] in file.recipe.features}
            reasons |= {name: "context in the input" for name in candidates if name in old_names}
            reasons = {name: reason for name, reason in reasons.items() if name not in old_features}
            undecided = [name for name in undecided if name not in old_names]
    # The flow meter has gained features, so its tables may differ in any number of them.
    is_metered = all(file.recipe and has_metered_rows(file.recipe) for file in files)
    for file in files:
        # Nulls in a column that only some files have identify the file, and so often the class.
        if missing := [name for name in candidates if name not in file.column_names]:
            reasons |= dict.fromkeys(missing, "missing from some files")
            if len(missing) > len(candidates) / 4 and not is_metered:
                other = next(other for other in files if missing[0] in other.column_names)
                raise IotctlError(
                    f"{file.source.name} has no column {format_list(missing, 4)}, which "
                    f"{other.source.name} has; import them separately"
                )
    features = _resolve_columns(options.feature, "--feature", schema, files)
    context = _resolve_columns(options.context, "--context", schema, files)
    if conflicts := features & context:
        raise UsageError(f"{format_list(sorted(conflicts))} cannot be both --feature and --context")
    for name in sorted(features):
        dtype = schema.dtypes[name]
        if name in RESERVED or not (dtype.is_numeric() or dtype == pl.String):
            cause = "its name is reserved" if name in RESERVED else "it is neither numeric nor text"
            raise IotctlError(f"{name} cannot be a feature, because {cause}; remove its --feature")
    features.update(options.reference_features)
    reasons = {name: reason for name, reason in reasons.items() if name not in features}
    reasons |= {name: "set by --context" for name in sorted(context) if name not in RESERVED}
    return reasons, [name for name in undecided if name not in features and name not in reasons]


def _resolve_columns(
    names: Sequence[str], flag: str, schema: ImportSchema, files: Sequence[OpenedFile]
) -> set[str]:
    """Return the columns of `schema` that `names`, the values of `flag`, select from `files`."""
    columns = [resolve_column(name, files, flag) for name in names]
    return {schema.column_renames.get(name, name) for name in columns} & set(schema.dtypes)


def build_import_recipe(
    schema: ImportSchema,
    files: Sequence[OpenedFile],
    summaries: Sequence[Json],
    parent_recipes: Sequence[Recipe],
    skipped_files: Sequence[str],
) -> Recipe:
    """Return the recipe of an imported table, whose last step is the import.

    Args:
        schema: The schema that the rows were converted to.
        files: The input files.
        summaries: For each file, its `rows`, `classes`, `skipped` rows, `sha256` and `sample`.
        parent_recipes: The steps that are retained from the inputs' recipes.
        skipped_files: The names of the files that are not tables.
    """
    read_options = schema.read_options
    row_count = sum(summary["rows"] for summary in summaries)
    if not row_count:
        raise IotctlError(f"{files[0].source.name} has no rows")
    sample = concatenate_samples(summaries)
    reasons, undecided = assign_initial_roles(schema, files)
    reasons |= roles.find_context_by_values(sample, undecided, row_count)
    features = tuple(name for name in schema.dtypes if name not in reasons and name not in RESERVED)
    class_counts: Counter[str] = Counter()
    skipped_rows: Counter[str] = Counter()
    for file, summary in zip(files, summaries, strict=True):
        for name, count in summary["classes"].items():
            class_counts[schema.class_renames.get(name, name)] += count
        skipped_rows.update(summary["skipped"])
        skipped_rows["title lines"] += file.dialect.title_row_count if file.dialect else 0
    label, time_column = read_options.label_column, read_options.time_column
    keeps_labels = label == SOURCE_PREFIX + LABEL
    input_recipes = [file.recipe for file in files if file.recipe]
    previous_benign = [name for recipe in input_recipes for name in recipe.benign if keeps_labels]
    profile, options, classes = read_options.profile, read_options.options, sorted(class_counts)
    benign = tuple(dict.fromkeys(previous_benign)) or get_benign_classes(
        profile,
        label,
        classes,
        read_options.siblings.benign_classes if read_options.siblings else (),
    )
    is_dataset_known = bool(options.dataset or input_recipes)
    params = ImportParams(
        dataset=profile.name if is_dataset_known else profile.select_dataset_name(classes),
        settings=options.to_json(),
        files=len(files),
        inputs=[
            {"name": Path(file.source.name).name, "sha256": summary["sha256"]}
            for file, summary in zip(files, summaries, strict=True)
        ],
        rows=row_count,
        label=label and label.removeprefix(SOURCE_PREFIX),
        kept_labels=bool(parent_recipes) and keeps_labels,
        classes=dict(sorted(class_counts.items())),
        respelled=schema.class_renames,
        context={name: reasons[name] for name in schema.dtypes if name in reasons},
        strays=_select_partly_numeric(schema.inferred.non_numeric_values, features, sample),
        unread_time=None if time_column in schema.column_renames else time_column,
        skipped=dict(sorted((+skipped_rows).items())),
        passed_over=[Path(name).name for name in skipped_files[:MAX_STORED_FILE_NAMES]],
    )
    merged_recipe = Recipe(features, benign).merge_steps(parent_recipes)
    return merged_recipe.add_step(
        IMPORT_STEP,
        params,
        parents=[recipe.steps[-1] for recipe in parent_recipes],
        leaked=any(recipe.leaked for recipe in input_recipes),
    )


def _select_partly_numeric(
    non_numeric_values: Mapping[str, str], features: Sequence[str], sample: pl.DataFrame
) -> dict[str, str]:
    """Return `non_numeric_values` for the `features` that are over 20% numbers in `sample`."""
    return {
        name: non_numeric_values[name]
        for name in features
        if name in non_numeric_values and name in sample
        if sample[name].cast(pl.Float64, strict=False).count() > sample[name].count() / 5
    }
