"""The family of image models: a frozen backbone, an optional CBAM, and a small trained head.

It follows "Attention-Driven Transfer Learning Model for Improved IoT Intrusion Detection". The
order of the head's layers and the attributes marked "stored" determine the array names in a recipe.
"""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.errors import IotctlError
from iotctl.models.base import FitInput, FittedModel, Predict, add_prefix
from iotctl.models.neural.architectures import get_activation
from iotctl.models.neural.backbones import Backbone, FrozenBackbone
from iotctl.models.neural.feature_maps import FeatureMapCache
from iotctl.models.neural.training_loop import TrainingSchedule, train_module
from iotctl.models.registry import Hyperparameters
from iotctl.models.torch_utils import (
    BufferModule,
    count_parameters,
    get_weights,
    load_module,
    use_deterministic_torch,
    wrap_module,
)
from iotctl.prepare.imagify import ImageEncoder
from iotctl.table.recipe import Arrays

DEFAULT_IMAGE_SIZE = 32
MAX_CACHED_BACKBONES = 4
# The number of feature maps in memory at once. One has up to 400 kB at 224 pixels.
BLOCK_ROWS = 128
# The scaler is fitted on as many images as have this number of pixels in total.
SCALER_PIXELS = 1 << 21
TUNED_SCHEDULE = TrainingSchedule(
    lr=0.002, batch_size=128, epochs=10, step_range=(400, 3000), oversampling_exponent=0.5
)
# The paper's learning rate is 0.01, 0.005, 0.001, 0.0005 and 0.0001, for two epochs each.
PAPER_SCHEDULE = TrainingSchedule(
    lr=0.01,
    batch_size=64,
    patience=2,
    monitors_accuracy=True,
    lr_factors=np.repeat([1, 0.5, 0.1, 0.05, 0.01], 2).tolist(),
)


class Cbam(nn.Module):
    """The convolutional block attention module: channel attention, then spatial attention.

    The paper's equations 7 and 8 omit the multiplication by the feature map; this class follows
    the CBAM paper that it cites.
    """

    def __init__(self, channel_count: int, reduction_ratio: int) -> None:
        super().__init__()
        hidden_size = channel_count // reduction_ratio
        self.channel = nn.Sequential(  # stored
            nn.Linear(channel_count, hidden_size), nn.ReLU(), nn.Linear(hidden_size, channel_count)
        )
        self.spatial = nn.Conv2d(2, 1, 3, padding=1, bias=False)  # stored

    def forward(self, maps: Tensor) -> Tensor:
        """Return `maps` weighted by both kinds of attention."""
        gate = self.channel(maps.mean((2, 3))) + self.channel(maps.amax((2, 3)))
        maps = maps * gate.sigmoid()[:, :, None, None]
        return maps * self.spatial(torch.stack([maps.mean(1), maps.amax(1)], 1)).sigmoid()


