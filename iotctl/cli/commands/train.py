"""The `train` command."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from iotctl.api.models import DEFAULT_DEVICE, Device, Variant, train_models
from iotctl.cli import console
from iotctl.cli.options import AsPublished, FalsePositiveRate, StageOptions, WorkerOptions
from iotctl.errors import UsageError
from iotctl.io.guard import check_outputs
from iotctl.models.hyperparameters import FLAG_PARSERS, Choices, format_flag
from iotctl.models.registry import DEFAULT_MODEL, MODELS

if TYPE_CHECKING:
    from iotctl.table.recipe import Step
    from iotctl.table.steps.models import TrainParams

# The names that the shell completions list. `parser=str` below also admits those of plugins.
ModelName = Literal[*MODELS]  # type: ignore[valid-type]
Values = list[str] | None


def _declare_option(option: str, help: str) -> Any:
    """Return the typer option of the hyperparameter `option`, described by `help`."""
    parser = FLAG_PARSERS[option]
    metavar = "|".join(parser.names) if isinstance(parser, Choices) else "N"
    return Option(format_flag(option), metavar=metavar, help=help)


def _split_commas(values: Values) -> list[str]:
    """Return the comma-separated items of all `values` of a repeatable flag."""
    return [item.strip() for value in values or [] for item in value.split(",")]


def _parse_assignments(assignments: Values) -> dict[str, list[str]]:
    """Return the values of each name in `assignments`, which have the form NAME=A,B."""
    values_by_name: dict[str, list[str]] = {}
    for assignment in assignments or []:
        name, separator, values = assignment.partition("=")
        if not separator:
            raise UsageError(f"--set is {assignment!r}; it must be NAME=VALUES, as in depth=2,3")
        values_by_name.setdefault(name.strip().replace("-", "_"), []).extend(
            _split_commas([values])
        )
    return values_by_name


@dataclass(frozen=True)
class GridOptions:
    """The hyperparameter flags. Each can be repeated or hold comma-separated values."""

    epochs: Annotated[Values, _declare_option("epochs", "Maximum epochs of a network.")] = None
    rounds: Annotated[Values, _declare_option("rounds", "Maximum boosting rounds of gbdt.")] = None
    batch_size: Annotated[Values, _declare_option("batch_size", "Rows per training step.")] = None
    lr: Annotated[Values, _declare_option("lr", "Learning rate.")] = None
    optimizer: Annotated[Values, _declare_option("optimizer", "Default: adam.")] = None
    activation: Annotated[Values, _declare_option("activation", "Default: relu.")] = None
    scale: Annotated[
        Values, _declare_option("scale", "Feature scaling. Default for networks: bins.")
    ] = None
    class_weight: Annotated[
        Values,
        _declare_option("class_weight", "Weight rare classes more; score is then no probability."),
    ] = None
    image_size: Annotated[
        Values, _declare_option("image_size", "Side length of a backbone's input, in pixels.")
    ] = None


def run_command(
    stage: StageOptions,
    grid: GridOptions,
    workers: WorkerOptions,
    models: Annotated[
        list[ModelName] | None,
        Option(
            "--model",
            "-m",
            metavar="NAME",
            parser=str,
            help=f"Repeatable. Default: {DEFAULT_MODEL}. A plugin, or {', '.join(MODELS)}.",
        ),
    ] = None,
    names: Annotated[
        Values, Option("--name", metavar="NAME", help="The name of each model, in the order of -m.")
    ] = None,
    variant: Annotated[
        Variant | None,
        Option("--variant", help="paper: the paper's layers, inputs and settings. Default: tuned."),
    ] = None,
    assignments: Annotated[
        Values,
        Option(
            "--set",
            metavar="NAME=VALUES",
            help="A model's own hyperparameter, such as depth, width or dropout. Repeatable.",
        ),
    ] = None,
    classes: Annotated[
        Values,
        Option("--classes", metavar="A,B", help="Train on the benign rows and these attacks only."),
    ] = None,
    fpr: FalsePositiveRate = None,
    monotone: Annotated[
        Values,
        Option(
            "--monotone", metavar="A,B", help="gbdt's score never falls as these features rise."
        ),
    ] = None,
    weight: Annotated[
        str | None, Option("--weight", metavar="COLUMN", help="Weight each row by this column.")
    ] = None,
    weights: Annotated[
        Path | None,
        Option("--weights", metavar="DIR", help="Read ImageNet weights from DIR, not the hub."),
    ] = None,
    device: Annotated[
        Device, Option("--device", help="auto uses a GPU if there is one.")
    ] = DEFAULT_DEVICE,
    as_published: AsPublished = False,
    seeds: Annotated[
        Values,
        Option("--seed", metavar="N", help="Default: 0. With 0,1,2, each is trained on one split."),
    ] = None,
    timings: Annotated[
        Path | None,
        Option("--timings", metavar="FILE", help="Append training times to FILE, for evaluate."),
    ] = None,
) -> None:
    """Fit models on the training rows, and score every row.

    Several values for a hyperparameter, as in --lr 0.01,0.001, form a grid; the point with the
    best validation macro-F1 is kept. The last model sets prediction and score.

    \b
    iotctl train flows.parquet -m cnn-lstm -m gbdt --epochs 3 -o trained.parquet
    """
    from iotctl.table.steps.models import TRAIN_STEP

    check_outputs({"-o": stage.output, "--timings": timings})
    search_space: dict[str, Any] = {
        option: _split_commas(values) for option, values in vars(grid).items()
    }
    with ExitStack() as stack:
        # The bar opens at the first report, so that it does not overwrite the messages of earlier
        # stages in the pipe.
        get_progress_bar = cache(lambda: stack.enter_context(console.show_progress()))
        table = train_models(
            stage.paths,
            models,
            name=names,
            variant=variant,
            set=_parse_assignments(assignments),
            classes=_split_commas(classes),
            fpr=fpr,
            monotone=_split_commas(monotone) if monotone else None,
            weight=weight,
            weights=weights,
            device=device,
            as_published=as_published,
            seed=_split_commas(seeds),
            timings=timings,
            jobs=workers.jobs,
            scheduler=workers.scheduler,
            progress=lambda caption, fraction: get_progress_bar()(caption, fraction),
            **search_space,
        )
    model_count = len(models or [DEFAULT_MODEL]) * len(set(map(int, _split_commas(seeds))) or [0])
    for step in table.recipe.find_steps(TRAIN_STEP)[-model_count:]:
        _print_summary(step)
    stage.write(table)


def _print_summary(step: Step[TrainParams]) -> None:
    """Print the size and validation result of the model `step`, and its grid."""
    params = step.params
    details = [
        f"{params['variant']} variant",
        f"{len(step.inputs)} features",
        f"{params['parameters']:,} parameters",
    ]
    if params["valid_macro_f1"] is not None:
        details.append(f"validation macro-F1 {params['valid_macro_f1']:.4f}")
    if params["fpr"] is not None:
        details.append(f"threshold {params['threshold']:.4g}")
    if "grid" in params:
        grid, chosen = params["grid"], params["chosen"]
        grid_options = [name for name in chosen if len({point[name] for point in grid}) > 1]
        columns = [*grid_options, "valid_macro_f1"]
        rows = ([point[column] for column in columns] for point in grid)
        console.print_renderables(console.build_table(columns, rows))
        details += [f"{name} {chosen[name]}" for name in grid_options]
    console.log_info(f"{params['name']}: {', '.join(details)}{' (leaked)' if step.leaked else ''}")
