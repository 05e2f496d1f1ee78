"""The declaration of a kernel, and the cache of its object code."""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from numpy.typing import NDArray

from iotctl.errors import IotctlError
from iotctl.io.atomic import write_atomic
from iotctl.native.linking import CompiledKernel, Signatures

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_DIGEST_SIZE = hashlib.sha256().digest_size
_load_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class KernelLibrary:
    """A set of numba entry points that are compiled together.

    With NUMBA_BOUNDSCHECK=1 the code checks every index, and a bad one raises `IndexError`.

    Attributes:
        qualified_name: This object as `module:name`, by which the compiling process finds it.
        entry_module: The module that defines the entry points. Each takes one-dimensional arrays
            and returns an integer.
        signatures: The dtypes of the arguments of each entry point.
        self_test: A function, as `module:name`, that raises unless its `CompiledKernel` argument
            computes a known answer.
        sources: Glob patterns, relative to the package, of the files that affect the code.
    """

    qualified_name: str
    entry_module: str
    signatures: Signatures
    self_test: str
    sources: tuple[str, ...]

    def is_compiled(self) -> bool:
        """Return True if the cache holds the code for this CPU and these sources."""
        return _read_cache(self, _is_bounds_check_enabled()) is not None

    def load_kernel(self) -> CompiledKernel:
        """Load the code, compiling it if needed. Call this before starting worker processes."""
        with _load_lock:
            return _link_kernel(self, _is_bounds_check_enabled())

    def call_function(self, name: str, *arrays: NDArray[Any]) -> int:
        """Call the entry point `name` with `arrays`, and return its result."""
        return self.load_kernel().call_function(name, *arrays)


def iter_cache_directories() -> Iterator[Path]:
    """Yield the cache directories in order of preference.

    Their files are executed, so directories that another user can write to are skipped.
    """
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    temporary_root = os.environ.get("TMPDIR") or "/var/tmp"
    for directory in (Path(cache_home, "iotctl"), Path(temporary_root, f"iotctl-{os.getuid()}")):
        if not directory.is_absolute():  # the user has no home directory
            continue
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = directory.lstat()
        except OSError:
            continue
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            yield directory


def _is_bounds_check_enabled() -> bool:
    """Return True if the environment asks numba to check array indices."""
    return os.environ.get("NUMBA_BOUNDSCHECK") == "1"


@functools.cache
def _link_kernel(library: KernelLibrary, checks_bounds: bool) -> CompiledKernel:
    """Link the variant of `library` that `checks_bounds` selects, once for each process."""
    return CompiledKernel(_get_object_code(library, checks_bounds), library.signatures)


def _get_object_code(library: KernelLibrary, checks_bounds: bool) -> bytes:
    """Return the cached code of `library` and `checks_bounds`, or compile and cache it."""
    if code := _read_cache(library, checks_bounds):
        return code
    code = _compile_kernel(library)
    for directory in iter_cache_directories():
        with contextlib.suppress(OSError):
            path = directory / _compute_file_name(library, checks_bounds)
            write_atomic(path, hashlib.sha256(code).digest() + code)
            break
    return code


def _read_cache(library: KernelLibrary, checks_bounds: bool) -> bytes | None:
    """Return the cached code of `library` and `checks_bounds`, or None if absent or corrupt."""
    for directory in iter_cache_directories():
        with contextlib.suppress(OSError):
            content = (directory / _compute_file_name(library, checks_bounds)).read_bytes()
            code = content[_DIGEST_SIZE:]
            if hashlib.sha256(code).digest() == content[:_DIGEST_SIZE]:
                return code
    return None


@functools.cache
def _compute_file_name(library: KernelLibrary, checks_bounds: bool) -> str:
    """Name the cache file by a hash of the CPU, llvmlite, `library` and `checks_bounds`."""
    cpu = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.get_process_triple(), cpu, llvmlite.__version__
    digest = hashlib.sha256(repr((target, library.qualified_name, checks_bounds)).encode())
    for pattern in ("native/*.py", *library.sources):
        for source in sorted(_PACKAGE_DIRECTORY.glob(pattern)):
            digest.update(source.read_bytes())
    return f"kernel-{digest.hexdigest()[:24]}.o"


def _compile_kernel(library: KernelLibrary) -> bytes:
    """Compile and verify `library` in a child process, and return its object code."""
    python_path = os.pathsep.join([str(_PACKAGE_DIRECTORY.parent), *filter(None, sys.path)])
    variables = {"PYTHONPATH": python_path, "NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0"}
    # -P keeps the working directory, which may hold untrusted files, off the import path.
    command = [sys.executable, "-P", "-m", "iotctl.native", library.qualified_name]
    child = subprocess.run(
        command,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if child.returncode:
        raise IotctlError(
            f"{library.entry_module} failed to compile or to pass its self-test (exit code "
            f"{child.returncode}); for details, run: {' '.join(command)} > /dev/null"
        )
    return child.stdout
