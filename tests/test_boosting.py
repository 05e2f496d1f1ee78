"""The compiled booster and scorer, against XGBoost, scikit-learn and the exported graph."""

import numpy as np
import pytest
import torch
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

from iotctl.models.base import FitInput, FittedModel, Samples, build_predictor, fit_model
from iotctl.models.registry import Hyperparameters
from iotctl.models.trees import booster, boosting
from iotctl.models.trees.dtypes import MAX_EDGES
from iotctl.models.trees.scorer import TreeScorer
from iotctl.models.trees.tree_model import TreeModel
from iotctl.models.trees.xgboost_format import parse_trees


def generate_samples(row_count, class_count, seed):
    """Overlapping classes with an interaction, and missing values that depend on the class."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 7)).astype(np.float32)
    logits = 2 * np.sin(x[:, :class_count] * 2) + (x[:, 5] * x[:, 6])[:, None] * range(class_count)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1).astype(np.int32)
    x[rng.random(row_count) < np.where(y == 1, 0.3, 0.02), 4] = np.nan
    return Samples(x, y, np.ones(row_count, np.float32))


def fit_gbdt(class_count, row_count=3000, rounds=None, **options):
    train, valid = (generate_samples(n, class_count, n) for n in (row_count, 1000))
    correction = np.ones(class_count, np.float32)
    hyperparameters = Hyperparameters("gbdt", rounds=rounds)
    arguments = hyperparameters, train, valid, train.x, class_count, [False] * 7, correction
    return fit_model(FitInput(*arguments, **options))


def test_scorer_agrees_with_xgboost_on_features_with_more_thresholds_than_bins():
    train, test = generate_samples(5000, 3, 0), generate_samples(5000, 3, 1)
    options = {"objective": "multi:softprob", "num_class": 3, "max_bin": 2048, "base_score": 0}
    reference = xgboost.train(options, xgboost.DMatrix(train.x, train.y), 40)
    trees = parse_trees(bytes(reference.save_raw("json")))
    assert len(np.unique(trees.thresholds[trees.features == 0])) > MAX_EDGES
    test.x[:100, 0] = trees.thresholds[trees.features == 0][:100]
    actual = TreeScorer(trees, threads=2)(test.x)
    np.testing.assert_allclose(actual, reference.inplace_predict(test.x), atol=1e-5)
    for indices in ([7], np.arange(20).repeat(9)):
        assert (TreeScorer(trees, threads=1)(test.x[indices]) == actual[indices]).all()


@pytest.mark.parametrize("class_count", [2, 4])
def test_log_loss_is_level_with_scikit_learn(class_count):
    train, test = (
        generate_samples(20_000, class_count, 20_000),
        generate_samples(5000, class_count, 1),
    )
    reference = HistGradientBoostingClassifier(random_state=0).fit(train.x, train.y)
    actual = build_predictor(fit_gbdt(class_count, 20_000))(test.x)
    assert log_loss(test.y, actual) < 1.02 * log_loss(test.y, reference.predict_proba(test.x))


def test_stored_trees_reproduce_the_validation_loss_of_training():
    model, valid = fit_gbdt(3), generate_samples(1000, 3, 1000)
    round_count = len(model.arrays["trees.split_counts"])
    expected = model.params["history"][round_count - 1]["valid_loss"]
    assert log_loss(valid.y, build_predictor(model)(valid.x)) == pytest.approx(expected, rel=1e-4)


def test_trees_do_not_depend_on_the_thread_count(monkeypatch):
    monkeypatch.setattr(booster, "count_usable_cores", lambda: 1)
    serial = fit_gbdt(4, rounds=10).arrays
    monkeypatch.setattr(booster, "count_usable_cores", lambda: 3)
    np.testing.assert_equal(fit_gbdt(4, rounds=10).arrays, serial)


@pytest.mark.parametrize("is_benign", [(True, False), (False, True), (False, True, False, True)])
def test_monotone_feature_never_lowers_the_score(is_benign):
    monotone = np.arange(7) < 2
    model = fit_gbdt(len(is_benign), rounds=30, is_benign=is_benign, monotone_features=monotone)
    rows = np.repeat(generate_samples(50, 2, 5).x, 40, axis=0)
    rows[:, 0] = rows[:, 1] = np.tile(np.linspace(-3, 3, 40), 50)
    probabilities = build_predictor(model)(rows)
    scores = probabilities[:, ~np.array(is_benign)].sum(axis=1).reshape(50, 40)
    assert np.diff(scores).min() > -1e-6
    assert np.ptp(scores, axis=1).max() > 0.05
    np.testing.assert_allclose(model.build_network()(torch.tensor(rows)), probabilities, atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 3])
def test_shap_values_add_up_to_differences_of_log_odds(class_count):
    model, rows = fit_gbdt(class_count, rounds=10), generate_samples(30, class_count, 2).x
    log_probabilities = np.log(build_predictor(model)(rows))
    residuals = log_probabilities - boosting.compute_contributions(model, rows).sum(axis=1)
    assert np.ptp(residuals[:, 1] - residuals[:, 0]) < 1e-4


def test_constant_and_missing_features_give_the_class_frequencies():
    x, y = np.array([[1, np.nan]] * 8, np.float32), np.array([0] * 6 + [1] * 2, np.int32)
    samples, correction = Samples(x, y, np.ones(8, np.float32)), np.ones(2, np.float32)
    model = fit_model(
        FitInput(Hyperparameters("gbdt"), samples, samples, x, 2, [False] * 2, correction)
    )
    np.testing.assert_allclose(build_predictor(model)(x[:1]), [[0.75, 0.25]], atol=1e-4)


def test_inconsistent_arrays_never_reach_the_kernel():
    model: FittedModel = fit_gbdt(2, rounds=2)
    with pytest.raises(ValueError, match="do not describe trees"):
        TreeModel.from_arrays(model.arrays | {"trees.split_counts": np.full((2, 1), 200, np.uint8)})
    with pytest.raises(ValueError, match="features, not 1"):
        build_predictor(model)(np.zeros((3, 1), np.float32))
