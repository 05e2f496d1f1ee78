"""Gradient-boosted trees fitted by XGBoost: a baseline, and the meta-learner of one paper."""

import re
import zlib
from itertools import count
from typing import Any

import numpy as np

from iotctl.models.base import FitInput, FittedModel
from iotctl.models.trees.boosting import build_network as build_network
from iotctl.models.trees.boosting import build_predictor as build_predictor
from iotctl.models.trees.boosting import compute_contributions as compute_contributions
from iotctl.models.trees.dtypes import MAX_DEPTH
from iotctl.models.trees.schedule import MAX_ROWS, EarlyStopping, choose_schedule
from iotctl.models.trees.xgboost_format import BOOSTER_ARRAY

FINE_BINS_MIN_ROWS = 30_000
# On a smaller matrix, threads spend most of their time synchronizing.
MULTITHREADING_MIN_ELEMENTS = 1_000_000
XGBOOST_OPTIONS: dict[str, Any] = {
    "objective": "multi:softprob",
    "tree_method": "hist",
    "subsample": 0.7,
    "colsample_bynode": 0.6,
    "min_child_weight": 0.001,
    "max_delta_step": 3,
    "lambda": 1,
    "base_score": 0,
    "verbosity": 0,
}


def fit_model(fit_input: FitInput) -> FittedModel:
    """Boost on the training rows of `fit_input` until the validation loss stops decreasing."""
    import xgboost

    valid = fit_input.valid
    train = fit_input.train.sample(MAX_ROWS, fit_input.hyperparameters.seed)
    round_count, learning_rate = choose_schedule(fit_input)
    options = XGBOOST_OPTIONS | {
        "num_class": fit_input.class_count,
        "seed": fit_input.hyperparameters.seed,
        "eta": learning_rate,
        "max_depth": fit_input.hyperparameters.model_options.get("depth", MAX_DEPTH),
        "max_bin": 1024 if len(train) > FINE_BINS_MIN_ROWS else 256,
    }
    if train.x.size < MULTITHREADING_MIN_ELEMENTS:
        options["nthread"] = 1
    if fit_input.device != "cpu" and xgboost.build_info()["USE_CUDA"]:
        options["device"] = "cuda"
    train_matrix = xgboost.QuantileDMatrix(
        train.x, train.y, weight=train.weights, max_bin=options["max_bin"]
    )
    margins = np.tile(np.log(fit_input.prior_correction), (len(valid), 1))
    valid_matrix = xgboost.DMatrix(valid.x, valid.y, weight=valid.weights, base_margin=margins)
    booster = xgboost.Booster(options, [train_matrix, valid_matrix])
    stopping, round_indices = EarlyStopping(fit_input, round_count), count()
    stopping.run_rounds(
        lambda: booster.update(train_matrix, next(round_indices)),
        lambda: float(booster.eval(valid_matrix).rpartition(":")[2]),
    )
    booster = booster[: stopping.best_round_count]
    gains = booster.get_score(importance_type="total_gain")
    booster_json = bytes(booster.save_raw("json"))
    return FittedModel(
        {
            "parameters": sum(map(int, re.findall(rb'"num_nodes":"(\d+)"', booster_json))),
            "history": stopping.history,
            "importances": [gains.get(f"f{index}", 0) for index in range(train.x.shape[1])],
        },
        {BOOSTER_ARRAY: np.frombuffer(zlib.compress(booster_json, 1), np.uint8)},
    )
