"""Merging of class names that differ only in letter case."""

from collections.abc import Iterable, Mapping

import polars as pl

from iotctl.table.roles import LABEL
from iotctl.table.table import Table


def map_case_variants(
    class_counts: Mapping[str, int], preferred_names: Iterable[str] = ()
) -> dict[str, str]:
    """Map each class in `class_counts` that is a case variant of another to its canonical name.

    That is the variant in `preferred_names`, else the most frequent one.
    """
    canonical_names = {name.casefold(): name for name in preferred_names}
    return {
        name: canonical
        for name in sorted(class_counts, key=lambda name: (-class_counts[name], name))
        if (canonical := canonical_names.setdefault(name.casefold(), name)) != name
    }


def rename_classes(table: Table, new_names: Mapping[str, str]) -> Table:
    """Return `table` with each label that is a key of `new_names` replaced by its value."""
    if not new_names:
        return table
    return table.derive(
        {LABEL: pl.String()}, [LABEL], lambda batch: batch[LABEL].replace(new_names).to_frame()
    )
