"""`iotctl alerts`: summaries of EVE logs, an incident's packets, and the notification pipes."""

import gzip
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import time
import tracemalloc
from collections import Counter
from compression import zstd
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser
from ipaddress import ip_address
from pathlib import Path

import polars as pl
import pytest

import iotctl
from tests.conftest import DEMO, IOTCTL, ROOT, run_command
from tests.edge_helpers import (
    ATTACKERS,
    export_model,
    get_metadata_value,
    parse_events,
    split_capture,
)

ORIGIN = datetime(2024, 3, 1, 12, tzinfo=UTC)
ATTACKER, VICTIM = "192.0.2.7", "192.0.2.20"
TIMEOUT_S = 20


def format_timestamp(offset_s):
    return f"{ORIGIN + timedelta(seconds=offset_s):%Y-%m-%dT%H:%M:%S.%f+0000}"


def build_alert(
    alert_id,
    incident_id=None,
    *,
    label="scan",
    times_s=(0, 10),
    flows=1,
    severity=3,
    source=ATTACKER,
    target=VICTIM,
    mac=None,
    **metadata,
):
    """Return an event in the format of detect. An `alert_id` that ends in p is provisional."""
    flow_id = str(alert_id).removesuffix("p")
    start, end = map(format_timestamp, times_s)
    metadata = {
        "alert_id": [str(alert_id)],
        "incident_id": [str(incident_id or flow_id)],
        "provisional": [json.dumps(str(alert_id).endswith("p"))],
        "flows": [str(flows)],
        "sources": [source],
        "targets": [target],
    } | metadata
    return {
        "timestamp": start,
        "flow_id": int(flow_id),
        "event_type": "alert",
        "src_ip": source,
        "dest_ip": target,
        **({"ether": {"src_mac": mac}} if mac else {}),
        "alert": {
            "signature": f"iotctl {label}",
            "category": label,
            "severity": severity,
            "metadata": metadata,
        },
        "flow": {"pkts_toserver": flows, "pkts_toclient": flows, "start": start, "end": end},
    }


def build_suricata_event(event_type, flow_id=1, **fields):
    endpoints = {"src_ip": "192.0.2.9", "dest_ip": VICTIM, "dest_port": 80, "proto": "TCP"}
    head = {"timestamp": format_timestamp(5), "flow_id": flow_id, "event_type": event_type}
    return head | endpoints | fields


