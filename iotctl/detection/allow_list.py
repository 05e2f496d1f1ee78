"""The rules of `--allow`, applied to flows in the direction in which alerts report them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from iotctl.datasets.names import match_names
from iotctl.detection.alerts.classes import normalize_flow_direction
from iotctl.detection.alerts.conventions import ARP_SPOOF
from iotctl.errors import IotctlError
from iotctl.prepare.rules import NO_RULE, LabelRule, RuleSet, read_rules
from iotctl.table.roles import PREDICTION


class AllowList:
    """A `rule_set` of allowed traffic.

    Attributes:
        keys: A string that identifies the conditions of each rule. Counters use it
            instead of the line number, so that they stay with their rule when the file is edited.
    """

    def __init__(
        self, path: Path, encoding: str | None, classes: Sequence[str], benign: Sequence[str]
    ) -> None:
        """Read `path` with `encoding`. A rule's label must be in `classes` and not in `benign`."""
        self.rule_set: RuleSet = read_rules(path, labelled=False, encoding=encoding)
        self.rule_set.check_classes(classes)
        for rule in self.rule_set.rules:
            if rule.label and match_names(rule.label, benign):
                raise IotctlError(
                    f"{path}, line {rule.line}: the rule would allow nothing, because its label "
                    f"{rule.label} is not an attack; name an attack class or leave the label empty"
                )
        self.keys = [_get_rule_key(rule) for rule in self.rule_set.rules]

    def match_rules(self, scored: pl.DataFrame) -> pl.Series:
        """Return the key of the first rule that each row of `scored` matches, or null."""
        flows, rules = normalize_flow_direction(scored), self.rule_set.rules
        rule_indices = self.rule_set.find_first_match(flows)
        is_forged = flows[PREDICTION].eq_missing(ARP_SPOOF)
        if is_forged.any():
            # A forged packet has its victim's address, so a rule for that host must not match it.
            indices = [
                i for i, rule in enumerate(rules) if rule.label or "src_mac" in rule.intervals
            ]
            explicit_rules = replace(self.rule_set, rules=[rules[index] for index in indices])
            matches = explicit_rules.find_first_match(flows.filter(is_forged))
            rule_indices[is_forged.to_numpy()] = np.array([*indices, NO_RULE])[matches]
        return pl.Series("rule", [*self.keys, None], pl.String).gather(rule_indices)


def _get_rule_key(rule: LabelRule) -> str:
    """Return a string that identifies the conditions of `rule`, independent of its line."""
    return repr((rule.label, rule.capture, sorted(rule.intervals.items()), rule.is_bidirectional))
