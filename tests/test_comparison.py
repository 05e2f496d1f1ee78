"""Comparisons of models: grouping, tasks, paired tests, calibration, cost and provenance."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, f1_score

import iotctl
from iotctl.errors import UsageError
from iotctl.table.table import Table
from tests.scored import CLASSES, build_detect_output, build_scored_table, to_bytes

IN_TEST = pl.col("split") == "test"


def split_table(row_count=1500, data_seed=0, classes=CLASSES, **options):
    """Return a split table without input hashes. Its labels do not depend on `data_seed`."""
    labels = np.resize(classes, row_count)
    values = np.random.default_rng(data_seed).normal(size=row_count)
    frame = pl.DataFrame({"x": values, "label": labels, "host": np.arange(row_count) // 30})
    return iotctl.split_rows(frame, **{"ratios": "40/10/50", **options})


def add_model(table, name, signal, seed=0):
    """Return `table` with a model whose accuracy rises with `signal`, and its test rows."""
    labels = table.to_polars()["label"].to_numpy()
    classes = sorted(set(labels))
    rng = np.random.default_rng([seed, *name.encode()])
    weights = np.exp(rng.normal(size=(len(labels), len(classes))))
    weights *= np.exp(np.reshape(signal, (-1, 1)) * (labels[:, None] == np.array(classes)))
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    table = iotctl.add_predictions(table, name, probabilities, classes, seed=seed)
    return table, table.to_polars().filter(IN_TEST)


def compute_macro_f1(rows):
    return f1_score(rows["label"], rows["prediction"], average="macro")


def find_correct_rows(rows):
    return (rows["label"] == rows["prediction"]).to_numpy()


@pytest.fixture(scope="module")
def seeded():
    """Return a table with five seeds of two models, and each model's scored rows by seed."""
    table, rows = split_table(), {"weak": [], "strong": []}
    for name, signal in [("weak", 1.5), ("strong", 2)]:
        for seed in range(5):
            table, scored = add_model(table, name, signal + 0.2 * seed, seed)
            rows[name].append(scored)
    return table, rows


def test_five_seeds_of_two_models_in_one_table(seeded):
    table, rows = seeded
    experiments = iotctl.evaluate_model(table).metrics["experiments"]
    assert list(experiments) == ["weak", "strong"]
    for name, summary in experiments.items():
        scores = [compute_macro_f1(frame) for frame in rows[name]]
        assert summary["seeds"] == [0, 1, 2, 3, 4]
        assert summary["mean"]["macro_f1"] == approx(np.mean(scores))
        assert summary["std"]["macro_f1"] == approx(np.std(scores, ddof=1))
        scan = [f1_score(f["label"] == "scan", f["prediction"] == "scan") for f in rows[name]]
        by_class = summary["per_class"]["scan"]
        assert [by_class["mean"]["f1"], by_class["std"]["f1"]] == approx(
            [np.mean(scan), np.std(scan, ddof=1)]
        )


def test_every_model_of_every_table_is_compared():
    tables = [Table.from_frame(*build_scored_table(600, k, models="ab", fold=k)) for k in (1, 2, 3)]
    result = iotctl.evaluate_model(tables, require="differences.b.macro_f1.difference>0")
    assert {name: e["runs"] for name, e in result.metrics["experiments"].items()} == {
        "a": 3,
        "b": 3,
    }
    assert [(group["model"], group["runs"]) for group in result.metrics["groups"]] == [("b", 3)]
    assert result.table.row_count == 3


def test_model_that_two_tables_share_counts_once():
    shared, _ = add_model(split_table(), "a", 1)
    metrics = iotctl.evaluate_model([shared, add_model(shared, "b", 2)[0]]).metrics
    assert {name: e["runs"] for name, e in metrics["experiments"].items()} == {"a": 1, "b": 1}


