"""Summarize a table as JSON values."""

import numpy as np

from iotctl.table.recipe import Json
from iotctl.table.roles import LABEL, RESERVED, SPLIT, SPLITS
from iotctl.table.steps.models import MODEL_STEPS
from iotctl.table.table import Table


def count_classes(table: Table) -> dict[str, dict[str, int]]:
    """Count the rows of each class of `table` by split, or under "rows" if it has no split."""
    labels, classes = table.encode_column(LABEL)
    if SPLIT in table.schema:
        splits, present = table.encode_column(SPLIT)
        masks = {name: np.zeros(table.row_count, bool) for name in SPLITS}
        masks |= {name: splits == code for code, name in enumerate(present) if name in SPLITS}
    else:
        masks = {"rows": np.ones(table.row_count, bool)}
    counts = {
        name: np.bincount(labels[mask & (labels >= 0)], minlength=len(classes))
        for name, mask in masks.items()
    }
    return {c: {name: int(n[i]) for name, n in counts.items()} for i, c in enumerate(classes)}


def describe_table(table: Table) -> Json:
    """Return the row count, column roles, class counts and recipe of `table`."""
    roles = {name: name for name in RESERVED} | dict.fromkeys(table.features, "feature")
    for model in table.recipe.find_steps(*MODEL_STEPS):
        roles |= dict.fromkeys(model.params["columns"], "probability")
    return {
        "rows": table.row_count,
        "columns": [
            {"name": name, "type": str(dtype.base_type()), "role": roles.get(name, "context")}
            for name, dtype in table.schema.items()
        ],
        "classes": count_classes(table) if LABEL in table.schema else {},
        "recipe": table.recipe.to_json(),
    }
