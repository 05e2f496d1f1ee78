"""The papers' tabular networks, as lists of layers from [rows, steps, channels] to logits.

Only the fog paper states its layer sizes; the other sizes are iotctl's. The keyword parameters of
each `build_` function are the names that `--set` takes. Their defaults, the order of the layers and
the attributes marked "stored" determine the arrays in a recipe, so they must not change.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

type ActivationFactory = Callable[[], nn.Module]

ACTIVATIONS: dict[str, ActivationFactory] = {
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
}


def get_activation(name: str | None) -> ActivationFactory:
    """Return the layer class for the `--activation` value `name`; None selects ReLU."""
    return ACTIVATIONS[name or "relu"]


@dataclass(frozen=True)
class Shape:
    """The input and output sizes of a network, and its activation layer.

    With `is_paper`, the network has no layer that its paper lacks.
    """

    step_count: int
    channel_count: int
    class_count: int
    activation: ActivationFactory
    is_paper: bool = False

    def count_pooled_steps(self, pool_count: int = 1) -> int:
        """Return the sequence length after `pool_count` pooling layers."""
        return math.ceil(self.step_count / 2**pool_count)


class AsSequence(nn.Module):
    """Reshapes rows to sequences. `nn.Unflatten` would fix the batch size in an ONNX trace."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.sizes = (-1, shape.step_count, shape.channel_count)

    def forward(self, rows: Tensor) -> Tensor:
        """Return `rows` as [rows, steps, channels]."""
        return rows.reshape(self.sizes)


class ChannelsFirst(nn.Sequential):
    """Convolution and pooling layers, which expect [rows, channels, steps]."""

    def forward(self, sequence: Tensor) -> Tensor:
        """Apply the layers to `sequence`, which like the result is [rows, steps, channels]."""
        return super().forward(sequence.transpose(1, 2)).transpose(1, 2)


def _view_as_images(maps: Tensor) -> Tensor:
    """Return `maps`, which is [rows, channels, steps], as channels-last images of height 1.

    On a CPU, only the 2D kernels read that memory layout. They take a third to two thirds of the
    time of the 1D kernels, which first copy a sequence to the other layout.
    """
    return maps.unsqueeze(2).contiguous(memory_format=torch.channels_last)


