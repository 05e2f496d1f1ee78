"""Group runs into experiments, and experiments into tasks.

An experiment is one model with one set of options on one data set; its runs differ only in seeds
and folds. A task holds the experiments whose scores can be compared: they have the same classes
and the same population of rows.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from pathlib import PurePath

from iotctl.errors import format_list
from iotctl.evaluation.model_run import ModelRun
from iotctl.evaluation.predictions import BINARY_CLASSES
from iotctl.models.registry import EXTERNAL_MODEL, PAPER_VARIANT
from iotctl.reports.provenance import list_input_files
from iotctl.table.recipe import Json, Step
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.steps.inference import DETECT_STEP
from iotctl.table.steps.models import TRAIN_STEP
from iotctl.table.steps.options import get_step_options, get_step_seed
from iotctl.table.steps.preparation import DERIVE_STEP, FILTER_TCP_STEP, SPLIT_STEP
from iotctl.table.steps.reports import REPORT_STEPS
from iotctl.table.steps.simulation import SIMULATE_STEP

MAX_QUALIFIER_LENGTH = 24


@dataclass(eq=False)
class Experiment:
    """The `runs` that repeat one experiment, and a short `name` that is unique in its task."""

    runs: list[ModelRun]
    name: str = ""


@dataclass(eq=False)
class Task:
    """The comparable `experiments`, and a `title` that names their data set and classes."""

    experiments: list[Experiment] = field(default_factory=list)
    title: str = ""

    @property
    def runs(self) -> list[ModelRun]:
        """The runs of all experiments."""
        return [run for experiment in self.experiments for run in experiment.runs]


def group_repetitions(runs: Iterable[ModelRun]) -> list[Experiment]:
    """Return the experiments of `runs`, in the order of their first runs."""
    experiments: list[Experiment] = []
    by_key: dict[str, list[Experiment]] = {}
    for run in runs:
        candidates = by_key.setdefault(_build_experiment_key(run), [])
        if experiment := next((e for e in candidates if _is_repetition(run, e)), None):
            experiment.runs.append(run)
        else:
            candidates.append(Experiment([run]))
            experiments.append(candidates[-1])
    return experiments


def group_into_tasks(runs: Sequence[ModelRun]) -> list[Task]:
    """Return the named tasks of `runs`. A model that several tables share counts once."""
    distinct_runs: list[ModelRun] = []
    for run in runs:
        if not any(is_same_run(run, other) for other in distinct_runs):
            distinct_runs.append(run)
    tasks: list[Task] = []
    for experiment in group_repetitions(distinct_runs):
        first = experiment.runs[0]
        task = next((t for t in tasks if _is_comparable(first, t.runs[0])), None)
        if task is None:
            tasks.append(task := Task())
        task.experiments.append(experiment)
    titles = [_describe_task(task) for task in tasks]
    stems = [_get_input_stem(task.runs) for task in tasks]
    for number, (task, title, stem) in enumerate(zip(tasks, titles, stems, strict=True), 1):
        qualifier = stem if stems.count(stem) == 1 else f"task {number}"
        task.title = title if titles.count(title) == 1 else f"{title} ({qualifier})"
        _name_experiments(task.experiments)
    return tasks


def is_same_run(run: ModelRun, other: ModelRun) -> bool:
    """Return whether `run` and `other` are one fitted model on the same rows."""
    if run is other or not (run.step and other.step):
        return run is other
    return run.step.id == other.step.id and run.scored.has_same_rows(other.scored)


def list_scored_classes(runs: Sequence[ModelRun]) -> list[str]:
    """Return the classes that any of `runs`, which belong to one task, is scored on."""
    if runs[0].predictions.is_binary:
        return list(BINARY_CLASSES)
    return sorted({name for run in runs for name in run.scored.labels.names})


def get_dataset_name(runs: Sequence[ModelRun]) -> str:
    """Return the name of the data of `runs`: a known data set, its files, or else the tables."""
    recipe = runs[0].scored.table.recipe
    if profiles := [
        name for s in recipe.find_steps(IMPORT_STEP) if (name := s.params.get("dataset"))
    ]:
        return format_list(dict.fromkeys(profiles), 3)
    if recipe.find_last_step(SIMULATE_STEP):
        return "simulated traffic"
    if files := list_input_files(recipe):
        return files[0]["name"] + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
    return _get_input_stem(runs)


def build_glob_pattern(names: Sequence[str]) -> str:
    """Return a pattern that matches all `names`, such as `fold-*.parquet`."""
    if len(set(names)) == 1:
        return names[0]
    prefix = commonprefix(list(names))  # noqa: RUF071
    suffix = commonprefix([name[len(prefix) :][::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{prefix}*{suffix}"


def _list_relevant_steps(run: ModelRun) -> list[Step]:
    """Return the steps that determine the predictions of `run`, with its own step last."""
    if not run.step:
        return []
    recipe = run.scored.table.recipe
    if TRAIN_STEP.matches(run.step):
        steps = recipe.get_ancestors(run.step).steps
    else:  # `ensemble --best` selects other members for another seed, so include all candidates
        steps = recipe.steps[: recipe.steps.index(run.step) + 1]
    return [step for step in steps if not any(kind.matches(step) for kind in REPORT_STEPS)]


def _get_experiment_options(step: Step) -> Json:
    """Return the options of `step` that are equal in all repetitions of an experiment."""
    options = get_step_options(step)
    if DETECT_STEP.matches(step):
        options["model"] = step.params["model"]
    # The name is all that identifies an outside model.
    keeps_name = DERIVE_STEP.matches(step) or options.get("model") == EXTERNAL_MODEL
    ignored_keys = ("seed", "fold") if keeps_name else ("seed", "fold", "name")
    return {key: value for key, value in options.items() if key not in ignored_keys}


def _build_experiment_key(run: ModelRun) -> str:
    """Return a key that is equal for runs whose options differ only in seeds, folds and names."""
    steps = [[step.kind, _get_experiment_options(step)] for step in _list_relevant_steps(run)]
    return json.dumps([run.protocol, steps], sort_keys=True)


def _list_seeds_and_folds(run: ModelRun) -> list[object]:
    """Return the seeds and folds of `run`, which distinguish it from its repetitions."""
    return [(get_step_seed(step), step.params.get("fold")) for step in _list_relevant_steps(run)]


def _is_repetition(run: ModelRun, experiment: Experiment) -> bool:
    """Return whether `run`, which has the options of `experiment`, is a new repetition of it."""
    first, seeds_and_folds = experiment.runs[0], _list_seeds_and_folds(run)
    return (
        all(seeds_and_folds != _list_seeds_and_folds(other) for other in experiment.runs)
        and run.scored.has_same_data(first.scored)
        and _is_comparable(run, first)
    )


def _is_comparable(run: ModelRun, other: ModelRun) -> bool:
    """Return whether `run` and `other` have the same classes and population of rows."""
    if run.predictions.is_binary != other.predictions.is_binary:
        # A model with other class names is comparable to one whose labels have only two classes.
        labels = (other if run.predictions.is_binary else run).scored.labels
        if (len(labels.names), len(labels.benign)) != (2, 1):
            return False
    return run.scored.has_same_population(other.scored)


def _describe_task(task: Task) -> str:
    """Return the data set, the classes and the scored rows of `task`."""
    runs = task.runs
    scored, recipe = runs[0].scored, runs[0].scored.table.recipe
    classes = list_scored_classes(runs)
    is_binary = runs[0].predictions.is_binary or (len(classes) == 2 and scored.labels.benign)
    parts = [
        get_dataset_name(runs),
        "attack against benign" if is_binary else f"{len(classes)} classes",
    ]
    if recipe.find_last_step(FILTER_TCP_STEP):
        parts.append("TCP only")
    split_step = recipe.find_last_step(SPLIT_STEP)
    if scored.split and split_step and (held_out := split_step.params.get("hold_out")):
        parts.append(f"{format_list(held_out, 3)} held out")
    row_counts = sorted({run.scored.rows.row_count for run in runs})
    count_range = " to ".join(f"{n:,}" for n in dict.fromkeys([row_counts[0], row_counts[-1]]))
    return ", ".join([*parts, f"{count_range} {scored.split or 'labelled'} rows"])


def _get_input_stem(runs: Sequence[ModelRun]) -> str:
    """Return a pattern for the inputs of `runs`, without directories and extensions."""
    stems = list(dict.fromkeys(PurePath(run.scored.input_name).stem for run in runs))
    pattern = build_glob_pattern(stems)
    return stems[0] if pattern == "*" else pattern


def _name_experiments(experiments: Sequence[Experiment]) -> None:
    """Name each of `experiments` by its model, and add what distinguishes equal names."""
    by_name: dict[str, list[Experiment]] = {}
    for experiment in experiments:
        by_name.setdefault(_get_base_name(experiment), []).append(experiment)
    for name, same_named in by_name.items():
        if len(same_named) == 1:
            same_named[0].name = name
            continue
        for experiment, qualifier in zip(same_named, _find_qualifiers(same_named), strict=True):
            experiment.name = f"{name}, {qualifier}" if qualifier else name


def _get_base_name(experiment: Experiment) -> str:
    """Return the model name of `experiment`, marked if it is a paper's variant or is leaked."""
    first = experiment.runs[0]
    if not first.step:
        return _get_input_stem(experiment.runs)
    names = [
        get_step_options(run.step).get("name") or run.name for run in experiment.runs if run.step
    ]
    marks = {"paper": first.metrics["variant"] == PAPER_VARIANT, "leaked": first.step.leaked}
    suffix = ", ".join(mark for mark, applies in marks.items() if applies)
    return build_glob_pattern(names) + (f" ({suffix})" if suffix else "")


