"""Frozen ImageNet networks from timm, and the location of their weights."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import safetensors
import timm
import torch
from torch import Tensor, nn

from iotctl.errors import IotctlError

WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class Backbone:
    """A pretrained network.

    Attributes:
        name: The name in `--model`, and the stem of its file in `--weights`.
        timm_name: timm's name of the architecture and its weights.
        revision: The revision of the weights' repository.
        is_vgg: The paper's parameter counts put the CBAM before this network's last pooling
            layer, and flatten the feature map instead of averaging it.
    """

    name: str
    timm_name: str
    revision: str
    is_vgg: bool = False

    @property
    def repository(self) -> str:
        """The repository of the weights on huggingface.co."""
        return f"timm/{self.timm_name}"


VGG16 = Backbone("vgg16", "vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f", is_vgg=True)
RESNET50 = Backbone("resnet50", "resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef")
# No revision of these weights has been verified. The digest in the recipe pins a trained model.
MOBILENET = Backbone("mobilenet", "mobilenetv1_100.ra4_e3600_r224_in1k", "main")
EFFICIENTNET = Backbone(
    "efficientnet", "efficientnet_b0.ra_in1k", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"
)


class FrozenBackbone(nn.Module):
    """The convolutional layers of `backbone`, for images enlarged to `image_size` pixels a side.

    The weights come from `weights_directory`, or from huggingface.co if it is None.

    Attributes:
        sha256: The digest of the weights file.
        parameter_count: The size of the loaded weights. As in Keras and the paper, it includes
            the batch normalization statistics.
    """

    def __init__(self, backbone: Backbone, weights_directory: str | None, image_size: int) -> None:
        super().__init__()
        path = find_weights(backbone, weights_directory)
        # The meta device avoids allocating and initializing weights that are replaced or unused.
        with torch.device("meta"):
            network = timm.create_model(backbone.timm_name)
        self.layers = _select_feature_layers(network, backbone)
        try:
            self.parameter_count = _load_weights(self.layers, path)
        except (safetensors.SafetensorError, RuntimeError) as error:
            reason = "wrong tensor shapes" if isinstance(error, RuntimeError) else error
            raise IotctlError(f"{path} does not hold {backbone.repository}: {reason}") from error
        _fold_batch_norms(self.layers.eval())
        with path.open("rb") as file:
            self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        self.image_size = image_size
        config: Any = network.pretrained_cfg
        mean, std = (config[key] for key in ("mean", "std"))
        self.mean = nn.Buffer(255 * torch.tensor(mean).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(std).view(3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the last feature map for `pixels`, which range from 0 to 255 and have any size."""
        # Nearest-neighbour resizing with integer indices, which are equal in every runtime.
        rows, columns = (
            torch.arange(self.image_size) * int(size) // self.image_size
            for size in pixels.shape[2:]
        )
        normalized = (pixels - self.mean) / self.std
        images = normalized[:, :, rows][:, :, :, columns]
        return self.layers(images.contiguous(memory_format=torch.channels_last))  # it is faster


def _select_feature_layers(network: nn.Module, backbone: Backbone) -> nn.Module:
    """Return the layers of timm's `network` for `backbone` that precede its final pooling."""
    if backbone.is_vgg:
        layers = list(network.get_submodule("features").children())[:-1]
        return nn.Sequential(OrderedDict(features=nn.Sequential(*layers)))
    named_layers = takewhile(lambda item: item[0] != "global_pool", network.named_children())
    return nn.Sequential(OrderedDict(named_layers))


def _load_weights(layers: nn.Module, path: Path) -> int:
    """Load only the tensors of `layers` from the file `path`, and return their total size."""
    names = [name for name in layers.state_dict() if not name.endswith("num_batches_tracked")]
    file = safetensors.safe_open(path, "pt")
    tensors = {name: file.get_tensor(name).float() for name in names}
    layers.load_state_dict(tensors, strict=False, assign=True)
    return sum(tensor.numel() for tensor in tensors.values())


def _fold_batch_norms(layers: nn.Module) -> None:
    """Fold each batch normalization in `layers` into the convolution before it, to save time."""
    for parent in list(layers.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                parent.add_module(conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                # timm's BatchNormAct2d also contains the activation.
                parent.add_module(norm_name, getattr(norm, "act", nn.Identity()))


def find_weights(backbone: Backbone, directory: str | None) -> Path:
    """Return the weights file of `backbone` in `directory`, or download it if that is None."""
    if directory is None:
        return _download_weights(backbone)
    candidates = [
        Path(directory, backbone.timm_name, WEIGHTS_FILE),
        Path(directory, f"{backbone.name}.safetensors"),
        Path(directory, WEIGHTS_FILE),
    ]
    for path in candidates:
        if path.is_file():
            return path
    raise IotctlError(f"no weights for {backbone.name}: {candidates[0]} does not exist")


def _download_weights(backbone: Backbone) -> Path:
    """Return the weights file of `backbone` in the hub's cache, downloading it if necessary."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub import logging as hub_logging

    verbosity = hub_logging.get_verbosity()
    hub_logging.set_verbosity_error()
    try:
        return Path(hf_hub_download(backbone.repository, WEIGHTS_FILE, revision=backbone.revision))
    except Exception as error:  # the hub's client and its transport share no other base class
        raise IotctlError(
            f"cannot download {backbone.repository} from huggingface.co ({type(error).__name__}); "
            f"put its {WEIGHTS_FILE} in a directory and train with --weights DIR"
        ) from error
    finally:
        hub_logging.set_verbosity(verbosity)
