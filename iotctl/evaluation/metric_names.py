"""The metrics that reports show, with their titles. This module imports no library."""

METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_precision": "macro precision",
    "macro_recall": "macro recall",
    "macro_f1": "macro-F1",
    "weighted_f1": "weighted F1",
    "abcnn_f1": "ABCNN's F1",
    "mcc": "MCC",
    "binary_accuracy": "binary accuracy",
    "attack_precision": "attack precision",
    "attack_recall": "attack recall",
    "attack_f1": "attack F1",
    "false_alarm_rate": "false-alarm rate",
    "roc_auc": "ROC AUC",
    "pr_auc": "PR AUC",
}
SUMMARY_KEYS = ("accuracy", "macro_f1", "binary_accuracy", "attack_recall", "false_alarm_rate")
CALIBRATION_TITLES = {
    "brier": "Brier score",
    "ece": "ECE",
    "multiclass_brier": "multiclass Brier",
    "multiclass_ece": "multiclass ECE",
}
SCORE_TITLES = {
    **METRIC_TITLES,
    **{f"{key}_without_twins": f"{METRIC_TITLES[key]} without twins" for key in SUMMARY_KEYS},
    **CALIBRATION_TITLES,
}
COST_TITLES = {
    "parameters": "parameters",
    "training_seconds": "training time (s)",
    "exported_bytes": "exported size (bytes)",
}
CLASS_METRIC_TITLES = {"precision": "precision", "recall": "recall", "f1": "F1"}
# The names that `--columns` accepts, besides CLASS_METRIC:CLASS.
COLUMN_TITLES = {**SCORE_TITLES, **COST_TITLES, "rows": "rows", "runs": "runs"}
UNRANKED_KEYS = ("rows", "runs")
MINIMIZED_KEYS = (
    *("false_alarm_rate", "false_alarm_rate_without_twins"),
    *CALIBRATION_TITLES,
    *COST_TITLES,
)
