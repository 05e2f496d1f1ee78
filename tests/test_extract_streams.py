"""Directories, rotations, parallel runs, and stopping and resuming a meter."""

import gc
import gzip
import hashlib
import io
import json
import os
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import iotctl
from iotctl.capture import reader
from iotctl.capture.dtypes import BATCH_FLOWS
from iotctl.capture.headers import Position
from iotctl.capture.meter import FlowMeter
from iotctl.capture.reader import CaptureReader
from iotctl.capture.settings import MeterSettings
from iotctl.errors import IotctlError
from iotctl.io.streams import STDIN, install_streams
from tests import packets as p
from tests.packets import build_forward_frame, build_pcap, build_pcapng


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def test_directory_is_searched_recursively(run, tmp_path, monkeypatch):
    one = build_pcap([build_forward_frame()])
    non_utf8_name = os.fsdecode(b"all/caf\xe9")
    write_files(
        tmp_path, {"all/a/x.pcap": one, "all/b/x.pcap": gzip.compress(one), non_utf8_name: one}
    )
    write_files(tmp_path, {"all/notes.txt": b"notes", "all/.x.pcap": one})
    (tmp_path / "all/a/loop").symlink_to("..")
    monkeypatch.chdir(tmp_path)
    result = run("extract", "all", "all/a/x.pcap")
    assert result.frame["capture"].to_list() == ["all/a/x.pcap", "all/b/x.pcap", "all/caf\\xe9"]
    assert "skipped files that are not captures: all/notes.txt" in result.stderr
    inputs = result.recipe["steps"][0]["params"]["inputs"]
    assert inputs[0] == {
        "name": "x.pcap",
        "bytes": len(one),
        "sampled_sha256": hashlib.sha256(one).hexdigest(),
    }
    assert "all/" not in json.dumps(result.recipe)


def test_capture_beside_its_compressed_copy_is_read_once(run, tmp_path):
    write_files(
        tmp_path,
        {
            "x.pcap": build_pcap([build_forward_frame()]),
            "x.pcap.gz": gzip.compress(build_pcap([build_forward_frame()])),
        },
    )
    assert run("extract", tmp_path).frame["fwd_packets"].to_list() == [1]


def test_api_returns_the_table_of_the_command(run, tmp_path):
    write_files(tmp_path, {"x": build_pcap([build_forward_frame(), build_forward_frame(sport=2)])})
    expected = run("extract", tmp_path / "x", "--flow-timeout", 30)
    table = iotctl.extract_flows(tmp_path / "x", flow_timeout=30)
    gc.collect()
    assert table.to_polars().drop("row_id").equals(expected.frame)
    assert table.recipe.to_json() == expected.recipe
    with pytest.raises(IotctlError, match="would replace"):
        iotctl.extract_flows(tmp_path / "x", output=tmp_path / "x")


def test_stored_keys(run):
    params = run("extract", stdin=build_pcap([build_forward_frame()])).recipe["steps"][0]["params"]
    settings_keys = "dialect flow_timeout activity_timeout max_flows tunnels"
    packet_keys = "captures packets flows out_of_order clock_jumps untimed table_full cut_off"
    packet_keys += " outlier_timestamps one_way_flows two_way_flows"
    assert list(params["settings"]) == settings_keys.split()
    assert list(params["packets"]) == [*packet_keys.split(), "in_flows", "skipped"]
    assert " ".join(Position().to_json()) == "offset pcapng byte_order record_header interfaces"


def test_missing_input_is_an_error(run, tmp_path):
    assert "no pcap or pcapng capture in" in run("extract", tmp_path, code=1).stderr
    assert "No such file" in run("extract", tmp_path / "x.pcap", code=1).stderr


def test_rotated_files_give_the_rows_of_one_file(run, tmp_path):
    packets = p.read_demo_packets()
    cuts = [0, 1, 9000, 20_000, len(packets)]
    contents = [build_pcap(packets[start:stop]) for start, stop in pairwise(cuts)]
    write_files(tmp_path, dict(zip(("ring2", "ring3", "ring0", "ring1"), contents, strict=True)))
    rotated = run("extract", tmp_path).frame
    assert rotated.drop("capture").equals(
        run("extract", stdin=build_pcap(packets)).frame.drop("capture")
    )
    assert rotated["capture"].n_unique() == 4


