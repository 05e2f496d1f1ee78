"""Tests of train, imagify, ensemble and explain, and of their API functions."""

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from sklearn.metrics import f1_score

import iotctl
from iotctl.errors import UsageError
from tests.conftest import make_rows


def get_last_step(result):
    return result.recipe["steps"][-1]


def compute_test_accuracy(frame):
    test = frame.filter(split="test")
    return (test["label"] == test["prediction"]).mean()


def test_prediction_and_score_follow_from_probabilities(pipe, rows):
    trained = pipe("train -m logistic -m logistic", rows)
    frame, params = trained.frame, get_last_step(trained)["params"]
    assert params["name"] == "logistic-2"
    probabilities = frame.select(params["columns"]).to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(frame["score"], 1 - probabilities[:, 0], atol=1e-5)
    top_attack = np.array(params["classes"][1:])[probabilities[:, 1:].argmax(axis=1)]
    expected = np.where(frame["score"] > 0.5, top_attack, "benign")
    assert frame["prediction"].to_list() == expected.tolist()
    valid = frame.filter(split="valid")
    reference = f1_score(
        valid["label"], valid["prediction"], labels=valid["label"].unique(), average="macro"
    )
    assert params["valid_macro_f1"] == pytest.approx(reference)


def test_without_a_benign_class_there_is_no_score(pipe, rows):
    attacks = rows.filter(pl.col("label") != "benign")
    frame = pipe("train", attacks).frame
    assert frame["score"].is_null().all()
    assert compute_test_accuracy(frame) > 0.9
    assert "--benign" in pipe("train --fpr 0.01", attacks, code=1).stderr


@pytest.mark.parametrize("stages", ["", " | ensemble", " | ensemble --method vote"])
def test_fpr_holds_on_validation_rows(pipe, stages):
    overlapping_rows = make_rows(4000).select("noise", "packets", "label")
    frame = pipe(f"train -m logistic -m gbdt --fpr 0.03{stages}", overlapping_rows).frame
    benign = frame.filter(split="valid", label="benign")
    assert 0.02 < (benign["prediction"] != "benign").mean() <= 0.03


@pytest.mark.parametrize("model", ["gbdt", "logistic"])
def test_score_stays_a_probability_after_balance(pipe, model):
    rng = np.random.default_rng(0)
    attack = rng.random(6000) < 0.1
    table = pl.DataFrame(
        {"x": rng.integers(4, size=6000) + attack, "label": np.where(attack, "attack", "benign")}
    )
    frame = pipe(f"balance --to 600 | train -m {model}", table).frame
    assert frame.filter(split="test")["score"].mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("model", ["gbdt", "mlp"])
def test_validation_outlier_does_not_suppress_rare_class_after_balance(pipe, model):
    rng = np.random.default_rng(0)
    split = np.repeat(["train", "valid", "test"], [6000, 1000, 1000])
    rare = np.arange(8000) % 250 == 0
    x = rng.normal(size=8000) + 12 * rare
    x[6000] = 0
    table = pl.DataFrame({"x": x, "label": np.where(rare, "benign", "flood"), "split": split})
    test = pipe(f"balance | train -m {model}", table).frame.filter(split="test")
    assert test["prediction"].to_list() == test["label"].to_list()


def test_grid_selects_on_validation_rows_independently_of_jobs(pipe, rows):
    pipeline = "train -m mlp --epochs 2 --lr 1e-8,0.01 --optimizer adam --optimizer rmsprop"
    serial = pipe(pipeline, rows)
    params = get_last_step(serial)["params"]
    assert len(params["grid"]) == 4
    assert params["chosen"]["lr"] == 0.01
    assert params["valid_macro_f1"] == max(point["valid_macro_f1"] for point in params["grid"])
    assert pipe(f"{pipeline} --jobs 2", rows).stdout == serial.stdout


@pytest.mark.parametrize("scale", ["quantile", "log", "standard", "minmax"])
def test_logistic_is_accurate_with_each_scale(pipe, rows, scale):
    assert compute_test_accuracy(pipe(f"train -m logistic --scale {scale}", rows).frame) > 0.9


def test_classes_excludes_other_attacks_from_training(pipe, rows):
    trained = pipe("train --classes flood", rows)
    assert get_last_step(trained)["params"]["classes"] == ["benign", "flood"]
    assert trained.frame.height == rows.height
    assert "worm" in pipe("train --classes worm", rows, code=1).stderr


