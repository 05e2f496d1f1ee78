"""The train stage: fit models on training rows, select on validation rows, and score every row."""

import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import Any, cast

import numpy as np

from iotctl.errors import IotctlError, format_list
from iotctl.models.base import (
    FIT_LOCK,
    FitInput,
    FittedModel,
    Predict,
    ProgressCallback,
    build_predictor,
    fit_model,
    ignore_progress,
    preload_libraries,
)
from iotctl.models.decision import DecisionRule, ThresholdError
from iotctl.models.options import TrainOptions
from iotctl.models.plugins import SerializedPlugin, serialize_plugin
from iotctl.models.registry import MODELS, Hyperparameters, expand_grid
from iotctl.models.samples import apply_class_weights, compute_class_weights
from iotctl.models.scoring import (
    add_score_columns,
    apply_fpr,
    choose_evidence_thresholds,
    find_data_step,
    measure_macro_f1,
)
from iotctl.models.training_data import MAX_CLASSES, TrainingData, load_training_data
from iotctl.prepare.split import ensure_split
from iotctl.table.recipe import Step
from iotctl.table.steps.models import TRAIN_STEP, TrainParams
from iotctl.table.table import Table
from iotctl.table.versions import get_training_versions
from iotctl.workers import Workers


@dataclass(frozen=True)
class Candidate:
    """A fitted grid point and its validation result.

    `macro_f1` is None if there are no validation rows, or if `error` says that no threshold gives
    the requested false positive rate.
    """

    model: FittedModel
    predict: Predict
    rule: DecisionRule
    macro_f1: float | None = None
    evidence: dict[str, float] | None = None
    error: ThresholdError | None = None


@dataclass(frozen=True)
class Run:
    """One model and seed: its `name` without the seed, its `data`, and the points of its `grid`."""

    name: str
    data: TrainingData
    grid: list[Hyperparameters]


def add_trained_models(
    table: Table, options: TrainOptions, workers: Workers, progress: ProgressCallback
) -> tuple[Table, list[float]]:
    """Add a step and score columns to `table` for each model and seed in `options`.

    `workers` fits the grid points. `progress` is called only if they run in this process.

    Returns:
        The table, and the seconds that fitting took for each new step.
    """
    if not table.features:
        raise IotctlError("the table has no features; see iotctl inspect")
    table = ensure_split(table, options.seeds[0])
    options = options.apply_recipe_defaults(table)
    if any(MODELS[model].uses_images for model in options.models):
        from iotctl.prepare.imagify import ensure_images

        table = ensure_images(table, options.seeds[0])
    runs = _plan_runs(table, options)
    needs_validation = options.fpr is not None or any(len(run.grid) > 1 for run in runs)
    if needs_validation and not len(runs[0].data.valid_matrix):
        raise IotctlError("a grid and --fpr need validation rows; see iotctl split --ratios")

    progress = progress if workers.is_serial else ignore_progress
    tasks = [
        partial(
            _fit_grid_point,
            replace(
                run.data.fit_input, hyperparameters=point, device=options.device, progress=progress
            ),
            None if workers.is_serial else serialize_plugin(point.model),
        )
        for run in runs
        for point in run.grid
    ]
    results = iter(workers.run(tasks))
    parent, fit_seconds = find_data_step(table.recipe), []
    for run in runs:
        models, seconds = zip(*islice(results, len(run.grid)), strict=True)
        candidates = [_validate_model(model, run.data, options) for model in models]
        table = _add_best_candidate(table, run, candidates, options, parent)
        fit_seconds.append(sum(seconds))
    return table, fit_seconds


def _plan_runs(table: Table, options: TrainOptions) -> list[Run]:
    """Return a run for each model and seed of `options`. Each type of input is read once."""
    data_by_type: dict[tuple[bool, bool], TrainingData] = {}
    runs = []
    for (model, name), seed in product(
        zip(options.models, options.names, strict=True), options.seeds
    ):
        base = Hyperparameters(model, seed, options.as_published, variant=options.variant)
        input_type = base.spec.uses_images, base.spec.is_anomaly_detector
        if input_type not in data_by_type:
            data_by_type[input_type] = load_training_data(table, base, options)
        grid = list(expand_grid(base, options.get_search_space(model)))
        runs.append(Run(name, data_by_type[input_type], grid))
    return runs


