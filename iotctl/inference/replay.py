"""Apply the recipe steps that are not part of an exported graph to new rows.

The declaration of each step's kind says whether and how it is replayed; see `table.steps.kind`.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl

from iotctl.errors import IotctlError, format_list
from iotctl.table.matrix import to_matrix
from iotctl.table.recipe import Recipe, Step
from iotctl.table.steps.kind import ColumnTransform, Imputer, NoReplay, Replay, RowFilter
from iotctl.table.steps.preparation import DERIVE_STEP
from iotctl.table.steps.registry import STEP_KINDS


def get_replay(step: Step) -> Replay | None:
    """Return how `step` is replayed, or None if it needs no replay.

    Raise `IotctlError` if this version cannot replay it, because skipping a transform would give
    the model other values than it was trained on.
    """
    if step.kind not in STEP_KINDS:
        raise IotctlError(
            f"the model depends on a step of the unknown kind {step.kind!r}; upgrade iotctl"
        )
    match replay := STEP_KINDS[step.kind].replay:
        case ColumnTransform() | RowFilter() | Imputer():
            return replay
        case NoReplay.NOT_A_TRANSFORM | NoReplay.IN_GRAPH:
            return None
    raise IotctlError(
        f"the model depends on the step {step.kind!r}, which cannot be applied to new rows; "
        "train it without that step"
    )


class RecipeReplayer:
    """The replayed steps of one recipe, in recipe order."""

    def __init__(self, recipe: Recipe) -> None:
        """Collect the steps of `recipe`. Raise `IotctlError` if one cannot be replayed."""
        self._recipe = recipe
        self._replays = {step: replay for step in recipe.steps if (replay := get_replay(step))}
        self._derived: dict[str, Step] = {}
        for step in recipe.find_steps(DERIVE_STEP):
            earlier = self._derived.setdefault(step.params["name"], step)
            if earlier.params != step.params:
                raise IotctlError(
                    f"two members derive {step.params['name']} differently; rename one of them"
                )

    def list_raw_columns(self, features: Iterable[str]) -> list[str]:
        """Return the columns of raw rows that the model's `features` and the steps need."""
        names = [*features, *(name for step in self._replays for name in step.inputs)]
        return [name for name in dict.fromkeys(names) if name not in self._derived]

    def add_derived_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with the columns of every column transform added or replaced."""
        for step in self._derived.values():
            require_columns(frame, step.inputs)
            compute = self._replays[step].load_function()
            frame = frame.with_columns(compute(step, self._prepare_inputs(step, frame)))
        return frame

    def find_kept_rows(self, frame: pl.DataFrame) -> pl.Series:
        """Return the mask of the rows of `frame` that pass every row filter."""
        is_kept = pl.repeat(True, frame.height, eager=True)
        for step, replay in self._replays.items():
            if isinstance(replay, RowFilter):
                if not self._derived.keys().isdisjoint(step.inputs):
                    frame = self.add_derived_columns(frame)
                require_columns(frame, step.inputs)
                is_kept &= replay.load_function()(step, self._prepare_inputs(step, frame))
        return is_kept

    def impute_rows(self, frame: pl.DataFrame, step_ids: Iterable[str]) -> pl.DataFrame:
        """Return `frame` after the imputer steps `step_ids`, applied in that order."""
        for step in map(self._recipe.get_step, step_ids):
            require_columns(frame, step.inputs)
            frame = self._replays[step].load_function()(step, frame)
        return frame

    def _prepare_inputs(self, step: Step, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with the inputs of `step` as its ancestors left them in training."""
        for ancestor in self._recipe.get_ancestors(step).steps:
            if isinstance(self._replays.get(ancestor), Imputer):
                columns = [frame[name] for name in step.inputs if name in ancestor.inputs]
                if columns and np.isnan(to_matrix(columns, {})).any():
                    frame = self.impute_rows(frame, [ancestor.id])
        return frame


def require_columns(frame: pl.DataFrame, names: Iterable[str]) -> None:
    """Raise `IotctlError` unless `frame` has a column for each of `names`."""
    present = set(frame.columns)
    if missing := [name for name in dict.fromkeys(names) if name not in present]:
        raise IotctlError(
            f"the model needs columns that the input lacks: {format_list(missing, 5)}"
        )
