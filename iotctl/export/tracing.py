"""Trace a torch module to a TorchScript or ONNX file.

torch deprecates both tracers, so every call of them is in this module.

ONNX export does not use torch's current exporter (`dynamo=True`). Measured with torch 2.15 and
onnxscript 0.7 on `lstm`, `abcnn` and `gbdt`, it has these drawbacks:

- Its optimizer converts a fifth to a quarter of a network's int8 weights back to float.
- Without the optimizer, a network takes 25% to 70% longer for one row, although 10% to 20% less
  for 1,000 rows.
- An export takes over 20 times as long for a network, and 100 times as long for `gbdt`.
"""

import copy
import io
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from iotctl.export.onnx_forest import OnnxForest
from iotctl.export.quantization import quantize_for_onnx, quantize_for_torchscript
from iotctl.export.tree_members import SkippableMember
from iotctl.inference.onnx import INPUT_NAME, OUTPUT_NAME
from iotctl.models.trees.forest import Forest

ONNX_OPSET = 18


def trace_to_torchscript(
    module: nn.Module, feature_count: int, int8_names: Collection[str]
) -> bytes:
    """Return `module` of `feature_count` inputs as TorchScript, with `int8_names` quantized."""
    traced_file, stripped_file = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        module = copy.deepcopy(module)
        quantize_for_torchscript(module, int8_names)
        # A forest loops over blocks of rows, and a trace would fix the number of iterations.
        _convert_forests(module, torch.jit.script)
        traced = torch.jit.trace(module, _create_example(feature_count), check_trace=False)
        torch.jit.save(traced, traced_file)
    with zipfile.ZipFile(traced_file) as source, zipfile.ZipFile(stripped_file, "w") as target:
        for name in source.namelist():
            # Debug records contain local paths, and the serialization id differs in every run.
            if not name.endswith((".debug_pkl", "serialization_id")):
                target.writestr(name, source.read(name))
    return stripped_file.getvalue()


def trace_to_onnx(module: nn.Module, feature_count: int, int8_names: Collection[str]) -> bytes:
    """Return `module` of `feature_count` inputs as an ONNX file, with `int8_names` quantized."""
    input_axes = {0: "rows"}
    if any(isinstance(child, SkippableMember) for child in module.modules()):
        input_axes[1] = "columns"
    traced_file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), _configure_exporter():
        module = copy.deepcopy(module)
        quantize_for_onnx(module, int8_names)
        _convert_forests(module, OnnxForest)
        torch.onnx.export(
            module,
            (_create_example(feature_count),),
            traced_file,
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_axes={INPUT_NAME: input_axes, OUTPUT_NAME: {0: "rows"}},
            opset_version=ONNX_OPSET,
            do_constant_folding=False,  # it would convert int8 weights back to float
            dynamo=False,
        )
    return _normalize_names(traced_file.getvalue())


def _normalize_names(content: bytes) -> bytes:
    """Return the ONNX file `content` with unnamed nodes and numbered intermediate values.

    The exporter's names are long, and depend on what the process has traced before.
    """
    import onnx

    model = onnx.load_from_string(content)
    kept_names = ["", INPUT_NAME, OUTPUT_NAME, *(tensor.name for tensor in model.graph.initializer)]
    new_names = {name: name for name in kept_names}

    def get_new_name(name: str) -> str:
        return new_names.setdefault(name, f"v{len(new_names)}")

    def rename_values(graph: Any) -> None:
        for node in graph.node:
            node.ClearField("name")
            node.input[:] = list(map(get_new_name, node.input))
            node.output[:] = list(map(get_new_name, node.output))
            for attribute in node.attribute:
                if attribute.HasField("g"):  # the body of a loop
                    rename_values(attribute.g)
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = get_new_name(value.name)

    rename_values(model.graph)
    return model.SerializeToString()


def _create_example(feature_count: int) -> Tensor:
    """Return the input for tracing: two rows of `feature_count` zeros."""
    return torch.zeros(2, feature_count)


@contextmanager
def _configure_exporter() -> Iterator[None]:
    """Export `index_add` on axis 0 as ScatterND, which adds whole rows, within the block.

    torch's own translation adds one element at a time. The exporter's log is also redirected: it
    prints the graph on a failure, and stdout may be the model file.
    """
    import onnx

    def add_node(graph: Any, target: Any, _axis: Any, indices: Any, rows: Any, _alpha: Any) -> Any:
        indices = graph.op("Cast", indices, to_i=onnx.TensorProto.INT64)
        column = graph.op("Unsqueeze", indices, graph.op("Constant", value_t=torch.tensor([1])))
        return graph.op("ScatterND", target, column, rows, reduction_s="add").setType(target.type())

    torch.onnx.register_custom_op_symbolic("aten::index_add", add_node, ONNX_OPSET)  # type: ignore[attr-defined]
    torch._C._jit_set_onnx_log_output_stream("stderr")
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::index_add", ONNX_OPSET)  # type: ignore[attr-defined]


def _convert_forests(module: nn.Module, convert: Callable[[Forest], Any]) -> None:
    """Replace each `Forest` in `module` by the result of `convert`."""
    for name, child in list(module.named_modules()):
        if isinstance(child, Forest):
            module.set_submodule(name, convert(child))
