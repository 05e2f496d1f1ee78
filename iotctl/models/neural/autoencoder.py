"""An anomaly detector that is fitted on benign rows and scores by reconstruction error."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.models.base import FitInput, FittedModel, add_prefix
from iotctl.models.neural.architectures import get_activation
from iotctl.models.neural.encoder import Encoder, fit_encoder
from iotctl.models.neural.training_loop import TrainingSchedule, train_module
from iotctl.models.registry import Hyperparameters
from iotctl.models.torch_utils import (
    count_parameters,
    get_weights,
    load_module,
    use_deterministic_torch,
    wrap_module,
)
from iotctl.table.matrix import BLOCK_ROWS, apply_to_unique_rows

SCHEDULE = TrainingSchedule(lr=0.004, batch_size=256, epochs=20, step_range=(1000, 3000))
# The reference error, which scores 0.5, is this quantile of the benign validation rows' errors.
REFERENCE_QUANTILE = 0.99
MIN_REFERENCE_ERROR = 1e-4


class ReconstructionScore(nn.Module):
    """Maps the error of the autoencoder `layers` to a score, which is 0.5 at `reference_error`."""

    def __init__(self, layers: nn.Module, reference_error: float) -> None:
        super().__init__()
        self.layers, self.reference_error = layers, reference_error

    def forward(self, encoded: Tensor) -> Tensor:
        """Return uncalibrated probabilities of (attack, benign) for each row of `encoded`."""
        errors = _compute_errors(self.layers, encoded)
        scores = errors / (errors + self.reference_error)
        return torch.stack([scores, 1 - scores], dim=1)


def fit_model(fit_input: FitInput) -> FittedModel:
    """Fit the autoencoder and its reference error on the rows of `fit_input`, all benign."""
    encoder_arrays = fit_encoder(fit_input, default_scale="log")
    encoder = Encoder(encoder_arrays)
    with use_deterministic_torch(fit_input.hyperparameters.seed, fit_input.device):
        layers = _build_layers(fit_input.hyperparameters, encoder.output_count)
        history = train_module(layers, fit_input, SCHEDULE, encoder, _compute_errors)
        samples = fit_input.valid if len(fit_input.valid) else fit_input.train
        compute_errors = wrap_module(lambda features: _compute_errors(layers, encoder(features)))
        errors = apply_to_unique_rows(compute_errors, samples.x, BLOCK_ROWS)
    quantile = np.quantile(
        errors, REFERENCE_QUANTILE, method="inverted_cdf", weights=samples.weights
    )
    return FittedModel(
        {
            # The 1% margin keeps the rows whose error equals the quantile benign.
            "usual_error": max(float(quantile) * 1.01, MIN_REFERENCE_ERROR),
            "parameters": count_parameters(layers),
            "history": history,
        },
        add_prefix("encoder.", encoder_arrays) | add_prefix("layers.", get_weights(layers)),
    )


def build_network(model: FittedModel) -> nn.Module:
    """Return the module from raw features to the scores of `model`."""
    encoder = Encoder(model.select_arrays("encoder."))
    layers = load_module(
        partial(_build_layers, model.hyperparameters, encoder.output_count),
        model.select_arrays("layers."),
    )
    return nn.Sequential(encoder, ReconstructionScore(layers, model.params["usual_error"]))


def _compute_errors(layers: nn.Module, encoded: Tensor) -> Tensor:
    """Return the mean absolute error with which `layers` reconstructs each row of `encoded`."""
    return (layers(encoded) - encoded).abs().mean(dim=1)


def _build_layers(hyperparameters: Hyperparameters, input_count: int) -> nn.Module:
    """Return an untrained autoencoder of `input_count` inputs for `hyperparameters`."""
    activation = get_activation(hyperparameters.activation)
    width = hyperparameters.model_options.get("width", 64)
    latent_size = max(1, min(16, input_count // 4))
    return nn.Sequential(
        *(nn.Linear(input_count, width), activation(), nn.Linear(width, latent_size)),
        *(nn.Linear(latent_size, width), activation(), nn.Linear(width, input_count)),
    )