def encode_events(*events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def summarize_events(*events, flags=()):
    return run_command("alerts", "--json", *flags, stdin=encode_events(*events)).json


def select_fields(entries, *keys):
    return [tuple(entry[key] for key in keys) for entry in entries]


@pytest.fixture(scope="module")
def demo_log(tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "eve.json"
    run_command("detect", export_model(), DEMO / "detect.pcap.zst", "-o", log)
    return log


@pytest.mark.parametrize("flag", ["--group", "--no-group"])
def test_totals_equal_the_flows_that_detect_reports(run, flag):
    log = run("detect", export_model(), DEMO / "detect.pcap.zst", "--format", "eve", flag)
    expected = Counter()
    for event in parse_events(log):
        expected[event["alert"]["category"]] += int(get_metadata_value(event, "flows"))
    classes = run("alerts", "--json", stdin=log).json["classes"]
    assert {label: totals["flow_count"] for label, totals in classes.items()} == expected
    assert expected.total() > 2000


def test_provisional_alerts_of_a_spool_do_not_change_the_summary(run, tmp_path, demo_log):
    (spool := tmp_path / "spool").mkdir()
    command = "detect", export_model(), spool, "--state", tmp_path / "state"
    for index, content in enumerate(split_capture(5)):
        (spool / f"{index}.pcap").write_bytes(content)
        run(*command, "-o", log := tmp_path / "eve.json")
    run(*command, "-o", log, "--flush")
    assert '"provisional":["true"]' in log.read_text()
    keys = "id", "class", "flow_count", "packet_count"
    actual, expected = (run("alerts", path, "--json").json["incidents"] for path in (log, demo_log))
    confirmed = [incident for incident in actual if not incident["provisional"]]
    assert select_fields(confirmed, *keys) == select_fields(expected, *keys)


def test_summary_is_grouped_by_incident_class_and_device():
    summary = summarize_events(
        build_alert(1, flows=10, severity=2, mac="02:00:00:00:00:07", src_name=["camera"]),
        build_alert(2, 1, times_s=(70, 90), flows=200, severity=1),
        build_alert(3, label="flood", times_s=(500, 510), flows=4),
        build_alert(4, times_s=(9000, 9001), mac="02:00:00:00:00:08"),
    )
    assert select_fields(summary["incidents"], "id", "severity", "alert_count", "flow_count") == [
        ("1", 1, 2, 210),
        ("4", 3, 1, 1),
        ("3", 3, 1, 4),
    ]
    assert summary["incidents"][0]["end"] == "2024-03-01T12:01:30.000000+00:00"
    assert summary["severity"] == {"1": 1, "2": 0, "3": 2}
    assert {k: v["flow_count"] for k, v in summary["classes"].items()} == {"scan": 211, "flood": 4}
    keys = "ip", "mac", "name", "source_incident_count", "target_incident_count"
    assert select_fields(summary["devices"], *keys) == [
        (ATTACKER, "02:00:00:00:00:07", "camera", 2, 0),
        (VICTIM, None, None, 0, 3),
        (ATTACKER, "02:00:00:00:00:08", None, 1, 0),  # DHCP gave the address to another device
    ]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        pytest.param(
            [build_alert("1p", flows=3), build_alert("1p", flows=40)],
            [("1", True, 40, 40)],
            id="cumulative",
        ),
        pytest.param(
            [build_alert("1p", flows=40), build_alert(1, label="flood", flows=38)],
            [("1", False, 38, 0)],
            id="final with another class",
        ),
        pytest.param(
            [build_alert("7p", times_s=(1, 9), flows=40), build_alert(1, flows=41)],
            [("1", False, 41, 0)],
            id="final with another id",
        ),
        pytest.param(
            [build_alert(1, times_s=(0, 99), flows=9), build_alert("2p", 1, times_s=(61, 200))],
            [("1", False, 10, 1)],
            id="next period",
        ),
        pytest.param(
            [build_alert("7p"), build_alert(1, flows=9), build_alert("8p", 7, times_s=(61, 70))],
            [("1", False, 10, 1)],
            id="next period with another id",
        ),
        pytest.param(
            [build_alert(1, flows=9), build_alert("7p", source="192.0.2.8")],
            [("1", False, 9, 0), ("7", True, 1, 1)],
            id="another attacker",
        ),
        pytest.param([build_alert(1, flows=9)] * 2, [("1", False, 9, 0)], id="repeated"),
    ],
)
def test_each_flow_is_counted_once_in_any_order(events, expected):
    for ordered in events, events[::-1]:
        incidents = summarize_events(*ordered)["incidents"]
        keys = "id", "provisional", "flow_count", "provisional_flow_count"
        assert select_fields(incidents, *keys) == expected


def test_arp_spoofing_is_attributed_to_the_mac_address(run):
    forger, addresses = "02:00:00:00:00:66", [ATTACKER, VICTIM]
    log = encode_events(build_alert(1, label="arp-spoof", mac=forger, sources=addresses))
    assert f"{forger} as 2 hosts" in run("alerts", stdin=log).stdout.decode()
    (incident,) = run("alerts", "--json", stdin=log).json["incidents"]
    assert select_fields(incident["sources"], "ip", "mac") == [(ip, forger) for ip in addresses]


def test_suricata_alerts_are_included_and_other_events_are_skipped():
    rule = {"gid": 1, "signature_id": 9, "signature": "A rule", "category": "Misc", "severity": 4}
    summary = summarize_events(
        build_suricata_event("flow", flow={"alerted": True}),
        build_suricata_event("tls", tls={"message": "alert"}),
        {"timestamp": format_timestamp(0), "event_type": "stats", "stats": {"alert": 2}},
        *(build_suricata_event("alert", flow_id, alert=rule) for flow_id in (1, 1, 2)),
        build_alert(1),
    )
    assert (summary["other_event_count"], summary["skipped_line_count"]) == (3, 0)
    keys = "engine", "class", "description", "severity", "flow_count", "ports"
    assert select_fields(summary["incidents"], *keys) == [
        ("iotctl", "scan", "iotctl scan", 3, 1, []),
        ("suricata", "Misc", "A rule", 3, 2, [80]),
    ]


def test_rotated_and_compressed_logs_are_read_once(run, tmp_path):
    contents = [encode_events(build_alert(number)) for number in range(1, 6)]
    (log := tmp_path / "eve.json").write_bytes(contents[0])
    (tmp_path / "eve.json.1").write_bytes(contents[1])
    (tmp_path / "eve.json.2.gz").write_bytes(gzip.compress(contents[2]))
    (tmp_path / "eve.json-20240301.zst").write_bytes(zstd.compress(contents[3]))
    (tmp_path / "eve.json.3.gz").write_bytes(gzip.compress(contents[4])[:-8])  # being written
    (tmp_path / "iotctl.prom").write_text("iotctl_flows_total 1\n")
    for arguments in [log], [tmp_path], sorted(tmp_path.glob("eve.json*")):
        result = run("alerts", *arguments, "--json")
        assert result.json["alert_count"] == 5
        assert result.stderr.count("eve.json.3.gz is truncated") == 1
    os.utime(tmp_path / "eve.json.1", (0, 0))
    assert run("alerts", log, "--json", "--since", "2000-01-01").json["alert_count"] == 4


