"""Payloads: well-formed protocol fields followed by filler. None contains an exploit."""

import string
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from iotctl.simulation.sampler import Sampler
from iotctl.simulation.traffic import Message

VARIANT_COUNT = 8
MAX_HEAD_BYTES = 256  # later bytes are never captured
DNS_A, DNS_CNAME, DNS_NULL, DNS_PTR, DNS_MX, DNS_TXT, DNS_KEY = 1, 5, 10, 12, 15, 16, 25
DNS_AAAA, DNS_SRV, DNS_HTTPS, DNS_ANY = 28, 33, 65, 255
DNS_SERVER_FAILURE, DNS_NO_SUCH_NAME = 2, 3
COAP_GET, COAP_POST, COAP_CONTENT, COAP_NOT_FOUND = 1, 2, 69, 132
HEXADECIMAL, BASE32 = "0123456789abcdef", string.ascii_lowercase + "234567"
BASE64 = string.ascii_letters + string.digits + "-_"
_WORDS = """
    api app auth cdn cloud config connect control data device edge east events firmware gateway home
    hub images iot log mail media metrics mobile news pool portal prod push server shop smart static
    status store stream sync telemetry time update video weather west www
"""
WORDS = _WORDS.split()
TOP_LEVEL_DOMAINS = ("com", "com", "net", "org", "io", "cn", "de", "co.uk")


def build_exact(*contents: bytes) -> list[Message]:
    """Return a message without filler for each of `contents`."""
    return [Message(content, len(content)) for content in contents]


def build_filler(size: int) -> Message:
    """Return a message of `size` bytes without protocol fields."""
    return Message(b"", size)


