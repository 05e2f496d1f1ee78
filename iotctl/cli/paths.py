"""Check the path arguments of every command before it runs."""

from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from iotctl.io.streams import STDIN

# Every other parameter whose type is `Path` is an input.
OUTPUT_FLAGS = ("--output", "--report", "--metrics", "--pcap", "--figures")


class PathCheckingCommand(TyperCommand):
    """A command that rejects empty paths, and outputs that the overwrite guard refuses."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args` into the context `ctx`, check the paths, and return the unused arguments."""
        remaining = super().parse_args(ctx, list(args))
        from iotctl.io.guard import check_outputs, to_path

        # The conversion to `Path` turns "" into ".", so get the values as they were typed.
        typed_values = self.make_parser(ctx).parse_args(list(args))[0]
        inputs, outputs = [STDIN], {}
        for parameter in self.params:
            key, flag = parameter.name or "", parameter.opts[0]
            is_output = flag in OUTPUT_FLAGS
            if is_output or any(isinstance(value, Path) for value in _to_list(ctx.params.get(key))):
                name = min(parameter.opts, key=len) if flag.startswith("-") else "a path argument"
                paths = [to_path(value, name) for value in _to_list(typed_values.get(key))]
                if is_output:
                    outputs[name] = paths
                else:
                    inputs += paths
        check_outputs(outputs, inputs)
        return remaining


def _to_list(value: Any) -> list[Any]:
    """Return the values of a parameter, whose `value` is None, one value or a sequence."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
