"""A site: its hosts, its period of capture, and the episode that is being generated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address

import numpy as np

from iotctl.simulation.sampler import Integers, Sampler, Seconds
from iotctl.simulation.traffic import Traffic

BROADCAST = 0xFFFFFFFF
MAX_ATTACK_SECONDS = 3600
MAX_PERIODIC_EVENTS = 400
# First octets that contain no private, multicast or reserved block.
PUBLIC_OCTETS = np.array([*range(11, 100), *range(101, 127), *range(128, 169), *range(204, 224)])
# Wireshark has no dissector on these ports, so it does not report filler on them as malformed.
CLIENT_PORTS = np.r_[33000:34900, 35000:37000, 38000:41000, 50000:54000, 60100:65536]
UNASSIGNED_PORTS = np.r_[6700:6900, 9700:9900, 14100:15700, 23300:24500, 38000:41000, 50000:54000]


def parse_address(text: str) -> int:
    """Return the IPv4 address `text` as an integer."""
    return int(IPv4Address(text))


@dataclass
class Site:
    """The state that scenarios read, and the `traffic` that they add to.

    Attributes:
        random: The source of all random values.
        gateway: The router's address. It is in the same /24 network as most `hosts`.
        hosts: The addresses of the other local hosts.
        start_us: The time at which the capture starts, in microseconds since the epoch.
        duration: The length of the capture in seconds.
        mac_addresses: The MAC address of each host that has a known one.
        attack_rate: The events per second of every attack, or None to draw a rate for each.
        episode: The number of the current episode, which is one run of one scenario.
        is_attack: Whether the current episode is an attack.
        is_ipv6: Whether the current episode uses IPv6.
        attack_start: The time of the current attack's first event.
    """

    random: Sampler
    gateway: int
    hosts: Integers
    start_us: int
    duration: float
    mac_addresses: Mapping[int, int] = field(default_factory=dict)
    attack_rate: float | None = None
    traffic: Traffic = field(default_factory=Traffic)
    episode: int = 0
    is_attack: bool = False
    is_ipv6: bool = False
    attack_start: float = 0.0

    @property
    def subnet(self) -> Integers:
        """The 254 host addresses of the gateway's /24 network."""
        return (self.gateway & ~0xFF) + np.arange(1, 255)

    def draw_host(self, other_than: int = 0) -> int:
        """Return a local host that is not `other_than`; the gateway if there is none."""
        candidates = self.hosts[self.hosts != other_than]
        return int(self.random.choice(candidates.tolist())) if len(candidates) else self.gateway

    def draw_hosts(self, max_count: int, other_than: int = 0) -> Integers:
        """Return 1 to `max_count` distinct local hosts, none of which is `other_than`."""
        candidates = self.hosts[self.hosts != other_than]
        if not len(candidates):
            return np.array([self.gateway])
        return self.random.draw_subset(candidates, self.random.draw_count(1, max_count))

    def draw_remote_hosts(self, count: int) -> Integers:
        """Return `count` public addresses."""
        first_octets = self.random.draw_items(PUBLIC_OCTETS, count)
        return first_octets << 24 | self.random.draw_integers(0, 0xFFFFFF, count) & ~0x81 | 1

    def draw_peer(self, host: int, local_probability: float = 0.5) -> int:
        """Return a peer of `host`: a local one with `local_probability`, else a remote one."""
        if not self.random.draw_boolean(local_probability):
            return int(self.draw_remote_hosts(1)[0])
        return self.gateway if self.random.draw_boolean(0.2) else self.draw_host(host)

    def draw_pair(self, local_probability: float = 0.5) -> tuple[int, int]:
        """Return a local host and its peer, which is local with `local_probability`."""
        host = self.draw_host()
        return host, self.draw_peer(host, local_probability)

    def draw_attacker_and_victim(self) -> tuple[int, int]:
        """Return two hosts: both local, a remote attacker, or a remote victim."""
        host, peer = self.draw_pair(0.55)
        return (host, peer) if self.random.draw_boolean(0.5) else (peer, host)

    def draw_port(self, *typical_ports: int) -> int:
        """Return one of `typical_ports`, or at times (always without them) an unassigned port."""
        if typical_ports and self.random.draw_boolean(0.8):
            return self.random.choice(typical_ports)
        return int(self.random.draw_items(UNASSIGNED_PORTS, 1)[0])

    def draw_client_ports(self, count: int) -> Integers:
        """Return `count` ephemeral ports, which repeat only after all have been used."""
        first = self.random.randrange(len(CLIENT_PORTS))
        stride = self.random.choice((1, 7919))  # sequential or scattered
        return CLIENT_PORTS[(first + stride * np.arange(count)) % len(CLIENT_PORTS)]

    def draw_start(self) -> float:
        """Return a time in the capture, or at times one shortly before it."""
        return self.random.uniform(-0.1, 0.9) * self.duration

    def draw_times(self, start: float, rate: float, count: int) -> Seconds:
        """Return `count` times from `start`, at `rate` a second: regular, Poisson or in bursts."""
        random = self.random
        style = random.random()
        if style < 0.45:
            intervals = random.arrays.uniform(0.95, 1.05, count)
        elif style < 0.8:
            intervals = random.arrays.exponential(1, count)
        else:
            burst_size = random.draw_count(2, max(2, min(50, count // 3)))
            intervals = np.where(np.arange(count) % burst_size, 0.01, 0.99 * burst_size)
        intervals[:1] = 0
        return start + intervals.cumsum() / rate

    def draw_periodic_times(
        self, min_period: float, max_period: float, max_count: int = MAX_PERIODIC_EVENTS
    ) -> Seconds:
        """Return times with a period from `min_period` to `max_period`, at most `max_count`."""
        period = self.random.draw_scale(min_period, max_period)
        count = min(int(self.duration / period) + 1, self.random.randint(max_count // 3, max_count))
        count = max(count, 1)
        start = self.random.random() * max(self.duration - period * (count - 1), 0)
        return self.draw_times(start, 1 / period, count)

    def draw_burst_times(self, min_rate: float, max_rate: float, count: int) -> Seconds:
        """Return `count` times of benign activity at a rate from `min_rate` to `max_rate`."""
        return self.draw_times(self.draw_start(), self.random.draw_scale(min_rate, max_rate), count)

    def draw_attack_rate(self, min_rate: float, max_rate: float) -> float:
        """Return `attack_rate` if it is set, else a rate from `min_rate` to `max_rate`."""
        rate = self.random.draw_scale(min_rate, max_rate)
        return self.attack_rate or rate

    def draw_attack_times(self, min_rate: float, max_rate: float, max_count: int) -> Seconds:
        """Return the times of at most `max_count` events of an attack; see `draw_attack_rate`."""
        rate = self.draw_attack_rate(min_rate, max_rate)
        count = max(1, min(max_count, int(rate * MAX_ATTACK_SECONDS)))
        return self.draw_times(self.attack_start, rate, count)


def create_site(random: Sampler, start_us: int) -> Site:
    """Return a site with a random network, size and duration, captured from `start_us`."""
    network = random.choice(
        (
            parse_address("192.168.0.0") | random.randrange(256) << 8,
            parse_address("10.0.0.0") | random.randrange(1 << 16) << 8,
            parse_address("172.16.0.0") | random.randrange(1 << 12) << 8,
        )
    )
    if random.draw_boolean(0.1):  # a campus or a data centre, with public addresses
        network = random.choice(PUBLIC_OCTETS.tolist()) << 24 | random.randrange(1 << 16) << 8
    hosts = network + random.draw_subset(np.arange(2, 254), random.draw_count(2, 60))
    gateway = network + random.choice((1, 254))
    return Site(random, gateway, hosts, start_us, duration=random.draw_scale(60, 3600))
