"""The example deployment. With IOTCTL_LAB=1, as root, also tcpdump in the demo's network."""

import gzip
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from examples.demo.lab import ATTACKS, Scenario, open_lab
from iotctl.errors import describe_missing_module
from tests.conftest import DEMO, IOTCTL, ROOT, run_shell
from tests.edge_helpers import (
    ATTACKERS,
    build_pcap,
    detect_alerts,
    drop_pcap_filename,
    export_model,
    get_metadata_value,
    parse_events,
    parse_prometheus,
    slice_capture,
    split_capture,
)

EXAMPLES = ROOT / "examples" / "fog-node"
CRON_ENVIRONMENT = {"PATH": f"{Path(IOTCTL).parent}:/usr/bin:/bin", "HOME": str(Path.home())}
TIMEOUT_S = 60
TCPDUMP_SCRIPT = """#!/bin/sh
while [ "$1" != -w ]; do shift; done
[ "$2" = - ] || exec >"${2}00"
cat "$IOTCTL_NODE_ROOT/demo.pcap" && exec sleep 60
"""
SCENARIO = Scenario(
    network="172.31.9",
    seed=3,
    benign_s=15,
    pause_s=14,
    client_rate=3,
    scan_ports=300,
    scan_rate=150,
    flood_packets=1200,
    flood_rate=300,
    udp_bytes=400,
    guesses=100,
    guess_rate=25,
)


@pytest.fixture
def node(tmp_path):
    """A directory with a node's files. Its tcpdump writes the demo capture, and then waits."""
    for directory in "bin", "etc/iotctl", "var/lib/iotctl", "var/log/iotctl", "var/spool/captures":
        (tmp_path / directory).mkdir(parents=True)
    for path in export_model(), EXAMPLES / "allow.csv", EXAMPLES / "node.conf":
        shutil.copy(path, tmp_path / "etc/iotctl")
    (tmp_path / "demo.pcap").write_bytes(split_capture(1)[0])
    (tmp_path / "bin/tcpdump").write_text(TCPDUMP_SCRIPT)
    (tmp_path / "bin/tcpdump").chmod(0o755)
    return tmp_path


def get_node_environment(node):
    path = f"{node}/bin:{CRON_ENVIRONMENT['PATH']}"
    return CRON_ENVIRONMENT | {"PATH": path, "IOTCTL_NODE_ROOT": str(node)}


