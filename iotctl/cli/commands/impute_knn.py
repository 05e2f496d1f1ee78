"""The `impute-knn` command."""

from typing import Annotated

from typer import Option

from iotctl.api import prepare
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli.options import AsPublished, Seed, StageOptions


def run_command(
    stage: StageOptions,
    k: Annotated[
        int, Option("-k", metavar="N", help="Neighbours to average.")
    ] = prepare.DEFAULT_NEIGHBOURS,
    donors: Annotated[
        int,
        Option(
            "--donors",
            metavar="N",
            help="Training rows to search. If any value is missing, the recipe stores them.",
        ),
    ] = prepare.DEFAULT_DONORS,
    as_published: AsPublished = False,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Fill missing and infinite numbers from the nearest training rows.

    Distances are on standardised features. Labels are not used, and text is unchanged.

    \b
    iotctl impute-knn flows.parquet -k 3 -o filled.parquet
    """
    stage.write(
        prepare.impute_missing(
            stage.paths, k=k, donors=donors, as_published=as_published, seed=seed
        )
    )