@pytest.mark.parametrize(("data_seeds", "expected"), [((0, 0), [2]), ((0, 1), [1, 1])])
def test_tables_without_hashes_are_grouped_only_if_their_rows_agree(data_seeds, expected):
    tables = [
        add_model(split_table(data_seed=data_seed), "a", 2, seed)[0]
        for seed, data_seed in enumerate(data_seeds)
    ]
    metrics = iotctl.evaluate_model(tables).metrics
    assert [group["runs"] for group in metrics["groups"]] == expected
    assert len(metrics["tasks"]) == len(expected)


def test_files_of_equal_length_are_grouped_only_if_their_hashes_agree(tmp_path):
    tables = []
    for seed, (name, data_seed) in enumerate([("a", 0), ("renamed", 0), ("unrelated", 1)]):
        frame = split_table(300, data_seed).to_polars().select("x", "label")
        frame.write_csv(path := tmp_path / f"{name}.csv")
        table = iotctl.split_rows(iotctl.import_dataset(path), seed=seed)
        tables.append(add_model(table, "m", 2, seed)[0])
    metrics = iotctl.evaluate_model(tables).metrics
    assert [group["runs"] for group in metrics["groups"]] == [2, 1]
    assert [task["dataset"] for task in metrics["tasks"]] == ["a.csv", "unrelated.csv"]


def test_imputed_folds_without_hashes_are_grouped():
    tables = []
    for data_seed, fold in [(0, 1), (0, 2), (1, 3)]:
        frame = split_table(300, data_seed).to_polars()
        frame = frame.select("label", "x", y=pl.when(pl.col("x") < 1).then(pl.col("x") ** 2))
        table = iotctl.impute_missing(iotctl.split_rows(frame, folds=3, fold=fold))
        tables.append(add_model(table, "a", 2)[0])
    assert [group["runs"] for group in iotctl.evaluate_model(tables).metrics["groups"]] == [2, 1]


def test_test_sets_of_one_model_are_not_averaged(run, tmp_path):
    labels = ["benign", "scan"] * 5
    paths = [tmp_path / f"site-{index}.parquet" for index in range(3)]
    for index, path in enumerate(paths):
        path.write_bytes(build_detect_output(labels, labels, [0.5] * 10, x=[index] * 10))
    metrics = run("evaluate", *paths, "--json").json
    assert [group["runs"] for group in metrics["groups"]] == [1, 1, 1]
    assert len(metrics["tasks"]) == 3


def test_other_classes_get_their_own_table(tmp_path):
    tables = [
        add_model(split_table(), "first", 2)[0],
        add_model(split_table(classes=["benign", "attack"]), "binary", 2)[0],
        add_model(split_table(), "second", 2)[0],
    ]
    metrics = iotctl.evaluate_model(tables, report=tmp_path / "r.md").metrics
    assert [task["experiments"] for task in metrics["tasks"]] == [["first", "second"], ["binary"]]
    assert list(metrics["differences"]) == ["second"]
    sections = [s for s in (tmp_path / "r.md").read_text().split("## ") if "| accuracy |" in s]
    assert ["3 classes" in s.splitlines()[0] for s in sections] == [True, False]
    assert ["| binary |" in section for section in sections] == [False, True]


def test_paired_test_agrees_with_scipy():
    table, first = add_model(split_table(), "a", 1.5)
    table, second = add_model(table, "b", 1.65)
    test = iotctl.evaluate_model(table).metrics["differences"]["b"]
    first_correct, second_correct = find_correct_rows(first), find_correct_rows(second)
    wins, losses = (second_correct & ~first_correct).sum(), (first_correct & ~second_correct).sum()
    assert test["mcnemar"] == approx(
        {
            "only_model": wins,
            "only_reference": losses,
            "p_value": stats.binomtest(wins, wins + losses).pvalue,
        }
    )
    expected = stats.ttest_rel(second_correct * 1.0, first_correct * 1.0)
    assert test["accuracy"]["p_value"] == approx(expected.pvalue, abs=0.05)

    def subtract_macro_f1(actual, *predictions, axis):
        scores = [
            np.mean(
                [
                    2
                    * ((actual == c) & (p == c)).sum(axis)
                    / ((actual == c) * 1 + (p == c)).sum(axis)
                    for c in range(len(CLASSES))
                ],
                axis=0,
            )
            for p in predictions
        ]
        return scores[1] - scores[0]

    columns = (first["label"], first["prediction"], second["prediction"])
    codes = [np.searchsorted(CLASSES, column.to_list()) for column in columns]
    low, high = stats.bootstrap(
        codes, subtract_macro_f1, paired=True, n_resamples=2000, method="percentile", rng=0
    ).confidence_interval
    result = test["macro_f1"]
    assert result["difference"] == approx(compute_macro_f1(second) - compute_macro_f1(first))
    assert [result["low"], result["high"]] == approx([low, high], abs=(high - low) / 12)


