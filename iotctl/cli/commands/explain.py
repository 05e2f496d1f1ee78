"""The `explain` command."""

from functools import partial
from typing import Annotated

from typer import Option

from iotctl.api.evaluation import MAX_EXPLAINED_ROWS, MIN_EXPLAINED_ROWS, explain_model
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli.options import Seed, StageOptions
from iotctl.cli.reporting import ReportOptions


def run_command(
    stage: StageOptions,
    reporting: ReportOptions,
    top: Annotated[
        int | None,
        Option("--top", metavar="N", help="Keep the N most important features, for retraining."),
    ] = None,
    rows: Annotated[
        int | None,
        Option(
            "--rows",
            metavar="N",
            help="Explain about N validation rows, "
            f"from {MIN_EXPLAINED_ROWS} to {MAX_EXPLAINED_ROWS:,}.",
        ),
    ] = None,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Rank the final model's features by SHAP values, overall and for each class.

    An .html report adds bar and beeswarm plots.

    \b
    iotctl explain scored.parquet --top 7 --report shap.html | iotctl train -o seven.parquet
    """
    reporting.emit_report(partial(explain_model, stage.paths, top=top, rows=rows, seed=seed), stage)
