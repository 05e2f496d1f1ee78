"""The declaration of a step kind: its stored keys, its exported keys and its replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypedDict, TypeIs

if TYPE_CHECKING:
    from iotctl.table.recipe import Step

type AnyParams = Mapping[str, object]


class InputFileJson(TypedDict):
    """The base `name` of an input file, and the `sha256` of its bytes as stored."""

    name: str
    sha256: str


class NoReplay(Enum):
    """The reason why `detect` runs no function for a step."""

    NOT_A_TRANSFORM = auto()  # it changes no feature value of a real row
    IN_GRAPH = auto()  # the exported graph contains its transform
    UNSUPPORTED = auto()  # it transforms features and cannot be replayed; `export` refuses it


@dataclass(frozen=True)
class Replay:
    """A stage function that `detect` calls with a stored step and a data frame.

    `function_name` has the form `module:function`, so the stage's module is imported only when a
    model uses it.
    """

    function_name: str

    def load_function(self) -> Any:
        """Import and return the stage function."""
        return resolve_name(self.function_name)


class RowFilter(Replay):
    """The function returns a boolean series that selects the rows to score."""


class ColumnTransform(Replay):
    """The function returns a frame of new columns, computed from `step.inputs`."""


class Imputer(Replay):
    """The function returns the frame with the missing values of `step.inputs` filled."""


@dataclass(frozen=True)
class StepKind[Params: AnyParams]:
    """A kind of step, whose `params` have the type `Params`.

    The keys of `Params`, a TypedDict, are the stored JSON keys. They are part of the file format
    and of each step's id, so they are never renamed.

    Attributes:
        name: The stored value of `Step.kind`.
        replay: How `detect` applies the step to new rows.
        option_keys: The keys that hold the user's options. All other keys hold results.
        exported_keys: The keys that a model file may hold; `a.b` is the key `b` inside `a`. The
            other keys can contain paths, addresses or row values. A step that `detect` replays
            is exported complete, with its arrays.
    """

    name: str
    replay: Replay | NoReplay
    option_keys: tuple[str, ...] = ()
    exported_keys: tuple[str, ...] = ()

    def matches(self, step: Step[AnyParams]) -> TypeIs[Step[Params]]:
        """Return whether `step` has this kind, and narrow the type of its `params`."""
        return step.kind == self.name