def _fit_grid_point(
    fit_input: FitInput, plugin: SerializedPlugin | None
) -> tuple[FittedModel, float]:
    """Fit a model on `fit_input` with its class weights, and store its prior correction.

    A worker process first registers the model's `plugin`.

    Returns:
        The model, and the seconds that fitting took.
    """
    class_weights = compute_class_weights(fit_input.train, fit_input.hyperparameters.class_weight)
    fit_input = replace(
        fit_input,
        train=apply_class_weights(fit_input.train, class_weights),
        valid=apply_class_weights(fit_input.valid, class_weights),
    )
    with FIT_LOCK:  # the time excludes waiting for other threads, and imports
        if plugin:
            plugin.register()
        preload_libraries([fit_input.hyperparameters.model])
        start = time.perf_counter()
        model = fit_model(fit_input)
        seconds = time.perf_counter() - start
    if (fit_input.prior_correction != 1).any():
        model.arrays["correction"] = fit_input.prior_correction
    return model, seconds


def _validate_model(model: FittedModel, data: TrainingData, options: TrainOptions) -> Candidate:
    """Compute the threshold for `options.fpr` and the macro-F1 of `model` on `data`."""
    predict = build_predictor(model, options.device)
    if not len(data.valid_matrix):
        return Candidate(model, predict, data.rule)
    probabilities = predict(data.valid_matrix)
    try:
        rule = apply_fpr(data.rule, options.fpr, data.valid_labels, probabilities)
    except ThresholdError as error:
        return Candidate(model, predict, data.rule, error=error)
    macro_f1 = measure_macro_f1(data.valid_labels, rule, probabilities)
    evidence = choose_evidence_thresholds(data.valid_rows, data.valid_labels, rule, probabilities)
    return Candidate(model, predict, rule, macro_f1, evidence)


def _add_best_candidate(
    table: Table, run: Run, candidates: list[Candidate], options: TrainOptions, parent: Step
) -> Table:
    """Add the best of `candidates` to `table`, as a child of the step `parent`.

    `run` and `options` are those that the candidates were fitted with.
    """
    data, model_name, seed = run.data, run.grid[0].model, run.grid[0].seed
    name = run.name if len(options.seeds) == 1 else f"{run.name}-seed{seed}"
    best = max(candidates, key=lambda candidate: (not candidate.error, candidate.macro_f1 or 0))
    if best.error:
        raise ThresholdError(f"{name}: {best.error}")
    features, search_space = table.features, options.get_search_space(model_name)
    table, unique_name, columns = add_score_columns(
        table, name, best.rule, features, data.vocabulary, best.predict
    )
    params: dict[str, Any] = {
        "name": unique_name,
        "classes": best.rule.classes,
        "benign": best.rule.benign,
        "threshold": best.rule.threshold,
        "columns": columns,
        "model": model_name,
        "seed": seed,
        "fpr": options.fpr,
        "settings": {
            "name": run.name,
            "model": model_name,
            "as_published": options.as_published,
            "fpr": options.fpr,
            "classes": format_list(options.attack_classes, MAX_CLASSES),
            **{option: format_list(values) for option, values in search_space.items()},
            "variant": options.variant,
        },
        "valid_macro_f1": best.macro_f1,
        "vocabulary": data.vocabulary,
        **best.model.params,
        "variant": options.variant,
        "versions": get_training_versions(),
        "argmax": best.rule.uses_argmax,
    }
    if options.monotone_features and best.model.hyperparameters.spec.supports_monotone:
        params["settings"]["monotone"] = list(options.monotone_features)
    if options.weight_column:
        params["settings"]["weight"] = options.weight_column
    if best.evidence:
        params["evidence"] = best.evidence
    if "importances" in params:
        fractions = np.divide(params["importances"], sum(params["importances"]) or 1)
        params["importances"] = dict(zip(features, fractions, strict=True))
    if len(candidates) > 1:
        params["grid"] = [
            {**candidate.model.params["chosen"], "valid_macro_f1": candidate.macro_f1}
            for candidate in candidates
        ]
    has_scaler = bool(best.model.select_arrays("encoder."))
    return table.add_step(
        TRAIN_STEP,
        cast(TrainParams, params),  # each family adds its own keys
        arrays=best.model.arrays,
        inputs=features,
        parents=[parent],
        learned=True,
        leaked=options.as_published and has_scaler,
    )
