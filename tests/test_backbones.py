"""Tests of the frozen backbones against timm's own models and the paper's parameter counts."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from iotctl.models.neural.images import build_head
from iotctl.models.registry import MODELS, Hyperparameters
from iotctl.models.torch_utils import count_parameters
from tests.weights import prepare_weights

# Table 5 of the paper: the parameters without and with a CBAM, and how many exist only in Keras,
# which gives ResNet50's convolutions biases and EfficientNet a normalization layer.
PUBLISHED_COUNTS = {
    "vgg16": (27_562_821, 66_623_319, 0),
    "resnet50": (24_639_365, 33_032_087, 26_560),
    "mobilenet": (3_756_229, 5_855_447, 0),
    "efficientnet": (4_708_008, 7_987_386, 7),
}


@pytest.mark.parametrize("name", PUBLISHED_COUNTS)
def test_backbone_matches_timm_and_published_parameter_counts(name, tmp_path):
    import timm

    from iotctl.models.neural.backbones import FrozenBackbone, find_weights

    directory = str(tmp_path) if prepare_weights(name, tmp_path) else None
    backbone = MODELS[name].load_definition()
    frozen = FrozenBackbone(backbone, directory, 64)
    with torch.device("meta"):
        reference = timm.create_model(backbone.timm_name).eval()
    reference.load_state_dict(load_file(find_weights(backbone, directory)), assign=True)
    pixels = 255 * torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    mean, std = (torch.tensor(reference.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    with torch.no_grad():
        expected = reference.forward_features((pixels / 255 - mean) / std)
    maps = frozen(pixels)
    assert expected.std() > 0.01
    actual = torch.max_pool2d(maps, 2) if backbone.is_vgg else maps
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)

    side = maps.shape[2] * 224 // 64
    *expected_counts, keras_only_count = PUBLISHED_COUNTS[name]
    for model, expected_count in zip((name, f"{name}-cbam"), expected_counts, strict=True):
        with torch.device("meta"):
            hyperparameters = Hyperparameters(model, as_published=True)
            head = build_head(hyperparameters, (maps.shape[1], side, side), class_count=5)
        assert frozen.parameter_count + count_parameters(head) + keras_only_count == expected_count


def test_missing_or_invalid_weights_are_an_error(pipe, rows, tmp_path):
    command = f"train -m mobilenet --weights {tmp_path}"
    assert "no weights for mobilenet" in pipe(command, rows, code=1).stderr
    (tmp_path / "model.safetensors").write_bytes(b"not weights")
    assert "does not hold" in pipe(command, rows, code=1).stderr
    prepare_weights("mobilenet", tmp_path)
    path = tmp_path / "mobilenet.safetensors"
    save_file({name: torch.zeros(1) for name in load_file(path)}, path)
    assert "wrong tensor shapes" in pipe(command, rows, code=1).stderr
