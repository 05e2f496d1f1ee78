"""The list of models and their hyperparameters. It imports no library, because `--help` uses it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pkgutil import resolve_name
from typing import Any, NoReturn

from iotctl.errors import IotctlError
from iotctl.models.hyperparameters import NumberRange, ValueParser

DEFAULT_MODEL = "gbdt"
# The `model` of a step that `add_predictions` recorded.
EXTERNAL_MODEL = "external"
TUNED_VARIANT, PAPER_VARIANT = "tuned", "paper"

# The values to try for each hyperparameter, keyed by its name.
type SearchSpace = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Hyperparameters:
    """One point of a grid. None selects the model's default.

    `variant` selects the network and its training, and `as_published` adds the paper's leaks.
    `model_options` holds the values of `--set`.
    """

    model: str
    seed: int = 0
    as_published: bool = False
    epochs: int | None = None
    rounds: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    optimizer: str | None = None
    activation: str | None = None
    scale: str | None = None
    class_weight: str | None = None
    image_size: int | None = None
    weights: str | None = None
    variant: str = TUNED_VARIANT
    model_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def follows_paper(self) -> bool:
        """Whether the input layout and the training are the paper's.

        Format 1 had no variants: its as-published models combine these with the tuned layers.
        """
        return self.variant == PAPER_VARIANT or self.as_published

    @property
    def spec(self) -> ModelSpec:
        """The registry entry of `model`."""
        return MODELS[self.model]

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which is the key `chosen` of a step."""
        return {
            "model": self.model,
            "seed": self.seed,
            "as_published": self.as_published,
            "epochs": self.epochs,
            "rounds": self.rounds,
            "batch_size": self.batch_size,
            "lr": self.lr,
            "optimizer": self.optimizer,
            "activation": self.activation,
            "scale": self.scale,
            "class_weight": self.class_weight,
            "image_size": self.image_size,
            "weights": self.weights,
            "variant": self.variant,
            **self.model_options,
        }

    @staticmethod
    def from_json(document: Mapping[str, Any]) -> Hyperparameters:
        """Return the hyperparameters that `document` stores."""
        common_keys = Hyperparameters(DEFAULT_MODEL).to_json()
        return Hyperparameters(
            model=document["model"],
            seed=document["seed"],
            as_published=document["as_published"],
            epochs=document["epochs"],
            rounds=document["rounds"],
            batch_size=document["batch_size"],
            lr=document["lr"],
            optimizer=document["optimizer"],
            activation=document["activation"],
            scale=document["scale"],
            class_weight=document["class_weight"],
            image_size=document["image_size"],
            weights=document["weights"],
            variant=document.get("variant", TUNED_VARIANT),
            model_options={key: document[key] for key in document if key not in common_keys},
        )


@dataclass(frozen=True)
class ModelSpec:
    """A registry entry. Other code tests these properties, never a model's or a family's name.

    Attributes:
        family: The module of this package that fits and loads the model; see `base`.
        supported_options: The hyperparameter flags that affect the model.
        published: The hyperparameters that `--variant paper` selects.
        definition: `module:name`, within this package, of the object that distinguishes the model
            from the others of its family.
        library: The module that fitting imports.
        is_tabular_network: The model is a classifier network over a row's features.
        uses_images: The model runs a pretrained backbone on an image of each row.
        has_cbam: An attention block follows the backbone.
        is_anomaly_detector: The model is fitted on benign rows only and names no attack class.
        has_exact_shap: The family has the function `compute_contributions`.
        supports_monotone: The family applies `FitInput.monotone_features`.
        option_parsers: The parser of each name that `--set` takes for the model.
        build_plugin_network: The user's function, if `register_model` added the model.
    """

    family: str
    supported_options: tuple[str, ...]
    published: Mapping[str, Any] = field(default_factory=dict)
    definition: str = ""
    library: str = "torch"
    is_tabular_network: bool = False
    uses_images: bool = False
    has_cbam: bool = False
    is_anomaly_detector: bool = False
    has_exact_shap: bool = False
    supports_monotone: bool = False
    option_parsers: Mapping[str, ValueParser] = field(default_factory=dict)
    build_plugin_network: Callable[..., Any] | None = None

    def import_family(self) -> Any:
        """Import and return the module `family`."""
        return resolve_name(f"{__package__}.{self.family}:")

    def load_definition(self) -> Any:
        """Import and return the object `definition`."""
        return resolve_name(f"{__package__}.{self.definition}")


class ModelRegistry(dict[str, ModelSpec]):
    """The entries by name. A table can name a model that has none in this process."""

    def __missing__(self, name: str) -> NoReturn:
        """Raise the `IotctlError` that says why the model `name` cannot be run."""
        if name == EXTERNAL_MODEL:
            raise IotctlError(
                "the table holds only the predictions of a model from add_predictions, not the "
                "model, so it can be evaluated and ensembled, but not exported or explained"
            )
        raise IotctlError(
            f"the model {name} is not built in; name the file that registers it with "
            "--plugin FILE.py or IOTCTL_PLUGINS"
        )


_NETWORK_OPTIONS = ("epochs", "batch_size", "lr", "optimizer", "activation")
_WIDTH_PARSERS = {"width": NumberRange(int, 2, 2048)}
_LAYER_PARSERS = {
    "depth": NumberRange(int, 1, 16),
    **_WIDTH_PARSERS,
    "dropout": NumberRange(float, 0, 0.95),
}
_DEPTH_PARSERS = {"depth": NumberRange(int, 1, 6)}