def draw_messages(
    random: Sampler, build_message: Callable[[int], Message], min_size: int, max_size: int
) -> list[Message]:
    """Return messages from `build_message(size)`, of one size or of several, within the bounds."""
    size = random.draw_count(min_size, max_size)
    if random.draw_boolean(0.4):
        return [build_message(size)]
    low, high = max(min_size, size // 3), min(max_size, size * 3)
    return [build_message(random.randint(low, high)) for _ in range(VARIANT_COUNT)]


def pad_text(start: str, end: str, size: int) -> Message:
    """Return `start`, letters and `end`, of `size` bytes or the minimum that they need."""
    content = (start.ljust(size - len(end), "x") + end).encode()
    return Message(content, len(content))


# DNS


class Question(NamedTuple):
    """A DNS `name` and its record type."""

    name: str
    record_type: int

    def encode(self) -> bytes:
        """Return the question in wire format."""
        labels = "".join(chr(len(label)) + label for label in self.name.split("."))
        return labels.encode() + struct.pack(">BHH", 0, self.record_type, 1)


def draw_domain(random: Sampler) -> str:
    """Return a registered domain of dictionary words."""
    name = "".join(random.choices(WORDS, k=random.randint(1, 3)))
    return f"{name}.{random.choice(TOP_LEVEL_DOMAINS)}"


def draw_host_name(random: Sampler) -> str:
    """Return an ordinary host name. Some contain a generated label, as those of CDNs do."""
    labels = random.choices(WORDS, k=random.choice((0, 1, 1, 1, 2, 3)))
    if random.draw_boolean(0.12):
        identifier = random.draw_text(
            random.choice((HEXADECIMAL, BASE32)), random.draw_count(8, 63)
        )
        labels = [identifier, "-".join(random.choices(WORDS, k=random.randint(1, 3))), *labels]
    return ".".join([*labels, draw_domain(random)])


def build_dns_query(question: Question) -> Message:
    """Return a recursive query for `question`."""
    return build_exact(struct.pack(">6H", 1, 0x0100, 1, 0, 0, 0) + question.encode())[0]


def build_dns_response(question: Question, answer_size: int, code: int = 0) -> Message:
    """Return a response with about `answer_size` bytes of records, or with the error `code`."""
    answer_count, answers, filler_size = 0, b"", 0
    if not code and question.record_type == DNS_A:
        answer_count = max(1, answer_size // 16)
        answers = struct.pack(">HHHIH4B", 0xC00C, DNS_A, 1, 60, 4, 192, 0, 2, 1) * answer_count
    elif not code:
        answer_count, filler_size = 1, answer_size
        answers = struct.pack(">HHHIH", 0xC00C, DNS_TXT, 1, 60, answer_size)
    head = struct.pack(">6H", 1, 0x8180 | code, 1, answer_count, 0, 0) + question.encode() + answers
    return Message(head, len(head) + filler_size)


# TLS, HTTP and login services


def build_tls_record(size: int) -> Message:
    """Return an application data record of `size` bytes, at least 6."""
    return Message(struct.pack(">BHH", 23, 0x0303, size - 5), size)


def _build_tls_hello(handshake_type: int, cipher_fields: bytes, size: int) -> Message:
    """Return a hello of `size` bytes, which a padding extension fills."""
    head = struct.pack(">BHHIH", 22, 0x0303, size - 5, handshake_type << 24 | size - 9, 0x0303)
    head += bytes(33) + cipher_fields
    rest = size - len(head)
    return Message(head + struct.pack(">HHH", rest - 2, 21, rest - 6), size)


def build_client_hello(size: int) -> Message:
    """Return a TLS ClientHello of `size` bytes, at least 60."""
    return _build_tls_hello(1, b"\x00\x02\xc0\x2f\x01\x00", size)


def build_server_hello(size: int) -> Message:
    """Return a TLS ServerHello of `size` bytes, at least 60."""
    return _build_tls_hello(2, b"\xc0\x2f\x00", size)


def build_http_request(size: int, method: str = "GET") -> Message:
    """Return a complete HTTP request of about `size` bytes."""
    return pad_text(f"{method} / HTTP/1.1\r\nHost: device\r\nUser-Agent: x", "\r\n\r\n", size)


def build_http_response(size: int, status: str = "200 OK") -> Message:
    """Return an HTTP response with `status` and a body of `size` bytes."""
    head = f"HTTP/1.1 {status}\r\nContent-Length: {size}\r\n\r\n".encode()
    return Message(head, len(head) + size)


def build_http_refusal(size: int) -> Message:
    """Return an HTTP 401 response with a body of `size` bytes."""
    return build_http_response(size, "401 Unauthorized")


def build_ssh_banner(size: int) -> Message:
    """Return an SSH identification line of about `size` bytes."""
    return pad_text("SSH-2.0-x", "\r\n", size)


def build_ssh_packet(size: int) -> Message:
    """Return an SSH packet of `size` bytes, at least 16, that the peer ignores."""
    return Message(struct.pack(">IBBI", size - 4, 4, 2, size - 14), size)


# IoT protocols


def _build_mqtt_packet(first_byte: int, fields: bytes, size: int) -> Message:
    """Return an MQTT packet of about `size` bytes, at most 16,383, that starts with `fields`."""
    length = max(size - 2, len(fields))
    header = bytes([first_byte])
    header += bytes([length]) if length < 128 else bytes([length & 127 | 128, length >> 7])
    return Message(header + fields, len(header) + length)


def build_mqtt_connect(size: int) -> Message:
    """Return an MQTT CONNECT of about `size` bytes."""
    client_id = b"x" * max(size - 14, 1)
    fields = b"\x00\x04MQTT\x04\x02\x00\x3c" + struct.pack(">H", len(client_id)) + client_id
    return _build_mqtt_packet(0x10, fields, 0)


def build_mqtt_publish(size: int) -> Message:
    """Return an MQTT PUBLISH of about `size` bytes."""
    return _build_mqtt_packet(0x30, b"\x00\x04data", size)


def repeat_message(message: Message, count: int) -> Message:
    """Return `count` copies of `message` in one segment, as TCP coalesces consecutive writes."""
    copy = message.head.ljust(message.size, b"\0")
    return Message(copy * min(count, MAX_HEAD_BYTES // message.size + 1), message.size * count)


def build_coap(code: int, size: int) -> Message:
    """Return a CoAP message of `size` bytes, at least 6: a request if `code` is below 32."""
    return Message(bytes([0x40 if code < 32 else 0x60, code, 0, 1, 0xFF]), size)


def build_modbus_exchange(function: int, register_count: int, fails: bool) -> Sequence[Message]:
    """Return a request and its response: a read (`function` 3 or 4) or a write (6)."""
    request = struct.pack(">BHH", function, 0, register_count)
    if fails:
        response = bytes([function | 0x80, 2])
    elif function == 6:
        response = request
    else:
        response = bytes([function, 2 * register_count]) + bytes(2 * register_count)
    return build_exact(*(struct.pack(">3HB", 1, 0, len(p) + 1, 1) + p for p in (request, response)))


def build_snmp(size: int, is_response: bool = False) -> Message:
    """Return an SNMPv2c request or response of `size` bytes, at least 50, with one variable."""
    head = b""
    for tag, fields in (
        (0x30, b"\x02\x01\x01\x04\x06public"),
        (0xA2 if is_response else 0xA0, b"\x02\x01\x01\x02\x01\x00\x02\x01\x00"),
        (0x30, b""),
        (0x30, b"\x06\x08\x2b\x06\x01\x02\x01\x01\x01\x00"),
        (0x04, b""),
    ):
        head += struct.pack(">BBH", tag, 0x82, size - len(head) - 4) + fields
    return Message(head, size)


def build_ssdp(start_line: str, size: int) -> Message:
    """Return an SSDP message of about `size` bytes."""
    return pad_text(f"{start_line}\r\nST: upnp:rootdevice\r\nUSN: x", "\r\n\r\n", size)


def build_esp(size: int) -> Message:
    """Return an IPsec ESP packet of `size` bytes, at least 16."""
    return Message(struct.pack(">II", 0x1000, 1), size)


MQTT_ACCEPTED = build_exact(b"\x20\x02\x00\x00")
MQTT_REFUSED = build_exact(b"\x20\x02\x00\x05")
MQTT_PING, MQTT_PONG = build_exact(b"\xc0\x00"), build_exact(b"\xd0\x00")
MQTT_ACKNOWLEDGED = build_exact(b"\x40\x02\x00\x01")
MQTT_DISCONNECT = build_exact(b"\xe0\x00")
NTP_REQUEST, NTP_RESPONSE = [Message(b"\x23", 48)], [Message(b"\x24\x02", 48)]
NTP_MONITOR_LIST = [Message(b"\xd7\x00\x03\x2a\x00\x06\x00\x48", 440)]
DHCP_REQUEST, DHCP_RESPONSE = [Message(b"\x01\x01\x06", 300)], [Message(b"\x02\x01\x06", 300)]
FTP_GREETING = build_exact(b"220 FTP server ready\r\n")
FTP_USER, FTP_PASSWORD = build_exact(b"USER user\r\n"), build_exact(b"PASS xxxxxxxx\r\n")
FTP_PROMPT = build_exact(b"331 Password required\r\n")
FTP_ACCEPTED = build_exact(b"230 Login successful\r\n")
FTP_REFUSED = build_exact(b"530 Login incorrect\r\n")
TELNET_OPTIONS = build_exact(b"\xff\xfd\x18\xff\xfd\x20\xff\xfd\x23\xff\xfd\x27")
TELNET_LOGIN, TELNET_PROMPT = build_exact(b"login: "), build_exact(b"Password: ")
TELNET_LINE = build_exact(b"xxxxx\r\n", b"xxxxxxxx\r\n")
TELNET_ACCEPTED, TELNET_REFUSED = build_exact(b"\r\n# "), build_exact(b"\r\nLogin incorrect\r\n")
# The IPv4 and UDP headers that an ICMP error quotes.
QUOTED_DATAGRAM = build_exact(
    bytes.fromhex("4500001c000000004011f6cdc0000201c0000202c350c35100080000")
)
