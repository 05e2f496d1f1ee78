"""Two means against overfitting, which matter most for classes with few rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def swap_features(x: Tensor, y: Tensor, rate: float) -> Tensor:
    """Return `x` with the fraction `rate` of its values taken from rows of the same class `y`."""
    y = y.long()
    class_sizes = y.bincount()
    class_starts = class_sizes.cumsum(0) - class_sizes
    offsets = (torch.rand(x.shape) * class_sizes[y, None]).long()
    donors = y.argsort(stable=True)[class_starts[y, None] + offsets]
    return torch.where(torch.rand(x.shape) < rate, x.gather(0, donors), x)


class WeightAverage:
    """The moving average of the parameters of `module` over about `max_steps` steps.

    With a `max_steps` of 0, it leaves the module alone.
    """

    def __init__(self, module: nn.Module, max_steps: int) -> None:
        self._parameters = [p.detach() for p in module.parameters()] if max_steps else []
        self._averages = [parameter.clone() for parameter in self._parameters]
        self._max_steps, self._step_count = max_steps, 0

    def update(self) -> None:
        """Add the current parameters. The average spans at most a tenth of the steps so far."""
        if self._parameters:
            span = min(self._max_steps, 1 + self._step_count / 10)
            torch._foreach_lerp_(self._averages, self._parameters, 1 / span)
            self._step_count += 1

    @contextmanager
    def substitute(self) -> Iterator[None]:
        """Give the module the averaged parameters within the block."""
        originals = [parameter.clone() for parameter in self._parameters]
        for parameter, average in zip(self._parameters, self._averages, strict=True):
            parameter.copy_(average)
        yield
        for parameter, original in zip(self._parameters, originals, strict=True):
            parameter.copy_(original)
