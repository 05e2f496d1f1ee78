"""Load the graph of an ONNX model file."""

import os
from types import ModuleType

from iotctl.inference.model_file import create_invalid_model_error
from iotctl.models.base import Predict

INPUT_NAME = "features"
OUTPUT_NAME = "probabilities"
LOG_FATAL_ONLY = 4


def import_onnxruntime() -> ModuleType:
    """Import onnxruntime with its telemetry disabled. No other code may import it.

    Its builds send usage data to Microsoft unless ORT_DISABLE_TELEMETRY is set before the import.
    The variable stays set, because the library stays loaded.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def load_onnx_graph(content: bytes, origin: str, thread_count: int) -> Predict:
    """Return the graph in `content` as a function that uses `thread_count` threads.

    `origin` names the file in errors.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = LOG_FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions have no other common base class
        raise create_invalid_model_error(origin) from error
    return lambda matrix: session.run(None, {INPUT_NAME: matrix})[0]
