"""Label metered flows by the generated packets that they contain."""

from collections.abc import Sequence
from ipaddress import IPv6Address

import numpy as np
import polars as pl
from numpy.typing import NDArray

from iotctl.capture.protocols import ICMP, ICMPV6
from iotctl.simulation.episodes import Episode
from iotctl.simulation.frames import FIRST_MULTICAST
from iotctl.simulation.sampler import Integers
from iotctl.simulation.scenarios import BENIGN
from iotctl.simulation.traffic import Records
from iotctl.table.roles import LABEL, TIMESTAMP

SCENARIO, EPISODE = "scenario", "episode"
SPLIT_GROUP, SAMPLE_WEIGHT = "split_group", "sample_weight"
LABEL_SCHEMA = {
    LABEL: pl.String(),
    SCENARIO: pl.String(),
    EPISODE: pl.Int64(),
    SPLIT_GROUP: pl.String(),
    SAMPLE_WEIGHT: pl.Float64(),
}
# An episode's weights sum to at most this, so that a flood does not outweigh one forged reply.
EPISODE_WEIGHT = 40
# A row weight over 1 is raised to this power: an episode's only flow weighs 11 instead of 40.
SMALL_EPISODE_EXPONENT = 0.65


def parse_hosts(addresses: pl.Series) -> Integers:
    """Return the last 32 bits of each of `addresses`, which are IPv4 or IPv6 text."""
    is_ipv6 = addresses.str.contains(":", literal=True)
    octets = addresses.set(is_ipv6, "0.0.0.0").str.splitn(".", 4).struct.unnest().cast(pl.Int64)
    hosts = octets.to_numpy() @ (1 << np.array([24, 16, 8, 0]))
    ipv6_addresses = addresses.filter(is_ipv6)
    low_bits = {text: int(IPv6Address(text)) & 0xFFFFFFFF for text in ipv6_addresses.unique()}
    hosts[is_ipv6.to_numpy()] = [low_bits[text] for text in ipv6_addresses]
    return hosts


def _hash_endpoints(
    protocols: Integers, *endpoints: tuple[Integers, Integers]
) -> NDArray[np.uint64]:
    """Return a key of `protocols` and two (hosts, ports) `endpoints`, in either order."""
    first, second = ((hosts << 16 | ports).astype(np.uint64) for hosts, ports in endpoints)
    low, high = np.minimum(first, second), np.maximum(first, second)
    return low * np.uint64(0x9E3779B97F4A7C15) ^ (
        high << np.uint64(16) | protocols.astype(np.uint64)
    )


class FlowLabeller:
    """Finds the episode of each flow. A flow that contains an attack's packet is an attack.

    Args:
        conversations: The site's conversations.
        packets: Its captured packets, in time order.
        times_us: The time of each of `packets`.
        episodes: The site's episodes, by number.
        first_episode_id: The value of the column `episode` for the first of them.
    """

    def __init__(
        self,
        conversations: Records,
        packets: Records,
        times_us: Integers,
        episodes: Sequence[Episode],
        first_episode_id: int,
    ) -> None:
        is_ipv6, protocols = conversations["is_ipv6"], conversations["protocol"]
        endpoints = [
            (np.where(is_ipv6 & (hosts >= FIRST_MULTICAST), hosts & 0xFF, hosts), ports)
            for hosts, ports in (
                (conversations["client"], conversations["client_port"]),
                (conversations["server"], conversations["server_port"]),
            )
        ]
        keys = _hash_endpoints(
            np.where(is_ipv6 & (protocols == ICMP), ICMPV6, protocols), *endpoints
        )
        indices = packets["conversation"]
        self._packets = pl.DataFrame(
            {"key": keys[indices], "time": times_us, "number": conversations["episode"][indices]}
        )
        self._attack_packets = self._packets.filter(pl.Series(conversations["is_attack"][indices]))
        self._names = pl.Series([episode.name for episode in episodes], dtype=pl.String)
        self._labels = pl.Series([episode.label for episode in episodes], dtype=pl.String)
        self._first_episode_id = first_episode_id

    def label_flows(self, flows: pl.DataFrame, split_group: pl.Expr, weight: float) -> pl.DataFrame:
        """Return `flows` with the columns of `LABEL_SCHEMA`.

        `split_group` may refer to the column `episode`. `weight` is the sample weight of flows
        that contain no generated packet.
        """
        starts = flows[TIMESTAMP].dt.epoch("us")
        endpoints = [
            (parse_hosts(flows[f"{end}_ip"]), flows[f"{end}_port"].to_numpy())
            for end in ("src", "dst")
        ]
        intervals = (
            pl.DataFrame(
                {
                    "key": _hash_endpoints(flows["protocol"].to_numpy(), *endpoints),
                    "start": starts,
                    "end": starts + flows["duration_us"],
                }
            )
            .with_row_index()
            .sort("start")
        )
        attacks = _find_episodes(intervals, self._attack_packets)
        numbers = attacks.fill_null(_find_episodes(intervals, self._packets))
        rows = pl.DataFrame({"attack": attacks, "number": numbers})
        row_weight = EPISODE_WEIGHT / pl.len().over("attack", "number")
        row_weight = pl.min_horizontal(row_weight, row_weight.pow(SMALL_EPISODE_EXPONENT))
        labels = rows.select(
            self._labels.gather(attacks).fill_null(BENIGN).alias(LABEL),
            self._names.gather(numbers).alias(SCENARIO),
            (pl.col("attack") + self._first_episode_id).alias(EPISODE),
            pl.when(pl.col("number").is_null())
            .then(weight)
            .otherwise(row_weight)
            .alias(SAMPLE_WEIGHT),
        )
        return flows.hstack(
            labels.with_columns(split_group.alias(SPLIT_GROUP)).select(*LABEL_SCHEMA)
        )


def _find_episodes(intervals: pl.DataFrame, packets: pl.DataFrame) -> pl.Series:
    """Return the episode number of the first of `packets` in each of `intervals`, or null."""
    matches = intervals.join_asof(
        packets,
        left_on="start",
        right_on="time",
        by="key",
        strategy="forward",
        check_sortedness=False,
    )
    is_inside = pl.col("time") <= pl.col("end")
    return matches.sort("index").select(pl.when(is_inside).then("number")).to_series()
