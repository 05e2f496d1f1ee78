import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iotctl
from tests.conftest import rewrite_rows

SPLIT_ORDER = {"train": 0, "valid": 1, "test": 2}


def build_flows(*captures):
    """Shuffled rows from (label, size) pairs, each a capture of its own."""
    rng = np.random.default_rng(0)
    names = [(label, f"{i}.pcap") for i, (label, size) in enumerate(captures) for _ in range(size)]
    frame = pl.DataFrame(names, ["label", "capture"], orient="row")
    times = pl.Series(rng.permutation(frame.height)).cast(pl.Datetime("us", "UTC"))
    return frame.with_columns(timestamp=times, x=rng.random(frame.height))


def count_split_rows(frame, label):
    splits = frame.filter(label=label)["split"]
    return [(splits == name).sum() for name in SPLIT_ORDER]


def test_the_default_is_time_order_within_each_class_and_capture(pipe):
    source = build_flows(("benign", 300), ("benign", 100), ("scan", 50))
    result = pipe("split", source)
    assert result.frame.select(source.columns).equals(source)
    assert result.recipe["steps"][-1]["params"]["by"] == "time"
    for capture in result.frame.sort("timestamp").partition_by("capture"):
        split_indices = capture["split"].replace_strict(SPLIT_ORDER).to_list()
        tenth = capture.height // 10
        assert split_indices == [0] * 8 * tenth + [1] * tenth + [2] * tenth


def test_rounding_carries_over_between_small_captures(pipe):
    frame = pipe("split", build_flows(*[("scan", 1)] * 30, *[("benign", 3)] * 20)).frame
    assert count_split_rows(frame, "scan") == [24, 3, 3]
    assert count_split_rows(frame, "benign") == [48, 6, 6]


@pytest.mark.parametrize("by", ["time", "random", "twins"])
def test_small_classes_train_first_then_test_and_are_named(pipe, by):
    result = pipe(
        f"split --by {by}", build_flows(("one", 1), ("two", 2), ("three", 3), ("many", 40))
    )
    counts = [count_split_rows(result.frame, label) for label in ("one", "two", "three", "many")]
    assert counts == [[1, 0, 0], [1, 0, 1], [1, 1, 1], [32, 4, 4]]
    assert "no valid rows of one, two" in result.stderr
    assert "no test rows of one" in result.stderr


def test_rows_without_times_are_split_randomly(pipe):
    source = build_flows(("benign", 200)).with_columns(
        pl.when(pl.int_range(200) < 100).then("timestamp").alias("timestamp")
    )
    first, second = (pipe(f"split --seed {seed}", source).frame for seed in (0, 1))
    assert first[:100].equals(second[:100])
    assert not first[100:].equals(second[100:])
    assert count_split_rows(first[100:], "benign") == [80, 10, 10]


@pytest.mark.parametrize("ratios", ["60/20/20", "0.6,0.2,0.2", "3:1:1", "'60% 20% 20%'"])
def test_ratio_formats_are_parsed(pipe, ratios):
    assert count_split_rows(
        pipe(f"split --ratios {ratios}", build_flows(("a", 100))).frame, "a"
    ) == [60, 20, 20]


@pytest.mark.parametrize("seed", range(4))
def test_split_by_capture_keeps_captures_together(pipe, seed):
    source = build_flows(
        *[("benign", 20)] * 10, ("scan", 500), ("scan", 9), ("scan", 70), ("lone", 30)
    )
    mixed = source.filter(pl.col("label") != "benign").gather_every(5)
    source = pl.concat([source, mixed.with_columns(label=pl.lit("benign"))])
    frame = pipe(f"split --by capture --seed {seed}", source).frame
    assert frame.n_unique(["capture", "split"]) == frame["capture"].n_unique()
    assert count_split_rows(frame, "lone") == [30, 0, 0]
    assert count_split_rows(frame, "scan")[0] == 500
    assert all(count_split_rows(frame, "scan") + count_split_rows(frame, "benign"))


