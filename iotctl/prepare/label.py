"""Labelling of a table, and remapping of its classes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from iotctl.datasets.config_csv import read_config_csv
from iotctl.datasets.encoding import UTF8
from iotctl.datasets.lineage import find_labelling_steps, get_dataset_name
from iotctl.datasets.names import match_names, resolve_name
from iotctl.errors import IotctlError, format_list
from iotctl.prepare.label_assignment import (
    ATTACK,
    BENIGN,
    Assignment,
    assign_by_rules,
    check_classes_matched,
    count_codes,
)
from iotctl.prepare.rules import read_rules
from iotctl.table.recipe import DEFAULT_BENIGN, Recipe
from iotctl.table.roles import LABEL
from iotctl.table.steps.datasets import LABEL_STEP, LabelParams, LabelSettingsJson
from iotctl.table.steps.inference import DETECT_STEP
from iotctl.table.steps.models import MODEL_STEPS
from iotctl.table.steps.preparation import BALANCE_STEP
from iotctl.table.table import Table

MAP_COLUMNS = {
    **dict.fromkeys(("from", "old", "class", "label", "oldlabel", "source"), "from"),
    **dict.fromkeys(("to", "new", "group", "category", "newlabel", "target"), "to"),
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelOptions:
    """The options of `iotctl.label_rows`."""

    rules_path: Path | None = None
    class_name: str | None = None
    map_path: Path | None = None
    group: str | None = None
    drop: Sequence[str] = ()
    benign: Sequence[str] = ()
    binary: bool = False
    allow_unmatched: bool = False
    encoding: str = UTF8

    def to_json(self) -> LabelSettingsJson:
        """Return the label step's `settings`."""
        return {
            "group": self.group,
            "drop": list(self.drop),
            "benign": list(self.benign),
            "binary": self.binary,
        }

    @staticmethod
    def from_json(settings: LabelSettingsJson) -> LabelOptions:
        """Return the options that a label step's `settings` store."""
        return LabelOptions(
            group=settings["group"],
            drop=settings["drop"],
            benign=settings["benign"],
            binary=settings["binary"],
        )


def label_table(table: Table, options: LabelOptions) -> Table:
    """Return `table` labelled according to `options`, with a step that records the row counts."""
    assignment = _assign_classes(table, options)
    class_map = {}
    if options.map_path:
        class_map = _read_class_map(options.map_path, assignment.classes, options.encoding)
    labelled = _remap_classes(table, assignment, class_map, options)
    class_counts = labelled.recipe.get_last_step(LABEL_STEP).params["classes"]
    if options.binary and list(class_counts) == [ATTACK] and not options.class_name:
        raise IotctlError(
            f"none of the classes is known to be benign ({format_list(assignment.classes)}); name "
            "it with --benign CLASS or, if every row is an attack, use --as attack"
        )
    if lines := [rule["line"] for rule in assignment.source.get("rules", ()) if not rule["rows"]]:
        logger.warning("no row matched the rule on line %s", format_list(lines))
    return labelled


def replay_class_remapping(table: Table, recipe: Recipe) -> Table:
    """Apply the class remappings of `recipe` to `table`, except those that it already has."""
    if LABEL not in table.schema:
        return table
    applied = [
        (step.params["settings"], step.params["map"])
        for step in table.recipe.find_steps(LABEL_STEP)
    ]
    for step in find_labelling_steps(recipe):
        if not LABEL_STEP.matches(step) or (step.params["settings"], step.params["map"]) in applied:
            continue
        assignment = Assignment(*table.encode_column(LABEL))
        options, class_map = LabelOptions.from_json(step.params["settings"]), step.params["map"]
        histories = _trace_renames(assignment.classes, class_map, options, recipe)
        known_names = list(chain(*histories.values()))
        # The options may name classes that do not occur in this table.
        options = replace(
            options,
            drop=[name for name in options.drop if match_names(name, known_names)],
            benign=[name for name in options.benign if match_names(name, known_names)],
        )
        table = _remap_classes(table, assignment, class_map, options)
    return table


def _remap_classes(
    table: Table, assignment: Assignment, class_map: Mapping[str, str], options: LabelOptions
) -> Table:
    """Label `table` by `assignment`, then apply `class_map` and the remapping in `options`."""
    classes = assignment.classes
    histories = _trace_renames(classes, class_map, options, table.recipe)
    dropped = _resolve_classes(options.drop, histories, "--drop")
    dropped |= {old for old in classes if not histories[old][-1]}
    new_names = {old: histories[old][-1] for old in classes if old not in dropped}
    requested_benign = _resolve_classes(options.benign, histories, "--benign")
    benign = _find_benign_classes(new_names, requested_benign, table.recipe)
    is_new_assignment = bool(options.rules_path or options.class_name)
    if options.binary:
        new_names = {old: BENIGN if old in benign else ATTACK for old in new_names}
    renamed = {old: new for old, new in new_names.items() if old != new}
    has_changes = bool(is_new_assignment or dropped or renamed)
    _check_learned_steps(table.recipe, has_changes, {old: old in benign for old in new_names})
    if dropped and not new_names:
        raise IotctlError(f"all classes would be dropped ({format_list(classes)})")

    *counts, unlabelled_count = count_codes(assignment.codes, len(classes))
    old_counts = dict(zip(classes, counts, strict=True))
    new_counts = dict.fromkeys(sorted(new_names.values()), 0)
    for old, new in new_names.items():
        new_counts[new] += old_counts[old]
    # In both lookup tables, the code -1 of an unlabelled row selects the extra last entry.
    labels = pl.Series(LABEL, [*map(new_names.get, classes), None], pl.Enum(list(new_counts)))
    is_kept = np.array([*(old in new_names for old in classes), True])
    default_benign = (BENIGN,) if options.binary or options.rules_path else table.recipe.benign
    benign_names = tuple(sorted({new_names[old] for old in benign})) or default_benign
    params: LabelParams = {
        **assignment.source,
        "settings": options.to_json(),
        "map": dict(class_map),
        "renamed": renamed,
        "dropped": {old: old_counts[old] for old in classes if old in dropped},
        "classes": new_counts,
        "unlabelled": unlabelled_count,
    }
    recipe = replace(table.recipe, benign=benign_names).add_step(LABEL_STEP, params)
    labelled = table.attach(labels.gather(assignment.codes).to_frame())
    return labelled.filter(is_kept[assignment.codes]).with_recipe(recipe)


