"""Seeded random values for scenarios."""

import math
import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Integers = NDArray[np.int64]
type Seconds = NDArray[np.float64]
type Mask = NDArray[np.bool_]


class Sampler(random.Random):
    """A `random.Random` for scalars, with a numpy generator `arrays` from the same seed."""

    def __init__(self, seed: Sequence[int]) -> None:
        self.arrays = np.random.default_rng(seed)
        super().__init__(self.arrays.bytes(16))

    def draw_boolean(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.random() < probability

    def draw_scale(self, low: float, high: float) -> float:
        """Return a log-uniform value from `low` to `high`."""
        return low * math.exp(self.random() * math.log(high / low))

    def draw_count(self, low: float, high: float) -> int:
        """Return a log-uniform integer from `low` to `high`, inclusive."""
        return int(self.draw_scale(low, high + 1))

    def draw_scales(self, low: float, high: float, count: int) -> Seconds:
        """Return `count` log-uniform values from `low` to `high`."""
        return low * np.exp(self.arrays.random(count) * math.log(high / low))

    def draw_counts(self, low: float, high: float, count: int) -> Integers:
        """Return `count` log-uniform integers from `low` to `high`, inclusive."""
        return self.draw_scales(low, high + 1, count).astype(np.int64)

    def draw_integers(self, low: int, high: int, count: int) -> Integers:
        """Return `count` uniform integers from `low` to `high`, inclusive."""
        return (low + self.arrays.random(count) * (high + 1 - low)).astype(np.int64)

    def draw_mask(self, probability: float, count: int) -> Mask:
        """Return `count` booleans, each True with `probability`."""
        return self.arrays.random(count) < probability

    def draw_items(self, items: Sequence[int] | Integers, count: int) -> Integers:
        """Return `count` of `items`, drawn with replacement."""
        return np.asarray(items)[self.draw_integers(0, len(items) - 1, count)]

    def draw_subset(self, items: Sequence[int] | Integers, count: int) -> Integers:
        """Return at most `count` of `items`, drawn without replacement."""
        return self.arrays.permutation(np.asarray(items))[:count]

    def draw_text(self, alphabet: str, length: int) -> str:
        """Return `length` characters of `alphabet`."""
        return "".join(self.choices(alphabet, k=length))
