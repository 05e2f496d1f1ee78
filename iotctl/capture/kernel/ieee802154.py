"""Decode IEEE 802.15.4 frames up to their payload. Results are as in `kernel.links`.

`lowpan` is a `LOWPAN` record, which receives what header compression takes from the link layer.
"""

from iotctl.capture.kernel.base import Array, Record, kernel, read_u8, read_u16_le
from iotctl.capture.kernel.links import LOWPAN, MALFORMED, WPAN, WPAN_TAP, NextLayer
from iotctl.capture.skip_reasons import SkipReason

NOT_LOWPAN = -SkipReason.IEEE_802_15_4.value
SHORT_ADDRESS_SIZE, EXTENDED_ADDRESS_SIZE = 2, 8
SHORT_ADDRESS_PREFIX = 0xFF_FE00_0000
UNIVERSAL_LOCAL_BIT = 2 << 56

# The fields of the frame control word.
FRAME_TYPE_MASK, DATA_FRAME, SECURITY_ENABLED, PAN_ID_COMPRESSION = 0x07, 0x01, 0x08, 0x40
SEQUENCE_NUMBER_SUPPRESSED, HAS_INFORMATION_ELEMENTS = 0x100, 0x200
VERSION_2015 = 2


@kernel
def read_integer(frame: Array, offset: int, size: int, is_big_endian: bool) -> int:
    """Return the integer of `size` bytes, from 0 to 8, in `frame` at `offset`."""
    value = 0
    for index in range(size):
        value = value << 8 | read_u8(frame, offset + (index if is_big_endian else size - 1 - index))
    return value


@kernel
def derive_interface_id(address: int, size: int) -> int:
    """Return the IPv6 interface identifier of the link `address` of `size` bytes; 0 if absent."""
    if size == EXTENDED_ADDRESS_SIZE:
        return address ^ UNIVERSAL_LOCAL_BIT
    return SHORT_ADDRESS_PREFIX | address if size else 0


@kernel
def decode_tap(frame: Array, offset: int) -> tuple[int, int]:
    """Return the end of the TAP header at `offset`, and the checksum size that it declares."""
    end_offset = offset + read_u16_le(frame, offset + 2)
    offset += 4
    while offset < min(end_offset, len(frame)):
        if read_u16_le(frame, offset) == 0:  # the FCS type: none, 16 bits or 32 bits
            return end_offset, 2 * (read_u8(frame, offset + 4) & 3)
        offset += 4 + ((read_u16_le(frame, offset + 2) + 3) & ~3)
    return end_offset, 0


@kernel
def skip_information_elements(frame: Array, offset: int) -> int:
    """Return the offset after the header and payload information elements at `offset`."""
    while offset < len(frame):
        descriptor = read_u16_le(frame, offset)
        is_payload_element = descriptor >> 15
        offset += 2 + (descriptor & (0x7FF if is_payload_element else 0x7F))
        if descriptor >> 7 == 0x7F or descriptor >> 11 == 0x1F:  # terminators before the payload
            break
    return offset


@kernel
def locate_pan_ids(control: int, dst_size: int, src_size: int) -> tuple[bool, bool]:
    """Return whether a destination and a source PAN ID are present.

    `control` is the frame control word; `dst_size` and `src_size` are the address sizes.
    """
    is_compressed = control & PAN_ID_COMPRESSION != 0
    if control >> 12 & 3 < VERSION_2015:
        return dst_size > 0, src_size > 0 and not is_compressed
    if src_size == 0:
        return is_compressed == (dst_size == 0), False
    if dst_size == src_size == EXTENDED_ADDRESS_SIZE:
        return not is_compressed, False
    return dst_size > 0, not is_compressed


@kernel
def decode_wpan(frame: Array, layer: int, offset: int, packet: Record, lowpan: Record) -> NextLayer:
    """Decode the MAC header of the 802.15.4 variant `layer`, and remove the frame's checksum."""
    checksum_size = 2 if layer == WPAN else 0
    if layer == WPAN_TAP:
        offset, checksum_size = decode_tap(frame, offset)
    packet.end_offset -= checksum_size
    control = read_u16_le(frame, offset)
    if control & (FRAME_TYPE_MASK | SECURITY_ENABLED) != DATA_FRAME:
        return NOT_LOWPAN, offset
    dst_mode, version, src_mode = control >> 10 & 3, control >> 12 & 3, control >> 14
    if dst_mode == 1 or src_mode == 1 or version > VERSION_2015:  # reserved values
        return MALFORMED, offset
    dst_size = EXTENDED_ADDRESS_SIZE if dst_mode == 3 else dst_mode
    src_size = EXTENDED_ADDRESS_SIZE if src_mode == 3 else src_mode
    has_dst_pan_id, has_src_pan_id = locate_pan_ids(control, dst_size, src_size)

    offset += 2 if control & SEQUENCE_NUMBER_SUPPRESSED else 3
    lowpan.pan_id = read_u16_le(frame, offset) if has_dst_pan_id else 0
    offset += 2 * has_dst_pan_id
    dst_address = read_integer(frame, offset, dst_size, False)
    offset += dst_size
    if has_src_pan_id:
        lowpan.pan_id = read_u16_le(frame, offset)
        offset += 2
    src_address = read_integer(frame, offset, src_size, False)
    offset += src_size
    lowpan.src_interface_id = derive_interface_id(src_address, src_size)
    lowpan.dst_interface_id = derive_interface_id(dst_address, dst_size)

    if version == VERSION_2015 and control & HAS_INFORMATION_ELEMENTS:
        offset = skip_information_elements(frame, offset)
    if offset > packet.end_offset:
        return MALFORMED, offset
    return (LOWPAN if offset < packet.end_offset else NOT_LOWPAN), offset
