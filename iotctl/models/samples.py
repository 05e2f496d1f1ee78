"""Weighting of the rows that models are fitted on."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from iotctl.models.base import Samples
from iotctl.table.matrix import BLOCK_ROWS, Floats, find_unique_rows, hash_rows
from iotctl.table.recipe import Recipe
from iotctl.table.steps.preparation import BALANCE_STEP

# A row that occurs n times has the weight n ** DUPLICATE_EXPONENT, so that one flood of identical
# rows does not dominate the loss.
DUPLICATE_EXPONENT = 0.5
# Rows are sampled by weight only as far as leaves about this many.
MIN_SAMPLED_ROWS = 100_000
CLASS_WEIGHT_EXPONENTS = {None: 0.0, "none": 0.0, "sqrt": 0.5, "balanced": 1.0}


def build_index_map(names: Sequence[str], target_names: Sequence[str]) -> NDArray[np.int32]:
    """Return the index in `target_names` of each of `names`, or -1 if it is absent.

    An extra last entry maps the code -1, which stands for null, to itself.
    """
    indices = {name: index for index, name in enumerate(target_names)}
    return np.array([*(indices.get(name, -1) for name in names), -1], np.int32)


def create_samples(x: Floats, y: NDArray[np.int32], row_weights: Floats | None = None) -> Samples:
    """Return the rows `x` with the classes `y` and `row_weights`, which default to 1."""
    if row_weights is None or not len(y):
        return Samples(x, y, np.ones(len(y), np.float32))
    return Samples(x, y, row_weights / row_weights.mean())


def sample_by_weight(row_weights: Floats, y: NDArray[np.int32], seed: int) -> Floats:
    """Return weights that equal `row_weights` in expectation, and are 0 for most light rows.

    A row below a cutoff is kept with a probability proportional to its weight, drawn with `seed`,
    and then has the cutoff as its weight. The cutoff is at most 1. It is lower where that would
    discard rows of a small table or of equal weights. The heaviest row of each class in `y` stays.
    """
    total = float(row_weights.sum(dtype=np.float64))
    if not total:
        return row_weights
    typical_weight = float(np.square(row_weights, dtype=np.float64).sum()) / total
    cutoff = min(1, typical_weight, total / MIN_SAMPLED_ROWS)
    is_kept = np.random.default_rng(seed).random(len(y)) * cutoff < row_weights
    for class_index in np.setdiff1d(y[row_weights > 0], y[is_kept]):
        is_kept[np.argmax(row_weights * (y == class_index))] = True
    return np.where(is_kept, np.maximum(row_weights, cutoff), 0).astype(np.float32)


def deduplicate_with_weights(
    x: Floats, y: NDArray[np.int32], row_weights: Floats | None = None
) -> Samples:
    """Return each distinct pair of a row of `x` and its class in `y` once, with a weight.

    The classes of identical rows keep their proportions of `row_weights`, so the conditional
    probabilities are unchanged. `x` is overwritten, to avoid a second copy.
    """
    if not len(y):
        return create_samples(x, y)
    row_ids = find_unique_rows(hash_rows(x))[1]
    first_indices, pair_ids = find_unique_rows((row_ids * (y.max() + 1) + y).astype(np.uint64))
    duplicate_counts = np.bincount(row_ids)[row_ids[first_indices]]
    weights = np.bincount(pair_ids, row_weights) * duplicate_counts ** (DUPLICATE_EXPONENT - 1)
    for start in range(0, len(first_indices), BLOCK_ROWS):
        block = first_indices[start : start + BLOCK_ROWS]
        x[start : start + len(block)] = x[block]
    weights = (weights / weights.mean()).astype(np.float32)
    return Samples(x[: len(first_indices)], y[first_indices], weights)


def compute_class_weights(samples: Samples, scheme: str | None) -> NDArray[np.floating]:
    """Return the weight of each class of `samples` under the `--class-weight` value `scheme`."""
    return np.bincount(samples.y, samples.weights) ** -CLASS_WEIGHT_EXPONENTS[scheme]


def apply_class_weights(samples: Samples, class_weights: NDArray[np.floating]) -> Samples:
    """Return `samples` with each row's weight multiplied by its entry in `class_weights`."""
    weights = samples.weights * class_weights[samples.y]
    if len(weights):
        weights /= weights.mean()
    return Samples(samples.x, samples.y, weights.astype(np.float32))


def compute_prior_correction(recipe: Recipe, classes: Sequence[str]) -> Floats:
    """Return, for each of `classes`, its row count before `balance` divided by its count after.

    The ratios of all leak-free `balance` steps in `recipe` are multiplied.
    """
    correction = np.ones(len(classes), np.float32)
    for step in recipe.find_steps(BALANCE_STEP):
        before, after = step.params["before"], step.params["after"]
        if not step.leaked:
            correction *= [before[name] / after[name] if after.get(name) else 1 for name in classes]
    return correction
