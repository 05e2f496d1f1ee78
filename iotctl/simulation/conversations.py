"""The operations with which scenarios script many similar conversations at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from iotctl.capture.protocols import (
    ACK,
    ARP,
    ARP_REPLY,
    ARP_REQUEST,
    FIN,
    ICMP,
    PSH,
    RST,
    SYN,
    TCP,
    UDP,
)
from iotctl.simulation.messages import QUOTED_DATAGRAM
from iotctl.simulation.sampler import Integers, Mask, Seconds
from iotctl.simulation.site import Site
from iotctl.simulation.traffic import ECHO_REPLY, ECHO_REQUEST, PORT_UNREACHABLE, Message

type Values = int | Integers  # one value for all conversations, or one for each
type Messages = Sequence[Message]

_DEFAULT_CONTROL = {
    TCP: (PSH | ACK, PSH | ACK),
    ICMP: (ECHO_REQUEST, ECHO_REPLY),
    ARP: (ARP_REQUEST, ARP_REPLY),
}


@dataclass
class Conversations:
    """Conversations of one `protocol`. Each operation adds packets and advances `times`.

    A list of messages holds variants: consecutive packets use consecutive variants, so the n-th
    response of `exchange_messages` belongs to its n-th request.

    Attributes:
        indices: The conversations' indices in `site.traffic`.
        times: The time of each conversation's next packet.
        latency: The delay in seconds from a packet to its reply.
    """

    site: Site
    protocol: int
    indices: Integers
    times: Seconds
    latency: float

    def __len__(self) -> int:
        return len(self.indices)

    def get_field(self, name: str) -> Integers:
        """Return the `CONVERSATION` field `name` of each conversation."""
        return self.site.traffic.conversations.records[name][self.indices]

    def set_fields(self, **values: Values) -> Self:
        """Set the `CONVERSATION` fields that `values` names."""
        for name, value in values.items():
            self.site.traffic.conversations.records[name][self.indices] = value
        return self

    def select(self, mask: Mask) -> Self:
        """Return the conversations where `mask` is True."""
        return replace(self, indices=self.indices[mask], times=self.times[mask])

    def sample(self, probability: float) -> Self:
        """Return each conversation with `probability`."""
        return self.split(probability)[0]

    def split(self, probability: float) -> tuple[Self, Self]:
        """Return two disjoint parts; a conversation is in the first with `probability`."""
        mask = self.site.random.draw_mask(probability, len(self))
        return self.select(mask), self.select(~mask)

    def wait(self, seconds: float | Seconds) -> Self:
        """Delay the next packet by `seconds`."""
        self.times = self.times + seconds
        return self

    def send(
        self,
        messages: Messages = (),
        control: int | None = None,
        count: Values = 1,
        interval: float = 0.0,
        is_reply: bool = False,
    ) -> Self:
        """Send `count` packets, `interval` seconds apart, from the client.

        `control` is the TCP flags, the ICMP message or the ARP operation; the default is data, an
        echo request or an ARP request. With `is_reply`, the server sends a reply.
        """
        self._add_packets(messages, control, count, interval, is_reply)
        return self.wait((count - 1) * interval + self.latency)

    def send_reply(
        self,
        messages: Messages = (),
        control: int | None = None,
        count: Values = 1,
        interval: float = 0.0,
    ) -> Self:
        """Send packets from the server; the parameters are those of `send`."""
        return self.send(messages, control, count, interval, is_reply=True)

    def exchange_messages(
        self, requests: Messages, responses: Messages, count: Values = 1, interval: float = 0.0
    ) -> Self:
        """Send `count` requests, `interval` seconds apart, and a response to each.

        In TCP, each side at times acknowledges in a separate packet. Without `responses`, the
        server only acknowledges.
        """
        self._add_packets(requests, None, count, interval, False)
        if self.protocol == TCP and (not responses or self.site.random.draw_boolean(0.5)):
            self.wait(self.latency)._add_packets((), ACK, count, interval, True)
        if responses or self.protocol != TCP:
            self.wait(self.latency)._add_packets(responses, None, count, interval, True)
        if self.protocol == TCP and responses and self.site.random.draw_boolean(0.7):
            self.wait(self.latency)._add_packets((), ACK, count, interval, False)
        return self.wait((count - 1) * interval + self.latency)

    def transfer_segments(
        self, segments: Messages, count: Values, rate: float, is_reply: bool
    ) -> Self:
        """Send `count` TCP segments at `rate` a second, with delayed acknowledgements."""
        ratio = self.site.random.choice((1, 2, 2, 4, 10))
        self._add_packets(segments, None, count, 1 / rate, is_reply)
        self.wait(self.latency + (ratio - 1) / rate)
        self._add_packets((), ACK, (count + ratio - 1) // ratio, ratio / rate, not is_reply)
        return self.wait(count / rate)

    def connect(self) -> Self:
        """Complete the TCP handshake."""
        return self.send(control=SYN).send_reply(control=SYN | ACK).send(control=ACK)

    def refuse_connection(self) -> Self:
        """Send a SYN, which the server answers with a RST."""
        return self.send(control=SYN).send_reply(control=RST | ACK)

    def close(self) -> Self:
        """Close the TCP connections in one of the ways that stacks do."""
        random = self.site.random
        style, by_server = random.random(), random.draw_boolean(0.35)
        if style < 0.15:
            return self.send(control=RST | ACK, is_reply=by_server)
        self.send(control=FIN | ACK, is_reply=by_server)
        if random.draw_boolean(0.4):
            self.send(control=ACK, is_reply=not by_server)
        self.send(control=FIN | ACK, is_reply=not by_server)
        return self.send(control=RST if style < 0.25 else ACK, is_reply=by_server)

    def report_unreachable(self) -> None:
        """Send an ICMP port unreachable message from each server. It is never an attack."""
        servers, clients = self.get_field("server"), self.get_field("client")
        errors = open_portless(self.site, ICMP, self.times, servers, clients)
        errors.set_fields(is_attack=False).send(QUOTED_DATAGRAM, PORT_UNREACHABLE)

    def _add_packets(
        self,
        messages: Messages,
        control: int | None,
        count: Values,
        interval: float,
        is_reply: bool,
    ) -> None:
        """Add the packets that `send` describes, without advancing `times`."""
        indices, times = self.indices, self.times
        if not isinstance(count, int) or count != 1:
            counts = np.broadcast_to(count, len(indices))
            indices = indices.repeat(counts)
            ordinals = np.arange(len(indices)) - (counts.cumsum() - counts).repeat(counts)
            times = times.repeat(counts) + ordinals * interval
        if not len(indices):
            return
        traffic = self.site.traffic
        packets = traffic.packets.allocate_records(len(indices))
        packets["time"], packets["conversation"], packets["is_reply"] = times, indices, is_reply
        default_control = _DEFAULT_CONTROL.get(self.protocol, (0, 0))[is_reply]
        packets["control"] = default_control if control is None else control
        if messages:
            heads, sizes = traffic.add_messages(messages[: len(indices)])
            variants = np.arange(len(indices)) % len(heads)
            packets["message"], packets["size"] = heads[variants], sizes[variants]


def open_conversations(
    site: Site,
    protocol: int,
    times: float | Seconds,
    clients: Values,
    servers: Values,
    server_ports: Values,
    client_ports: Values | None = None,
) -> Conversations:
    """Add conversations that start at `times` to the current episode of `site`.

    Array arguments have one length. The default for `client_ports` is distinct ephemeral ports.
    """
    count = np.broadcast(times, clients, servers, server_ports).size
    buffer = site.traffic.conversations
    indices = np.arange(buffer.count, buffer.count + count)
    records = buffer.allocate_records(count)
    records["client"], records["server"], records["protocol"] = clients, servers, protocol
    records["client_port"] = site.draw_client_ports(count) if client_ports is None else client_ports
    records["server_port"] = server_ports
    records["is_ipv6"] = site.is_ipv6 and protocol != ARP
    records["is_attack"], records["episode"] = site.is_attack, site.episode
    latency = site.random.draw_scale(0.0001, 0.08)
    return Conversations(site, protocol, indices, np.zeros(count) + times, latency)


def open_tcp(
    site: Site,
    times: float | Seconds,
    clients: Values,
    servers: Values,
    server_ports: Values,
    client_ports: Values | None = None,
) -> Conversations:
    """Add TCP conversations, without a handshake; see `open_conversations`."""
    return open_conversations(site, TCP, times, clients, servers, server_ports, client_ports)


def open_udp(
    site: Site,
    times: float | Seconds,
    clients: Values,
    servers: Values,
    server_ports: Values,
    client_ports: Values | None = None,
) -> Conversations:
    """Add UDP conversations; see `open_conversations`."""
    return open_conversations(site, UDP, times, clients, servers, server_ports, client_ports)


def open_portless(
    site: Site, protocol: int, times: float | Seconds, clients: Values, servers: Values
) -> Conversations:
    """Add conversations of a `protocol` without ports, such as ICMP or ARP."""
    return open_conversations(site, protocol, times, clients, servers, 0, 0)
