"""Score a model file's boosted trees with the compiled kernel, which is faster than the graph.

The file stores the trees a second time, as compact arrays. If they are the whole model, the graph
is never loaded. If they are members of an ensemble, their probabilities are appended to the graph's
input, and the graph skips those members; see `export.tree_members`.
"""

from collections.abc import Callable
from itertools import count, takewhile

import numpy as np

from iotctl.models.base import FittedModel, Predict, apply_prior_correction
from iotctl.models.trees.tree_model import TreeModel
from iotctl.table.matrix import Floats
from iotctl.table.recipe import Arrays

# The prefixes of the array names. Each group is a `TreeModel`, `input_indices` and `correction`.
MODEL_PREFIX = "model/"
MEMBER_PREFIX = "member{}/"


def needs_graph(tree_arrays: Arrays) -> bool:
    """Return whether a model has other parts than the trees in `tree_arrays`."""
    return not any(name.startswith(MODEL_PREFIX) for name in tree_arrays)


def build_graph_function(
    tree_arrays: Arrays, feature_count: int, threads: int, load_graph: Callable[[], Predict]
) -> Predict:
    """Return the function from `feature_count` features to a model's probabilities.

    The trees in `tree_arrays` use `threads` threads. `load_graph` is called only if the model has
    other parts. Inconsistent arrays raise `ValueError` or `LookupError`.
    """
    select_arrays = FittedModel({}, tree_arrays).select_arrays
    if not needs_graph(tree_arrays):
        return _build_scorer(select_arrays(MODEL_PREFIX), feature_count, threads)
    members = takewhile(bool, (select_arrays(MEMBER_PREFIX.format(index)) for index in count()))
    scorers = [_build_scorer(arrays, feature_count, threads) for arrays in members]
    run_graph = load_graph()
    if not scorers:
        return run_graph
    return lambda matrix: run_graph(np.hstack([matrix, *(score(matrix) for score in scorers)]))


def _build_scorer(arrays: Arrays, feature_count: int, threads: int) -> Predict:
    """Return the function that scores `feature_count` features with `arrays`, on `threads`."""
    score_trees = TreeModel.from_arrays(arrays).build_scorer(threads)
    input_indices, correction = arrays["input_indices"], arrays["correction"]
    reads_all_inputs = np.array_equal(input_indices, range(feature_count))

    def score_rows(matrix: Floats) -> Floats:
        probabilities = score_trees(matrix if reads_all_inputs else matrix.take(input_indices, 1))
        return apply_prior_correction(probabilities, correction)

    score_rows(np.zeros((1, feature_count), np.float32))  # raises if an index is out of range
    return score_rows
