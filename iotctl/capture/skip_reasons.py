"""The reasons for which a packet is counted but not added to a flow."""

from enum import IntEnum


class SkipReason(IntEnum):
    """The code that the kernel counts a skipped packet under. Codes are not stored in files."""

    NOT_IP = 1
    MALFORMED = 2
    HEADERS_TRUNCATED = 3
    TOO_DEEP = 4
    WIFI_ENCRYPTED = 5
    WIFI_CONTROL = 6
    IEEE_802_15_4 = 7
    BLUETOOTH = 8
    UNKNOWN_LINK = 9
    V4_NOT_IPV4 = 10
    V4_REPEATED_FIN = 11
    V4_SINGLE_PACKET = 12
    DUPLICATE = 13


# For each reason: its key in the recipe, which must not change, and its text in the summary.
SKIP_REASONS = {
    SkipReason.NOT_IP: ("not_ip", "neither IP nor ARP"),
    SkipReason.MALFORMED: ("malformed", "malformed"),
    SkipReason.HEADERS_TRUNCATED: ("headers_cut", "with headers truncated by the snap length"),
    SkipReason.TOO_DEEP: ("too_deep", "nested too deeply"),
    SkipReason.WIFI_ENCRYPTED: ("wifi_encrypted", "encrypted Wi-Fi"),
    SkipReason.WIFI_CONTROL: ("wifi_control", "Wi-Fi management and control"),
    SkipReason.IEEE_802_15_4: ("ieee_802_15_4", "IEEE 802.15.4 without readable IPv6"),
    SkipReason.BLUETOOTH: ("bluetooth", "Bluetooth"),
    SkipReason.UNKNOWN_LINK: ("unknown_link", "of an unsupported link type"),
    SkipReason.DUPLICATE: ("duplicate", "copies of the same packet, as from a mirror port"),
    SkipReason.V4_NOT_IPV4: ("v4_not_ipv4", "IPv6 or ARP, which v4 ignores"),
    SkipReason.V4_REPEATED_FIN: ("v4_repeated_fin", "repeated FINs, which v4 discards"),
    SkipReason.V4_SINGLE_PACKET: ("v4_single_packet", "one-packet flows, which v4 discards"),
}
