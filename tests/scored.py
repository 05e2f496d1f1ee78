"""Builders of scored tables whose predictions are known to the test."""

import hashlib
import io

import numpy as np
import polars as pl

from iotctl.models.decision import DecisionRule
from iotctl.table.recipe import Recipe
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.steps.inference import DETECT_STEP
from iotctl.table.steps.models import TRAIN_STEP
from iotctl.table.steps.preparation import SPLIT_STEP
from iotctl.table.write import write_parquet

CLASSES = ("benign", "flood", "scan")


def to_bytes(frame, recipe):
    """Return `frame` as Parquet bytes, with `recipe` in the footer."""
    write_parquet(file := io.BytesIO(), [frame], recipe.to_footer)
    return file.getvalue()


def build_scored_table(
    row_count=3000, seed=0, classes=CLASSES, models=("a",), leaked=False, dataset="one", **split
):
    """Return a frame and its recipe. Each of `models` is more accurate than the one before it.

    Probabilities are rounded, so they have ties. `split` adds options to the split step.
    """
    rng = np.random.default_rng(seed)
    class_weights = 1 / np.arange(1, len(classes) + 1)
    label_codes = rng.choice(len(classes), row_count, p=class_weights / class_weights.sum())
    frame = pl.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "label": np.array(classes)[label_codes],
            "split": rng.choice(["train", "valid", "test"], row_count, p=[0.5, 0.2, 0.3]),
            "twin": rng.random(row_count) < 0.3,
        }
    )
    inputs = [{"name": f"{dataset}.csv", "sha256": hashlib.sha256(dataset.encode()).hexdigest()}]
    recipe = Recipe(("x",)).add_step(IMPORT_STEP, {"dataset": dataset, "inputs": inputs})
    recipe = recipe.add_step(SPLIT_STEP, {"by": "random", "seed": seed, **split}, leaked=leaked)
    rule = DecisionRule(classes, recipe.select_benign(classes))
    for signal, name in enumerate(models, 2):
        weights = np.exp(
            rng.normal(size=(row_count, len(classes))) + signal * np.eye(len(classes))[label_codes]
        )
        probabilities = (weights / weights.sum(axis=1, keepdims=True)).round(2).astype(np.float32)
        columns = [f"p.{name}.{c}" for c in classes]
        frame = frame.with_columns(*pl.DataFrame(probabilities, columns, orient="row"))
        frame = frame.with_columns(*rule.build_predictions(probabilities))
        params = {
            "classes": rule.classes,
            "benign": rule.benign,
            "threshold": rule.threshold,
            "name": name,
            "columns": columns,
            "settings": {"model": name, "seed": seed},
            "history": [
                {"epoch": e, "train_loss": 1 / e, "valid_loss": 1.2 / e} for e in (1, 2, 3)
            ],
            "importances": {"x": 1.0},
        }
        recipe = recipe.add_step(TRAIN_STEP, params, learned=True)
    return frame, recipe


def build_detect_output(labels, predictions, scores, **columns):
    """Return the table that `detect | label` writes for these rows, as Parquet bytes."""
    frame = pl.DataFrame({"label": labels, "prediction": predictions, "score": scores, **columns})
    params = {"model": "0a1b", "classes": CLASSES, "benign": ["benign"], "threshold": 0.5}
    return to_bytes(frame, Recipe(tuple(columns)).add_step(DETECT_STEP, params))
