"""Read power from a hardware sensor or from an external meter's log."""

import math
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

import polars as pl

from iotctl.datasets.config_csv import MAX_CONFIG_BYTES, ConfigRow, read_config_csv
from iotctl.datasets.times import parse_times
from iotctl.errors import IotctlError

SYS_CLASS = Path("/sys/class")
SAMPLE_INTERVAL_SECONDS = 0.1
MIN_SAMPLES = 2
# Other hwmon devices with a power reading, such as graphics cards, do not measure the processor.
SUPPLY_MONITORS = ("ina2", "power_meter")
LOG_COLUMNS = {
    **dict.fromkeys(("time", "timestamp"), "time"),
    **dict.fromkeys(("watts", "power", "powerw"), "watts"),
    **dict.fromkeys(("volts", "voltage", "voltagev"), "volts"),
    **dict.fromkeys(("amps", "current", "currenta"), "amps"),
}

type PowerSample = tuple[float, float]  # Unix time and watts
type TimeWindow = Sequence[float]  # the start and the end, in Unix time


@dataclass(frozen=True)
class Sensor:
    """A power sensor: its `name` in the report, and a function that reads it."""

    name: str
    read_watts: Callable[[], float]


def find_sensor() -> Sensor | None:
    """Return the first readable sensor, or None. Sensors of the whole board take precedence."""
    for find_source in (_find_hwmon_sensor, _find_pmic_sensor, _find_rapl_sensor):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            if sensor := find_source():
                sensor.read_watts()
                return sensor
    return None


@contextmanager
def sample_power(sensor: Sensor | None) -> Iterator[list[PowerSample]]:
    """Yield a list to which a thread appends the samples of `sensor` until the block ends."""
    samples: list[PowerSample] = []
    stop_event = threading.Event()

    def collect_samples() -> None:
        while sensor and not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            with suppress(OSError, ValueError, subprocess.SubprocessError):  # transient bus errors
                samples.append((time.time(), sensor.read_watts()))

    thread = threading.Thread(target=collect_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def compute_mean_watts(samples: Sequence[PowerSample], window: TimeWindow, origin: str) -> float:
    """Return the mean of the `samples` within `window`. `origin` names their source in errors."""
    window_watts = [watts for timestamp, watts in samples if window[0] <= timestamp <= window[1]]
    if len(window_watts) < MIN_SAMPLES:
        start, end = (f"{datetime.fromtimestamp(timestamp, UTC):%F %T}" for timestamp in window)
        raise IotctlError(
            f"{origin} has {len(window_watts)} readings from {start} to {end} UTC, and needs "
            f"{MIN_SAMPLES}; log during the run, on this machine's clock, or raise --seconds"
        )
    return fmean(window_watts)


def read_power_log(path: Path) -> list[PowerSample]:
    """Read the CSV file at `path`, with the columns `time`, and `watts` or `volts` and `amps`."""
    rows = _read_complete_rows(path)
    day_first, month_first = parse_times(
        pl.Series([row.cells.get("time") for row in rows], dtype=pl.String)
    )
    samples: list[PowerSample] = []
    for row, *candidates in zip(
        rows, day_first.dt.epoch("us"), month_first.dt.epoch("us"), strict=True
    ):
        factors = ["watts"] if "watts" in row.cells else ["volts", "amps"]
        try:
            (timestamp_us,) = set(candidates) - {None}
            first, *others = (float(row.cells[name].replace(",", ".")) for name in factors)
            if not math.isfinite(watts := first * math.prod(others)):
                raise ValueError(watts)
        except KeyError, ValueError:
            raise IotctlError(
                f"{path}, line {row.line}: a reading needs a time (Unix seconds, or such as "
                "2024-03-25T14:30:00Z) and a number under watts, or under volts and amps"
            ) from None
        samples.append((timestamp_us / 1e6, watts))
    return samples


def _read_complete_rows(path: Path) -> list[ConfigRow]:
    """Read the log at `path`, except an unterminated last line that the meter is still writing."""
    with path.open("rb") as log, tempfile.NamedTemporaryFile() as temporary_file:
        content = log.read(2 * MAX_CONFIG_BYTES)
        temporary_file.write(content[: max(content.rfind(b"\n"), content.rfind(b"\r")) + 1])
        temporary_file.flush()
        try:
            return read_config_csv(Path(temporary_file.name), LOG_COLUMNS)
        except IotctlError as error:
            raise IotctlError(str(error).replace(temporary_file.name, str(path))) from None


def _find_hwmon_sensor() -> Sensor | None:
    """Return a power supply monitor of Linux's hwmon subsystem, or None."""
    for power_path in sorted(SYS_CLASS.glob("hwmon/*/power1_input")):
        name = (power_path.parent / "name").read_text().strip()
        if name.startswith(SUPPLY_MONITORS):
            return Sensor(f"hwmon {name}", lambda: int(power_path.read_text()) / 1e6)  # noqa: B023
    return None


def _find_pmic_sensor() -> Sensor | None:
    """Return the Raspberry Pi 5's power management chip, or None without vcgencmd."""
    program = shutil.which("vcgencmd")
    if program is None:
        return None

    def read_watts() -> float:
        text = subprocess.check_output([program, "pmic_read_adc"], text=True, timeout=5)
        amps, volts = (dict(re.findall(rf"(\w+)_{u} \w+\(\d+\)=([\d.]+){u}", text)) for u in "AV")
        if not amps:
            raise ValueError("models before the Pi 5 have no such chip")
        return sum(float(current) * float(volts.get(rail, 0)) for rail, current in amps.items())

    return Sensor("Pi 5 PMIC", read_watts)


def _find_rapl_sensor() -> Sensor | None:
    """Return the sum of the processor packages' RAPL counters, or None.

    Each counts microjoules and wraps around at a limit. Only root may read them.
    """
    zones = sorted(SYS_CLASS.glob("powercap/intel-rapl:*"))
    packages = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
    limits = [int((zone / "max_energy_range_uj").read_text()) for zone in packages]

    def read_counters() -> tuple[float, list[int]]:
        return time.monotonic(), [int((zone / "energy_uj").read_text()) for zone in packages]

    previous = read_counters()

    def read_watts() -> float:
        nonlocal previous
        (start_time, before), (end_time, after) = previous, (previous := read_counters())
        microjoules = sum(
            (b - a) % limit for a, b, limit in zip(before, after, limits, strict=True)
        )
        return microjoules / 1e6 / (end_time - start_time)

    return Sensor("RAPL, processor only", read_watts) if packages else None