def test_interval_of_difference_includes_variation_over_seeds(seeded):
    table, rows = seeded
    result = iotctl.evaluate_model(table, reference="strong").metrics["differences"]["weak"]
    accuracies = [[find_correct_rows(frame).mean() for frame in rows[name]] for name in rows]
    low, high = stats.ttest_ind(*accuracies, equal_var=False).confidence_interval()
    assert result["reference"] == "strong" and result["mcnemar"] is None
    assert result["accuracy"]["difference"] == approx((low + high) / 2)
    assert 1 < (result["accuracy"]["high"] - result["accuracy"]["low"]) / (high - low) < 1.4


def test_equal_models_do_not_differ():
    table, _ = add_model(add_model(split_table(), "a", 50)[0], "b", 50)
    test = iotctl.evaluate_model(table).metrics["differences"]["b"]
    assert test["macro_f1"] == {"difference": 0, "low": 0, "high": 0, "p_value": 1}
    assert test["mcnemar"]["p_value"] == 1


def test_intervals_resample_the_groups_of_the_split():
    table = split_table(3000, by="host")
    host_signals = np.random.default_rng(0).choice([0, 6], 100)
    table, first = add_model(table, "a", 1.5)
    table, rows = add_model(table, "b", host_signals.repeat(30))
    metrics = iotctl.evaluate_model(table).metrics
    test = metrics["differences"]["b"]
    assert metrics["resampled_by"] == "host" and test["mcnemar"] is None
    by_host, first_by_host = (find_correct_rows(r).reshape(-1, 30).mean(1) for r in (rows, first))
    for interval, values in [
        (metrics["intervals"]["accuracy"], by_host),
        (test["accuracy"], by_host - first_by_host),
    ]:
        low, high = stats.bootstrap(
            [values], np.mean, method="percentile", rng=0
        ).confidence_interval
        assert [interval["low"], interval["high"]] == approx([low, high], abs=(high - low) / 10)
    area = metrics["intervals"]["roc_auc"]
    assert area["low"] + 0.03 < metrics["roc_auc"] < area["high"] - 0.03


@pytest.mark.parametrize("classes", [CLASSES, CLASSES[:2]])
def test_calibration_agrees_with_scikit_learn(classes):
    table, rows = add_model(split_table(classes=classes), "a", 1)
    metrics = iotctl.evaluate_model(table).metrics
    is_attack, scores = (rows["label"] != "benign").to_numpy(), rows["score"].to_numpy()
    probabilities = rows.select(f"p.a.{name}" for name in classes).to_numpy().astype(float)
    assert metrics["brier"] == approx(brier_score_loss(is_attack, scores), rel=1e-5)
    assert metrics["multiclass_brier"] == approx(
        brier_score_loss(rows["label"], probabilities / probabilities.sum(1, keepdims=True)),
        rel=1e-5,
    )
    is_top_correct = np.array(classes)[probabilities.argmax(1)] == rows["label"].to_numpy()
    for key, outcomes, predicted in [
        ("multiclass_ece", is_top_correct, probabilities.max(1)),
        ("ece", is_attack, scores),
    ]:
        frequencies, means = calibration_curve(outcomes, predicted, n_bins=10)
        counts = np.histogram(predicted, 10, (0, 1))[0]
        expected = np.average(np.abs(frequencies - means), weights=counts[counts > 0])
        assert metrics[key] == approx(expected, rel=1e-5)
    assert [entry["frequency"] for entry in metrics["reliability"]] == approx(frequencies)
    assert [entry["probability"] for entry in metrics["reliability"]] == approx(means)


