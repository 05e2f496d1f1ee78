"""The `balance` command."""

import select
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated

from typer import Option

from iotctl.api import prepare
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli import console
from iotctl.cli.options import AsPublished, Seed, StageOptions


def run_command(
    stage: StageOptions,
    method: Annotated[
        prepare.BalanceMethod,
        Option("--method", help="Under-sample large classes, over-sample small ones, or both."),
    ] = prepare.DEFAULT_BALANCE_METHOD,
    to: Annotated[
        int | None,
        Option(
            "--to",
            metavar="N",
            help="Training rows for each class. Default: the mean class size (the median for "
            "under, the largest for smote), up to a million rows in all.",
        ),
    ] = None,
    k: Annotated[
        int, Option("-k", metavar="N", help="Neighbours that SMOTE interpolates with.")
    ] = prepare.DEFAULT_NEIGHBOURS,
    as_published: AsPublished = False,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Under-sample and SMOTE the training rows to one size for every class.

    Validation and test rows are unchanged, and train corrects for the new class proportions.

    \b
    iotctl balance flows.parquet --to 500 -o balanced.parquet
    """
    from iotctl.table.steps.preparation import BALANCE_STEP

    if method != "under" and not stage.inputs and _is_stdin_pending():
        import_module("imblearn.over_sampling")  # takes seconds; overlap it with earlier stages
    table = prepare.balance_classes(
        stage.paths, method=method, to=to, k=k, as_published=as_published, seed=seed
    )
    params = table.recipe.get_last_step(BALANCE_STEP).params
    sizes = [(name, count, params["after"][name]) for name, count in params["before"].items()]
    dropped_count = sum(max(0, before - after) for _, before, after in sizes)
    synthetic_count = sum(max(0, after - before) for _, before, after in sizes)
    noun = "rows" if as_published else "training rows"
    console.log_info(f"dropped {dropped_count:,} {noun} and synthesised {synthetic_count:,}")
    if dropped_count or synthetic_count:
        console.print_renderables(console.build_table(["class", "before", "after"], sizes))
    stage.write(table)


def _is_stdin_pending() -> bool:
    """Return whether standard input is a pipe that has no data yet."""
    with suppress(OSError):
        return not sys.stdin.isatty() and not select.select([sys.stdin], [], [], 0)[0]
    return False
