"""The types and ranges of hyperparameters, and their parsing from text."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from iotctl.errors import UsageError, format_list

# Converts the text of one value, or raises `UsageError` that names the given flag.
type ValueParser = Callable[[str, str], Any]


@dataclass(frozen=True)
class NumberRange:
    """The numbers of `number_type` from `minimum` to `maximum`."""

    number_type: type[int] | type[float]
    minimum: float = -math.inf
    maximum: float = math.inf

    def __call__(self, flag: str, text: str) -> float:
        """Return the number `text`, which is a value of `flag`."""
        with suppress(ValueError):
            number = self.number_type(text)
            if self.minimum <= number <= self.maximum and abs(number) != math.inf:
                return number
        expected = "an integer" if self.number_type is int else "a number"
        if math.isfinite(self.maximum):
            expected += f" from {self.minimum:,} to {self.maximum:,}"
        raise UsageError(f"{flag} is {text!r}; it must be {expected}")


@dataclass(frozen=True)
class Choices:
    """The lowercase words `names`."""

    names: tuple[str, ...]

    def __call__(self, flag: str, text: str) -> str:
        """Return the word `text`, which is a value of `flag`, in its standard spelling."""
        choice = text.lower().replace("_", "-")
        if choice not in self.names:
            raise UsageError(f"{flag} is {text!r}; use one of {format_list(self.names)}")
        return choice


def parse_boolean(flag: str, text: str) -> bool:
    """Return the truth value `text`, which is a value of `flag`."""
    return Choices(("true", "false"))(flag, text) == "true"


def parse_text(flag: str, text: str) -> str:
    """Return `text`, since every string is a valid value of `flag`."""
    return text


# The hyperparameters that have a flag of their own.
FLAG_PARSERS: Mapping[str, ValueParser] = {
    "epochs": NumberRange(int, 1, 100_000),
    "rounds": NumberRange(int, 1, 100_000),
    "batch_size": NumberRange(int, 1, 1 << 20),
    "lr": NumberRange(float, 1e-9, 10),
    "optimizer": Choices(("adam", "rmsprop", "sgd")),
    "activation": Choices(("relu", "leaky-relu", "gelu", "tanh")),
    "scale": Choices(("bins", "quantile", "log", "standard", "minmax")),
    "class_weight": Choices(("none", "sqrt", "balanced")),
    "image_size": NumberRange(int, 32, 512),
}


def format_flag(option: str) -> str:
    """Return the command-line spelling of the hyperparameter `option`."""
    is_flag = option in FLAG_PARSERS or option == "weights"
    return "--" + option.replace("_", "-") if is_flag else f"--set {option}"


def parse_values(parse_value: ValueParser, flag: str, values: object) -> list[Any]:
    """Return the distinct `values` of `flag`, which are None, one value or several, parsed."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [] if values is None else [values]
    return list(dict.fromkeys(parse_value(flag, str(value)) for value in values))
