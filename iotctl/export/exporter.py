"""Build a quantized model file from a table's final model, and verify its predictions."""

import hashlib
from dataclasses import dataclass, replace

import polars as pl
import torch

from iotctl.errors import IotctlError
from iotctl.export.agreement import MIN_AGREEMENT, AgreementCheck
from iotctl.export.int8_search import select_int8_weights
from iotctl.export.quantization import count_weight_bytes, find_quantizable_weights
from iotctl.export.redaction import redact_recipe
from iotctl.export.tracing import trace_to_onnx, trace_to_torchscript
from iotctl.export.tree_members import extract_tree_members
from iotctl.inference.detector import Detector
from iotctl.inference.drift import compute_baseline
from iotctl.inference.model_file import Manifest, ModelFormat, embed_manifest
from iotctl.inference.onnx import import_onnxruntime
from iotctl.inference.replay import get_replay
from iotctl.models.decision import MAX_THRESHOLD, DecisionRule, ThresholdError
from iotctl.models.graph import build_graph
from iotctl.models.scoring import EncodedLabels
from iotctl.table.matrix import read_matrix
from iotctl.table.recipe import Recipe, Step
from iotctl.table.roles import ROW_ID, SPLIT, TRAIN
from iotctl.table.steps.capture import EXTRACT_STEP, MeterSettingsJson
from iotctl.table.steps.datasets import IMPORT_STEP
from iotctl.table.steps.models import ModelParams
from iotctl.table.steps.preparation import DERIVE_STEP
from iotctl.table.table import Table

MAX_BASELINE_ROWS = 100_000
# The number of rows on which the graph's own trees are compared with the compiled scorer.
MAX_GRAPH_ROWS = 20_000


@dataclass(frozen=True)
class ModelFile:
    """The `content` of a model file, and the `manifest` that is embedded in it."""

    content: bytes
    manifest: Manifest


def build_model_file(table: Table, format: ModelFormat, quantize: bool) -> ModelFile:
    """Convert the final model of `table` to `format`, with int8 weights if `quantize` is set."""
    if format == "onnx":
        import_onnxruntime()  # before torch's exporter can import it with telemetry enabled
    model = table.recipe.final_model
    recipe = table.recipe.get_ancestors(model)
    _check_exportable(model, recipe)
    meter_settings = _find_meter_settings(recipe)
    # The flow meter's own dialect has no missing values, so only derived features need donor rows.
    has_complete_rows = meter_settings is not None and meter_settings["dialect"] == "iotctl"
    needs_imputers = not has_complete_rows or bool(recipe.find_steps(DERIVE_STEP))
    with torch.random.fork_rng(devices=[]):  # creating a layer draws its initial weights
        graph = build_graph(recipe, with_imputers=needs_imputers)
    tree_arrays = extract_tree_members(recipe, graph)
    check = AgreementCheck(table, graph, tree_arrays)
    int8_names = select_int8_weights(graph.module, check) if quantize else []
    trace = trace_to_onnx if format == "onnx" else trace_to_torchscript
    try:
        graph_content = trace(graph.module, len(graph.inputs), int8_names)
    except torch.onnx.errors.OnnxExporterError as error:  # a plugin can use any operator
        reason = str(error).splitlines()[0].partition("  [Caused by")[0]
        raise IotctlError(
            f"{model.params['name']} cannot be converted to ONNX; export it to a .pt file. {reason}"
        ) from error

    imputer_ids = [list(step_ids) for _, step_ids in graph.inputs]
    manifest = Manifest(
        id=hashlib.sha256(model.id.encode() + repr(sorted(int8_names)).encode()).hexdigest()[:12],
        features=graph.features,
        imputer_ids=imputer_ids,
        codes={
            name: {text: code for code, text in enumerate(values)}
            for name, values in graph.vocabulary.items()
        },
        classes=model.params["classes"],
        benign=model.params["benign"],
        threshold=model.params["threshold"],
        fpr=model.params["fpr"],
        extract=meter_settings,
        baseline=compute_baseline(
            read_matrix(_sample_benign_rows(table), graph.features, graph.vocabulary)
        ),
        facts={"flops": graph.flop_count},
        recipe=redact_recipe(recipe, graph.features, set().union(*imputer_ids)),
        evidence=model.params.get("evidence", {}),
        tree_arrays=tree_arrays,
    )
    agreement, rule = _verify_graph(graph_content, manifest, check)
    if agreement < MIN_AGREEMENT:
        raise IotctlError(
            f"the {format} file agrees with {model.params['name']} on only {agreement:.2%} of "
            "the validation rows; try --float"
        )
    statistics = {
        "parameters": model.params["parameters"],
        "flops": graph.flop_count,
        "int8_layers": len(int8_names),
        "float_layers": len(find_quantizable_weights(graph.module)) - len(int8_names),
        "float_weight_bytes": count_weight_bytes(graph.module),
        "weight_bytes": count_weight_bytes(graph.module, int8_names),
        "agreement": agreement,
        "checked_rows": check.row_count,
    }
    manifest = replace(
        manifest, threshold=rule.threshold, uses_argmax=rule.uses_argmax, facts=statistics
    )
    return ModelFile(embed_manifest(graph_content, manifest), manifest)


