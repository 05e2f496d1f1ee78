"""The `mi-select` command."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from iotctl.api import prepare
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli import console
from iotctl.cli.options import AsPublished, Seed, StageOptions
from iotctl.errors import format_list

if TYPE_CHECKING:
    from iotctl.table.steps.preparation import SelectParams

BAR_WIDTH = 30
MAX_DROPPED_BARS = 5


def run_command(
    stage: StageOptions,
    threshold: Annotated[
        float | None,
        Option(
            "--threshold",
            metavar="NATS",
            help="Keep the features that score above this. "
            f"Default: {prepare.DEFAULT_THRESHOLD_NATS}, unless --top is given.",
        ),
    ] = None,
    top: Annotated[
        int | None, Option("--top", metavar="N", help="Keep the N best features.")
    ] = None,
    estimator: Annotated[
        prepare.Estimator,
        Option("--estimator", help="Count in bins, or use scikit-learn's slower estimate."),
    ] = prepare.DEFAULT_ESTIMATOR,
    as_published: AsPublished = False,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Keep the features with the most mutual information with the label.

    Scores come from the training rows. A terminal gets them as a ranked chart.

    \b
    iotctl mi-select flows.parquet --top 24 -o selected.parquet
    """
    from iotctl.table.steps.preparation import SELECT_STEP

    table = prepare.select_features(
        stage.paths,
        threshold=threshold,
        top=top,
        estimator=estimator,
        as_published=as_published,
        seed=seed,
    )
    params = table.recipe.get_last_step(SELECT_STEP).params
    best = format_list((f"{name} {params['scores'][name]:.3f}" for name in params["kept"]), 3)
    console.log_info(
        f"kept {len(params['kept'])} of {len(params['scores'])} features; "
        f"nats, of a possible {params['labels']['entropy']:.3f}: {best}"
    )
    if sys.stderr.isatty():
        _print_chart(params)
    stage.write(table)


def _print_chart(params: SelectParams) -> None:
    """Print a bar for each feature that `params` keeps, and for the best dropped ones."""
    rows = []
    for name, score in list(params["scores"].items())[: len(params["kept"]) + MAX_DROPPED_BARS]:
        length = round(BAR_WIDTH * score / params["labels"]["entropy"])
        bar = "█" * length if name in params["kept"] else "░" * length + " dropped"
        rows.append([name, score, bar])
    console.print_renderables(console.build_table(["feature", "nats", ""], rows))
