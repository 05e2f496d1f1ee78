"""Identify a flow's application protocol, and count its messages.

Each `inspect_*` function reads the `payload` of one packet and updates a flow's `messages`. There
is no reassembly: a message is seen if it starts in the first `MAX_INSPECTED_BYTES` of a frame.
"""

import numpy as np

from iotctl.capture.dtypes import LATER_FRAGMENT, MAX_INSPECTED_BYTES
from iotctl.capture.kernel.base import (
    Array,
    Record,
    hash_bytes,
    kernel,
    outlined_kernel,
    read_u8,
    read_u16,
    read_u32,
    read_u48,
)
from iotctl.capture.kernel.dns import inspect_dns
from iotctl.capture.protocols import ARP, ARP_REPLY, ARP_REQUEST, ICMP, ICMPV6, TCP, UDP
from iotctl.capture.services import TCP_APPLICATIONS, UDP_APPLICATIONS, Application


def _encode_words(*texts: bytes) -> tuple[int, ...]:
    """Return each of `texts` as a big-endian integer."""
    return tuple(int.from_bytes(text) for text in texts)


HTTP_METHODS = _encode_words(b"GET ", b"POST", b"HEAD", b"PUT ", b"DELE", b"OPTI", b"PATC")
RTSP_STARTS = _encode_words(b"RTSP", b"DESC", b"SETU")
LOGIN_BANNERS = _encode_words(b"SSH-", b"RFB ")
FTP_GREETINGS = _encode_words(b"220 ", b"220-")
FTP_REFUSALS = _encode_words(b"530 ", b"535 ")
STATUS_LINE_STARTS = _encode_words(b"HTTP", b"RTSP")
MQTT_NAMES = _encode_words(b"\0\4MQTT", b"\0\6MQIs")
TELNET_REFUSALS = _encode_words(b"orrect", b"failed")
HTTP, RTSP_SCHEME, UNAUTHORIZED = _encode_words(b"HTTP", b"rtsp", b" 401")
ASCII_LOWER_CASE_BITS = 0x202020202020
MQTT_CONNECT, MQTT_CONNACK, MQTT_PUBLISH = 1, 2, 3
MODBUS_PORT, MODBUS_WRITES = 502, (5, 6, 15, 16, 21, 22, 23)
ECHO_HASH_BYTES = 32
MAX_IDENTIFYING_PACKETS = 2  # with payload, in each direction
# Rows of protocol, port and application.
PORT_APPLICATIONS = np.array(
    [(TCP, *item) for item in TCP_APPLICATIONS.items()]
    + [(UDP, *item) for item in UDP_APPLICATIONS.items()]
)


@kernel
def guess_application(protocol: int, src_port: int, dst_port: int) -> int:
    """Return the `Application` of a `protocol` flow by its `dst_port`, or else its `src_port`."""
    application = Application.UNKNOWN.value
    for index in range(len(PORT_APPLICATIONS)):
        if PORT_APPLICATIONS[index, 0] == protocol:
            if PORT_APPLICATIONS[index, 1] == dst_port:
                return int(PORT_APPLICATIONS[index, 2])
            if PORT_APPLICATIONS[index, 1] == src_port:
                application = PORT_APPLICATIONS[index, 2]
    return application


@kernel
def read_mqtt_header(payload: Array, offset: int) -> tuple[int, int]:
    """Return the offset and the length of the body of the MQTT message at `offset`."""
    length = 0
    for index in range(4):
        byte = read_u8(payload, offset + 1 + index)
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    return offset + 2 + index, length


@kernel
def identify_application(payload: Array) -> int:
    """Return the `Application` whose conversations can start with the TCP `payload`."""
    word = read_u32(payload, 0)
    if word >> 16 in (0x1603, 0x1703):
        return Application.TLS.value
    if word in LOGIN_BANNERS:
        return Application.OTHER_LOGIN.value
    if word in FTP_GREETINGS:
        return Application.FTP.value
    if 0xFFFB <= read_u16(payload, 0) <= 0xFFFE:  # an option negotiation
        return Application.TELNET.value
    if word in RTSP_STARTS or read_u32(payload, 8) == RTSP_SCHEME:
        return Application.RTSP.value
    if word == HTTP or word in HTTP_METHODS:
        return Application.HTTP.value
    if word >> 28 == MQTT_CONNECT and (
        read_u48(payload, read_mqtt_header(payload, 0)[0]) in MQTT_NAMES
    ):
        return Application.MQTT.value
    return Application.UNKNOWN.value


@kernel
def count_login_failure(messages: Record) -> None:
    """Count a refused login in `messages`."""
    messages.login_failures += 1
    messages.error_count += 1


@kernel
def inspect_mqtt(messages: Record, payload: Array) -> None:
    """Count MQTT messages up to the first implausible one, which may be part of a long message."""
    offset = 0
    while offset + 2 <= len(payload):
        first_byte = read_u8(payload, offset)
        body, length = read_mqtt_header(payload, offset)
        if first_byte >> 4 == MQTT_PUBLISH:
            if read_u16(payload, body) + 2 > length:  # the topic must fit
                return
            messages.mqtt_publishes += 1
        elif first_byte == MQTT_CONNECT << 4:
            messages.mqtt_connects += read_u48(payload, body) in MQTT_NAMES
        elif first_byte == MQTT_CONNACK << 4:
            if length >= 2 and 0 < read_u16(payload, body) <= 0xFF:
                messages.mqtt_refusals += 1
                count_login_failure(messages)
        elif first_byte < 0x40:
            return
        offset = body + length


