"""A model trained on a GPU is deterministic, and gives the same predictions on a CPU."""

import pytest
import torch

from iotctl.models.registry import MODELS
from tests.conftest import ROOT
from tests.test_export import assert_same_predictions, export_and_detect
from tests.weights import prepare_weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")

NETWORKS = [name for name, model in MODELS.items() if model.library == "torch"]


@pytest.mark.parametrize("variant", ["tuned", "paper"])
@pytest.mark.parametrize("model", NETWORKS)
def test_gpu_training_is_deterministic_and_matches_cpu(run, rows, model, variant, tmp_path):
    command = ["train", "-m", model, "--epochs", 6, "--device", "cuda", "--variant", variant]
    command += ["--image-size", 32] if MODELS[model].uses_images else []
    command += prepare_weights(model, tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trained = run(*command, stdin=rows)
    assert torch.cuda.max_memory_allocated() > before
    assert run(*command, stdin=rows).stdout == trained.stdout
    assert_same_predictions(
        export_and_detect(run, trained, rows, tmp_path / "m.pt", "--float"), 1e-5
    )


def test_plugin_trains_on_the_gpu(run, rows, tmp_path):
    plugin = ROOT / "examples" / "plugin" / "no_attention.py"
    command = ["train", "--plugin", plugin, "-m", "abcnn-no-attention", "--variant", "paper"]
    trained = run(*command, "--device", "cuda", stdin=rows)
    assert_same_predictions(
        export_and_detect(run, trained, rows, tmp_path / "m.pt", "--float"), 1e-5
    )


def test_jobs_share_the_gpu(pipe, rows):
    command = "train -m mlp -m cnn-lstm --epochs 2 --device cuda"
    assert pipe(f"{command} --jobs 2", rows).stdout == pipe(command, rows).stdout
