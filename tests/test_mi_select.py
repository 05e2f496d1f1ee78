import io
from contextlib import redirect_stderr

import numpy as np
import polars as pl
import pytest
from scipy.stats import entropy, spearmanr
from sklearn.feature_selection import mutual_info_classif

from iotctl.cli import main


def get_scores(result):
    return result.recipe["steps"][-1]["params"]["scores"]


def build_graded_features(rows=3000):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, rows, p=[0.6, 0.3, 0.1])
    values = np.exp(rng.normal(size=(rows, 12)) + labels[:, None] * np.linspace(0.3, 4, 12))
    values[:, ::3] = values[:, ::3].round()
    return pl.DataFrame(values).with_columns(label=labels)


def test_default_keeps_informative_features_and_context(pipe, rows):
    result = pipe("mi-select", rows.with_columns(src_port=1))
    assert result.recipe["features"] == ["rate", "size", "service", "packets"]
    assert {"src_port", "label"} <= set(result.frame.columns)
    assert "noise" not in result.frame.columns


@pytest.mark.parametrize(
    ("flags", "kept"), [("--top 2", 2), ("--top 99", 7), ("--top 6 --threshold 0.55", 3)]
)
def test_top_and_threshold(pipe, rows, flags, kept):
    result = pipe(f"mi-select {flags}", rows)
    best = sorted(get_scores(result), key=get_scores(result).get, reverse=True)
    assert set(result.recipe["features"]) == set(best[:kept])


def test_scores_follow_scikit_learns(pipe):
    source = build_graded_features()
    expected = mutual_info_classif(source.drop("label").to_numpy(), source["label"], random_state=0)
    binned, knn = (
        [get_scores(result)[name] for name in source.columns[:-1]]
        for flags in ("", "--estimator knn")
        for result in [pipe(f"mi-select --as-published {flags}", source)]
    )
    np.testing.assert_allclose(knn, expected, atol=1e-8)
    np.testing.assert_allclose(binned, expected, atol=0.03)
    assert spearmanr(binned, expected).statistic > 0.95


@pytest.mark.parametrize("estimator", ["bins", "knn"])
def test_scores_lie_between_zero_and_label_entropy(pipe, estimator):
    rng = np.random.default_rng(0)
    labels = rng.choice(2, 2000, p=[0.7, 0.3])
    source = pl.DataFrame(
        {
            "constant": np.ones(2000),
            "void": np.full(2000, np.nan),
            "unique_text": [f"query-{n}" for n in rng.permutation(2000)],
            "unique_number": rng.permutation(2000),
            "copy": labels,
            "text_copy": labels.astype(str),
            "flag_copy": labels == 1,
            "missing_copy": np.where(labels, np.inf, rng.normal(size=2000)),
            "label": labels,
        }
    )
    features = " ".join(f"--feature {name}" for name in source.columns[:-1])
    line = f"import {features} | mi-select --as-published --estimator {estimator}"
    scores = get_scores(pipe(line, source))
    assert scores["constant"] == scores["void"] == scores["unique_text"] == 0
    assert scores["unique_number"] < 0.02
    label_entropy = entropy(np.bincount(labels))
    for name in ("copy", "text_copy", "flag_copy", "missing_copy"):
        assert label_entropy - 0.01 < scores[name] <= label_entropy


def test_text_with_many_values_gains_nothing_by_chance(pipe, rows):
    ids = pl.Series(f"host-{n}" for n in np.random.default_rng(0).integers(300, size=rows.height))
    assert get_scores(pipe("mi-select", rows.with_columns(session=ids)))["session"] < 0.05


def test_when_nothing_passes_the_best_score_is_given(pipe, rows):
    best = max(get_scores(pipe("mi-select", rows)).values())
    assert f"best is rate with {best:.4f}" in pipe("mi-select --threshold 2", rows, code=1).stderr


def test_one_class_is_refused(pipe, rows):
    assert "every training row is scan" in pipe("mi-select", rows.filter(label="scan"), 1).stderr


def test_a_terminal_gets_a_ranked_chart(rows, tmp_path):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    rows.write_parquet(path := str(tmp_path / "rows.parquet"))
    with redirect_stderr(Terminal()) as screen:
        assert main.run_command_line(["mi-select", path, "-o", f"{path}.selected"]) == 0
    lines = screen.getvalue().splitlines()
    bars = [line.count("█") for line in lines if "█" in line]
    assert len(bars) == 4
    assert bars == sorted(bars, reverse=True)
    assert any("noise" in line and "dropped" in line for line in lines)
