"""The keys that `audit`, `explain` and `evaluate` write to `--json` and to the recipe."""

import polars as pl

from tests.scored import build_scored_table, to_bytes

CONFUSION_KEYS = (
    "accuracy binary_accuracy attack_precision attack_recall false_alarm_rate attack_f1 "
    "balanced_accuracy macro_precision macro_recall macro_f1 weighted_f1 abcnn_f1 mcc"
)


def join_keys(mapping):
    """Return the keys of `mapping` in order, separated by spaces."""
    return " ".join(mapping)


def test_audit_keys(run, rows):
    params = run("audit", stdin=rows.with_columns(capture=pl.lit("a"))).recipe["steps"][-1][
        "params"
    ]
    assert join_keys(params) == (
        "findings counts rows unlabelled_rows features classes split test_rows twin_rows "
        "twin_share duplicate_rows duplicate_share most_copies conflicting_rows "
        "conflicting_classes accuracy_ceiling majority_share shortcuts single_features "
        "row_position missing_pattern missing_by_class constant_columns small_classes captures "
        "single_capture_classes provenance"
    )
    assert join_keys(params["counts"]) == (
        "shortcut row_order missingness duplicates twins conflicts constant small_class "
        "single_capture unlabelled"
    )
    assert join_keys(params["findings"][0]) == "kind subjects message advice"
    for score in (params["single_features"]["rate"], params["row_position"]):
        assert join_keys(score) == "accuracy balanced_accuracy skill"


def test_evaluate_keys(run):
    params = run("evaluate", stdin=to_bytes(*build_scored_table())).recipe["steps"][-1]["params"]
    assert join_keys(params) == (
        f"model protocol leaked split threshold rows {CONFUSION_KEYS} roc_auc pr_auc brier ece "
        "multiclass_brier multiclass_ece scored_as variant seed parameters without_twins per_class "
        "grid macro_roc_auc macro_pr_auc false_alarms_per_day recall_at_fpr reliability intervals "
        "resampled_by baseline classes benign unseen_classes alarm_rates confusion models "
        "unscored_rows synthetic_rows training_rows provenance"
    )
    assert join_keys(params["baseline"]) == f"class {CONFUSION_KEYS}"
    assert join_keys(params["per_class"]["scan"]) == "precision recall f1 support roc_auc pr_auc"


def test_explain_keys(pipe, rows):
    top_step, step = pipe("train | explain --top 2 --rows 20", rows).recipe["steps"][-2:]
    assert (top_step["kind"], top_step["params"]) == ("explain-top", {"top": 2})
    assert join_keys(step["params"]) == "model unit rows importances by_class kept provenance"
