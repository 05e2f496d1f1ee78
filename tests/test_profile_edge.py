"""`profile-edge`, with files and scripts as mock power sensors."""

import os
import platform
import time

import pytest
from polars.testing import assert_frame_equal

import iotctl
from iotctl.profiling import energy, measure, worker
from tests.conftest import DEMO
from tests.edge_helpers import export_model, train_model

SHORT_RUN = ("--runs", 1, "--seconds", 0.1)


@pytest.fixture(autouse=True)
def write_sensor_files(tmp_path, monkeypatch):
    """Mock an empty /sys/class and a PATH without vcgencmd; return a function that adds files."""
    monkeypatch.setattr(energy, "SYS_CLASS", tmp_path)
    monkeypatch.setattr(energy, "SAMPLE_INTERVAL_SECONDS", 0.005)
    monkeypatch.setenv("PATH", str(tmp_path))

    def write_files(directory, **files):
        (tmp_path / directory).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / directory / name).write_text(f"{value}\n")

    return write_files


def test_model_file_is_measured_on_a_capture(run):
    flags = ("--runs", 2, "--seconds", 0.1, "--memory-limit", "2G", "--require", "p99_ms<=1000")
    metrics = run("profile-edge", export_model(), DEMO / "detect.pcap.zst", "--json", *flags).json
    assert list(metrics) == [
        *("model", "variant", "runtime", "p50_ms", "p95_ms", "p99_ms", "rows_per_s"),
        "packets_per_s",
        *("peak_mb", "file_bytes", "parameters", "flops", "int8_layers", "energy_source"),
        *("idle_watts", "watts", "joules_per_1000_rows", "phases", "latency", "machine"),
        *("threads", "runs", "rows_from", "models"),
    ]
    assert list(metrics["phases"]) == ["import", "load", "preprocess", "predict"]
    assert list(metrics["latency"]["10"]) == ["calls", "p50_ms", "p95_ms", "p99_ms"]
    assert all(0 < phase["median_s"] < phase["worst_s"] for phase in metrics["phases"].values())
    assert 0 < metrics["p50_ms"] <= metrics["p95_ms"] <= metrics["p99_ms"]
    assert metrics["p50_ms"] < metrics["latency"]["1000"]["p50_ms"]
    assert metrics["file_bytes"] == export_model().stat().st_size
    assert min(metrics[name] for name in ("parameters", "flops", "packets_per_s")) > 0
    assert 30 < metrics["peak_mb"] < 300  # excludes this process, which has imported torch
    assert metrics["machine"]["architecture"] == platform.machine()
    assert (metrics["energy_source"], metrics["joules_per_1000_rows"]) == ("not measured", None)


def test_table_is_measured_as_int8_and_float_and_passed_on(run):
    table = train_model("mi-select --top 12 | train -m mlp --epochs 1")
    result = run("profile-edge", *SHORT_RUN, "--runtime", "onnx", "--watts", 3, stdin=table)
    assert_frame_equal(result.frame, table.frame)
    metrics = result.recipe["steps"][-1]["params"]
    assert metrics["file_bytes"] == metrics["models"]["int8"]["file_bytes"]
    assert metrics["file_bytes"] < metrics["models"]["float"]["file_bytes"]
    assert metrics["int8_layers"] > metrics["models"]["float"]["int8_layers"] == 0
    assert metrics["joules_per_1000_rows"] == pytest.approx(3 * 1000 / metrics["rows_per_s"])
    assert "an estimate from --watts" in result.stderr
    assert "only to this machine" in result.stderr


def test_slow_calls_are_not_repeated_past_the_timeout(monkeypatch):
    assert len(worker._time_calls(lambda _: None, 0, min_calls=20)) == 20
    monkeypatch.setattr(worker, "MIN_CALLS_TIMEOUT_S", 0)
    assert len(worker._time_calls(lambda _: None, 0, min_calls=20)) == 1


