"""The conversations and packets of one site, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from iotctl.simulation.sampler import Integers

# ICMP messages, as type << 8 | code.
ECHO_REPLY, PORT_UNREACHABLE, ECHO_REQUEST, TIME_EXCEEDED = 0x0000, 0x0303, 0x0800, 0x0B00

# A host is its IPv4 address as an integer. Its MAC and IPv6 addresses are derived from that.
CONVERSATION = np.dtype(
    [
        *((name, "i8") for name in ("client", "server", "client_port", "server_port", "protocol")),
        ("is_ipv6", "?"),
        ("is_attack", "?"),
        ("episode", "i8"),
        # The host whose MAC sends for the client or the server, if it is not their own.
        ("client_impostor", "i8"),
        ("server_impostor", "i8"),
        # The outer addresses, if the conversation is encapsulated in GRE.
        ("tunnel_source", "i8"),
        ("tunnel_destination", "i8"),
    ],
    align=True,
)
PACKET = np.dtype(
    [
        ("time", "f8"),  # seconds since the start of the site's capture
        ("conversation", "i4"),
        ("message", "i4"),  # index into `Traffic.heads`
        ("size", "i4"),  # payload bytes
        ("control", "u2"),  # TCP flags, ICMP message or ARP operation
        ("is_reply", "?"),
    ],
    align=True,
)

type Records = NDArray[np.void]


class Message(NamedTuple):
    """A payload of `size` bytes: `head`, which holds the protocol fields, and then zeros."""

    head: bytes
    size: int


class RecordBuffer:
    """A growing array of records of one `dtype`."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._records = np.zeros(4096, dtype)
        self.count = 0

    @property
    def records(self) -> Records:
        """A view of the records so far."""
        return self._records[: self.count]

    def allocate_records(self, count: int) -> Records:
        """Append `count` zeroed records, and return a view that is valid until the next call."""
        start = self.count
        if start + count > len(self._records):
            grown = np.zeros(2 * (start + count), self._records.dtype)
            grown[:start] = self.records
            self._records = grown
        self.count += count
        return self._records[start : self.count]


class Traffic:
    """Conversations, their packets in the order of generation, and the payloads' first bytes."""

    def __init__(self) -> None:
        self.conversations = RecordBuffer(CONVERSATION)
        self.packets = RecordBuffer(PACKET)
        self.heads = [b""]

    def add_messages(self, messages: Sequence[Message]) -> tuple[Integers, Integers]:
        """Store the heads of `messages`, and return their indices and sizes."""
        indices = np.arange(len(self.heads), len(self.heads) + len(messages))
        self.heads += [message.head for message in messages]
        return indices, np.array([message.size for message in messages])
