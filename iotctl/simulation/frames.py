"""Render a site's packets as Ethernet frames, truncated to `SNAP_LENGTH`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from iotctl.capture.dtypes import FRAME
from iotctl.capture.protocols import (
    ACK,
    ARP,
    ARP_REQUEST,
    FIN,
    GRE,
    ICMP,
    ICMPV6,
    LINK_ETHERNET,
    SYN,
    TCP,
    UDP,
)
from iotctl.simulation.sampler import Integers, Mask
from iotctl.simulation.site import BROADCAST, Site
from iotctl.simulation.traffic import (
    ECHO_REPLY,
    ECHO_REQUEST,
    PORT_UNREACHABLE,
    TIME_EXCEEDED,
    Records,
)

SNAP_LENGTH = 256  # the flow meter inspects no later byte
# Each frame is one row of a matrix. Its payload starts in this column, and its headers end there.
PAYLOAD_COLUMN = 96
HEAD_BYTES = SNAP_LENGTH - 34  # the most payload that is captured after Ethernet and IPv4 headers
ETHER_TYPE_IPV4, ETHER_TYPE_IPV6 = 0x0800, 0x86DD
FRAGMENT_BYTES, MORE_FRAGMENTS = 1480, 0x2000
UDP_CHECKSUM_OFFSET = 6
FIRST_MULTICAST = 224 << 24
LOCAL_MAC_PREFIX = 0x02 << 40
ICMPV6_MESSAGES = {
    ECHO_REQUEST: 0x8000,
    ECHO_REPLY: 0x8100,
    PORT_UNREACHABLE: 0x0104,
    TIME_EXCEEDED: 0x0300,
}
TIME_TO_LIVE = np.array([64, 64, 128, 255, 52, 116])
TCP_WINDOWS = np.array([1024, 2144, 5840, 8192, 14600, 29200, 64240, 65535])

type Bytes = NDArray[np.uint8]
type Field = tuple[str, int | Integers]  # a big-endian dtype, and the value in each header


class Frames(NamedTuple):
    """Frames in the form that the flow meter reads: `records` of type `FRAME` point into `data`."""

    data: Bytes
    records: Records


def pack_fields(row_count: int, *fields: Field) -> Bytes:
    """Return a matrix with one header in each of `row_count` rows."""
    headers = np.empty(row_count, [("", f">{dtype}") for dtype, _ in fields])
    for name, (_, value) in zip(headers.dtype.names or (), fields, strict=True):
        headers[name] = np.asarray(value)
    return headers.view(np.uint8).reshape(row_count, headers.itemsize)


def sum_words(matrix: Bytes) -> Integers:
    """Return the sum of the 16-bit words in each row of `matrix`."""
    return matrix.view(">u2").sum(axis=1, dtype=np.int64)


def set_checksum(headers: Bytes, offset: int, other_sum: int | Integers = 0) -> None:
    """Store at `offset` the Internet checksum of `headers` and of words that sum to `other_sum`."""
    total = sum_words(headers) + other_sum
    checksums = -total % 0xFFFF
    # In UDP, zero means that there is no checksum; 0xFFFF is the same one's complement number.
    needs_ones = (checksums == 0) & ((offset == UDP_CHECKSUM_OFFSET) | (total == 0))
    headers.view(">u2")[:, offset // 2] = np.where(needs_ones, 0xFFFF, checksums)


class FrameRenderer:
    """Renders `packets` of `site`, which are in time order, from the payload outwards."""

    def __init__(self, site: Site, packets: Records) -> None:
        self._site = site
        conversations = site.traffic.conversations.records
        is_fragmentable = (conversations["protocol"] == UDP) & ~conversations["is_ipv6"]
        datagram_sizes = packets["size"].astype(np.int64) + 8
        counts = np.where(
            is_fragmentable[packets["conversation"]], -(-datagram_sizes // FRAGMENT_BYTES), 1
        )
        self._packet_indices = indices = np.arange(len(packets)).repeat(counts)
        self._fragments = np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
        self._has_more_fragments = self._fragments + 1 < counts[indices]
        self._packets = packets[indices]
        self._conversations = self._packets["conversation"]
        self._is_reply = self._packets["is_reply"]
        self._identifiers = (indices + site.random.randrange(1 << 16)) & 0xFFFF
        self._controls = self._packets["control"].astype(np.int64)
        self._is_ipv6 = self._get_field("is_ipv6").astype(bool)
        self._sources, self._destinations = self._get_ends("client", "server")
        protocols = self._get_field("protocol")
        self._protocols = np.where((protocols == ICMP) & self._is_ipv6, ICMPV6, protocols)

        heads = np.array(site.traffic.heads, f"S{HEAD_BYTES}").view(np.uint8)
        heads = heads.reshape(-1, HEAD_BYTES)
        head_indices = np.where(self._fragments, 0, self._packets["message"])
        self._payload_sums = sum_words(heads)[head_indices]
        self._matrix = np.pad(heads, ((0, 0), (PAYLOAD_COLUMN, 0)))[head_indices]
        self._starts = np.full(len(indices), PAYLOAD_COLUMN)
        # The wire length of each frame's layers so far.
        self._lengths = self._packets["size"].astype(np.int64)

    def render_frames(self, times_us: Integers) -> Frames:
        """Return the frames. `times_us` has the time of each packet, which its fragments share."""
        self._add_tcp_headers()
        self._add_udp_headers()
        self._add_icmp_headers()
        self._add_ipv6_headers()
        self._add_ipv4_headers()
        self._add_link_headers()
        records = np.zeros(len(self._starts), FRAME)
        records["time"], records["link"] = times_us[self._packet_indices], LINK_ETHERNET
        records["start"] = np.arange(len(records)) * self._matrix.shape[1] + self._starts
        records["length"] = self._lengths
        records["captured"] = np.minimum(self._lengths, SNAP_LENGTH)
        return Frames(self._matrix.ravel(), records)

    def _get_field(self, name: str) -> Integers:
        """Return the conversation field `name` for each frame."""
        return self._site.traffic.conversations.records[name][self._conversations]

    def _get_ends(self, client_field: str, server_field: str) -> tuple[Integers, Integers]:
        """Return the sender's and the receiver's value of two conversation fields."""
        client, server = self._get_field(client_field), self._get_field(server_field)
        return np.where(self._is_reply, server, client), np.where(self._is_reply, client, server)

    def _prepend_headers(self, rows: Integers, headers: Bytes) -> None:
        """Put `headers` before the layers that the frames `rows` have so far."""
        width = headers.shape[1]
        starts = self._starts[rows]
        for start in np.flatnonzero(np.bincount(starts)):
            matches = starts == start
            self._matrix[rows[matches], start - width : start] = headers[matches]
        self._starts[rows] -= width
        self._lengths[rows] += width

    def _is_local(self, hosts: Integers) -> Mask:
        """Return whether each of `hosts` is on the site's link."""
        return (hosts >> 8 == self._site.gateway >> 8) | np.isin(hosts, self._site.hosts)

    def _pack_addresses(self, rows: Integers) -> Bytes:
        """Return the IPv6 source and destination addresses of the frames `rows`."""
        fields: list[Field] = []
        for hosts in (self._sources[rows], self._destinations[rows]):
            unicast_prefixes = np.where(self._is_local(hosts), 0xFD000000, 0x26000000)
            is_multicast = hosts >= FIRST_MULTICAST
            fields += [
                ("u4", np.where(is_multicast, 0xFF020000, unicast_prefixes)),
                ("u8", 0),
                ("u4", np.where(is_multicast, hosts & 0xFF, hosts)),
            ]
        return pack_fields(len(rows), *fields)

    def _add_transport_headers(self, rows: Integers, headers: Bytes, checksum_offset: int) -> None:
        """Complete the checksum of `headers`, and prepend them to the frames `rows`."""
        sums = self._sources[rows] + self._destinations[rows]  # congruent to the sum of their words
        is_ipv6 = self._is_ipv6[rows]
        sums[is_ipv6] = sum_words(self._pack_addresses(rows[is_ipv6]))
        sums += self._protocols[rows] + self._lengths[rows] + headers.shape[1]
        sums[self._protocols[rows] == ICMP] = 0  # ICMP has no pseudo-header
        set_checksum(headers, checksum_offset, sums + self._payload_sums[rows])
        self._prepend_headers(rows, headers)

    def _compute_sequence_numbers(self, rows: Integers) -> tuple[Integers, Integers]:
        """Return the sequence and acknowledgement numbers of the TCP frames `rows`."""
        order = np.argsort(self._conversations[rows], kind="stable")
        rows = rows[order]
        conversations, flags = self._conversations[rows].astype(np.int64), self._controls[rows]
        is_reply, first_rows = self._is_reply[rows], np.searchsorted(conversations, conversations)
        consumed = self._lengths[rows] + (flags & FIN)
        next_numbers = []
        for direction in (False, True):
            sent = consumed * (is_reply == direction)
            sent_before = sent.cumsum() - sent
            initial = (2 * conversations + direction + self._site.gateway) * 2654435761
            next_numbers.append(initial + 1 + sent_before - sent_before[first_rows])
        client_next, server_next = next_numbers
        numbers = np.empty((2, len(rows)), np.int64)
        numbers[0, order] = np.where(is_reply, server_next, client_next) - (flags & SYN > 0)
        numbers[1, order] = np.where(is_reply, client_next, server_next) * (flags & ACK > 0)
        return numbers[0] & 0xFFFFFFFF, numbers[1] & 0xFFFFFFFF

    def _add_tcp_headers(self) -> None:
        """Add TCP headers. A host's address decides its window and whether it uses timestamps."""
        tcp_rows = np.flatnonzero(self._protocols == TCP)
        sequences, acknowledgements = self._compute_sequence_numbers(tcp_rows)
        source_ports, destination_ports = self._get_ends("client_port", "server_port")
        has_timestamps = ((self._sources % 5 > 0) & (self._destinations % 5 > 0))[tcp_rows]
        option_sets = 2 * has_timestamps + (self._controls[tcp_rows] & SYN > 0)
        segment_size: list[Field] = [("u4", 0x020405B4)]
        timestamps: list[Field] = [("u4", 0x0101080A), ("u8", 0)]
        for index, options in enumerate(([], segment_size, timestamps, segment_size + timestamps)):
            matches = option_sets == index
            rows = tcp_rows[matches]
            word_count = 5 + index % 2 + 3 * (index // 2)
            headers = pack_fields(
                len(rows),
                ("u2", source_ports[rows]),
                ("u2", destination_ports[rows]),
                ("u4", sequences[matches]),
                ("u4", acknowledgements[matches]),
                ("u2", word_count << 12 | self._controls[rows]),
                ("u2", TCP_WINDOWS[self._sources[rows] // 5 % len(TCP_WINDOWS)]),
                ("u4", 0),
                *options,
            )
            self._add_transport_headers(rows, headers, 16)

    def _add_udp_headers(self) -> None:
        """Add UDP headers, and give each fragment its part of the datagram's length."""
        rows = np.flatnonzero((self._protocols == UDP) & (self._fragments == 0))
        source_ports, destination_ports = self._get_ends("client_port", "server_port")
        headers = pack_fields(
            len(rows),
            ("u2", source_ports[rows]),
            ("u2", destination_ports[rows]),
            ("u2", self._lengths[rows] + 8),
            ("u2", 0),
        )
        self._add_transport_headers(rows, headers, UDP_CHECKSUM_OFFSET)
        self._lengths += (self._fragments > 0) * (8 - self._fragments * FRAGMENT_BYTES)
        self._lengths[self._has_more_fragments] = FRAGMENT_BYTES

    def _add_icmp_headers(self) -> None:
        """Add ICMP and ICMPv6 headers. Echo messages get an identifier."""
        rows = np.flatnonzero((self._protocols == ICMP) | (self._protocols == ICMPV6))
        controls = self._controls[rows]
        is_echo = (controls == ECHO_REQUEST) | (controls == ECHO_REPLY)
        translated = controls.copy()
        for message, ipv6_message in ICMPV6_MESSAGES.items():
            translated[(controls == message) & self._is_ipv6[rows]] = ipv6_message
        identifiers = (self._conversations[rows] & 0xFFFF) * is_echo
        headers = pack_fields(
            len(rows), ("u2", translated), ("u2", 0), ("u2", identifiers), ("u2", 0)
        )
        self._add_transport_headers(rows, headers, 2)

    def _add_ipv6_headers(self) -> None:
        """Add IPv6 headers."""
        rows = np.flatnonzero(self._is_ipv6)
        fixed_fields = pack_fields(
            len(rows),
            ("u4", 6 << 28),
            ("u2", self._lengths[rows]),
            ("u1", self._protocols[rows]),
            ("u1", 255),
        )
        self._prepend_headers(rows, np.hstack([fixed_fields, self._pack_addresses(rows)]))

    def _add_ipv4_headers(self) -> None:
        """Add IPv4 headers, and then the GRE and outer headers of encapsulated packets."""
        self._add_ipv4_layer(np.flatnonzero(~self._is_ipv6 & (self._protocols != ARP)))
        outer_sources, outer_destinations = self._get_ends("tunnel_source", "tunnel_destination")
        rows = np.flatnonzero(outer_sources)
        self._prepend_headers(rows, pack_fields(len(rows), ("u2", 0), ("u2", ETHER_TYPE_IPV4)))
        self._sources[rows] = outer_sources[rows]
        self._destinations[rows] = outer_destinations[rows]
        self._protocols[rows] = GRE
        self._add_ipv4_layer(rows)

    def _add_ipv4_layer(self, rows: Integers) -> None:
        """Prepend an IPv4 header to the frames `rows`."""
        offsets = self._fragments[rows] * (FRAGMENT_BYTES // 8)
        headers = pack_fields(
            len(rows),
            ("u2", 0x4500),
            ("u2", self._lengths[rows] + 20),
            ("u2", self._identifiers[rows]),
            ("u2", offsets | self._has_more_fragments[rows] * MORE_FRAGMENTS),
            ("u1", TIME_TO_LIVE[self._sources[rows] % len(TIME_TO_LIVE)]),
            ("u1", self._protocols[rows]),
            ("u2", 0),
            ("u4", self._sources[rows]),
            ("u4", self._destinations[rows]),
        )
        set_checksum(headers, 10)
        self._prepend_headers(rows, headers)

    def _find_mac_addresses(self, hosts: Integers) -> Integers:
        """Return the MAC address of each of `hosts`; the gateway's for those that are remote."""
        owners = np.where(self._is_local(hosts), hosts, self._site.gateway)
        distinct_owners, inverse = np.unique(owners, return_inverse=True)
        known = self._site.mac_addresses
        addresses = [known.get(host, LOCAL_MAC_PREFIX | host) for host in distinct_owners.tolist()]
        return np.array(addresses, np.int64)[inverse]

    def _add_link_headers(self) -> None:
        """Add ARP messages and Ethernet headers."""
        sources, destinations = self._sources, self._destinations
        impostors, _ = self._get_ends("client_impostor", "server_impostor")
        senders = self._find_mac_addresses(np.where(impostors, impostors, sources))
        receivers = self._find_mac_addresses(destinations)
        is_arp = self._protocols == ARP
        is_request = is_arp & (self._controls == ARP_REQUEST)
        rows = np.flatnonzero(is_arp)
        arp_messages = pack_fields(
            len(rows),
            ("u4", 1 << 16 | ETHER_TYPE_IPV4),
            ("u4", 0x0604 << 16 | self._controls[rows]),
            *_split_mac_addresses(senders[rows]),
            ("u4", sources[rows]),
            *_split_mac_addresses(np.where(is_request, 0, receivers)[rows]),
            ("u4", destinations[rows]),
        )
        self._prepend_headers(rows, arp_messages)

        group_addresses = np.where(
            self._is_ipv6,
            0x3333 << 32 | destinations & 0xFF,
            0x01005E << 24 | destinations & 0x7FFFFF,
        )
        receivers = np.where(destinations >= FIRST_MULTICAST, group_addresses, receivers)
        is_broadcast = (destinations == BROADCAST) | (destinations == self._site.gateway | 0xFF)
        is_announcement = is_arp & (sources == destinations)
        receivers[is_broadcast | is_request | is_announcement] = (1 << 48) - 1
        ether_types = np.where(self._is_ipv6, ETHER_TYPE_IPV6, ETHER_TYPE_IPV4)
        headers = pack_fields(
            len(senders),
            *_split_mac_addresses(receivers),
            *_split_mac_addresses(senders),
            ("u2", np.where(is_arp, ARP, ether_types)),
        )
        self._prepend_headers(np.arange(len(senders)), headers)


def _split_mac_addresses(addresses: Integers) -> tuple[Field, Field]:
    """Return the two fields that hold the 48-bit `addresses`."""
    return ("u2", addresses >> 32), ("u4", addresses & 0xFFFFFFFF)
