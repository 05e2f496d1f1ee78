"""The paper variant has the papers' layers, trains without a leak, and can be deployed."""

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import iotctl
from iotctl.models.neural.architectures import SelfAttention
from iotctl.models.neural.tabular import build_layers
from iotctl.models.registry import Hyperparameters
from iotctl.models.torch_utils import count_parameters
from tests.conftest import rewrite_rows
from tests.test_export import assert_same_predictions, export_and_detect
from tests.test_models import get_last_step
from tests.weights import prepare_weights

META_LEARNER_MEMBERS = " | ".join(
    f"train -m {model} --classes {attack} --variant paper --epochs 3 --lr 0.02"
    for model, attack in [("rnn", "flood"), ("lstm", "scan"), ("cnn", "flood")]
)


def trace_layers(model, input_count, class_count):
    """Return the type and the output shape, without rows, of each innermost layer of `model`."""
    network = build_layers(Hyperparameters(model, variant="paper"), input_count, class_count)
    trace = []

    def record_output(layer, _, output):
        output = output[0] if isinstance(output, tuple) else output
        trace.append(f"{type(layer).__name__} {'x'.join(map(str, output.shape[1:]))}")

    for layer in network.modules():
        is_innermost = not list(layer.children()) or isinstance(layer, SelfAttention)
        if is_innermost and not isinstance(layer, nn.Identity):
            layer.register_forward_hook(record_output)
    network(torch.zeros(2, input_count))
    return ", ".join(trace[1:]), count_parameters(network)


def test_fog_network_has_the_layers_of_its_paper():
    layers = "Conv1d 32x38, ReLU 32x38, MaxPool1d 32x19, Dropout 19x32, LSTM 19x16, Flatten 16"
    assert trace_layers("cnn-lstm", 38, 10) == (f"{layers}, Linear 10", 3690)
    assert trace_layers("cnn-lstm", 38, 2)[0] == f"{layers}, Linear 1, SigmoidLogits 2"


def test_abcnn_has_the_layers_of_its_paper():
    assert trace_layers("abcnn", 20, 5)[0] == (
        "Linear 20x48, SelfAttention 20x16, Conv1d 32x20, ReLU 32x20, MaxPool1d 32x10, "
        "Flatten 320, Linear 128, ReLU 128, Linear 64, ReLU 64, Linear 5"
    )


def test_thesis_network_has_the_layers_of_its_figures():
    blocks = [
        f"Conv1d 32x{n}, ReLU 32x{n}, Conv1d 32x{n}, ReLU 32x{n}, "
        f"MaxPool1d 32x{n // 2}, Dropout 32x{n // 2}"
        for n in (20, 10)
    ]
    assert trace_layers("attention-cnn-lstm", 20, 2)[0] == (
        f"{', '.join(blocks)}, LSTM 5x32, Dropout 5x32, LSTM 5x32, Dropout 5x32, "
        "Linear 5x96, SelfAttention 5x32, Flatten 160, Linear 64, ReLU 64, Dropout 64, "
        "Linear 1, SigmoidLogits 2"
    )


@pytest.mark.parametrize("model", ["abcnn", "attention-cnn-lstm"])
def test_paper_attention_has_no_residual(model):
    network = build_layers(Hyperparameters(model, variant="paper"), 8, 3)
    (layer,) = (layer for layer in network.modules() if isinstance(layer, SelfAttention))
    sequence = torch.randn(2, 5, layer.project.in_features)
    expected = nn.functional.scaled_dot_product_attention(*layer.project(sequence).chunk(3, dim=2))
    torch.testing.assert_close(layer(sequence), expected)


@pytest.mark.parametrize(
    "stages",
    [
        "train -m cnn-lstm --variant paper --epochs 2",
        "train -m abcnn --variant paper --epochs 2",
        "label --binary | train -m attention-cnn-lstm --variant paper --epochs 1",
        f"{META_LEARNER_MEMBERS} | ensemble --meta logistic",
    ],
)
def test_paper_variant_predicts_by_argmax_also_after_export(run, pipe, rows, stages, tmp_path):
    trained = pipe(stages, rows)
    step = get_last_step(trained)
    params = step["params"]
    assert (params["variant"], step["leaked"]) == ("paper", False)
    expected = np.array(params["classes"])[trained.frame[params["columns"]].to_numpy().argmax(1)]
    assert trained.frame["prediction"].to_list() == expected.tolist()
    assert_same_predictions(export_and_detect(run, trained, rows, tmp_path / "m.onnx"), 0.02)


def test_paper_image_model_has_the_papers_head(run, rows, tmp_path):
    flags = [*prepare_weights("mobilenet-cbam", tmp_path), "--image-size", 32, "--epochs", 1]
    trained = run("train", "-m", "mobilenet-cbam", "--variant", "paper", *flags, stdin=rows[:100])
    step = get_last_step(trained)
    # Table 5 has five classes, and each class has 513 parameters.
    assert step["params"]["parameters"] == 5_855_447 - 513
    assert not step["leaked"]


def test_fpr_replaces_argmax(pipe, rows):
    frame = pipe("train -m naive-bayes --variant paper --fpr 0.2", rows).frame
    benign = frame.filter(split="valid", label="benign")
    assert 0.15 < (benign["prediction"] != "benign").mean() <= 0.2


def test_only_as_published_depends_on_test_rows(pipe, rows, tmp_path):
    table = pipe("split", rows)
    rate = pl.when(split="test").then(pl.col("rate") * 1000).otherwise("rate").alias("rate")
    changed = rewrite_rows(table, lambda frame: frame.with_columns(rate))

    def get_arrays(flags, source):
        pipe(f"train -m cnn-lstm --epochs 1 {flags} -o {tmp_path}/t", source)
        step = iotctl.read_table(tmp_path / "t").recipe.final_model
        arrays = step.arrays
        return {name: array.tolist() for name, array in arrays.items()}

    paper = get_arrays("--variant paper", table)
    assert paper == get_arrays("--variant paper", changed)
    published = get_arrays("--as-published", changed)
    assert published != paper
    assert {name: np.shape(a) for name, a in published.items()} == {
        name: np.shape(a) for name, a in paper.items()
    }


@pytest.mark.parametrize("flags", ["", "--as-published"])
def test_paper_stack_is_binary_and_reads_one_vote_per_member(pipe, rows, flags):
    stacked = pipe(f"{META_LEARNER_MEMBERS} | ensemble --method stack {flags}", rows)
    params, frame = get_last_step(stacked)["params"], stacked.frame
    assert params["classes"] == ["attack", "benign"]
    votes = [pl.col(f"p.{name}.benign") < 0.5 for name in params["members"]]
    assert frame.group_by(votes).agg(pl.n_unique("score"))["score"].max() == 1
    assert pipe("evaluate --json", stacked).json["accuracy"] > 0.8


def test_as_published_contradicts_tuned(pipe, rows):
    assert "implies" in pipe("train --as-published --variant tuned", rows, code=2).stderr
