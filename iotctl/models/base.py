"""The interface of a model family, and the functions that dispatch to a family.

A family is a module with these functions:

- `fit_model(fit_input) -> FittedModel`.
- `build_network(model) -> torch.nn.Module`, which maps raw features to class probabilities. It is
  what `export` writes and, by default, what scores the table.
- Optionally `build_predictor(model, device) -> Predict`, a faster way to score the table.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from iotctl.models.registry import MODELS, Hyperparameters
from iotctl.table.matrix import BLOCK_ROWS, Floats, Indices, apply_in_blocks, apply_to_unique_rows
from iotctl.table.recipe import Arrays

if TYPE_CHECKING:
    from torch import nn

# Receives a caption and the completed fraction, from 0 to 1.
type ProgressCallback = Callable[[str, float], None]
# Maps a matrix of raw features to a matrix of class probabilities.
type Predict = Callable[[Floats], Floats]

# All threads share torch's random generator and the cache of feature maps, so the threads of one
# process, such as a Dask worker, fit one model at a time.
FIT_LOCK = threading.RLock()
MAX_BATCH_FLOPS = 8_000_000_000


def ignore_progress(caption: str, fraction: float) -> None:
    """Discard a progress report of `caption` and `fraction`."""


@dataclass(frozen=True)
class Samples:
    """A feature matrix `x`, its class indices `y`, and row `weights` whose mean is 1."""

    x: Floats
    y: NDArray[np.int32]
    weights: Floats

    def __len__(self) -> int:
        return len(self.y)

    def select_rows(self, rows: Indices | NDArray[np.bool_]) -> Samples:
        """Return the samples at `rows`, which are indices or a mask."""
        return Samples(self.x[rows], self.y[rows], self.weights[rows])

    def sample(self, max_rows: int, seed: int) -> Samples:
        """Return about `max_rows` rows, drawn with `seed`.

        Small classes keep all their rows. The weights of the other classes are raised to
        compensate for their sampling rate.
        """
        if len(self) <= max_rows:
            return self
        class_sizes = np.bincount(self.y)
        sorted_sizes = np.sort(class_sizes)
        # The largest number of rows per class at which the total is `max_rows`.
        remaining_rows = max_rows - np.cumsum(sorted_sizes) + sorted_sizes
        class_limit = (remaining_rows / np.arange(len(class_sizes), 0, -1)).max()
        rates = np.minimum(1, class_limit / np.maximum(class_sizes, 1))
        kept = self.select_rows(np.random.default_rng(seed).random(len(self)) < rates[self.y])
        weights = kept.weights / rates[kept.y]
        return Samples(kept.x, kept.y, (weights / weights.mean()).astype(np.float32))


@dataclass(frozen=True)
class FitInput:
    """Everything that a family needs to fit one model.

    Attributes:
        hyperparameters: The model's name and settings.
        train: The training rows.
        valid: The rows for early stopping; may be empty.
        scaler_rows: The rows that scalers are fitted on.
        class_count: The number of outputs.
        is_text: For each feature, whether it holds text codes.
        prior_correction: The factor that will multiply each class's probability. The validation
            loss is computed after it.
        is_benign: For each class, whether it is benign.
        monotone_features: A mask of the features with which the score may only rise, or None. It
            requires both a benign and an attack class.
        image_arrays: The arrays of the `imagify` step, for image models.
        device: The value of `--device`.
        progress: Receives progress reports.
    """

    hyperparameters: Hyperparameters
    train: Samples
    valid: Samples
    scaler_rows: Floats
    class_count: int
    is_text: list[bool]
    prior_correction: Floats
    image_arrays: Arrays = field(default_factory=dict)
    device: str = "cpu"
    progress: ProgressCallback = ignore_progress
    is_benign: Sequence[bool] = ()
    monotone_features: NDArray[np.bool_] | None = None


@dataclass(frozen=True)
class FittedModel:
    """A model as JSON `params` and named `arrays`. The keys of both are part of the file format."""

    params: Mapping[str, Any]
    arrays: Arrays

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The settings that the model was fitted with."""
        return Hyperparameters.from_json(self.params["chosen"])

    def select_arrays(self, prefix: str) -> Arrays:
        """Return the arrays whose names start with `prefix`, keyed without it."""
        return {
            name.removeprefix(prefix): array
            for name, array in self.arrays.items()
            if name.startswith(prefix)
        }

    def build_network(self) -> nn.Module:
        """Return the module from raw features to probabilities, before any prior correction."""
        return self.hyperparameters.spec.import_family().build_network(self)


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with `prefix` before each name."""
    return {prefix + name: array for name, array in arrays.items()}


def preload_libraries(model_names: Iterable[str]) -> None:
    """Import the modules that fitting `model_names` needs, which takes seconds."""
    for name in model_names:
        MODELS[name].import_family()
        import_module(MODELS[name].library)


def fit_model(fit_input: FitInput) -> FittedModel:
    """Fit the model that `fit_input` names, and record its hyperparameters as `chosen`."""
    hyperparameters = fit_input.hyperparameters
    with FIT_LOCK:
        model = hyperparameters.spec.import_family().fit_model(fit_input)
    return FittedModel({"chosen": hyperparameters.to_json(), **model.params}, model.arrays)


def build_predictor(model: FittedModel, device: str = "cpu") -> Predict:
    """Return the function that scores rows with `model` on `device`, prior correction included."""
    family = model.hyperparameters.spec.import_family()
    if hasattr(family, "build_predictor"):
        predict, block_rows = family.build_predictor(model, device), 32 * BLOCK_ROWS
    else:
        from iotctl.models.torch_utils import wrap_module

        predict, block_rows = wrap_module(model.build_network()), BLOCK_ROWS

    def predict_rows(matrix: Floats) -> Floats:
        probabilities = apply_to_unique_rows(predict, matrix, block_rows)
        if "correction" in model.arrays:
            return apply_prior_correction(probabilities, model.arrays["correction"])
        return probabilities

    return predict_rows


def limit_batch_size(predict: Predict, flop_count: int) -> Predict:
    """Return `predict`, called on batches of at most `MAX_BATCH_FLOPS`; a row takes `flop_count`.

    A network's memory grows with its operations: one 224-pixel image needs 10 MB or more.
    """
    batch_rows = max(1, MAX_BATCH_FLOPS // max(1, flop_count))

    def predict_batches(matrix: Floats) -> Floats:
        if len(matrix) <= batch_rows:
            return predict(matrix)
        return apply_in_blocks(predict, matrix, batch_rows)

    return predict_batches


def apply_prior_correction(probabilities: Any, correction: Any) -> Any:
    """Multiply `probabilities` by the per-class `correction` and renormalize (Bayes' rule).

    Both arguments are arrays, or both are tensors.
    """
    products = probabilities * correction
    return products / products.sum(1)[:, None]
