"""The step that `extract` records."""

from typing import NotRequired, TypedDict

from iotctl.table.steps.kind import NoReplay, StepKind


class MeterSettingsJson(TypedDict):
    """The stored form of `MeterSettings`."""

    dialect: str
    flow_timeout: float
    activity_timeout: float
    max_flows: int
    tunnels: bool


class CaptureStatsJson(TypedDict):
    """The stored form of `CaptureStats`."""

    captures: int
    packets: int
    flows: int
    out_of_order: int
    clock_jumps: int
    untimed: int
    table_full: int
    cut_off: int
    outlier_timestamps: NotRequired[int]
    one_way_flows: NotRequired[int]
    two_way_flows: NotRequired[int]
    in_flows: int
    skipped: dict[str, int]


class CaptureFileJson(TypedDict):
    """A capture's base `name`, its size, and the SHA-256 of its first and last MiB as stored."""

    name: str
    bytes: int
    sampled_sha256: str


class ExtractParams(TypedDict):
    """The meter's settings, the counts of the packets that it read, and their files."""

    settings: MeterSettingsJson
    packets: CaptureStatsJson
    inputs: NotRequired[list[CaptureFileJson]]  # absent if an input is a pipe


# `detect` meters captures with the settings in the model's manifest.
EXTRACT_STEP = StepKind[ExtractParams]("extract", NoReplay.NOT_A_TRANSFORM, ("settings",))