def test_incomplete_and_invalid_lines_are_skipped(run):
    lines = [encode_events(build_alert(number)) for number in range(1, 5)]
    invalid_events = [
        [],
        {"event_type": "alert"},
        build_alert(5) | {"timestamp": "never"},
        build_alert(6) | {"src_ip": {"a": 1}},
        build_alert(7, flows=1 << 70),
        build_alert(8, sources=[None]),
    ]
    content = b"".join(
        [
            lines[0][:50] + b"\n",
            lines[0].replace(b"\n", b"\r\n\n"),
            lines[1][:200] + lines[1],  # Suricata appends to an incomplete line
            bytes(4096) + lines[2],
            encode_events(*invalid_events),
            b"[" * 200_000 + b"\n",
            lines[3][:-9],
        ]
    )
    result = run("alerts", "--json", stdin=content)
    assert sorted(incident["id"] for incident in result.json["incidents"]) == ["1", "2", "3"]
    assert result.json["skipped_line_count"] == 10
    assert "invalid lines skipped: 10" in result.stderr


@pytest.mark.parametrize("content", [b"", b'{"time', b'{"timestamp":"2024'])
def test_log_without_a_complete_line_has_no_incident(run, tmp_path, content):
    reports = [f"--report={tmp_path}/empty.{suffix}" for suffix in ("html", "parquet", "md", "tex")]
    result = run("alerts", *reports, "--require", "incident_count==0", stdin=content)
    assert result.stdout == b"iotctl alerts: 0 incidents\n"


@pytest.mark.parametrize(
    "content",
    [
        b"a,b\n1,2\n",
        json.dumps(build_alert(1), indent=2).encode(),
        json.dumps([build_alert(1)]).encode(),
        encode_events(build_alert(1)).decode().encode("utf-16"),
    ],
    ids=["csv", "indented", "array", "utf-16"],
)
def test_other_file_is_not_reported_as_an_empty_log(run, content):
    assert "is not an EVE log" in run("alerts", stdin=content, code=1).stderr


def test_since_takes_a_time_or_a_duration(run):
    age_s = (datetime.now(UTC) - ORIGIN).total_seconds()
    times_s = [(0, 10), (0, 100), (age_s - 7200, age_s - 7100), (age_s - 90, age_s - 80)]
    events = [build_alert(index, times_s=times) for index, times in enumerate(times_s, 1)]
    expected_counts = {
        "2024-03-01": 4,
        "2024-03-01 12:01": 3,
        "2024-03-01T13:01+01:00": 3,
        "1d": 2,
        "1.5h": 1,
        "30s": 0,
    }
    for since, count in expected_counts.items():
        assert summarize_events(*events, flags=["--since", since])["incident_count"] == count
    for since in "01/03/2024", "5", "9" * 30 + "d":
        assert "30m, 24h" in run("alerts", "--since", since, code=2).stderr


def test_require_sets_the_exit_code(run):
    log = encode_events(build_alert(1, severity=1))
    result = run("alerts", "-q", "--require", "classes.flood.incident_count==0", stdin=log)
    assert (result.stdout, result.stderr) == (b"", "")
    result = run("alerts", "--require", "severity.1==0", stdin=log, code=3)
    assert "severity.1 is 1" in result.stderr
    assert ATTACKER in result.stdout.decode()
    run("alerts", "--require", "classes.flood.incidents==0", stdin=log, code=2)


def test_names_from_the_network_are_bounded_text_in_every_output(run, tmp_path):
    name = '"><img src=x>\x1b[2J\u202e\ud800|\n[a](b)\\input{x}' + "y" * 5000
    log = encode_events(build_alert(1, label=name, src_name=[name], summary=[name]))
    paths = {
        suffix: tmp_path / f"a.{suffix}" for suffix in ("html", "md", "tex", "json", "parquet")
    }
    result = run("alerts", *(f"--report={path}" for path in paths.values()), stdin=log)
    (device, _) = json.loads(paths["json"].read_text())["devices"]
    assert device["name"] == re.sub("[\x1b\u202e\ud800\n]", "\ufffd", name[:63])
    assert pl.read_parquet(paths.pop("parquet"))["sources"][0][0]["name"] == device["name"]
    for text in result.stdout.decode(), *(path.read_text() for path in paths.values()):
        assert not re.search("[\x1b\u202e]|y{300}", text)
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(paths["html"].read_text())
    assert "img" not in tags
    assert "[a](b)" not in paths["md"].read_text()
    assert "\\input" not in paths["tex"].read_text()


