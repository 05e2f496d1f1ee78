"""Remove private values from a recipe before it is stored in a model file.

Step parameters and arrays can hold paths, addresses and row values.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from iotctl.inference.replay import get_replay
from iotctl.table.recipe import Json, Recipe, Step
from iotctl.table.steps.kind import Imputer
from iotctl.table.steps.preparation import DERIVE_STEP
from iotctl.table.steps.registry import STEP_KINDS


def redact_recipe(recipe: Recipe, features: Sequence[str], imputer_ids: Collection[str]) -> Recipe:
    """Return `recipe` as a model file with the inputs `features` stores it.

    A step that `detect` replays stays complete. An imputer is replayed only if its id is in
    `imputer_ids`, or if it precedes a derived feature. Every other step keeps only the
    `exported_keys` of its kind.
    """
    imputer_ids = set(imputer_ids)
    for derive_step in recipe.find_steps(DERIVE_STEP):
        imputer_ids |= {step.id for step in recipe.get_ancestors(derive_step).steps}

    def redact_step(step: Step) -> Step:
        replay = get_replay(step)
        if replay and (step.id in imputer_ids or not isinstance(replay, Imputer)):
            return step
        params = _select_keys(step.params, STEP_KINDS[step.kind].exported_keys)
        return replace(step, params=params, arrays={}, inputs=())

    return Recipe(tuple(features), recipe.benign, tuple(map(redact_step, recipe.steps)))


def _select_keys(params: Mapping[str, Any], keys: Sequence[str]) -> Json:
    """Return the entries of `params` that `keys` names; `a.b` is the key `b` inside `a`."""
    selected = {}
    for key, value in params.items():
        nested_keys = [k.removeprefix(f"{key}.") for k in keys if k.startswith(f"{key}.")]
        if key in keys:
            selected[key] = value
        elif nested_keys:
            selected[key] = _select_keys(value, nested_keys)
    return selected
