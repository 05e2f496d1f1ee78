"""Load the graph of a TorchScript model file."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from iotctl.inference.model_file import create_invalid_model_error
from iotctl.models.base import Predict
from iotctl.models.torch_utils import wrap_module
from iotctl.table.matrix import Floats


def load_torchscript_graph(content: bytes, origin: str, thread_count: int) -> Predict:
    """Return the graph in `content` as a function that uses `thread_count` threads.

    `origin` names the file in errors.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            run_module = wrap_module(torch.jit.load(io.BytesIO(content)))
    except RuntimeError as error:
        raise create_invalid_model_error(origin) from error

    def run_graph(matrix: Floats) -> Floats:
        # The JIT optimizer takes longer than a short run, and does not speed up these graphs.
        with _use_thread_count(thread_count), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return run_module(matrix)

    return run_graph


@contextmanager
def _use_thread_count(thread_count: int) -> Iterator[None]:
    """Set torch's global thread count to `thread_count` for the duration of the block."""
    previous_count = torch.get_num_threads()
    if thread_count == previous_count:  # setting it would clear torch's cache of CPU kernels
        yield
        return
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
