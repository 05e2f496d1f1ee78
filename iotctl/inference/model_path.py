"""Resolve the model argument of a command, which is a path or the name `builtin`."""

import os
from pathlib import Path

from iotctl.io.guard import to_path

BUILTIN_NAME = "builtin"
BUILTIN_PATH = Path(__file__).with_name("builtin.onnx")


def resolve_model_path(value: str | os.PathLike[str], parameter: str = "MODEL") -> Path:
    """Return the file that `value` names. `parameter` names the argument in errors.

    The name `builtin` selects the packaged model, unless a file has that name.
    """
    path = to_path(value, parameter)
    is_builtin = path == Path(BUILTIN_NAME) and (path.is_dir() or not path.exists())
    return BUILTIN_PATH if is_builtin else path
