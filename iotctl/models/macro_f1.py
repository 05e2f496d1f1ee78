"""The definition of macro-F1, shared by `train`, `ensemble` and `evaluate`."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotctl.models.decision import DecisionRule


def compute_macro_f1(
    true_positives: NDArray[Any], support: NDArray[Any], predicted_counts: NDArray[Any]
) -> Any:
    """Return the mean F1 of the classes that occur as a label or as a prediction.

    This is scikit-learn's definition. `true_positives`, `support` and `predicted_counts` hold one
    count per class on their last axis; other axes, such as bootstrap resamples, are preserved.
    """
    totals = support + predicted_counts
    return (2 * true_positives / np.maximum(totals, 1)).sum(-1) / (totals > 0).sum(-1)


def requires_binary_comparison(
    rule: DecisionRule,
    label_names: Collection[str],
    benign_names: Collection[str],
    is_relabelled: bool = False,
) -> bool:
    """Return whether predictions and labels are comparable only as attack against benign.

    That is so if the model of `rule` lacks one of `label_names`, and either it has none of the
    attack labels (those not in `benign_names`) or the rows were relabelled after training
    (`is_relabelled`). Otherwise a class that the model lacks counts as misclassified.
    """
    if set(rule.classes) >= set(label_names) or not rule.benign:
        return False
    attack_names = set(label_names) - set(benign_names)
    return is_relabelled or attack_names.isdisjoint(rule.classes)
