import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from sklearn.impute import KNNImputer
from sklearn.preprocessing import StandardScaler

from iotctl.prepare.impute import impute_rows
from iotctl.table.read import open_file

# Missing rate by column: complete ones, sparse ones, and one with fewer donors than are asked for.
MIXED_MISSING_RATES = [0, 0, 0, 0, 0.05, 0.3, 0.5, 0.95, 0.97, 0.992]


def add_labels(values):
    return pl.DataFrame(values).with_columns(label=pl.lit("a"))


def generate_correlated_values(rng, rows=600):
    return rng.normal(size=(rows, 10)) @ rng.normal(size=(10, 10)) * np.logspace(-3, 6, 10)


def read_last_step(result, tmp_path):
    (path := tmp_path / "table.parquet").write_bytes(result.stdout)
    return open_file(path)[0].recipe.steps[-1]


@pytest.mark.parametrize(
    ("missing_rate", "k"), [(0.01, 5), (0.2, 1), (0.5, 5), (0.9, 8), (MIXED_MISSING_RATES, 5)]
)
def test_values_agree_with_scikit_learn(pipe, missing_rate, k):
    rng = np.random.default_rng(k)
    values = generate_correlated_values(rng) + np.eye(10)[5] * 1e9
    values[rng.random(values.shape) < missing_rate] = np.nan
    frame = pipe(f"impute-knn -k {k}", add_labels(values)).frame

    training = (frame["split"] == "train").to_numpy()
    scale = StandardScaler().fit(values[training]).transform
    expected = KNNImputer(n_neighbors=k).fit(scale(values[training])).transform(scale(values))
    actual = frame[:, :10].to_numpy()
    np.testing.assert_allclose(scale(actual), expected, atol=1e-5)
    assert (actual == values)[~np.isnan(values)].all()


def test_imputation_is_independent_of_the_batch(pipe, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 3, (1500, 6)) / 10  # ties everywhere
    values[rng.random(values.shape) < 0.2] = np.nan
    source = add_labels(values)
    result = pipe("impute-knn", source)
    step, expected = read_last_step(result, tmp_path), result.frame.select(source.columns)
    assert impute_rows(step, source.reverse()).reverse().equals(expected)
    assert pl.concat(impute_rows(step, row) for row in source[:60].iter_slices(1)).equals(
        expected[:60]
    )


def test_null_nan_and_infinity_are_filled_and_text_is_unchanged(pipe):
    source = pl.DataFrame(
        {
            "near": [1.0, 1.0, 1.0, 9.0, 9.0, 9.0],
            "rate": pl.Series([2, 4, np.inf, 6, np.nan, -np.inf], dtype=pl.Float32),
            "count": [1, None, 2, 7, 7, None],
            "void": pl.Series([None] * 6, dtype=pl.Float64),
            "text": ["a", None, "b", "a", "a", "b"],
        }
    )
    result = pipe("impute-knn -k 2 --as-published", source)
    assert result.frame["rate"].is_finite().all()
    assert result.frame["rate"][2] == 3
    assert result.frame["count"].to_list() == [1, 1.5, 2, 7, 7, 7]
    assert result.frame["void"].to_list() == [0] * 6
    assert result.frame["text"].equals(source["text"])
    assert "filled 11 values" in result.stderr
    assert "no donor has a value for void" in result.stderr


def test_complete_table_is_unchanged_and_stores_no_rows(pipe, rows, tmp_path):
    source = rows.drop_nulls()
    result = pipe("impute-knn", source)
    assert result.frame.select(source.columns).equals(source)
    step = read_last_step(result, tmp_path)
    assert list(step.arrays) == ["mean"]
    filled = impute_rows(step, rows)["size"].filter(rows["size"].is_null())
    np.testing.assert_allclose(filled, result.frame.filter(split="train")["size"].mean())


def test_table_with_only_text_features_is_unchanged(pipe, rows):
    source = rows.select("service", "label")
    assert pipe("impute-knn", source).frame.select(source.columns).equals(source)


def test_duplicate_rows_do_not_fill_the_donor_pool(pipe, tmp_path):
    values = np.vstack(
        [np.ones((360, 10)), generate_correlated_values(np.random.default_rng(0), 40)]
    )
    values[-1, 0] = np.nan
    result = pipe("impute-knn --donors 100 --as-published", add_labels(values))
    assert len(read_last_step(result, tmp_path).arrays["donors"]) == 40 + 5


def test_imputation_ignores_labels(pipe, rows):
    relabelled = rows.with_columns(pl.col("label").reverse())
    first, second = (pipe("impute-knn --as-published --donors 99", r) for r in (rows, relabelled))
    assert first.frame["size"].equals(second.frame["size"])


def test_imputer_imports_no_heavy_library():
    code = "import sys, iotctl.prepare.impute; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "scipy", "numba", "pyarrow", "pandas"} & set(loaded)
