"""Format addresses as `inet_ntop` does, without a Python call for each.

Each writer appends to the byte array `text` at `offset`, and returns the next offset.
"""

import numpy as np

from iotctl.capture.dtypes import IPV4_ADDRESS, IPV6_ADDRESS, NO_ADDRESS
from iotctl.capture.kernel.base import Array, Record, kernel, mix_hash

DOT, COLON, NEWLINE = b".:\n"
DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


@kernel
def write_number(text: Array, offset: int, number: int, base: int, separator: int) -> int:
    """Write `number`, of at most four digits in `base`, followed by the byte `separator`."""
    digit_count = 1 + (number >= base) + (number >= base * base) + (number >= base * base * base)
    for index in range(digit_count - 1, -1, -1):
        text[offset + index] = DIGITS[number % base]
        number //= base
    text[offset + digit_count] = separator
    return offset + digit_count + 1


@kernel
def write_ipv4(text: Array, offset: int, address: int) -> int:
    """Write the low 32 bits of `address` in dotted decimal, followed by a newline."""
    for shift in (24, 16, 8, 0):
        offset = write_number(text, offset, address >> shift & 0xFF, 10, DOT if shift else NEWLINE)
    return offset


@kernel
def get_group(high: int, low: int, index: int) -> int:
    """Return the 16-bit group `index` of the IPv6 address with the words `high` and `low`."""
    return (high if index < 4 else low) >> (48 - 16 * (index % 4)) & 0xFFFF


@kernel
def write_ipv6(text: Array, offset: int, high: int, low: int) -> int:
    """Write the IPv6 address with the words `high` and `low`, followed by a newline."""
    # RFC 5952: the first longest run of two or more zero groups becomes "::".
    gap_start, gap_length, run = 8, 1, 0
    for index in range(8):
        run = 0 if get_group(high, low, index) else run + 1
        if run > gap_length:
            gap_start, gap_length = index + 1 - run, run
    for index in range(8):
        if not gap_start <= index < gap_start + gap_length:
            offset = write_number(text, offset, get_group(high, low, index), 16, COLON)
        elif index == gap_start:
            for _ in range(1 + (index == 0)):
                text[offset] = COLON
                offset += 1
    if gap_start + gap_length != 8:
        offset -= 1  # the last group's colon
    text[offset] = NEWLINE
    return offset + 1


@kernel
def write_mac(text: Array, offset: int, address: int) -> int:
    """Write the 48-bit `address` as six hexadecimal bytes with colons, followed by a newline."""
    for shift in range(40, -1, -8):
        text[offset] = DIGITS[address >> shift + 4 & 15]
        text[offset + 1] = DIGITS[address >> shift & 15]
        text[offset + 2] = COLON if shift else NEWLINE
        offset += 3
    return offset


@kernel
def write_address(text: Array, offset: int, address: Record) -> int:
    """Write the `ADDRESS` record `address`, which is not NO_ADDRESS, as a line."""
    if address.address_type == IPV4_ADDRESS:
        return write_ipv4(text, offset, address.low)
    if address.address_type == IPV6_ADDRESS:
        return write_ipv6(text, offset, address.high, address.low)
    return write_mac(text, offset, address.low)


@kernel
def write_address_lines(addresses: Array, cache: Array, line_numbers: Array, text: Array) -> int:
    """Write `addresses` to `text` and their `line_numbers`, and return the size of the text.

    Lines are numbered from 1, and NO_ADDRESS has the number 0. Most repeated addresses share a
    line. `cache` is zeroed, and maps a hash to an index plus 1.
    """
    offset = line_count = 0
    for index in range(len(addresses)):
        address = addresses[index]
        if address.address_type == NO_ADDRESS:
            line_numbers[index] = 0
            continue
        slot = mix_hash(mix_hash(0, address.high), address.low) & np.uint64(len(cache) - 1)
        if cache[slot]:
            cached = addresses[cache[slot] - 1]
            is_same = cached.high == address.high and cached.low == address.low
            if is_same and cached.address_type == address.address_type:
                line_numbers[index] = line_numbers[cache[slot] - 1]
                continue
        cache[slot] = index + 1
        line_count += 1
        line_numbers[index] = line_count
        offset = write_address(text, offset, address)
    return offset
