"""The findings and measurements of `audit`."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from pytest import approx

from iotctl.evaluation.audit.shortcuts import fit_intervals
from iotctl.table.recipe import Recipe
from iotctl.table.steps.datasets import IMPORT_STEP
from tests.conftest import make_rows, rewrite_rows
from tests.scored import to_bytes


def build_clean_rows(row_count=3000, classes=("benign", "flood", "scan"), seed=0):
    """Return rows without findings: a weak feature, noise, and no duplicates."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(len(classes), size=row_count)
    return pl.DataFrame(
        {
            "weak": rng.normal(codes, 1.5),
            "noise": rng.normal(size=row_count),
            "label": np.array(classes)[codes],
        }
    )


def build_recordings(row_count, seed=0):
    """Return rows and their recording numbers, modelled on CICIoT2023.

    Each of 34 recordings has one narrow interval of IAT; the last six have two distant ones.
    """
    rng = np.random.default_rng(seed)
    weights = np.where(np.arange(34) < 20, 12.0, 1.0)
    recording = rng.choice(34, row_count, p=weights / weights.sum())
    values = 8.3e7 + rng.permutation(34)[recording] * 3.0 + rng.random(row_count)
    extremes = np.where(
        rng.random(row_count) < 0.5, rng.random(row_count) / 100, 1.665e8 + recording
    )
    frame = build_clean_rows(row_count).with_columns(IAT=np.where(recording < 28, values, extremes))
    return frame, recording


def to_feature_table(frame):
    """Declare all columns of `frame` as features, so that role inference excludes no leak."""
    return to_bytes(frame, Recipe(tuple(frame.drop("label").columns)).add_step(IMPORT_STEP, {}))


@pytest.fixture
def audit(run):
    """Return a function that audits a table and returns the `--json` content."""
    return lambda table, *flags: run("audit", "--json", *flags, stdin=table).json


def test_clean_table_has_no_findings(audit):
    assert audit(build_clean_rows())["findings"] == []


@pytest.mark.parametrize(("row_count", "classes"), [(6000, 34), (6000, 8), (6000, 2), (60_000, 34)])
def test_time_like_feature_is_found_for_any_class_grouping(audit, row_count, classes):
    frame, recording = build_recordings(row_count)
    metrics = audit(frame.with_columns(label=recording % classes))
    assert metrics["shortcuts"] == ["IAT"]
    assert metrics["findings"][0]["advice"].endswith("iotctl import --context IAT")


def test_shortcuts_are_found_in_text_and_for_rare_classes(audit):
    frame = build_clean_rows(4000, ["flood"] * 99 + ["benign"]).with_columns(
        pl.format("tool {}", "label").alias("user agent"),
        pl.int_range(pl.len()).shuffle(0).cast(pl.String).alias("unique text"),
        ttl=pl.when(pl.col("label") == "benign").then(64).otherwise(255),
    )
    metrics = audit(to_feature_table(frame.drop("weak")))
    assert metrics["shortcuts"] == ["user agent", "ttl"]
    assert metrics["findings"][0]["advice"].endswith("--context 'user agent'")


def test_duplicate_rows_do_not_make_noise_a_shortcut(audit):
    duplicated = pl.concat([build_clean_rows(300)] * 20).sample(fraction=1, shuffle=True, seed=0)
    assert audit(duplicated)["shortcuts"] == []


def test_row_order_and_missing_values_are_checked(audit):
    assert audit(build_clean_rows().sort("label"))["counts"]["row_order"] == 1
    with_missing = build_clean_rows().with_columns(
        noise=pl.when(pl.col("label") == "scan").then(float("inf")).otherwise("noise")
    )
    metrics = audit(with_missing)
    assert metrics["missing_by_class"] == {"noise": ["scan"]}
    assert [finding["kind"] for finding in metrics["findings"]] == ["missingness"]


def test_joint_missingness_pattern_is_found(audit):
    is_even, attack = pl.int_range(pl.len()) % 2 == 0, pl.col("label") == "flood"
    frame = build_clean_rows(classes=["benign", "flood"]).with_columns(
        weak=pl.when(is_even).then("weak"), noise=pl.when(is_even == attack).then("noise")
    )
    metrics = audit(frame)
    assert (metrics["missing_pattern"]["accuracy"], metrics["counts"]["missingness"]) == (1, 1)


