"""The family of classifier networks over a row's features."""

from collections.abc import Callable
from functools import partial

from torch import nn

from iotctl.models.base import FitInput, FittedModel, add_prefix
from iotctl.models.neural.architectures import AsSequence, Shape, get_activation
from iotctl.models.neural.encoder import Encoder, fit_encoder
from iotctl.models.neural.training_loop import TrainingSchedule, train_module
from iotctl.models.registry import PAPER_VARIANT, Hyperparameters
from iotctl.models.torch_utils import (
    count_parameters,
    get_weights,
    load_module,
    use_deterministic_torch,
)

SEQUENCE_STEPS, SEQUENCE_CHANNELS = 8, 16
TUNED_SCHEDULE = TrainingSchedule(
    lr=0.005,
    batch_size=256,
    epochs=20,
    step_range=(1500, 6000),
    oversampling_exponent=0.4,
    weight_decay=0.05,
    swap_rate=0.1,
    averaged_steps=200,
)
PAPER_SCHEDULE = TrainingSchedule(lr=0.001, batch_size=32, lr_factors=(1,), early_stopping=False)

# Returns an untrained network, given its hyperparameters, input count and class count.
type LayerBuilder = Callable[[Hyperparameters, int, int], nn.Module]


def build_layers(hyperparameters: Hyperparameters, input_count: int, class_count: int) -> nn.Module:
    """Return the untrained network of `hyperparameters`, from `input_count` to `class_count`."""
    activation = get_activation(hyperparameters.activation)
    if hyperparameters.follows_paper:
        shape = Shape(
            input_count, 1, class_count, activation, hyperparameters.variant == PAPER_VARIANT
        )
        projection: list[nn.Module] = []
    else:
        # The papers read the columns as a sequence, although their order is arbitrary. A learned
        # projection to a short sequence is faster, and every step depends on every feature.
        shape = Shape(SEQUENCE_STEPS, SEQUENCE_CHANNELS, class_count, activation)
        width = SEQUENCE_STEPS * SEQUENCE_CHANNELS
        projection = [nn.Linear(input_count, width), nn.LayerNorm(width), activation()]
    layers = hyperparameters.spec.load_definition()(shape, **hyperparameters.model_options)
    return nn.Sequential(*projection, AsSequence(shape), *layers)


def fit_model(fit_input: FitInput, layer_builder: LayerBuilder = build_layers) -> FittedModel:
    """Fit the encoder on `fit_input`, and then the network that `layer_builder` returns."""
    hyperparameters, class_count = fit_input.hyperparameters, fit_input.class_count
    encoder_arrays = fit_encoder(fit_input, default_scale="bins")
    encoder = Encoder(encoder_arrays)
    schedule = PAPER_SCHEDULE if hyperparameters.follows_paper else TUNED_SCHEDULE
    with use_deterministic_torch(hyperparameters.seed, fit_input.device):
        layers = layer_builder(hyperparameters, encoder.output_count, class_count)
        history = train_module(layers, fit_input, schedule, encoder)
    return FittedModel(
        {"outputs": class_count, "parameters": count_parameters(layers), "history": history},
        add_prefix("encoder.", encoder_arrays) | add_prefix("layers.", get_weights(layers)),
    )


def build_network(model: FittedModel) -> nn.Module:
    """Return the module from raw features to the probabilities of `model`."""
    return load_network(model, model.hyperparameters, build_layers)


def load_network(
    model: FittedModel, hyperparameters: Hyperparameters, layer_builder: LayerBuilder
) -> nn.Sequential:
    """Return the encoder of `model`, its weights in the layers of `layer_builder`, and softmax."""
    encoder = Encoder(model.select_arrays("encoder."))
    layers = load_module(
        partial(layer_builder, hyperparameters, encoder.output_count, model.params["outputs"]),
        model.select_arrays("layers."),
    )
    return nn.Sequential(encoder, layers, nn.Softmax(dim=1))
