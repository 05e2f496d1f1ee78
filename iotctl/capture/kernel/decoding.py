"""The entry point of `capture.decoding`."""

from iotctl.capture.decoding import UNDECODED
from iotctl.capture.kernel.base import Array, copy_record, kernel
from iotctl.capture.kernel.packets import decode_frame


@kernel
def decode_frames(meters: Array, data: Array, frames: Array, packets: Array) -> int:
    """Decode `frames`, which index into `data`, into `packets`, with the settings of `meters`."""
    meter = meters[0]
    for index in range(len(frames)):
        frame = frames[index]
        content = data[frame.start : frame.start + frame.captured]
        skip_reason = decode_frame(meter, content, frame.link, frame.length)
        copy_record(packets[index], meter.packet)
        if skip_reason:
            packets[index].protocol = UNDECODED
    return 0