class ChannelScaler(BufferModule):
    """Standardizes each channel of a feature map with the stored `arrays`."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(mean=arrays["mean"], scale=arrays["gain"])

    def forward(self, maps: Tensor) -> Tensor:
        """Return the standardized `maps`."""
        return (maps - self.mean) * self.scale


def fit_model(fit_input: FitInput) -> FittedModel:
    """Compute the feature maps of the rows of `fit_input`, and fit a head on them."""
    hyperparameters, train = fit_input.hyperparameters, fit_input.train
    image_encoder = ImageEncoder(fit_input.image_arrays)
    cache = _get_cache(*_get_backbone_arguments(hyperparameters), fit_input.device)

    def get_maps(features: Tensor) -> Tensor:
        return cache.get_maps(image_encoder(features))

    # Fill the cache before the training loop, which is limited to one thread.
    for start in range(0, len(train), BLOCK_ROWS):
        get_maps(torch.from_numpy(train.x[start : start + BLOCK_ROWS]))
        fit_input.progress(f"{hyperparameters.model}, backbone", start / len(train))
    if hyperparameters.follows_paper:
        schedule = PAPER_SCHEDULE
        scaler_arrays = {"mean": np.zeros(1, np.float32), "gain": np.ones(1, np.float32)}
    else:
        schedule = TUNED_SCHEDULE
        stride = max(1, len(train) * cache.backbone.image_size**2 // SCALER_PIXELS)
        scaler_arrays = _fit_scaler(get_maps(torch.from_numpy(train.x[::stride])))
    scaler = ChannelScaler(scaler_arrays)
    with use_deterministic_torch(hyperparameters.seed, fit_input.device):
        head = build_head(hyperparameters, cache.shape, fit_input.class_count)
        history = train_module(nn.Sequential(scaler, head), fit_input, schedule, get_maps)
    backbone: Backbone = hyperparameters.spec.load_definition()
    return FittedModel(
        {
            "backbone": backbone.repository,
            "revision": backbone.revision,
            "sha256": cache.backbone.sha256,
            "map": cache.shape,
            "outputs": fit_input.class_count,
            "parameters": cache.backbone.parameter_count + count_parameters(head),
            "history": history,
        },
        add_prefix("painter.", fit_input.image_arrays)
        | add_prefix("scaling.", scaler_arrays)
        | add_prefix("head.", get_weights(head)),
    )


def build_network(model: FittedModel) -> nn.Module:
    """Return the image encoder, the backbone and the classifier of `model`."""
    backbone = FrozenBackbone(*_get_backbone_arguments(model.hyperparameters))
    image_encoder = ImageEncoder(model.select_arrays("painter."))
    return nn.Sequential(image_encoder, backbone, _load_classifier(model, backbone))


def build_predictor(model: FittedModel, device: str) -> Predict:
    """Return a function that scores rows with `model`, using the maps cached for `device`."""
    cache = _get_cache(*_get_backbone_arguments(model.hyperparameters), device)
    image_encoder = ImageEncoder(model.select_arrays("painter."))
    classifier = _load_classifier(model, cache.backbone)

    def predict(features: Tensor) -> Tensor:
        blocks = features.split(BLOCK_ROWS)
        return torch.cat([classifier(cache.get_maps(image_encoder(block))) for block in blocks])

    return wrap_module(predict)


def build_head(
    hyperparameters: Hyperparameters, map_shape: tuple[int, ...], class_count: int
) -> nn.Module:
    """Return the untrained head of `hyperparameters`, from `map_shape` to `class_count` logits.

    The layers are inferred from the parameter counts in the paper's Table 5.
    """
    channel_count, side, _ = map_shape
    spec, width = hyperparameters.spec, hyperparameters.model_options.get("width", 512)
    layers: list[nn.Module] = []
    if spec.has_cbam:
        # With the paper's ratio of 1, the CBAM costs several times as much as the other layers.
        layers.append(Cbam(channel_count, 1 if hyperparameters.follows_paper else 16))
    if not spec.load_definition().is_vgg:
        layers.append(nn.AdaptiveAvgPool2d(1))
        side = 1
    elif not spec.has_cbam:
        layers.append(nn.MaxPool2d(2))
        side //= 2
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(channel_count * side**2, width),
        get_activation(hyperparameters.activation)(),
        nn.Linear(width, class_count),
    )


def _get_backbone_arguments(hyperparameters: Hyperparameters) -> tuple[Backbone, str | None, int]:
    """Return the arguments of `FrozenBackbone` for `hyperparameters`."""
    image_size = hyperparameters.image_size or DEFAULT_IMAGE_SIZE
    return hyperparameters.spec.load_definition(), hyperparameters.weights, image_size


@lru_cache(maxsize=MAX_CACHED_BACKBONES)
def _get_cache(
    backbone: Backbone, weights_directory: str | None, image_size: int, device: str
) -> FeatureMapCache:
    """Return the process's cache for `backbone`, `weights_directory`, `image_size` and `device`.

    Training, scoring, all grid points, and the models with and without a CBAM share it.
    """
    return FeatureMapCache(FrozenBackbone(backbone, weights_directory, image_size), device)


def _fit_scaler(maps: Tensor) -> Arrays:
    """Return the arrays of a `ChannelScaler` for `maps`."""
    values = maps.numpy()
    std = values.std(axis=(0, 2, 3), keepdims=True)
    return {
        "mean": values.mean(axis=(0, 2, 3), keepdims=True),
        "gain": 1 / (std + 0.1 * std.mean() + 1e-6),
    }


def _load_classifier(model: FittedModel, backbone: FrozenBackbone) -> nn.Module:
    """Return the layers of `model` after `backbone`, whose weights must be those of training."""
    if backbone.sha256 != model.params["sha256"]:
        raise IotctlError(
            f"the weights of {model.params['backbone']} differ from those that "
            f"{model.hyperparameters.model} was trained on; train it again"
        )
    head = load_module(
        partial(build_head, model.hyperparameters, model.params["map"], model.params["outputs"]),
        model.select_arrays("head."),
    )
    return nn.Sequential(ChannelScaler(model.select_arrays("scaling.")), head, nn.Softmax(dim=1))