def _find_qualifiers(experiments: Sequence[Experiment]) -> list[str]:
    """Return distinct short texts for `experiments`: options, else inputs, else numbers."""
    stages = [
        [step.kind for step in _list_relevant_steps(experiment.runs[0])]
        for experiment in experiments
    ]
    options = [
        [
            f"{key}={value}"
            for step in _list_relevant_steps(experiment.runs[0])
            for key, value in _get_experiment_options(step).items()
            if value not in (None, "", [], {})
        ]
        for experiment in experiments
    ]
    for qualifiers in (_join_differences(stages), _join_differences(options)):
        is_short = max(map(len, qualifiers)) <= MAX_QUALIFIER_LENGTH
        if is_short and len(set(qualifiers)) == len(experiments):
            return qualifiers
    stems = [_get_input_stem(experiment.runs) for experiment in experiments]
    if len(set(stems)) == len(experiments):
        return stems
    return [str(number) for number in range(1, len(experiments) + 1)]


def _join_differences(lists: Sequence[Sequence[str]]) -> list[str]:
    """Return, for each of `lists`, its items that are not in all of them, as one text."""
    counts = Counter(item for items in lists for item in set(items))
    return [" ".join(dict.fromkeys(i for i in items if counts[i] < len(lists))) for items in lists]