class Conv1d(nn.Conv1d):
    """A convolution of `kernel_size` from `channels` to `filters` that keeps the length."""

    def __init__(self, channels: int, filters: int, kernel_size: int = 3) -> None:
        super().__init__(channels, filters, kernel_size, padding=kernel_size // 2)

    def forward(self, maps: Tensor) -> Tensor:
        """Return the convolution of `maps`."""
        weight, padding = self.weight.unsqueeze(2), (0, self.kernel_size[0] // 2)
        return torch.conv2d(_view_as_images(maps), weight, self.bias, padding=padding).flatten(2)


class MaxPool1d(nn.Module):
    """Halves the sequence length, rounding up."""

    def forward(self, maps: Tensor) -> Tensor:
        """Return the larger of each two steps of `maps`."""
        return nn.functional.max_pool2d(_view_as_images(maps), (1, 2), ceil_mode=True).flatten(2)


class Recurrent(nn.Module):
    """A recurrent layer of the type `layer_class`."""

    def __init__(
        self, layer_class: Callable[..., nn.Module], input_size: int, units: int, last_only: bool
    ) -> None:
        super().__init__()
        self.cell = layer_class(input_size, units, batch_first=True)  # stored
        self.last_only = last_only

    def forward(self, sequence: Tensor) -> Tensor:
        """Return the hidden states for `sequence`, or with `last_only` the final state."""
        states = self.cell(sequence)[0]
        return states[:, -1] if self.last_only else states


class SelfAttention(nn.Module):
    """Scaled dot-product attention. `has_residual` adds each step's own value to its output."""

    def __init__(self, channel_count: int, width: int, has_residual: bool) -> None:
        super().__init__()
        self.project = nn.Linear(channel_count, 3 * width)  # stored
        self.width, self.has_residual = width, has_residual

    def forward(self, sequence: Tensor) -> Tensor:
        """Return [rows, steps, `width`] for `sequence`."""
        query, key, value = self.project(sequence).split(self.width, dim=2)
        attention = (query @ key.transpose(1, 2) / math.sqrt(self.width)).softmax(dim=2)
        return value + attention @ value if self.has_residual else attention @ value


class ResidualBlock(nn.Module):
    """Two convolutions from `channels` to `filters`, with a shortcut connection.

    The thesis adds the input itself, so its single channel is added to every filter.
    """

    def __init__(self, channels: int, filters: int, shape: Shape) -> None:
        super().__init__()
        self.body = nn.Sequential(  # stored
            Conv1d(channels, filters), shape.activation(), Conv1d(filters, filters)
        )
        self.shortcut = (  # stored
            nn.Identity()
            if channels == filters or shape.is_paper
            else Conv1d(channels, filters, kernel_size=1)
        )
        self.activation = shape.activation()

    def forward(self, maps: Tensor) -> Tensor:
        """Apply the block to `maps`, which is [rows, channels, steps]."""
        return self.activation(self.body(maps) + self.shortcut(maps))


class SigmoidLogits(nn.Module):
    """Expands one unit to two logits, whose softmax equals the unit's sigmoid."""

    def forward(self, logits: Tensor) -> Tensor:
        """Return [rows, 2] for `logits`, which is [rows, 1]."""
        return torch.cat([-logits, logits], dim=1) / 2


def _build_conv_stack(
    shape: Shape, channels: int, filters: int, depth: int, kernel_size: int = 3
) -> nn.Module:
    """Return `depth` convolutions of `kernel_size` from `channels` to `filters`, and a pooling."""
    layers: list[nn.Module] = []
    for input_count in [channels] + [filters] * (depth - 1):
        layers += [Conv1d(input_count, filters, kernel_size), shape.activation()]
    return ChannelsFirst(*layers, MaxPool1d())


def _build_hidden(shape: Shape, widths: list[int], dropout: float) -> list[nn.Module]:
    """Return dense layers from `widths[0]` inputs through the other `widths`, with `dropout`."""
    layers: list[nn.Module] = [nn.Flatten()]
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), shape.activation()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return layers


def _build_dense(shape: Shape, widths: list[int], dropout: float) -> list[nn.Module]:
    """Return the hidden layers for `widths` and `dropout`, and one output for each class."""
    return [*_build_hidden(shape, widths, dropout), nn.Linear(widths[-1], shape.class_count)]


def _build_sigmoid_output(shape: Shape, input_count: int) -> list[nn.Module]:
    """Return the output layer of a paper that uses one sigmoid unit for two classes."""
    if shape.is_paper and shape.class_count == 2:
        return [nn.Linear(input_count, 1), SigmoidLogits()]
    return [nn.Linear(input_count, shape.class_count)]


def _build_recurrent(
    layer_class: Callable[..., nn.Module],
    shape: Shape,
    depth: int = 1,
    width: int = 64,
    dropout: float = 0,
) -> list[nn.Module]:
    """Return `depth` layers of `width` units of `layer_class`, and one hidden dense layer."""
    layers = [
        Recurrent(layer_class, width if index else shape.channel_count, width, index == depth - 1)
        for index in range(depth)
    ]
    return [*layers, *_build_dense(shape, [width, width], dropout)]


def build_cnn_lstm(
    shape: Shape, depth: int = 1, width: int = 32, dropout: float = 0.2
) -> list[nn.Module]:
    """Return the layers for `shape` from Table 1 of "A Lightweight Intrusion Detection System
    Using CNN and LSTM in Fog Computing".

    It has `depth` convolutions of `width` filters, `dropout`, and an LSTM of half that width.
    """
    return [
        _build_conv_stack(shape, shape.channel_count, width, depth, kernel_size=9),
        nn.Dropout(dropout),
        Recurrent(nn.LSTM, width, width // 2, last_only=True),
        nn.Flatten(),
        *_build_sigmoid_output(shape, width // 2),
    ]


def build_abcnn(
    shape: Shape, depth: int = 1, width: int = 32, dropout: float = 0
) -> list[nn.Module]:
    """Return ABCNN-IDS for `shape`: attention, convolution, pooling and three dense layers.

    It has `depth` convolutions of `width` filters, and `dropout` after each hidden dense layer.
    """
    return [
        SelfAttention(shape.channel_count, width // 2, has_residual=not shape.is_paper),
        _build_conv_stack(shape, width // 2, width, depth),
        *_build_dense(shape, [width * shape.count_pooled_steps(), 4 * width, 2 * width], dropout),
    ]


def build_attention_cnn_lstm(
    shape: Shape, depth: int = 2, width: int = 32, dropout: float = 0.1
) -> list[nn.Module]:
    """Return the layers for `shape` from Figure 4.8 of Sasi, "An Efficient Self Attention-Based
    1D-CNN-LSTM Network", 2024.

    It has `depth` residual blocks, `width` channels throughout, and `dropout` between layers.
    """

    def build_normalization() -> list[nn.Module]:
        return [] if shape.is_paper else [nn.LayerNorm(width)]  # it speeds up convergence

    dense_widths = [width * shape.count_pooled_steps(depth), 2 * width]
    return [
        *(
            ChannelsFirst(ResidualBlock(channels, width, shape), MaxPool1d(), nn.Dropout(dropout))
            for channels in [shape.channel_count] + [width] * (depth - 1)
        ),
        *build_normalization(),
        Recurrent(nn.LSTM, width, width, last_only=False),
        nn.Dropout(dropout),
        Recurrent(nn.LSTM, width, width, last_only=False),
        *build_normalization(),
        nn.Dropout(dropout),
        SelfAttention(width, width, has_residual=not shape.is_paper),
        *_build_hidden(shape, dense_widths, dropout if shape.is_paper else 0),
        *_build_sigmoid_output(shape, dense_widths[-1]),
    ]


# Each takes `shape`, `depth`, `width` and `dropout`. The first is an Elman network.
build_rnn = partial(_build_recurrent, nn.RNN)
build_lstm = partial(_build_recurrent, nn.LSTM)
build_gru = partial(_build_recurrent, nn.GRU)


def build_cnn(shape: Shape, depth: int = 2, width: int = 32, dropout: float = 0) -> list[nn.Module]:
    """Return `depth` convolutions of `width` filters, and a dense layer with `dropout`."""
    return [
        _build_conv_stack(shape, shape.channel_count, width, depth),
        *_build_dense(shape, [width * shape.count_pooled_steps(), 2 * width], dropout),
    ]


def build_mlp(
    shape: Shape, depth: int = 2, width: int = 128, dropout: float = 0
) -> list[nn.Module]:
    """Return `depth` hidden layers with `dropout`: one of `width` units, then half as many."""
    widths = [shape.step_count * shape.channel_count, width] + [width // 2] * (depth - 1)
    return _build_dense(shape, widths, dropout)
