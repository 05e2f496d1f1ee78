"""The `evaluate` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from iotctl.api.evaluation import ScoredSplit, evaluate_model
from iotctl.api.inference import ExportFormat
from iotctl.api.reporting import DEFAULT_FIGURE_FORMAT, FigureFormat
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli.options import Seed, StageOptions
from iotctl.cli.reporting import ReportOptions


def run_command(
    stage: StageOptions,
    reporting: ReportOptions,
    split: Annotated[
        ScoredSplit | None,
        Option(
            "--split",
            help="The rows to score; use valid to choose between models. "
            "Default: test, or every labelled row of detect's output.",
        ),
    ] = None,
    by: Annotated[
        str | None,
        Option(
            "--by",
            metavar="COLUMN",
            help="Also score each value of COLUMN, such as each capture or device, "
            "and give the mean over the values.",
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option(
            "--columns",
            metavar="NAMES",
            help="The metrics of the comparison table, such as macro_f1,parameters,recall:CLASS. "
            "A .tex report then has only that table.",
        ),
    ] = None,
    reference: Annotated[
        str | None,
        Option(
            "--reference",
            metavar="MODEL",
            help="The model that the others are tested against. Default: the first.",
        ),
    ] = None,
    timings: Annotated[
        list[Path] | None,
        Option(
            "--timings",
            metavar="FILE",
            help="Report the training times that train --timings wrote to FILE. Repeatable.",
        ),
    ] = None,
    exported_size: Annotated[
        ExportFormat | None,
        Option("--exported-size", help="Export each model in memory, and report the file size."),
    ] = None,
    figures: Annotated[
        Path | None,
        Option(
            "--figures",
            metavar="DIR",
            help="Write the confusion matrix, ROC, precision-recall, reliability and importance "
            "figures to DIR, at the width of a paper's column.",
        ),
    ] = None,
    figure_format: Annotated[
        FigureFormat, Option("--figure-format", help="The format of the files of --figures.")
    ] = DEFAULT_FIGURE_FORMAT,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Score the test rows, and compare the models of one or more tables.

    With one table, the output is that table with the scores in its recipe. With several, the
    output has one row for each. The report shows every model, with the mean and standard deviation
    of runs that differ only in seed or fold, and tests the differences between models.

    \b
    iotctl evaluate scored.parquet --require 'macro_f1>=0.8' --report scores.html -o good.parquet
    """
    evaluate = partial(
        evaluate_model,
        stage.paths,
        split=split,
        by=by,
        columns=columns,
        reference=reference,
        timings=timings,
        exported_size=exported_size,
        figures=figures,
        figure_format=figure_format,
        seed=seed,
    )
    reporting.emit_report(evaluate, stage)
