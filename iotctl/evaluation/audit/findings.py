"""Turn an audit's measurements into findings, each with the flag that fixes it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iotctl.errors import format_list
from iotctl.evaluation.audit.measurements import MIN_TEST_ROWS
from iotctl.evaluation.audit.shortcuts import MIN_CLASS_ROWS, MIN_SHORTCUT_SKILL
from iotctl.reports.report import Block, Paragraph, Report, ReportTable
from iotctl.table.recipe import Json

FINDING_KINDS = (
    "shortcut",
    "row_order",
    "missingness",
    "duplicates",
    "twins",
    "conflicts",
    "constant",
    "small_class",
    "single_capture",
    "unlabelled",
)
MIN_REPORTED_FEATURES = 8


@dataclass(frozen=True)
class Finding:
    """One problem in a table.

    Attributes:
        kind: One of `FINDING_KINDS`.
        subjects: The affected columns or classes.
        message: What was measured.
        advice: How to fix it.
    """

    kind: str
    subjects: Sequence[str]
    message: str
    advice: str

    def to_json(self) -> Json:
        """Return the form that `audit --json` prints."""
        return {
            "kind": self.kind,
            "subjects": list(self.subjects),
            "message": self.message,
            "advice": self.advice,
        }


def build_audit_report(measurements: Json) -> Report:
    """Return the report of the `measurements` from `measure_table`."""
    findings = [
        *_check_shortcuts(measurements),
        *_check_duplicates(measurements),
        *_check_coverage(measurements),
    ]
    counts = dict.fromkeys(FINDING_KINDS, 0) | {f.kind: len(f.subjects) or 1 for f in findings}
    blocks: list[Block] = []
    for finding in findings:
        blocks += [Paragraph(finding.message, warning=True), Paragraph(f"  {finding.advice}")]
    if measurements["single_features"]:
        blocks.append(_build_score_table(measurements))
    else:
        message = (
            "The shortcut search was skipped: it needs two classes with "
            f"{MIN_CLASS_ROWS} rows each outside the test split."
        )
        blocks.append(Paragraph(message, warning=True))
    title = (
        f"{measurements['rows']:,} rows, {measurements['features']:,} features, "
        f"{measurements['classes']:,} classes; findings: {len(findings) or 'none'}"
    )
    records = [finding.to_json() for finding in findings]
    return Report(title, {"findings": records, "counts": counts, **measurements}, blocks, records)


def _check_shortcuts(measurements: Json) -> Iterator[Finding]:
    """Yield a finding if a feature, the row order or missing values predict the label."""
    if names := measurements["shortcuts"]:
        scores = _format_scores(measurements["single_features"][names[0]])
        others = f" So does each of {format_list(names[1:], 5)}." if names[1:] else ""
        yield Finding(
            "shortcut",
            names,
            f"{names[0]} alone predicts the label: {scores}.{others}",
            "If it is a timestamp, a counter or an artefact of the testbed, exclude it: "
            f"iotctl import --context {shlex.quote(names[0])}",
        )
    position = measurements["row_position"]
    if position and position["skill"] >= MIN_SHORTCUT_SKILL:
        yield Finding(
            "row_order",
            [],
            f"The row position predicts the label: {_format_scores(position)}.",
            "So would any counter or timestamp. Exclude them from the features: "
            "iotctl import --context COLUMN",
        )
    missing_classes, pattern = measurements["missing_by_class"], measurements["missing_pattern"]
    if missing_classes:
        name, *other_names = missing_classes
        others = f" So do missing values in {format_list(other_names, 5)}." if other_names else ""
        yield Finding(
            "missingness",
            list(missing_classes),
            f"{name} is missing only in {format_list(missing_classes[name], 5)}, "
            f"which reveals the label.{others}",
            "If that results from how the files were produced, exclude it: "
            f"iotctl import --context {shlex.quote(name)}",
        )
    elif pattern and pattern["skill"] >= MIN_SHORTCUT_SKILL:
        yield Finding(
            "missingness",
            [],
            f"The pattern of missing values predicts the label: {_format_scores(pattern)}.",
            "Fill them with iotctl impute-knn, or exclude the columns with import --context.",
        )


def _check_duplicates(measurements: Json) -> Iterator[Finding]:
    """Yield the findings on rows with equal features."""
    if row_count := measurements["duplicate_rows"]:
        yield Finding(
            "duplicates",
            [],
            f"{row_count:,} rows ({_format_percent(measurements['duplicate_share'])}) duplicate "
            "an earlier row's features; the most frequent occurs "
            f"{measurements['most_copies']:,} times.",
            "Duplicates are normal in floods. To keep one of each: iotctl import --drop-duplicates",
        )
    if row_count := measurements["twin_rows"]:
        condition = " under the default split" if measurements["split"] == "default" else ""
        yield Finding(
            "twins",
            [],
            f"{row_count:,} of {measurements['test_rows']:,} test rows "
            f"({_format_percent(measurements['twin_share'])}) duplicate a training row{condition}.",
            "Report evaluate's scores without twins, or keep equal rows in one split: "
            "iotctl split --by twins",
        )
    if classes := list(measurements["conflicting_classes"]):
        yield Finding(
            "conflicts",
            classes,
            f"{measurements['conflicting_rows']:,} rows equal a row of another class "
            f"({format_list(classes, 5)}), so no model can exceed "
            f"{_format_percent(measurements['accuracy_ceiling'])} accuracy on this table.",
            "Merge classes that the features cannot distinguish: iotctl label --map FILE",
        )


def _check_coverage(measurements: Json) -> Iterator[Finding]:
    """Yield the findings on constant features, under-represented classes and missing labels."""
    if names := measurements["constant_columns"]:
        yield Finding(
            "constant",
            names,
            f"Constant features: {format_list(names)}.",
            "They only add processing time. To drop them: iotctl mi-select --threshold 0",
        )
    if test_counts := measurements["small_classes"]:
        yield Finding(
            "small_class",
            list(test_counts),
            f"Too small to score, with fewer than {MIN_TEST_ROWS} test rows: "
            f"{format_list(f'{name} ({count})' for name, count in test_counts.items())}.",
            "Test every row with iotctl split --folds 5 --fold K, "
            "or merge or drop them with iotctl label --map FILE or --drop CLASS.",
        )
    if names := measurements["single_capture_classes"]:
        yield Finding(
            "single_capture",
            names,
            f"From one capture only, so a model can overfit to that capture: {format_list(names)}.",
            "Add another capture of each, then test on held-out ones: iotctl split --by capture",
        )
    if row_count := measurements["unlabelled_rows"]:
        yield Finding(
            "unlabelled",
            [],
            f"{row_count:,} rows have no label, and were excluded from this audit.",
            "Later stages reject them. Label them: iotctl label --rules FILE",
        )


def _build_score_table(measurements: Json) -> ReportTable:
    """Return a table of the most predictive features in `measurements`, with every shortcut."""
    feature_count = max(MIN_REPORTED_FEATURES, len(measurements["shortcuts"]))
    scores = list(measurements["single_features"].items())[:feature_count]
    scores.append(("(row position)", measurements["row_position"]))
    if measurements["missing_pattern"]:
        scores.append(("(missing values)", measurements["missing_pattern"]))
    majority = _format_percent(measurements["majority_share"])
    return ReportTable(
        f"Predicting the label from one column (majority class: {majority})",
        ["column", "accuracy", "balanced accuracy", "error reduction"],
        [[name, s["accuracy"], s["balanced_accuracy"], s["skill"]] for name, s in scores],
    )


def _format_scores(score: Json) -> str:
    """Format the accuracy and the balanced accuracy of `score` for a message."""
    accuracy, balanced = map(_format_percent, (score["accuracy"], score["balanced_accuracy"]))
    return f"{accuracy} accuracy, {balanced} balanced"


def _format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, with enough decimals not to round it to 0% or 100%."""
    decimals = next((n for n in range(1, 7) if 0 < round(fraction * 100, n) < 100), 0)
    return f"{fraction:.{decimals}%}"
