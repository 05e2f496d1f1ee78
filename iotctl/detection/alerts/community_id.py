"""Community ID version 1: the flow hash that Zeek and Suricata also write.

https://github.com/corelight/community-id-spec
"""

import base64
import hashlib
import socket
import struct

from iotctl.capture.protocols import ICMP, ICMPV6, PROTOCOLS_WITH_PORTS

_SEED = b"\0\0"
_REQUEST_REPLY_TYPES = {
    ICMP: ((8, 0), (10, 9), (13, 14), (15, 16), (17, 18)),
    ICMPV6: ((128, 129), (130, 131), (133, 134), (135, 136), (139, 140), (144, 145)),
}
# For these ICMP messages, the type and the type of the opposite direction replace the two ports.
_OPPOSITE_TYPES = {
    (protocol, message_type): opposite_type
    for protocol, pairs in _REQUEST_REPLY_TYPES.items()
    for pair in pairs
    for message_type, opposite_type in (pair, pair[::-1])
}


def compute_community_id(
    protocol: int, src_ip: str, dst_ip: str, src_port: int, dst_port: int
) -> str | None:
    """Return the Community ID of a flow from `src_ip` to `dst_ip`, or None if it is not IP.

    If `protocol` is ICMP or ICMPv6, `src_port` and `dst_port` are the message's type and code.
    """
    is_icmp = protocol in _REQUEST_REPLY_TYPES
    is_bidirectional = not is_icmp or (protocol, src_port) in _OPPOSITE_TYPES
    dst_port = _OPPOSITE_TYPES.get((protocol, src_port), dst_port)
    address_family = socket.AF_INET6 if ":" in src_ip else socket.AF_INET
    try:
        source = socket.inet_pton(address_family, src_ip), src_port
        target = socket.inet_pton(address_family, dst_ip), dst_port
        if is_bidirectional and target < source:
            source, target = target, source
        key = _SEED + source[0] + target[0] + struct.pack("!Bx", protocol)
        if protocol in PROTOCOLS_WITH_PORTS or is_icmp:
            key += struct.pack("!HH", source[1], target[1])
    except OSError, ValueError, struct.error:  # ARP, or an invalid value in a data set
        return None
    return "1:" + base64.b64encode(hashlib.sha1(key, usedforsecurity=False).digest()).decode()
