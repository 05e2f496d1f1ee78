"""The `ensemble` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from iotctl.api.models import (
    DEFAULT_ENSEMBLE_NAME,
    EnsembleMethod,
    MetaLearner,
    Variant,
    combine_models,
)
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli import console
from iotctl.cli.options import AsPublished, FalsePositiveRate, Seed, StageOptions
from iotctl.errors import format_list

if TYPE_CHECKING:
    from iotctl.table.recipe import Step
    from iotctl.table.steps.models import ModelParams


def run_command(
    stage: StageOptions,
    method: Annotated[
        EnsembleMethod | None,
        Option("--method", help="How to combine. Default: mean, or stack with --meta."),
    ] = None,
    best: Annotated[
        int | None,
        Option("--best", metavar="N", help="Keep the N best models by validation macro-F1."),
    ] = None,
    meta: Annotated[
        MetaLearner | None,
        Option("--meta", help="A stack's meta-learner. Default: auto, by cross-validation."),
    ] = None,
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The name of the ensemble.")
    ] = DEFAULT_ENSEMBLE_NAME,
    variant: Annotated[
        Variant | None,
        Option(
            "--variant", help="paper: argmax, and a binary stack of votes. Default: the members'."
        ),
    ] = None,
    fpr: FalsePositiveRate = None,
    as_published: AsPublished = False,
    seed: Seed = DEFAULT_SEED,
) -> None:
    """Combine the trained models of one table, or of several.

    Tables must share their validation and test rows; their features and training rows may differ.

    \b
    iotctl train flows.parquet -m gbdt -m logistic | iotctl ensemble -o ensemble.parquet
    """
    table = combine_models(
        stage.paths,
        method=method,
        best=best,
        meta=meta,
        name=name,
        variant=variant,
        fpr=fpr,
        as_published=as_published,
        seed=seed,
    )
    console.log_info(_format_summary(table.recipe.final_model))
    stage.write(table)


def _format_summary(model: Step[ModelParams]) -> str:
    """Return the method, members and validation result of the final `model`."""
    from iotctl.table.steps.models import ENSEMBLE_STEP

    if not ENSEMBLE_STEP.matches(model):
        return f"{model.params['name']} is the only model, and passes through"
    params = model.params
    method = f"stack ({params['meta']['learner']})" if "meta" in params else params["method"]
    macro_f1 = params["valid_macro_f1"]
    result = "" if macro_f1 is None else f": validation macro-F1 {macro_f1:.4f}"
    return f"{method} of {format_list(params['members'])}{result}"
