"""The metrics of `evaluate`, checked against scikit-learn, and the comparison of runs."""

import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy.stats import binomtest
from sklearn import metrics as sklearn_metrics

import iotctl
from iotctl.table.steps.preparation import BALANCE_STEP
from tests.scored import CLASSES, build_detect_output, build_scored_table, to_bytes

IN_TEST = pl.col("split") == "test"


def compute_expected_metrics(rows, benign=("benign",)):
    """Return the metrics of `rows` as scikit-learn computes them."""
    actual, predicted = rows["label"].to_numpy(), rows["prediction"].to_numpy()
    attack, alarm = ~np.isin(actual, benign), ~np.isin(predicted, benign)
    precision, recall, f1, _ = sklearn_metrics.precision_recall_fscore_support(
        actual, predicted, average="macro", zero_division=0
    )
    return {
        "rows": len(actual),
        "accuracy": sklearn_metrics.accuracy_score(actual, predicted),
        "balanced_accuracy": sklearn_metrics.recall_score(
            actual, predicted, labels=np.unique(actual), average="macro"
        ),
        "macro_precision": precision,
        "macro_recall": recall,
        "macro_f1": f1,
        "weighted_f1": sklearn_metrics.f1_score(actual, predicted, average="weighted"),
        "abcnn_f1": 2 / (1 / precision + 1 / recall),
        "mcc": sklearn_metrics.matthews_corrcoef(actual, predicted),
        "binary_accuracy": sklearn_metrics.accuracy_score(attack, alarm),
        "attack_precision": sklearn_metrics.precision_score(attack, alarm),
        "attack_recall": sklearn_metrics.recall_score(attack, alarm),
        "attack_f1": sklearn_metrics.f1_score(attack, alarm),
        "false_alarm_rate": alarm[~attack].mean(),
        "roc_auc": sklearn_metrics.roc_auc_score(attack, rows["score"]),
        "pr_auc": sklearn_metrics.average_precision_score(attack, rows["score"]),
    }


def assert_metrics_match(metrics, expected):
    assert {key: metrics[key] for key in expected} == approx(expected)


@pytest.fixture
def evaluate(run):
    """Return a function that evaluates a frame and its recipe, and returns the metrics."""
    return lambda frame, recipe, *flags: (
        run("evaluate", "--json", *flags, stdin=to_bytes(frame, recipe)).json
    )


@pytest.mark.parametrize(("row_count", "classes"), [(3000, 3), (500, 2), (200, 25)])
def test_scores_agree_with_scikit_learn(evaluate, row_count, classes):
    frame, recipe = build_scored_table(
        row_count, classes=["benign", *(f"c{i:02}" for i in range(1, classes))]
    )
    metrics, rows = evaluate(frame, recipe), frame.filter(IN_TEST)
    assert_metrics_match(metrics, compute_expected_metrics(rows))
    assert_metrics_match(
        metrics["without_twins"], compute_expected_metrics(rows.filter(~pl.col("twin")))
    )
    actual, predicted = rows["label"], rows["prediction"]
    assert metrics["confusion"] == sklearn_metrics.confusion_matrix(actual, predicted).tolist()
    expected = sklearn_metrics.classification_report(
        actual, predicted, output_dict=True, zero_division=0
    )
    for name, class_metrics in metrics["per_class"].items():
        assert [class_metrics[key] for key in ("precision", "recall", "f1", "support")] == approx(
            list(expected[name].values())
        )
        if class_metrics["support"]:
            area = sklearn_metrics.roc_auc_score(actual == name, rows[f"p.a.{name}"])
            assert class_metrics["roc_auc"] == approx(area)
    rates, recalls, _ = sklearn_metrics.roc_curve(
        actual != "benign", rows["score"], drop_intermediate=False
    )
    for rate, recall in metrics["recall_at_fpr"].items():
        assert recall == approx(recalls[rates <= float(rate)].max())
    constant_predictions = [metrics["baseline"]["class"]] * rows.height
    assert metrics["baseline"]["accuracy"] == approx(actual.unique_counts().max() / rows.height)
    assert metrics["baseline"]["macro_f1"] == approx(
        sklearn_metrics.f1_score(actual, constant_predictions, average="macro")
    )


