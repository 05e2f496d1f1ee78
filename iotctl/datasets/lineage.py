"""The steps that `import` retains from inputs that already have a recipe."""

from collections.abc import Sequence
from itertools import takewhile

from iotctl.errors import IotctlError
from iotctl.table.meter_settings import check_meter_settings
from iotctl.table.recipe import Recipe, Step
from iotctl.table.steps.datasets import IMPORT_STEP, LABEL_STEP
from iotctl.table.steps.inference import DETECT_STEP
from iotctl.table.steps.models import is_model_step
from iotctl.table.steps.preparation import FILTER_TCP_STEP


def select_parent_recipes(inputs: Sequence[tuple[str, Recipe | None]]) -> list[Recipe]:
    """Return the steps that produced the rows of each of `inputs`, a list of (name, recipe).

    `detect` needs these steps to meter and filter packets in the same way, and `split --test` to
    remap classes. The result is empty unless every input has such steps.
    """
    check_meter_settings(inputs)
    named_recipes = [(name, recipe) for name, recipe in inputs if recipe]
    for name, recipe in named_recipes:
        _check_unprepared(name, recipe)
        first_name, first = named_recipes[0]
        if bool(recipe.find_steps(FILTER_TCP_STEP)) != bool(first.find_steps(FILTER_TCP_STEP)):
            raise IotctlError(
                f"only one of {first_name} and {name} has been through filter-tcp; "
                "run filter-tcp after import"
            )
    recipes = [_drop_model_steps(recipe) for _, recipe in named_recipes]
    is_complete = len(recipes) == len(inputs) and all(recipe.steps for recipe in recipes)
    return recipes if is_complete else []


def get_dataset_name(recipe: Recipe) -> str | None:
    """Return the name of the profile that the last import in `recipe` used, or None."""
    step = recipe.find_last_step(IMPORT_STEP)
    return step.params.get("dataset") if step else None


def find_labelling_steps(recipe: Recipe) -> list[Step]:
    """Return the last import in `recipe` that selected the label column, and later label steps.

    If there is no such import, all label steps are returned.
    """
    steps: list[Step] = []
    for step in recipe.steps:
        if LABEL_STEP.matches(step):
            steps.append(step)
        elif IMPORT_STEP.matches(step) and not step.params.get("kept_labels"):
            steps = [step]
    return steps


def _drop_model_steps(recipe: Recipe) -> Recipe:
    """Return the steps of `recipe` that precede its first learned step or `detect` step."""
    steps = takewhile(lambda step: not step.learned and not DETECT_STEP.matches(step), recipe.steps)
    return Recipe(steps=tuple(steps))


def _check_unprepared(name: str, recipe: Recipe) -> None:
    """Raise `IotctlError` if the `recipe` of the input `name` has a fitted transform.

    After an import, imputed, selected or resampled rows would look like raw data, and a new split
    would leak. A step that is already marked as leaked is accepted, because the mark is retained.
    """
    for step in recipe.steps:
        if step.learned and not step.leaked and not is_model_step(step):
            stage = step.kind.removesuffix("-top")
            raise IotctlError(
                f"{name} has been through {stage}, and a new recipe would hide what that learned "
                f"from the training rows; run import before {stage}"
            )
