"""Find the features that contribute most to a prediction, using only the exported graph."""

import math
from collections.abc import Sequence

import numpy as np

from iotctl.inference.detector import Detector
from iotctl.inference.drift import get_medians
from iotctl.table.matrix import Floats

MAX_TOP_FEATURES = 3
MAX_BATCH_ELEMENTS = 1 << 21  # each row expands to a square matrix with a side of feature_count
EPSILON = 1e-30  # keeps the logarithm of a zero probability finite


class Explainer:
    """Compares rows with the median benign row of a model's baseline."""

    def __init__(self, detector: Detector) -> None:
        """Explain the predictions of `detector`. Without a baseline, every result is empty."""
        self._detector = detector
        manifest = detector.manifest
        self._features = manifest.features
        self._feature_indices = {name: index for index, name in enumerate(self._features)}
        self._medians = get_medians(manifest.baseline) if manifest.baseline else None

    def find_top_features(self, matrix: Floats) -> list[list[str]]:
        """Return, for each row of `matrix`, the features that raise its attack score most."""
        if self._medians is None:
            return [[] for _ in matrix]
        batch_rows = max(1, MAX_BATCH_ELEMENTS // len(self._features) ** 2)
        batches = (matrix[row : row + batch_rows] for row in range(0, len(matrix), batch_rows))
        return [
            self._select_top_features(attributions)
            for batch in batches
            for attributions in self._compute_attributions(batch, self._medians)
        ]

    def describe(self, row: Floats, features: Sequence[str]) -> list[str]:
        """Format the value and the median of `features` in `row`: "src_ports_2s=240 (usual 2)"."""
        if self._medians is None:
            return []
        return [
            f"{name}={self._format_value(name, row[index])} "
            f"(usual {self._format_value(name, self._medians[index])})"
            for name in features
            # Stored state can name a feature of a model that has since been replaced.
            if (index := self._feature_indices.get(name)) is not None
        ]

    def _compute_attributions(self, matrix: Floats, medians: Floats) -> Floats:
        """Return the attribution of each value in `matrix`, in log-odds.

        It is the gain from putting the value into the row `medians`, plus the loss from replacing
        it with its median in its own row: the first and last terms of its Shapley value.
        """
        compute_log_odds = self._compute_log_odds
        diagonal = np.eye(len(medians), dtype=bool)
        only_value = compute_log_odds(np.where(diagonal, matrix[:, None], medians))
        without_value = compute_log_odds(np.where(diagonal, medians, matrix[:, None]))
        gain = only_value - compute_log_odds(medians)
        return gain + compute_log_odds(matrix)[:, None] - without_value

    def _compute_log_odds(self, rows: Floats) -> Floats:
        """Return the log-odds of an attack for `rows`, whose last axis is the features."""
        probabilities = self._detector.predict_probabilities(rows.reshape(-1, len(self._features)))
        is_benign = self._detector.manifest.rule.is_benign
        attack, benign = (
            probabilities[:, mask].sum(axis=1) + EPSILON for mask in (~is_benign, is_benign)
        )
        return (np.log(attack) - np.log(benign)).reshape(rows.shape[:-1])

    def _select_top_features(self, attributions: Floats) -> list[str]:
        """Return the features with the largest positive `attributions`."""
        attributions = attributions.round(3)  # floating-point noise must not break ties
        order = np.argsort(-attributions, kind="stable")
        names = (self._features[index] for index in order if attributions[index] > 0)
        return list(dict.fromkeys(names))[:MAX_TOP_FEATURES]

    def _format_value(self, feature: str, value: float) -> str:
        """Format the graph input `value` of `feature`; a text feature's code becomes its text."""
        value = float(value)
        if math.isnan(value):
            return "missing"
        if codes := self._detector.manifest.codes.get(feature):
            return next((text for text, code in codes.items() if code == value), "unknown")
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
