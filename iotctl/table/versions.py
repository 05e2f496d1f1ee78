"""The software versions that recipes and reports record. They are constant in one installation."""

import platform
from contextlib import suppress
from functools import cache

import numpy as np
import polars as pl

from iotctl import __version__

_TRAINING_DISTRIBUTIONS = (
    *("numba", "scikit-learn", "imbalanced-learn", "xgboost", "xgboost-cpu"),
    *("torch", "torchvision", "timm"),
)


def get_core_versions() -> dict[str, str]:
    """Return the versions of iotctl, Python and the libraries that every stage uses."""
    return {
        "iotctl": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "polars": pl.__version__,
    }


@cache
def get_training_versions() -> dict[str, str]:
    """Return the core versions and those of the installed training libraries, without imports."""
    from importlib.metadata import PackageNotFoundError, version

    versions = get_core_versions()
    for name in _TRAINING_DISTRIBUTIONS:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
