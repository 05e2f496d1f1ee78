"""An ablation: ABCNN-IDS without its attention layer.

    iotctl train flows.parquet --plugin no_attention.py -m abcnn -m abcnn-no-attention \
      --variant paper --seed 0,1,2 | iotctl evaluate --report ablation.html

With `--variant paper`, both networks get the same inputs and training, so that only the attention
differs. `--set width=16,32` reaches the parameter `width` of both.
"""

import math

from torch import Tensor, nn

import iotctl


class AbcnnWithoutAttention(nn.Module):
    """ABCNN with `width` filters, in which each of `input_count` values attends only to itself."""

    def __init__(self, input_count: int, class_count: int, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(1, width // 2, kernel_size=1),  # the attention layer's value projection
            nn.Conv1d(width // 2, width, kernel_size=3, padding=1),
            nn.ReLU(),
            nn.MaxPool1d(2, ceil_mode=True),
            nn.Flatten(),
            nn.Linear(width * math.ceil(input_count / 2), 4 * width),
            nn.ReLU(),
            nn.Linear(4 * width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, class_count),
        )

    def forward(self, rows: Tensor) -> Tensor:
        """Return one logit for each of the encoded `rows` and each class."""
        return self.layers(rows.unsqueeze(1))


iotctl.register_model("abcnn-no-attention", AbcnnWithoutAttention)
