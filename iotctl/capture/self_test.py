"""A known-answer test that newly compiled code must pass before it is cached."""

import struct

import numpy as np

from iotctl.capture.dataframe import tabulate_flows
from iotctl.capture.dtypes import CURSOR, FLOW, FRAME, METER, SECOND, UNTIMED
from iotctl.capture.protocols import LINK_RAW_IP
from iotctl.native.linking import CompiledKernel

# A UDP datagram from 10.0.0.1:1000 to 10.0.0.2:2000 with 4 bytes of payload.
_DATAGRAM = bytes.fromhex("45000020 00000000 40110000 0a000001 0a000002 03e807d0 000c0000 00000000")
_EXPECTED_ROW = {
    "src_ip": "10.0.0.1",
    "dst_ip": "10.0.0.2",
    "dst_port": 2000,
    "duration_us": SECOND,
    "fwd_payload_bytes": 8,
    "packets_per_s": 2.0,
}


def verify_kernel(kernel: CompiledKernel) -> None:
    """Meter two packets with `kernel`, and raise `RuntimeError` unless the flow is right."""
    size = len(_DATAGRAM)
    records = b"".join(struct.pack("<4I", second, 0, size, size) + _DATAGRAM for second in (1, 2))
    data = np.frombuffer(bytearray(records), np.uint8)
    cursors, frames = np.zeros(1, CURSOR), np.zeros(2, FRAME)
    cursors["record_header_size"] = 16
    cursors["interfaces"][0, 0] = LINK_RAW_IP, size, SECOND, 0
    kernel.call_function("scan_records", cursors, data, frames)

    meters, flows, buckets = np.zeros(1, METER), np.zeros(2, FLOW), np.zeros(4, np.int32)
    meters["max_flows"], meters["flow_timeout"] = 1, 10 * SECOND
    meters["progress"]["clock"] = UNTIMED
    kernel.call_function("feed_frames", meters, flows, buckets, data, frames)
    batch = tabulate_flows(kernel, meters, flows, np.zeros(1, np.int64), [""], [*_EXPECTED_ROW])
    row = batch.row(0, named=True)
    if row != _EXPECTED_ROW:
        raise RuntimeError(f"the compiled kernel computed {row}; expected {_EXPECTED_ROW}")
