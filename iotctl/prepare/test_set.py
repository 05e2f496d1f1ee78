"""Reading of a predefined test set in the same way as the training rows."""

import logging
from dataclasses import replace
from pathlib import Path

from iotctl.datasets.alignment import align_columns
from iotctl.datasets.foreign import import_foreign_table
from iotctl.datasets.lineage import get_dataset_name
from iotctl.datasets.load import read_dataset
from iotctl.errors import format_list
from iotctl.io.formats import FileFormat, detect_format
from iotctl.prepare.derive import add_features
from iotctl.prepare.filter_tcp import filter_tcp
from iotctl.prepare.label import replay_class_remapping
from iotctl.table.class_names import map_case_variants, rename_classes
from iotctl.table.concat import has_metered_rows
from iotctl.table.read import INDEX_NAME, open_file, open_table
from iotctl.table.recipe import Recipe
from iotctl.table.roles import LABEL
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.steps.preparation import DERIVE_STEP, FILTER_TCP_STEP
from iotctl.table.table import Table

logger = logging.getLogger(__name__)


def read_test_set(path: Path, reference: Table) -> Table:
    """Read the table or data-set file `path` like `reference`, the training rows.

    The result has their column names, derived features, classes and row filter.
    """
    recipe = reference.recipe
    if _has_recipe(path):
        test_set = align_columns(open_table(path, import_foreign_table), recipe, reference.schema)
    else:
        import_step = recipe.find_last_step(IMPORT_STEP)
        encoding = import_step.params.get("settings", {}).get("encoding") if import_step else None
        test_set = read_dataset(
            [path], recipe, reference.text_features, labelled=True, encoding=encoding
        )
    for step in recipe.find_steps(DERIVE_STEP):
        if step.params["name"] not in test_set.schema:
            test_set = add_features(test_set, {step.params["name"]: step.params["expression"]})
    test_set = _match_class_names(replay_class_remapping(test_set, recipe), reference)
    if test_set.row_count and (filter_step := recipe.find_last_step(FILTER_TCP_STEP)):
        return filter_tcp(test_set, filter_step.inputs[0])
    return test_set


def keep_shared_features(table: Table, test_set: Table) -> Table:
    """Turn the features of `table` that are missing from `test_set` into context.

    If both are of one data set, or share no feature, `table` is unchanged, so that a
    wrong file remains an error.
    """
    shared = tuple(name for name in table.features if name in test_set.schema)
    unshared = [name for name in table.features if name not in test_set.schema]
    recipes = (table.recipe, test_set.recipe)
    is_other_source = len(set(map(_get_source, recipes))) > 1 or all(map(has_metered_rows, recipes))
    if not (shared and unshared and is_other_source):
        return table
    logger.warning(
        f"using the {len(shared)} features that the test set shares; it lacks "
        f"{len(unshared)} ({format_list(unshared, 3)})"
    )
    return table.with_recipe(replace(table.recipe, features=shared))


def _get_source(recipe: Recipe) -> tuple[bool, str | None]:
    """Return whether the rows of `recipe` are from the flow meter, and their data set's name."""
    return has_metered_rows(recipe), get_dataset_name(recipe)


def _match_class_names(test_set: Table, reference: Table) -> Table:
    """Give the classes of `test_set` their names in `reference`.

    That applies to case variants, and to benign classes if `reference` has none of them.
    """
    if LABEL not in test_set.schema or LABEL not in reference.schema:
        return test_set
    classes, reference_classes = (t.encode_column(LABEL)[1] for t in (test_set, reference))
    new_names = map_case_variants(dict.fromkeys(classes, 1), reference_classes)
    if len(reference_benign := reference.recipe.select_benign(reference_classes)) == 1:
        benign = test_set.recipe.select_benign(classes)
        if not set(benign) & set(reference_classes):
            new_names |= dict.fromkeys(benign, reference_benign[0])
    return rename_classes(
        test_set, {k: v for k, v in new_names.items() if k not in reference_classes}
    )


def _has_recipe(path: Path) -> bool:
    """Return whether `path` is a Parquet file or a directory that iotctl wrote."""
    if not path.is_file():
        return (path / INDEX_NAME).exists()
    return detect_format(path) == FileFormat.PARQUET and bool(open_file(path)[0].recipe.steps)
