"""The declaration of the flow meter's kernel, which `iotctl.native` compiles, caches and calls."""

from iotctl.capture.dtypes import SIGNATURES
from iotctl.native.library import KernelLibrary

_KERNEL_DEPENDENCIES = (
    *("columns", "dtypes", "host_counts", "protocols", "services", "skip_reasons"),
    "kernel/*",
)
METER_KERNEL = KernelLibrary(
    qualified_name="iotctl.capture.loader:METER_KERNEL",
    entry_module="iotctl.capture.kernel.entry_points",
    signatures=SIGNATURES,
    self_test="iotctl.capture.self_test:verify_kernel",
    sources=tuple(f"capture/{name}.py" for name in _KERNEL_DEPENDENCIES),
)