def test_the_autoencoder_needs_no_attack_rows(pipe, rows):
    frame = pipe(
        "split --hold-out flood --hold-out scan --hold-out rare | train -m autoencoder", rows
    ).frame
    positive_rates = (
        frame.filter(split="test").group_by("label").agg((pl.col("score") > 0.5).mean())
    )
    assert positive_rates.filter(label="flood")["score"].item() > 0.9
    assert positive_rates.filter(label="benign")["score"].item() < 0.1
    assert "autoencoder" in pipe("train", rows.filter(label="benign"), code=1).stderr


@pytest.mark.parametrize(
    "flags", ["--epochs 0", "--lr fast", "--optimizer lion", "--name a --name b", "--fpr nan"]
)
def test_invalid_options_are_usage_errors(pipe, rows, flags):
    assert flags.split()[0] in pipe(f"train -m mlp {flags}", rows, code=2).stderr


def test_published_network_matches_paper_and_is_not_exported(pipe, rows):
    trained = pipe("train -m cnn-lstm --as-published --epochs 1", rows)
    step = get_last_step(trained)
    conv, lstm, dense = 32 * 9 + 32, 4 * 16 * (32 + 16 + 2), 16 * 4 + 4
    assert step["params"]["parameters"] == conv + lstm + dense
    assert step["params"]["chosen"]["batch_size"] == 128
    assert step["leaked"]
    assert "--as-published" in pipe("export", trained, code=1).stderr


def test_image_depends_only_on_its_row(pipe, rows, tmp_path):
    with_duplicate = pl.concat([rows, rows[:1].with_columns(label=pl.lit("../odd name"))])
    images = pipe(f"imagify --png {tmp_path}/grids", with_duplicate).frame["image"]
    assert images.dtype.inner == pl.UInt8
    assert images[0].to_list() == images[-1].to_list() != images[1].to_list()
    grids = sorted(path.name for path in (tmp_path / "grids").iterdir())
    assert grids == ["_odd_name.png", "benign.png", "flood.png", "rare.png", "scan.png"]


def test_published_images_hold_thirty_rows_of_one_class(pipe, rows):
    encoded = pipe("imagify --as-published", rows)
    expected = {
        name: count // 30 for name, count in rows["label"].value_counts().rows() if count >= 30
    }
    assert dict(encoded.frame["label"].value_counts().rows()) == expected
    assert get_last_step(encoded)["leaked"]
    assert "split" not in encoded.frame.columns


@pytest.fixture(scope="module")
def three_models(pipe, rows):
    return pipe("train -m naive-bayes -m logistic -m gbdt", rows)


def test_ensemble_mean_vote_and_best_match_their_definitions(pipe, three_models):
    models = ["naive-bayes", "logistic", "gbdt"]
    mean = pipe("ensemble", three_models).frame
    expected = sum(mean[f"p.{name}.flood"] for name in models) / 3
    np.testing.assert_allclose(mean["p.ensemble.flood"], expected, atol=1e-6)

    votes = sum((mean[f"p.{name}.benign"] < 0.5).cast(int) for name in models)
    voted = pipe("ensemble --method vote", three_models).frame
    assert ((voted["prediction"] != "benign") == (votes >= 2)).all()

    scores = [step["params"]["valid_macro_f1"] for step in three_models.recipe["steps"][-3:]]
    chosen = get_last_step(pipe("ensemble --best 2", three_models))["params"]
    assert chosen["member_valid_macro_f1"] == sorted(scores, reverse=True)[:2]


def test_one_member_passes_through(pipe, rows):
    trained = pipe("train", rows)
    assert_frame_equal(pipe("ensemble", trained).frame, trained.frame)


def test_stack_combines_members_trained_on_one_attack_each(pipe, rows):
    members = "train -m logistic --classes flood | train -m gbdt --classes scan"
    stacked = pipe(f"{members} | ensemble --method stack", rows)
    step = get_last_step(stacked)
    assert set(step["params"]["meta_macro_f1"]) == {"logistic", "mlp", "svm", "xgboost"}
    assert not step["leaked"]
    assert compute_test_accuracy(stacked.frame) > 0.93


def test_branches_must_share_their_held_out_rows(run, pipe, rows, tmp_path):
    for seed in (0, 1):
        pipe(f"train --seed {seed} -o {tmp_path}/{seed}", rows)
    failed = run("ensemble", tmp_path / "0", tmp_path / "1", code=1)
    assert "different validation or test rows" in failed.stderr


