"""The simulate stage: generate each site's packets, meter them and label the flows."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from iotctl.capture.dataframe import SCHEMA
from iotctl.capture.extract import build_flow_recipe
from iotctl.capture.meter import FlowMeter
from iotctl.capture.reader import CaptureReader, Chunk, get_capture_name
from iotctl.capture.settings import MeterSettings
from iotctl.capture.stats import CaptureStats
from iotctl.capture.streams import read_streams
from iotctl.errors import IotctlError, format_list
from iotctl.simulation.episodes import (
    EpisodeRunner,
    convert_to_microseconds,
    draw_attack,
    draw_scenarios,
    pad_attacks,
)
from iotctl.simulation.features import PORTABLE_FEATURES, TRAINING_DEFAULTS
from iotctl.simulation.frames import FrameRenderer, Frames
from iotctl.simulation.injection import CaptureSummary, FrameMerger, summarize_flows
from iotctl.simulation.labels import EPISODE, LABEL_SCHEMA, SPLIT_GROUP, FlowLabeller
from iotctl.simulation.pcap import PcapWriter
from iotctl.simulation.sampler import Sampler
from iotctl.simulation.scenarios import BENIGN
from iotctl.simulation.site import create_site
from iotctl.table.recipe import Recipe
from iotctl.table.roles import LABEL
from iotctl.table.steps.simulation import SIMULATE_STEP, SimulateParams, SimulationSettingsJson

# Sites follow each other from the year 2000, so far apart that the meter keeps no state between
# them. One pcap file can therefore hold them all.
FIRST_SITE_US, SITE_SPACING_US = 946_684_800 * 10**6, 6 * 3600 * 10**6
SIMULATED, INJECTED = 0, 1  # part of the seed
# Given captures get one attack for this many flows, within these bounds for each class.
FLOWS_PER_INJECTION, MAX_INJECTIONS_PER_CLASS = 150, 12
# The flows of given captures are split in this many blocks, and weigh at most this much in total.
CAPTURE_BLOCKS, CAPTURE_WEIGHT, MAX_CAPTURE_ROW_WEIGHT = 50, 50_000, 4

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SimulationOptions:
    """The validated options of `simulate_traffic`."""

    attacks: Sequence[str]
    site_count: int
    seed: int
    rate: float | None
    padding: int

    def to_json(self) -> SimulationSettingsJson:
        """Return the stored form."""
        return SimulationSettingsJson(
            attacks=list(self.attacks),
            sites=self.site_count,
            seed=self.seed,
            rate=self.rate,
            padding=self.padding,
        )


class Simulation:
    """Generates the flows of simulated sites, and of `streams` of captures with injected attacks.

    If `pcap` is given, it receives every metered packet.
    """

    def __init__(
        self, options: SimulationOptions, streams: Sequence[Sequence[Path]], pcap: PcapWriter | None
    ) -> None:
        self._options, self._streams, self._pcap = options, streams, pcap
        self._settings = MeterSettings()
        self._meter = FlowMeter(self._settings)
        self._next_episode_id = 0
        self._episode_labels: dict[int, str] = {}
        self.flow_counts: Counter[str] = Counter()

    @property
    def episode_counts(self) -> dict[str, int]:
        """The number of episodes of each attack class that have a flow so far."""
        return dict(sorted(Counter(self._episode_labels.values()).items()))

    def generate_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the labelled flows; the first batch is empty and gives the schema."""
        summaries = self._summarize_streams()
        yield pl.DataFrame(schema={**SCHEMA, **LABEL_SCHEMA})
        for index in range(self._options.site_count):
            yield from map(self._count_labels, self._simulate_site(index))
        if summaries:
            yield from map(self._count_labels, self._inject_attacks(summaries))

    def build_recipe(self) -> Recipe:
        """Return the recipe of the flows that `generate_batches` has yielded."""
        recipe = build_flow_recipe(self._settings, self._meter.stats)
        features = tuple(name for name in recipe.features if name in PORTABLE_FEATURES)
        params = SimulateParams(
            settings=self._options.to_json(),
            captures=sum(map(len, self._streams)),
            episodes=self.episode_counts,
            split_by=SPLIT_GROUP,
            training=TRAINING_DEFAULTS,
        )
        return replace(recipe, features=features, benign=(BENIGN,)).add_step(SIMULATE_STEP, params)

    def _count_labels(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Add the labelled `flows` to the counts of flows and episodes, and return them."""
        self.flow_counts.update(dict(flows[LABEL].value_counts().rows()))
        self._episode_labels |= dict(flows.select(EPISODE, LABEL).drop_nulls().unique().rows())
        return flows

    def _simulate_site(self, index: int) -> Iterator[pl.DataFrame]:
        """Yield the labelled flows of the site number `index`."""
        options = self._options
        seed = (options.seed, SIMULATED, index)
        random = Sampler(seed)
        site = create_site(random, FIRST_SITE_US + index * SITE_SPACING_US)
        site.attack_rate = options.rate
        runner = EpisodeRunner(site, seed)
        for scenario in draw_scenarios(random, [BENIGN], random.draw_scale(0.4, 2)):
            runner.run_scenario(scenario)
        # The first sites also share one attack of each class, so that a small table has them all.
        required = [
            draw_attack(random, label) for label in options.attacks[index :: options.site_count]
        ]
        for scenario in required + draw_scenarios(random, options.attacks, 1):
            runner.run_attack_with_bystanders(scenario, random.uniform(0, 0.9) * site.duration)
        frames, labeller = self._render_episodes(runner, random, is_lossless=False)
        name = f"site-{index + 1}"
        if batches := [*self._meter_frames(name, frames), *self._meter.flush()]:
            yield labeller.label_flows(pl.concat(batches), pl.lit(name), 1)

    def _render_episodes(
        self, runner: EpisodeRunner, random: Sampler, is_lossless: bool
    ) -> tuple[Frames, FlowLabeller]:
        """Return the captured frames of the episodes of `runner`, and their labeller."""
        site = runner.site
        packets = runner.observe_packets(random, is_lossless)
        if self._options.padding:
            pad_attacks(site, packets, random, self._options.padding)
        times_us = convert_to_microseconds(site, packets["time"])
        conversations = site.traffic.conversations.records
        labeller = FlowLabeller(
            conversations, packets, times_us, runner.episodes, self._next_episode_id
        )
        self._next_episode_id += len(runner.episodes)
        return FrameRenderer(site, packets).render_frames(times_us), labeller

    def _meter_frames(self, capture: str, frames: Frames) -> Iterator[pl.DataFrame]:
        """Pass `frames` to the pcap file and the meter, as part of `capture`; yield ended flows."""
        if self._pcap:
            self._pcap.write_frames(frames)
        return self._meter.feed(Chunk(capture, frames.data, frames.records))

    def _summarize_streams(self) -> list[CaptureSummary]:
        """Return the summary of each stream. Raise `IotctlError` if they hold no flow."""
        stats = CaptureStats()
        summaries = [
            summarize_flows(read_streams([s], self._settings, stats)) for s in self._streams
        ]
        for warning in stats.format_warnings():
            logger.warning("%s", warning)
        names = format_list([path for stream in self._streams for path in stream], 3)
        if summaries and not stats.flows:
            raise IotctlError(f"there are no flows in {names}")
        if summaries and not any(summary.hosts for summary in summaries):
            logger.warning("no attacks are injected into %s: no host there uses IPv4", names)
        return summaries

    def _inject_attacks(self, summaries: Sequence[CaptureSummary]) -> Iterator[pl.DataFrame]:
        """Yield the flows of each stream, with attacks among the hosts that its summary names."""
        options = self._options
        random = Sampler((options.seed, INJECTED))
        flow_count = sum(summary.flow_count for summary in summaries)
        rounds = flow_count // (FLOWS_PER_INJECTION * len(options.attacks))
        labels = list(options.attacks) * int(np.clip(rounds, 1, MAX_INJECTIONS_PER_CLASS))
        sizes = [summary.flow_count * bool(summary.hosts) for summary in summaries]
        targets = random.choices(range(len(summaries)), sizes, k=len(labels)) if any(sizes) else []
        weight = min(MAX_CAPTURE_ROW_WEIGHT, CAPTURE_WEIGHT / flow_count)
        block_size, first_row = flow_count // CAPTURE_BLOCKS + 1, 0
        for index, (stream, summary) in enumerate(zip(self._streams, summaries, strict=True)):
            site = (
                summary.create_site(random, options.rate)
                if summary.hosts
                else create_site(random, 0)
            )
            runner = EpisodeRunner(site, (options.seed, INJECTED, index), allows_ipv6=False)
            for label, target in zip(labels, targets, strict=False):
                if target == index:
                    start = (random.choice(summary.times_us.tolist()) - site.start_us) / 1e6
                    runner.run_scenario(draw_attack(random, label), start + 0.001)
            frames, labeller = self._render_episodes(runner, random, is_lossless=True)
            for flows in self._meter_stream(stream, FrameMerger(frames)):
                is_captured = pl.col(EPISODE).is_null()
                block = (first_row + is_captured.cum_sum()) // block_size
                split_group = (
                    pl.when(is_captured)
                    .then(pl.format("block-{}", block))
                    .otherwise(pl.format("episode-{}", EPISODE))
                )
                labelled = labeller.label_flows(flows, split_group, weight)
                first_row += labelled[EPISODE].null_count()
                yield labelled

    def _meter_stream(self, stream: Sequence[Path], merger: FrameMerger) -> Iterator[pl.DataFrame]:
        """Yield the flows of the captures in `stream` and of the frames that `merger` adds."""
        for path in stream:
            with CaptureReader(path) as reader:
                for chunk in reader:
                    frames = merger.merge_frames(Frames(chunk.data, chunk.frames))
                    yield from self._meter_frames(chunk.capture, frames)
        yield from self._meter_frames(get_capture_name(stream[-1]), merger.remaining)
        yield from self._meter.flush()
