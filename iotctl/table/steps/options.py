"""Read the user's options from a step of any kind."""

from collections.abc import Mapping

from iotctl.table.recipe import Json, Step
from iotctl.table.steps.registry import STEP_KINDS


def get_step_options(step: Step) -> Json:
    """Return the user's options for `step` as one flat dictionary, without the step's results."""
    kind = STEP_KINDS.get(step.kind)
    options: Json = {}
    for key in kind.option_keys if kind else ():
        if key == "settings" and isinstance(settings := step.params.get(key), Mapping):
            options |= settings
        elif key in step.params:
            options[key] = step.params[key]
    return options


def get_step_seed(step: Step) -> int | None:
    """Return the seed that `step` used, or None if it recorded none."""
    return get_step_options(step).get("seed", step.params.get("seed"))
