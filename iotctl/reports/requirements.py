"""Parse and test `--require` conditions on a report's metrics, such as `macro_f1>=0.95`."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from iotctl.errors import UsageError, format_list
from iotctl.reports.report import Report

COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
CONDITION_PATTERN = re.compile(
    rf"\s*(?P<name>.*?[^\s<>=!])\s*(?P<comparison>{'|'.join(COMPARISONS)})\s*"
    r"(?P<bound>[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)\s*(?P<percent>%?)\s*"
)
MAX_REPORTED_METRICS = 60


@dataclass(frozen=True)
class Requirement:
    """The condition `metric_name comparison bound`. Dots in the name separate nested keys."""

    metric_name: str
    comparison: str
    bound: float

    @staticmethod
    def parse(text: str) -> Requirement:
        """Parse the condition `text`. A bound that ends in `%` is divided by 100."""
        if not (match := CONDITION_PATTERN.fullmatch(text)):
            raise UsageError(
                f"--require {text}: write a metric name, one of >= <= > < ==, and a number, "
                "all in quotes, as in 'macro_f1>=0.95'"
            )
        bound = float(match["bound"])
        if match["percent"]:  # in binary floating point, 99.9 / 100 exceeds 0.999
            bound = float(Decimal(str(bound)) / 100)
        return Requirement(match["name"], match["comparison"], bound)

    def describe_failure(self, metrics: Mapping[str, float | None]) -> str | None:
        """Return why `metrics` fails the condition, or None if it passes. A null value fails."""
        value = metrics.get(self.metric_name)
        if value is not None and COMPARISONS[self.comparison](value, self.bound):
            return None
        actual = "could not be measured" if value is None else f"is {value:.10g}"
        return f"{self.metric_name} {actual}, and {self.comparison} {self.bound:.10g} is required"


def find_failed_requirements(requirements: Sequence[Requirement], report: Report) -> list[str]:
    """Return a message for each of `requirements` that `report`, or an input it compares, fails.

    Raises:
        UsageError: A requirement names a metric that `report` does not contain.
    """
    if not requirements:
        return []
    inputs = [(f"{name}: ", dict(_iter_numbers(metrics))) for name, metrics in report.compared]
    inputs = inputs or [("", dict(_iter_numbers(report.metrics)))]
    input_names = {name: None for _, metrics in inputs for name in metrics}
    # A name that no input has refers to the comparison itself, such as `experiments.a.runs`.
    summary = dict(_iter_numbers(report.metrics))
    known_names = list(input_names | summary)
    for requirement in requirements:
        if requirement.metric_name not in known_names:
            raise UsageError(_describe_unknown_metric(requirement.metric_name, known_names))
    return [
        prefix + message
        for requirement in requirements
        for prefix, metrics in (
            inputs if requirement.metric_name in input_names else [("", summary)]
        )
        if (message := requirement.describe_failure(metrics))
    ]


def _iter_numbers(
    metrics: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, float | None]]:
    """Yield each number or null in the nested `metrics`, with `prefix` and its dotted name."""
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _iter_numbers(value, f"{prefix}{key}.")
        elif value is None or isinstance(value, int | float):
            yield prefix + key, value


def _describe_unknown_metric(name: str, known_names: Sequence[str]) -> str:
    """Return the error for `name`. It lists `known_names`, with one example of each nested key."""
    hint = "".join(f" (did you mean {match}?)" for match in get_close_matches(name, known_names, 1))
    top_level = [key for key in known_names if "." not in key]
    nested = {key.partition(".")[0]: key for key in reversed(known_names) if "." in key}
    names = format_list([*top_level, *reversed(nested.values())], MAX_REPORTED_METRICS)
    return f"--require: no metric is named {name}{hint}\nuse a numeric key of --json: {names}"
