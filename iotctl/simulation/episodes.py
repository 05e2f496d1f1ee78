"""Run scenarios in a site, and select the packets that its capture would contain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iotctl.capture.protocols import ARP
from iotctl.simulation.benign.users import continue_during_attack
from iotctl.simulation.sampler import Integers, Mask, Sampler, Seconds
from iotctl.simulation.scenarios import BENIGN, SCENARIOS, Scenario
from iotctl.simulation.site import BROADCAST, MAX_ATTACK_SECONDS, Site
from iotctl.simulation.traffic import Records

IPV6_PROBABILITY = 0.08
MAX_PAYLOAD_BYTES = 65_000


@dataclass(frozen=True)
class Episode:
    """One run of the scenario `name`. Its packets after the time `end` are not captured."""

    name: str
    label: str
    end: float


def draw_attack(random: Sampler, label: str) -> Scenario:
    """Return one scenario of the class `label`, in proportion to the frequencies."""
    candidates = [scenario for scenario in SCENARIOS if scenario.label == label]
    return random.choices(candidates, [scenario.frequency for scenario in candidates])[0]


def draw_scenarios(random: Sampler, labels: Sequence[str], scale: float) -> list[Scenario]:
    """Return scenarios of the classes `labels`, each about `scale` times its frequency."""
    counts = random.arrays.poisson([scale * scenario.frequency for scenario in SCENARIOS])
    return [
        scenario
        for scenario, count in zip(SCENARIOS, counts, strict=True)
        for _ in range(count * (scenario.label in labels))
    ]


class EpisodeRunner:
    """Adds episodes to `site`. Each has its own seed, so options for attacks change no other."""

    def __init__(self, site: Site, seed: Sequence[int], allows_ipv6: bool = True) -> None:
        self.site = site
        self.episodes: list[Episode] = []
        self._seed, self._allows_ipv6 = seed, allows_ipv6

    def run_scenario(self, scenario: Scenario, attack_start: float = 0.0) -> None:
        """Add one episode of `scenario`. An attack begins at `attack_start`."""
        site = self.site
        site.attack_start = attack_start
        is_attack = scenario.label != BENIGN
        end = attack_start + 1.2 * MAX_ATTACK_SECONDS if is_attack else site.duration
        self._start_episode(Episode(scenario.generate.__name__, scenario.label, end))
        first_index = site.traffic.conversations.count
        scenario.generate(site)
        added = site.traffic.conversations.records[first_index:]
        is_broadcast = np.isin(added["server"], (BROADCAST, site.gateway | 0xFF))
        if is_broadcast.any():  # IPv6 has no broadcast
            added["is_ipv6"] = False

    def run_attack_with_bystanders(self, scenario: Scenario, attack_start: float) -> None:
        """Add an attack, and ordinary traffic of its local attacker and victim at the same time."""
        site = self.site
        first_packet = site.traffic.packets.count
        first_conversation = site.traffic.conversations.count
        self.run_scenario(scenario, attack_start)
        times = site.traffic.packets.records["time"][first_packet:]
        end, is_ipv6 = min(times.max(initial=attack_start), attack_start + 600), site.is_ipv6
        ends = site.traffic.conversations.records[["client", "server"]][first_conversation].item()
        for host in ends:
            self._start_episode(Episode(continue_during_attack.__name__, BENIGN, end + 60))
            site.is_ipv6 = is_ipv6
            if host >> 8 == site.gateway >> 8 and site.random.draw_boolean(0.6):
                continue_during_attack(site, host, attack_start, end)

    def _start_episode(self, episode: Episode) -> None:
        """Make `episode` the site's current one."""
        site = self.site
        site.episode, site.is_attack = len(self.episodes), episode.label != BENIGN
        site.random = Sampler([*self._seed, site.episode + 1])
        site.is_ipv6 = self._allows_ipv6 and site.random.draw_boolean(IPV6_PROBABILITY)
        self.episodes.append(episode)

    def observe_packets(self, random: Sampler, is_lossless: bool = False) -> Records:
        """Return the site's captured packets in time order.

        Unless `is_lossless`, the capture misses random packets and one direction of some episodes.
        """
        packets = self.site.traffic.packets.records
        conversations = self.site.traffic.conversations.records
        episodes = conversations["episode"][packets["conversation"]]
        ends = np.array([episode.end for episode in self.episodes])
        is_captured = (packets["time"] >= 0) & (packets["time"] <= ends[episodes])
        if not is_lossless:
            is_captured &= ~self._draw_losses(random, episodes, packets["is_reply"])
        indices = np.flatnonzero(is_captured)
        return packets[indices[np.argsort(packets["time"][indices], kind="stable")]]

    def _draw_losses(self, random: Sampler, episodes: Integers, is_reply: Mask) -> Mask:
        """Return which packets, of `episodes` and with the directions `is_reply`, are missed."""
        count = len(self.episodes)
        is_attack = np.array([episode.label != BENIGN for episode in self.episodes], bool)
        loss_rate = random.choice((0, 0, 0, random.draw_scale(0.001, 0.25)))
        is_one_way = random.draw_mask(0.8 if random.draw_boolean(0.1) else 0.03, count)
        hides_replies = is_attack | random.draw_mask(0.7, count)
        is_hidden = is_one_way[episodes] & (hides_replies[episodes] == is_reply)
        return is_hidden | random.draw_mask(loss_rate, len(episodes))


def pad_attacks(site: Site, packets: Records, random: Sampler, max_padding: int) -> None:
    """Add 0 to `max_padding` bytes to the payload of each of the attackers' IP `packets`."""
    conversations = site.traffic.conversations.records
    is_paddable = conversations["is_attack"] & (conversations["protocol"] != ARP)
    rows = np.flatnonzero(is_paddable[packets["conversation"]] & ~packets["is_reply"])
    sizes = packets["size"][rows] + random.draw_integers(0, max_padding, len(rows))
    packets["size"][rows] = np.minimum(sizes, MAX_PAYLOAD_BYTES)


def convert_to_microseconds(site: Site, times: Seconds) -> Integers:
    """Return the sorted `times` of `site` since the epoch, at least a microsecond apart."""
    ordinals = np.arange(len(times))
    microseconds = (times * 1e6).astype(np.int64) + site.start_us
    return np.maximum.accumulate(microseconds - ordinals) + ordinals
