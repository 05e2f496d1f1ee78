"""The steps that `train` and `ensemble` record."""

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, TypeIs, cast

from iotctl.table.steps.kind import AnyParams, NoReplay, StepKind

if TYPE_CHECKING:
    from iotctl.table.recipe import Step


class ClassifierParams(TypedDict):
    """The keys of every step that writes `prediction` and `score`.

    `evidence` maps each attack class to the evidence that opens an incident; see `models.evidence`.
    With `argmax`, the prediction is the most probable class, and `threshold` does not apply.
    """

    name: str
    model: str
    classes: list[str]
    benign: list[str]
    threshold: float
    argmax: NotRequired[bool]
    evidence: NotRequired[dict[str, float]]


class ModelParams(ClassifierParams):
    """The keys that trained models and ensembles share. `parameters` is 0 if it is unknown."""

    variant: NotRequired[str]
    versions: NotRequired[dict[str, str]]
    columns: list[str]
    seed: int
    fpr: float | None
    settings: dict[str, Any]
    valid_macro_f1: float | None
    parameters: int


class TrainParams(ModelParams):
    """The keys of a trained model. The optional ones depend on its family, or on a grid."""

    vocabulary: dict[str, list[str]]
    chosen: dict[str, Any]
    usual_error: NotRequired[float]
    backbone: NotRequired[str]
    revision: NotRequired[str]
    sha256: NotRequired[str]
    map: NotRequired[list[int]]
    outputs: NotRequired[int]
    history: NotRequired[Any]
    importances: NotRequired[dict[str, float]]
    grid: NotRequired[list[dict[str, Any]]]


class EnsembleParams(ModelParams):
    """The keys of an ensemble. Only a stack has `meta` and `meta_macro_f1`."""

    method: str
    as_published: bool
    members: list[str]
    member_valid_macro_f1: list[float | None]
    meta: NotRequired[dict[str, Any]]
    meta_macro_f1: NotRequired[dict[str, float]]


_EXPORTED_KEYS = (
    *("name", "model", "variant", "threshold", "argmax", "evidence"),
    *("seed", "fpr", "valid_macro_f1", "parameters"),
)

TRAIN_STEP = StepKind[TrainParams](
    "train",
    NoReplay.IN_GRAPH,
    option_keys=("settings",),
    exported_keys=(*_EXPORTED_KEYS, "outputs", "usual_error", "backbone", "revision"),
)
ENSEMBLE_STEP = StepKind[EnsembleParams](
    "ensemble",
    NoReplay.IN_GRAPH,
    option_keys=("settings",),
    exported_keys=(*_EXPORTED_KEYS, "method", "as_published"),
)
MODEL_STEPS = cast("tuple[StepKind[ModelParams], ...]", (TRAIN_STEP, ENSEMBLE_STEP))


def get_variant(model: Step[ModelParams]) -> str:
    """Return `paper` or `tuned` for `model`. In format 1, `--as-published` selected the former."""
    is_published = model.params.get("settings", {}).get("as_published")
    return model.params.get("variant", "paper" if is_published else "tuned")


def is_model_step(step: Step[AnyParams]) -> TypeIs[Step[ModelParams]]:
    """Return whether `train` or `ensemble` recorded `step`."""
    return any(kind.matches(step) for kind in MODEL_STEPS)
