"""The steps that `calibrate` and `detect` record."""

from typing import NotRequired, TypedDict, cast

from iotctl.table.steps.kind import NoReplay, StepKind
from iotctl.table.steps.models import MODEL_STEPS, ClassifierParams


class CalibrateParams(TypedDict):
    """The requested rate, the number of benign flows, and the resulting threshold."""

    fpr: float
    flows: int
    threshold: float


class DetectParams(ClassifierParams):
    """`model` is the id of the model file; `unscored` counts the rows that a filter excluded."""

    rows: int
    unscored: int
    variant: NotRequired[str]


CALIBRATE_STEP = StepKind[CalibrateParams](
    "calibrate",
    NoReplay.NOT_A_TRANSFORM,
    option_keys=("fpr",),
    exported_keys=("fpr", "flows", "threshold"),
)
DETECT_STEP = StepKind[DetectParams](
    "detect",
    NoReplay.NOT_A_TRANSFORM,
    exported_keys=("model", "name", "variant", "threshold", "rows", "unscored"),
)
CLASSIFIER_STEPS = cast("tuple[StepKind[ClassifierParams], ...]", (*MODEL_STEPS, DETECT_STEP))
