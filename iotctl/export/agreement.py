"""Compare the predictions of a converted or quantized model with those of the float model."""

import numpy as np
from numpy.typing import NDArray

from iotctl.inference.compiled_trees import build_graph_function
from iotctl.models.decision import DecisionRule, ThresholdError
from iotctl.models.graph import ModelGraph, get_members
from iotctl.models.scoring import (
    EncodedLabels,
    apply_fpr,
    get_decision_rule,
    sample_validation_rows,
)
from iotctl.table.matrix import BLOCK_ROWS, Floats, apply_to_unique_rows, read_matrix
from iotctl.table.recipe import Arrays, Recipe
from iotctl.table.roles import TRAIN
from iotctl.table.steps.preparation import IMPUTE_STEP
from iotctl.table.table import Table
from iotctl.workers import count_usable_cores

MIN_AGREEMENT = 0.995
# Calibration and the evidence for alerts use scores, so equal predictions are not enough.
MAX_MEAN_SCORE_ERROR = 0.01
# Fewer rows can agree by chance, so training rows supplement a smaller validation set.
MIN_CHECKED_ROWS = 2000
# Limits the rows of a large model, such as an image model, to a few seconds for each pass.
MAX_CHECKED_FLOPS = 50_000_000_000


class AgreementCheck:
    """The rows on which models are compared, and the float model's results for them.

    Attributes:
        matrix: The graph's input: the validation rows, then any supplementary training rows.
        row_count: The number of rows that the reported agreement is measured on. These are the
            validation rows, or all rows if there are none.
        float_probabilities: The float model's output for `matrix`.
    """

    def __init__(self, table: Table, graph: ModelGraph, tree_arrays: Arrays) -> None:
        """Sample the rows of `table`, and predict them with `graph` and its `tree_arrays`."""
        model = table.recipe.final_model
        self._rule = get_decision_rule(model)
        self._run_graph = build_graph_function(
            tree_arrays, len(graph.inputs), count_usable_cores(), graph.build_predictor
        )
        self._fpr = model.params["fpr"] if _can_refit_threshold(table.recipe) else None
        validation = sample_validation_rows(table)
        if self._fpr is None:  # a threshold needs every row
            row_limit = max(MIN_CHECKED_ROWS, MAX_CHECKED_FLOPS // max(1, graph.flop_count))
            validation = validation.sample(row_limit, seed=0)
        self._labels = EncodedLabels.from_table(validation)
        samples = [validation]
        if (missing_count := MIN_CHECKED_ROWS - validation.row_count) > 0:
            samples.append(table.select_split(TRAIN).sample(missing_count, seed=0))
        self.matrix = np.concatenate(
            [read_matrix(sample, graph.features, graph.vocabulary) for sample in samples]
        )
        self.row_count = validation.row_count or len(self.matrix)
        self.float_probabilities = self.predict_probabilities(self.matrix)
        self._expected = self._predict_classes(self.float_probabilities)

    def fit_rule(self, probabilities: Floats) -> DecisionRule:
        """Return the model's decision rule, with any `--fpr` applied to `probabilities`."""
        validation_probabilities = probabilities[: len(self._labels.codes)]
        return apply_fpr(self._rule, self._fpr, self._labels, validation_probabilities)

    def measure_agreement(self, probabilities: Floats) -> tuple[float, float]:
        """Return the agreement of `probabilities` on the first `row_count` rows, and on all."""
        is_equal = self._predict_classes(probabilities) == self._expected
        return float(is_equal[: self.row_count].mean()), float(is_equal.mean())

    def is_accurate(self, probabilities: Floats) -> bool:
        """Return whether `probabilities` meets MIN_AGREEMENT and MAX_MEAN_SCORE_ERROR."""
        scores, expected = map(self._rule.compute_scores, (probabilities, self.float_probabilities))
        if np.abs(scores - expected).mean() > MAX_MEAN_SCORE_ERROR:
            return False
        try:
            return min(self.measure_agreement(probabilities)) >= MIN_AGREEMENT
        except ThresholdError:  # quantization has saturated the scores of benign rows
            return False

    def predict_probabilities(self, matrix: Floats) -> Floats:
        """Return the probabilities of `matrix` with the graph's current weights."""
        return apply_to_unique_rows(self._run_graph, matrix, BLOCK_ROWS)

    def _predict_classes(self, probabilities: Floats) -> NDArray[np.intp]:
        """Return the class index of each row of `probabilities`."""
        return self.fit_rule(probabilities).predict(probabilities)


def _can_refit_threshold(recipe: Recipe) -> bool:
    """Return whether the validation rows of the table of `recipe` can determine its threshold.

    A stack was fitted on those rows. And if members were imputed differently, the table holds only
    the first one's values. The stored threshold comes from out-of-fold or each member's own scores.
    """
    imputer_ids = {
        tuple(step.id for step in recipe.get_ancestors(member).find_steps(IMPUTE_STEP))
        for member in get_members(recipe)
    }
    return "meta" not in recipe.final_model.params and len(imputer_ids) == 1
