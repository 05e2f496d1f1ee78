"""Files written by the releases of formats 1 and 2. They are never regenerated.

Later versions must open them, and must write the same keys and array names. test_spool.py opens
the state directory beside them.
"""

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import iotctl
from iotctl.models.base import FittedModel, build_predictor
from iotctl.models.graph import build_graph
from iotctl.models.neural.images import build_head
from iotctl.models.registry import MODELS, Hyperparameters
from iotctl.models.torch_utils import wrap_module
from iotctl.table.matrix import read_matrix
from iotctl.table.steps.models import MODEL_STEPS, TRAIN_STEP
from tests.conftest import ROOT
from tests.weights import prepare_weights

V1 = ROOT / "tests" / "formats" / "v1"
V2 = V1.with_name("v2")  # derived from the rows of V1; boosted trees in two stages, and an MLP
# Each table and its last trained model. The first is a stack of all models without a backbone.
TABLES = {"table.parquet": "autoencoder", "image-table.parquet": "efficientnet-cbam"}
# The keys of a model that format 1 lacks.
ADDED_KEYS = ("variant", "versions", "argmax")


def test_stored_table_opens_unchanged(run):
    stored = pl.read_parquet(V1 / "table.parquet")
    evaluated = run("evaluate", V1 / "table.parquet")
    assert_frame_equal(evaluated.frame, stored)
    stored_report, report = (step["params"] for step in evaluated.recipe["steps"][-2:])
    assert report["confusion"] == stored_report["confusion"]


@pytest.mark.parametrize("name", TABLES)
def test_stored_models_reproduce_stored_scores(run, name, tmp_path):
    prepare_weights(TABLES[name], tmp_path)
    run("export", V1 / name, "--float", "-o", tmp_path / "model.pt")
    stored = pl.read_parquet(V1 / name).drop_nulls("row_id")
    scores = run("detect", tmp_path / "model.pt", V1 / "rows.csv").frame["score"]
    np.testing.assert_allclose(scores.gather(stored["row_id"]), stored["score"], atol=1e-3)


def test_stored_as_published_models_keep_their_layers():
    table = iotctl.read_table(V1 / "published-table.parquet")
    graph = build_graph(table.recipe, with_imputers=False)
    actual = wrap_module(graph.module)(read_matrix(table, graph.features, graph.vocabulary))
    np.testing.assert_allclose(actual, table.read(table.recipe.final_model.params["columns"]), 1e-4)
    for step in table.recipe.find_steps(TRAIN_STEP):
        predict = build_predictor(FittedModel(step.params, step.arrays))
        actual = predict(read_matrix(table, step.inputs, step.params["vocabulary"]))
        np.testing.assert_allclose(actual, table.read(step.params["columns"]), atol=1e-5)


@pytest.mark.parametrize("name", ["model.pt", "model.onnx"])
def test_stored_model_file_reproduces_predictions(run, name):
    actual = run("detect", V1 / name, V1 / "rows.csv").frame.select("prediction", "score")
    assert_frame_equal(actual, pl.read_csv(V1 / "verdicts.csv"), check_dtypes=False, abs_tol=1e-4)


@pytest.mark.parametrize("name", ["trees.onnx", "model.pt", "model.onnx"])
def test_model_file_of_format_2_reproduces_scores(run, name):
    scores = run("detect", V2 / name, V1 / "rows.csv").frame["score"]
    np.testing.assert_allclose(scores, pl.read_csv(V2 / "scores.csv")[name], atol=1e-4)


def test_table_of_format_2_reproduces_stored_scores(run, tmp_path):
    run("export", V2 / "table.parquet", "--float", "-o", tmp_path / "model.pt")
    scores = run("detect", tmp_path / "model.pt", V1 / "rows.csv").frame["score"]
    np.testing.assert_allclose(scores, pl.read_parquet(V2 / "table.parquet")["score"], atol=1e-4)


def get_stored_keys(step):
    """Return the params keys of `step`, in their stored order, and its array names."""
    params = step.params
    nested = [params["settings"], params.get("chosen", {}), params.get("meta", {})]
    nested += params.get("history", [])[:1]
    keys = [[key for key in value if key not in ADDED_KEYS] for value in (params, *nested)]
    return keys, sorted(step.arrays)


def test_models_write_the_keys_and_array_names_of_format_1():
    table = iotctl.read_table(V1 / "table.parquet")
    expected_steps = table.recipe.find_steps(*MODEL_STEPS)
    # The arrays of format 1's gbdt are now those of xgboost.
    models = [step.params["model"].replace("gbdt", "xgboost") for step in expected_steps[:-1]]
    table = iotctl.train_models(table, models, epochs=1, rounds=1)
    steps = iotctl.combine_models(table, meta="logistic").recipe.steps[-len(expected_steps) :]
    assert list(map(get_stored_keys, steps)) == list(map(get_stored_keys, expected_steps))


def test_image_model_writes_the_keys_and_array_names_of_format_1(tmp_path):
    prepare_weights("efficientnet-cbam", tmp_path)
    expected = iotctl.read_table(V1 / "image-table.parquet").recipe.final_model
    table = iotctl.train_models(pl.read_csv(V1 / "rows.csv")[:40], "efficientnet-cbam", epochs=1)
    assert get_stored_keys(table.recipe.final_model) == get_stored_keys(expected)


@pytest.mark.parametrize("model", [name for name, spec in MODELS.items() if spec.uses_images])
def test_image_heads_keep_their_array_names(model):
    with torch.device("meta"):
        head = build_head(Hyperparameters(model), (32, 2, 2), class_count=2)
    layers = {"2", "4"}
    if MODELS[model].has_cbam:
        layers = {"2", "4"} if model == "vgg16-cbam" else {"3", "5"}
        layers |= {"0.channel.0", "0.channel.2", "0.spatial"}
    assert {name.rpartition(".")[0] for name in head.state_dict()} == layers
