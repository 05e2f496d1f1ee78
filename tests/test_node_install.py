"""install.sh in a clean Debian root, on the bridge of the demo's isolated network.

The tests run in order on one node. `make test-node` runs them; it needs root and debootstrap.
"""

import json
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from examples.demo.lab import open_lab
from tests.conftest import ROOT
from tests.debian_root import PYTHON, UV_CATALOGUE, build_root, start_root
from tests.edge_helpers import export_model, get_metadata_value, parse_events
from tests.test_fog_node import SCENARIO

CACHE = os.environ.get("IOTCTL_NODE_CACHE")
pytestmark = pytest.mark.skipif(not CACHE, reason="run by make test-node")

INTERFACE = "br0"
LOG = "/var/log/iotctl/eve.json"
MAX_INSTALLED_BYTES = 500_000_000
CRON_TIMEOUT_S = 90
READ_JOURNAL = "journalctl --quiet --identifier iotctl"
READ_OFFLOADS = f"ethtool -k {INTERFACE} | grep -E '(generic|large)-receive-offload'"
LIST_PROCESSES = 'grep -sl "^Uid:.$(id -u iotctl)" /proc/*/status | xargs -r grep -sh ^Name:'


@pytest.fixture(scope="module")
def lab():
    with open_lab(SCENARIO) as lab:
        yield lab


@pytest.fixture(scope="module")
def node(lab, tmp_path_factory):
    build_root(base := Path(CACHE).absolute())
    subprocess.run(["cp", "-a", base, path := tmp_path_factory.mktemp("node") / "root"], check=True)
    files = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT)
    (clone := path / "home/pi/iotctl").mkdir()
    existing = [name for name in files.decode().splitlines() if (ROOT / name).exists()]
    subprocess.run(["cp", "-a", "--parents", "-t", clone, *existing], cwd=ROOT, check=True)
    with start_root(path, lab.get_namespace_path("switch")) as node:
        assert node.run_script("tail -n +2 /proc/net/route") == ""
        node.run_script("setsid --fork /lib/systemd/systemd-journald &>/dev/null; cron")
        yield node
    shutil.rmtree(path)


def run_installer(node, arguments, variables=f"PYTHON={PYTHON}", code=0):
    command = f"cd iotctl && sudo {variables} examples/fog-node/install.sh {arguments}"
    return node.run_script(f"su - pi -c '{command}'", code)


def read_alerts(node):
    return parse_events(node.run_script(f"cat {LOG}*"))


def test_unusable_options_install_no_sensor(node):
    assert f"use one of: lo {INTERFACE}" in run_installer(node, "eth9", code=1)
    node.run_script(f"cp -a {Path(PYTHON).parents[1]} /home/pi/python")
    variables = f"PYTHON=/home/pi/python/bin/{Path(PYTHON).name}"
    assert "the user iotctl cannot run" in run_installer(node, INTERFACE, variables, code=1)
    assert node.run_script("ls /opt/iotctl; ls /etc/cron.d | grep iotctl || true") == ""


def test_installation_is_small_and_turns_offloads_off(node):
    assert "installed in cron mode" in run_installer(node, INTERFACE)
    size = int(node.run_script("du -sB1 /opt/iotctl").split()[0])
    print(f"with PYTHON: {size / 1e6:.0f} MB")
    assert size <= MAX_INSTALLED_BYTES
    assert "torch" not in node.run_script("/opt/iotctl/venv/bin/pip list")
    assert ": on" not in node.run_script(READ_OFFLOADS)
    message = node.run_script("iotctl simulate --sites 1 -o /tmp/a.parquet", code=1)
    assert re.search(r"needs pyarrow.*run: /opt/iotctl/.* -m pip install \"pyarrow", message)


def test_cron_reports_an_attack_on_its_next_run(node, lab):
    assert "tcpdump" in node.run_script(LIST_PROCESSES)
    lab.run_attack("scan")
    attacker = SCENARIO.get_address("scan")
    delay_s = node.wait_for_text(f"cat {LOG}", f'"src_ip":"{attacker}"', CRON_TIMEOUT_S)
    print(f"cron: first alert {delay_s:.0f} s after the scan")
    summary = json.loads(node.run_script(f"su pi -c 'iotctl alerts {LOG} --json'"))
    (incident,) = summary["incidents"]
    assert (incident["class"], incident["sources"][0]["ip"]) == ("scan", attacker)
    node.run_script(f"su pi -c 'iotctl alerts {LOG} --report /tmp/alerts.html'")
    node.run_script(f"iotctl alerts {LOG} --id {incident['id']} --pcap /tmp/a /var/spool/captures")
    packets = node.run_script(f"tcpdump -nr - src {attacker} </tmp/a 2>/dev/null").splitlines()
    assert len(packets) >= 2 * SCENARIO.scan_ports


def test_node_exporter_reads_the_metrics(node):
    node.run_script("apt-get install -qq --no-install-recommends prometheus-node-exporter")
    node.run_script(
        "ip link set lo up; setsid --fork setpriv --reuid prometheus --regid prometheus "
        "--clear-groups prometheus-node-exporter --web.listen-address=127.0.0.1:9100 &>/dev/null"
    )
    request = (
        r"exec 3<>/dev/tcp/127.0.0.1/9100; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
    )
    node.wait_for_text(request, "\niotctl_last_run_success 1", 20)


