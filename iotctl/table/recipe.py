"""The recipe: which columns are features, and the graph of steps that made the table."""

import base64
import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from iotctl.errors import IotctlError
from iotctl.table.steps.kind import AnyParams, StepKind
from iotctl.table.steps.models import MODEL_STEPS, ModelParams

# Version 2 added step kinds and model arrays. A version 1 recipe is a valid version 2 recipe.
FORMAT_VERSION = 2
RECIPE_KEY = "iotctl.recipe"
ARRAYS_KEY = "iotctl.arrays."
# pyarrow and pandas cannot open a footer that holds one very large value.
CHUNK_CHARACTERS = 32 << 20
DEFAULT_BENIGN = ("benign", "normal")

Json = dict[str, Any]
Arrays = dict[str, NDArray[Any]]


def to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON types: numpy to Python, and NaN and infinities to None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_version(version: int, max_version: int, origin: str) -> None:
    """Raise `IotctlError` if the file `origin` has a `version` newer than `max_version`."""
    if version > max_version:
        raise IotctlError(
            f"{origin} has format version {version}, and this iotctl reads up to {max_version}; "
            "upgrade iotctl"
        )


@dataclass(frozen=True, eq=False)
class Step[Params: AnyParams = AnyParams]:
    """The record of one stage. `table.steps` declares the type of `params` for each `kind`.

    Attributes:
        id: A digest of all other attributes.
        kind: The `name` of a `StepKind`.
        parents: The ids of the steps whose output this step read.
        inputs: The columns that the step reads.
        params: The options and the results, as JSON values.
        learned: Whether the step was fitted on rows.
        leaked: Whether the step or an ancestor was fitted on test rows.
        arrays: The fitted weights.
    """

    id: str
    kind: str
    parents: Sequence[str]
    inputs: Sequence[str]
    params: Params
    learned: bool
    leaked: bool
    arrays: Arrays = field(default_factory=dict, repr=False)

    def to_json(self) -> Json:
        """Return the stored form, which excludes `arrays`."""
        return {
            "id": self.id,
            "kind": self.kind,
            "parents": list(self.parents),
            "inputs": list(self.inputs),
            "params": to_json_value(self.params),
            "learned": self.learned,
            "leaked": self.leaked,
        }

    @staticmethod
    def from_json(document: Json) -> Step:
        """Return the step that `document` stores, without arrays."""
        return Step(
            id=document["id"],
            kind=document["kind"],
            parents=document["parents"],
            inputs=document["inputs"],
            params=document["params"],
            learned=document["learned"],
            leaked=document["leaked"],
        )


