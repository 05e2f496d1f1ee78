"""Local jobs, a real Dask cluster and resumed directories all give a serial run's rows."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import cache

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.conftest import DEMO, IOTCTL, make_rows

FILE_COUNT = 12


@pytest.fixture(scope="module")
def commands(pipe, tmp_path_factory):
    """Command lines over several independent inputs."""
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "tables").mkdir()
    for index in range(FILE_COUNT):
        (site := directory / "captures" / f"site-{index:02}").mkdir(parents=True)
        shutil.copy(DEMO / ("train.pcap.zst", "detect.pcap.zst")[index % 2], site)
        make_rows(200, seed=index).write_csv(directory / "tables" / f"{index:02}.csv")
    flows = f"extract {DEMO}/train.pcap.zst | label --rules {DEMO}/rules.csv"
    pipe(f"{flows} | train -m logistic | export -o {directory}/model.onnx")
    make_rows().write_parquet(directory / "rows.parquet")
    return {
        "extract": ["extract", directory / "captures"],
        "import": ["import", directory / "tables"],
        "detect": ["detect", directory / "model.onnx", *sorted(directory.glob("captures/*"))[:3]],
        "train": [
            "train",
            directory / "rows.parquet",
            "--lr",
            "0.1,0.3",
            "-m",
            "gbdt",
            "-m",
            "logistic",
        ],
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two workers on loopback: its address, and the workers' processes."""
    directory = tmp_path_factory.mktemp("cluster")
    scheduler_file = directory / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as running:

        def start_process(*arguments):
            line = [
                sys.executable,
                "-m",
                "dask",
                *arguments,
                *common,
                "--scheduler-file",
                scheduler_file,
            ]
            process = subprocess.Popen(line, cwd=directory, stderr=subprocess.DEVNULL)
            running.enter_context(process)
            running.callback(process.kill)
            return process

        start_process("scheduler", "--port", "0")
        workers = [start_process("worker", "--no-nanny", "--nthreads", "1") for _ in range(2)]
        from distributed import Client

        with Client(scheduler_file=str(scheduler_file), timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        yield json.loads(scheduler_file.read_text())["address"], workers


@pytest.fixture(scope="module")
def run_serial(run, commands):
    """Return a cached function that runs a command in one process."""
    return cache(lambda command: run(*commands[command]))


def assert_same_table(actual, expected):
    assert_frame_equal(actual.frame, expected.frame)
    assert actual.recipe == expected.recipe


@pytest.mark.parametrize("command", ["extract", "import", "detect"])
def test_local_jobs_give_the_serial_rows(run, run_serial, commands, command):
    assert_same_table(run(*commands[command], "--jobs", 2), run_serial(command))


@pytest.mark.parametrize("command", ["import", "detect", "train"])
def test_cluster_gives_the_serial_rows(
    run, run_serial, commands, cluster, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert_same_table(run(*commands[command], "--scheduler", cluster[0]), run_serial(command))
    assert not os.listdir()  # noqa: PTH208


def test_worker_with_another_version_is_named(run, commands, cluster, monkeypatch):
    monkeypatch.setattr("iotctl.workers.__version__", "99.0")
    message = run(*commands["train"], "--scheduler", cluster[0], code=1).stderr
    assert "install iotctl 99.0" in message


def test_cluster_without_workers_is_an_error(run, commands, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr("iotctl.workers.CLUSTER_TIMEOUT_S", 1)
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with LocalCluster(n_workers=0, **options) as empty:
        result = run(*commands["train"], "--scheduler", empty.scheduler_address, code=1)
    assert "no worker" in result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGHUP])
def test_workers_end_with_their_parent(commands, signal_number, tmp_path):
    arguments = [IOTCTL, *commands["extract"], "--jobs", "2"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment) as parent:
        while not list(tmp_path.glob(".iotctl-*/*part-*")):
            assert parent.poll() is None
            time.sleep(0.002)
        parent.send_signal(signal_number)
        assert parent.communicate(timeout=20)[0] == b""  # a live worker would hold the pipe open
    assert signal_number == signal.SIGKILL or not list(tmp_path.glob(".iotctl-*"))


def test_cluster_survives_a_killed_worker(run, run_serial, commands, cluster, tmp_path):
    address, workers = cluster
    parts_at_death = []

    def kill_worker():
        deadline = time.monotonic() + 60
        while not (parts := list(tmp_path.glob("out/part-*"))) and time.monotonic() < deadline:
            time.sleep(0.002)
        workers[0].kill()
        parts_at_death.extend(parts)

    (killer := threading.Thread(target=kill_worker)).start()
    run(*commands["extract"], "--scheduler", address, "-o", f"{tmp_path}/out/")
    killer.join()
    assert 0 < len(parts_at_death) < FILE_COUNT
    assert_frame_equal(pl.read_parquet(tmp_path / "out/*.parquet"), run_serial("extract").frame)


@pytest.mark.parametrize("command", ["extract", "import", "detect"])
def test_interrupted_directory_resumes(run, run_serial, commands, command, tmp_path):
    run(*commands[command], "-o", f"{tmp_path}/")
    *finished, last = sorted(tmp_path.glob("part-*"))
    written = [part.stat().st_mtime_ns for part in finished]
    last.unlink()
    (tmp_path / "_recipe.parquet").unlink()
    for reader in ("split", "import"):
        assert "unfinished" in run(reader, tmp_path, code=1).stderr

    run(*commands[command], "-o", f"{tmp_path}/")
    assert [part.stat().st_mtime_ns for part in finished] == written
    expected = run("label", "--as", "x", stdin=run_serial(command))
    assert_same_table(run("label", "--as", "x", tmp_path), expected)


def test_directory_with_other_files_is_rejected(run, commands, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "notes.txt" in run(*commands["import"], "-o", tmp_path, code=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
