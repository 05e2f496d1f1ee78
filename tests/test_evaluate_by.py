"""`evaluate --by`: the metrics for each value of a column."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from pytest import approx

from tests.scored import build_detect_output, build_scored_table, to_bytes
from tests.test_evaluate import IN_TEST, assert_metrics_match, compute_expected_metrics


def test_each_value_agrees_with_scikit_learn(run):
    frame, recipe = build_scored_table()
    frame = frame.with_columns(site=pl.Series([10, 2, None] * 1000))
    by = run("evaluate", "--by", "site", "--json", stdin=to_bytes(frame, recipe)).json["by"]
    assert list(by["values"]) == ["2", "10", "(missing)"]
    expected = [
        compute_expected_metrics(frame.filter(IN_TEST, pl.col("site").eq_missing(site)))
        for site in (2, 10, None)
    ]
    for metrics, expected_metrics in zip(by["values"].values(), expected, strict=True):
        assert_metrics_match(metrics, expected_metrics)
    scores = [metrics["macro_f1"] for metrics in expected]
    assert [by[key]["macro_f1"] for key in ("mean", "std", "min", "max", "count")] == approx(
        [np.mean(scores), np.std(scores, ddof=1), min(scores), max(scores), 3]
    )


def test_detect_output_by_capture_in_requirements_and_reports(run, tmp_path):
    start = datetime(2024, 1, 1)
    table = build_detect_output(
        ["benign", "benign", "benign", "mirai", "mirai", "benign", "benign"],
        ["benign", "scan", "benign", "flood", None, "benign", "benign"],
        [0.1, 0.6, 0.2, 0.9, None, 0.1, 0.1],
        capture=["a.pcap"] * 5 + ["quiet.pcap"] * 2,
        timestamp=[start + timedelta(minutes=30 * row) for row in range(7)],
    )
    flags = ["--by", "capture", "--report", tmp_path / "r.md", "--report", tmp_path / "r.parquet"]
    by = run("evaluate", *flags, "--json", stdin=table).json["by"]
    first = by["values"]["a.pcap"]
    assert (first["false_alarms"], first["missed_attacks"]) == (1, 1)
    assert first["false_alarms_per_day"] == approx(24)
    assert first["alarm_rates"] == approx({"benign": 1 / 3, "mirai": 0.5})
    # A capture without attacks has no recall, so it is left out of the mean.
    assert (by["mean"]["attack_recall"], by["count"]["attack_recall"]) == (0.5, 1)
    assert by["mean"]["false_alarm_rate"] == approx(1 / 6)
    assert "quiet.pcap" in (tmp_path / "r.md").read_text()
    assert len(pl.read_parquet(tmp_path / "r.parquet")["by"][0]) == 2
    run("evaluate", *flags, "--require", "by.values.quiet.pcap.false_alarms==0", stdin=table)
    run("evaluate", *flags, "--require", "by.max.false_alarm_rate<0.2", stdin=table, code=3)


@pytest.mark.parametrize(
    ("column", "cause"),
    [("sites", "did you mean site?"), ("x", "limit is 2,000"), ("pair", "cannot name a group")],
)
def test_unusable_column_is_rejected(run, column, cause):
    frame, recipe = build_scored_table(8000)
    table = to_bytes(frame.with_columns(site=1, pair=pl.concat_list("x", "x")), recipe)
    assert cause in run("evaluate", "--by", column, stdin=table, code=1).stderr
