"""Format the counters and the drift of a detection run in Prometheus's text format."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from iotctl.detection.counts import Counts
from iotctl.detection.health import SensorHealth
from iotctl.detection.text import replace_unprintable
from iotctl.inference.model_file import Manifest

if TYPE_CHECKING:
    from iotctl.detection.allow_list import AllowList

TOTAL_DESCRIPTIONS = {
    "packets": "Packets read.",
    "skipped_packets": "Packets that were not assigned to a flow.",
    "duplicate_packets": "Skipped packets that a mirror port delivered twice.",
    "one_way_flows": "Established TCP connections that were captured in one direction.",
    "two_way_flows": "Established TCP connections that were captured in both directions.",
    "clock_jumps": "Times that packet timestamps jumped backward.",
    "evicted_flows": "Flows that ended early because the flow table was full.",
    "flows": "Flows or table rows read.",
    "unscored_flows": "Flows that the model's filter excluded from scoring.",
    "allowed_flows": "Flagged flows that matched an allow rule.",
    "failed_files": "Captures that were corrupt or unreadable.",
    "spool_gaps": "Times that captures were deleted from the spool before they were read.",
}
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\""})


def format_prometheus_metrics(
    counts: Counts,
    drift: Mapping[str, float],
    health: SensorHealth,
    manifest: Manifest,
    allow_list: AllowList | None,
    is_success: bool,
) -> bytes:
    """Return the content of the metrics file.

    Args:
        counts: The counters to expose.
        drift: The distance from the baseline by feature; empty if there are too few flows.
        health: The condition of the sensor.
        manifest: The model's manifest, for its id and classes.
        allow_list: The allow rules, each of which has a counter.
        is_success: Whether the run read every file.
    """
    attack_classes = [name for name in manifest.classes if name not in manifest.benign]

    def label_by_class(counter: Counter[str]) -> dict[str, float]:
        # Every class starts at 0; otherwise PromQL's increase() would miss its first alert.
        return _label_samples("class", {**dict.fromkeys(attack_classes, 0), **counter})

    metrics: list[tuple[str, str, Mapping[str, float]]] = [
        ("last_run_timestamp_seconds", "Unix time of the last run.", {"": int(time.time())}),
        ("last_run_success", "1 if the last run read every file.", {"": int(is_success)}),
        (
            "last_packet_timestamp_seconds",
            "Unix time of the last packet; 0 if none.",
            {"": health.last_packet_us // 10**6},
        ),
        ("sensor_silent", "1 if packets have stopped.", {"": int(health.is_silent)}),
        ("model_info", "The model in use.", _label_samples("id", {manifest.id: 1})),
        *(
            (f"{name}_total", description, {"": counts.totals[name]})
            for name, description in TOTAL_DESCRIPTIONS.items()
        ),
        ("flagged_flows_total", "Flows predicted to be attacks.", label_by_class(counts.flagged)),
        ("alerts_total", "Final alerts written.", label_by_class(counts.alerts)),
        (
            "provisional_alerts_total",
            "Provisional alerts written.",
            label_by_class(counts.provisional_alerts),
        ),
    ]
    if allow_list:
        samples = _count_rule_matches(allow_list, counts.allowed)
        metrics.append(("allow_rule_flows_total", "Flagged flows that each rule allowed.", samples))
    if drift:
        drift_samples = _label_samples("feature", drift)
        metrics += [
            ("drift", "The mean of iotctl_feature_drift.", {"": sum(drift.values()) / len(drift)}),
            ("feature_drift", "Distance from the baseline, 0 to 1.", drift_samples),
        ]
    return "".join(line for metric in metrics for line in _format_metric(*metric)).encode()


def _count_rule_matches(allow_list: AllowList, allowed: Counter[str]) -> dict[str, float]:
    """Return a sample for each rule of `allow_list`, from the counts in `allowed`."""
    remaining = dict(allowed)  # of two equal rules, only the first matches
    return {
        f'{{line="{rule.line}",class="{_escape_label(rule.label or "")}"}}': remaining.pop(key, 0)
        for rule, key in zip(allow_list.rule_set.rules, allow_list.keys, strict=True)
    }


def _label_samples(label: str, values: Mapping[str, float]) -> dict[str, float]:
    """Replace each key of `values` with the label set `{label="key"}`.

    Keys that differ only in control characters share a sample, because a duplicate is invalid.
    """
    samples: dict[str, float] = {}
    for name, value in values.items():
        labels = f'{{{label}="{_escape_label(name)}"}}'
        samples[labels] = samples.get(labels, 0) + value
    return samples


def _escape_label(value: str) -> str:
    """Return `value` in the form that it has between the quotes of a label."""
    return replace_unprintable(value).translate(_LABEL_ESCAPES)


def _format_metric(name: str, description: str, samples: Mapping[str, float]) -> Iterator[str]:
    """Yield the lines of the metric `name`: its `description`, type and `samples` by label set."""
    yield f"# HELP iotctl_{name} {description}\n"
    yield f"# TYPE iotctl_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for labels, value in samples.items():
        yield f"iotctl_{name}{labels} {round(value, 4)}\n"
