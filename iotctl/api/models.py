"""Train models and combine them."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from iotctl.api.tables import TableSource, open_tables, read_table
from iotctl.api.validation import (
    DEFAULT_SEED,
    MAX_SEED,
    PathLike,
    check_choice,
    check_range,
    check_seed,
    to_strings,
)
from iotctl.errors import UsageError, format_list
from iotctl.io.guard import check_outputs, to_path
from iotctl.models.hyperparameters import FLAG_PARSERS, NumberRange, format_flag, parse_values
from iotctl.models.registry import DEFAULT_MODEL, MODELS
from iotctl.workers import Workers

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from iotctl.table.table import Table

# One value of a hyperparameter, or several for a grid search.
type GridValues[Value] = Value | Sequence[Value | str] | None
Variant = Literal["tuned", "paper"]
Device = Literal["auto", "cpu", "cuda"]
EnsembleMethod = Literal["mean", "vote", "stack"]
MetaLearner = Literal["logistic", "mlp", "svm", "xgboost", "auto"]

DEFAULT_DEVICE: Device = "auto"
DEFAULT_ENSEMBLE_NAME = "ensemble"

logger = logging.getLogger(__name__)


def train_models(
    table: TableSource,
    models: str | Sequence[str] | None = None,
    *,
    name: str | Sequence[str] | None = None,
    variant: Variant | None = None,
    classes: str | Sequence[str] | None = None,
    fpr: float | None = None,
    monotone: str | Sequence[str] | None = None,
    weight: str | None = None,
    epochs: GridValues[int] = None,
    rounds: GridValues[int] = None,
    batch_size: GridValues[int] = None,
    lr: GridValues[float] = None,
    optimizer: GridValues[str] = None,
    activation: GridValues[str] = None,
    scale: GridValues[str] = None,
    class_weight: GridValues[str] = None,
    image_size: GridValues[int] = None,
    set: Mapping[str, GridValues[float | str]] | None = None,
    weights: PathLike | None = None,
    device: Device = DEFAULT_DEVICE,
    as_published: bool = False,
    seed: GridValues[int] = DEFAULT_SEED,
    timings: PathLike | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> Table:
    """Fit models on the training rows, and score every row.

    Each hyperparameter, from `epochs` to `set`, takes a value or a list. Lists form a grid,
    and the point with the best validation macro-F1 is kept. torch's random state, thread count
    and cuDNN flags are restored before the function returns.

    Args:
        table: A labelled table. It is split first if it has no `split` column.
        models: The names of the models, as in `train -m`. Default: `gbdt`.
        name: The name of each model in the recipe and its columns. Default: as in `models`.
        variant: `tuned` (the default), or `paper` for the paper's layers, inputs and settings.
        classes: Train on the benign rows and these attack classes only.
        fpr: Set the threshold so that at most this fraction of benign validation rows exceeds it.
        monotone: Numeric features whose increase never lowers the score of `gbdt`. Default: those
            that `simulate` recorded. An empty list selects none.
        weight: A context column with the weight of each row; null is 1. Default: the one that
            `simulate` recorded. An empty string selects none.
        epochs: The maximum number of epochs of a network.
        rounds: The maximum number of boosting rounds of `gbdt`.
        batch_size: The number of rows in a training step.
        lr: The learning rate.
        optimizer: `adam` (the default), `rmsprop` or `sgd`.
        activation: `relu` (the default), `leaky-relu`, `gelu` or `tanh`.
        scale: The feature scaling: `bins`, `quantile`, `log`, `standard` or `minmax`.
        class_weight: `none`, or `sqrt` or `balanced` to give rare classes more weight.
        image_size: The side length, in pixels, of a backbone's input.
        set: The values of the models' own hyperparameters by name, such as `{"depth": [2, 3]}`.
        weights: A directory with ImageNet weights. Default: download them.
        device: `cpu`, `cuda`, or `auto` for a GPU if there is one.
        as_published: Use the paper variant, and repeat the paper's leaks.
        seed: The seed of every random choice. With a list, each model is trained once for each
            seed, as `NAME-seedN`, and the first seed determines the split.
        timings: A file to which each model's training time is appended, for `evaluate`.
        jobs: The number of local processes that fit models and grid points.
        scheduler: The address of a Dask scheduler to use instead.
        progress: Called with a caption and the completed fraction while this process trains.

    Returns:
        The table with probability columns for each model. The last model sets `prediction` and
        `score`.

    Example:
        >>> table = iotctl.train_models("flows.parquet", "gbdt", rounds=[5, 10])
        >>> len(table.recipe.final_model.params["grid"])
        2
    """
    model_names = [model.lower() for model in to_strings(models)] or [DEFAULT_MODEL]
    if unknown_models := [model for model in model_names if model not in MODELS]:
        raise UsageError(
            f"--model is {unknown_models[0]!r}; use one of {format_list(MODELS, len(MODELS))}, "
            "or name the file that registers it with --plugin"
        )
    names = to_strings(name) or model_names
    if len(names) != len(model_names):
        raise UsageError(f"{len(names)} --name for {len(model_names)} models; give one for each")
    check_range("--fpr", fpr, 0, 1)
    check_choice("--device", device, get_args(Device))
    workers = Workers(jobs, scheduler)
    variant = _resolve_variant(variant, as_published) or "tuned"
    seeds = parse_values(NumberRange(int, 0, MAX_SEED), "--seed", seed) or [DEFAULT_SEED]
    flag_values = {
        "epochs": epochs,
        "rounds": rounds,
        "batch_size": batch_size,
        "lr": lr,
        "optimizer": optimizer,
        "activation": activation,
        "scale": scale,
        "class_weight": class_weight,
        "image_size": image_size,
    }
    search_space, model_search_spaces = _parse_search_spaces(flag_values, set or {}, model_names)
    if weights is not None:
        search_space["weights"] = [str(to_path(weights, "--weights").resolve())]
    for option in search_space:
        if not any(option in MODELS[model].supported_options for model in model_names):
            logger.info("%s has no effect on %s", format_flag(option), format_list(model_names))
    monotone_features = None if monotone is None else [n for n in to_strings(monotone) if n]
    if monotone_features and not any(MODELS[model].supports_monotone for model in model_names):
        raise UsageError(f"--monotone requires -m gbdt, not {format_list(model_names)}")

    from iotctl.models.base import ignore_progress, preload_libraries
    from iotctl.models.options import TrainOptions
    from iotctl.models.timings import append_timings, read_timings
    from iotctl.models.train import add_trained_models
    from iotctl.table.steps.models import TRAIN_STEP

    check_outputs({"--timings": timings})
    if timings is not None and (Path(timings).is_file() or Path(timings).is_dir()):
        read_timings([timings])  # refuses to append to any other kind of file
    preload_libraries(model_names)  # in a pipe, this overlaps with the earlier stages
    options = TrainOptions(
        models=model_names,
        names=names,
        search_space=search_space,
        model_search_spaces=model_search_spaces,
        attack_classes=to_strings(classes),
        fpr=fpr,
        variant=variant,
        as_published=as_published,
        seeds=seeds,
        device=device,
        monotone_features=monotone_features,
        weight_column=weight,
    )
    trained, seconds = add_trained_models(
        read_table(table), options, workers, progress or ignore_progress
    )
    if timings is not None:
        steps = trained.recipe.find_steps(TRAIN_STEP)[-len(seconds) :]
        append_timings(Path(timings), zip(steps, seconds, strict=True))
    return trained


def combine_models(
    table: TableSource,
    *,
    method: EnsembleMethod | None = None,
    best: int | None = None,
    meta: MetaLearner | None = None,
    name: str = DEFAULT_ENSEMBLE_NAME,
    variant: Variant | None = None,
    fpr: float | None = None,
    as_published: bool = False,
    seed: int = DEFAULT_SEED,
) -> Table:
    """Combine the trained models of one or more tables into an ensemble.

    Args:
        table: A table with trained models, or a list of such tables with the same validation and
            test rows. Their features and training rows may differ.
        method: `mean`, `vote` or `stack`. Default: `stack` if `meta` is given, else `mean`.
        best: Combine only this many models, those with the best validation macro-F1.
        meta: The meta-learner of a stack. Default: `auto`, the best in cross-validation.
        name: The name of the ensemble in the recipe and its columns.
        variant: `paper` predicts by argmax, and its stack maps the members' votes to attack or
            benign. Default: `paper` if all members are, else `tuned`.
        fpr: The false positive rate that sets the threshold. Default: the members' lowest.
        as_published: Use the paper variant, and fit a stack with its paper's leaks.
        seed: The seed of every random choice.

    Returns:
        The rows that all tables share, with the ensemble's probabilities, `prediction` and `score`.
        A single model is returned unchanged, unless `fpr` is given.

    Example:
        >>> table = iotctl.combine_models(iotctl.train_models("scored.parquet", "logistic"))
        >>> table.recipe.final_model.params["members"]
        ['gbdt', 'logistic']
    """
    check_choice("--method", method, get_args(EnsembleMethod))
    check_choice("--meta", meta, get_args(MetaLearner))
    if meta and method not in (None, "stack"):
        raise UsageError(f"--meta requires --method stack, not {method}")
    check_range("--best", best, 1)
    check_range("--fpr", fpr, 0, 1)
    check_seed(seed)
    variant = _resolve_variant(variant, as_published)

    from iotctl.models.ensemble.combine import EnsembleOptions, add_ensemble
    from iotctl.models.ensemble.join import join_branches

    method = method or ("stack" if meta else "mean")
    options = EnsembleOptions(method, best, meta or "auto", name, fpr, as_published, seed, variant)
    return add_ensemble(join_branches(open_tables(table)), options)


def register_model(name: str, build_network: Callable[..., Any]) -> None:
    """Make a torch network available to `train_models` in this process, as a model named `name`.

    The network is trained as the built-in ones are, and can be ensembled, explained and exported.
    Registering a name again replaces the function.

    Args:
        name: The model's name, as in `train -m`: letters, digits, `-` and `_`.
        build_network: Called with the number of inputs and the number of classes. It returns a
            `torch.nn.Module` from encoded rows to logits. Its other parameters whose default is a
            number, a string or a boolean are hyperparameters for `set`.

    Example:
        >>> from torch import nn
        >>> iotctl.register_model("linear", lambda inputs, classes: nn.Linear(inputs, classes))
        >>> table = iotctl.train_models("flows.parquet", "linear", epochs=1)
        >>> table.recipe.final_model.params["model"]
        'linear'
    """
    from iotctl.models.plugins import register_plugin

    register_plugin(name, build_network)


def add_predictions(
    table: TableSource,
    name: str,
    probabilities: ArrayLike,
    classes: Iterable[object],
    *,
    fpr: float | None = None,
    seed: int = DEFAULT_SEED,
) -> Table:
    """Add the output of a model from another library, to evaluate and ensemble it like any other.

    Fit that model on the rows whose `split` is `train` only; iotctl cannot check this.

    Args:
        table: A labelled table that has been split.
        name: The name of the model in the recipe and its columns.
        probabilities: One row for every row of `table`, in its order, and one column for each
            class. With two classes it may be the second one's column alone.
        classes: The label of each column, such as scikit-learn's `classes_`.
        fpr: Set the threshold so that at most this fraction of benign validation rows exceeds it.
        seed: The model's seed, which is recorded so that comparisons can average over seeds.

    Returns:
        The table with the model's probabilities, `prediction` and `score`.

    Example:
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> table = iotctl.split_rows("flows.parquet")
        >>> rows = table.to_polars()
        >>> train = rows.filter(split="train")
        >>> tree = DecisionTreeClassifier(max_depth=4).fit(train[table.features], train["label"])
        >>> probabilities = tree.predict_proba(rows[table.features])
        >>> table = iotctl.add_predictions(table, "tree", probabilities, tree.classes_)
        >>> table.recipe.final_model.params["name"]
        'tree'
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"name is {name!r}; it must be a string that is not empty")
    check_range("fpr", fpr, 0, 1)
    check_seed(seed)

    from iotctl.models.external import add_external_model

    class_names = [str(class_name) for class_name in classes]
    return add_external_model(read_table(table), name, probabilities, class_names, fpr, seed)