def test_intervals_match_row_bootstrap(evaluate):
    frame, recipe = build_scored_table(4000)
    rng = np.random.default_rng(1)
    frame = frame.with_columns(pl.col("score") + rng.normal(0, 0.01, frame.height))
    metrics, rows = evaluate(frame, recipe), frame.filter(IN_TEST)
    actual, predicted = (
        rows[c].cast(pl.Enum(CLASSES)).to_physical() for c in ("label", "prediction")
    )
    actual, predicted, score = actual.to_numpy(), predicted.to_numpy(), rows["score"].to_numpy()
    resamples = rng.integers(rows.height, size=(200, rows.height))
    for key, values in {
        "macro_f1": [
            sklearn_metrics.f1_score(actual[d], predicted[d], average="macro") for d in resamples
        ],
        "roc_auc": [sklearn_metrics.roc_auc_score(actual[d] > 0, score[d]) for d in resamples],
    }.items():
        low, high = np.quantile(values, [0.025, 0.975])
        assert metrics["intervals"][key] == approx({"low": low, "high": high}, abs=(high - low) / 5)
    assert evaluate(frame, recipe) == metrics != evaluate(frame, recipe, "--seed", 1)


def test_proportions_of_zero_or_one_get_clopper_pearson_bounds(run):
    labels = ["benign"] * 40 + ["scan"] * 10
    metrics = run(
        "evaluate", "--json", stdin=build_detect_output(labels, labels, [0.0] * 40 + [1.0] * 10)
    ).json
    for key, successes, rows in [("false_alarm_rate", 0, 40), ("attack_recall", 10, 10)]:
        assert metrics["intervals"][key] == approx(
            binomtest(successes, rows).proportion_ci()._asdict()
        )


def test_folds_of_one_pipeline_form_one_group(pipe, rows, tmp_path):
    for name, fold, flags in [("a1", 1, ""), ("a2", 2, "--seed 2"), ("b1", 1, "--fpr 0.1")]:
        pipe(
            f"split --folds 3 --fold {fold} | mi-select --top 4 | balance --method under | "
            f"train -m naive-bayes {flags} | evaluate -o {tmp_path}/{name}.parquet",
            rows,
        )
    metrics = pipe(f"evaluate --json {' '.join(map(str, sorted(tmp_path.iterdir())))}").json
    assert [group["runs"] for group in metrics["groups"]] == [2, 1]


def test_earlier_models_are_scored_with_final_model(evaluate):
    two_models, one_model = (
        evaluate(*build_scored_table(models=["a", "b"])),
        evaluate(*build_scored_table()),
    )
    assert list(two_models["models"]) == ["a", "b"]
    assert two_models["models"]["a"] == one_model["models"]["a"]
    assert two_models["models"]["b"]["macro_f1"] == two_models["macro_f1"] > one_model["macro_f1"]


def test_only_requested_split_is_scored(evaluate):
    frame, recipe = build_scored_table()
    modified = frame.with_columns(label=pl.when(IN_TEST).then("label").otherwise(pl.lit("scan")))
    assert evaluate(modified, recipe) == evaluate(frame, recipe)
    valid = frame.filter(pl.col("split") == "valid")
    assert_metrics_match(
        evaluate(frame, recipe, "--split", "valid"), compute_expected_metrics(valid)
    )


@pytest.mark.parametrize("leaked", [False, True])
def test_synthetic_rows_count_only_in_a_leaked_protocol(run, evaluate, leaked):
    frame, recipe = build_scored_table(leaked=leaked)
    frame = frame.with_columns(synthetic=pl.col("x") > 1)
    metrics = evaluate(frame, recipe)
    assert_metrics_match(
        metrics,
        compute_expected_metrics(frame.filter(IN_TEST, pl.lit(leaked) | ~pl.col("synthetic"))),
    )
    assert (metrics["leaked"], metrics["synthetic_rows"] > 0) == (leaked, leaked)
    assert ("LEAKED" in run("evaluate", stdin=to_bytes(frame, recipe)).stderr) == leaked


def test_unseen_attack_class_counts_as_detected_under_any_attack_prediction(evaluate):
    frame, recipe = build_scored_table()
    is_new = IN_TEST & (pl.col("label") == "scan") & (pl.col("x") > 0)
    frame = frame.with_columns(label=pl.when(is_new).then(pl.lit("worm")).otherwise("label"))
    metrics = evaluate(frame, recipe)
    assert_metrics_match(metrics, compute_expected_metrics(frame.filter(IN_TEST)))
    assert metrics["unseen_classes"] == ["worm"]
    assert metrics["per_class"]["worm"]["recall"] == 0 < 0.8 < metrics["alarm_rates"]["worm"]


