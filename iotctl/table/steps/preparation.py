"""The steps that the stages between labelling and training record."""

from typing import NotRequired, TypedDict

from iotctl.table.steps.kind import ColumnTransform, Imputer, NoReplay, RowFilter, StepKind


class DeriveParams(TypedDict):
    name: str
    expression: str
    numeric_inputs: list[str]


class FilterParams(TypedDict):
    """Empty: the step's only input is the protocol column."""


class SplitParams(TypedDict):
    by: str | None
    seed: int
    ratios: list[float] | None
    folds: int | None
    fold: int | None
    hold_out: list[str]
    test_file: NotRequired[bool]


class ImputeParams(TypedDict):
    k: int
    donors: int
    seed: int
    empty: list[str]


class LabelEntropyJson(TypedDict):
    rows: int
    entropy: float


class SelectParams(TypedDict):
    estimator: str
    threshold: float | None
    top: int | None
    seed: int
    labels: LabelEntropyJson
    scores: dict[str, float]
    kept: list[str]


class BalanceParams(TypedDict):
    method: str
    to: int | None
    k: int
    seed: int
    before: dict[str, int]
    after: dict[str, int]


class ImagifyParams(TypedDict):
    height: int
    width: int
    vocabulary: dict[str, list[str]]
    rows_left_over: NotRequired[int]
    classes_lost: NotRequired[list[str]]


DERIVE_STEP = StepKind[DeriveParams](
    "derive",
    ColumnTransform("iotctl.prepare.derive:compute_feature"),
    option_keys=("name", "expression"),
)
FILTER_TCP_STEP = StepKind[FilterParams](
    "filter-tcp", RowFilter("iotctl.prepare.filter_tcp:find_kept_rows")
)
SPLIT_STEP = StepKind[SplitParams](
    "split",
    NoReplay.NOT_A_TRANSFORM,
    option_keys=("by", "seed", "ratios", "folds", "fold", "hold_out", "test_file"),
    exported_keys=("seed", "folds", "fold", "test_file"),
)
IMPUTE_STEP = StepKind[ImputeParams](
    "impute-knn",
    Imputer("iotctl.prepare.impute:impute_rows"),
    option_keys=("k", "donors", "seed"),
    exported_keys=("k", "donors", "seed"),
)
SELECT_STEP = StepKind[SelectParams](
    "mi-select",
    NoReplay.NOT_A_TRANSFORM,
    option_keys=("estimator", "threshold", "top", "seed"),
    exported_keys=("estimator", "threshold", "top", "seed"),
)
BALANCE_STEP = StepKind[BalanceParams](
    "balance",
    NoReplay.NOT_A_TRANSFORM,
    option_keys=("method", "to", "k", "seed"),
    exported_keys=("method", "to", "k", "seed"),
)
IMAGIFY_STEP = StepKind[ImagifyParams](
    "imagify", NoReplay.IN_GRAPH, exported_keys=("height", "width")
)