@pytest.mark.parametrize("pipeline", ["train", "train -m logistic -m gbdt | ensemble"])
def test_explain_ranks_informative_features_first(pipe, rows, pipeline, tmp_path):
    explained = pipe(f"{pipeline} | explain --top 2 --rows 30 --report {tmp_path}/shap.html", rows)
    importances = get_last_step(explained)["params"]["importances"]
    assert set(list(importances)[:2]) == {"rate", "size"}
    assert importances["constant"] == 0
    assert (tmp_path / "shap.html").read_text().count("<figure") >= 5
    assert set(get_last_step(pipe("train", explained))["inputs"]) == {"rate", "size"}


@pytest.fixture(scope="module")
def saturated_rows():
    """Rows of which a tenth of the benign validation rows equal the attacks."""
    index = np.arange(600)
    split = np.repeat(["train", "valid", "test"], 200)
    is_attack = index % 2 == 1
    x = (is_attack | ((split == "valid") & (index % 20 == 0))) * 100.0 + index % 7
    return pl.DataFrame({"x": x, "label": np.where(is_attack, "flood", "benign"), "split": split})


@pytest.mark.parametrize(
    "pipeline",
    ["train -m random-forest --fpr 0.01", "train -m random-forest | ensemble --fpr 0.01"],
)
def test_fpr_that_needs_threshold_of_one_is_refused(pipe, saturated_rows, pipeline):
    failed = pipe(pipeline, saturated_rows, code=1)
    assert "no threshold gives --fpr 0.01" in failed.stderr
    assert "10 of 100 benign rows" in failed.stderr


def test_grid_skips_points_that_need_threshold_of_one(pipe, saturated_rows):
    trained = pipe("train -m mlp --epochs 3 --scale log --lr 1,1e-9 --fpr 0.01", saturated_rows)
    params = get_last_step(trained)["params"]
    assert params["grid"][0]["valid_macro_f1"] is None
    assert params["chosen"]["lr"] == 1e-9
    assert params["threshold"] < 1


def test_ensemble_fpr_without_validation_rows_is_refused(pipe, rows):
    pipeline = "split --ratios 80,0,20 | train -m logistic | ensemble --fpr 0.01"
    assert "need validation rows" in pipe(pipeline, rows, code=1).stderr


@pytest.mark.parametrize(
    "stages",
    [
        "train -m logistic",
        "train -m logistic --classes flood",
        "train -m autoencoder --epochs 1",
        "train -m logistic -m naive-bayes | ensemble",
    ],
)
def test_valid_macro_f1_equals_that_of_evaluate(pipe, rows, stages):
    # No validation row is labelled scan, although some are predicted as scan.
    split = pl.Series("split", ["train", "valid", "test"] * (rows.height // 3))
    is_valid_scan = (split == "valid") & (rows["label"] == "scan")
    label = pl.when(is_valid_scan).then(pl.lit("flood")).otherwise("label").alias("label")
    trained = pipe(stages, rows.with_columns(split, label))
    expected = pipe("evaluate --split valid --json", trained).json["macro_f1"]
    assert get_last_step(trained)["params"]["valid_macro_f1"] == pytest.approx(expected)


def test_api_gives_same_scores_as_commands(pipe, rows):
    trained = iotctl.train_models(rows, ["logistic", "gbdt"], rounds=[3, 5], fpr=0.05)
    expected = pipe("train -m logistic -m gbdt --rounds 3,5 --fpr 0.05 | ensemble", rows)
    assert_frame_equal(iotctl.combine_models(trained).to_polars(), expected.frame)


@pytest.mark.parametrize(
    ("options", "flag"),
    [({"models": "tree"}, "--model"), ({"epochs": 1.5}, "--epochs"), ({"jobs": 0}, "--jobs")],
)
def test_api_validates_options(rows, options, flag):
    with pytest.raises(UsageError, match=flag):
        iotctl.train_models(rows, **options)


def get_torch_state():
    cudnn = torch.backends.cudnn
    flags = cudnn.deterministic, cudnn.allow_tf32, torch.are_deterministic_algorithms_enabled()
    return torch.get_rng_state().tolist(), torch.get_num_threads(), flags


def test_api_preserves_torch_global_state(rows):
    torch.rand(1)
    expected = get_torch_state()
    trained = iotctl.train_models(rows, ["mlp", "logistic", "autoencoder"], epochs=1)
    iotctl.combine_models(trained, meta="logistic").to_polars()
    assert get_torch_state() == expected
