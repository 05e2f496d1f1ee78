"""The overwrite guard, which checks every output path before any work starts."""

import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from iotctl.errors import UsageError
from iotctl.io.atomic import check_destination, is_stream
from iotctl.io.streams import STDIN, get_display_name, stat_input

type _PathLike = str | os.PathLike[str]


def check_outputs(
    outputs: Mapping[str, _PathLike | Iterable[_PathLike] | None], inputs: Iterable[object] = ()
) -> None:
    """Raise `UsageError` if an output would replace an input, a capture or another output.

    Links and different spellings of one path count as the same file. Streams such as `-` and
    `/dev/null` are always accepted. A missing parent directory is an `IotctlError`.

    Args:
        outputs: The path or paths of each output flag, such as `{"-o": path, "--report": paths}`.
        inputs: Everything that the command reads, including the model. Items that are not
            paths, such as tables in memory and None, are ignored.
    """
    input_paths = [Path(item) for item in inputs if isinstance(item, str | os.PathLike)]
    flag_by_target: dict[Path, str] = {}
    for flag, value in outputs.items():
        for name in [value] if isinstance(value, str | os.PathLike) else value or ():
            path = to_path(name, flag)
            if path == STDIN or is_stream(path):
                continue
            if not path.is_dir():  # `-o` may name a directory of parts
                check_destination(path)
            target = path.resolve()
            if target in flag_by_target:
                raise UsageError(
                    f"{flag_by_target[target]} and {flag} both write {path}; name another file"
                )
            flag_by_target[target] = flag
            if path.exists():
                _check_replaceable(flag, path, input_paths)


def to_path(value: _PathLike, parameter: str) -> Path:
    """Convert `value` to a path. An empty string is a `UsageError` that names `parameter`.

    `Path("")` is the current directory, so an unset shell variable would otherwise select it.
    """
    if not os.fspath(value):
        raise UsageError(f"{parameter} is an empty string; give a path")
    return Path(value)


def _check_replaceable(flag: str, output: Path, inputs: Iterable[Path]) -> None:
    """Raise `UsageError` if the existing `output` of `flag` is one of `inputs` or a capture."""
    from iotctl.io.formats import FileFormat, detect_format, is_simulated_capture

    status = output.stat()
    for path in inputs:
        try:
            input_status = stat_input(path)
        except OSError, UsageError:
            continue  # the input's reader reports this
        if os.path.samestat(status, input_status):
            raise UsageError(
                f"{flag} {output} would replace an input ({get_display_name(path)}); "
                "name another file"
            )
    # With the output's name forgotten, `-o *.pcap` makes the first capture the output.
    is_readable = stat.S_ISREG(status.st_mode) and os.access(output, os.R_OK)
    if not is_readable or (flag == "--pcap" and is_simulated_capture(output)):
        return
    if detect_format(output) == FileFormat.CAPTURE:
        raise UsageError(f"{output} is a capture, and {flag} would replace it; name another file")
