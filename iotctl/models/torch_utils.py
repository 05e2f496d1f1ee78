"""Conversion between torch modules and arrays, and scoped changes to torch's global state."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from iotctl.errors import IotctlError
from iotctl.models.base import FIT_LOCK
from iotctl.table.matrix import Floats
from iotctl.table.recipe import Arrays


class BufferModule(nn.Module):
    """A module that holds a copy of each keyword argument as a buffer of that name."""

    def __init__(self, **buffers: ArrayLike) -> None:
        super().__init__()
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(np.array(values)))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def get_weights(module: nn.Module) -> Arrays:
    """Return a copy of the `state_dict` of `module` as arrays.

    The keys consist of attribute names and `nn.Sequential` indices, which thereby become part of
    the file format. tests/test_formats.py pins them for every model.
    """
    return {name: tensor.cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def load_module(build_module: Callable[[], nn.Module], weights: Arrays) -> nn.Module:
    """Return the result of `build_module` with `weights` loaded, frozen for inference."""
    with FIT_LOCK, torch.random.fork_rng(devices=[]):  # layers draw weights from the global RNG
        module = build_module()
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return module.eval().requires_grad_(False)


def count_parameters(module: nn.Module) -> int:
    """Return the number of scalar parameters of `module`."""
    return sum(parameter.numel() for parameter in module.parameters())


def wrap_module(module: Callable[[Tensor], Tensor]) -> Callable[[Floats], Floats]:
    """Return a function that applies `module` to an array in inference mode."""

    def apply_module(matrix: Floats) -> Floats:
        with torch.inference_mode():
            return module(torch.from_numpy(matrix)).numpy()

    return apply_module


def select_device(name: str) -> torch.device:
    """Return the device for the `--device` value `name`."""
    if name == "cuda" and not torch.cuda.is_available():
        raise IotctlError("--device cuda: torch finds no GPU; use --device cpu")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


@contextmanager
def use_exact_cudnn(device: torch.device) -> Iterator[None]:
    """Make convolutions on `device` deterministic and full-precision within the block.

    By default a GPU rounds their inputs to 10 bits (TF32), so a CPU would give other scores.
    """
    if device.type != "cuda":
        yield
        return
    cudnn = torch.backends.cudnn
    previous_flags = cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32
    cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = True, False, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = previous_flags


@contextmanager
def use_deterministic_torch(seed: int, device_name: str) -> Iterator[None]:
    """Make training on `device_name` a function of `seed`, and restore torch's state afterwards.

    The block runs on one thread, because a sum depends on how it is divided among threads.
    `--jobs` uses the other cores.
    """
    device = select_device(device_name)
    gpus = [torch.cuda.current_device()] if device.type == "cuda" else []
    thread_count = torch.get_num_threads()
    was_flushing_denormals = sys.float_info.min / 2 == 0  # torch has no getter for this CPU flag
    with FIT_LOCK, torch.random.fork_rng(devices=gpus), use_exact_cudnn(device):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # denormal gradients slow an LSTM tenfold
        try:
            yield
        finally:
            torch.set_flush_denormal(was_flushing_denormals)
            torch.set_num_threads(thread_count)
