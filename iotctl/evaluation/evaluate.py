"""Compute the metrics of a table's predictions."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from iotctl.evaluation.breakdown import evaluate_by_column
from iotctl.evaluation.false_alarms import compute_daily_false_alarms, estimate_benign_rows_per_day
from iotctl.evaluation.metrics import (
    UNDEFINED_AREAS,
    ConfusionMatrix,
    Ranking,
    join_intervals,
    summarize_values,
)
from iotctl.evaluation.model_run import (
    PLOTTED_SCORE_GROUPS,
    ModelRun,
    read_probabilities,
    score_member,
    score_model,
)
from iotctl.evaluation.predictions import (
    fill_missing_scores,
    find_classifier_step,
    read_final_predictions,
    read_labels,
    select_scored_rows,
)
from iotctl.evaluation.resampling import Resampler
from iotctl.evaluation.scored_rows import ScoredRows
from iotctl.table.recipe import Json, Recipe, to_json_value
from iotctl.table.roles import SPLIT, SYNTHETIC, TRAIN, TWIN
from iotctl.table.steps.models import MODEL_STEPS, is_model_step
from iotctl.table.table import Table

REPORTED_FPRS = (0.001, 0.01, 0.05)


@dataclass(frozen=True)
class Evaluation:
    """The evaluation of one table.

    Attributes:
        metrics: The content of `--json`.
        runs: The result of each model in the table, with the final model last.
        class_rankings: The data of the final model's one-versus-rest curves, by class.
        recipe: The table's recipe.
    """

    metrics: Json
    runs: list[ModelRun]
    class_rankings: dict[str, Ranking]
    recipe: Recipe


def evaluate_table(
    input_name: str, table: Table, split: str | None, seed: int, by: str | None
) -> Evaluation:
    """Score the predictions in the `split` rows of `table`, whose name is `input_name`.

    `seed` seeds the bootstrap, and `by` names a column whose values are also scored separately.
    """
    rows, split = select_scored_rows(table, split)
    step = find_classifier_step(table.recipe)
    has_model = step is not None and is_model_step(step)
    labels = read_labels(rows, step)
    scored = ScoredRows(input_name, table, rows, split, labels)
    predicted, scores = read_final_predictions(rows, step)
    # After `detect`, the column `twin` does not refer to this model's training rows.
    has_twins = rows.schema.get(TWIN) == pl.Boolean and (has_model or not step)
    is_twin = rows.compute_mask(pl.col(TWIN)) if has_twins else None
    earlier_models = table.recipe.find_steps(*MODEL_STEPS)[:-1] if has_model else []
    members = [run for model in earlier_models if (run := score_member(scored, model, is_twin))]
    probabilities = read_probabilities(rows, step)
    final, ranking = score_model(scored, step, predicted, scores, probabilities, is_twin)
    by_class, class_rankings = _evaluate_classes(final, probabilities or rows)
    del probabilities  # to free memory

    predictions, confusion = final.predictions, final.predictions.build_confusion_matrix()
    benign_per_day = estimate_benign_rows_per_day(table, labels.benign)
    false_alarm_rate = final.metrics["false_alarm_rate"]
    recalls = ranking.compute_recalls(REPORTED_FPRS) if ranking else [None] * len(REPORTED_FPRS)
    majority_index = int(np.bincount(predictions.actual).argmax())
    has_threshold = step and step.params["benign"] and not step.params.get("argmax")
    metrics = {
        "model": final.name,
        "protocol": "published" if table.recipe.leaked else final.protocol,
        "leaked": table.recipe.leaked,
        "split": split,
        "threshold": step.params["threshold"] if step and has_threshold else None,
        "rows": rows.row_count,
        **final.metrics,
        **{
            f"macro_{key}": summarize_values(values[key] for values in by_class.values())["mean"]
            for key in UNDEFINED_AREAS
        },
        "false_alarms_per_day": compute_daily_false_alarms(benign_per_day, false_alarm_rate),
        "recall_at_fpr": dict(zip(REPORTED_FPRS, recalls, strict=True)),
        "reliability": final.reliability,
        "intervals": _compute_intervals(final, confusion, ranking, seed),
        "resampled_by": scored.group_column,
        "baseline": {
            "class": predictions.classes[majority_index],
            **confusion.predict_constant(majority_index).compute_metrics(),
        },
        "classes": predictions.classes,
        "benign": np.array(predictions.classes, object)[predictions.is_benign],
        "unseen_classes": [n for n in labels.names if step and n not in step.params["classes"]],
        "per_class": by_class,
        "alarm_rates": predictions.compute_alarm_rates(labels.codes, labels.names),
        "confusion": confusion.to_dense(),
        "models": {run.name: run.metrics for run in (*members, final)},
        "unscored_rows": int((predicted.codes < 0).sum()),
        "synthetic_rows": _count_rows(rows, SYNTHETIC, True),
        "training_rows": _count_rows(rows, SPLIT, TRAIN),
    }
    if by is not None:
        metrics["by"] = evaluate_by_column(table, rows, by, labels, predictions)
    return Evaluation(to_json_value(metrics), [*members, final], class_rankings, table.recipe)


def _compute_intervals(
    run: ModelRun, confusion: ConfusionMatrix, ranking: Ranking | None, seed: int
) -> Json:
    """Return the 95% intervals of the `confusion` and `ranking` of `run`, from the `seed`.

    If the split kept groups complete, their rows are not independent, so groups are resampled too.
    That alone fails for very few groups, so each interval covers both results.
    """
    rng = np.random.default_rng(seed)
    intervals = confusion.compute_intervals(rng)
    intervals |= ranking.compute_intervals(rng) if ranking else {}
    if (groups := run.scored.group_codes) is None:
        return intervals
    predictions = run.predictions
    elements = confusion.find_elements(predictions.actual, predictions.predicted)
    resampler = Resampler.from_groups(elements, len(confusion.counts), groups)
    grouped = confusion.compute_intervals(rng, resampler)
    if ranking and predictions.scores is not None:
        resampler = ranking.build_resampler(predictions.scores, predictions.is_attack, groups)
        grouped |= ranking.compute_intervals(rng, resampler)
    return {key: join_intervals(interval, grouped[key]) for key, interval in intervals.items()}


def _evaluate_classes(run: ModelRun, rows: Table) -> tuple[Json, dict[str, Ranking]]:
    """Return the one-versus-rest metrics and rankings of `run`, by class name.

    A class has areas and a ranking only if `rows` holds the probability that the model gives it.
    """
    step, predictions = run.step, run.predictions
    columns = {}
    if step and is_model_step(step) and not predictions.is_binary:
        columns = dict(zip(step.params["classes"], step.params["columns"], strict=True))
    by_class, rankings = {}, {}
    for index, name in enumerate(predictions.classes):
        by_class[name] = run.metrics["per_class"][name] | UNDEFINED_AREAS
        if name in columns and columns[name] in rows.schema:
            probabilities = fill_missing_scores(rows.read([columns[name]]).to_series())
            ranking = Ranking.from_scores(probabilities, predictions.actual == index)
            by_class[name] |= ranking.compute_metrics()
            rankings[name] = ranking.merge_groups(PLOTTED_SCORE_GROUPS)
    return to_json_value(by_class), rankings


def _count_rows(rows: Table, column: str, value: str | bool) -> int:
    """Count the `rows` whose `column` equals `value`; 0 if there is no such column."""
    return int(rows.compute_mask(pl.col(column) == value).sum()) if column in rows.schema else 0
