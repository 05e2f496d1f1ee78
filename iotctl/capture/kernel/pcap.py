"""Locate the packets in a buffer of pcap records or pcapng blocks.

Each scanner reads `data` from `cursor.offset`, appends to `frames`, and returns a `ScanStatus`.
"""

import numpy as np

from iotctl.capture.dtypes import (
    DEFAULT_SNAP_LENGTH,
    MAX_RECORD_BYTES,
    MAX_TIMESTAMP_S,
    SECOND,
    UNTIMED,
    ScanStatus,
)
from iotctl.capture.kernel.base import Array, Record, kernel, read_u16, read_u16_le, read_u32

SECTION, INTERFACE, OLD_PACKET, SIMPLE_PACKET, ENHANCED_PACKET = 0x0A0D0D0A, 1, 2, 3, 6


@kernel
def read_word(cursor: Record, data: Array, offset: int) -> int:
    """Return the 32-bit integer of `data` at `offset`, in the byte order of `cursor`."""
    if cursor.is_big_endian:
        return read_u32(data, offset)
    return read_u16_le(data, offset) | read_u16_le(data, offset + 2) << 16


@kernel
def add_frame(
    cursor: Record, frames: Array, link: int, time: int, start: int, captured: int, length: int
) -> None:
    """Append a `FRAME` record with the given fields to `frames`, and count it in `cursor`."""
    frame = frames[cursor.frame_count]
    frame.link = link
    frame.time = time
    frame.start = start
    frame.captured = captured
    frame.length = max(length, captured)
    cursor.frame_count += 1


@kernel
def scan_pcap(cursor: Record, data: Array, frames: Array) -> int:
    """Scan all complete pcap records."""
    interface = cursor.interfaces[0]
    max_captured = min(
        max(interface.snap_length, DEFAULT_SNAP_LENGTH),  # some writers exceed their snap length
        MAX_RECORD_BYTES - cursor.record_header_size,
    )
    while cursor.offset + cursor.record_header_size <= len(data):
        offset = cursor.offset
        captured, length = read_word(cursor, data, offset + 8), read_word(cursor, data, offset + 12)
        # A power failure can leave a block of zeros, which must not be read as empty packets.
        if captured > max_captured or (length == 0 and read_word(cursor, data, offset) == 0):
            return ScanStatus.BAD_LENGTH.value
        start = offset + cursor.record_header_size
        if start + captured > len(data):
            break
        fraction = read_word(cursor, data, offset + 4)
        if interface.ticks_per_s != SECOND:
            fraction //= 1000
        time = read_word(cursor, data, offset) * SECOND + fraction
        add_frame(cursor, frames, interface.link, time, start, captured, length)
        cursor.offset = start + captured
    return ScanStatus.NEEDS_BYTES.value


@kernel
def convert_timestamp(interface: Record, high: int, low: int) -> int:
    """Convert the tick count with the halves `high` and `low` of `interface` to microseconds."""
    ticks = np.uint64(high << 32 | low)
    seconds = float(ticks // interface.ticks_per_s) + interface.offset_s
    if not 0 <= seconds <= MAX_TIMESTAMP_S:
        return UNTIMED
    fraction = float(ticks % interface.ticks_per_s) * SECOND / interface.ticks_per_s
    return int(seconds) * SECOND + int(fraction)


@kernel
def scan_packet_block(
    cursor: Record, data: Array, frames: Array, block_type: int, size: int
) -> int:
    """Scan one pcapng packet block of type `block_type` and `size` bytes."""
    offset, interface_index = cursor.offset, 0
    if block_type == ENHANCED_PACKET:
        interface_index = read_word(cursor, data, offset + 8)
    elif block_type == OLD_PACKET:
        interface_index = (
            read_u16(data, offset + 8) if cursor.is_big_endian else read_u16_le(data, offset + 8)
        )
    if interface_index >= cursor.interface_count:
        return ScanStatus.BAD_INTERFACE.value
    interface = cursor.interfaces[interface_index]
    if block_type == SIMPLE_PACKET:
        time, start, length = UNTIMED, offset + 12, read_word(cursor, data, offset + 8)
        captured = min(length, interface.snap_length) if interface.snap_length else length
    else:
        high, low = read_word(cursor, data, offset + 12), read_word(cursor, data, offset + 16)
        time, start = convert_timestamp(interface, high, low), offset + 28
        captured = read_word(cursor, data, offset + 20)
        length = read_word(cursor, data, offset + 24)
    if start + captured + 4 > offset + size:
        return ScanStatus.BAD_LENGTH.value
    add_frame(cursor, frames, interface.link, time, start, captured, length)
    return ScanStatus.NEEDS_BYTES.value


@kernel
def scan_pcapng(cursor: Record, data: Array, frames: Array) -> int:
    """Scan complete pcapng blocks up to the next section or interface block."""
    while cursor.offset + 12 <= len(data):
        block_type = read_word(cursor, data, cursor.offset)
        size = read_word(cursor, data, cursor.offset + 4)
        if block_type in (SECTION, INTERFACE):
            return ScanStatus.HEADER_BLOCK.value
        if size < 12 or size > MAX_RECORD_BYTES or size % 4:
            return ScanStatus.BAD_LENGTH.value
        if cursor.offset + size > len(data):
            break
        if read_word(cursor, data, cursor.offset + size - 4) != size:
            return ScanStatus.BAD_LENGTH.value
        if block_type in (ENHANCED_PACKET, SIMPLE_PACKET, OLD_PACKET):
            status = scan_packet_block(cursor, data, frames, block_type, size)
            if status != ScanStatus.NEEDS_BYTES.value:
                return status
        cursor.offset += size
    return ScanStatus.NEEDS_BYTES.value
