"""The plots of an evaluation. Each fits one column of a paper, with its legend below the axes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from iotctl.evaluation.metrics import Metrics, Ranking, compute_ratio
from iotctl.evaluation.model_run import ModelRun
from iotctl.evaluation.resampling import Counts
from iotctl.reports.report import Plot, ReportTable, shorten_text
from iotctl.table.recipe import Json, Recipe
from iotctl.table.steps.models import TRAIN_STEP
from iotctl.table.steps.reports import EXPLAIN_STEP

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMN_INCHES, PAGE_INCHES = 3.3, 6.9
CURVE_INCHES = 2.3
LEGEND_ROW_INCHES, BAR_INCHES = 0.15, 0.14
MAX_CURVES = 21  # the number of distinct combinations of colour and line style
MAX_FEATURES = 20
MAX_MATRIX_CLASSES = 50
MAX_COLUMN_WIDTH_CLASSES = 16
MAX_LEGEND_LENGTH, MAX_TWO_COLUMN_LEGEND_LENGTH = 44, 20
MAX_TICK_LENGTH, MAX_NARROW_TICK_LENGTH = 26, 18
MAX_LINEAR_FPR = 1e-3  # the ROC plot's axis is logarithmic above this rate
INTERPOLATED_FPRS = np.geomspace(MAX_LINEAR_FPR, 1, 60, endpoint=False)


def build_curve_plots(
    runs: Mapping[str, ModelRun], class_rankings: Mapping[str, Ranking] | None = None
) -> dict[str, Plot]:
    """Return the ROC, precision-recall and reliability plots of the named `runs`, by file name.

    If no run ranks attack against benign, the first two show `class_rankings` instead.
    """
    rankings = {name: run.ranking for name, run in runs.items() if run.ranking}
    rankings = {
        name: ranking
        for name, ranking in (rankings or class_rankings or {}).items()
        if ranking.positives.any() and ranking.negatives.any()
    }
    plots = {}
    if plotted := dict(islice(rankings.items(), MAX_CURVES)):
        suffix = f", first {len(plotted)} of {len(rankings)}" * (len(plotted) < len(rankings))
        points = {
            name: (run.metrics["false_alarm_rate"], run.metrics["attack_recall"])
            for name, run in runs.items()
            if run.ranking and name in plotted
        }
        names = [*plotted, *["at the threshold"] * bool(points)]
        plots["roc"] = Plot(
            f"ROC curve{suffix}", partial(_draw_roc, plotted, points, names), _get_size(names)
        )
        plots["precision-recall"] = Plot(
            f"Precision-recall curve{suffix}",
            partial(_draw_precision_recall, plotted),
            _get_size(list(plotted)),
        )
    calibrated = list(islice((i for i in runs.items() if i[1].reliability), MAX_CURVES))
    if bins := {name: run.reliability for name, run in calibrated}:
        is_score = calibrated[0][1].metrics["brier"] is not None
        draw = partial(_draw_reliability, bins, is_score)
        plots["reliability"] = Plot("Reliability diagram", draw, _get_size(list(bins)))
    return plots


def build_confusion_plot(run: ModelRun) -> dict[str, Plot]:
    """Return the confusion matrix of `run` by file name, unless it has too many classes."""
    classes = run.predictions.classes
    if len(classes) > MAX_MATRIX_CLASSES:
        return {}
    width = COLUMN_INCHES if len(classes) <= MAX_COLUMN_WIDTH_CLASSES else PAGE_INCHES
    draw = partial(_draw_confusion, classes, run.predictions.build_confusion_matrix().to_dense())
    height = width * (0.75 if len(classes) < 5 else 1)
    return {"confusion-matrix": Plot(f"Confusion matrix of {run.name}", draw, (width, height))}


def build_importance_plot(run: ModelRun) -> dict[str, Plot]:
    """Return the bar chart of the feature importances of `run` by file name, if it has any."""
    importances = _find_importances(run)
    return {"importances": build_bar_plot(*importances)} if importances else {}


def build_bar_plot(title: str, values: Mapping[str, float], measure: str) -> Plot:
    """Return a plot with `title` and a bar for each of `values`, which are a `measure`."""
    size = (COLUMN_INCHES, 0.55 + BAR_INCHES * max(len(values), 2))
    return Plot(title, partial(_draw_bars, values, measure), size)


def build_learning_plots(recipe: Recipe) -> Iterator[Plot]:
    """Yield a plot of loss by epoch for each model in `recipe` that recorded its history."""
    for step in recipe.find_steps(TRAIN_STEP)[-MAX_CURVES:]:
        if history := step.params.get("history"):
            title = f"Learning curve of {step.params['name']}"
            yield Plot(title, partial(_draw_losses, history), _get_size(["training"]))


def build_importance_table(run: ModelRun) -> Iterator[ReportTable]:
    """Yield the table of the feature importances of `run`, if it has any."""
    if importances := _find_importances(run):
        title, values, measure = importances
        rows = list(values.items())
        yield ReportTable(title, ["feature", measure], rows, bar_column=measure, on_terminal=False)


def _find_importances(run: ModelRun) -> tuple[str, dict[str, float], str] | None:
    """Return a title, the largest feature importances of `run`, and the name of their measure.

    SHAP values take precedence. If `run` has no importances, the table's last model that has any
    is shown, and the measure names it.
    """
    recipe = run.scored.table.recipe
    explanations = [s for s in recipe.find_steps(EXPLAIN_STEP) if s.params["model"] == run.name]
    models = [step for step in recipe.find_steps(TRAIN_STEP) if step.params.get("importances")]
    models = [step for step in models if step is run.step] or models
    if explanations:
        name, measure = run.name, "mean absolute SHAP value"
        importances = explanations[-1].params["importances"]
    elif models:
        name = models[-1].params["name"]
        measure = "fraction of importance" + f" in {name}" * (name != run.name)
        importances = models[-1].params["importances"]
    else:
        return None
    ranked = sorted(((k, v or 0.0) for k, v in importances.items()), key=lambda item: -item[1])
    return f"Feature importances of {name}", dict(ranked[:MAX_FEATURES]), measure


def _count_legend_columns(names: Sequence[str]) -> int:
    """Return how many of `names` fit side by side."""
    return 2 if max(map(len, names)) <= MAX_TWO_COLUMN_LEGEND_LENGTH else 1


def _get_size(names: Sequence[str]) -> tuple[float, float]:
    """Return the size in inches of a plot of curves whose legend lists `names`."""
    row_count = math.ceil(len(names) / _count_legend_columns(names))
    return COLUMN_INCHES, CURVE_INCHES + LEGEND_ROW_INCHES * row_count


def _draw_legend(axes: Axes, names: Sequence[str]) -> None:
    """Label the first lines of `axes` with `names`, below the axes so that no curve is covered."""
    axes.figure.legend(
        axes.get_lines()[: len(names)],
        [shorten_text(name, MAX_LEGEND_LENGTH) for name in names],
        loc="outside lower center",
        ncols=_count_legend_columns(names),
        labelspacing=0.3,
        columnspacing=1,
        borderaxespad=0.1,
    )


def _draw_roc(
    rankings: Mapping[str, Ranking],
    points: Mapping[str, tuple[float, float]],
    names: Sequence[str],
    axes: Axes,
) -> None:
    """Draw the ROC curves of `rankings` and their operating `points`, with the legend `names`."""
    colours = {}
    for name, ranking in rankings.items():
        colours[name] = axes.plot(*_compute_roc_points(ranking), clip_on=False)[0].get_color()
    axes.plot([], [], "o", color="dimgrey", markersize=4)
    for name, point in points.items():
        axes.plot(*point, "o", color=colours[name], markersize=4, clip_on=False)
    # A detector operates at false positive rates below 1%, which a linear axis would hide.
    axes.set_xscale("symlog", linthresh=MAX_LINEAR_FPR, linscale=0.5)
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="false-alarm rate", ylabel="recall")
    _draw_legend(axes, names)


def _compute_roc_points(ranking: Ranking) -> tuple[Counts, Counts]:
    """Return the false positive rates and recalls of the ROC curve of `ranking`.

    Tied scores give a sloped segment, which is curved on a logarithmic axis. A straight line
    between its ends would overstate the recall, so points are interpolated along it.
    """
    fprs, recalls = (np.insert(values, 0, 0) for values in ranking.compute_curves()[:2])
    added_fprs = np.setdiff1d(INTERPOLATED_FPRS, fprs)
    indices, added_recalls = fprs.searchsorted(added_fprs), np.interp(added_fprs, fprs, recalls)
    return np.insert(fprs, indices, added_fprs), np.insert(recalls, indices, added_recalls)


def _draw_precision_recall(rankings: Mapping[str, Ranking], axes: Axes) -> None:
    """Draw the precision-recall curves of `rankings` on `axes`."""
    for ranking in rankings.values():
        _, recalls, precisions = ranking.compute_curves()
        axes.plot([0, *recalls], [1, *precisions], drawstyle="steps-pre")
    axes.set(xlabel="recall", ylabel="precision")
    _draw_legend(axes, list(rankings))


def _draw_reliability(bins: Mapping[str, Sequence[Metrics]], is_score: bool, axes: Axes) -> None:
    """Draw each model's `bins` of the attack score if `is_score`, else of the predicted class."""
    for entries in bins.values():
        probabilities, frequencies = ([e[k] for e in entries] for k in ("probability", "frequency"))
        [line] = axes.plot(probabilities, frequencies, linewidth=0.8)
        # A bin of a few rows says little, so the diameter of a point grows with its row count.
        diameters = 1 + 1.3 * np.log10([entry["rows"] for entry in entries]).clip(max=4)
        axes.scatter(probabilities, frequencies, diameters**2, color=line.get_color(), alpha=0.8)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=0.8, zorder=1)
    axes.set_xlabel("predicted probability of " + ("an attack" if is_score else "the top class"))
    axes.set_ylabel("observed frequency")
    _draw_legend(axes, list(bins))