def test_timeline_positions_incidents_by_time(run, tmp_path):
    log = encode_events(build_alert(1), build_alert(2, label="flood", times_s=(75, 100)))
    run("alerts", "--report", page := tmp_path / "alerts.html", stdin=log)
    bars = re.findall(r'left:([0-9]+)\.0+%;width:([0-9]+)\.0+%[^>]*title="(.)', page.read_text())
    assert sorted(bars) == [("0", "10", "1"), ("75", "25", "2")]
    assert ">12:00:00\n2024-03-01<" in page.read_text()


def test_memory_does_not_grow_with_the_number_of_incidents(run, tmp_path, monkeypatch):
    monkeypatch.setattr("iotctl.detection.triage.summary.MAX_REPORTED_ENTRIES", 25)
    peaks, log = [], tmp_path / "eve.json"
    for count in 30, 300, 3000:
        alerts = (build_alert(n + 1, source=f"10.0.{n // 250}.{n % 250}") for n in range(count))
        log.write_bytes(encode_events(*alerts))
        tracemalloc.start()
        metrics = iotctl.summarize_alerts(log).metrics
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (metrics["incident_count"], metrics["device_count"]) == (3000, 3001)
    assert len(metrics["incidents"]) == 25
    assert peaks[2] < 2 * peaks[1]


def list_packets(capture, display_filter=""):
    fields = "-Tfields", "-eframe.time_epoch", "-eframe.len", "-eframe.md5_hash"
    line = ["tshark", "-nr", capture, "-oframe.generate_md5_hash:TRUE", "-Y", display_filter]
    return subprocess.run([*line, *fields], capture_output=True, check=True).stdout.splitlines()


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
@pytest.mark.parametrize(("label", "protocol"), [("scan", "tcp"), ("udp-flood", "udp && !icmp")])
def test_pcap_has_the_packets_that_tshark_selects(run, demo_log, tmp_path, label, protocol):
    (spool := tmp_path / "spool").mkdir()
    for index, content in enumerate(split_capture(40)):  # the names are not in time order
        (spool / f"ring.pcap{index * 7 % 40:02}.gz").write_bytes(gzip.compress(content, 1))
    attacker = ATTACKERS[label]
    event = next(e for e in parse_events(demo_log.read_bytes()) if e["src_ip"] == attacker)
    output = tmp_path / "incident.pcap"
    result = run("alerts", demo_log, "--id", event["flow_id"], "--pcap", output, spool, "--json")
    expected = list_packets(DEMO / "detect.pcap.zst", f"ip.addr == {attacker} && {protocol}")
    assert list_packets(output) == expected
    assert result.json["written_packet_count"] == len(expected)


def build_ip_packet(source, target, protocol, payload):
    addresses = ip_address(source).packed + ip_address(target).packed
    if ":" in source:
        return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + addresses + payload
    return (
        struct.pack("!HHIBBH", 0x4500, 20 + len(payload), 0, 64, protocol, 0) + addresses + payload
    )


@pytest.mark.parametrize(
    ("source", "target", "metadata", "expected_indices"),
    [
        ("2001:db8::1", "2001:db8::2", {"ports": ["53"], "protocols": ["UDP"]}, [0, 2]),
        ("2001:db8::1", "2001:db8::2", {}, [0, 1, 2]),
        (ATTACKER, VICTIM, {"ports": ["9"], "inner_flow": ["any"]}, [2, 3]),
        (ATTACKER, VICTIM, {"protocols": ["IPv6"]}, [2]),
        ("192.0.2.99", VICTIM, {"source_count": ["1000+"]}, [2, 3]),
    ],
)
def test_pcap_selects_ipv6_and_tunnels(run, tmp_path, source, target, metadata, expected_indices):
    query, other = (struct.pack("!4H", 4000, port, 8, 0) for port in (53, 54))
    inner_packet = build_ip_packet("2001:db8::1", "2001:db8::2", 17, query)
    packets = [
        inner_packet,
        build_ip_packet("2001:db8::2", "2001:db8::1", 17, other),
        build_ip_packet(ATTACKER, VICTIM, 41, inner_packet),
        build_ip_packet(VICTIM, ATTACKER, 17, other),
    ]
    records = [struct.pack("<4I", int(ORIGIN.timestamp()), 0, len(p), len(p)) + p for p in packets]
    raw_ip_header = struct.pack("<I2H4I", 0xA1B2C3D4, 2, 4, 0, 0, 262_144, 101)
    (capture := tmp_path / "a.pcap").write_bytes(raw_ip_header + b"".join(records))
    log = encode_events(build_alert(1, source=source, target=target, **metadata))
    result = run("alerts", "-", capture, "--id", "1", "--pcap", "-", stdin=log)
    assert result.stdout == raw_ip_header + b"".join(records[i] for i in expected_indices)


