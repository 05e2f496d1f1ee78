"""ImageNet weights for the tests."""

import pytest
import torch
from safetensors.torch import save_file

from iotctl.errors import IotctlError
from iotctl.models.registry import MODELS


def prepare_weights(model_name, directory):
    """Return the `train` flags that give `model_name` its weights; skip if they are unavailable.

    MobileNet, which has no pinned revision, gets random weights in `directory`.
    """
    if not MODELS[model_name].uses_images:
        return []
    from iotctl.models.neural.backbones import MOBILENET, find_weights

    backbone = MODELS[model_name].load_definition()
    if backbone is MOBILENET:
        save_file(create_random_weights(backbone), directory / "mobilenet.safetensors")
        return ["--weights", str(directory)]
    try:
        find_weights(backbone, None)
    except IotctlError as error:
        pytest.skip(str(error))
    return []


def create_random_weights(backbone):
    """Return a `state_dict` for `backbone` whose normalization layers are not the identity."""
    import timm

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        weights = timm.create_model(backbone.timm_name).state_dict()
        for name, tensor in weights.items():
            if tensor.dim() == 4:
                torch.nn.init.kaiming_normal_(tensor)
            elif tensor.dim() == 1:
                tensor.normal_(1 if name.endswith(("weight", "running_var")) else 0, 0.02)
    return weights
