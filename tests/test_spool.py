"""`detect --state` on a directory of rotated captures."""

import errno
import fcntl
import gzip
import json
import os
import random
import resource
import shutil
import struct
import subprocess
from compression import zstd
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import iotctl
from iotctl.api.detection import Display
from iotctl.detection.alerts.log import AlertLog, open_alert_log
from iotctl.detection.counts import Counts
from iotctl.detection.spool.state import SpoolState
from tests import packets
from tests.conftest import DEMO, IOTCTL, ROOT, run_command
from tests.edge_helpers import (
    ATTACKERS,
    TCP_STAGES,
    build_pcap,
    detect_alerts,
    drop_pcap_filename,
    export_model,
    get_metadata_value,
    parse_events,
    parse_prometheus,
    select_alerts,
    shift_timestamps,
    slice_capture,
    split_capture,
)


@dataclass
class FogNode:
    """A spool, a state directory and an alert log in `directory`."""

    directory: Path

    def __post_init__(self):
        self.spool, self.state, self.log = (
            self.directory / n for n in ("spool", "state", "eve.json")
        )
        self.spool.mkdir()

    def write_file(self, name, content):
        """Write `content` to the file `name` in the spool."""
        (self.spool / name).parent.mkdir(exist_ok=True)
        (self.spool / name).write_bytes(content)

    def run_detect(self, *flags, model=None, code=0):
        """Run detect with `flags` and `model`, check its exit `code`, and return stderr."""
        arguments = [
            "detect",
            model or export_model(),
            self.spool,
            "--state",
            self.state,
            "-o",
            self.log,
        ]
        return run_command(*arguments, *flags, code=code).stderr

    @property
    def alerts(self):
        """The final alerts in the log."""
        return drop_pcap_filename(select_alerts(parse_events(self.log.read_bytes())))

    @property
    def provisional_alerts(self):
        """The provisional alerts in the log."""
        return select_alerts(parse_events(self.log.read_bytes()), is_provisional=True)


@pytest.fixture
def node(tmp_path):
    return FogNode(tmp_path)


@cache
def repeat_capture():
    """Return a minute of packets twice, 300 s apart: flows expire and incidents span runs."""
    records = slice_capture(60, 120)
    return records + shift_timestamps(records, 300)


@cache
def get_expected_alerts(*flags):
    """Return the alerts of a batch run with `flags` over `repeat_capture()`."""
    alerts = detect_alerts(build_pcap(repeat_capture()), *flags)
    assert len(alerts) >= 6
    return alerts


@pytest.mark.parametrize("flags", [(), ("--no-group",)])
def test_rotated_files_give_the_alerts_of_one_capture(node, flags):
    for number, content in enumerate(split_capture(12, repeat_capture())):
        node.write_file(f"cap{number}", content)
        if number % 3:
            assert node.run_detect(*flags) == ""
    assert 0 < len(node.alerts) < len(get_expected_alerts(*flags))
    node.run_detect("--flush", *flags)
    node.run_detect("--flush", *flags)
    assert node.alerts == get_expected_alerts(*flags)


