"""Select features by their mutual information with the label."""

from dataclasses import replace

import numpy as np

from iotctl.errors import IotctlError
from iotctl.prepare import mutual_information
from iotctl.prepare.split import encode_labels, select_fitting_rows
from iotctl.table.steps.models import TRAIN_STEP
from iotctl.table.steps.preparation import SELECT_STEP, SelectParams
from iotctl.table.table import Table

MAX_SCORED_ROWS = 250_000
ESTIMATORS = {
    "bins": mutual_information.estimate_with_bins,
    "knn": mutual_information.estimate_with_neighbours,
}


def select_by_information(
    table: Table,
    threshold: float | None,
    top: int | None,
    estimator: str,
    seed: int,
    as_published: bool = False,
) -> Table:
    """Keep at most `top` of the features of `table` that score above `threshold`.

    Args:
        table: A labelled table. It is split first if it has no split.
        threshold: The minimum score in nats, or None for no minimum.
        top: The maximum number of features, or None for no maximum.
        estimator: A key of ESTIMATORS.
        seed: The seed of the split, the sample and the estimator.
        as_published: Score on all rows, and mark the step as leaked.
    """
    table, training = select_fitting_rows(table, seed, as_published)
    sample = table.filter(training).sample(MAX_SCORED_ROWS, seed)
    labels, classes = encode_labels(sample)
    if len(classes) < 2:
        raise IotctlError(
            f"every training row is {classes[0]}, so no feature separates classes; "
            "add rows of another class"
        )
    if np.bincount(labels).max() < 2:
        raise IotctlError("no class has two training rows; check the label column, or add rows")
    columns = sample.read(table.features).get_columns()
    # Rounded, so that the last bits of a logarithm do not break ties between features.
    scores = (np.floor(np.array(ESTIMATORS[estimator](columns, labels, seed)) * 1e9) / 1e9).tolist()
    ranked = dict(sorted(zip(table.features, scores, strict=True), key=lambda pair: -pair[1]))
    kept = [name for name, score in ranked.items() if threshold is None or score > threshold][:top]
    entropy = mutual_information.compute_entropy(labels)
    if not kept:
        best, score = next(iter(ranked.items()))
        raise IotctlError(
            f"no feature scores above {threshold:g} nats: the best is {best} with {score:.4f}, "
            f"of a possible {entropy:.4f}; lower --threshold, or use --top N"
        )
    params: SelectParams = {
        "estimator": estimator,
        "threshold": threshold,
        "top": top,
        "seed": seed,
        "labels": {"rows": sample.row_count, "entropy": entropy},
        "scores": ranked,
        "kept": kept,
    }
    # An earlier model's inputs remain as context, because export validates the model on them.
    model_inputs = {name for model in table.recipe.find_steps(TRAIN_STEP) for name in model.inputs}
    features = tuple(name for name in table.features if name in kept)
    table = table.drop(ranked.keys() - kept - model_inputs)
    table = table.with_recipe(replace(table.recipe, features=features))
    return table.add_step(SELECT_STEP, params, inputs=features, learned=True, leaked=as_published)