def _resolve_variant(variant: Variant | None, as_published: bool) -> Variant | None:
    """Validate `variant`, and return it, or `paper` if `as_published` implies that."""
    check_choice("--variant", variant, get_args(Variant))
    if as_published and variant == "tuned":
        raise UsageError("--as-published implies --variant paper, not tuned")
    return "paper" if as_published else variant


def _parse_search_spaces(
    flag_values: Mapping[str, object], set_values: Mapping[str, object], models: Sequence[str]
) -> tuple[dict[str, list[Any]], dict[str, dict[str, list[Any]]]]:
    """Return the parsed lists of `flag_values`, and for each of `models` those of `set_values`.

    `set_values` may also name a hyperparameter that has a flag.
    """
    search_space: dict[str, list[Any]] = {}
    model_search_spaces: dict[str, dict[str, list[Any]]] = {model: {} for model in models}
    for option, values in [*flag_values.items(), *set_values.items()]:
        flag = format_flag(option)
        if option in FLAG_PARSERS:
            if parsed := parse_values(FLAG_PARSERS[option], flag, values):
                search_space[option] = list(dict.fromkeys(search_space.get(option, []) + parsed))
            continue
        known_names = dict.fromkeys(n for model in models for n in MODELS[model].option_parsers)
        if option not in known_names:
            raise UsageError(
                f"--set: {option} is no hyperparameter of {format_list(models)}; "
                f"the names are: {format_list(known_names) or 'none'}"
            )
        for model in models:
            parser = MODELS[model].option_parsers.get(option)
            if parser and (parsed := parse_values(parser, f"{flag} of {model}", values)):
                model_search_spaces[model][option] = parsed
    return search_space, model_search_spaces