def test_partially_written_and_compressed_ring_files_are_read_once(node):
    rng = random.Random(0)
    for number, content in enumerate(split_capture(7, repeat_capture())):
        name = f"ring.pcap{number % 3}"
        for size in rng.choice([0, 10, 24, 45]), rng.randrange(len(content)):
            node.write_file(name, content[:size])
            assert node.run_detect() == ""
        codec, suffix = rng.choice([(gzip, ".gz"), (zstd, ".zst")])
        compressed = codec.compress(content, 1)
        node.write_file(name, content)
        node.write_file(name + suffix, compressed[: len(compressed) // 2])
        if number % 2:
            assert node.run_detect() == ""
        node.write_file(name + suffix, compressed)
        (node.spool / name).unlink()
    node.run_detect("--flush")
    assert node.alerts == get_expected_alerts()


def test_two_interfaces_form_separate_streams(node):
    eth0_records, eth1_records = (
        slice_capture(70, 100),
        shift_timestamps(slice_capture(90, 120), -20),
    )
    for number, pair in enumerate(
        zip(split_capture(3, eth0_records), split_capture(3, eth1_records), strict=True)
    ):
        for name, content in zip(("eth0", "eth1"), pair, strict=True):
            node.write_file(f"{name}.pcap{number}", content)
        node.run_detect()
    node.run_detect("--flush")
    expected = detect_alerts(build_pcap(eth0_records)) + detect_alerts(build_pcap(eth1_records))
    assert sorted(node.alerts, key=str) == sorted(expected, key=str)


def test_backward_clock_jump_loses_no_alert(node):
    before, after = slice_capture(70, 100), shift_timestamps(slice_capture(100, 120), -86_400)
    node.write_file("b.pcap", build_pcap(before))
    node.run_detect()
    node.write_file("a.pcap", build_pcap(after))
    os.utime(node.spool / "a.pcap", (0, 0))
    node.run_detect("--flush")
    assert sorted(node.alerts, key=str) == sorted(
        detect_alerts(build_pcap(before + after)), key=str
    )


@pytest.mark.parametrize(
    ("indices", "shift_s"),
    [(range(100, 600), -3600), ([0], 10**6), ([299], 10**6), ([300], -(10**6))],
    ids=["jump inside a file", "wrong first", "wrong last", "wrong first of the next file"],
)
def test_wrong_timestamps_do_not_split_a_rotation(node, indices, shift_s):
    frames = [
        (n / 50 + shift_s * (n in indices), packets.build_forward_frame(packets.SYN, dport=n + 1))
        for n in range(600)
    ]
    for number in range(2):
        node.write_file(f"cap{number}", packets.build_pcap(frames[300 * number :][:300]))
        node.run_detect(*["--flush"] * number, model="builtin")
    assert node.alerts == detect_alerts(packets.build_pcap(frames), model="builtin") != []


def test_idle_spool_is_flushed_once(node):
    assert node.run_detect() == ""
    node.write_file("only.pcap", capture := build_pcap(slice_capture(70, 100)))
    counts = []
    for _ in range(6):
        node.run_detect()
        counts.append(len(node.alerts))
    assert counts == [0] * 3 + [len(detect_alerts(capture))] * 3
    assert sorted(path.name for path in node.state.iterdir()) == ["lock", "state.json"]


def test_first_run_on_an_attack_writes_a_provisional_alert(node):
    node.write_file("cap0", build_pcap(slice_capture(60, 78)))
    node.run_detect()
    assert ATTACKERS["scan"] in {alert["src_ip"] for alert in node.provisional_alerts}
    assert node.alerts == []


@pytest.mark.parametrize("has_packets", [False, True])
def test_silent_sensor_is_reported_once(node, has_packets):
    records, metrics = slice_capture(10, 11), node.directory / "m.prom"
    if has_packets:
        node.write_file("cap0", build_pcap(records))
        node.run_detect()
    messages = [node.run_detect("--metrics", metrics) for _ in range(5)]
    assert ["sensor is silent" in text for text in messages] == [False, False, True, False, False]
    samples = parse_prometheus(metrics)
    last_packet_s = struct.unpack_from("<I", records[-1])[0] if has_packets else 0
    assert samples["iotctl_last_packet_timestamp_seconds"] == last_packet_s
    assert samples["iotctl_sensor_silent"] == 1
    node.write_file("cap1", build_pcap(slice_capture(11, 12)))
    node.run_detect("--metrics", metrics)
    assert parse_prometheus(metrics)["iotctl_sensor_silent"] == 0


def test_silent_interface_among_several_is_reported_once(node):
    def run_with_new_file(start_s):
        node.write_file(f"eth0.pcap{start_s}", build_pcap(slice_capture(start_s, start_s + 4)))
        stderr = node.run_detect("--metrics", metrics := node.directory / "m.prom")
        return "eth1.pcap0 is silent" in stderr, parse_prometheus(metrics)["iotctl_sensor_silent"]

    node.write_file("eth1.pcap0", build_pcap(slice_capture(1, 4)))
    results = [run_with_new_file(start_s) for start_s in range(0, 20, 4)]
    assert results == [(False, 0)] * 3 + [(True, 1), (False, 1)]
    node.write_file("eth1.pcap1", build_pcap(slice_capture(21, 24)))
    assert run_with_new_file(20) == (False, 0)


def test_one_way_capture_is_reported_once_and_duplicates_are_counted(node):
    messages, metrics = [], node.directory / "m.prom"
    for number in range(3):
        frames = [
            (130 * number + port / 10, packets.build_forward_frame(flags, size, sport=port))
            for port in range(30 * number + 1, 30 * number + 31)
            for flags, size in [
                (packets.SYN, 0),
                (packets.ACK, 0),
                (packets.ACK, 9),
                (packets.RST, 0),
            ]
        ]
        copies = [(time_s, copy) for time_s, f in frames for copy in (f, bytes(12) + f[12:])]
        node.write_file(f"cap{number}", packets.build_pcap(copies))
        messages.append(node.run_detect("--metrics", metrics, *["--flush"] * (number == 2)))
    assert ["in one direction only" in text for text in messages] == [False, True, False]
    samples = parse_prometheus(metrics)
    assert samples["iotctl_one_way_flows_total"] == 90
    assert samples["iotctl_duplicate_packets_total"] == 360


def test_clock_jump_between_files_is_reported(node):
    node.write_file("cap0", build_pcap(slice_capture(10, 11)))
    node.run_detect()
    node.write_file("cap1", build_pcap(shift_timestamps(slice_capture(11, 12), -3600)))
    assert "clock jumped" in node.run_detect("--metrics", node.directory / "m.prom")
    assert parse_prometheus(node.directory / "m.prom")["iotctl_clock_jumps_total"] == 1
    for n in 2, 3:  # the stream from before the jump is not a silent interface
        node.write_file(
            f"cap{n}", build_pcap(shift_timestamps(slice_capture(n + 10, n + 11), -3600))
        )
        assert node.run_detect() == ""


@pytest.mark.parametrize("run_between_files", [False, True])
@pytest.mark.parametrize("second_size", [5, 50, 90])
def test_captures_that_share_their_first_packet_are_both_read(node, second_size, run_between_files):
    records = slice_capture(10, 20)
    node.write_file("a.pcap", build_pcap(records[:50]))
    if run_between_files:
        node.run_detect()
    second = build_pcap(records[:1] + records[101 : 100 + second_size])
    node.write_file("b.pcap", second)
    node.run_detect()
    node.write_file("copy-of-b.pcap.gz", gzip.compress(second))
    node.write_file("start-of-a.pcap", build_pcap(records[:20]))
    node.run_detect("--metrics", node.directory / "m.prom")
    assert parse_prometheus(node.directory / "m.prom")["iotctl_packets_total"] == 50 + second_size


def test_renamed_log_is_reopened(tmp_path):
    with open_alert_log(path := tmp_path / "eve.json", append=True) as log:
        log.write_lines(["first"])
        path.rename(rotated := tmp_path / "eve.json.1")
        log.write_lines(["second"])
    assert (rotated.read_text(), path.read_text()) == ("first\n", "second\n")


def test_locked_state_exits_zero(node):
    node.write_file("only.pcap", build_pcap(slice_capture(70, 100)))
    node.state.mkdir()
    with (node.state / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert node.run_detect("--flush") == ""
        assert not node.log.exists()
    node.run_detect("--flush")
    assert node.alerts


@pytest.mark.parametrize("successful_fsyncs", range(5))
def test_full_disk_loses_no_alert_and_duplicates_keep_their_id(
    node, monkeypatch, successful_fsyncs
):
    def fsync(_):
        if next(call_numbers) >= successful_fsyncs:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    call_numbers = iter(range(99))
    first, second = split_capture(2, repeat_capture())
    node.write_file("cap0", first)
    node.run_detect()
    node.write_file("cap1", second)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in node.run_detect(code=1)
    node.run_detect("--flush")
    assert (
        list({alert["flow_id"]: alert for alert in node.alerts}.values()) == get_expected_alerts()
    )
    assert all(alert in get_expected_alerts() for alert in node.alerts)
    assert sorted(path.name for path in node.state.iterdir()) == ["lock", "state.json"]


def test_interrupted_run_resumes_from_its_checkpoint(node, monkeypatch):
    def write_then_interrupt(log, lines):
        write(log, lines)
        if node.log.stat().st_size:
            raise KeyboardInterrupt

    write = AlertLog.write_lines
    node.write_file("long.pcap", build_pcap(repeat_capture()))
    with monkeypatch.context() as patch:
        patch.setattr("iotctl.detection.spool.reader.CHECKPOINT_INTERVAL_S", 0)
        patch.setattr(AlertLog, "write_lines", write_then_interrupt)
        node.run_detect(code=130)
    (progress,) = json.loads((node.state / "state.json").read_text())["pieces"].values()
    assert progress["position"]["offset"] > 1_000_000
    node.run_detect("--flush")
    assert (
        list({alert["flow_id"]: alert for alert in node.alerts}.values()) == get_expected_alerts()
    )


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_partial_line_in_log_loses_no_alert(node, unbuffered):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_100, 50_100))

    node.log.write_text(" " * 50_000 + "\n")
    node.write_file("only.pcap", capture := build_pcap(slice_capture(70, 80)))
    arguments = [
        IOTCTL,
        "detect",
        export_model(),
        node.spool,
        "--state",
        node.state,
        "--format=eve",
        "--flush",
    ]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    for limit, code in (limit_file_size, 1), (None, 0):
        with node.log.open("ab") as log:
            process = subprocess.run(arguments, stdout=log, env=environment, preexec_fn=limit)
        assert process.returncode == code
    assert drop_pcap_filename(
        parse_events(node.log.read_text().split("\n", 2)[2])
    ) == detect_alerts(capture)


def test_corrupt_files_fail_one_run_and_other_files_are_read(node, tmp_path):
    early, late = slice_capture(70, 85), slice_capture(85, 100)
    node.write_file("cap0", build_pcap(early) + struct.pack("<4I", 0, 0, 2**31, 2**31) + bytes(99))
    node.write_file("cap1", build_pcap(late))
    node.write_file("junk.pcap", b"not packets")
    node.write_file("notes.txt", b"not packets, and not named so")
    errors = node.run_detect("--flush", "--metrics", tmp_path / "m.prom", code=1).splitlines()
    assert len(errors) == 2
    assert "junk.pcap is not a pcap" in errors[0]
    assert "cap0 is corrupt at offset" in errors[1]
    assert node.alerts == detect_alerts(build_pcap(early + late))
    assert parse_prometheus(tmp_path / "m.prom")["iotctl_last_run_success"] == 0
    assert node.run_detect("--metrics", tmp_path / "m.prom") == ""
    samples = parse_prometheus(tmp_path / "m.prom")
    assert (samples["iotctl_last_run_success"], samples["iotctl_failed_files_total"]) == (1, 2)
    assert samples["iotctl_packets_total"] == len(early + late)


def test_unreadable_file_is_reported_once_and_retried(node, monkeypatch):
    def open_or_deny(path, *arguments, opener=Path.open, **options):
        if path.name == "only.pcap":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return opener(path, *arguments, **options)

    node.write_file("only.pcap", capture := build_pcap(slice_capture(70, 100)))
    export_model()
    with monkeypatch.context() as patch:  # chmod would not stop root
        patch.setattr(Path, "open", open_or_deny)
        assert "only.pcap: Permission denied" in node.run_detect(code=1)
        assert node.run_detect() == ""
    node.run_detect("--flush")
    assert node.alerts == detect_alerts(capture)


def test_overwritten_unread_captures_are_reported(node):
    parts = split_capture(8)
    for number, expected in (0, ""), (1, ""), (4, "was deleted or overwritten"), (5, ""):
        node.write_file("ring.pcap", parts[number])
        stderr = node.run_detect()
        assert expected in stderr
        assert bool(stderr) == bool(expected)


@pytest.mark.parametrize(
    ("names", "is_reported"),
    [
        (["ring.pcap", "ring.pcap2.gz"], True),
        (["ring.pcap98", "ring.pcap01"], True),
        (["ring.pcap98", "ring.pcap00"], False),
        (["eth0_00007_20240325120000.pcap", "eth0_00009_20240325120100.pcap"], True),
        (["cap-007.pcap", "cap-009.pcap"], True),
        (["cap-1200.pcap", "cap-1205.pcap"], False),
        (["2024-03-25_12-00.pcap", "2024-03-25_12-05.pcap"], False),
    ],
)
def test_missing_sequence_number_is_reported(node, names, is_reported):
    for name, start in zip(names, (10, 14), strict=True):
        node.write_file(name, build_pcap(slice_capture(start, start + 2)))
    assert (f"and {names[1]} was deleted" in node.run_detect()) == is_reported


def test_spool_without_flows_logs_a_warning(node):
    node.write_file("flows.csv", b"src_ip,dst_ip\n")
    assert "--state reads only captures" in node.run_detect()
    capture = build_pcap(slice_capture(10, 11))
    node.write_file("radio.pcap", capture[:20] + struct.pack("<I", 195) + capture[24:])
    assert "has produced no flows" in node.run_detect()


def test_drift_accumulates_over_runs(node):
    metrics = node.directory / "m.prom"
    flows, drifts = [0], []
    for start in 10, 14:
        node.write_file(f"{start}0000.pcap", build_pcap(slice_capture(start, start + 4)))
        node.run_detect("--flush", "--metrics", metrics)
        flows.append(parse_prometheus(metrics)["iotctl_flows_total"] - flows[-1])
        drifts.append("iotctl_drift" in parse_prometheus(metrics))
    assert max(flows) < 100 <= sum(flows)
    assert drifts == [False, True]
    node.run_detect("--metrics", metrics, model=export_model(stages=TCP_STAGES))
    assert "iotctl_drift" not in parse_prometheus(metrics)


@pytest.mark.parametrize("extract_flags", ["", "--flow-timeout 30"])
def test_replacing_the_model_keeps_the_state(node, extract_flags):
    node.write_file("cap0", build_pcap(slice_capture(70, 85)))
    node.run_detect()
    node.write_file("cap1", build_pcap(slice_capture(85, 100)))
    replacement = export_model(stages=TCP_STAGES, extract_flags=extract_flags)
    node.run_detect("--flush", model=replacement)
    scans = [alert for alert in node.alerts if alert["src_ip"] == ATTACKERS["scan"]]
    assert sum(int(get_metadata_value(alert, "flows")) for alert in scans) == pytest.approx(
        600, abs=20
    )


def test_state_size_is_bounded_over_many_rotations(node, monkeypatch):
    monkeypatch.setattr("iotctl.detection.spool.state.MAX_DELETED_CAPTURES", 4)
    sizes, records = [], slice_capture(75, 76)
    for hour in range(20):
        node.write_file(f"{hour}.pcap", build_pcap(shift_timestamps(records, 3600 * hour)))
        (node.spool / f"{hour - 3}.pcap").unlink(missing_ok=True)
        node.run_detect()
        sizes.append(sum(path.stat().st_size for path in node.state.iterdir()))
    assert max(sizes[14:]) < 1.05 * max(sizes[:10])


def test_each_row_is_written_once_and_never_overwritten(run, node):
    arguments = ["detect", export_model(), node.spool, "--state", node.state]
    parts = []
    for number, content in enumerate(split_capture(3)):
        node.write_file(f"cap{number}", content)
        parts.append(run(*arguments, *["--flush"] * (number == 2)).frame)
    expected = run("detect", export_model(), DEMO / "detect.pcap.zst").frame
    assert_frame_equal(pl.concat(parts).drop("capture"), expected.drop("capture"))
    expected.head().write_parquet(node.directory / "rows.parquet")
    assert "exists" in run(*arguments, "-o", node.directory / "rows.parquet", code=2).stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("state.json", b'{"version": 3}', "upgrade iotctl"),
        ("state.json", b'{"version": 1, "pie', "state.json is corrupt"),
        ("state.json", b'{"version": 1, "files": {}}', "state.json is corrupt"),
        ("meter-*", b"PK\x03\x04", ".npz is corrupt"),
    ],
)
def test_newer_or_corrupt_state_is_rejected(node, name, content, message):
    node.write_file("only.pcap", build_pcap(slice_capture(70, 72)))
    node.run_detect()
    next(node.state.glob(name)).write_bytes(content)
    assert message in node.run_detect("--flush", code=1)


