"""The `split` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from iotctl.api import prepare
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli import console
from iotctl.cli.options import Seed, StageOptions
from iotctl.errors import format_list

if TYPE_CHECKING:
    from iotctl.table.table import Table


def run_command(
    stage: StageOptions,
    by: Annotated[
        str | None,
        Option(
            "--by",
            metavar="time|random|capture|twins|COLUMN",
            help="Split each class in time order or at random, or keep together each capture, "
            "each set of equal rows, or each value of COLUMN. "
            "Default: time if rows have times, else random.",
        ),
    ] = None,
    ratios: Annotated[
        str, Option("--ratios", metavar="A/B/C", help="Training, validation and test proportions.")
    ] = prepare.DEFAULT_RATIOS,
    folds: Annotated[
        int | None,
        Option("--folds", metavar="N", help="Cross-validate in N folds."),
    ] = None,
    fold: Annotated[
        int | None, Option("--fold", metavar="K", help="The fold to test on, from 1 to N.")
    ] = None,
    test: Annotated[
        Path | None,
        Option("--test", metavar="FILE", help="A predefined test set: a table or a data-set file."),
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        Option("--hold-out", metavar="CLASS", help="Test on CLASS but never learn it. Repeatable."),
    ] = None,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Assign each row to training, validation or test.

    Validation and test rows whose features equal a training row's are marked as twins.

    \b
    iotctl split flows.parquet --hold-out scan -o split.parquet
    """
    table = prepare.split_rows(
        stage.paths,
        by=by,
        ratios=ratios,
        folds=folds,
        fold=fold,
        test=test,
        hold_out=hold_out,
        seed=seed,
    )
    if not console.quiet:
        _print_summary(table)
    stage.write(table)


def _print_summary(table: Table) -> None:
    """Print the rows of each class in each split of `table`, and name the absent classes."""
    import polars as pl

    from iotctl.table.describe import count_classes
    from iotctl.table.roles import SPLITS, TWIN
    from iotctl.table.steps.preparation import SPLIT_STEP

    params = table.recipe.get_last_step(SPLIT_STEP).params
    counts = count_classes(table)
    totals = {name: sum(row[name] for row in counts.values()) for name in SPLITS}
    twin_count = int(table.compute_mask(pl.col(TWIN)).sum())
    sizes = ", ".join(f"{count:,} {name}" for name, count in totals.items())
    console.log_info(
        f"by {params['by']}: {sizes}; {twin_count:,} valid and test rows have a training twin"
    )
    rows = [[name, *row.values()] for name, row in counts.items()]
    console.print_renderables(console.build_table(["class", *SPLITS], rows))
    if params["hold_out"]:
        console.log_info(f"held out of training: {format_list(params['hold_out'])}")
    for name in SPLITS:
        absent = [c for c, row in counts.items() if not row[name] and c not in params["hold_out"]]
        if absent and totals[name]:
            console.log_info(f"no {name} rows of {format_list(absent, 20)}")
        elif absent:
            console.log_info(f"no {name} rows at all")