def test_any_column_can_group_rows(pipe):
    source = build_flows(("a", 400)).with_columns(src_port=pl.int_range(400) % 40)
    frame = pipe("split --by src_port", source).frame
    assert frame.n_unique(["src_port", "split"]) == 40
    assert count_split_rows(frame, "a") == [320, 40, 40]


def test_twins_are_marked_or_kept_together(pipe):
    rng = np.random.default_rng(0)
    x = rng.choice([0.0, -0.0, np.nan, np.inf, 1.5], 600)
    source = pl.DataFrame({"x": x, "n": rng.geometric(0.02, 600), "label": ["a", "b"] * 300})
    frame = pipe("split", source).frame
    keys = [(x if np.isfinite(x) else None, n) for x, n in frame.select("x", "n").rows()]
    trained = {key for key, split in zip(keys, frame["split"], strict=True) if split == "train"}
    expected = [
        s != "train" and key in trained for key, s in zip(keys, frame["split"], strict=True)
    ]
    assert frame["twin"].to_list() == expected
    assert 0 < sum(expected) < 120

    grouped = pipe("split --by twins", source).frame
    assert not grouped["twin"].any()
    assert 50 <= (grouped["split"] == "test").sum() <= 70


@pytest.mark.parametrize("by", ["time", "random", "capture", "twins"])
def test_folds_test_every_row_once(pipe, by):
    source = build_flows(*[("benign", 12)] * 10, *[("scan", 2)] * 10, ("rare", 1), ("rare", 1))
    folds = [pipe(f"split --by {by} --folds 5 --fold {k}", source).frame for k in range(1, 6)]
    tested = pl.concat(fold.filter(split="test") for fold in folds)
    assert sorted(tested["row_id"]) == list(range(source.height))
    for fold in folds:
        assert count_split_rows(fold, "scan") == [14, 2, 4]
        assert count_split_rows(fold, "rare")[0] >= 1


def test_a_held_out_class_is_only_tested(pipe, rows):
    result = pipe("split --hold-out SCAN", rows)
    assert count_split_rows(result.frame, "scan") == [0, 0, rows.filter(label="scan").height]
    assert all(count_split_rows(result.frame, "flood"))
    assert result.recipe["steps"][-1]["params"]["hold_out"] == ["scan"]


def test_predefined_test_set_is_the_only_test_set(pipe, rows, tmp_path):
    test_rows = pl.concat([rows[600:], rows[:1]])
    test_rows.write_parquet(path := tmp_path / "test.parquet")
    result = pipe(f"split --test {path} --hold-out scan", rows[:600])
    frame = result.frame
    assert frame.filter(split="test").select(rows.columns).equals(test_rows)
    assert frame["row_id"].is_unique().all()
    assert frame["twin"].arg_true().to_list() == [frame.height - 1]
    assert count_split_rows(frame, "flood")[1] == round(rows[:600].filter(label="flood").height / 9)
    assert f"{rows[:600].filter(label='scan').height} rows outside the test file" in result.stderr

    test_rows.drop("rate").write_parquet(path)
    assert "lacks the features rate" in pipe(f"split --test {path}", rows, code=1).stderr


def test_a_data_set_file_is_regrouped_and_filtered_like_the_training_rows(pipe, rows, tmp_path):
    rows[600:].write_csv(path := tmp_path / "test.csv")
    frame = pipe(f"label --binary | filter-tcp | split --test {path}", rows[:600]).frame
    expected = pipe("label --binary | filter-tcp", rows[600:]).frame
    assert frame.filter(split="test").select(rows.columns).equals(expected.select(rows.columns))


def test_splitting_again_replaces_the_split_until_something_is_learned(pipe, rows):
    again = pipe("split --ratios 1/1/1 | split --seed 3", rows)
    assert again.frame.equals(pipe("split --seed 3", rows).frame)
    assert "run split before mi-select" in pipe("mi-select | split", rows, code=1).stderr


def test_the_first_learning_stage_splits_as_a_bare_split_does(pipe, rows):
    assert pipe("mi-select", rows).stdout == pipe("split | mi-select", rows).stdout