def _draw_losses(history: list[Json], axes: Axes) -> None:
    """Draw the training and validation loss of each epoch in `history` on `axes`."""
    names = {
        key: name
        for key, name in {"train_loss": "training", "valid_loss": "validation"}.items()
        if any(entry.get(key) is not None for entry in history)
    }
    epochs = [entry["epoch"] for entry in history]
    for key in names:
        axes.plot(epochs, [entry[key] for entry in history], marker="." if len(epochs) < 40 else "")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="epoch", ylabel="loss")
    axes.set_ylim(bottom=0)
    if names:
        _draw_legend(axes, list(names.values()))


def _draw_bars(values: Mapping[str, float], measure: str, axes: Axes) -> None:
    """Draw `values` as horizontal bars on `axes`, with the axis label `measure`."""
    labels = [shorten_text(name, MAX_TICK_LENGTH) for name in values]
    axes.barh(range(len(values)), list(values.values()), tick_label=labels)
    axes.set_ylim(len(values) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0, labelsize=7)
    axes.locator_params(axis="x", nbins=4)
    axes.set_xlabel(shorten_text(measure, MAX_LEGEND_LENGTH), loc="right")


def _draw_confusion(classes: Sequence[str], counts: Counts, axes: Axes) -> None:
    """Draw `counts` as percentages of each of the true `classes`. Empty cells have no number."""
    percentages = 100 * compute_ratio(counts, counts.sum(axis=1, keepdims=True), 0)
    is_narrow = len(classes) <= MAX_COLUMN_WIDTH_CLASSES
    is_dense = len(classes) > (10 if is_narrow else 30)
    axes.pcolormesh(percentages, cmap="Blues", vmin=0, vmax=100, edgecolors="#e3e7ed", lw=0.2)
    for row, column in zip(*np.nonzero(counts), strict=True):
        percentage = percentages[row, column]
        # Rounding must not show an error as 0, or a class that has errors as 100.
        text = (
            "<1"
            if percentage < 1
            else f"{percentage if percentage == 100 else min(percentage, 99):.0f}"
        )
        colour = "white" if percentage > 55 else "black"
        size = 5 if is_dense else 8 if len(classes) < 7 else 6
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", c=colour, size=size)
    labels = [
        shorten_text(c, MAX_NARROW_TICK_LENGTH if is_narrow else MAX_TICK_LENGTH) for c in classes
    ]
    positions = np.arange(len(classes)) + 0.5
    if sum(map(len, labels)) > 24:
        axes.set_xticks(
            positions,
            labels,
            rotation=90 if is_dense else 45,
            ha="right",
            va="center" if is_dense else "top",
            rotation_mode="anchor",
        )
    else:
        axes.set_xticks(positions, labels)
    axes.set_yticks(positions, labels)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=6 if is_dense else 7)
    axes.set(xlabel="predicted class (% of the true class)", ylabel="true class")
