"""Weight-only int8 quantization.

Weights take a quarter of the space. They are converted to float32 once, when the file is loaded, so
the results do not depend on a CPU's integer kernels and the speed is that of the float model.
"""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

# For a smaller tensor, the scales and graph nodes take more space than int8 saves.
MIN_WEIGHT_ELEMENTS = 512


class Int8(nn.Module):
    """A torch parametrization that stores a weight as int8, with a scale per output channel.

    This is the form for ONNX, because onnxruntime evaluates constant expressions at load time.
    """

    def forward(self, levels: Tensor, scale: Tensor) -> Tensor:
        """Return the float weight that the int8 `levels` and their `scale` represent."""
        return levels.float() * scale

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the int8 levels and the scales that approximate `weight`."""
        max_magnitude = weight.abs().amax(dim=tuple(range(1, weight.dim())), keepdim=True)
        scale = max_magnitude.clamp(min=1e-30) / 127
        return (weight / scale).round().to(torch.int8), scale


class Int8Storage(nn.Module):
    """Holds a float `weight` that TorchScript saves as int8 and restores when it loads the file."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        levels, scale = Int8().right_inverse(weight)
        self.register_buffer("levels", levels)
        self.register_buffer("scale", scale)
        self.weight = Int8()(levels, scale)

    @torch.jit.export
    def __getstate__(self) -> tuple[Tensor, Tensor]:
        """Return what the file stores."""
        return self.levels, self.scale

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, Tensor]) -> None:
        """Restore every attribute from `state`, a result of `__getstate__`."""
        self.levels, self.scale = state
        self.weight = self.levels.float() * self.scale
        self.training = False


def find_quantizable_weights(module: nn.Module) -> list[str]:
    """Return the names of the parameters of `module` that int8 makes smaller."""
    return [
        name
        for name, parameter in module.named_parameters()
        if parameter.dim() > 1 and parameter.numel() >= MIN_WEIGHT_ELEMENTS
    ]


def round_weight(weight: Tensor) -> Tensor:
    """Return the float values that `weight` has after it is stored as int8."""
    return Int8()(*Int8().right_inverse(weight))


def quantize_for_onnx(module: nn.Module, weight_names: Collection[str]) -> None:
    """Make `module` compute its parameters `weight_names` from int8 parameters."""
    for layer, attribute in _iter_owners(module, weight_names):
        parametrize.register_parametrization(layer, attribute, Int8())


def quantize_for_torchscript(module: nn.Module, weight_names: Collection[str]) -> None:
    """Move the parameters `weight_names` of `module` into scripted `Int8Storage` submodules."""
    for layer, attribute in _iter_owners(module, weight_names):
        storage = torch.jit.script(Int8Storage(getattr(layer, attribute)))
        delattr(layer, attribute)
        layer.add_module(f"{attribute}_storage", storage)
        # The tracer recognizes the tensor, and records that the layer reads it from `storage`.
        setattr(layer, attribute, storage.weight)


def count_weight_bytes(module: nn.Module, int8_names: Collection[str] = ()) -> int:
    """Return the size of the parameters and buffers of `module`, with `int8_names` quantized."""
    return sum(
        tensor.numel() + 4 * len(tensor) if name in int8_names else tensor.nbytes
        for name, tensor in module.state_dict().items()
    )


def _iter_owners(module: nn.Module, names: Collection[str]) -> Iterator[tuple[nn.Module, str]]:
    """Yield the submodule of `module` that owns each of the parameters `names`, and its key."""
    for name in names:
        layer_name, _, attribute = name.rpartition(".")
        yield module.get_submodule(layer_name), attribute