def test_missing_spool_fails_every_run(node):
    node.spool.rmdir()
    for _ in range(2):
        assert "No such file" in node.run_detect(code=1)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_state_is_resumed(node, version):
    """The sample was committed in the middle of the capture, with open flows and an incident."""
    shutil.copytree(ROOT / "tests/formats" / version / "state", node.state)
    capture = (ROOT / "tests/formats/v1/spool.pcap.zst").read_bytes()
    node.write_file("only.pcap.zst", capture)
    node.run_detect("--flush", "--metrics", node.directory / "m.prom")
    flows = run_command("extract", stdin=capture)
    packets = flows.recipe["steps"][0]["params"]["packets"]["packets"]
    assert parse_prometheus(node.directory / "m.prom")["iotctl_packets_total"] == packets
    scans = [alert for alert in node.alerts if alert["src_ip"] == ATTACKERS["scan"]]
    probes = flows.frame.filter(src_ip=ATTACKERS["scan"], protocol=6)
    assert sum(int(get_metadata_value(alert, "flows")) for alert in scans) == pytest.approx(
        len(probes), rel=0.05
    )


def test_state_is_written_with_the_keys_of_format_2():
    document = json.loads((ROOT / "tests/formats/v2/state/state.json").read_text())
    assert document.pop("version") == 2
    assert document["streams"][0]["reports"]
    assert json.loads(json.dumps(SpoolState.from_json(document).to_json(Counts()))) == document


