"""Measure the time, memory and energy of a model file, with a new process for each run."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import polars as pl

from iotctl.errors import IotctlError
from iotctl.inference.compiled_trees import needs_graph
from iotctl.profiling.energy import compute_mean_watts, find_sensor, read_power_log, sample_power
from iotctl.profiling.targets import PACKET_COLUMNS, SAMPLE_ROWS, ProfileTarget
from iotctl.profiling.worker import PHASES
from iotctl.table.recipe import Json
from iotctl.table.steps.models import get_variant

THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")


@dataclass(frozen=True)
class ProfileOptions:
    """The options of `profile_model` that control a measurement."""

    runs: int
    threads: int
    seconds: float
    power_log: Path | None
    watts: float | None


def measure_target(
    target: ProfileTarget, options: ProfileOptions, on_run: Callable[[], None]
) -> Json:
    """Return the metrics of `target`, calling `on_run` after each of `options.runs` runs.

    Only the last run measures latency, throughput and power.
    """
    runs = []
    for _ in range(options.runs - 1):
        runs.append(_run_worker(target, options.threads, sustained_seconds=0))
        on_run()
    last_run, energy = _run_worker_with_power(target, options)
    runs.append(last_run)
    on_run()
    seconds_by_phase = {phase: [run["seconds"][phase] for run in runs] for phase in PHASES}
    latency = last_run["latency"]
    return {
        "model": target.manifest.id,
        "variant": get_variant(target.manifest.recipe.final_model),
        "runtime": target.runtime,
        **{name: value for name, value in latency["1"].items() if name.endswith("_ms")},
        "rows_per_s": last_run["rows_per_s"],
        "packets_per_s": last_run.get("packets_per_s")
        or _compute_packet_rate(target.rows_path, last_run["rows_per_s"]),
        "peak_mb": max(run["peak_mb"] for run in runs),
        "file_bytes": target.model_path.stat().st_size,
        **{key: target.manifest.facts.get(key) for key in ("parameters", "flops", "int8_layers")},
        **energy,
        "phases": {
            phase: {"median_s": median(seconds), "worst_s": max(seconds)}
            for phase, seconds in seconds_by_phase.items()
        },
        "latency": latency,
    }


def _run_worker_with_power(target: ProfileTarget, options: ProfileOptions) -> tuple[Json, Json]:
    """Return the result of a complete run of `target` under `options`, and its energy metrics."""
    sensor = None if options.power_log or options.watts else find_sensor()
    with sample_power(sensor) as samples:
        idle_start = time.time()
        time.sleep(options.seconds if sensor or options.power_log else 0)
        idle_window = (idle_start, time.time())
        run = _run_worker(target, options.threads, options.seconds)
    idle_watts, added_watts = None, options.watts
    source = sensor.name if sensor else "estimate" if options.watts else "not measured"
    if options.power_log:
        samples, source = read_power_log(options.power_log), "power log"
    if sensor or options.power_log:
        origin = str(options.power_log or source)
        idle_watts = compute_mean_watts(samples, idle_window, origin)
        added_watts = compute_mean_watts(samples, run["sustained_window"], origin) - idle_watts
    joules = None if added_watts is None else added_watts * SAMPLE_ROWS / run["rows_per_s"]
    return run, {
        "energy_source": source,
        "idle_watts": idle_watts,
        "watts": added_watts,
        "joules_per_1000_rows": joules,
    }


def _run_worker(target: ProfileTarget, threads: int, sustained_seconds: float) -> Json:
    """Return the result of `worker.run_benchmark` for these arguments, from a new process."""
    arguments = {
        "model_path": str(target.model_path),
        "runtime": target.runtime if needs_graph(target.manifest.tree_arrays) else None,
        "rows_path": str(target.rows_path),
        "threads": threads,
        "sustained_seconds": sustained_seconds,
        "capture_paths": [str(path) for path in target.capture_paths],
    }
    process = subprocess.run(
        [sys.executable, "-P", "-m", "iotctl.profiling.worker"],
        input=json.dumps(arguments),
        env=os.environ | dict.fromkeys(THREAD_COUNT_VARIABLES, str(threads)),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2] or "it was killed, perhaps out of memory"
        raise IotctlError(
            f"a timed run failed: {cause.removeprefix('iotctl.errors.IotctlError: ')}"
        )
    return json.loads(process.stdout)


def _compute_packet_rate(rows_path: Path, rows_per_second: float) -> float | None:
    """Convert `rows_per_second` with the mean packet count in `rows_path`, if it has one."""
    rows = pl.read_ipc(rows_path)
    if not all(name in rows and rows[name].dtype.is_integer() for name in PACKET_COLUMNS):
        return None
    return rows_per_second * sum(float(rows[name].sum()) for name in PACKET_COLUMNS) / len(rows)
