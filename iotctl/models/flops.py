"""Count the floating-point operations for one row. A multiply-add counts as two."""

from typing import Any

import torch
from torch import nn

from iotctl.models.baselines import Gaussians, Kernel
from iotctl.models.neural.architectures import SelfAttention
from iotctl.models.trees.boosted_forest import BoostedForest
from iotctl.models.trees.forest import Forest


def count_flops(module: nn.Module, feature_count: int) -> int:
    """Return the operations of `module` for one row of `feature_count` values.

    Matrix products, convolutions and tree comparisons count; activations, pooling and scaling
    do not.
    """
    counts: list[int] = []

    def record_flops(layer: nn.Module, inputs: Any, output: Any) -> None:
        counts.append(_count_layer_flops(layer, inputs[0], output))

    hooks = [layer.register_forward_hook(record_flops) for layer in module.modules()]
    with torch.no_grad():
        module(torch.zeros(1, feature_count))
    for hook in hooks:
        hook.remove()
    return sum(counts)


def _count_layer_flops(layer: nn.Module, layer_input: Any, output: Any) -> int:
    """Return the operations with which `layer` computed `output` from `layer_input`."""
    if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
        return 2 * output.numel() * layer.weight[0].numel()
    if isinstance(layer, nn.RNNBase):
        return 2 * layer_input.shape[1] * sum(p.numel() for p in layer.parameters() if p.dim() > 1)
    if isinstance(layer, SelfAttention):
        return 4 * layer_input.shape[1] ** 2 * layer.width
    if isinstance(layer, BoostedForest):
        return layer.flop_count
    if isinstance(layer, Forest):
        return int(layer.arrays["unfinished"].sum()) + len(layer.arrays["roots"])
    if isinstance(layer, Kernel | Gaussians):
        return 2 * output.numel() * layer_input.numel()
    return 0