def _verify_graph(
    content: bytes, manifest: Manifest, check: AgreementCheck
) -> tuple[float, DecisionRule]:
    """Run the graph file `content` with `manifest` on the rows of `check`, as `detect` does.

    Returns:
        The agreement with the float model, and the decision rule for the file's scores. If the
        graph's own trees agree less with the compiled ones, that agreement is returned instead.
    """
    origin = "the converted model"
    detector = Detector.from_bytes(content, origin, manifest=manifest)
    probabilities = detector.predict_probabilities(check.matrix)
    agreement, _ = check.measure_agreement(probabilities)
    rule = check.fit_rule(probabilities)
    if manifest.tree_arrays:
        rows = slice(None, None, len(probabilities) // MAX_GRAPH_ROWS + 1)
        detector = Detector.from_bytes(content, origin, manifest=replace(manifest, tree_arrays={}))
        predictions = rule.predict(detector.predict_probabilities(check.matrix[rows]))
        agreement = min(agreement, float((predictions == rule.predict(probabilities[rows])).mean()))
    return agreement, rule


def _check_exportable(model: Step[ModelParams], recipe: Recipe) -> None:
    """Raise `IotctlError` if `model` is leaked or flags no row, or `recipe` is not replayable."""
    if model.leaked:
        raise IotctlError(
            f"{model.params['name']} comes from an --as-published stage, which leaks; "
            "train it without that flag to export it"
        )
    # Earlier versions of `train --fpr` could store such a threshold.
    if model.params["threshold"] > MAX_THRESHOLD:
        raise ThresholdError(
            f"{model.params['name']} has a threshold of 1, so it flags no row; "
            "train it again with a higher --fpr"
        )
    for step in recipe.steps:
        get_replay(step)


def _find_meter_settings(recipe: Recipe) -> MeterSettingsJson | None:
    """Return the flow meter's settings in `recipe`, or None if any rows came from elsewhere."""
    extract_step = recipe.find_last_step(EXTRACT_STEP)
    has_imported_rows = any(not step.parents for step in recipe.find_steps(IMPORT_STEP))
    return extract_step.params["settings"] if extract_step and not has_imported_rows else None


def _sample_benign_rows(table: Table) -> Table:
    """Return up to MAX_BASELINE_ROWS of the real, benign training rows of `table`."""
    labels = EncodedLabels.from_table(table)
    is_real_training = table.compute_mask((pl.col(SPLIT) == TRAIN) & pl.col(ROW_ID).is_not_null())
    is_benign = labels.encode_against(labels.benign) >= 0
    return table.filter(is_real_training & is_benign).sample(MAX_BASELINE_ROWS, seed=0)