def test_symlinked_subdirectory_is_read_once(node):
    (mounted := node.directory / "mounted").mkdir()
    (mounted / "only.pcap").write_bytes(capture := build_pcap(slice_capture(70, 80)))
    for name, target in ("eth0", mounted), ("latest", mounted), ("loop", node.spool):
        (node.spool / name).symlink_to(target)
    assert node.run_detect("--flush") == ""
    batch = run_command("detect", export_model(), node.spool, "--format", "eve")
    assert node.alerts == drop_pcap_filename(parse_events(batch)) == detect_alerts(capture) != []


def test_terminal_preview_does_not_consume_rows(node):
    display = Display("-", iter, list)
    with pytest.raises(iotctl.IotctlError, match="only a preview"):
        iotctl.detect_attacks(
            export_model(), node.spool, output=display, format="parquet", state=node.state
        )
    assert not node.state.exists()


@pytest.mark.parametrize("failing_fsync", range(7))
def test_api_returns_each_alert_once_whichever_write_fails(node, monkeypatch, failing_fsync):
    def fsync(_):
        if next(call_numbers) == failing_fsync:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def detect_new_alerts(**options):
        options |= {"format": "eve", "state": node.state, "metrics": node.directory / "m.prom"}
        return iotctl.detect_attacks(model, node.spool, **options).alerts

    model, call_numbers, alerts = export_model(), iter(range(99)), []
    records = slice_capture(75, 77)
    capture = build_pcap(records + shift_timestamps(records, 300))
    node.write_file("only.pcap", capture)
    monkeypatch.setattr("iotctl.detection.spool.reader.CHECKPOINT_INTERVAL_S", 0)
    with monkeypatch.context() as patch, suppress(OSError):
        patch.setattr(os, "fsync", fsync)
        alerts = detect_new_alerts()
        assert alerts
    alerts += detect_new_alerts(flush=True)
    assert drop_pcap_filename(select_alerts(alerts)) == detect_alerts(capture)


def test_api_returns_new_rows_and_reports_lock_and_failed_files(node):
    def detect_new_rows():
        return iotctl.detect_attacks(export_model(), node.spool, state=node.state, flush=True)

    node.write_file("only.pcap", capture := build_pcap(slice_capture(10, 12)))
    node.write_file("junk.pcap", b"not packets")
    node.state.mkdir()
    with (node.state / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert detect_new_rows().was_locked
    first, second = detect_new_rows(), detect_new_rows()
    assert first.table.row_count == len(run_command("extract", stdin=capture).frame)
    assert (first.failed_file_count, second.failed_file_count, second.table.row_count) == (1, 0, 0)