@pytest.mark.parametrize(
    ("name", "second", "rows"),
    [
        ("b", build_pcap([(10, build_forward_frame())]), 1),
        ("b", build_pcapng([(9.9999, build_forward_frame())]), 1),
        ("b", build_pcap([(9, build_forward_frame())]), 2),
        ("other/b", build_pcap([(11, build_forward_frame())]), 2),
        ("b", build_pcap([(11, p.build_ip(6, p.build_tcp()))], link=101), 2),
    ],
    ids=["next", "barely early", "overlapping", "other directory", "other link"],
)
def test_only_a_rotation_shares_flows(run, tmp_path, name, second, rows):
    write_files(
        tmp_path,
        {"a": build_pcap([(0, build_forward_frame()), (10, build_forward_frame())]), name: second},
    )
    assert run("extract", tmp_path).frame.height == rows


def test_files_a_timeout_apart_share_no_context(run, tmp_path):
    write_files(
        tmp_path,
        {
            "a": build_pcap([(0, build_forward_frame())]),
            "b": build_pcap([(10, build_forward_frame(sport=2))]),
        },
    )
    for timeout, flow_count in ((10, 0), (11, 1)):
        assert (
            run("extract", tmp_path, "--flow-timeout", timeout).frame["src_flows_60s"][1]
            == flow_count
        )


@pytest.mark.parametrize("dialect", ["iotctl", "cicflowmeter-v4"])
def test_small_captures_read_together_give_the_rows_of_each_alone(run, tmp_path, dialect):
    first, later = p.build_fragments(p.build_udp(100), 40, datagram_id=1)[:2]
    claims = [p.build_arp(2, p.A, p.B, mac) for mac in (1, 2)]
    captures = [
        build_pcap(
            [(5, claims[0]), (5, first), (5, build_forward_frame()), (6, build_forward_frame())]
        ),
        build_pcap(
            [(1, claims[1]), (2, later), (3, p.build_backward_frame()), (4, build_forward_frame())]
        ),
    ]
    write_files(tmp_path, {f"{i}/x": captures[i % 2] for i in range(300)})
    alone = [run("extract", "--dialect", dialect, stdin=capture).frame for capture in captures]
    together = run("extract", tmp_path, "--dialect", dialect)
    assert together.frame.drop("capture").equals(pl.concat(alone * 150).drop("capture"))
    assert "order" not in together.stderr


def test_two_rotations_in_one_directory_are_separate_streams(run, tmp_path):
    for port, name in enumerate(("eth0", "eth1")):
        for part in range(3):
            times = 10 * part + (port + part) % 2, 10 * part + 8 + port
            write_files(
                tmp_path,
                {f"{name}-{part}": build_pcap((t, build_forward_frame(sport=port)) for t in times)},
            )
    assert run("extract", tmp_path).frame["fwd_packets"].to_list() == [6, 6]


def test_jobs_and_parts_give_the_serial_rows(run, tmp_path):
    packets = p.read_demo_packets()
    write_files(
        tmp_path, {f"in/{i}/x.pcap": build_pcap(packets[i * 3000 :][:3000]) for i in range(3)}
    )
    serial = run("extract", tmp_path / "in")
    parallel = run("extract", tmp_path / "in", "--jobs", 2)
    assert parallel.frame.equals(serial.frame)
    assert parallel.recipe == serial.recipe
    run("extract", tmp_path / "in", "-o", f"{tmp_path}/parts/")
    assert pl.read_parquet(tmp_path / "parts/part-*").equals(serial.frame)


def build_irregular_packets():
    """Real traffic with unordered fragments, ARP conflicts, bad times, a clock jump and copies."""
    rng = np.random.default_rng(0)
    packets = p.read_demo_packets()[::4]
    for number in range(300):
        index = int(rng.integers(len(packets)))
        parts = p.build_fragments(p.build_udp(100, sport=number), 40, datagram_id=number)
        extra = [
            *(parts[i] for i in rng.permutation(3)[: 2 + number % 2]),
            p.build_arp(2, p.A, p.B, index),
        ]
        for data in extra:
            index = min(index + int(rng.integers(30)), len(packets) - 1)
            packets.insert(index, (packets[index][0] - rng.choice([0, 0.5]), data))
    for index in rng.integers(len(packets), size=200):
        packets[index] = (packets[index][0] + rng.choice([5, 50, -50]), packets[index][1])
    mirrored = [packet for packet in packets[:2000] for _ in range(2)]
    return packets + mirrored


def meter_file(path, settings, executor=None):
    meter = FlowMeter(settings, executor=executor)
    with CaptureReader(path) as chunks:
        fed = [batch for chunk in chunks for batch in meter.feed(chunk)]
    return pl.concat([*fed, *meter.flush()])


