"""Fill the kernel cache, so that parallel test processes do not each compile the same code."""

from iotctl.capture.loader import METER_KERNEL
from iotctl.models.trees.dtypes import GROWING_KERNEL, SCORING_KERNEL

if __name__ == "__main__":
    for library in (METER_KERNEL, SCORING_KERNEL, GROWING_KERNEL):
        library.load_kernel()
