"""Boosted trees as tensor operations on eight rows per byte, for both export formats.

An indexed lookup for each row and level would cost as much as arithmetic on dozens of bytes. So
each distinct condition is evaluated once, into one bit per row, and each split divides the bit set
of the rows that reach it. A row's bits from all levels form its path, which selects a leaf value.

onnxruntime vectorizes arithmetic on bytes, but not shifts, `where` or bitwise operators. The code
therefore uses one bitwise operator per split, and arithmetic for everything else.
"""

import numpy as np
import torch
from torch import Tensor, nn

from iotctl.models.trees.level_layout import build_level_layout
from iotctl.models.trees.shallow_trees import ShallowTrees
from iotctl.table.matrix import Indices

# One step handles a block of rows and a chunk of trees, which bounds the memory.
BLOCK_ROWS = 4096
CHUNK_TREES = 256


class BoostedForest(nn.Module):
    """The logits of `trees`.

    Attributes:
        flop_count: The operations for one row: one for each level of each tree, and one addition.
    """

    def __init__(self, trees: ShallowTrees) -> None:
        super().__init__()
        layout = build_level_layout(trees, CHUNK_TREES)
        self.output_count = trees.output_count
        self.flop_count = layout.depth_sum + trees.split_counts.size
        self.columns = _create_index_buffer(layout.columns)
        self.thresholds = nn.Buffer(torch.tensor(layout.thresholds[:, None]))
        self.splits = _create_index_buffer(layout.splits)
        self.level_starts = layout.level_starts
        self.leaf_by_path = _create_index_buffer(layout.leaf_by_path)
        self.leaf_values = nn.Buffer(torch.tensor(layout.leaf_values))
        self.lane_factors = nn.Buffer(2 ** torch.arange(8, dtype=torch.uint8).view(8, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        """Return each output's sum of leaf values for each row of `features`."""
        return _compute_logits(
            features,
            self.columns,
            self.thresholds,
            self.splits,
            self.level_starts,
            self.leaf_by_path,
            self.leaf_values,
            self.lane_factors,
            self.output_count,
            BLOCK_ROWS,
            torch.onnx.is_in_onnx_export(),
        )


@torch.jit.script_if_tracing  # a trace would fix the number of blocks
def _compute_logits(
    features: Tensor,
    columns: Tensor,
    thresholds: Tensor,
    splits: Tensor,
    level_starts: list[int],
    leaf_by_path: Tensor,
    leaf_values: Tensor,
    lane_factors: Tensor,
    output_count: int,
    block_rows: int,
    is_onnx: bool,
) -> Tensor:
    """Return `output_count` logits for each row of `features`, `block_rows` at a time.

    `is_onnx` selects int32 indices, which are faster in onnxruntime but slower in torch. The other
    arguments are the attributes of a `BoostedForest`; see `LevelLayout`.
    """
    row_count = features.size(0)
    padded_count = (row_count + 7) // 8 * 8
    padded = torch.cat([features, torch.zeros(padded_count - row_count, features.size(1))])
    sums = [torch.zeros(0, output_count)]
    for index in range((padded_count + block_rows - 1) // block_rows):
        block = padded[index * block_rows : (index + 1) * block_rows]
        condition_bits = _evaluate_conditions(block, columns.int(), thresholds)
        total = torch.zeros(output_count, block.size(0))
        for chunk in range(leaf_values.size(0)):
            paths = _find_paths(
                condition_bits, splits[chunk].int(), level_starts, leaf_values.size(1), lane_factors
            )
            value_by_path = leaf_values[chunk].gather(1, leaf_by_path[chunk].long())
            values = value_by_path.gather(1, paths.int() if is_onnx else paths.long()).reshape(
                -1, output_count * block.size(0)
            )
            total = total + (torch.ones(1, values.size(0)) @ values).reshape(output_count, -1)
        sums.append(total.t())
    return torch.cat(sums)[:row_count]


def _evaluate_conditions(block: Tensor, columns: Tensor, thresholds: Tensor) -> Tensor:
    """Return [conditions, rows / 8] bytes: whether `columns` of `block` reach `thresholds`.

    The rows form eight consecutive lanes, and the first lane has the highest bit.
    """
    block = block + (block - block)  # an infinite value counts as missing, and becomes NaN
    lanes = torch.stack([block, -block], dim=2).reshape(8, -1, 2 * block.size(1))
    lanes = lanes.transpose(1, 2).contiguous()
    bits = torch.zeros(columns.size(0), lanes.size(2), dtype=torch.uint8)
    for lane in range(8):
        is_true = lanes[lane].index_select(0, columns) >= thresholds
        bits = bits + bits + is_true.to(torch.uint8)
    return bits


def _find_paths(
    condition_bits: Tensor,
    splits: Tensor,
    level_starts: list[int],
    tree_count: int,
    lane_factors: Tensor,
) -> Tensor:
    """Return the path of each row through one chunk of `tree_count` trees, as [trees, rows].

    `splits` and `level_starts` describe the chunk, and `condition_bits` the rows. `lane_factors`
    holds 1, 2, 4, ... 128.
    """
    width = condition_bits.size(1)
    empty_sets = torch.zeros(tree_count, width, dtype=torch.uint8)
    row_sets = torch.full((1, width), 255, dtype=torch.uint8)
    paths = torch.zeros(8, tree_count, width, dtype=torch.uint8)
    for level in (0, 1, 2, 3, 4, 5):  # MAX_DEPTH levels; TorchScript unrolls a loop over a tuple
        level_splits = splits[:, level_starts[level] : level_starts[level + 1]]
        sources, conditions, trees = level_splits[0], level_splits[1], level_splits[2]
        rows = row_sets.index_select(0, sources)
        true_rows = rows & condition_bits.index_select(0, conditions)
        # The sets are nested or disjoint, so subtraction and addition never carry.
        row_sets = torch.cat([rows - true_rows, true_rows])
        tree_rows = empty_sets.index_add(0, trees, true_rows)
        # The product wraps, which moves a lane's bit to the top. Clamping gives 127 plus that bit.
        paths = paths + paths + (tree_rows * lane_factors).clamp(127, 128)
    # In six levels the 127s add up to 127 * 63, which is 65 modulo 256.
    return (paths - 65).transpose(0, 1).reshape(tree_count, -1)


def _create_index_buffer(indices: Indices) -> Tensor:
    """Return `indices` as a buffer of the narrowest signed type, which keeps the file small."""
    dtype = np.min_scalar_type(-1 - int(indices.max(initial=0)))
    return nn.Buffer(torch.tensor(indices.astype(dtype)))
