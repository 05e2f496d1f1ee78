"""Decode the headers below IP.

Each decoder reads one header of `frame`, and returns the next layer and its offset. A layer is an
EtherType, one of the codes defined here, or a negated `SkipReason`.
"""

from iotctl.capture.dtypes import MAX_HEADERS
from iotctl.capture.kernel.base import (
    Array,
    kernel,
    outlined_kernel,
    read_u8,
    read_u16,
    read_u16_le,
    read_u32,
)
from iotctl.capture.protocols import ARP, LINK_ETHERNET, LINK_RAW_IP
from iotctl.capture.skip_reasons import SkipReason

IPV4, IPV6, ETHERNET, PPP, MPLS, PPPOE = 0x800, 0x86DD, 0x6558, 0x880B, 0x8847, 0x8864
VLANS = (0x8100, 0x88A8, 0x9100, 0x9200)
MPLS_MULTICAST = 0x8848
LLC = 1500  # an EtherType field up to this value is a length, and an LLC header follows
EDSA_TAG, BROADCOM_TAG, REALTEK_TAG = 0xDADA, 0x8874, 0x8899  # EtherTypes of switch tags
ANY_IP, WIFI, PADDED_WIFI, RADIOTAP, PRISM, DONE = range(0x10000, 0x10006)
# Ethernet with a switch tag of 4 or 8 bytes between its addresses and its EtherType.
TAGGED_ETHERNET_4, TAGGED_ETHERNET_8 = 0x10006, 0x10007
ETHERNET_LAYERS = (ETHERNET, TAGGED_ETHERNET_4, TAGGED_ETHERNET_8)
# The layers from WPAN up to TRANSPORT belong to `kernel.lowpan`. WPAN ends with a 16-bit checksum.
WPAN, WPAN_WITHOUT_CHECKSUM, WPAN_TAP, LOWPAN, IPHC = range(0x11000, 0x11005)
TRANSPORT = 0x20000  # plus an IP protocol number

NOT_IP, MALFORMED = -SkipReason.NOT_IP.value, -SkipReason.MALFORMED.value
HEADERS_TRUNCATED, TOO_DEEP = -SkipReason.HEADERS_TRUNCATED.value, -SkipReason.TOO_DEEP.value
UNKNOWN_LINK = -SkipReason.UNKNOWN_LINK.value
PPI_LINK = 192

NextLayer = tuple[int, int]


@kernel
def get_link_type(frame: Array, link: int) -> int:
    """Return `link`, or for PPI the link type that the header of `frame` encapsulates."""
    return read_u16_le(frame, 4) if link == PPI_LINK else link


@kernel
def decode_first_layer(frame: Array, link: int) -> NextLayer:
    """Decode the header of the link type `link`, a LINKTYPE_ value of tcpdump.org."""
    if link == LINK_ETHERNET:
        return ETHERNET, 0
    return decode_rare_link_type(frame, link)


@outlined_kernel
def decode_rare_link_type(frame: Array, link: int) -> NextLayer:
    """Do as `decode_first_layer`, after the PPI header if `link` has one."""
    start = 0
    if link == PPI_LINK:
        start = read_u16_le(frame, 2)
        if start >= len(frame):
            return HEADERS_TRUNCATED, 0
        if start < 8 or has_ppi_checksum_error(frame, start):
            return MALFORMED, 0
    layer, offset = decode_link_type(frame[start:], get_link_type(frame, link))
    return layer, start + offset


@kernel
def has_ppi_checksum_error(frame: Array, size: int) -> bool:
    """Return True if the PPI header of `size` bytes marks the 802.11 checksum as invalid."""
    padding = 3 * (read_u8(frame, 1) & 1)  # fields may be aligned to 4 bytes
    offset = 8
    while offset < size:
        if read_u16_le(frame, offset) == 2:  # the 802.11-Common field
            return read_u8(frame, offset + 12) & 4 != 0
        offset += 4 + ((read_u16_le(frame, offset + 2) + padding) & ~padding)
    return False