def test_a_split_column_from_elsewhere_is_kept_and_checked(pipe, rows):
    source = rows.with_columns(split=pl.Series(["train", "train", "test"] * 300))
    source = pl.concat([source, source[:1].with_columns(split=pl.lit("test"))])
    frame = pipe("mi-select", source).frame
    assert frame["split"].equals(source["split"])
    assert frame["twin"].arg_true().to_list() == [900]
    invalid = rewrite_rows(
        pipe("import", source), lambda f: f.with_columns(split=pl.lit("holdout"))
    )
    assert "column split holds 'holdout'" in pipe("mi-select", invalid, code=1).stderr


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--ratios 80/20", 2, "three numbers"),
        ("--ratios 0/50/50", 2, "positive training ratio"),
        ("--ratios nan/1/1", 2, "positive training ratio"),
        ("--folds 5", 2, "go together"),
        ("--folds 5 --fold 0", 2, "from 1 to 5"),
        ("--by label", 2, "cannot split by label"),
        ("--by time", 1, "no times"),
        ("--by device", 1, "no column device"),
        ("--by constant", 1, "only training rows"),
        ("--hold-out worm", 1, "worm: there is no such class"),
    ],
)
def test_invalid_options_are_rejected(pipe, rows, flags, code, message):
    assert message in pipe(f"split {flags}", rows, code=code).stderr


def test_unlabelled_rows_are_refused(pipe, rows):
    source = rows.with_columns(pl.col("label").replace("rare", None))
    assert "2 of 900 rows have no label" in pipe("split", source, code=1).stderr


@pytest.mark.parametrize(
    "stage", ["impute-knn", "mi-select", "mi-select --estimator knn", "balance"]
)
def test_only_training_rows_are_learned_from(pipe, rows, stage):
    def perturb_held_out(frame):
        held = pl.col("split") != "train"
        return frame.with_columns(
            label=pl.when(held).then(pl.lit("other")).otherwise("label"),
            rate=pl.when(held).then(-1e6).otherwise("rate"),
            packets=pl.when(~held).then("packets"),
        )

    line = f"impute-knn | {stage}"
    split = pipe("split", rows)
    original, perturbed = pipe(line, split), pipe(line, rewrite_rows(split, perturb_held_out))
    assert original.recipe == perturbed.recipe  # a step's id covers its arrays
    assert (
        original.frame.filter(split="train").rows() == perturbed.frame.filter(split="train").rows()
    )


@pytest.mark.parametrize("stage", ["impute-knn", "mi-select", "balance"])
def test_as_published_adds_no_split_and_marks_every_later_step(pipe, rows, stage):
    published = pipe(f"{stage} --as-published", rows)
    assert "split" not in published.frame.columns
    steps = pipe("split", published).recipe["steps"]
    assert [step["leaked"] for step in steps] == [False, True, True]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    captures=st.lists(
        st.tuples(st.sampled_from("abc"), st.integers(1, 40)), min_size=1, max_size=8
    ),
    ratios=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9)),
    by=st.sampled_from(["time", "random"]),
    seed=st.integers(0, 99),
)
def test_split_keeps_rows_and_meets_the_ratios_of_each_class(captures, ratios, by, seed):
    source = build_flows(*captures)
    frame = iotctl.split_rows(source, by=by, ratios=ratios, seed=seed).to_polars()
    assert frame.select(source.columns).equals(source)
    for label in set(source["label"]):
        train, valid, test = count_split_rows(frame, label)
        total = train + valid + test
        assert train >= 1
        assert (test >= 1, valid >= 1 or total - test < 2) == (total >= 2, True)
        assert abs(test - total * ratios[2] / sum(ratios)) <= 1
        assert abs(valid - (total - test) * ratios[1] / sum(ratios[:2])) <= 1


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    captures=st.lists(
        st.tuples(st.sampled_from("ab"), st.integers(1, 20)), min_size=3, max_size=12
    ),
    seed=st.integers(0, 99),
)
def test_grouped_split_never_divides_a_group(captures, seed):
    frame = iotctl.split_rows(build_flows(*captures), by="capture", seed=seed).to_polars()
    assert frame.n_unique(["capture", "split"]) == len(captures)
    assert set(frame.filter(split="train")["label"]) == set(frame["label"])
