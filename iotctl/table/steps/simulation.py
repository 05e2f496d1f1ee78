"""The step that `simulate` records."""

from typing import TypedDict

from iotctl.table.steps.kind import NoReplay, StepKind


class SimulationSettingsJson(TypedDict):
    attacks: list[str]
    sites: int
    seed: int
    rate: float | None
    padding: int


class TrainingDefaultsJson(TypedDict):
    """The values that `train` uses for options that the user did not set."""

    monotone: list[str]
    weight: str
    rounds: int
    threshold: float


class SimulateParams(TypedDict):
    """`split_by` is the column whose groups the default split keeps complete."""

    settings: SimulationSettingsJson
    captures: int
    episodes: dict[str, int]
    split_by: str
    training: TrainingDefaultsJson


SIMULATE_STEP = StepKind[SimulateParams](
    "simulate",
    NoReplay.NOT_A_TRANSFORM,
    option_keys=("settings",),
    exported_keys=("settings", "captures", "episodes"),
)
