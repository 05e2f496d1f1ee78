"""The ensemble stage: select members on validation rows, and combine their probabilities."""

from dataclasses import dataclass, replace
from typing import cast

from iotctl.errors import IotctlError
from iotctl.models.decision import ATTACK_CLASS, BENIGN_CLASS, DecisionRule
from iotctl.models.registry import PAPER_VARIANT, TUNED_VARIANT
from iotctl.models.scoring import (
    EncodedLabels,
    add_score_columns,
    apply_fpr,
    choose_evidence_thresholds,
    create_default_rule,
    get_decision_rule,
    measure_macro_f1,
    sample_validation_rows,
)
from iotctl.table.matrix import read_matrix
from iotctl.table.recipe import Json
from iotctl.table.steps.models import ENSEMBLE_STEP, TRAIN_STEP, EnsembleParams, get_variant
from iotctl.table.table import Table
from iotctl.table.versions import get_training_versions


@dataclass(frozen=True)
class EnsembleOptions:
    """The validated options of `ensemble`. Without a `variant`, the members' applies."""

    method: str
    best: int | None
    meta: str
    name: str
    fpr: float | None
    as_published: bool
    seed: int
    variant: str | None

    def to_json(self) -> Json:
        """Return the stored form, which is the key `settings` of the step."""
        return {
            "method": self.method,
            "best": self.best,
            "meta": self.meta,
            "name": self.name,
            "fpr": self.fpr,
            "as_published": self.as_published,
            "seed": self.seed,
            "variant": self.variant,
        }


def add_ensemble(table: Table, options: EnsembleOptions) -> Table:
    """Return `table` with the ensemble of its trained models that `options` describes.

    A table with a single model is returned unchanged, unless `options.fpr` sets a new threshold.
    """
    members = table.recipe.find_steps(TRAIN_STEP)
    if len(members) == 1 and options.fpr is None:
        return table
    valid_rows = sample_validation_rows(table)
    labels = EncodedLabels.from_table(valid_rows)
    needs_validation = options.best or options.fpr is not None or options.method == "stack"
    if needs_validation and not valid_rows.row_count:
        raise IotctlError(
            "--best, --fpr and stacking need validation rows; see iotctl split --ratios"
        )
    macro_f1_by_id = {
        member.id: measure_macro_f1(
            labels, get_decision_rule(member), read_matrix(valid_rows, member.params["columns"], {})
        )
        for member in members
        if valid_rows.row_count
    }
    if options.best:
        members = sorted(members, key=lambda member: -macro_f1_by_id[member.id])[: options.best]
    member_rates = [rate for member in members if (rate := member.params["fpr"]) is not None]
    fpr = min(member_rates, default=None) if options.fpr is None else options.fpr

    # These import torch, which a single model does not need.
    from iotctl.models.ensemble.combiner import Combiner, MetaInput, merge_decision_rules
    from iotctl.models.ensemble.stacking import Stacker, fit_stack

    are_all_paper = all(get_variant(member) == PAPER_VARIANT for member in members)
    variant = options.variant or (PAPER_VARIANT if are_all_paper else TUNED_VARIANT)
    meta_input = MetaInput.from_options(variant, options.as_published)
    rule = merge_decision_rules(members)
    rule = create_default_rule(table.recipe, rule.classes, rule.benign, variant)
    stack, stack_params = None, {}
    if options.method == "stack":
        if meta_input is MetaInput.ATTACK_VOTES:
            rule = _create_binary_rule(rule, EncodedLabels.from_table(table))
        stacker = Stacker(members, rule, meta_input, options.seed)
        stack = fit_stack(table, stacker, options.meta, options.as_published)
        stack_params = {
            "meta": stack.meta_learner.params,
            "meta_macro_f1": stack.macro_f1_by_learner,
        }
    meta_learner = stack.meta_learner if stack else None
    combiner = Combiner(members, options.method, meta_input, meta_learner)
    macro_f1, evidence = None, None
    if valid_rows.row_count:
        if stack:
            probabilities = stack.valid_probabilities
        else:
            probabilities = combiner.predict(read_matrix(valid_rows, combiner.columns, {}))
        rule = apply_fpr(rule, fpr, labels, probabilities)
        macro_f1 = measure_macro_f1(labels, rule, probabilities)
        evidence = choose_evidence_thresholds(valid_rows, labels, rule, probabilities)
    table, name, columns = add_score_columns(
        table, options.name, rule, combiner.columns, {}, combiner.predict
    )
    parameter_counts = [member.params["parameters"] for member in members]
    params = {
        "classes": rule.classes,
        "benign": rule.benign,
        "threshold": rule.threshold,
        "model": "ensemble",
        "method": options.method,
        "as_published": options.as_published,
        "members": [member.params["name"] for member in members],
        "member_valid_macro_f1": [macro_f1_by_id.get(member.id) for member in members],
        "seed": options.seed,
        "settings": options.to_json(),
        "fpr": fpr,
        "parameters": sum(parameter_counts) if all(parameter_counts) else 0,
        **stack_params,
        "valid_macro_f1": macro_f1,
        "name": name,
        "columns": columns,
        "variant": variant,
        "versions": get_training_versions(),
        "argmax": rule.uses_argmax,
        **({"evidence": evidence} if evidence else {}),
    }
    return table.add_step(
        ENSEMBLE_STEP,
        cast(EnsembleParams, params),  # the optional keys lie in the middle of the stored order
        arrays=meta_learner.arrays if meta_learner else {},
        inputs=dict.fromkeys(column for member in members for column in member.inputs),
        parents=members,
        learned=True,
        leaked=options.as_published and stack is not None,
    )


def _create_binary_rule(rule: DecisionRule, labels: EncodedLabels) -> DecisionRule:
    """Return `rule` with two classes. The only attack class in `labels` keeps its name."""
    if not rule.benign:
        raise IotctlError(
            "the paper's stack separates attacks from benign rows, and no class is benign; "
            "name one with iotctl label --benign CLASS"
        )
    attack_names = [name for name in labels.names if name not in labels.benign]
    attack = attack_names[0] if len(attack_names) == 1 else ATTACK_CLASS
    benign = rule.benign[0] if len(rule.benign) == 1 else BENIGN_CLASS
    return replace(rule, classes=[attack, benign], benign=[benign])
