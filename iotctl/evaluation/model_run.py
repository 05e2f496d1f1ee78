"""Score one model on the rows of one table."""

from dataclasses import dataclass, replace

from iotctl.evaluation.calibration import Calibration
from iotctl.evaluation.metrics import UNDEFINED_AREAS, Metrics, Ranking
from iotctl.evaluation.predictions import (
    ClassColumn,
    ClassifierStep,
    Predictions,
    align_predictions,
    compute_member_predictions,
    iter_probabilities,
)
from iotctl.evaluation.scored_rows import ScoredRows
from iotctl.reports.provenance import get_classifier_variant
from iotctl.table.matrix import Floats
from iotctl.table.recipe import Json, Step, to_json_value
from iotctl.table.steps.models import ModelParams, is_model_step
from iotctl.table.steps.options import get_step_seed
from iotctl.table.table import Mask, Table

PLOTTED_SCORE_GROUPS = 300
MAX_CACHED_PROBABILITIES = 16_000_000  # 64 MB


@dataclass(frozen=True, eq=False)
class ModelRun:
    """One model's result on one table.

    Attributes:
        name: The model's name in its table.
        step: The step that wrote the predictions, or None for another tool's.
        scored: The scored rows.
        predictions: The predictions for them.
        metrics: The model's entry in the key `models` of `--json`.
        ranking: The data of the ROC and precision-recall curves, if there is a benign class.
        reliability: The bins of the attack score or, if it has none, of the most probable class.
    """

    name: str
    step: ClassifierStep | None
    scored: ScoredRows
    predictions: Predictions
    metrics: Json
    ranking: Ranking | None
    reliability: list[Metrics]

    @property
    def protocol(self) -> str:
        """`honest`, `published` if the model or its data was fitted on test rows, or `unknown`."""
        return "unknown" if not self.step else "published" if self.step.leaked else "honest"


def score_model(
    scored: ScoredRows,
    step: ClassifierStep | None,
    predicted: ClassColumn,
    scores: Floats | None,
    probabilities: Table | None,
    is_twin: Mask | None,
) -> tuple[ModelRun, Ranking | None]:
    """Return the run of `step` on `scored`, and its exact ranking.

    Args:
        scored: The scored rows.
        step: The step that made `predicted` and `scores`.
        predicted: The predicted classes.
        scores: The attack scores, if the model gives them.
        probabilities: The result of `read_probabilities` for `step`.
        is_twin: Which rows duplicate a training row, if that is known.
    """
    predictions = align_predictions(scored.labels, predicted, scores, step)
    confusion, ranking = predictions.build_confusion_matrix(), predictions.build_ranking()
    overall = confusion.compute_metrics()
    overall |= ranking.compute_metrics() if ranking else UNDEFINED_AREAS
    score_calibration = Calibration()
    if ranking and scores is not None:
        score_calibration = Calibration.from_scores(scores, predictions.is_attack)
    class_calibration = Calibration()
    if probabilities and step and is_model_step(step) and not predictions.is_binary:
        class_calibration = _calibrate_classes(probabilities, scored.labels, step)

    by_class = confusion.compute_class_metrics()
    params = dict(step.params) if step else {}
    metrics = {
        **overall,
        **score_calibration.compute_metrics(),
        **class_calibration.compute_metrics("multiclass_"),
        "scored_as": "attack against benign" if predictions.is_binary else "classes",
        "variant": get_classifier_variant(step) if step else None,
        "seed": get_step_seed(step) if step else None,
        "parameters": params.get("parameters") or None,
        "without_twins": _evaluate_without_twins(predictions, is_twin, overall),
        "per_class": {
            name: {key: by_class[key][index] for key in ("precision", "recall", "f1")}
            | {"support": int(by_class["support"][index])}
            for index, name in enumerate(predictions.classes)
        },
        "grid": _mark_chosen_point(params),
    }
    run = ModelRun(
        name=(step.params.get("name") or step.params["model"]) if step else "unknown",
        step=step,
        scored=scored,
        predictions=predictions,
        metrics=to_json_value(metrics),
        ranking=ranking and ranking.merge_groups(PLOTTED_SCORE_GROUPS),
        reliability=score_calibration.list_bins() or class_calibration.list_bins(),
    )
    return run, ranking


def score_member(
    scored: ScoredRows, model: Step[ModelParams], is_twin: Mask | None
) -> ModelRun | None:
    """Return the run of an earlier `model`, or None if `scored` lacks its probability columns."""
    if (probabilities := read_probabilities(scored.rows, model)) is None:
        return None
    predicted, scores = compute_member_predictions(probabilities, model)
    run, _ = score_model(scored, model, predicted, scores, probabilities, is_twin)
    return replace(run, predictions=replace(run.predictions, scores=None))  # to free memory


def read_probabilities(rows: Table, step: ClassifierStep | None) -> Table | None:
    """Return `rows` for reading the probability columns of `step`, or None if it lacks any.

    The columns are read more than once, so they are kept in memory unless they are large.
    """
    if not (step and is_model_step(step) and rows.schema.keys() >= set(step.params["columns"])):
        return None
    columns = step.params["columns"]
    is_small = rows.row_count * len(columns) <= MAX_CACHED_PROBABILITIES
    return rows.attach(rows.read(columns)) if is_small else rows


def _calibrate_classes(rows: Table, labels: ClassColumn, model: Step[ModelParams]) -> Calibration:
    """Return the calibration of the class probabilities of `model` in `rows` for `labels`."""
    actual = labels.encode_against(model.params["classes"])
    calibration, start = Calibration(), 0
    for probabilities in iter_probabilities(rows, model):
        end = start + len(probabilities)
        calibration.add_class_probabilities(probabilities, actual[start:end])
        start = end
    return calibration


def _evaluate_without_twins(
    predictions: Predictions, is_twin: Mask | None, overall: Metrics
) -> Metrics | None:
    """Return the metrics of `overall` again, on the rows that are not `is_twin`."""
    if is_twin is None:
        return None
    if is_twin.all():
        return {"rows": 0, **dict.fromkeys(overall)}
    metrics = predictions.select_rows(~is_twin).compute_metrics() if is_twin.any() else overall
    return {"rows": int((~is_twin).sum()), **metrics}


def _mark_chosen_point(params: Json) -> list[Json] | None:
    """Return the grid in `params` with only the varied hyperparameters, and `chosen` for each."""
    if not (grid := params.get("grid")):
        return None
    score_key = "valid_macro_f1"
    varied = [
        key for key in grid[0] if key != score_key and any(p[key] != grid[0][key] for p in grid)
    ]
    return [
        {
            "values": {key: point[key] for key in varied},
            score_key: point[score_key],
            "chosen": all(point[key] == params["chosen"].get(key) for key in varied),
        }
        for point in grid
    ]
