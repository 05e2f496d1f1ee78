"""The family of users' networks, which are trained as the built-in tabular networks are."""

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.errors import IotctlError
from iotctl.models.base import FitInput, FittedModel
from iotctl.models.neural import tabular
from iotctl.models.neural.encoder import Encoder
from iotctl.models.plugins import report_plugin_errors
from iotctl.models.registry import Hyperparameters
from iotctl.models.torch_utils import use_deterministic_torch, wrap_module
from iotctl.table.matrix import Floats

PROBE_ROWS = 5
PROBE_TOLERANCE = 1e-3


class PluginLayers(nn.Module):
    """Adapts a user's trained `layers` to the encoder's output and to export."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, encoded: Tensor) -> Tensor:
        """Return the logits for `encoded`."""
        was_enabled = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # ONNX lacks the fused transformer operators
        try:
            return self.layers(encoded.contiguous())  # `view` rejects the transposed input
        finally:
            torch.backends.mha.set_fastpath_enabled(was_enabled)


def fit_model(fit_input: FitInput) -> FittedModel:
    """Fit the user's network on `fit_input`, and store its output on fixed inputs as `probe`."""
    hyperparameters = fit_input.hyperparameters
    with report_plugin_errors(hyperparameters.model):
        model = tabular.fit_model(fit_input, _build_layers)
        network = tabular.load_network(model, hyperparameters, _build_layers)
        return FittedModel(model.params, model.arrays | {"probe": _compute_probe(network)})


def build_network(model: FittedModel) -> nn.Module:
    """Return the network of `model`, after checking that its plugin still computes the same."""
    hyperparameters = model.hyperparameters
    message = f"the plugin {hyperparameters.model} has changed since the model was trained"
    with report_plugin_errors(message):
        network = tabular.load_network(model, hyperparameters, _build_layers)
        probe = _compute_probe(network)
    if not np.allclose(probe, model.arrays["probe"], rtol=PROBE_TOLERANCE, atol=PROBE_TOLERANCE):
        raise IotctlError(f"{message}, or is random in eval mode; train the model again")
    encoder, layers, softmax = network
    return nn.Sequential(encoder, PluginLayers(layers), softmax)


def _build_layers(
    hyperparameters: Hyperparameters, input_count: int, class_count: int
) -> nn.Module:
    """Return the user's untrained network from `input_count` values to `class_count` logits."""
    name, build_network = hyperparameters.model, hyperparameters.spec.build_plugin_network
    assert build_network is not None
    module = build_network(input_count, class_count, **hyperparameters.model_options)
    if not isinstance(module, nn.Module):
        raise IotctlError(
            f"{name}: build_network returned a {type(module).__name__}, not a torch.nn.Module"
        )
    with torch.no_grad():  # the first call also creates the weights of lazy layers
        shape = tuple(module.eval()(torch.zeros(PROBE_ROWS, input_count)).shape)
    if shape != (PROBE_ROWS, class_count):
        raise IotctlError(
            f"{name}: the network maps {PROBE_ROWS} rows to the shape {shape}, not to "
            f"{(PROBE_ROWS, class_count)}; it must return one logit for each class"
        )
    return module


def _compute_probe(network: nn.Sequential) -> Floats:
    """Return the logits of the user's layers in `network` for fixed inputs."""
    encoder, layers, _ = network
    assert isinstance(encoder, Encoder)
    inputs = np.sin(np.arange(PROBE_ROWS * encoder.output_count, dtype=np.float64)) ** 2
    with use_deterministic_torch(0, "cpu"):
        return wrap_module(layers)(inputs.reshape(PROBE_ROWS, -1).astype(np.float32))