@pytest.mark.parametrize(
    "settings",
    [
        MeterSettings(flow_timeout=7),
        MeterSettings(max_flows=50),
        MeterSettings("cicflowmeter-v4", 7),
    ],
    ids=["timeouts", "full table", "v4"],
)
def test_a_growing_file_read_by_many_meters_gives_the_same_rows(tmp_path, settings):
    content, path = build_pcapng(build_irregular_packets()), tmp_path / "growing"
    state, position, batches = FlowMeter(settings).save(), Position().to_json(), []
    sizes = [3, 40, *np.sort(np.random.default_rng(1).integers(len(content), size=25)), None]
    for size in sizes:
        path.write_bytes(content[:size] if size else gzip.compress(content, 1))
        meter = FlowMeter.load(settings, state)
        with CaptureReader(path, Position.from_json(position)) as chunks:
            batches += [batch for chunk in chunks for batch in meter.feed(chunk)]
        batches += meter.drain()
        state, position = meter.save(), json.loads(json.dumps(chunks.position.to_json()))
    batches += FlowMeter.load(settings, state).flush()
    assert pl.concat(batches).equals(meter_file(path, settings))


@pytest.mark.parametrize("dialect", ["iotctl", "cicflowmeter-v4"])
def test_batches_built_after_more_packets_have_the_same_rows(tmp_path, dialect):
    class DeferredExecutor:
        """Builds each batch as late as possible: when its result is requested."""

        def submit(self, function, *arguments):
            return SimpleNamespace(result=partial(function, *arguments))

    # The flow table wraps around twice. v4 discards the second batch, of one-packet flows.
    packets = [
        (port / 100, p.build_frame(17, p.build_udp(sport=port)))
        for port in range(1, 45_000)
        for _ in range(1 if BATCH_FLOWS < port <= 2 * BATCH_FLOWS else 2)
    ]
    path, settings = tmp_path / "flood.pcapng", MeterSettings(dialect, max_flows=5)
    path.write_bytes(build_pcapng(packets))
    expected = meter_file(path, settings)
    assert expected.height > 3 * BATCH_FLOWS
    assert meter_file(path, settings, DeferredExecutor()).equals(expected)


def test_a_resumed_meter_names_each_flows_own_file(tmp_path):
    meter, position = FlowMeter(MeterSettings()), None
    for name, ports in (("a", [1]), ("b", [2]), ("b", [2, 3])):
        write_files(tmp_path, {name: build_pcap(build_forward_frame(sport=port) for port in ports)})
        with CaptureReader(tmp_path / name, position if len(ports) > 1 else None, name) as chunks:
            assert not [batch for chunk in chunks for batch in meter.feed(chunk)]
        meter, position = FlowMeter.load(MeterSettings(), meter.save()), chunks.position
    assert pl.concat(meter.flush())["capture"].to_list() == ["a", "b", "b"]


def test_rows_do_not_depend_on_read_size(tmp_path, monkeypatch):
    write_files(tmp_path, {"x": build_pcap(build_irregular_packets())})
    expected = meter_file(tmp_path / "x", MeterSettings())
    monkeypatch.setattr(reader, "READ_BYTES", 331)
    assert meter_file(tmp_path / "x", MeterSettings()).equals(expected)


def test_live_pipe_is_read_without_blocking():
    source, sink = os.pipe()
    with os.fdopen(source, "rb") as stdin, os.fdopen(sink, "wb", 0) as tcpdump:
        content = build_pcap([build_forward_frame(), build_forward_frame()])
        tcpdump.write(content[:10])
        with install_streams(stdin, io.BytesIO()), CaptureReader(STDIN) as live:
            chunks, counts = iter(live), []
            for part in (b"", content[10:100], content[100:]):
                tcpdump.write(part)
                counts.append(len(next(chunks).frames))
    assert counts == [0, 1, 1]


def test_a_snapshot_shows_open_flows_and_changes_nothing(tmp_path):
    write_files(
        tmp_path,
        {
            "x": build_pcap(
                [
                    (0, build_forward_frame(sport=1)),
                    (1, build_forward_frame(sport=2)),
                    (1.9, build_forward_frame(sport=1)),
                ]
            )
        },
    )
    meter = FlowMeter(MeterSettings())
    with CaptureReader(tmp_path / "x") as chunks:
        assert not [batch for chunk in chunks for batch in meter.feed(chunk)]
    (recent,) = meter.read_open_flows(meter.clock_us - 10**5)
    assert recent.select("src_port", "fwd_packets", "end_reason").rows() == [(1, 2, "open")]
    assert pl.concat(meter.flush()).equals(meter_file(tmp_path / "x", MeterSettings()))


def test_newer_or_corrupt_state_is_rejected():
    state = FlowMeter(MeterSettings()).save()
    with pytest.raises(IotctlError, match="upgrade iotctl"):
        FlowMeter.load(MeterSettings(), state | {"version": np.array([99])})
    with pytest.raises(IotctlError, match="corrupt"):
        FlowMeter.load(MeterSettings(), state | {"flows": np.zeros(5, np.uint8)})
