"""The steps that the reporting commands record. Their `params` are the report's `--json`."""

from collections.abc import Mapping
from typing import Any, TypedDict

from iotctl.table.steps.kind import NoReplay, StepKind

# The results of `audit`, `evaluate` and `profile-edge` are stored for the user. No stage reads
# them back from a recipe, so their keys are documented in the manual and not declared here.
type ReportParams = Mapping[str, Any]


class ExplainParams(TypedDict):
    """`importances` and `by_class` map features to mean absolute SHAP values, largest first."""

    model: str
    unit: str
    rows: int
    importances: dict[str, float]
    by_class: dict[str, dict[str, float]]
    kept: list[str] | None


class ExplainTopParams(TypedDict):
    """`top` is the number of features that `explain --top` kept."""

    top: int


AUDIT_STEP = StepKind[ReportParams]("audit", NoReplay.NOT_A_TRANSFORM)
EXPLAIN_STEP = StepKind[ExplainParams]("explain", NoReplay.NOT_A_TRANSFORM)
EVALUATE_STEP = StepKind[ReportParams]("evaluate", NoReplay.NOT_A_TRANSFORM)
PROFILE_STEP = StepKind[ReportParams]("profile-edge", NoReplay.NOT_A_TRANSFORM)
REPORT_STEPS: tuple[StepKind[Any], ...] = (AUDIT_STEP, EXPLAIN_STEP, EVALUATE_STEP, PROFILE_STEP)

EXPLAIN_TOP_STEP = StepKind[ExplainTopParams](
    "explain-top", NoReplay.NOT_A_TRANSFORM, option_keys=("top",), exported_keys=("top",)
)
