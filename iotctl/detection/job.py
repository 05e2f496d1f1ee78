"""The options of a detection run, in a form that a worker process can receive."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from iotctl.capture.stats import CaptureStats
from iotctl.detection.counts import Counts
from iotctl.detection.health import SensorHealth
from iotctl.detection.output import OutputMode
from iotctl.detection.prometheus import format_prometheus_metrics
from iotctl.detection.scorer import FlowScorer
from iotctl.errors import IotctlError
from iotctl.inference.detector import Detector
from iotctl.inference.drift import Drift
from iotctl.io.atomic import write_atomic

if TYPE_CHECKING:
    from iotctl.detection.allow_list import AllowList


@dataclass(frozen=True)
class RunSummary:
    """The packet statistics, counters, drift by feature and sensor health of one run."""

    stats: CaptureStats
    counts: Counts
    drift: dict[str, float]
    health: SensorHealth

    @staticmethod
    def from_scorer(scorer: FlowScorer, stats: CaptureStats, health: SensorHealth) -> RunSummary:
        """Combine the counters of `scorer` with the packet counters in `stats`, and `health`."""
        counts = Counts.from_capture_stats(stats) + scorer.counts
        return RunSummary(stats, counts, scorer.compute_drift(), health)


@dataclass(frozen=True)
class DetectionJob:
    """Everything that a task needs to score rows. Paths are absolute, for worker processes.

    Attributes:
        model: A model file, or a loaded detector, which only the current process can use.
        mode: Whether to produce rows or alerts.
        allow_path: The file of allow rules.
        metrics_path: The Prometheus file. Drift is tracked only if it is set.
        threads: The thread count for a model file; None uses every available core.
        encoding: The encoding of the allow rules; None is UTF-8.
    """

    model: Path | Detector
    mode: OutputMode
    allow_path: Path | None = None
    metrics_path: Path | None = None
    threads: int | None = None
    encoding: str | None = None

    @cached_property
    def _file_signatures(self) -> str:
        """Identifies the versions of the model and rule files at the start of the run."""
        paths = [path for path in (self.model, self.allow_path) if isinstance(path, Path)]
        return repr([(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, paths)])

    @property
    def fingerprint(self) -> str:
        """A string that differs between jobs whose results can differ, for resumable outputs."""
        manifest = self.load_detector().manifest
        tracks_drift = self.metrics_path is not None
        options = self.mode, self.allow_path, tracks_drift, self.threads, self.encoding
        return repr((manifest.id, manifest.threshold, *options, self._file_signatures))

    def load_detector(self) -> Detector:
        """Return the detector. A process loads a model file once for all its tasks."""
        if isinstance(self.model, Detector):
            return self.model
        return _load_detector(self.model, self.threads, self._file_signatures)

    def create_scorer(self) -> FlowScorer:
        """Return a scorer whose counters are zero."""
        detector = self.load_detector()
        if not detector.manifest.benign and self.mode != "rows":
            name = self.model if isinstance(self.model, Path) else "the model"
            raise IotctlError(
                f"{name} has no benign class, so it cannot raise alerts; "
                "use --format parquet, or train again after iotctl label --benign CLASS"
            )
        drift = Drift(detector.manifest.baseline) if self.metrics_path else None
        return FlowScorer(detector, self._load_allow_list(), drift)

    def write_metrics(self, summary: RunSummary, previous_counts: Counts | None = None) -> None:
        """Write `summary`, plus the `previous_counts` of earlier runs, to `metrics_path` if set."""
        if self.metrics_path:
            counts = (previous_counts or Counts()) + summary.counts
            is_success = not summary.counts.totals["failed_files"]
            manifest = self.load_detector().manifest
            content = format_prometheus_metrics(
                counts, summary.drift, summary.health, manifest, self._load_allow_list(), is_success
            )
            write_atomic(self.metrics_path, content)

    def _load_allow_list(self) -> AllowList | None:
        """Return the allow rules, if any. A process reads the file once for all its tasks."""
        if self.allow_path is None:
            return None
        detector = self.load_detector()
        return _read_allow_list(self.allow_path, self.encoding, detector, self._file_signatures)


@lru_cache(1)
def _load_detector(path: Path, threads: int | None, file_signatures: str) -> Detector:
    """Load the model at `path` with `threads`. `file_signatures` only invalidates the cache."""
    return Detector.load(path, threads)


@lru_cache(1)
def _read_allow_list(
    path: Path, encoding: str | None, detector: Detector, file_signatures: str
) -> AllowList:
    """Read `path` in `encoding` for `detector`. `file_signatures` only invalidates the cache."""
    from iotctl.detection.allow_list import AllowList

    return AllowList(path, encoding, detector.manifest.classes, detector.manifest.benign)
