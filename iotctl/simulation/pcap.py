"""Write the frames of one link type as a classic pcap file."""

import struct
from typing import IO

import numpy as np

from iotctl.capture.dtypes import DEFAULT_SNAP_LENGTH
from iotctl.capture.protocols import LINK_ETHERNET
from iotctl.simulation.frames import Frames


class PcapWriter:
    """Writes frames of type `link` to `file`, and counts the others in `omitted_count`."""

    def __init__(
        self, file: IO[bytes], link: int = LINK_ETHERNET, snap_length: int = DEFAULT_SNAP_LENGTH
    ) -> None:
        self._file, self._link = file, link
        self.omitted_count = 0
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, snap_length, link))

    def write_frames(self, frames: Frames) -> None:
        """Append those of `frames` that have the link type of the file."""
        records = frames.records[frames.records["link"] == self._link]
        self.omitted_count += len(frames.records) - len(records)
        seconds, microseconds = np.divmod(records["time"].clip(0), 1_000_000)
        fields = (seconds, microseconds, records["captured"], records["length"])
        headers, data = np.column_stack(fields).astype("<u4").tobytes(), frames.data.data
        starts, ends = records["start"].tolist(), (records["start"] + records["captured"]).tolist()
        self._file.write(
            b"".join(
                headers[16 * index : 16 * index + 16] + data[start:end]
                for index, (start, end) in enumerate(zip(starts, ends, strict=True))
            )
        )
