"""`simulate`: its packets against tshark and `extract`, its labels, options and injection."""

import shutil
import socket
import subprocess

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import iotctl
from iotctl.api.simulation import ATTACK_CLASSES
from iotctl.simulation import scenarios
from iotctl.simulation.episodes import EpisodeRunner, convert_to_microseconds
from iotctl.simulation.frames import FrameRenderer, Frames
from iotctl.simulation.pcap import PcapWriter
from iotctl.simulation.sampler import Sampler
from iotctl.simulation.site import create_site
from tests.conftest import DEMO

FLOW_KEY = ["timestamp", "src_ip", "src_port", "dst_ip", "dst_port", "protocol"]
TSHARK_PACKETS_PER_EPISODE = 60
is_attack = pl.col("label") != "benign"


@pytest.fixture(scope="module")
def pcap_path(tmp_path_factory):
    return tmp_path_factory.mktemp("simulate") / "simulated.pcap"


@pytest.fixture(scope="module")
def simulated(run, pcap_path):
    return run("simulate", "--sites", 12, "--pcap", pcap_path)


@pytest.fixture(scope="module")
def benign_capture(run, tmp_path_factory):
    """A capture with the benign traffic of one simulated site."""
    site = create_site(Sampler([5]), 1_700_000_000_000_000)
    runner = EpisodeRunner(site, [5])
    for scenario in scenarios.SCENARIOS[:20]:
        runner.run_scenario(scenario)
    path = tmp_path_factory.mktemp("benign") / "benign.pcap"
    with path.open("wb") as file:
        PcapWriter(file).write_frames(render_site(runner))
    return path


def render_site(runner):
    packets = runner.observe_packets(runner.site.random, is_lossless=True)
    times_us = convert_to_microseconds(runner.site, packets["time"])
    return FrameRenderer(runner.site, packets).render_frames(times_us)


@pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")
def test_tshark_finds_no_error_in_any_scenario(tmp_path):
    with (tmp_path / "all.pcap").open("wb") as file:
        writer = PcapWriter(file)
        for seed, scenario in enumerate(scenarios.SCENARIOS * 4):
            runner = EpisodeRunner(create_site(Sampler([seed]), seed * 10**10), [seed])
            runner.run_scenario(scenario, 10)
            data, records = render_site(runner)
            writer.write_frames(Frames(data, records[:TSHARK_PACKETS_PER_EPISODE]))
    checks = [f"-o{name}.check_checksum:TRUE" for name in ("ip", "tcp", "udp")]
    fields = ["-Tfields", "-eframe.protocols", "-e_ws.expert.severity", "-e_ws.expert.message"]
    lines = subprocess.run(
        ["tshark", "-nr", file.name, *checks, *fields], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    error_severity = str(0x800000)
    assert [line for line in lines if error_severity in line or "hecksum" in line] == []
    protocols = {name for line in lines for name in line.split("\t")[0].split(":")}
    assert protocols >= {"arp", "coap", "dhcp", "dns", "ftp", "gre", "http", "icmpv6", "modbus"}
    assert protocols >= {"mqtt", "ntp", "snmp", "ssdp", "ssh", "telnet", "tls"}


def test_table_equals_extract_of_its_pcap(run, simulated, pcap_path):
    extracted = run("extract", pcap_path).frame.drop(
        "capture", "end_reason", "row_id", strict=False
    )
    assert_frame_equal(simulated.frame.select(extracted.columns), extracted)


def test_every_flow_has_its_scenario(simulated):
    labels = {s.generate.__name__: s.label for s in scenarios.SCENARIOS}
    flows = simulated.frame
    assert set(flows["label"]) == {"benign", *ATTACK_CLASSES}
    assert flows["scenario"].null_count() == 0
    attacks = flows.filter(is_attack)
    assert attacks["scenario"].replace_strict(labels).equals(attacks["label"], check_names=False)
    assert flows["episode"].is_not_null().equals(flows["label"] != "benign", check_names=False)
    assert set(flows.filter(label="arp-spoof")["protocol"]) == {2054}
    assert set(flows.filter(label="bruteforce")["protocol"]) == {6}


def test_api_lists_the_scenarios_classes():
    assert {scenario.label for scenario in scenarios.SCENARIOS} == {"benign", *ATTACK_CLASSES}


def test_testbed_features_are_context(simulated):
    features = simulated.recipe["features"]
    assert "src_ports_60s" in features
    for name in ("fwd_init_window_bytes", "fwd_header_min_bytes", "iat_mean_us"):
        assert name not in features
        assert name in simulated.frame.columns


def test_default_split_keeps_episodes_complete(run, simulated):
    flows = run("split", stdin=simulated).frame
    assert flows["split"].n_unique() == 3
    splits = flows.filter(is_attack).group_by("episode").agg(pl.col("split").n_unique())
    assert splits["split"].max() == 1


def test_seed_determines_the_output(run):
    first, second = (run("simulate", "--sites", 1, "--attack", "tunnel").stdout for _ in range(2))
    assert (
        first == second != run("simulate", "--sites", 1, "--attack", "tunnel", "--seed", 1).stdout
    )


def test_attack_selects_classes(run):
    flows = run("simulate", "--sites", 1, "--attack", "tunnel", "--attack", "arp-spoof").frame
    assert set(flows["label"]) == {"benign", "tunnel", "arp-spoof"}


def test_rate_sets_attempts_per_second(run):
    flows = run("simulate", "--sites", 4, "--attack", "bruteforce", "--rate", 0.5).frame
    seconds = (pl.col("timestamp").max() - pl.col("timestamp").min()).dt.total_seconds()
    episodes = flows.filter(is_attack).group_by("episode").agg(pl.len(), seconds=seconds)
    assert episodes["len"].sum() / episodes["seconds"].sum() == pytest.approx(0.5, rel=0.25)


def test_padding_enlarges_only_attack_packets(run):
    plain, padded = (
        run("simulate", "--sites", 2, "--attack", "bruteforce", "--padding", size).frame
        for size in (0, 200)
    )
    added = (padded["fwd_payload_bytes"] - plain["fwd_payload_bytes"]) / plain["fwd_packets"]
    assert added.filter(plain["label"] != "benign").mean() == pytest.approx(100, rel=0.15)
    assert added.filter(plain["label"] == "benign").max() == 0


def test_no_socket_is_opened(monkeypatch):
    monkeypatch.setattr(socket.socket, "__init__", lambda *_, **__: pytest.fail("socket opened"))
    assert iotctl.simulate_traffic(sites=1).row_count > 0


def test_attacks_are_injected_among_captured_hosts(run, benign_capture, tmp_path):
    captured = run("extract", benign_capture).frame
    flows = run("simulate", benign_capture, "--sites", 0, "--pcap", tmp_path / "merged.pcap").frame
    assert set(flows["label"]) == {"benign", *ATTACK_CLASSES}

    # ARP and ICMP flows have no ports, so an attack's packets can join them.
    with_ports = captured.filter(pl.col("dst_port") > 0)
    kept = with_ports.join(flows, [*FLOW_KEY, "fwd_packets", "bwd_packets"], "left")
    assert set(kept["label"]) == {"benign"}

    hosts = pl.concat([captured["src_ip"], captured["dst_ip"]]).implode()
    is_among_hosts = pl.any_horizontal(pl.col("src_ip", "dst_ip", "outer_src_ip").is_in(hosts))
    episodes = flows.filter(is_attack).group_by("episode")
    episodes = episodes.agg(pl.col("timestamp").min(), is_among_hosts=is_among_hosts.any())
    assert episodes["is_among_hosts"].mean() > 0.8
    times = captured["timestamp"]
    assert episodes["timestamp"].is_between(times.min(), times.max() + times.diff().max()).all()
    assert run("extract", tmp_path / "merged.pcap").frame[FLOW_KEY].equals(flows[FLOW_KEY])


def test_attacks_in_a_given_capture_are_reported(run, benign_capture):
    arguments = ("--sites", 0, "--attack", "tunnel")
    assert "built-in model" in run("simulate", DEMO / "train.pcap.zst", *arguments).stderr
    assert "built-in model" not in run("simulate", benign_capture, *arguments).stderr


def test_pcap_replaces_only_its_own_earlier_output(run, tmp_path):
    real, own = tmp_path / "real.pcap.zst", tmp_path / "own.pcap"
    shutil.copy(DEMO / "train.pcap.zst", real)
    assert "is a capture" in run("simulate", "--pcap", real, code=2).stderr
    assert real.read_bytes() == (DEMO / "train.pcap.zst").read_bytes()
    for _ in range(2):
        run("simulate", "--sites", 1, "--attack", "tunnel", "--pcap", own)
    assert "an input" in run("simulate", own, "--pcap", own, code=2).stderr


@pytest.mark.parametrize(
    "arguments",
    ["--attack worm", "--sites 0", "--rate 0", "--rate nan", "--padding -1", "--pcap -"],
)
def test_invalid_option_is_named(run, arguments):
    assert arguments.split()[0] in run("simulate", *arguments.split(), code=2).stderr


def test_file_that_is_no_capture_is_rejected(run, tmp_path):
    (tmp_path / "notes.txt").write_text("not a capture, although it is long enough to be one")
    result = run("simulate", tmp_path / "notes.txt", "--pcap", tmp_path / "out.pcap", code=1)
    assert "notes.txt" in result.stderr
    assert not result.stdout
    assert not (tmp_path / "out.pcap").exists()
