"""`detect` gives the host's predictions on the CPUs of a Pi 3 and a Pi 4, emulated by qemu."""

import json
import os
import subprocess
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.conftest import DEMO, ROOT

ARM_PYTHON = os.environ.get("IOTCTL_ARM_PYTHON")
CPUS = ("cortex-a53", "cortex-a72")
PIP_BYTES = 15_000_000
pytestmark = pytest.mark.skipif(not ARM_PYTHON, reason="run by make test-arm")


@pytest.fixture(scope="module")
def scored_table(pipe):
    flows = f"extract {DEMO}/train.pcap.zst | label --rules {DEMO}/rules.csv"
    return pipe(f"{flows} | train -m cnn-lstm -m gbdt --epochs 3 | ensemble")


def run_emulated(cpu, *arguments, has_runtimes=False):
    """Run iotctl with `arguments` on `cpu`. Unless it `has_runtimes`, it has a node's packages."""
    directory = Path(ARM_PYTHON).parent
    python_path = f"{ROOT}:{directory}/runtimes" if has_runtimes else str(ROOT)
    # The flow meter takes minutes to compile under qemu. Both CPUs see the same /proc/cpuinfo,
    # so they share one cache.
    variables = {"QEMU_CPU": cpu, "PYTHONPATH": python_path, "XDG_CACHE_HOME": f"{directory}/cache"}
    line = [ARM_PYTHON, "-m", "iotctl", *arguments]
    return subprocess.check_output(line, env=os.environ | variables)


def test_small_installation_has_at_most_500_mb():
    directories = [Path(ARM_PYTHON).with_name("packages"), ROOT / "iotctl"]
    output = subprocess.check_output(["du", "-scB1", "--exclude=tests", *directories])
    assert int(output.split()[-2]) <= 500_000_000 - PIP_BYTES


@pytest.mark.parametrize("cpu", CPUS)
def test_small_installation_finds_the_incidents_of_the_host(run, cpu, tmp_path):
    arguments = ["detect", "builtin", DEMO / "detect.pcap.zst", "--format", "eve"]
    spool_flags = ["--state", tmp_path / "state", "--flush", "--metrics", tmp_path / "a.prom"]
    run_emulated(cpu, *arguments, *spool_flags, "-o", log := tmp_path / "eve.json")
    actual = json.loads(run_emulated(cpu, "alerts", log, "--json"))
    expected = run("alerts", "--json", stdin=run(*arguments)).json
    assert actual["incidents"] == expected["incidents"] != []


@pytest.mark.parametrize("suffix", ["onnx", "pt"])
@pytest.mark.parametrize("cpu", CPUS)
def test_emulated_detect_matches_the_host(run, scored_table, cpu, suffix, tmp_path):
    run("export", "-o", model := tmp_path / f"model.{suffix}", stdin=scored_table)
    arguments = ["detect", model, DEMO / "detect.pcap.zst"]
    emulated = pl.read_parquet(run_emulated(cpu, *arguments, has_runtimes=True))
    assert_frame_equal(emulated, run(*arguments).frame, abs_tol=1e-4)
