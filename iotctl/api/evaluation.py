"""Audit a table, evaluate its model, and explain the model's predictions."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, get_args

from iotctl.api.inference import ExportFormat
from iotctl.api.reporting import (
    DEFAULT_FIGURE_FORMAT,
    Conditions,
    FigureFormat,
    ReportPaths,
    ReportRequest,
    ReportResult,
)
from iotctl.api.tables import TableSource, open_tables, read_table
from iotctl.api.validation import (
    DEFAULT_SEED,
    PathLike,
    check_choice,
    check_range,
    check_seed,
    select_paths,
    to_paths,
    to_strings,
)
from iotctl.errors import IotctlError, format_list
from iotctl.evaluation.metric_names import CLASS_METRIC_TITLES, COLUMN_TITLES
from iotctl.table.steps.models import is_model_step
from iotctl.table.steps.reports import AUDIT_STEP, EVALUATE_STEP, EXPLAIN_STEP

if TYPE_CHECKING:
    from iotctl.evaluation.evaluate import Evaluation
    from iotctl.evaluation.model_run import ModelRun
    from iotctl.table.table import Table

ScoredSplit = Literal["test", "valid"]

MIN_EXPLAINED_ROWS = 10
MAX_EXPLAINED_ROWS = 5000
FIGURE_NAMES = ("confusion-matrix", "roc", "precision-recall", "reliability", "importances")

logger = logging.getLogger(__name__)


def audit_table(
    table: TableSource,
    *,
    seed: int = DEFAULT_SEED,
    report: ReportPaths = None,
    require: Conditions = None,
) -> ReportResult:
    """Find shortcuts, duplicates, conflicting labels and other causes of misleading scores.

    Args:
        table: A labelled table. Without a split it is measured under the default split, which
            the returned table does not keep.
        seed: The seed of the row sample and of the default split.
        report: Files to write the report to, as .html, .json, .md, .parquet, .pdf or .tex.
        require: Conditions on the metrics, such as `"counts.shortcut==0"`.

    Returns:
        The findings and measurements in `metrics`, and the unchanged rows in `table`.

    Raises:
        RequirementError: A `require` condition is false. Its `result` attribute is the result.

    Example:
        >>> result = iotctl.audit_table("flows.parquet")
        >>> result.metrics["unlabelled_rows"]
        0
    """
    check_seed(seed)
    request = ReportRequest.from_options(report, require, table)

    from iotctl.evaluation.audit.findings import build_audit_report
    from iotctl.evaluation.audit.measurements import measure_table

    table = read_table(table)
    return request.build_result(AUDIT_STEP, build_audit_report(measure_table(table, seed)), table)


def evaluate_model(
    table: TableSource,
    *,
    split: ScoredSplit | None = None,
    by: str | None = None,
    columns: str | Sequence[str] | None = None,
    reference: str | None = None,
    timings: PathLike | Sequence[PathLike] | None = None,
    exported_size: ExportFormat | None = None,
    figures: PathLike | None = None,
    figure_format: FigureFormat = DEFAULT_FIGURE_FORMAT,
    seed: int = DEFAULT_SEED,
    report: ReportPaths = None,
    require: Conditions = None,
) -> ReportResult:
    """Score a table's predictions against its labels, or compare the models of several tables.

    Args:
        table: A table with predictions. A list of tables is compared, not concatenated.
        split: The rows to score. Default: `test`, or all labelled rows of `detect_attacks`.
        by: A column such as `capture`. `metrics["by"]` then has the scores for each of its values.
        columns: The metrics of the comparison table, such as `["macro_f1", "recall:scan"]`.
        reference: The model that the others are tested against. Default: the first.
        timings: Files from `train_models(timings=...)`, which give the training times.
        exported_size: Export each model to this format in memory, and report the size.
        figures: A directory to write each figure to, as one file.
        figure_format: The format of those files: `pdf`, `svg` or `png`.
        seed: The seed of the bootstrap intervals.
        report: Files to write the report to, as .html, .json, .md, .parquet, .pdf or .tex.
        require: Conditions on the metrics, such as `"macro_f1>=0.95"`. In a comparison they
            apply to every table.

    Returns:
        The scores in `metrics`, and the unchanged rows in `table`. With several models, `metrics`
        also has `tasks`, `experiments` and `differences`. With several tables, it has those keys,
        `runs` and `groups`, and `table` has one row for each input.

    Raises:
        RequirementError: A `require` condition is false. Its `result` attribute is the result.

    Example:
        >>> result = iotctl.evaluate_model("scored.parquet", require="accuracy>=0.8")
        >>> result.metrics["macro_f1"] > 0.8
        True
    """
    check_choice("--split", split, get_args(ScoredSplit))
    check_choice("--exported-size", exported_size, get_args(ExportFormat))
    check_seed(seed)
    column_names = _parse_columns(columns)
    timing_paths = to_paths(timings, "--timings")
    inputs = [*select_paths(table, "an input path"), *timing_paths]
    request = ReportRequest.from_options(report, require, inputs).add_figures(
        figures, figure_format
    )

    import polars as pl

    from iotctl.evaluation.comparison import ComparisonOptions, compare_runs
    from iotctl.evaluation.comparison_report import build_comparison_report
    from iotctl.evaluation.evaluation_report import build_evaluation_report
    from iotctl.models.timings import read_timings
    from iotctl.table.recipe import Recipe
    from iotctl.table.table import Table

    named_tables = open_tables(table)
    evaluations = _evaluate_tables(named_tables, split, seed, by)
    runs = [run for evaluation in evaluations for run in evaluation.runs]
    options = ComparisonOptions(
        seed=seed,
        reference=reference,
        # In a pipe, `train` has appended its times only once the table has been read.
        seconds_by_id=read_timings(timing_paths),
        measure_size=partial(_measure_exported_size, exported_size) if exported_size else None,
    )
    if len(evaluations) > 1:
        result = build_comparison_report(evaluations, compare_runs(runs, options), column_names)
        rows = Table.from_frame(pl.DataFrame(result.records, infer_schema_length=None), Recipe())
        return request.build_result(EVALUATE_STEP, result, rows, [e.recipe for e in evaluations])
    is_compared = len(runs) > 1 or any((column_names, reference, timing_paths, exported_size))
    comparison = compare_runs(runs, options) if is_compared else None
    result = build_evaluation_report(evaluations[0], comparison, column_names)
    if figures is not None and (missing := [n for n in FIGURE_NAMES if n not in result.figures]):
        hint = "; iotctl explain adds importances" * ("importances" in missing)
        logger.info(f"the table has no data for these figures: {format_list(missing)}{hint}")
    return request.build_result(EVALUATE_STEP, result, named_tables[0][1])


def explain_model(
    table: TableSource,
    *,
    top: int | None = None,
    rows: int | None = None,
    seed: int = DEFAULT_SEED,
    report: ReportPaths = None,
    require: Conditions = None,
) -> ReportResult:
    """Rank the features of a table's final model by their SHAP values on validation rows.

    Args:
        table: A table from `train_models` or `combine_models`.
        top: Keep only this many of the most important features, for retraining.
        rows: The approximate number of rows to explain, 10 to 5,000. Default: by the model.
        seed: The seed of the row sample and of permutation SHAP.
        report: Files to write the report to, as .html, .json, .md, .parquet, .pdf or .tex.
        require: Conditions on the metrics, such as `"importances.ttl<0.5"`.

    Returns:
        The importances in `metrics`, and the rows in `table`, where `top` has made the other
        features context.

    Raises:
        RequirementError: A `require` condition is false. Its `result` attribute is the result.

    Example:
        >>> result = iotctl.explain_model("scored.parquet", top=5, rows=50)
        >>> len(result.table.features)
        5
    """
    check_range("--top", top, 1)
    check_range("--rows", rows, MIN_EXPLAINED_ROWS, MAX_EXPLAINED_ROWS)
    check_seed(seed)
    request = ReportRequest.from_options(report, require, table)

    from iotctl.evaluation.explain import (
        build_explanation_report,
        compute_explanation,
        select_top_features,
    )

    table = read_table(table)
    explanation = compute_explanation(table, rows, seed)
    if top:
        table = select_top_features(table, explanation, top)
    return request.build_result(EXPLAIN_STEP, build_explanation_report(explanation, top), table)


def _parse_columns(columns: str | Sequence[str] | None) -> list[str]:
    """Return the names in `columns`, whose items can be lists with commas, and validate them."""
    names = [name.strip() for item in to_strings(columns) for name in item.split(",")]
    for name in names:
        key, separator, _ = name.partition(":")
        if key not in (CLASS_METRIC_TITLES if separator else COLUMN_TITLES):
            choices = [*COLUMN_TITLES, *(f"{key}:CLASS" for key in CLASS_METRIC_TITLES)]
            check_choice("--columns", name, choices)
    return names


def _evaluate_tables(
    named_tables: Sequence[tuple[str, Table]], split: str | None, seed: int, by: str | None
) -> list[Evaluation]:
    """Evaluate each of `named_tables`. If there are several, an error names the table."""
    from iotctl.evaluation.evaluate import evaluate_table

    evaluations = []
    for name, table in named_tables:
        if not table.row_count:
            raise IotctlError(f"{name} has no rows")
        try:
            # A single table's report is stored in its recipe, which must not depend on its path.
            report_name = name if len(named_tables) > 1 else "the table"
            evaluations.append(evaluate_table(report_name, table, split, seed, by))
        except IotctlError as error:
            if len(named_tables) == 1:
                raise
            raise IotctlError(f"{name}: {error}") from error
    return evaluations


def _measure_exported_size(format: ExportFormat, run: ModelRun) -> int | None:
    """Return the size of the file that `export` writes for `run` in `format`, or None."""
    from iotctl.export.exporter import build_model_file

    if not run.step or not is_model_step(run.step):
        return None
    table = run.scored.table
    try:
        model_table = table.with_recipe(table.recipe.get_ancestors(run.step))
        return len(build_model_file(model_table, format, quantize=True).content)
    except IotctlError as error:
        logger.warning(f"{run.name} has no exported size: {error}")
        return None