def _assign_classes(table: Table, options: LabelOptions) -> Assignment:
    """Return the classes from the rules or the class name in `options`, else those of `table`."""
    if options.rules_path:
        rule_set = read_rules(options.rules_path, encoding=options.encoding)
        assignment = assign_by_rules(table, rule_set)
        if not options.allow_unmatched:
            check_classes_matched(table, rule_set, assignment.source["rules"])
        return assignment
    if name := options.class_name:
        return Assignment(np.zeros(table.row_count, np.int32), [name], {"as": name})
    if LABEL not in table.schema:
        raise IotctlError("the table has no labels; give --rules FILE or --as NAME")
    return Assignment(*table.encode_column(LABEL))


def _trace_renames(
    classes: Sequence[str], class_map: Mapping[str, str], options: LabelOptions, recipe: Recipe
) -> dict[str, list[str]]:
    """Return the successive names of each of `classes`: now, after `class_map`, after grouping.

    `options.group` is looked up in the data-set profile of `recipe`. A last name that is empty
    means that the grouping drops the class.
    """
    histories = {old: [old] for old in classes}

    def apply_mapping(mapping: Mapping[str, str]) -> None:
        for history in histories.values():
            history.append(mapping.get(history[-1], history[-1]))

    apply_mapping({old: class_map[key] for old in classes for key in match_names(old, class_map)})
    if options.group:
        from iotctl.datasets.profiles import get_class_groups

        dropped = {old for name in options.drop for old in match_names(name, classes)}
        remaining = {history[-1] for old, history in histories.items() if old not in dropped}
        apply_mapping(get_class_groups(options.group, sorted(remaining), get_dataset_name(recipe)))
    return histories


def _read_class_map(path: Path, classes: Sequence[str], encoding: str) -> dict[str, str]:
    """Read the old and new class names from `path` in `encoding`; one must be in `classes`."""
    class_map: dict[str, str] = {}
    rows = read_config_csv(path, MAP_COLUMNS, encoding)
    mapped = {old for _, fields in rows for old in match_names(fields.get("from", ""), classes)}
    # A new name that is a case variant of an unmapped class selects that class.
    canonical_names = {name.casefold(): name for name in classes if name not in mapped}
    for line, fields in rows:
        if len(fields) < 2:
            raise IotctlError(f"{path}, line {line}: both from and to are required")
        new = canonical_names.setdefault(fields["to"].casefold(), fields["to"])
        for old in match_names(fields["from"], classes) or [fields["from"]]:
            if class_map.setdefault(old, new) != new:
                raise IotctlError(f"{path}, line {line}: {old} already maps to {class_map[old]}")
    if not set(class_map) & set(classes):
        raise IotctlError(f"{path} names none of the table's classes ({format_list(classes)})")
    return class_map


def _resolve_classes(
    names: Sequence[str], histories: Mapping[str, Sequence[str]], flag: str
) -> set[str]:
    """Return the classes whose `histories` contain one of `names`, the values of `flag`."""
    known_names = dict.fromkeys(chain(*histories.values()))
    matches = {match for name in names for match in resolve_name(name, known_names, flag, "class")}
    return {old for old, history in histories.items() if matches.intersection(history)}


def _find_benign_classes(
    new_names: Mapping[str, str], requested: set[str], recipe: Recipe
) -> set[str]:
    """Return the old classes, the keys of `new_names`, whose rows are benign after remapping.

    The `requested` classes replace the benign classes of `recipe`.
    """
    benign = (requested or set(recipe.select_benign(new_names))) & set(new_names)
    benign |= {old for old, new in new_names.items() if new.casefold() in DEFAULT_BENIGN}
    # A class that is merged into an existing benign class becomes benign.
    benign |= {old for old, new in new_names.items() if new in benign and new_names[new] == new}
    groups = {new_names[old] for old in benign}
    if mixed := [new for old, new in new_names.items() if new in groups and old not in benign]:
        raise IotctlError(
            f"{mixed[0]} would contain both benign and attack classes; "
            f"map them to different names, or add --benign {mixed[0]}"
        )
    return benign


def _check_learned_steps(recipe: Recipe, has_changes: bool, is_benign: Mapping[str, bool]) -> None:
    """Raise `IotctlError` if relabelling would invalidate a learned step of `recipe`.

    `has_changes` says whether any label changes, and `is_benign` gives each class's new status.
    """
    if recipe.find_last_step(DETECT_STEP):
        return
    if has_changes and recipe.find_last_step(BALANCE_STEP):
        raise IotctlError(
            "balance has resampled these rows by their current classes; run label before balance"
        )
    if model := recipe.find_last_step(*MODEL_STEPS):
        for name in model.params["classes"]:
            was_benign = name in model.params["benign"]
            if is_benign.get(name, was_benign) != was_benign:
                raise IotctlError(
                    f"{name} would change between benign and attack, which invalidates the "
                    "model's scores; run label before train"
                )
