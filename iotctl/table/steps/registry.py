"""Every kind of step, by its stored name."""

from typing import Any

from iotctl.table.steps import (
    capture,
    datasets,
    inference,
    models,
    preparation,
    reports,
    simulation,
)
from iotctl.table.steps.kind import StepKind

_KINDS: tuple[StepKind[Any], ...] = (
    capture.EXTRACT_STEP,
    simulation.SIMULATE_STEP,
    datasets.IMPORT_STEP,
    datasets.LABEL_STEP,
    datasets.CONCATENATE_STEP,
    preparation.DERIVE_STEP,
    preparation.FILTER_TCP_STEP,
    preparation.SPLIT_STEP,
    preparation.IMPUTE_STEP,
    preparation.SELECT_STEP,
    preparation.BALANCE_STEP,
    preparation.IMAGIFY_STEP,
    *models.MODEL_STEPS,
    *reports.REPORT_STEPS,
    reports.EXPLAIN_TOP_STEP,
    inference.CALIBRATE_STEP,
    inference.DETECT_STEP,
)
STEP_KINDS = {kind.name: kind for kind in _KINDS}