@outlined_kernel
def inspect_modbus(messages: Record, payload: Array, is_request: bool) -> None:
    """Count Modbus writes if `is_request`, and exceptions otherwise."""
    offset = 0
    while offset + 8 <= len(payload) and 2 <= read_u32(payload, offset + 2) <= 254:
        function_code = read_u8(payload, offset + 7)
        if is_request:
            messages.modbus_writes += function_code in MODBUS_WRITES
        elif function_code & 0x80:
            messages.modbus_exceptions += 1
            messages.error_count += 1
        offset += 6 + read_u16(payload, offset + 4)


@kernel
def inspect_coap(messages: Record, payload: Array) -> None:
    """Count a CoAP request or error response."""
    code = read_u8(payload, 1)
    if len(payload) >= 4 and read_u8(payload, 0) >> 6 == 1:
        messages.coap_requests += 1 <= code <= 7
        if code >> 5 in (4, 5):
            messages.coap_errors += 1
            messages.error_count += 1


@outlined_kernel
def inspect_telnet(messages: Record, payload: Array) -> None:
    """Count a login failure if the text contains "incorrect" or "failed", in any letter case."""
    window = 0
    for offset in range(len(payload)):
        window = (window & 0xFFFFFFFFFF) << 8 | read_u8(payload, offset)
        if window | ASCII_LOWER_CASE_BITS in TELNET_REFUSALS:
            count_login_failure(messages)
            return


@outlined_kernel
def inspect_echo(messages: Record, packet: Record, frame: Array) -> None:
    """Compare the ICMP `packet` in `frame`, if it is an echo, with the latest echo request."""
    request_type, reply_type = (8, 0) if packet.protocol == ICMP else (128, 129)
    message_type = packet.message_type >> 8
    start, size = packet.payload_offset, packet.payload_length
    if message_type not in (request_type, reply_type) or packet.header_length < 8:
        return
    echo_id = read_u32(frame, start - 4)  # the identifier and the sequence number
    data_hash = np.uint32(hash_bytes(0, frame, start, start + min(size, ECHO_HASH_BYTES)))
    is_resized = messages.echo_requests != 0 and size != messages.last_echo_size
    messages.echo_max_size = max(messages.echo_max_size, size)
    if message_type == request_type:
        messages.echo_requests += 1
        messages.echo_size_changes += is_resized
        messages.last_echo_id, messages.last_echo_size = echo_id, size
        messages.last_hash = data_hash
    elif messages.echo_requests and echo_id == messages.last_echo_id:
        messages.echo_mismatches += is_resized or data_hash != messages.last_hash


@kernel
def inspect_arp(messages: Record, packet: Record, direction: int) -> None:
    """Match the ARP `packet`, sent in `direction`, with the other side's requests."""
    messages.arp_conflicts += packet.is_arp_conflict
    if packet.is_arp_conflict and not packet.is_first_owner:
        messages.arp_conflict_mac = packet.arp_mac
    messages.arp_announcements += packet.addresses[1] == packet.addresses[3]
    messages.last_arp_macs[direction] = packet.arp_mac
    messages.has_shared_mac |= messages.last_arp_macs[1 - direction] == packet.arp_mac != 0
    if packet.message_type == ARP_REQUEST:
        messages.arp_pending_requests[direction] += 1
    elif packet.message_type == ARP_REPLY and messages.arp_pending_requests[1 - direction]:
        messages.arp_pending_requests[1 - direction] -= 1
    elif packet.message_type == ARP_REPLY:
        messages.arp_unsolicited_replies += 1


@kernel
def inspect_payload(meter: Record, flow: Record, payload: Array) -> None:
    """Inspect the TCP or UDP `payload` of `meter.packet` as the application of `flow`."""
    packet, messages, application = meter.packet, flow.messages, flow.application
    word = read_u32(payload, 0)
    if application == Application.DNS.value:
        # Over TCP a message follows its length. A long one continues in segments without a header.
        prefix_size = 2 if packet.protocol == TCP else 0
        if not prefix_size or word >> 16 >= packet.payload_length - 2:
            inspect_dns(meter.histogram, messages, payload[prefix_size:])
    elif application == Application.MQTT.value:
        inspect_mqtt(messages, payload)
    elif application in (Application.HTTP.value, Application.RTSP.value):
        messages.http_requests += application == Application.HTTP.value and word in HTTP_METHODS
        if word in STATUS_LINE_STARTS and read_u32(payload, 8) == UNAUTHORIZED:
            count_login_failure(messages)
    elif application == Application.COAP.value:
        inspect_coap(messages, payload)
    elif application == Application.MODBUS.value:
        inspect_modbus(messages, payload, packet.dst_port == MODBUS_PORT)
    elif application == Application.TELNET.value:
        inspect_telnet(messages, payload)
    elif application == Application.FTP.value and word in FTP_REFUSALS:
        count_login_failure(messages)


@kernel
def inspect_packet(meter: Record, flow: Record, frame: Array, direction: int) -> None:
    """Update the messages of `flow` with `meter.packet`, sent in `direction` as `frame`."""
    packet, frame = meter.packet, frame[:MAX_INSPECTED_BYTES]
    if packet.fragment_type == LATER_FRAGMENT:
        return
    if packet.protocol == ARP:
        inspect_arp(flow.messages, packet, direction)
    elif packet.protocol in (ICMP, ICMPV6):
        inspect_echo(flow.messages, packet, frame)
    elif packet.payload_length:
        payload = frame[packet.payload_offset : packet.payload_offset + packet.payload_length]
        is_early = flow.sides[direction].data_packets <= MAX_IDENTIFYING_PACKETS
        if packet.protocol == TCP and is_early and not flow.is_identified:
            application = identify_application(payload)
            if application != Application.UNKNOWN.value:
                flow.application, flow.is_identified = application, True
        inspect_payload(meter, flow, payload)