def test_scores_that_are_not_probabilities_have_no_calibration(run):
    frame = pl.DataFrame({"label": ["benign", "dos"], "prediction": "dos", "score": [-2.0, 7.0]})
    metrics = run("evaluate", "--json", stdin=frame).json
    assert (metrics["roc_auc"], metrics["brier"], metrics["ece"]) == (1, None, None)


def test_reports_give_grid_cost_and_provenance(pipe, rows, tmp_path):
    rows.write_csv(data := tmp_path / "rows.csv")
    scored, timings, model = (tmp_path / name for name in ("s.parquet", "t.jsonl", "m.onnx"))
    pipe(
        f"import {data} | train -m gbdt --set depth=1,3 --rounds 5 --seed 7 --timings {timings} "
        f"-o {scored}"
    )
    pipe(f"export {scored} -o {model}")
    reports = [tmp_path / f"r.{extension}" for extension in ("md", "tex", "json")]
    metrics = iotctl.evaluate_model(
        scored, timings=timings, exported_size="onnx", report=reports
    ).metrics
    means = metrics["experiments"]["gbdt"]["mean"]
    assert means["training_seconds"] == json.loads(timings.read_text())["seconds"]
    assert means["exported_bytes"] == model.stat().st_size
    assert means["parameters"] > 0
    assert [point["values"] for point in metrics["grid"]] == [{"depth": 1}, {"depth": 3}]
    best = max(metrics["grid"], key=lambda point: point["valid_macro_f1"])
    assert [point for point in metrics["grid"] if point["chosen"]] == [best]
    assert metrics["provenance"]["seeds"]["train"] == [7]
    expected = ("rows.csv", hashlib.sha256(data.read_bytes()).hexdigest(), np.__version__)
    for path in reports:
        assert all(text in path.read_text() for text in (*expected, "tuned", "depth", "chosen"))
    assert iotctl.audit_table(scored).metrics["provenance"] == metrics["provenance"]


def test_latex_table_has_columns_label_and_best_value(tmp_path):
    leaked = Table.from_frame(*build_scored_table(models=["x", "y", "z"], leaked=True))
    frame, recipe = build_scored_table(models=["a", "b"])
    paper = replace(recipe.steps[-1], params={**recipe.steps[-1].params, "variant": "paper"})
    honest = Table.from_frame(frame, replace(recipe, steps=(*recipe.steps[:-1], paper)))
    path = tmp_path / "main results.tex"
    iotctl.evaluate_model([honest, leaked], columns="false_alarm_rate, recall:scan", report=path)
    lines = [line for line in path.read_text().splitlines() if not line.startswith("%")]
    text = "\n".join(lines)
    assert text.count(r"\begin{table}") == 1 and r"\label{tab:main-results}" in text
    assert r"model & false-alarm rate & scan recall \\" in text and r"\midrule" in lines
    bold_counts = {
        line.split(" & ")[0].strip(): line.count("textbf") for line in lines if "0." in line
    }
    assert bold_counts == {"a": 0, "b (paper)": 2, **{f"{n} (leaked)": 0 for n in "xyz"}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": "macro-f1"}, "macro_f1"),
        ({"columns": "f1:worm"}, "no such class"),
        ({"reference": "other"}, "weak; strong"),
        ({"figure_format": "gif"}, "png"),
    ],
)
def test_unknown_names_are_rejected(seeded, options, cause):
    with pytest.raises(UsageError, match=cause):
        iotctl.evaluate_model(seeded[0], **options)


def test_equal_names_are_distinguished_by_their_options(run, tmp_path):
    paths = [tmp_path / f"a-very-long-file-name-{index}.parquet" for index in range(2)]
    for path, folds in zip(paths, (3, 5), strict=True):
        path.write_bytes(to_bytes(*build_scored_table(600, folds=folds)))
    assert list(run("evaluate", *paths, "--json").json["experiments"]) == [
        "a, folds=3",
        "a, folds=5",
    ]
