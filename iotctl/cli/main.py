"""The command tree, and the one place where failures become messages and exit codes."""

import errno
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from iotctl import __version__
from iotctl.cli import console
from iotctl.cli.options import GlobalOptions
from iotctl.cli.paths import PathCheckingCommand
from iotctl.errors import IotctlError, describe_missing_module
from iotctl.io.streams import install_streams
from iotctl.workers import limit_thread_spinning

# Each is the function `run_command` in the module of its name in `cli.commands`.
COMMANDS = (
    "extract",
    "simulate",
    "import",
    "label",
    "derive",
    "filter-tcp",
    "split",
    "audit",
    "impute-knn",
    "mi-select",
    "balance",
    "imagify",
    "train",
    "ensemble",
    "explain",
    "evaluate",
    "profile-edge",
    "export",
    "calibrate",
    "detect",
    "alerts",
    "inspect",
)
# The commands that run a table's networks. For the others, IOTCTL_PLUGINS would only import torch.
PLUGIN_COMMANDS = ("train", "explain", "export")
INTERRUPTED = 128 + signal.SIGINT
PIPE_CLOSED = 128 + signal.SIGPIPE
STDOUT_DESCRIPTOR = 1


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if `is_requested`."""
    if is_requested:
        print(f"iotctl {__version__}")
        raise typer.Exit


def _declare_root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Detect intrusions in IoT traffic, with stages that pipe Parquet tables to each other.

    \b
    iotctl extract examples/demo/train.pcap.zst | iotctl label --rules examples/demo/rules.csv |
      iotctl train | iotctl evaluate | iotctl export -o model.pt
    """


def _load_plugins(command_name: str, paths: Sequence[Path]) -> None:
    """Run the plugin files `paths`, and those of the environment if `command_name` can use them."""
    if command_name in PLUGIN_COMMANDS:
        variable = os.environ.get("IOTCTL_PLUGINS", "")
        paths = [*(Path(entry) for entry in variable.split(os.pathsep) if entry), *paths]
    if paths:
        from iotctl.models.plugins import load_plugin_files

        load_plugin_files(paths)


def _move_leading_plugin_flags(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with each `--plugin FILE` that precedes the command's name after it."""
    index = 0
    while index < len(arguments) and arguments[index].partition("=")[0] == "--plugin":
        index += 1 if "=" in arguments[index] else 2
    return [*arguments[index : index + 1], *arguments[:index], *arguments[index + 1 :]]


def _expand_option_groups(command_name: str, command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` for typer, replacing each dataclass parameter by that class's fields.

    The wrapper also takes the flags of `GlobalOptions`. `command_name` is what users type.
    """
    parameters = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation) and isinstance(parameter.annotation, type)
    }
    flags = [
        flag
        for name, parameter in parameters.items()
        for flag in groups.get(name, {name: parameter}).values()
    ]
    flags += inspect.signature(GlobalOptions).parameters.values()

    def call_command(quiet: bool, debug: bool, plugins: list[Path] | None, **values: Any) -> None:
        console.quiet = quiet
        _load_plugins(command_name, plugins or [])
        for name, fields in groups.items():
            group_values = {field: values.pop(field) for field in fields}
            values[name] = parameters[name].annotation(**group_values)
        command(**values)

    call_command.__doc__ = command.__doc__
    call_command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    call_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    )
    return call_command


def _create_stub(command: Callable[..., None]) -> Callable[[], None]:
    """Return a function with the docstring of `command` and none of its parameters."""

    def do_nothing() -> None:
        pass

    do_nothing.__doc__ = command.__doc__
    return do_nothing


def build_command_tree(names: Iterable[str] = COMMANDS, with_options: bool = True) -> Any:
    """Build the root command, importing only the subcommands in `names`.

    Without `with_options` the tree can only list its commands, and is built much faster.
    """
    app = typer.Typer(
        callback=_declare_root_options,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in names:
        module_name = "import_" if name == "import" else name.replace("-", "_")
        command = import_module(f"iotctl.cli.commands.{module_name}").run_command
        callback = _expand_option_groups(name, command) if with_options else _create_stub(command)
        app.command(name, cls=PathCheckingCommand)(callback)
    return typer.main.get_command(app)


def run_command_line(arguments: Sequence[str]) -> int:
    """Run the command line `arguments` with the current standard streams; return the exit code."""
    arguments = _move_leading_plugin_flags(arguments)
    requested = [name for name in arguments[:1] if name in COMMANDS]
    console.stage, console.quiet = " ".join(["iotctl", *requested]), False
    try:
        with_options = not set(arguments).isdisjoint(COMMANDS)
        tree = build_command_tree(requested or COMMANDS, with_options)
        exit_code = _invoke_command(tree, arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except Exception as error:
        if "--debug" in arguments:
            traceback.print_exc()
        console.log_error(_format_error(error))
        return getattr(error, "exit_code", 1)
    return exit_code


def _invoke_command(tree: Any, arguments: Sequence[str]) -> int:
    """Parse `arguments` with the root command `tree`, run the command, and return its exit code."""
    try:
        with (
            console.print_log_records(),
            install_streams(sys.stdin.buffer, sys.stdout.buffer),
            tree.make_context("iotctl", list(arguments) or ["--help"]) as context,
        ):
            tree.invoke(context)
    except typer.Exit as exit_request:
        return exit_request.exit_code
    return 0


def _format_error(error: Exception) -> str:
    """Return the message that the user sees for `error`."""
    if isinstance(error, IotctlError):
        return str(error)
    if isinstance(error, typer.TyperException):
        return f"{error.format_message()} See {console.stage} --help."
    if isinstance(error, OSError):
        if error.errno == errno.EBADF and not error.filename:
            return "cannot write: the output stream is closed; name a file with -o FILE"
        prefix = f"{error.filename}: " if error.filename else ""
        return prefix + (error.strerror or str(error))
    if isinstance(error, ModuleNotFoundError) and (message := describe_missing_module(error)):
        return message
    if isinstance(error, MemoryError):
        return "out of memory; try fewer rows (import --sample N) or fewer features"
    first_line = str(error).strip().partition("\n")[0]
    return f"unexpected {type(error).__name__}: {first_line} (--debug prints the traceback)"


def _raise_system_exit(signal_number: int, _: object) -> NoReturn:
    """Handle `signal_number` by unwinding the stack, which removes incomplete output files."""
    raise SystemExit(128 + signal_number)


def _open_standard_streams() -> None:
    """Reopen stdout with a buffer, and put the null device on each closed standard descriptor.

    Otherwise the next file to be opened would get that descriptor. A closed stdout is replaced
    read-only, so that writing to it is still an error.
    """
    if sys.stdin is None:
        sys.stdin = open(os.devnull)  # noqa: PTH123, SIM115
    if sys.stdout is None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), STDOUT_DESCRIPTOR)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    # Under PYTHONUNBUFFERED, a write to a full disk would be incomplete without an error.
    sys.stdout = open(STDOUT_DESCRIPTOR, "w", closefd=False)  # noqa: SIM115


def main() -> NoReturn:
    """Run the command line of this process, and exit with its code."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, _raise_system_exit)
    limit_thread_spinning()
    _open_standard_streams()
    exit_code = run_command_line(sys.argv[1:])
    # Every output is closed by now. A normal exit would unload torch, which can take seconds.
    os._exit(exit_code)
