"""The failures that a user can act on, and their exit codes."""

import re
import sys
from collections.abc import Iterable
from importlib.util import find_spec

# The dependencies whose distribution is not named like its top-level module.
_DISTRIBUTIONS_BY_MODULE = {
    "distributed": ("dask",),
    "imblearn": ("imbalanced-learn",),
    "scipy": ("scikit-learn",),
    "sklearn": ("scikit-learn",),
    "xgboost": ("xgboost", "xgboost-cpu"),
}
_REQUIREMENT_PATTERN = re.compile(r"(?P<text>(?P<name>[\w.-]+).*?)(; extra == '(?P<extra>\w+)')?")


class IotctlError(Exception):
    """Bad input or failed work. The message names the cause and the remedy."""

    exit_code = 1


class UsageError(IotctlError):
    """Options that are invalid for any input."""

    exit_code = 2


class RequirementError(IotctlError):
    """A `--require` condition was not met."""

    exit_code = 3


def format_list(names: Iterable[object], max_count: int = 8) -> str:
    """Join `names` for a message, replacing those after the first `max_count` by their count."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def require_extra(extra: str, module: str) -> None:
    """Raise `IotctlError` unless `module`, which the optional `extra` provides, is installed."""
    if find_spec(module) is None:
        message = describe_missing_module(ModuleNotFoundError(name=module))
        raise IotctlError(message or _describe_requirements(module, [module], extra))


def describe_missing_module(error: ModuleNotFoundError) -> str | None:
    """Return how to install the module that `error` names, or None if it is not a dependency.

    A fog node has only the packages that `detect` imports, so any other command can get here.
    """
    module = (error.name or "").partition(".")[0]
    for extra in (None, "dask"):
        if requirements := _find_requirements(module, extra):
            return _describe_requirements(module, requirements, extra)
    return None


def _find_requirements(module: str, extra: str | None) -> list[str]:
    """Return the requirements of `extra`, or of iotctl itself for None, that provide `module`."""
    from importlib.metadata import distributions

    names = _DISTRIBUTIONS_BY_MODULE.get(module, (module.replace("_", "-"),))
    lines = next((package.requires or [] for package in distributions(name="iotctl")), [])
    matches = filter(None, map(_REQUIREMENT_PATTERN.fullmatch, lines))
    return [
        match["text"] for match in matches if match["name"] in names and match["extra"] == extra
    ]


def _describe_requirements(module: str, requirements: list[str], extra: str | None) -> str:
    """Return the message for the missing `module`, which `requirements` and `extra` provide."""
    arguments = " ".join(f'"{text}"' for text in requirements)
    project = f"'.[{extra}]'" if extra else "."
    return (
        f"this needs {module}, which is not installed; "
        f"run: {sys.executable} -m pip install {arguments}\n"
        f"or install every dependency with pip install {project} in the source directory"
    )