def run_sensor(node, *arguments):
    line = [EXAMPLES / "sensor.sh", *arguments]
    process = subprocess.run(line, env=get_node_environment(node), capture_output=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")


@contextmanager
def start_sensor(node, command):
    line = [EXAMPLES / "sensor.sh", command]
    with subprocess.Popen(line, env=get_node_environment(node), stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(condition):
    deadline_s = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def test_first_cron_run_reports_the_attacks(node):
    (node / "demo.pcap").rename(node / "var/spool/captures/ring.pcap00")
    run_sensor(node, "detect")
    alerts = parse_events((node / "var/log/iotctl/eve.json").read_bytes())
    assert {alert["src_ip"] for alert in alerts} >= set(ATTACKERS.values())
    assert parse_prometheus(node / "var/log/iotctl/iotctl.prom")["iotctl_last_run_success"] == 1


def test_live_sensor_excludes_cron_and_reports_open_flows_when_stopped(node):
    with start_sensor(node, "live") as sensor:
        wait_until((node / "var/log/iotctl/iotctl.prom").exists)
        run_sensor(node, "detect")
        run_sensor(node, "record")
        assert not (node / "var/lib/iotctl/state.json").exists()
        run_sensor(node, "stop")
        assert sensor.wait(TIMEOUT_S) == 0
    (ring_file,) = (node / "var/spool/captures").iterdir()
    alerts = parse_events((node / "var/log/iotctl/eve.json").read_bytes())
    final_alerts = [a for a in alerts if get_metadata_value(a, "provisional") == "false"]
    assert drop_pcap_filename(final_alerts) == detect_alerts(ring_file.read_bytes())


def test_live_sensor_fails_when_detect_does(node):
    (node / "etc/iotctl/model.onnx").write_text("not a model")
    with start_sensor(node, "live") as sensor:
        assert b"model.onnx" in sensor.communicate(timeout=TIMEOUT_S)[1]
    assert sensor.returncode == 1


def test_restarted_recorder_deletes_only_the_oldest_files_beyond_the_ring_size(node):
    with (node / "etc/iotctl/node.conf").open("a") as settings:
        settings.write("RING_FILES=1\n")
    spool, content = node / "var/spool/captures", random.randbytes(3_000_000)
    names = ["other.pcap", "ring-a.pcap02", "ring-a.pcap03", "ring-a.pcap00", "ring-a.pcap01"]
    for modification_time, name in enumerate(names):
        (spool / name).write_bytes(content)
        os.utime(spool / name, (modification_time, modification_time))
    (node / "demo.pcap").write_bytes(split_capture(100)[0])
    with start_sensor(node, "record"):
        wait_until(lambda: any(spool.glob("ring-2*")) and not (spool / names[1]).exists())
    assert [name for name in names if not (spool / name).exists()] == [names[1]]
    assert (spool / "ring-a.pcap00").read_bytes() == content


def test_node_dependencies_suffice_for_detect_and_alerts(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    group, dependencies = project["dependency-groups"]["node"], project["project"]["dependencies"]
    assert set(group) < set(dependencies)
    absent = {re.match(r"[\w-]+", line)[0] for line in dependencies if line not in group}
    absent |= {"imblearn", "pandas", "scipy", "sklearn", "xgboost"}
    # Python treats a module whose entry is None as not installed.
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    run_shell(
        f"""
        export PYTHONPATH=.
        iotctl detect builtin {DEMO}/detect.pcap.zst --allow {EXAMPLES}/allow.csv \\
            --state state --metrics metrics.prom -o eve.json
        iotctl alerts eve.json --report a.html --report a.parquet --require 'incident_count>0'
        iotctl --help
        ! iotctl simulate --sites 1 -o a.parquet 2>errors
        """,
        tmp_path,
    )
    assert f'{sys.executable} -m pip install "pyarrow>=' in (tmp_path / "errors").read_text()


@pytest.mark.parametrize(
    ("module", "expected"),
    [("sklearn.tree", '"scikit-learn>='), ("torch", '"torch==2.9.1; '), ("distributed", ".[dask]")],
)
def test_missing_module_is_named_by_its_requirement(module, expected):
    assert expected in describe_missing_module(ModuleNotFoundError(name=module))


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_prometheus_rules_fire_on_metrics_that_detect_writes(run, tmp_path):
    subprocess.run(["promtool", "check", "rules", EXAMPLES / "prometheus-rules.yml"], check=True)
    tests = ROOT / "tests" / "prometheus-rules-test.yml"
    subprocess.run(["promtool", "test", "rules", tests], check=True)
    (capture := tmp_path / "a.pcap").write_bytes(split_capture(100)[0])
    flags = "--state", tmp_path / "state", "--format", "eve", "--metrics", tmp_path / "a.prom"
    run("detect", export_model(), capture, *flags)
    written_names = {name.partition("{")[0] for name in parse_prometheus(tmp_path / "a.prom")}
    used_names = set(re.findall(r"iotctl_\w+", (EXAMPLES / "prometheus-rules.yml").read_text()))
    assert used_names <= written_names


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (EXAMPLES / "iotctl.service").read_text().replace("/opt/iotctl", str(EXAMPLES))
    (path := tmp_path / "iotctl.service").write_text(unit)
    process = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert process.returncode == 0
    assert "iotctl" not in process.stderr


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", "-x", *EXAMPLES.glob("*.sh")], cwd=ROOT, check=True)


def test_retraining_keeps_the_old_model_when_a_requirement_fails(tmp_path):
    (directory := tmp_path / "labelled").mkdir()
    (directory / "train.pcap").write_bytes(split_capture(8)[0])
    (directory / "rules.csv").write_text("label,src_port\nchance,32768-42000\n")
    (current := tmp_path / "model.onnx").write_text("the old model")
    line = [EXAMPLES / "retrain.sh", directory, current]
    process = subprocess.run(line, env=CRON_ENVIRONMENT, capture_output=True, text=True)
    assert process.returncode == 3
    assert "not met: " in process.stderr
    assert current.read_text() == "the old model"


@pytest.mark.skipif(not os.environ.get("IOTCTL_LAB"), reason="run by make test-lab")
def test_retraining_on_benign_captures_gives_a_model_that_finds_the_attacks(tmp_path):
    (capture := tmp_path / "benign.pcap").write_bytes(build_pcap(slice_capture(0, 20)))
    line = [EXAMPLES / "retrain.sh", capture, model := tmp_path / "model.onnx"]
    subprocess.run(line, env=CRON_ENVIRONMENT, check=True)
    alerts = detect_alerts(split_capture(1)[0], model=model)
    assert {alert["src_ip"] for alert in alerts} >= set(ATTACKERS.values())


def parse_complete_lines(log):
    """Yield the events in the file `log`."""
    for line in log.read_bytes().splitlines():
        with suppress(ValueError):  # SIGKILL may truncate a line
            yield json.loads(line)


@pytest.mark.skipif(not os.environ.get("IOTCTL_LAB"), reason="set IOTCTL_LAB=1; it needs root")
def test_tcpdump_rotates_while_detect_is_run_and_killed(tmp_path):
    spool_model = export_model(extract_flags="--flow-timeout 5")  # flows end during the test
    live_model, rng = export_model("pt"), random.Random(0)
    (spool := tmp_path / "spool").mkdir()
    flags_by_mode = {"grouped": [], "single": ["--no-group"]}
    codes, started = [], {}

    def run_detect(mode, *flags, timeout_s=None):
        line = [IOTCTL, "detect", spool_model, spool, "--state", tmp_path / mode, "--format", "eve"]
        with (tmp_path / f"{mode}.json").open("ab") as log:
            try:
                process = subprocess.run(
                    [*line, *flags_by_mode[mode], *flags], stdout=log, timeout=timeout_s
                )
                codes.append(process.returncode)
            except subprocess.TimeoutExpired:  # subprocess.run has sent SIGKILL
                codes.append("killed")

    with ThreadPoolExecutor() as pool, open_lab(SCENARIO) as lab:
        rotation_flags = ("-G", "3", "-z", "gzip", "-w", f"{spool}/%s.pcap")
        lab.start_capture("--immediate-mode", "-s", "256", *rotation_flags)
        packets = lab.start_capture("-w", "-").stdout
        line = [IOTCTL, "detect", live_model, "--format", "eve"]
        live = subprocess.Popen(line, stdin=packets, stdout=subprocess.PIPE)
        live_alerts = pool.submit(
            lambda: [(time.monotonic(), json.loads(row)) for row in live.stdout]
        )

        def generate_traffic():
            with lab.generate_benign_traffic():
                time.sleep(SCENARIO.benign_s)
                for name in ATTACKS:
                    started[name] = time.monotonic()
                    lab.run_attack(name)
                    time.sleep(SCENARIO.pause_s)

        traffic, typical_s = pool.submit(generate_traffic), 1.0
        while not traffic.done():
            start_s = time.monotonic()
            timeout_s = rng.choice([None, rng.uniform(0.6, 1.1) * typical_s])
            run_detect(rng.choice(list(flags_by_mode)), timeout_s=timeout_s)
            typical_s = typical_s if timeout_s else time.monotonic() - start_s
            time.sleep(0.2)
        traffic.result()
    live.wait()

    assert set(codes) == {0, "killed"}
    files = [path.read_bytes() for path in sorted(spool.iterdir())]
    files = [gzip.decompress(file) if file[:1] == b"\x1f" else file for file in files]
    capture = files[0][:24] + b"".join(file[24:] for file in files)
    for mode, flags in flags_by_mode.items():
        run_detect(mode, "--flush")
        events = drop_pcap_filename(parse_complete_lines(tmp_path / f"{mode}.json"))
        written = [event for event in events if get_metadata_value(event, "provisional") == "false"]
        expected = detect_alerts(capture, *flags, model=spool_model)
        assert list({alert["flow_id"]: alert for alert in written}.values()) == expected != []
        assert all(alert in expected for alert in written)
        print(f"{mode}: {len(expected)} alerts, {len(written) - len(expected)} repeated")
    print(f"{len(files)} files, {len(codes)} runs, {codes.count('killed')} killed")
    for name in ATTACKERS:
        delay_s = min(
            received_s - started[name]
            for received_s, alert in live_alerts.result()
            if alert["src_ip"] == SCENARIO.get_address(name)
            and get_metadata_value(alert, "provisional") == "true"
        )
        print(f"{name}: first alert after {delay_s:.1f} s")
        assert 0 < delay_s < 5
    others = [
        a for _, a in live_alerts.result() if a["src_ip"] not in map(SCENARIO.get_address, ATTACKS)
    ]
    print(f"{len(others)} live alerts on other hosts")
