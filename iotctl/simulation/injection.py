"""Describe the hosts and times of a real capture, and merge generated frames into it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from iotctl.capture.protocols import ARP
from iotctl.simulation.frames import FIRST_MULTICAST, Frames
from iotctl.simulation.labels import parse_hosts
from iotctl.simulation.sampler import Integers, Sampler
from iotctl.simulation.site import Site, parse_address
from iotctl.table.roles import TIMESTAMP

MAX_HOSTS = 250
TIME_SAMPLES_PER_BATCH = 1000
PRIVATE_NETWORKS = (("10.0.0.0", 8), ("172.16.0.0", 12), ("192.168.0.0", 16))


@dataclass(frozen=True)
class CaptureSummary:
    """What the flows of one stream of captures show.

    Attributes:
        flow_count: The number of flows.
        times_us: A sample of the flows' start times.
        hosts: The local IPv4 hosts, the most active first.
        arp_targets: How often each address was asked for by ARP.
        mac_addresses: The MAC address that each host last used.
    """

    flow_count: int
    times_us: Integers
    hosts: list[int]
    arp_targets: Counter[int]
    mac_addresses: dict[int, int]

    def create_site(self, random: Sampler, attack_rate: float | None) -> Site:
        """Return a site with these hosts. The gateway is the host that ARP asks for most."""
        gateway = max(self.hosts, key=lambda host: (self.arp_targets[host], host & 0xFF == 1))
        others = [host for host in self.hosts if host != gateway]
        if not others:  # the capture shows one host, so assume a router beside it
            others, gateway = [gateway], gateway & ~0xFF | (2 if gateway & 0xFF == 1 else 1)
        start_us = int(self.times_us.min())
        duration = (int(self.times_us.max()) - start_us) / 1e6
        return Site(
            random, gateway, np.array(others), start_us, duration, self.mac_addresses, attack_rate
        )


def _is_private(host: int) -> bool:
    """Return whether the IPv4 address `host` is in one of `PRIVATE_NETWORKS`."""
    return any(
        (host ^ parse_address(network)) >> 32 - prefix_length == 0
        for network, prefix_length in PRIVATE_NETWORKS
    )


def summarize_flows(batches: Iterable[pl.DataFrame]) -> CaptureSummary:
    """Return the summary of the flows in `batches`."""
    flow_count, times = 0, [np.empty(0, np.int64)]
    activity: Counter[int] = Counter()
    arp_targets: Counter[int] = Counter()
    mac_addresses: dict[int, int] = {}
    for batch in batches:
        flow_count += len(batch)
        starts = batch[TIMESTAMP].dt.epoch("us").to_numpy()
        times.append(starts[:: len(starts) // TIME_SAMPLES_PER_BATCH + 1].copy())
        ipv4 = batch.filter(~pl.col("src_ip").str.contains(":", literal=True))
        answered = ipv4.filter(pl.col("bwd_packets") > 0)
        # An ARP request's destination MAC is the broadcast address, not its target's.
        for flows, end in ((answered.filter(pl.col("protocol") != ARP), "dst"), (ipv4, "src")):
            hosts = parse_hosts(flows[f"{end}_ip"]).tolist()
            activity.update(hosts)
            digits = flows[f"{end}_mac"].str.replace_all(":", "")
            macs = digits.str.to_integer(base=16, strict=False)
            mac_addresses |= {host: mac for host, mac in zip(hosts, macs, strict=True) if mac}
        arp_targets.update(parse_hosts(answered.filter(protocol=ARP)["dst_ip"]).tolist())
    senders = [host for host, _ in activity.most_common() if 0 < host < FIRST_MULTICAST]
    # A site with public addresses is taken to be the /24 network of its most active host.
    hosts = list(filter(_is_private, senders)) or [h for h in senders if h >> 8 == senders[0] >> 8]
    return CaptureSummary(
        flow_count, np.concatenate(times), hosts[:MAX_HOSTS], arp_targets, mac_addresses
    )


class FrameMerger:
    """Interleaves `generated` frames, which are in time order, with those of a capture."""

    def __init__(self, generated: Frames) -> None:
        self.remaining = generated

    def merge_frames(self, captured: Frames) -> Frames:
        """Return `captured` in its own order, with the generated frames up to its latest time."""
        data, records = self.remaining
        clock = np.maximum.accumulate(captured.records["time"])
        count = int(np.searchsorted(records["time"], clock[-1])) if len(clock) else 0
        if not count:
            return captured
        inserted, self.remaining = records[:count].copy(), Frames(data, records[count:])
        start, end = inserted["start"][0], inserted["start"][-1] + inserted["captured"][-1]
        inserted["start"] += len(captured.data) - start
        positions = np.searchsorted(clock, inserted["time"], side="right")
        return Frames(
            np.concatenate([captured.data, data[start:end]]),
            np.insert(captured.records, positions, inserted),
        )