@kernel
def decode_link_type(frame: Array, link: int) -> NextLayer:
    """Do as `decode_first_layer` for every `link` except PPI."""
    if link == LINK_ETHERNET:
        return ETHERNET, 0
    if link == 113:  # Linux cooked
        return read_u16(frame, 14), 16
    if link == 276:  # Linux cooked v2
        return read_u16(frame, 0), 20
    if link in (12, 14, LINK_RAW_IP, 228, 229):
        return ANY_IP, 0
    is_loopback = link in (0, 108)  # an address family in either byte order, or else as PPP
    if is_loopback and read_u8(frame, 0) | read_u8(frame, 3) in (2, 10, 23, 24, 28, 30):
        return ANY_IP, 4
    if is_loopback or link in (9, 50, 104):
        is_cisco_hdlc = read_u8(frame, 0) & 0x7F == 0x0F
        return (read_u16(frame, 2), 4) if is_cisco_hdlc else (PPP, 0)
    if link == 51:
        return PPPOE, 0
    if link == 239:
        return decode_nflog(frame)
    if link == 105:
        return WIFI, 0
    if link == 127:
        return RADIOTAP, 0
    if link in (119, 163):  # Prism and AVS
        return PRISM, 0
    if link in (281, 284):  # Broadcom, Marvell DSA
        return TAGGED_ETHERNET_4, 0
    if link == 282:  # Broadcom, with the tag before the addresses
        return ETHERNET, 4
    if link == 285:  # Marvell EDSA, whose EtherType is configurable
        return TAGGED_ETHERNET_8, 0
    if link in (195, 215):  # 215 starts with the physical layer's preamble and header
        return WPAN, (6 if link == 215 else 0)
    if link in (230, 283):
        return (WPAN_TAP if link == 283 else WPAN_WITHOUT_CHECKSUM), 0
    if link == 191:  # 802.15.4 with padded addresses, from obsolete Linux drivers
        return -SkipReason.IEEE_802_15_4.value, 0
    if link in (187, 201, 251, 254, 255, 256, 272):
        return -SkipReason.BLUETOOTH.value, 0
    return UNKNOWN_LINK, 0


@kernel
def decode_nflog(frame: Array) -> NextLayer:
    """Skip the NFLOG attributes that precede the payload."""
    offset = 4
    for _ in range(MAX_HEADERS):
        # Attributes are in the writer's byte order, detectable from their small type numbers.
        attribute_type = read_u8(frame, offset + 2) | read_u8(frame, offset + 3)
        size = (
            read_u16_le(frame, offset)
            if read_u8(frame, offset + 2) & 0x3F
            else read_u16(frame, offset)
        )
        if size < 4:
            return NOT_IP, offset
        if attribute_type == 9:  # the payload
            return (ARP if read_u8(frame, 0) == 3 else ANY_IP), offset + 4
        offset += (size + 3) & ~3
    return TOO_DEEP, offset


@kernel
def decode_radiotap(frame: Array, start: int) -> NextLayer:
    """Decode the radiotap header at `start` for its checksum and padding flags."""
    size, present = read_u16_le(frame, start + 2), read_u8(frame, start + 4)
    offset = 8
    while offset < size and read_u8(frame, start + offset - 1) & 0x80:  # another presence bitmap
        offset += 4
    if present & 1:  # an aligned timer comes before the flags
        offset = ((offset + 7) & ~7) + 8
    flags = read_u8(frame, start + offset) if present & 2 else 0
    if size < 8 or flags & 0x40:  # the radio reported a bad checksum
        return MALFORMED, 0
    return (PADDED_WIFI if flags & 0x20 else WIFI), start + size


