"""Fit a model's threshold and drift baseline to a site's benign traffic."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from iotctl.errors import IotctlError
from iotctl.inference.detector import Detector
from iotctl.inference.drift import compute_baseline
from iotctl.inference.model_file import Manifest
from iotctl.models.decision import compute_threshold
from iotctl.table.matrix import Floats
from iotctl.table.steps.inference import CALIBRATE_STEP, CalibrateParams

MAX_BASELINE_ROWS = 50_000
# With no false positive in n flows, the true rate is below 3/n at 95% confidence.
RULE_OF_THREE = 3


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate_model`.

    Attributes:
        threshold: The new threshold.
        previous_threshold: The threshold of the input model.
        flow_count: The number of benign flows that were scored.
        required_flow_count: The number that the rate needs. With fewer, the threshold is never
            lowered.
        false_positives: The number of the flows that score above `threshold`.
        previous_false_positives: The number that the input model flags.
    """

    threshold: float
    previous_threshold: float
    flow_count: int
    required_flow_count: int
    false_positives: int
    previous_false_positives: int


def calibrate_detector(
    detector: Detector, benign_batches: Iterable[pl.DataFrame], fpr: float
) -> tuple[Manifest, Calibration]:
    """Return the manifest under which `detector` flags at most `fpr` of `benign_batches`."""
    manifest = detector.manifest
    if not manifest.benign:
        raise IotctlError(
            "the model has no benign class, so it has no false positive rate to set; "
            "train it again after iotctl label --benign CLASS"
        )
    scores, flagged_count, sample = _score_and_sample(detector, benign_batches)
    if not len(scores):
        raise IotctlError("the input has no benign flow that the model scores; record for longer")
    required_count = math.ceil(RULE_OF_THREE / fpr)
    # Too few flows can show that the threshold is too low, but not that it is too high.
    min_threshold = manifest.threshold if len(scores) < required_count else 0
    threshold = compute_threshold(scores, fpr, min_threshold)
    params = CalibrateParams(fpr=fpr, flows=len(scores), threshold=threshold)
    calibrated_manifest = replace(
        manifest,
        threshold=threshold,
        fpr=fpr,
        uses_argmax=False,
        baseline=compute_baseline(sample),
        recipe=manifest.recipe.add_step(CALIBRATE_STEP, params, learned=True),
    )
    return calibrated_manifest, Calibration(
        threshold=threshold,
        previous_threshold=manifest.threshold,
        flow_count=len(scores),
        required_flow_count=required_count,
        false_positives=int((scores > np.float32(threshold)).sum()),
        previous_false_positives=flagged_count,
    )


def _score_and_sample(
    detector: Detector, batches: Iterable[pl.DataFrame]
) -> tuple[Floats, int, Floats]:
    """Return the scores of `detector` for `batches`, its flagged row count, and sampled inputs."""
    rule, scores, flagged_count = detector.manifest.rule, [np.empty(0, np.float32)], 0
    sample, stride = np.empty((0, len(detector.manifest.features)), np.float32), 1
    for batch in batches:
        matrix = detector.build_matrix(batch.filter(detector.find_scorable_rows(batch)))
        probabilities = detector.predict_probabilities(matrix)
        scores.append(rule.compute_scores(probabilities))
        flagged_count += int((~rule.is_benign)[rule.predict(probabilities)].sum())
        sample = np.concatenate([sample, matrix[::stride]])
        while len(sample) > MAX_BASELINE_ROWS:
            sample, stride = sample[::2], 2 * stride
    return np.concatenate(scores), flagged_count, sample