def test_binary_metrics_are_null_without_benign_class(evaluate):
    frame, recipe = build_scored_table(classes=["ddos", "dos", "theft"])
    metrics, rows = evaluate(frame, recipe), frame.filter(IN_TEST)
    assert metrics["false_alarm_rate"] is metrics["attack_recall"] is metrics["roc_auc"] is None
    areas = [
        sklearn_metrics.roc_auc_score(rows["label"] == c, rows[f"p.a.{c}"])
        for c in metrics["classes"]
    ]
    assert metrics["macro_roc_auc"] == approx(np.mean(areas))


def test_metrics_without_twins_are_null_if_all_rows_are_twins(evaluate):
    frame, recipe = build_scored_table()
    without_twins = evaluate(frame.with_columns(twin=True), recipe)["without_twins"]
    assert (without_twins["rows"], without_twins["macro_f1"]) == (0, None)


def test_detect_output_scores_all_rows_and_unscored_attacks_are_missed(run):
    table = build_detect_output(
        ["benign", "benign", "benign", "flood", "flood", "scan", None],
        ["benign", None, "scan", "flood", None, "flood", "scan"],
        [0.1, None, 0.6, 0.9, None, 0.8, 0.9],
    )
    metrics = run("evaluate", "--json", stdin=table).json
    assert metrics["confusion"] == [[2, 0, 1], [1, 1, 0], [0, 1, 0]]
    assert_metrics_match(
        metrics, {"unscored_rows": 2, "attack_recall": 2 / 3, "false_alarm_rate": 1 / 3}
    )
    assert metrics["recall_at_fpr"]["0.05"] == approx(2 / 3)


def test_other_class_names_are_scored_as_attack_against_benign(run):
    table = build_detect_output(
        ["Normal", "Normal", "mirai", "mirai", "scan"],
        ["benign", "scan", "flood", "benign", "flood"],
        [0.1, 0.6, 0.9, 0.2, 0.8],
    )
    metrics = run("evaluate", "--json", stdin=table).json
    assert (metrics["classes"], metrics["confusion"]) == (["attack", "benign"], [[2, 1], [1, 1]])
    assert metrics["alarm_rates"] == {"Normal": 0.5, "mirai": 0.5, "scan": 1}
    assert "attack against benign" in run("evaluate", stdin=table).stderr


def test_a_capture_of_attacks_alone_has_no_false_alarm_rate(run):
    table = build_detect_output(["dos", "dos"], ["flood", None], [0.9, None])
    metrics = run("evaluate", "--json", stdin=table).json
    assert (metrics["attack_recall"], metrics["false_alarm_rate"], metrics["roc_auc"]) == (
        0.5,
        None,
        None,
    )


def test_predictions_from_another_tool_are_scored(run):
    frame = pl.DataFrame({"label": [0, 1, 1, 0], "prediction": [0, 1, 0, 0]})
    metrics = run("evaluate", "--json", stdin=frame).json
    assert (metrics["accuracy"], metrics["protocol"]) == (0.75, "unknown")


def test_false_alarms_per_day_use_benign_rate_of_all_splits(evaluate):
    frame, recipe = build_scored_table(6000)
    frame = frame.filter(pl.col("label") == "benign")
    # A flow every ten seconds, in two recordings a month apart.
    seconds = [10 * row + 2_600_000 * (row > 1000) for row in range(frame.height)]
    times = [datetime(2024, 1, 1) + timedelta(seconds=s) for s in seconds]
    frame = frame.with_columns(timestamp=pl.Series(times))
    metrics = evaluate(frame, recipe)
    assert metrics["false_alarms_per_day"] == approx(8640 * metrics["false_alarm_rate"], rel=0.01)

    in_training = pl.col("split") == "train"
    before = {"benign": frame.filter(in_training).height}
    undersampled = frame.filter(~in_training | (pl.col("x") > 1))
    balanced = evaluate(undersampled, recipe.add_step(BALANCE_STEP, {"before": before}))
    assert balanced["false_alarms_per_day"] == approx(metrics["false_alarms_per_day"], rel=0.01)
    assert evaluate(frame.drop("timestamp"), recipe)["false_alarms_per_day"] is None