def test_shortcut_search_ignores_test_rows(run, audit):
    split = run("split", stdin=build_clean_rows())
    in_test = pl.col("split") == "test"
    modified = rewrite_rows(
        split,
        lambda rows: rows.with_columns(
            label=pl.when(in_test).then(pl.lit("a new class")).otherwise("label"),
            noise=pl.when(in_test).then(99.0).otherwise("noise"),
        ),
    )
    for key in ("single_features", "row_position"):
        assert audit(modified)[key] == audit(split)[key]


def test_duplicate_counts_match_group_by(run, audit):
    frame = build_clean_rows().with_columns(pl.col("weak").round(1), pl.col("noise").round(1))
    metrics = audit(frame)
    groups = frame.group_by("weak", "noise").agg(
        rows=pl.len(), best=pl.col("label").unique_counts().max()
    )
    assert metrics["duplicate_rows"] == frame.height - groups.height
    assert metrics["most_copies"] == groups["rows"].max()
    assert (
        metrics["conflicting_rows"] == groups.filter(pl.col("best") < pl.col("rows"))["rows"].sum()
    )
    assert metrics["accuracy_ceiling"] == approx(groups["best"].sum() / frame.height)
    parts = run("split", stdin=frame).frame.partition_by("split", as_dict=True)
    twins = parts["test",].join(parts["train",], on=["weak", "noise"], how="semi")
    assert metrics["twin_rows"] == twins.height > 0


def test_constant_features_small_classes_and_single_captures_are_reported(audit):
    frame = make_rows(70_000).with_columns(
        empty=pl.lit(None, pl.Float64),
        varies_late=pl.int_range(pl.len()) == 69_999,
        capture=pl.when(pl.col("label") == "scan").then(2).otherwise(pl.int_range(pl.len()) % 2),
    )
    metrics = audit(frame)
    assert metrics["constant_columns"] == ["constant", "empty"]
    assert list(metrics["small_classes"]) == ["rare"]
    assert metrics["single_capture_classes"] == ["scan"]
    assert all(" --" in finding["advice"] for finding in metrics["findings"])


def test_output_is_not_split(run, pipe, rows):
    assert "split" not in run("audit", stdin=rows).frame.columns
    audited, direct = pipe("audit | split --seed 3", rows), pipe("split --seed 3", rows)
    assert audited.frame.equals(direct.frame)


def test_synthetic_rows_are_excluded(pipe, rows):
    assert pipe("balance --method smote | audit --json", rows).json["rows"] == rows.height


def test_requirement_on_findings_exits_three(run, tmp_path):
    frame = build_clean_rows().with_columns(leak=pl.col("label").str.len_chars())
    reports = [f"--report={tmp_path}/r.{end}" for end in ("parquet", "html", "md", "tex")]
    run("audit", "--require", "counts.shortcut==0", *reports, stdin=build_clean_rows())
    assert pl.read_parquet(tmp_path / "r.parquet").height == 0
    run("audit", "--require", "counts.shortcut==0", *reports, stdin=to_feature_table(frame), code=3)
    assert pl.read_parquet(tmp_path / "r.parquet")["subjects"].to_list() == [["leak"]]


@pytest.mark.parametrize("labels", [["a"], ["a", "b"], ["a"] * 50, ["a", None] * 30])
def test_tiny_and_single_class_tables_report_skipped_search(run, labels):
    frame = pl.DataFrame({"x": range(len(labels)), "label": labels})
    assert "shortcut search was skipped" in run("audit", stdin=to_feature_table(frame)).stderr


def test_unusual_names_and_values_are_searched(audit):
    attack = pl.col("label") == "flood"
    leaks = {
        "^a.*$": attack,
        "count": pl.when(attack).then(pl.lit("x")),
        "huge": pl.when(attack).then(1.7e308).otherwise(1.6e308),
        "unsigned": attack.cast(pl.UInt64) * 2**63,
    }
    empty = {"no text": pl.lit(None, pl.String), "no number": pl.lit(float("nan"))}
    metrics = audit(
        to_feature_table(build_clean_rows(400, ["benign", "flood"]).with_columns(**leaks, **empty))
    )
    assert (metrics["shortcuts"], metrics["constant_columns"]) == (list(leaks), list(empty))


def test_fit_intervals_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    for max_intervals in (1, 2, 3, 4) * 3:
        gains = rng.random((3, 6))
        allowed = [
            g for g in product(range(3), repeat=6) if np.count_nonzero(np.diff(g)) < max_intervals
        ]
        assert tuple(fit_intervals(gains, max_intervals)) == max(
            allowed, key=lambda g: gains[g, range(6)].sum()
        )
