"""Compute and report the SHAP values of a table's final model on validation rows."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from iotctl.evaluation.plots import MAX_TICK_LENGTH, build_bar_plot
from iotctl.models.base import FittedModel, Predict, Samples
from iotctl.models.registry import MODELS
from iotctl.models.samples import create_samples
from iotctl.models.scoring import EncodedLabels, sample_validation_rows
from iotctl.reports.report import Block, Paragraph, Plot, Report, ReportTable, shorten_text
from iotctl.table.matrix import BLOCK_ROWS, Floats, apply_to_unique_rows, read_matrix
from iotctl.table.roles import TRAIN
from iotctl.table.steps.models import TRAIN_STEP
from iotctl.table.steps.reports import EXPLAIN_TOP_STEP, ExplainParams, ExplainTopParams
from iotctl.table.table import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CANDIDATE_ROWS = 100_000
DEFAULT_TREE_ROWS = 500
MAX_TREE_OUTPUTS = 10_000  # rows times classes; it lowers the default for many classes
DEFAULT_PERMUTATION_ROWS = 200
DEFAULT_IMAGE_ROWS = 40
BACKGROUND_ROWS = 12
MAX_REPORTED_FEATURES = 15
MAX_FEATURES_PER_CLASS = 4
MAX_BEESWARM_FEATURES = 10
MAX_PLOTTED_CLASSES = 12


@dataclass(frozen=True)
class Explanation:
    """The SHAP values of one model.

    Attributes:
        model_name: The name of the explained model.
        unit: The unit of `values`: `log-odds` or `probability`.
        features: The model's input columns.
        classes: The model's classes.
        row_kind: The origin of `samples`: `validation` or `training` rows.
        samples: The explained rows. `y` is -1 for a label that is not in `classes`.
        values: The SHAP values, indexed by row, feature and class.
    """

    model_name: str
    unit: str
    features: list[str]
    classes: list[str]
    row_kind: str
    samples: Samples
    values: Floats

    def rank_features(self, class_index: int | None = None) -> dict[str, float]:
        """Return each feature's mean absolute SHAP value, largest first.

        The mean covers all rows and classes. With `class_index`, it covers that class's output on
        the rows of that class, or on all rows if the class has none.
        """
        magnitudes = np.abs(self.values)
        if class_index is None:
            means = magnitudes.mean(axis=(0, 2))
        else:
            in_class = self.samples.y == class_index
            means = magnitudes[in_class | ~in_class.any(), :, class_index].mean(axis=0)
        return {self.features[i]: float(means[i]) for i in np.argsort(-means, kind="stable")}


def compute_explanation(table: Table, row_count: int | None, seed: int) -> Explanation:
    """Explain the final model of `table` on about `row_count` rows, sampled with `seed`.

    The rows are validation rows, or training rows if there are none. Each class gets an equal
    number of them, so that rare attacks affect the result.
    """
    model = table.recipe.final_model
    classes = model.params["classes"]
    candidates, row_kind = sample_validation_rows(table), "validation"
    if not candidates.row_count:
        candidates, row_kind = table.select_split(TRAIN), "training"
    candidates = candidates.sample(MAX_CANDIDATE_ROWS, seed)
    labels = EncodedLabels.from_table(candidates)

    def sample_rows(matrix: Floats, default_count: int) -> Samples:
        samples = create_samples(matrix, labels.codes)
        samples = samples.sample(row_count or default_count, seed)
        return replace(samples, y=replace(labels, codes=samples.y).encode_against(classes))

    if TRAIN_STEP.matches(model) and MODELS[model.params["model"]].has_exact_shap:
        from iotctl.models.trees.boosting import compute_contributions

        features, unit = list(model.inputs), "log-odds"
        samples = sample_rows(
            read_matrix(candidates, features, model.params["vocabulary"]),
            max(min(DEFAULT_TREE_ROWS, MAX_TREE_OUTPUTS // len(classes)), len(labels.names)),
        )
        values = compute_contributions(FittedModel(model.params, model.arrays), samples.x)
    else:
        from iotctl.models.graph import build_graph, get_members

        graph = build_graph(table.recipe, with_imputers=False)
        features, unit = graph.features, "probability"
        has_image_model = any(
            MODELS[member.params["model"]].uses_images for member in get_members(table.recipe)
        )
        samples = sample_rows(
            read_matrix(candidates, features, graph.vocabulary),
            DEFAULT_IMAGE_ROWS if has_image_model else DEFAULT_PERMUTATION_ROWS,
        )
        predict = partial(apply_to_unique_rows, graph.build_predictor(), block=BLOCK_ROWS)
        values = _compute_permutation_shap(predict, samples.x, seed)
    return Explanation(model.params["name"], unit, features, classes, row_kind, samples, values)


def select_top_features(table: Table, explanation: Explanation, count: int) -> Table:
    """Return `table` with only the `count` most important features of `explanation`.

    The other features become context columns, because the explained model still reads them.
    """
    features = tuple(explanation.rank_features())[:count]
    table = table.with_recipe(replace(table.recipe, features=features))
    return table.add_step(
        EXPLAIN_TOP_STEP, ExplainTopParams(top=count), inputs=explanation.features, learned=True
    )


def build_explanation_report(explanation: Explanation, top: int | None) -> Report:
    """Return the report of `explanation`. `top` is the number of features kept, if any."""
    overall, classes = explanation.rank_features(), explanation.classes
    by_class = {name: explanation.rank_features(index) for index, name in enumerate(classes)}
    measure = f"mean |SHAP| ({explanation.unit})"
    row_count = len(explanation.samples)
    kept_features = list(overall)[:top] if top else None
    blocks: list[Block] = [
        Paragraph(f"{row_count:,} {explanation.row_kind} rows, sampled equally from each class."),
        ReportTable(
            "Features",
            ["feature", measure],
            list(overall.items())[:MAX_REPORTED_FEATURES],
            bar_column=measure,
        ),
        ReportTable(
            "By class",
            ["class", "most important features"],
            [
                [name, ", ".join(list(importances)[:MAX_FEATURES_PER_CLASS])]
                for name, importances in by_class.items()
            ],
        ),
        build_bar_plot(
            "All classes", dict(islice(overall.items(), MAX_REPORTED_FEATURES)), measure
        ),
        *(
            Plot(name, partial(_draw_beeswarm, explanation, index))
            for index, name in enumerate(classes[:MAX_PLOTTED_CLASSES])
        ),
    ]
    if kept_features:
        blocks.append(Paragraph(f"Kept as features: {', '.join(kept_features)}."))
    metrics = ExplainParams(
        model=explanation.model_name,
        unit=explanation.unit,
        rows=row_count,
        importances=overall,
        by_class=by_class,
        kept=kept_features,
    )
    records = [
        {"class": name, "feature": feature, "mean_abs_shap": value}
        for name, importances in [(None, overall), *by_class.items()]
        for feature, value in importances.items()
    ]
    return Report(f"feature importances of {explanation.model_name}", metrics, blocks, records)


def _compute_permutation_shap(predict: Predict, matrix: Floats, seed: int) -> Floats:
    """Return the SHAP values of `predict` on `matrix`, from one forward and backward permutation.

    The background is a sample of `matrix`, drawn with `seed`.
    """
    import shap

    background = np.random.default_rng(seed).permutation(matrix)[:BACKGROUND_ROWS]
    # shap seeds and uses numpy's global generator, whose state belongs to the calling program.
    global_state = np.random.get_state()
    try:
        explainer = shap.PermutationExplainer(
            lambda rows: predict(rows.astype(np.float32)), background, seed=seed
        )
        return explainer(matrix, max_evals=2 * matrix.shape[1] + 1, silent=True).values
    finally:
        np.random.set_state(global_state)


def _draw_beeswarm(explanation: Explanation, class_index: int, axes: Axes) -> None:
    """Draw each row's SHAP values for `class_index`, coloured by the rank of its feature value."""
    names = list(explanation.rank_features(class_index))[:MAX_BEESWARM_FEATURES][::-1]
    for position, name in enumerate(names):
        feature_index = explanation.features.index(name)
        shap_values = explanation.values[:, feature_index, class_index]
        feature_values = explanation.samples.x[:, feature_index]
        # The points of one bin are offset alternately above and below the feature's line.
        bins = np.digitize(shap_values, np.linspace(shap_values.min(), shap_values.max(), 60))
        index_in_bin = np.tril(np.equal.outer(bins, bins), -1).sum(axis=1)
        distances = (index_in_bin + 1) // 2
        offsets = distances * (-1) ** index_in_bin * 0.4 / max(4, distances.max())
        ranks = np.searchsorted(np.sort(feature_values), feature_values) / len(feature_values)
        colours = np.where(np.isnan(feature_values), 0.5, ranks)
        points = axes.scatter(
            shap_values, position + offsets, 6, colours, cmap="coolwarm", vmin=0, vmax=1
        )
        points.set_rasterized(True)
    axes.set_yticks(range(len(names)), [shorten_text(name, MAX_TICK_LENGTH) for name in names])
    axes.set_xlabel(f"SHAP value ({explanation.unit})")
    axes.figure.colorbar(points, ticks=[0, 1], format=lambda value, _: "high" if value else "low")
