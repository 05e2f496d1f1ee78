"""Assignment of classes to rows by a rule file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from iotctl.errors import IotctlError
from iotctl.prepare.rules import NO_RULE, RuleSet
from iotctl.table.recipe import DEFAULT_BENIGN
from iotctl.table.roles import LABEL, TIMESTAMP
from iotctl.table.steps.datasets import LabelSourceJson, RuleCountJson
from iotctl.table.steps.preparation import FILTER_TCP_STEP
from iotctl.table.table import Table

BENIGN, ATTACK = "benign", "attack"


@dataclass(frozen=True)
class Assignment:
    """The classes of a table's rows before remapping.

    Attributes:
        codes: Each row's index into `classes`, or -1 for a row without a label.
        classes: The class names.
        source: The step params that say how `--rules` or `--as` assigned the classes.
    """

    codes: NDArray[np.int32]
    classes: list[str]
    source: LabelSourceJson = field(default_factory=lambda: LabelSourceJson())


def count_codes(codes: NDArray[np.int32], code_count: int) -> list[int]:
    """Count each value from 0 to `code_count - 1` in `codes`; the last count is that of -1."""
    null_count, *counts = np.bincount(codes + 1, minlength=code_count + 1).tolist()
    return [*counts, null_count]


def assign_by_rules(table: Table, rule_set: RuleSet) -> Assignment:
    """Give each row of `table` the label of its first match in `rule_set`.

    A row without a match keeps its label, or is benign if it has none.
    """
    rules = rule_set.rules
    if not rules:
        raise IotctlError(
            f"{rule_set.path} has no rules; to label every row benign, use --as benign"
        )
    rule_indices = np.concatenate([np.empty(0, np.int32), *_iter_matches(table, rule_set)])
    old_codes, old_classes = (
        table.encode_column(LABEL)
        if LABEL in table.schema
        else (np.full(table.row_count, -1, np.int32), [])
    )
    # Of several case variants, the table's is used, else the first one.
    canonical_names = {BENIGN: BENIGN} | {name.casefold(): name for name in old_classes}
    rule_labels = [rule.label or "" for rule in rules]
    rule_labels = [canonical_names.setdefault(name.casefold(), name) for name in rule_labels]
    # An index into `labels` selects a rule's label, an old label or, if it is -1, the default.
    labels = [*rule_labels, *old_classes, canonical_names[BENIGN]]
    is_kept = (rule_indices == NO_RULE) & (old_codes >= 0)
    indices = np.where(is_kept, old_codes + len(rules), rule_indices)
    counts = count_codes(indices, len(labels) - 1)
    classes = list(dict.fromkeys(compress(labels, counts)))
    code_by_class = {name: code for code, name in enumerate(classes)}
    codes = np.array([code_by_class.get(name, -1) for name in labels], np.int32)[indices]
    rule_counts = [
        RuleCountJson(line=rule.line, label=name, rows=count)
        for rule, name, count in zip(rules, labels, counts, strict=False)
    ]
    source: LabelSourceJson = {"rules": rule_counts, "unmatched": sum(counts[len(rules) :])}
    if old_classes:
        source["kept"] = int(is_kept.sum())
    return Assignment(codes, classes, source)


def _iter_matches(table: Table, rule_set: RuleSet) -> Iterator[NDArray[np.int32]]:
    """Yield `rule_set.find_first_match` for each batch of `table`."""
    columns = rule_set.select_columns(table.schema.names()) or table.schema.names()[:1]
    return map(rule_set.find_first_match, table.iter_batches(columns))


def check_classes_matched(
    table: Table, rule_set: RuleSet, rule_counts: Sequence[RuleCountJson]
) -> None:
    """Raise `IotctlError` if a class has no row, although `table` covers one of its rules.

    A rule of `rule_set` is covered if some row has its capture and time. Its address or port is
    then probably mistyped, and the attack would be learned as benign. `rule_counts` has the rows
    of each rule.
    """
    matched_classes = {count["label"] for count in rule_counts if count["rows"]}
    columns = [TIMESTAMP, "protocol"] if table.recipe.find_steps(FILTER_TCP_STEP) else [TIMESTAMP]
    scopes = [
        rule.restrict_conditions(columns)
        for rule, count in zip(rule_set.rules, rule_counts, strict=True)
        if count["label"] not in matched_classes and count["label"].casefold() not in DEFAULT_BENIGN
    ]
    for indices in _iter_matches(table, RuleSet(rule_set.path, scopes)) if scopes else ():
        if (index := int(indices.max())) != NO_RULE:
            raise IotctlError(
                f"{rule_set.path}, line {scopes[index].line}: no row gets the class "
                f"{scopes[index].label}; check the rule and those above it, or give "
                "--allow-unmatched"
            )
