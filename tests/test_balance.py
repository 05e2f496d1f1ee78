import numpy as np
import polars as pl
import pytest

from iotctl.prepare import balance, smote


def count_training_rows(result):
    return dict(result.frame.filter(split="train")["label"].value_counts().rows())


def test_only_training_rows_change(pipe, rows):
    split = pipe("split", rows.with_columns(src_ip=pl.lit("10.0.0.1")))
    result = pipe("balance", split)
    real, synthetic = (result.frame.filter(synthetic=flag) for flag in (False, True))
    assert real.drop("synthetic").equals(split.frame[real["row_id"].to_numpy()])
    assert real["row_id"].is_sorted()
    assert real.filter(pl.col("split") != "train").height == (split.frame["split"] != "train").sum()
    markers = synthetic.select("split", "twin", "row_id", "src_ip").unique()
    assert markers.rows() == [("train", False, None, None)]

    params = result.recipe["steps"][-1]["params"]
    assert params["before"] == count_training_rows(split)
    assert params["after"] == count_training_rows(result) == dict.fromkeys(params["before"], 180)
    assert result.frame.height <= rows.height


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--to 150", [150, 150, 150, 150]),
        ("--method under", [113, 113, 1, 113]),
        ("--method under --to 200", [200, 188, 1, 113]),
        ("--method smote", [419, 419, 419, 419]),
        ("--method smote --to 150", [419, 188, 150, 150]),
    ],
)
def test_methods_and_sizes(pipe, rows, flags, expected):
    sizes = count_training_rows(pipe(f"balance {flags}", rows))
    assert [sizes[name] for name in ("benign", "flood", "rare", "scan")] == expected


def test_new_rows_lie_between_neighbours_and_take_the_rest_from_the_nearer(pipe):
    # Two pairs, far apart: with one neighbour, nothing may fall between the pairs.
    source = pl.DataFrame(
        {
            "x": [0.5, 1.5, 100.5, 101.5],
            "same": [0.1, 0.1, 0.7, 0.7],
            "count": [0, 10, 1000, 1010],
            "flag": [True, False, None, None],
            "text": ["a", "a", "b", None],
            "hole": [1.5, None, 1.5, 1.5],
            "label": "rare",
        }
    )
    frame = pipe("balance --as-published --to 204 -k 1", source).frame
    assert frame.select(source.columns).schema == source.schema
    synthetic = frame.filter("synthetic")
    assert synthetic["x"].n_unique() == 200
    for row in synthetic.iter_rows(named=True):
        nearer = source.row(int((source["x"] - row["x"]).abs().arg_min()), named=True)
        assert 0.5 <= row["x"] % 100 <= 1.5
        assert row["count"] == round((row["x"] - 0.5) * 10)
        for name in ("same", "flag", "text", "hole"):
            assert row[name] == nearer[name]


def test_a_class_of_one_row_is_copied(pipe, rows):
    rare = pipe("balance", rows).frame.filter(label="rare", split="train")
    assert (rare.height, rare.select(rows.columns).n_unique()) == (180, 1)


def test_table_with_only_text_features_is_balanced(pipe, rows):
    frame = pipe("balance --method smote", rows.select("service", "label")).frame
    assert set(frame.filter("synthetic", label="scan")["service"]) == {"http", "dns"}


def test_a_large_class_is_grown_block_by_block(pipe, monkeypatch):
    monkeypatch.setattr(smote, "BLOCK_ROWS", 40)
    source = pl.DataFrame({"x": np.linspace(0, 1, 150), "label": "a"})
    synthetic = pipe("balance --as-published --to 1151", source).frame.filter("synthetic")["x"]
    assert synthetic.len() == synthetic.n_unique() == 1001
    assert synthetic.mean() == pytest.approx(0.5, abs=0.05)


def test_the_default_is_bounded_and_a_huge_request_is_refused(pipe, rows, monkeypatch):
    monkeypatch.setattr(balance, "MAX_DEFAULT_ROWS", 400)
    assert set(count_training_rows(pipe("balance --method smote", rows)).values()) == {
        419,
        188,
        113,
        100,
    }
    assert "lower --to" in pipe("balance --to 1000000000", rows, code=1).stderr


def test_balancing_twice_keeps_synthetic_flags(pipe, rows):
    frame = pipe("balance | balance --to 300", rows).frame
    assert frame["synthetic"].equals(frame["row_id"].is_null())


def test_as_published_lets_synthetic_rows_into_the_test_set(pipe, rows):
    assert (
        pipe("balance --as-published | split", rows).frame.filter(split="test")["synthetic"].any()
    )
