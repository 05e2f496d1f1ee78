"""One timed run of a model file, in the new process that `profile-edge` starts for it.

The process reads the arguments of `run_benchmark` as JSON from stdin, and writes the result as
JSON to stdout. It times the imports, so no heavy library may be imported at module level.
"""

import json
import re
import resource
import sys
import time
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from iotctl.inference.detector import Detector
    from iotctl.table.matrix import Floats

PHASES = ("import", "load", "preprocess", "predict")
BATCH_SIZES = (1, 10, 100, 1000)
PERCENTILES = (50, 95, 99)
MIN_CALLS, MAX_CALLS, WARM_UP_CALLS = 20, 1000, 3
MAX_SECONDS_PER_BATCH_SIZE = 1.0
# A slow model gets fewer calls than the minimum once they have taken this long.
MIN_CALLS_TIMEOUT_S = 5.0


def run_benchmark(
    model_path: str,
    runtime: str | None,
    rows_path: str,
    threads: int,
    sustained_seconds: float,
    capture_paths: list[str],
) -> dict[str, Any]:
    """Time each of PHASES, and measure the peak memory.

    Args:
        model_path: The model file.
        runtime: Its format, which selects the library to import; None for compiled trees.
        rows_path: An Arrow file of raw rows.
        threads: The number of threads that evaluate the graph.
        sustained_seconds: The duration of the throughput measurement. 0 skips it, and the
            latency and packet rate measurements too.
        capture_paths: The captures on which to measure packets per second, if any.
    """
    timestamps = [time.perf_counter()]
    import polars as pl

    from iotctl.inference.detector import Detector
    from iotctl.inference.onnx import import_onnxruntime

    if runtime == "onnx":
        import_onnxruntime()
    elif runtime == "torchscript":
        import_module("torch")
    timestamps.append(time.perf_counter())
    detector = Detector.load(Path(model_path), threads)
    timestamps.append(time.perf_counter())
    frame = pl.read_ipc(rows_path)
    matrix = detector.build_matrix(frame)
    timestamps.append(time.perf_counter())
    # `predict_probabilities` would skip repeated rows, and so understate the cost.
    detector.run_graph(matrix)
    timestamps.append(time.perf_counter())
    durations = (end - start for start, end in pairwise(timestamps))
    result: dict[str, Any] = {"seconds": dict(zip(PHASES, durations, strict=True))}
    if sustained_seconds:
        latency_seconds = min(sustained_seconds, MAX_SECONDS_PER_BATCH_SIZE)
        result["latency"] = {
            size: _measure_latency(detector, matrix, size, latency_seconds) for size in BATCH_SIZES
        }
        start_time = time.time()
        calls = _time_calls(
            lambda _: detector.run_graph(detector.build_matrix(frame)), sustained_seconds, 1
        )
        result["sustained_window"] = (start_time, time.time())
        result["rows_per_s"] = len(frame) * len(calls) / sum(calls)
        if capture_paths:
            result["packets_per_s"] = _measure_packet_rate(detector, [*map(Path, capture_paths)])
    return {**result, "peak_mb": _get_peak_megabytes()}


def _measure_latency(
    detector: Detector, matrix: Floats, batch_size: int, seconds: float
) -> dict[str, float]:
    """Return the latency percentiles of `detector` on `batch_size` rows of `matrix`.

    The measurement ends after `seconds`, within the bounds MIN_CALLS and MAX_CALLS.
    """
    import numpy as np

    def run_batch(call_index: int) -> None:
        start = call_index * batch_size % (len(matrix) - batch_size + 1)
        detector.run_graph(matrix[start : start + batch_size])

    _time_calls(run_batch, 0, WARM_UP_CALLS)  # the first calls allocate the runtime's buffers
    calls = _time_calls(run_batch, seconds, MIN_CALLS, MAX_CALLS)
    percentiles = {f"p{p}_ms": 1000 * float(np.percentile(calls, p)) for p in PERCENTILES}
    return {"calls": len(calls), **percentiles}


def _time_calls(
    function: Callable[[int], object], seconds: float, min_calls: int, max_calls: int = sys.maxsize
) -> list[float]:
    """Call `function` with each call's index for `seconds`, and return the calls' durations.

    The number of calls is at most `max_calls`, and at least `min_calls` if those take less than
    MIN_CALLS_TIMEOUT_S.
    """
    durations: list[float] = []
    first_start = time.perf_counter()
    while len(durations) < max_calls:
        start = time.perf_counter()
        function(len(durations))
        end = time.perf_counter()
        durations.append(end - start)
        has_enough_calls = len(durations) >= min_calls or end - first_start >= MIN_CALLS_TIMEOUT_S
        if has_enough_calls and end - first_start >= seconds:
            break
    return durations


def _measure_packet_rate(detector: Detector, capture_paths: list[Path]) -> float:
    """Return the packets per second at which `detector` meters and scores `capture_paths`."""
    from iotctl.capture.stats import CaptureStats
    from iotctl.capture.streams import group_streams, read_streams
    from iotctl.detection.sources import get_meter_settings

    settings = get_meter_settings(detector)
    streams = group_streams(capture_paths, settings)
    next(read_streams(streams[:1], settings, CaptureStats()), None)  # loads the flow meter's code
    stats, start = CaptureStats(), time.perf_counter()
    for frame in read_streams(streams, settings, stats):
        detector.predict_rows(frame)
    return stats.packets / (time.perf_counter() - start)


def _get_peak_megabytes() -> float:
    """Return the peak resident memory of this process."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, getrusage would include the memory of the parent process at the fork.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    print(json.dumps(run_benchmark(**json.load(sys.stdin))))
