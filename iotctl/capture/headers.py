"""Parse the file, section and interface headers of pcap and pcapng; the kernel reads the rest."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from iotctl.capture.dtypes import MAX_INTERFACES, MAX_RECORD_BYTES

SECTION_MAGIC = b"\n\r\r\n"
BYTE_ORDERS = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}
# For each magic number: the ticks per second, and the size of a record header.
PCAP_VARIANTS = {0xA1B2C3D4: (10**6, 16), 0xA1B23C4D: (10**9, 16), 0xA1B2CD34: (10**6, 24)}
PCAP_MAGICS = {
    struct.pack(f"{byte_order}I", magic): (byte_order, *variant)
    for magic, variant in PCAP_VARIANTS.items()
    for byte_order in "<>"
}
PCAP_HEADER_SIZE = 24
RESOLUTION_OPTION, OFFSET_OPTION = 9, 14


class CorruptCaptureError(Exception):
    """The capture is invalid at the reader's position; the message says how."""


class Interface(NamedTuple):
    """The link type, snap length and timestamp format of one capture interface."""

    link: int
    snap_length: int
    ticks_per_s: int = 10**6
    offset_s: int = 0


@dataclass(frozen=True)
class Position:
    """The uncompressed offset of a capture's next record, and the headers needed to parse it."""

    offset: int = 0
    is_pcapng: bool = False
    byte_order: str = "<"
    record_header_size: int = 0
    interfaces: tuple[Interface, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the form stored in the state of `detect`."""
        return {
            "offset": self.offset,
            "pcapng": self.is_pcapng,
            "byte_order": self.byte_order,
            "record_header": self.record_header_size,
            "interfaces": [
                [interface.link, interface.snap_length, interface.ticks_per_s, interface.offset_s]
                for interface in self.interfaces
            ],
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Return the position that `to_json` stored as `document`."""
        return cls(
            offset=document["offset"],
            is_pcapng=document["pcapng"],
            byte_order=document["byte_order"],
            record_header_size=document["record_header"],
            interfaces=tuple(Interface(*fields) for fields in document["interfaces"]),
        )


def has_magic(prefix: bytes) -> bool:
    """Return True if a capture can start with `prefix`, which may be under four bytes."""
    return any(magic.startswith(prefix[:4]) for magic in (SECTION_MAGIC, *PCAP_MAGICS))


def parse_header(position: Position, data: memoryview) -> Position | None:
    """Parse the file, section or interface header with which `data` starts at `position`.

    Return the position after it, or None if `data` does not hold all of it.
    """
    prefix = bytes(data[:12])
    if len(prefix) < 12:
        return None
    if prefix[:4] in PCAP_MAGICS:
        return _parse_pcap_header(data) if len(data) >= PCAP_HEADER_SIZE else None
    is_section = prefix[:4] == SECTION_MAGIC
    byte_order = BYTE_ORDERS.get(prefix[8:]) if is_section else position.byte_order
    if byte_order is None:
        raise CorruptCaptureError("a section has no byte-order mark")
    (size,) = struct.unpack_from(f"{byte_order}I", data, 4)
    if not (28 if is_section else 20) <= size <= MAX_RECORD_BYTES or size % 4:
        raise CorruptCaptureError(f"a block has the invalid length {size:,}")
    if len(data) < size:
        return None
    if data[size - 4 : size] != prefix[4:8]:
        raise CorruptCaptureError("a block's leading and trailing lengths differ")
    if is_section:
        return Position(position.offset + size, is_pcapng=True, byte_order=byte_order)
    if len(position.interfaces) == MAX_INTERFACES:
        raise CorruptCaptureError(f"a section has more than {MAX_INTERFACES:,} interfaces")
    interfaces = (*position.interfaces, _parse_interface(data[: size - 4], byte_order))
    return replace(position, offset=position.offset + size, interfaces=interfaces)


def _parse_pcap_header(data: memoryview) -> Position:
    """Return the position after the pcap file header with which `data` starts."""
    byte_order, ticks_per_s, record_header_size = PCAP_MAGICS[bytes(data[:4])]
    snap_length, link = struct.unpack_from(f"{byte_order}II", data, 16)
    # The high bits of `link` describe the frame check sequence.
    interface = Interface(link & 0xFFFF, snap_length, ticks_per_s)
    return Position(PCAP_HEADER_SIZE, False, byte_order, record_header_size, (interface,))


def _parse_interface(block: memoryview, byte_order: str) -> Interface:
    """Parse the pcapng interface description `block`, written in `byte_order`."""
    interface = Interface(*struct.unpack_from(f"{byte_order}HxxI", block, 8))
    offset = 16
    while offset + 4 <= len(block):
        code, size = struct.unpack_from(f"{byte_order}HH", block, offset)
        value = block[offset + 4 : offset + 4 + size]
        if code == 0:
            break
        if code == RESOLUTION_OPTION and len(value) == 1:
            base = 2 if value[0] & 0x80 else 10
            interface = interface._replace(ticks_per_s=base ** (value[0] & 0x7F))
        elif code == OFFSET_OPTION and len(value) == 8:
            interface = interface._replace(offset_s=struct.unpack(f"{byte_order}q", value)[0])
        offset += 4 + size + -size % 4
    if interface.ticks_per_s >> 64:
        raise CorruptCaptureError("an interface has an invalid time resolution")
    return interface
