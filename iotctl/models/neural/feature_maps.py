"""A disk cache of a frozen backbone's output, so that each distinct image is processed once."""

import os

import numpy as np
import torch
from torch import Tensor

from iotctl.io.temporary import create_temporary_file
from iotctl.models.neural.backbones import FrozenBackbone
from iotctl.models.torch_utils import select_device, use_exact_cudnn
from iotctl.table.matrix import Floats, hash_rows

# The input pixels of one call of the backbone. A CPU is fastest when a call fits its cache.
BATCH_PIXELS = {"cpu": 1 << 17, "cuda": 1 << 22}


class FeatureMapCache:
    """Runs `backbone` on the device `device_name`, and keeps the maps in a temporary file.

    Attributes:
        shape: The channels, height and width of one feature map.
    """

    def __init__(self, backbone: FrozenBackbone, device_name: str) -> None:
        self.device = select_device(device_name)
        self.backbone = backbone.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.shape = self._run_backbone(torch.zeros(1, 3, 1, 1)).shape[1:]
        self.batch_rows = max(1, BATCH_PIXELS[self.device.type] // backbone.image_size**2)
        self.file = create_temporary_file()
        self.offsets_by_hash: dict[int, int] = {}

    def get_maps(self, pixels: Tensor) -> Tensor:
        """Return the feature map of each image in `pixels`, computing those that are not cached."""
        hashes = hash_rows(pixels.flatten(1).numpy()).tolist()
        uncached = {key: row for row, key in enumerate(hashes) if key not in self.offsets_by_hash}
        if uncached:
            for rows in torch.tensor(list(uncached.values())).split(self.batch_rows):
                for row, feature_map in zip(rows, self._run_backbone(pixels[rows]), strict=True):
                    self.offsets_by_hash[hashes[row]] = self.file.tell()
                    self.file.write(feature_map.data)
            self.file.flush()
        maps = np.empty((len(hashes), *self.shape), np.float32)
        for feature_map, key in zip(maps, hashes, strict=True):
            os.preadv(self.file.fileno(), [feature_map.data], self.offsets_by_hash[key])
        return torch.from_numpy(maps)

    def _run_backbone(self, pixels: Tensor) -> Floats:
        """Return the feature maps of `pixels` as a contiguous array."""
        with use_exact_cudnn(self.device):
            maps = self.backbone(pixels.to(self.device))
        return maps.contiguous().cpu().numpy()