@kernel
def decode_wifi(frame: Array, offset: int, is_padded: bool) -> NextLayer:
    """Decode the 802.11 header at `offset`; if `is_padded`, its size is a multiple of 4."""
    control, flags = read_u8(frame, offset), read_u8(frame, offset + 1)
    if control & 3:
        return MALFORMED, offset
    if control & 0x4C != 0x08:  # not data, or data without a body
        return -SkipReason.WIFI_CONTROL.value, offset
    if flags & 0x40:
        return -SkipReason.WIFI_ENCRYPTED.value, offset
    size = 30 if flags & 3 == 3 else 24
    subframe_header = 0
    if control & 0x80:  # quality of service
        subframe_header = 14 if read_u8(frame, offset + size) & 0x80 else 0
        size += 6 if flags & 0x80 else 2
    if is_padded:
        size = (size + 3) & ~3
    offset += size + subframe_header
    # An 802.11s mesh control field starts with its number of extra addresses, and LLC/SNAP with
    # 0xAA. The QoS bit that announces the field has other meanings outside a mesh.
    address_count = read_u8(frame, offset)
    if control & 0x80 and flags & 2 and address_count < 3:
        offset += 6 + 6 * address_count
    return LLC, offset


@kernel
def decode_ppp(frame: Array, offset: int) -> NextLayer:
    """Decode the PPP header at `offset`."""
    if read_u16(frame, offset) == 0xFF03:
        offset += 2
    size = 1 if read_u8(frame, offset) & 1 else 2  # the protocol field may be compressed
    protocol = read_u8(frame, offset) if size == 1 else read_u16(frame, offset)
    if protocol in (0x21, 0x57):
        return ANY_IP, offset + size
    return (MPLS if protocol in (0x281, 0x283) else NOT_IP), offset + size


@kernel
def get_switch_header_size(frame: Array, layer: int, offset: int) -> int:
    """Return the bytes from `offset` through the EtherType if `layer` has a switch tag, else 0."""
    if layer in (TAGGED_ETHERNET_4, TAGGED_ETHERNET_8):
        return 18 if layer == TAGGED_ETHERNET_4 else 22
    if layer == REALTEK_TAG:  # other Realtek protocols share the EtherType
        protocol = read_u8(frame, offset)
        return 8 if protocol == 4 else 4 if protocol >> 4 == 0xA else 0
    return 8 if layer == EDSA_TAG else 6 if layer == BROADCOM_TAG else 0


@kernel
def decode_link_header(frame: Array, layer: int, offset: int) -> NextLayer:
    """Decode the header of type `layer` at `offset`."""
    if layer == ETHERNET:
        return read_u16(frame, offset + 12), offset + 14
    if layer in VLANS:
        return read_u16(frame, offset + 2), offset + 4
    return decode_rare_link_header(frame, layer, offset)


@outlined_kernel
def decode_rare_link_header(frame: Array, layer: int, offset: int) -> NextLayer:
    """Do as `decode_link_header` for every `layer` except Ethernet and VLANs."""
    if layer == ANY_IP:
        version = read_u8(frame, offset) >> 4
        return (IPV4 if version == 4 else IPV6 if version == 6 else NOT_IP), offset
    if layer in (MPLS, MPLS_MULTICAST):
        if not read_u8(frame, offset + 2) & 1:
            return MPLS, offset + 4
        is_pseudowire = read_u8(frame, offset + 4) >> 4 == 0
        return (ETHERNET, offset + 8) if is_pseudowire else (ANY_IP, offset + 4)
    if layer == PPPOE:
        return PPP, offset + 6
    if layer == PPP:
        return decode_ppp(frame, offset)
    if layer in (WIFI, PADDED_WIFI):
        return decode_wifi(frame, offset, layer == PADDED_WIFI)
    if layer == RADIOTAP:
        return decode_radiotap(frame, offset)
    if layer == PRISM:  # both link types are used for both headers; AVS has a magic number
        is_avs = read_u32(frame, offset) >> 4 == 0x8021100
        return WIFI, offset + (read_u32(frame, offset + 4) if is_avs else 144)
    size = get_switch_header_size(frame, layer, offset)
    if size:
        return read_u16(frame, offset + size - 2), offset + size
    if (
        layer <= LLC
        and read_u32(frame, offset) == 0xAAAA0300
        and read_u16(frame, offset + 4) in (0, 0xF8)
    ):
        return read_u16(frame, offset + 6), offset + 8
    return NOT_IP, offset
