"""The records and limits that Python and the tree kernels share, and the kernels' declarations."""

import numpy as np

from iotctl.native.library import KernelLibrary

BIN_COUNT = 256  # bin 0 holds missing values
MAX_EDGES = BIN_COUNT - 2
BLOCK_ROWS = 1024
# The exported graphs pad every tree to full depth.
MAX_DEPTH = 6
MAX_LEAVES = 1 << MAX_DEPTH
MAX_SPLITS = MAX_LEAVES - 1

# Split number n of a tree moves the rows of `leaf` whose bin in `column` exceeds `last_left_bin`
# to the new leaf n + 1.
SPLIT = np.dtype(
    [
        ("column", "i4"),
        ("leaf", "u1"),
        ("last_left_bin", "u1"),
        ("missing_right", "u1"),
        ("gain", "f4"),
    ],
    align=True,
)
GROWTH_OPTIONS = np.dtype(
    [
        ("seed", "i8"),
        ("class_index", "i8"),
        ("row_count", "i8"),
        ("feature_count", "i8"),
        ("max_depth", "i8"),
        ("max_leaves", "i8"),
        ("has_missing", "i8"),
        ("sample_size", "f4"),  # the largest expected number of sampled rows
        ("full_gradient", "f4"),  # in a smaller sample, the gradient at which a row is always drawn
        ("l2", "f4"),
        ("min_hessian", "f4"),
        ("min_gain", "f4"),
        ("max_step", "f4"),
        ("learning_rate", "f4"),
    ],
    align=True,
)
# A leaf of a growing tree, with its best split.
LEAF = np.dtype(
    [
        ("start", "i8"),  # its range of the samples
        ("end", "i8"),
        ("depth", "i8"),
        ("histogram", "i8"),  # an offset into the histogram buffer
        ("gradient", "f8"),
        ("hessian", "f8"),
        ("lower", "f4"),  # the bounds of its value
        ("upper", "f4"),
        ("gain", "f4"),
        ("slot", "i8"),  # an index into the tree's columns
        ("last_left_bin", "i8"),
        ("missing_right", "i8"),
    ],
    align=True,
)
SAMPLE = np.dtype([("row", "u4"), ("gradient", "f4"), ("hessian", "f4")], align=True)

_U8, _I32, _U32, _I64, _F32 = map(np.dtype, ("u1", "i4", "u4", "i8", "f4"))

# Two libraries, so that a node that only detects never compiles the training code.
SCORING_KERNEL = KernelLibrary(
    f"{__name__}:SCORING_KERNEL",
    "iotctl.models.trees.kernel.scoring",
    {
        "bin_rows": (_F32, _I32, _F32, _U8, _I64, _F32),
        "add_trees": (SPLIT, _U8, _F32, _U8, _F32, _I64, _U8),
    },
    "iotctl.models.trees.self_test:verify_scoring",
    ("models/trees/dtypes.py", "models/trees/kernel/scoring.py"),
)
GROWING_KERNEL = KernelLibrary(
    f"{__name__}:GROWING_KERNEL",
    "iotctl.models.trees.kernel.growing",
    {
        "grow_tree": (
            *(GROWTH_OPTIONS, _U8, _I32, _F32, _F32, _U32, _I64, _F32),
            *(SAMPLE, _F32, _F32, LEAF, SPLIT, _F32),
        )
    },
    "iotctl.models.trees.self_test:verify_growing",
    ("models/trees/dtypes.py", "models/trees/kernel/growing.py"),
)