def _declare_baseline(function_name: str, **published: Any) -> ModelSpec:
    """Return the entry of the classifier that `function_name` in `baselines` fits."""
    definition = f"baselines:{function_name}"
    return ModelSpec("baselines", ("scale", "class_weight"), published, definition, "sklearn.svm")


def _declare_network(
    function_name: str, epochs: int = 6, batch_size: int = 32, scale: str = "minmax"
) -> ModelSpec:
    """Return the entry of the network that `function_name` in `neural.architectures` builds.

    `epochs`, `batch_size` and `scale` are its paper's values. The defaults are those of ABCNN, the
    only paper that states its protocol in full.
    """
    return ModelSpec(
        "neural.tabular",
        (*_NETWORK_OPTIONS, "scale", "class_weight"),
        {"epochs": epochs, "batch_size": batch_size, "scale": scale, "lr": 0.001},
        f"neural.architectures:{function_name}",
        is_tabular_network=True,
        option_parsers=_LAYER_PARSERS,
    )


def declare_plugin(
    build_network: Callable[..., Any], option_parsers: Mapping[str, ValueParser]
) -> ModelSpec:
    """Return the entry of a user's `build_network`, whose keywords have `option_parsers`."""
    spec = _declare_network("")
    return ModelSpec(
        "neural.plugin",
        tuple(option for option in spec.supported_options if option != "activation"),
        spec.published,
        option_parsers=option_parsers,
        build_plugin_network=build_network,
    )


def _declare_image_models(name: str, constant_name: str) -> dict[str, ModelSpec]:
    """Return the entries `name` and `name-cbam` for `constant_name` in `neural.backbones`."""
    spec = ModelSpec(
        "neural.images",
        (*_NETWORK_OPTIONS, "class_weight", "image_size", "weights"),
        {"epochs": 20, "batch_size": 64, "lr": 0.01, "image_size": 224},
        f"neural.backbones:{constant_name}",
        uses_images=True,
        option_parsers=_WIDTH_PARSERS,
    )
    return {name: spec, f"{name}-cbam": replace(spec, has_cbam=True)}


_BUILT_IN_MODELS = {
    "gbdt": ModelSpec(
        "trees.boosting",
        ("rounds", "lr", "class_weight"),
        library="numpy",
        has_exact_shap=True,
        supports_monotone=True,
        option_parsers={**_DEPTH_PARSERS, "leaves": NumberRange(int, 2, 64)},
    ),
    "xgboost": ModelSpec(
        "trees.xgboost_model",
        ("rounds", "lr", "class_weight"),
        library="xgboost",
        option_parsers=_DEPTH_PARSERS,
        has_exact_shap=True,
    ),
    "random-forest": ModelSpec("trees.random_forest", ("class_weight",), library="sklearn"),
    "logistic": _declare_baseline("fit_logistic"),
    "naive-bayes": _declare_baseline("fit_naive_bayes", scale="minmax"),
    "svm": _declare_baseline("fit_svm", scale="minmax"),
    "cnn-lstm": _declare_network("build_cnn_lstm", 20, 128, "standard"),
    "abcnn": _declare_network("build_abcnn"),
    "attention-cnn-lstm": _declare_network("build_attention_cnn_lstm", 20, 32, "standard"),
    "rnn": _declare_network("build_rnn"),
    "lstm": _declare_network("build_lstm"),
    "gru": _declare_network("build_gru"),
    "cnn": _declare_network("build_cnn"),
    "mlp": _declare_network("build_mlp"),
    "autoencoder": ModelSpec(
        "neural.autoencoder",
        (*_NETWORK_OPTIONS, "scale"),
        is_anomaly_detector=True,
        option_parsers=_WIDTH_PARSERS,
    ),
    **_declare_image_models("vgg16", "VGG16"),
    **_declare_image_models("resnet50", "RESNET50"),
    **_declare_image_models("mobilenet", "MOBILENET"),
    **_declare_image_models("efficientnet", "EFFICIENTNET"),
}
MODELS = ModelRegistry(_BUILT_IN_MODELS)

# The values of `ensemble --meta`. The simplest comes first, so that it wins a tie.
META_LEARNERS = {
    "logistic": Hyperparameters("logistic", scale="standard"),
    "svm": Hyperparameters("svm", scale="standard"),
    "xgboost": Hyperparameters("xgboost", rounds=30),
    "mlp": Hyperparameters("mlp", scale="standard", epochs=12),
}


def expand_grid(base: Hyperparameters, search_space: SearchSpace) -> Iterator[Hyperparameters]:
    """Yield `base` with each combination of the values in `search_space` that its model supports.

    For the paper variant, the paper's values are the defaults.
    """
    spec = base.spec
    if base.variant == PAPER_VARIANT:
        base = replace(base, **spec.published)
    supported_names = {*spec.supported_options, *spec.option_parsers}
    axes = {name: values for name, values in search_space.items() if name in supported_names}
    for point in product(*axes.values()):
        flags = dict(zip(axes, point, strict=True))
        model_options = {name: flags.pop(name) for name in spec.option_parsers if name in flags}
        yield replace(base, **flags, model_options=model_options)
