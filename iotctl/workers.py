"""Run independent calls in this process, in local processes, or on a Dask cluster."""

import operator
import os
import pkgutil
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iotctl import __version__
from iotctl.errors import IotctlError, UsageError, require_extra

CLUSTER_TIMEOUT_S = 30


@dataclass(frozen=True)
class Workers:
    """Where calls run: in `jobs` local processes, or on the Dask cluster at `scheduler`."""

    jobs: int = 1
    scheduler: str | None = None

    def __post_init__(self) -> None:
        """Raise `UsageError` unless `jobs` is positive."""
        if self.jobs < 1:
            raise UsageError(f"--jobs is {self.jobs}; it must be at least 1")

    @property
    def is_serial(self) -> bool:
        """Whether all calls run in this process."""
        return self.jobs == 1 and self.scheduler is None

    def get_shared_directory(self, output_path: Path | None) -> Path | None:
        """Return the directory for a cluster's temporary files, or None without a cluster.

        A cluster shares the directory of `output_path`, or else the working directory, but not
        this machine's temporary directory.
        """
        if self.scheduler is None:
            return None
        return output_path.parent if output_path else Path.cwd()

    def run[Result](self, calls: Sequence[Callable[[], Result]]) -> list[Result]:
        """Return the results of `calls`, each a `partial` of a module-level function, in order."""
        if self.scheduler is not None:
            return _run_on_cluster(calls, self.scheduler)
        if self.jobs == 1 or len(calls) < 2:
            return [call() for call in calls]
        return _run_in_processes(calls, min(self.jobs, len(calls)))


def count_usable_cores() -> int:
    """Return the number of cores that this process's CPU affinity allows."""
    return os.process_cpu_count() or 1


def limit_thread_spinning() -> None:
    """Shorten the busy wait of OpenMP and OpenBLAS. Call before importing numpy or torch.

    By default their idle threads spin for milliseconds. Under `make -j` or in a busy pipe that
    starves the thread that they wait for, and slows training a hundredfold.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "500")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "10")  # 2**10 cycles


def _initialize_worker(threads: int) -> None:
    """Limit a new worker process to `threads` threads, and make it end with its parent."""
    from multiprocessing import parent_process

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the whole process group
    for variable in ("OMP_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ.setdefault(variable, str(threads))

    def exit_after_parent() -> None:
        # An orphan would keep the output pipe open, and the next stage would wait forever.
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()


def _run_in_processes[Result](calls: Sequence[Callable[[], Result]], jobs: int) -> list[Result]:
    """Return the results of `calls`, computed in `jobs` new processes."""
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
    from multiprocessing import get_context

    threads = max(1, count_usable_cores() // jobs)
    # Forking is unsafe once polars or torch has started threads.
    with ProcessPoolExecutor(jobs, get_context("spawn"), _initialize_worker, (threads,)) as pool:
        try:
            return list(pool.map(operator.call, calls))
        except BrokenProcessPool:
            raise IotctlError(
                "a job was killed, possibly for lack of memory; try fewer --jobs"
            ) from None
        except BaseException:
            pool.terminate_workers()  # leaving the block would wait for the running calls
            raise


def _run_on_cluster[Result](calls: Sequence[Callable[[], Result]], scheduler: str) -> list[Result]:
    """Return the results of `calls`, computed on the Dask cluster at the address `scheduler`."""
    require_extra("dask", "distributed")
    from distributed import Client, KilledWorker, wait

    with Client(scheduler, timeout=CLUSTER_TIMEOUT_S) as client:
        _check_cluster(client, scheduler)
        futures = client.map(operator.call, calls, pure=False)
        while not all(future.done() for future in futures):
            try:
                wait(futures, CLUSTER_TIMEOUT_S)
            except TimeoutError:
                _wait_for_worker(client, scheduler)
        try:
            return client.gather(futures)
        except KilledWorker:
            raise IotctlError("one task killed every worker that ran it") from None


def _wait_for_worker(client: Any, scheduler: str) -> None:
    """Raise `IotctlError` unless the `scheduler` of `client` has a worker within the timeout."""
    try:
        client.wait_for_workers(1, CLUSTER_TIMEOUT_S)
    except TimeoutError:
        raise IotctlError(
            f"{scheduler} has had no worker for {CLUSTER_TIMEOUT_S} s; run dask worker {scheduler}"
        ) from None


def _check_cluster(client: Any, scheduler: str) -> None:
    """Raise `IotctlError` unless every worker of `client`'s `scheduler` has this iotctl version."""
    _wait_for_worker(client, scheduler)
    # A function of the standard library, because a worker may be unable to import this module.
    versions = client.run(pkgutil.resolve_name, "iotctl:__version__", on_error="return")
    for address, version in versions.items():
        if version != __version__:
            installed = f"iotctl {version}" if isinstance(version, str) else "no iotctl"
            raise IotctlError(f"the worker {address} has {installed}; install iotctl {__version__}")
