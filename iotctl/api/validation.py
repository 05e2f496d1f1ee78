"""Check and convert option values. Errors name the flag, which is named like the parameter."""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from iotctl.errors import UsageError, format_list
from iotctl.io.guard import to_path

type PathLike = str | os.PathLike[str]

DEFAULT_SEED = 0
MAX_SEED = 2**31 - 1


def check_range(
    flag: str, value: float | None, minimum: float, maximum: float = float("inf")
) -> None:
    """Raise `UsageError` unless `value` is None or lies from `minimum` to `maximum`."""
    if value is not None and not minimum <= value <= maximum:
        bounds = (
            f"at least {minimum:,}" if maximum == float("inf") else f"{minimum:,} to {maximum:,}"
        )
        raise UsageError(f"{flag} is {value}; it must be {bounds}")


def check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    """Raise `UsageError` unless `value` is None or one of `choices`."""
    if value is not None and value not in choices:
        raise UsageError(f"{flag} is {value!r}; use one of {format_list(choices, len(choices))}")


def check_encoding(encoding: str | None) -> None:
    """Raise `UsageError` unless `encoding` is None or the name of a text encoding."""
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except LookupError, ValueError:
        raise UsageError(
            f"--encoding is {encoding!r}; use a name such as cp1252 or utf-16"
        ) from None


def check_seed(seed: int) -> None:
    """Raise `UsageError` unless every library accepts `seed`."""
    check_range("--seed", seed, 0, MAX_SEED)


def to_strings(values: str | Collection[str] | None) -> list[str]:
    """Return the values of a repeatable option as a list; a single string is one value."""
    return [values] if isinstance(values, str) else list(values or ())


def to_list(source: object) -> list[Any]:
    """Return the items of `source`, which is one item, such as a string, or a sequence."""
    if isinstance(source, Sequence) and not isinstance(source, str):
        return list(source)
    return [source]


def to_paths(values: PathLike | Iterable[PathLike] | None, parameter: str) -> list[Path]:
    """Return `values`, one path or several, as a list. Errors name `parameter`."""
    names = [values] if isinstance(values, str | os.PathLike) else values
    return [] if names is None else [to_path(name, parameter) for name in names]


def select_paths(source: object, parameter: str) -> list[Path]:
    """Return the paths among the items of `source`, without its tables. Errors name `parameter`."""
    return to_paths([i for i in to_list(source) if isinstance(i, str | os.PathLike)], parameter)
