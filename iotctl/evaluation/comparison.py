"""Summarize the models of one or more tables: means over seeds and folds, and paired tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from iotctl.errors import UsageError, format_list
from iotctl.evaluation.experiments import (
    Experiment,
    Task,
    build_glob_pattern,
    get_dataset_name,
    group_into_tasks,
    group_repetitions,
    list_scored_classes,
)
from iotctl.evaluation.metric_names import CLASS_METRIC_TITLES, SCORE_TITLES, SUMMARY_KEYS
from iotctl.evaluation.metrics import summarize_values
from iotctl.evaluation.model_run import ModelRun
from iotctl.evaluation.paired_test import pair_runs, run_paired_test
from iotctl.table.recipe import Json, to_json_value
from iotctl.table.steps.models import ENSEMBLE_STEP


@dataclass(frozen=True)
class ComparisonOptions:
    """The validated options of a comparison.

    Attributes:
        seed: The seed of the paired tests.
        reference: The name of the experiment that the others are tested against.
        seconds_by_id: The training time of each model, by step id.
        measure_size: Returns the size of a run's model file in bytes, or None if it has none.
    """

    seed: int
    reference: str | None = None
    seconds_by_id: Mapping[str, float] | None = None
    measure_size: Callable[[ModelRun], int | None] | None = None


@dataclass(frozen=True)
class Comparison:
    """The compared experiments.

    Attributes:
        tasks: The experiments, by task.
        keys: Each experiment's key in `metrics`.
        metrics: The keys `tasks`, `experiments` and `differences` of `--json`.
    """

    tasks: Sequence[Task]
    keys: Mapping[Experiment, str]
    metrics: Json

    @property
    def runs(self) -> list[ModelRun]:
        """The runs of all tasks."""
        return [run for task in self.tasks for run in task.runs]

    def get_summary(self, experiment: Experiment) -> Json:
        """Return the entry of `experiment` in the key `experiments`."""
        return self.metrics["experiments"][self.keys[experiment]]


def compare_runs(runs: Sequence[ModelRun], options: ComparisonOptions) -> Comparison:
    """Group `runs` into experiments and tasks, and summarize and test them under `options`."""
    tasks = group_into_tasks(runs)
    keys: dict[Experiment, str] = {}
    for number, task in enumerate(tasks, 1):
        for experiment in task.experiments:
            is_taken = experiment.name in keys.values()
            keys[experiment] = f"{experiment.name} (task {number})" if is_taken else experiment.name
    names = [experiment.name for experiment in keys]
    if options.reference is not None and options.reference not in names:
        raise UsageError(
            f"--reference {options.reference}: no model has that name; "
            f"the models are {'; '.join(dict.fromkeys(names))}"
        )
    metrics = {
        "tasks": [
            {
                "name": task.title,
                "dataset": get_dataset_name(task.runs),
                "classes": list_scored_classes(task.runs),
                "experiments": [keys[experiment] for experiment in task.experiments],
            }
            for task in tasks
        ],
        "experiments": {
            keys[experiment]: _summarize_experiment(experiment, task, options)
            for task in tasks
            for experiment in task.experiments
        },
        "differences": {
            keys[experiment]: {"reference": keys[reference], **result}
            for task in tasks
            for experiment, reference, result in _test_differences(task, options)
        },
    }
    return Comparison(tasks, keys, to_json_value(metrics))


def summarize_final_models(runs: Sequence[ModelRun]) -> list[Json]:
    """Return the key `groups` of `--json` for `runs`, the final model of each input."""
    groups = []
    for experiment in group_repetitions(runs):
        input_names = [run.scored.input_name for run in experiment.runs]
        groups.append(
            {
                "name": build_glob_pattern(input_names),
                "inputs": input_names,
                "model": format_list(dict.fromkeys(run.name for run in experiment.runs)),
                "protocol": experiment.runs[0].protocol,
                "runs": len(experiment.runs),
                **_summarize_records([flatten_scores(run) for run in experiment.runs]),
            }
        )
    return groups


def flatten_scores(run: ModelRun) -> Json:
    """Return the row counts of `run` and its `SCORE_TITLES` metrics as one flat record."""
    without_twins = run.metrics["without_twins"] or {}
    values = run.metrics | {f"{k}_without_twins": without_twins.get(k) for k in SUMMARY_KEYS}
    return {"rows": run.scored.rows.row_count, **{key: values[key] for key in SCORE_TITLES}}


def _summarize_experiment(experiment: Experiment, task: Task, options: ComparisonOptions) -> Json:
    """Return the entry of `experiment`, a part of `task`, in the key `experiments`."""
    runs = experiment.runs
    records = [
        {
            **flatten_scores(run),
            "parameters": run.metrics["parameters"],
            "training_seconds": _get_training_seconds(run, options.seconds_by_id or {}),
            "exported_bytes": options.measure_size(run) if options.measure_size else None,
        }
        for run in runs
    ]
    by_class = {}
    for name in list_scored_classes(runs):
        # A fold without rows of a class does not measure that class.
        entries = [run.metrics["per_class"].get(name) for run in runs]
        if measured := [entry for entry in entries if entry and entry["support"]]:
            keys = (*CLASS_METRIC_TITLES, "support")
            by_class[name] = _summarize_records([{k: e[k] for k in keys} for e in measured])
    return {
        "name": experiment.name,
        "task": task.title,
        "variant": runs[0].metrics["variant"],
        "protocol": runs[0].protocol,
        "runs": len(runs),
        "inputs": [run.scored.input_name for run in runs],
        "models": [run.name for run in runs],
        "seeds": [run.metrics["seed"] for run in runs],
        **_summarize_records(records),
        "per_class": by_class,
    }


def _summarize_records(records: Sequence[Json]) -> Json:
    """Return the `mean` and the sample `std` of each key of `records`."""
    summaries = {key: summarize_values(record[key] for record in records) for key in records[0]}
    return {name: {key: s[name] for key, s in summaries.items()} for name in ("mean", "std")}


def _get_training_seconds(run: ModelRun, seconds_by_id: Mapping[str, float]) -> float | None:
    """Return the training time of `run`; for an ensemble, that of all its members."""
    if not run.step:
        return None
    step_ids = run.step.parents if ENSEMBLE_STEP.matches(run.step) else [run.step.id]
    if not all(step_id in seconds_by_id for step_id in step_ids):
        return None
    return sum(seconds_by_id[step_id] for step_id in step_ids)


def _test_differences(
    task: Task, options: ComparisonOptions
) -> list[tuple[Experiment, Experiment, Json]]:
    """Test each experiment of `task` against the first one that has the same rows.

    The reference in `options` counts as the first experiment.
    """
    ordered = sorted(task.experiments, key=lambda experiment: experiment.name != options.reference)
    results = []
    for index, experiment in enumerate(ordered):
        for reference in ordered[:index]:
            if pairs := pair_runs(experiment.runs, reference.runs):
                results.append((experiment, reference, run_paired_test(pairs, options.seed)))
                break
    return results
