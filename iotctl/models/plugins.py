"""Registration of users' networks, and loading of the Python files that register them.

Code runs only when the user names it. Tables and model files hold a plugin's name and weights.
"""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from iotctl.errors import IotctlError, UsageError
from iotctl.models.hyperparameters import NumberRange, ValueParser, parse_boolean, parse_text
from iotctl.models.registry import EXTERNAL_MODEL, MODELS, Hyperparameters, declare_plugin

NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_-]*")
RESERVED_NAMES = (EXTERNAL_MODEL, "ensemble")
# A step stores the values of `--set` beside these keys.
RESERVED_OPTIONS = {
    *(field.name for field in fields(Hyperparameters)),
    *("name", "fpr", "classes", "monotone", "weight", "valid_macro_f1"),
}
PARSER_BY_TYPE: dict[type, ValueParser] = {
    bool: parse_boolean,
    int: NumberRange(int),
    float: NumberRange(float),
    str: parse_text,
}


def register_plugin(name: str, build_network: Callable[..., Any]) -> None:
    """Add the network that `build_network` returns to the registry as `name`.

    Its keyword parameters with a default of a type in `PARSER_BY_TYPE` become names for `--set`.
    """
    if not isinstance(name, str) or not NAME_PATTERN.fullmatch(name.lower()):
        raise UsageError(f"the model name {name!r} must consist of letters, digits, - and _")
    name = name.lower()
    if name in RESERVED_NAMES or (name in MODELS and not MODELS[name].build_plugin_network):
        raise UsageError(f"{name} is a built-in model; register the network under another name")
    try:
        signature = inspect.signature(build_network)
        bound_names = signature.bind(1, 2).arguments
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name}: build_network must be a function of input_count and class_count ({error})"
        ) from None
    parsers = {
        option: PARSER_BY_TYPE[type(parameter.default)]
        for option, parameter in signature.parameters.items()
        if type(parameter.default) in PARSER_BY_TYPE
        and option not in {*bound_names, *RESERVED_OPTIONS}
    }
    MODELS[name] = declare_plugin(build_network, parsers)


@dataclass(frozen=True)
class SerializedPlugin:
    """The plugin `name` with its pickled `code`, on its way to a worker process of this command."""

    name: str
    code: bytes

    def register(self) -> None:
        """Register the plugin in this process."""
        import cloudpickle

        with report_plugin_errors(f"{self.name}, in a worker"):
            register_plugin(self.name, cloudpickle.loads(self.code))


def serialize_plugin(model: str) -> SerializedPlugin | None:
    """Return the code of `model` for a worker process, or None if the model is built in."""
    if build_network := MODELS[model].build_plugin_network:
        import cloudpickle

        with report_plugin_errors(f"{model} cannot be sent to a worker"):
            return SerializedPlugin(model, cloudpickle.dumps(build_network))
    return None


def load_plugin_files(paths: Iterable[str | PathLike[str]]) -> None:
    """Run each Python file in `paths`, which calls `iotctl.register_model`.

    As for a script, the modules in the file's directory can be imported.
    """
    for path in dict.fromkeys(Path(path) for path in paths):
        if not path.is_file():
            raise IotctlError(f"--plugin {path}: no such file")
        module_name = "iotctl_plugin_" + re.sub(r"\W", "_", path.stem)
        if (directory := str(path.resolve().parent)) not in sys.path:
            sys.path.append(directory)
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = str(path.resolve())
        try:
            with report_plugin_errors(f"--plugin {path}"):
                # An import could use stale bytecode, and would write it beside the user's file.
                exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
        finally:
            # Workers cannot import the module. Once it is absent, cloudpickle copies its code.
            del sys.modules[module_name]


@contextmanager
def report_plugin_errors(subject: str) -> Iterator[None]:
    """Convert an exception of the user's code to an `IotctlError` that starts with `subject`.

    What that code prints goes to stderr, because stdout may carry a table.
    """
    try:
        with redirect_stdout(sys.stderr):
            yield
    except IotctlError, MemoryError:
        raise
    except Exception as error:
        message = str(error).strip().partition("\n")[0]
        raise IotctlError(
            f"{subject}: {type(error).__name__}: {message}{_locate_error(error)}"
        ) from error


def _locate_error(error: Exception) -> str:
    """Return the innermost line of the user's code in the traceback of `error`, if there is one."""
    # These hold iotctl, the standard library and frozen modules.
    own_prefixes = (str(Path(__file__).parent.parent), str(Path(inspect.__file__).parent), "<")
    stack = traceback.extract_tb(error.__traceback__)
    frames = [
        frame
        for frame in stack
        if not frame.filename.startswith(own_prefixes) and "site-packages" not in frame.filename
    ]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