def test_errors_reach_the_journal_and_recording_resumes_without_loss(node):
    node.run_script("/usr/bin/setpriv --reuid iotctl /opt/iotctl/sensor.sh stop")
    checksums = node.run_script("sha256sum /var/spool/captures/*")
    node.run_script("cd /etc/iotctl; cp allow.csv /tmp; echo 'scan,not-an-address' >>allow.csv")
    node.wait_for_text(f"{READ_JOURNAL} --priority err", "not-an-address", CRON_TIMEOUT_S)
    node.run_script("cd /etc/iotctl; cp /tmp/allow.csv .; echo 'scan,192.0.2.99' >>allow.csv")
    node.wait_for_text(LIST_PROCESSES, "tcpdump", 10)
    assert checksums in node.run_script("sha256sum /var/spool/captures/*")


def test_second_installation_downloads_python_and_keeps_the_settings(node):
    variables = f"UV_PYTHON_DOWNLOADS_JSON_URL={UV_CATALOGUE}"
    assert "installed in live mode" in run_installer(node, f"{INTERFACE} --live", variables)
    assert node.run_script("realpath /opt/iotctl/venv/bin/python").startswith("/opt/iotctl/python/")
    print(node.run_script("du -sB1MB /opt/iotctl/*/"))
    assert "192.0.2.99" in node.run_script("cat /etc/iotctl/allow.csv")
    assert node.run_script("ls -d /opt/iotctl/venv-* /etc/cron.d/iot* 2>&- | wc -l") == "1\n"
    assert node.run_script(LIST_PROCESSES) == ""
    assert node.run_script("systemd-analyze verify iotctl.service") == ""
    assert node.run_script("systemctl is-enabled iotctl.service") == "enabled\n"


def test_command_of_the_unit_records_and_alerts_within_5_s(node, lab):
    unit = node.run_script("cat /etc/systemd/system/iotctl.service")
    options = dict(re.findall(r"^(\w+)=\+?(.*)", unit, re.MULTILINE))
    capability = options["AmbientCapabilities"].removeprefix("CAP_").lower()
    node.run_script("rm /var/log/iotctl/iotctl.prom")
    service = node.start_script(
        f"{options['ExecStartPre']}; echo $$ >/run/service.pid; "
        f"exec setpriv --reuid {options['User']} --regid iotctl --clear-groups --no-new-privs "
        f"--bounding-set=-all,+{capability} --inh-caps=+{capability} --ambient-caps=+{capability} "
        f"env HOME=/var/lib/iotctl {options['ExecStart']}"
    )
    node.wait_for_text("cat /var/log/iotctl/iotctl.prom", "last_run_success", 60)
    status = node.run_script("cat $(grep -sl '^Name:.iotctl' /proc/*/status)")
    assert re.search(r"CapEff:\s0+\n", status)
    node.run_script("logrotate --force /etc/logrotate.d/iotctl")
    with lab.generate_benign_traffic(), ThreadPoolExecutor() as pool:
        for name in "syn-flood", "udp-flood":
            time.sleep(5)
            attack, source = pool.submit(lab.run_attack, name), SCENARIO.get_address(name)
            delay_s = node.wait_for_text(f"cat {LOG}", f'"src_ip":"{source}"', 5, interval_s=0.2)
            print(f"live: first alert {delay_s:.1f} s after the start of the {name}")
            attack.result()
    print(node.run_script("grep VmHWM $(grep -sl '^Name:.iotctl' /proc/*/status)"))
    # A crontab that is installed by mistake reports nothing while the service runs.
    node.run_script("/opt/iotctl/sensor.sh start")
    assert node.run_script("setpriv --reuid iotctl /opt/iotctl/sensor.sh detect -v") == ""
    assert node.run_script(LIST_PROCESSES).count("tcpdump") == 2
    time.sleep(1.5)  # the kernel hands packets to tcpdump up to a second late
    node.run_script("kill $(cat /run/service.pid)")
    assert service.wait(30) == 0
    final_alerts = [a for a in read_alerts(node) if get_metadata_value(a, "provisional") == "false"]
    assert {alert["src_ip"] for alert in final_alerts} >= {source, SCENARIO.get_address("scan")}
    ring_file = node.run_script("ls -t /var/spool/captures/*").split()[0]
    output = node.run_script(f"tcpdump --count -r - udp and src {source} <{ring_file}")
    assert output.splitlines()[-1] == f"{SCENARIO.flood_packets} packets"


def test_change_to_cron_with_a_model_repeats_no_alert(node):
    alerts = read_alerts(node)
    model = export_model(stages="train -m mlp --epochs 2")  # it needs onnxruntime
    shutil.copy(model, node.path / "home/pi/site.onnx")
    run_installer(node, f"{INTERFACE} --cron --model ../site.onnx", variables="")
    node.run_script("cmp /etc/iotctl/model.onnx /home/pi/site.onnx; rm /var/log/iotctl/iotctl.prom")
    node.wait_for_text("cat /var/log/iotctl/iotctl.prom", "last_run_success 1", CRON_TIMEOUT_S)
    assert read_alerts(node) == alerts


def test_uninstallation_keeps_the_data_unless_purged(node):
    node.run_script("/opt/iotctl/install.sh --uninstall")
    assert node.run_script(LIST_PROCESSES) == ""
    assert "generic-receive-offload: on" in node.run_script(READ_OFFLOADS)
    # iotctl-0 is the cache directory of root's own use of the command.
    find_files = "find /etc /opt /usr/local /var -name '*iotctl*' ! -name iotctl-0 -prune | sort"
    assert node.run_script(find_files).split() == [
        "/etc/iotctl",
        "/var/lib/iotctl",
        "/var/log/iotctl",
    ]
    run_installer(node, "--uninstall --purge")
    assert node.run_script(find_files) == ""
    assert "no such user" in node.run_script("test ! -e /var/spool/captures; id iotctl", code=1)
