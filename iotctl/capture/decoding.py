"""Decode the headers of frames without metering them.

This kernel is compiled separately, so that it does not lengthen the flow meter's compilation.
"""

import numpy as np
from numpy.typing import NDArray

from iotctl.capture.dtypes import FRAME, METER, PACKET
from iotctl.capture.loader import METER_KERNEL
from iotctl.capture.protocols import LINK_RAW_IP, UDP
from iotctl.native.library import KernelLibrary
from iotctl.native.linking import CompiledKernel

UNDECODED = -1  # the protocol of a frame that would belong to no flow
# UDP from 192.0.2.1 port 1000 to 192.0.2.2 port 2000, for the self-test.
_UDP_PACKET = "4500001c 00000000 40110000 c0000201 c0000202 03e807d0 00080000"

DECODER_LIBRARY = KernelLibrary(
    qualified_name=f"{__name__}:DECODER_LIBRARY",
    entry_module="iotctl.capture.kernel.decoding",
    signatures={"decode_frames": (METER, np.dtype(np.uint8), FRAME, PACKET)},
    self_test=f"{__name__}:verify_decoder",
    sources=(*METER_KERNEL.sources, "capture/decoding.py"),
)


class FrameDecoder:
    """Decodes the innermost packet of each frame if `decodes_tunnels`, else the outermost."""

    def __init__(self, kernel: CompiledKernel, decodes_tunnels: bool) -> None:
        """Decode with `kernel`, which `DECODER_LIBRARY` provides."""
        self._kernel, self._meters = kernel, np.zeros(1, METER)
        self._meters["decodes_tunnels"] = decodes_tunnels

    def decode_frames(self, data: NDArray[np.uint8], frames: NDArray[np.void]) -> NDArray[np.void]:
        """Return a `PACKET` for each of `frames`, which index into `data`."""
        packets = np.empty(len(frames), PACKET)
        self._kernel.call_function("decode_frames", self._meters, data, frames, packets)
        return packets


def verify_decoder(kernel: CompiledKernel) -> None:
    """Raise `RuntimeError` unless `kernel` decodes a known packet."""
    data, frames = np.frombuffer(bytearray.fromhex(_UDP_PACKET), np.uint8), np.zeros(1, FRAME)
    frames["link"], frames["captured"], frames["length"] = LINK_RAW_IP, len(data), len(data)
    (packet,) = FrameDecoder(kernel, decodes_tunnels=True).decode_frames(data, frames)
    if (packet["protocol"], packet["src_port"], packet["dst_port"]) != (UDP, 1000, 2000):
        raise RuntimeError(f"the test packet was decoded as {packet}")