@dataclass(frozen=True)
class Recipe:
    """A table's feature columns, benign classes and steps. Parents precede their children.

    Columns that are neither in `features` nor reserved are context.
    """

    features: tuple[str, ...] = ()
    benign: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()

    def add_step[Params: AnyParams](
        self,
        kind: StepKind[Params],
        params: Params,
        *,
        arrays: Arrays | None = None,
        inputs: Iterable[str] = (),
        parents: Iterable[Step] | None = None,
        learned: bool = False,
        leaked: bool = False,
    ) -> Recipe:
        """Return the recipe with a new step of `kind`. `parents` defaults to the last step."""
        parents = list(self.steps[-1:] if parents is None else parents)
        step: Step = Step(
            id="",
            kind=kind.name,
            parents=[parent.id for parent in parents],
            inputs=list(inputs),
            params=to_json_value(params),
            learned=learned,
            leaked=leaked or any(parent.leaked for parent in parents),
            arrays={name: np.array(a, order="C", copy=None) for name, a in (arrays or {}).items()},
        )
        digest = hashlib.sha256(json.dumps(step.to_json()).encode())
        for name in sorted(step.arrays):
            digest.update(step.arrays[name].data)
        return replace(self, steps=(*self.steps, replace(step, id=digest.hexdigest()[:12])))

    def merge_steps(self, others: Iterable[Recipe]) -> Recipe:
        """Return the recipe with the union of its own steps and those of `others`."""
        steps = {step.id: step for recipe in (self, *others) for step in recipe.steps}
        return replace(self, steps=tuple(steps.values()))

    def find_steps[Params: AnyParams](self, *kinds: StepKind[Params]) -> list[Step[Params]]:
        """Return the steps that have one of `kinds`, in recipe order."""
        return [step for step in self.steps for kind in kinds if kind.matches(step)]

    def find_last_step[Params: AnyParams](self, *kinds: StepKind[Params]) -> Step[Params] | None:
        """Return the last step that has one of `kinds`, or None."""
        return next(reversed(self.find_steps(*kinds)), None)

    def get_last_step[Params: AnyParams](self, kind: StepKind[Params]) -> Step[Params]:
        """Return the last step of `kind`, which the caller knows to exist."""
        return self.find_steps(kind)[-1]

    def get_step(self, step_id: str) -> Step:
        """Return the step whose id is `step_id`."""
        return next(step for step in self.steps if step.id == step_id)

    def get_ancestors(self, step: Step) -> Recipe:
        """Return the recipe with only `step` and its ancestors."""
        ancestor_ids = {step.id}
        for candidate in reversed(self.steps):
            if candidate.id in ancestor_ids:
                ancestor_ids.update(candidate.parents)
        return replace(self, steps=tuple(s for s in self.steps if s.id in ancestor_ids))

    @property
    def leaked(self) -> bool:
        """Whether any step was fitted on test rows."""
        return any(step.leaked for step in self.steps)

    @property
    def first_learned_step(self) -> Step | None:
        """The first step that was fitted on rows, or None."""
        return next((step for step in self.steps if step.learned), None)

    @property
    def final_model(self) -> Step[ModelParams]:
        """The model that wrote `prediction` and `score`."""
        if step := self.find_last_step(*MODEL_STEPS):
            return step
        raise IotctlError("the table has no model; pipe it through iotctl train first")

    def select_benign(self, classes: Iterable[str]) -> list[str]:
        """Return the `classes` that are in `benign`, else those in DEFAULT_BENIGN, in any case."""
        names = list(classes)
        for benign in (self.benign, DEFAULT_BENIGN):
            folded = {name.casefold() for name in benign}
            if matches := [name for name in names if name.casefold() in folded]:
                return matches
        return []

    def to_json(self) -> Json:
        """Return the stored form, which excludes the steps' arrays."""
        return {
            "version": FORMAT_VERSION,
            "features": list(self.features),
            "benign": list(self.benign),
            "steps": [step.to_json() for step in self.steps],
        }

    def pack_arrays(self) -> bytes:
        """Serialize the arrays of all steps as safetensors, keyed by `STEP_ID/NAME`."""
        named = {f"{s.id}/{name}": array for s in self.steps for name, array in s.arrays.items()}
        return safetensors.numpy.save(named) if named else b""

    @staticmethod
    def from_json(document: Json, packed_arrays: bytes, origin: str) -> Recipe:
        """Rebuild a recipe from `to_json` and `pack_arrays`. `origin` names the file in errors."""
        check_version(document["version"], FORMAT_VERSION, origin)
        steps = {step.id: step for step in map(Step.from_json, document["steps"])}
        if packed_arrays:
            for key, array in sorted(safetensors.numpy.load(packed_arrays).items()):
                step_id, name = key.split("/", 1)
                steps[step_id].arrays[name] = array
        return Recipe(tuple(document["features"]), tuple(document["benign"]), tuple(steps.values()))

    def to_footer(self) -> dict[str, str]:
        """Return the Parquet key-value metadata that stores the recipe."""
        text = base64.b64encode(self.pack_arrays()).decode()
        footer = {RECIPE_KEY: json.dumps(self.to_json())}
        for index, start in enumerate(range(0, len(text), CHUNK_CHARACTERS)):
            footer[f"{ARRAYS_KEY}{index:04}"] = text[start : start + CHUNK_CHARACTERS]
        return footer

    @staticmethod
    def from_footer(footer: Mapping[bytes, bytes], origin: str) -> Recipe | None:
        """Return the recipe in the Parquet metadata `footer`, or None if it has none."""
        if RECIPE_KEY.encode() not in footer:
            return None
        chunks = [footer[key] for key in sorted(footer) if key.startswith(ARRAYS_KEY.encode())]
        try:
            document = json.loads(footer[RECIPE_KEY.encode()])
            return Recipe.from_json(document, base64.b64decode(b"".join(chunks)), origin)
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise IotctlError(f"{origin} has a corrupt recipe ({error}); write it again") from error