def test_runs_that_differ_only_in_seed_or_fold_are_averaged(run, tmp_path):
    runs = {
        **{f"a-{k}": build_scored_table(seed=k, fold=k) for k in (1, 2, 3)},
        "b": build_scored_table(models=["b"]),
        "leaked": build_scored_table(leaked=True),
        "other-data": build_scored_table(dataset="two"),
    }
    paths = [tmp_path / f"{name}.parquet" for name in runs]
    for path, table in zip(paths, runs.values(), strict=True):
        path.write_bytes(to_bytes(*table))
    metrics = run("evaluate", *paths, "--json").json
    assert [(g["runs"], g["model"], g["protocol"]) for g in metrics["groups"]] == [
        (3, "a", "honest"),
        (1, "b", "honest"),
        (1, "a", "published"),
        (1, "a", "honest"),
    ]
    scores = [
        compute_expected_metrics(frame.filter(IN_TEST))["macro_f1"] for frame, _ in runs.values()
    ]
    folds = metrics["groups"][0]
    assert folds["name"] == str(tmp_path / "a-*.parquet")
    assert folds["mean"]["macro_f1"] == approx(np.mean(scores[:3]))
    assert folds["std"]["macro_f1"] == approx(np.std(scores[:3], ddof=1))

    result = run("evaluate", *paths)
    assert result.frame["macro_f1"].to_list() == approx(scores)
    assert "±" in result.stderr and "published (leaked)" in result.stderr
    failed = run("evaluate", *paths, "--require", f"macro_f1>{min(scores) + 1e-9}", code=3)
    assert str(paths[np.argmin(scores)]) in failed.stderr.splitlines()[-1]


def test_unscorable_tables_are_rejected_with_cause(run, rows, tmp_path):
    frame, recipe = build_scored_table()
    assert "iotctl train" in run("evaluate", stdin=rows, code=1).stderr
    assert (
        "iotctl label"
        in run("evaluate", stdin=to_bytes(frame.drop("label"), recipe), code=1).stderr
    )
    (valid_path := tmp_path / "valid_path.parquet").write_bytes(to_bytes(frame, recipe))
    (invalid_path := tmp_path / "invalid_path.parquet").write_bytes(
        to_bytes(frame.filter(~IN_TEST), recipe)
    )
    assert (
        f"{invalid_path}: the table has no labelled test rows"
        in run("evaluate", valid_path, invalid_path, code=1).stderr
    )
    many_classes = build_detect_output([str(n) for n in range(2001)], ["scan"] * 2001, [1.0] * 2001)
    assert "limit is 2,000" in run("evaluate", stdin=many_classes, code=1).stderr


def test_splits_with_different_ratios_are_not_averaged(pipe, rows, tmp_path):
    paths = [tmp_path / f"{index}.parquet" for index in range(2)]
    for path, ratios in zip(paths, ["70/10/20", "50/10/40"], strict=True):
        pipe(f"split --ratios {ratios} | train -m naive-bayes -o {path}", rows)
    groups = iotctl.evaluate_model(paths).metrics["groups"]
    assert [group["runs"] for group in groups] == [1, 1]


@pytest.mark.parametrize(
    ("flags", "is_defined"), [("", True), ("--sample 200", False), ("--drop-duplicates", False)]
)
def test_false_alarms_per_day_are_null_after_subsampling(pipe, rows, tmp_path, flags, is_defined):
    times = [datetime(2024, 1, 1) + timedelta(seconds=second) for second in range(rows.height)]
    rows.with_columns(timestamp=pl.Series(times)).write_csv(path := tmp_path / "rows.csv")
    metrics = pipe(f"import {path} {flags} | train -m naive-bayes | evaluate --json").json
    assert (metrics["false_alarms_per_day"] is not None) == is_defined


def test_evaluate_and_audit_import_no_heavy_library(tmp_path):
    (path := tmp_path / "scored.parquet").write_bytes(to_bytes(*build_scored_table()))
    program = (
        "import sys; from iotctl.cli.main import run_command_line; "
        "assert run_command_line(['evaluate', sys.argv[1], '-o', '/dev/null']) == 0; "
        "assert run_command_line(['audit', sys.argv[1], '-o', '/dev/null']) == 0; "
        "assert not {'sklearn', 'scipy', 'torch', 'matplotlib', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True, capture_output=True)