def test_exceeded_memory_limit_exits_with_3(run):
    result = run("profile-edge", export_model(), *SHORT_RUN, "--memory-limit", "10MB", code=3)
    assert "peak_mb is" in result.stderr
    assert "generated from the model's baseline" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--runs", 0], "--runs is 0"),
        (["--seconds", "nan"], "--seconds is nan"),
        (["--memory-limit", "much"], "--memory-limit is 'much'"),
        (["--watts", 3, "--power-log", "power.csv"], "only one of them"),
        (["-o", "out.parquet"], "no table for -o"),
        (["t.parquet", "--report", "t.parquet"], "would replace"),
    ],
)
def test_invalid_options_are_rejected(run, rows, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows.write_parquet("t.parquet")
    assert message in run("profile-edge", export_model(), *flags, code=2).stderr


def test_hwmon_sensor_is_read(write_sensor_files):
    write_sensor_files("hwmon/hwmon0", name="amdgpu", power1_input=90_000_000)
    write_sensor_files("hwmon/hwmon1", name="ina219", power1_input=3_250_000)
    metrics = iotctl.profile_model(export_model(), runs=1, seconds=0.3).metrics
    assert metrics["energy_source"] == "hwmon ina219"
    assert (metrics["idle_watts"], metrics["watts"]) == (3.25, 0)


def test_rapl_counters_wrap_and_subzones_are_excluded(write_sensor_files, monkeypatch):
    clock = iter(range(0, 99, 2))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    for zone, name in ("0", "package-0"), ("0:0", "core"):
        write_sensor_files(f"powercap/intel-rapl:{zone}", name=name, energy_uj=9_000_000)
        write_sensor_files(f"powercap/intel-rapl:{zone}", max_energy_range_uj=10_000_000)
    sensor = energy.find_sensor()
    for zone in "0", "0:0":
        write_sensor_files(f"powercap/intel-rapl:{zone}", energy_uj=4_000_000)
    assert sensor.read_watts() == 2.5


def test_pi_5_power_rails_are_summed(write_sensor_files, tmp_path):
    rails = (
        "  3V3_SYS_A current(1)=0.10000000A\n VDD_CORE_A current(7)=2.00000000A\n"
        "  3V3_SYS_V volt(9)=3.30000000V\n VDD_CORE_V volt(15)=0.80000000V\n"
        "    EXT5V_V volt(24)=5.10000000V"
    )
    write_sensor_files(".", vcgencmd=f"#!/bin/sh\necho '{rails}'")
    (tmp_path / "vcgencmd").chmod(0o755)
    assert energy.find_sensor().read_watts() == pytest.approx(0.33 + 1.6)


def test_power_log_gives_watts_above_idle(run, tmp_path, monkeypatch):
    def run_worker_with_meter(*arguments, run_worker=measure._run_worker):
        """Log 0.6 A until the throughput measurement starts, and 1 A from then on."""
        result = run_worker(*arguments)
        start, end = result["sustained_window"]
        timestamps = (end - tick / 50 for tick in range(3000))
        lines = (f"{t:.3f};5,0;{'1,0' if t > start - 0.01 else '0,6'}" for t in timestamps)
        log_path.write_text(os.linesep.join(["Time;Volts;Amps", *lines, "17"]))
        return result

    monkeypatch.setattr(measure, "_run_worker", run_worker_with_meter)
    (log_path := tmp_path / "power.csv").write_text("time,watts\n")
    flags = (*SHORT_RUN, "--power-log", log_path, "--json")
    metrics = run("profile-edge", export_model(), *flags).json
    assert (metrics["idle_watts"], metrics["watts"]) == pytest.approx((3, 2))
    assert metrics["joules_per_1000_rows"] == pytest.approx(2 * 1000 / metrics["rows_per_s"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,watts\n1700000000,3\n1700000002,3\n", "has 0 readings from"),
        ("time,watts\n0,3\n2,3\n", "line 2: a reading needs a time"),
    ],
)
def test_log_without_readings_of_the_run_is_rejected(run, tmp_path, text, message):
    (log_path := tmp_path / "power.csv").write_text(text)
    result = run("profile-edge", export_model(), *SHORT_RUN, "--power-log", log_path, code=1)
    assert message in result.stderr
