"""Check that rows from different inputs were extracted with the same flow meter settings."""

from collections.abc import Iterable, Mapping

from iotctl.errors import IotctlError
from iotctl.table.recipe import Recipe
from iotctl.table.steps.capture import EXTRACT_STEP

# The size of the flow table bounds memory. Every other setting changes what a feature means.
IGNORED_SETTINGS = ("max_flows",)


def check_meter_settings(
    inputs: Iterable[tuple[str, Recipe | Mapping[str, object] | None]],
) -> None:
    """Raise `IotctlError` if any two of `inputs` differ in a meter setting.

    Each input is a name for the message, paired with a recipe or with stored settings such as a
    model's. None, and a recipe without an `extract` step, are compatible with everything.
    """
    first_seen: dict[str, tuple[str, object]] = {}
    for name, source in inputs:
        for settings in _list_settings(source):
            for key, value in settings.items():
                first_name, first_value = first_seen.setdefault(key, (name, value))
                if value != first_value and key not in IGNORED_SETTINGS:
                    raise IotctlError(
                        f"{first_name} was extracted with {_format_setting(key, first_value)} and "
                        f"{name} with {_format_setting(key, value)}; "
                        "extract both with the same flags"
                    )


def _list_settings(source: Recipe | Mapping[str, object] | None) -> list[Mapping[str, object]]:
    """Return the settings in `source`: one mapping for each `extract` step of a recipe."""
    if isinstance(source, Recipe):
        return [step.params["settings"] for step in source.find_steps(EXTRACT_STEP)]
    return [source] if source else []


def _format_setting(key: str, value: object) -> str:
    """Return the flag of `extract` that sets `key` to `value`."""
    flag = key.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag} {value}"