def test_pcap_failures_write_nothing(run, demo_log, tmp_path):
    (capture := tmp_path / "first.pcap").write_bytes(content := split_capture(100)[0])
    incident_id = run("alerts", demo_log, "--json").json["incidents"][0]["id"]
    output = tmp_path / "incident.pcap"
    cases = [
        (["--pcap", output, capture], 2, "--pcap needs --id"),
        (["--id", incident_id, "--pcap", output], 2, "--pcap needs captures"),
        (["--id", incident_id, "--pcap", capture, tmp_path], 2, "would replace it"),
        (["--id", incident_id, "--pcap", demo_log, capture], 2, "would replace an input"),
        (["--id", "1", "--pcap", output, capture], 1, "has the id '1'"),
        (["--id", incident_id, "--pcap", output, capture], 1, "may have overwritten"),
        ([capture], 2, "is a capture"),
    ]
    for arguments, code, message in cases:
        assert message in run("alerts", demo_log, *arguments, code=code).stderr
    assert list(tmp_path.iterdir()) == [capture]
    assert capture.read_bytes() == content


@contextmanager
def start_process(*command, **options):
    """Run `command` in a process group of its own, which is killed after the block."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def start_manual_pipe(text, log, port):
    """Start the manual's pipe that contains `text`, for `log` and a server on the local `port`."""
    lines = (ROOT / "docs" / "alerts.md").read_text().splitlines()
    (line,) = (line for line in lines if text in line)
    line = re.sub(r"\w+\.example (\S+) [0-9]+", rf"127.0.0.1 \1 {port}", line)
    line = line.replace("/var/log/iotctl/eve.json", str(log)).replace("-n 0", "-n 1")
    path = f"{Path(IOTCTL).parent}:{os.environ['PATH']}"
    return start_process("sh", "-c", f"{line}; sleep {TIMEOUT_S}", env=os.environ | {"PATH": path})


@pytest.mark.skipif(not shutil.which("logger"), reason="needs logger")
def test_logger_delivers_a_long_alert_in_one_message(tmp_path):
    event = build_alert(1, reasons=["x" * 3000])
    (log := tmp_path / "eve.json").write_bytes(encode_events(event))
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(TIMEOUT_S)
        with start_manual_pipe("| logger", log, server.getsockname()[1]):
            message = server.recv(1 << 16)
    assert json.loads(message[message.index(b'{"timestamp"') :]) == event


@pytest.mark.skipif(not shutil.which("mosquitto_pub"), reason="needs mosquitto and its clients")
def test_mosquitto_pub_delivers_alerts_and_summaries(tmp_path):
    age_s = (datetime.now(UTC) - ORIGIN).total_seconds()
    event = build_alert(1, times_s=(age_s, age_s))
    (log := tmp_path / "eve.json").write_bytes(encode_events(event))
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    (settings := tmp_path / "broker.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\n"
    )
    # A persistent session receives the messages that are published while its client is absent.
    subscribe = f"mosquitto_sub -h 127.0.0.1 -p {port} -t iotctl/# -c -i test -q 1".split()
    broker = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
    with start_process(broker, "-c", settings, stderr=subprocess.DEVNULL):
        deadline_s = time.monotonic() + TIMEOUT_S
        while subprocess.run([*subscribe, "-E"], capture_output=True).returncode:
            assert time.monotonic() < deadline_s
            time.sleep(0.05)
        with (
            start_manual_pipe("-t iotctl/alerts", log, port),
            start_manual_pipe("-t iotctl/summary", log, port),
        ):
            line = [*subscribe, "-C", "2", "-W", str(TIMEOUT_S), "-F", "%j"]
            output = subprocess.run(line, capture_output=True, check=True).stdout
    messages = {row["topic"]: json.loads(row["payload"]) for row in parse_events(output)}
    assert messages["iotctl/alerts"] == event
    assert messages["iotctl/summary"]["incident_count"] == 1
