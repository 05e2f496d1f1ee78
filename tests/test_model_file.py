"""The model file: its integrity, its two copies of boosted trees, and the name `builtin`."""

import dataclasses
import io
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import onnx
import polars as pl
import pytest
import torch

import iotctl
from iotctl.inference import model_path
from iotctl.inference.detector import Detector
from iotctl.inference.model_file import embed_manifest, read_manifest
from iotctl.models.trees import boosted_forest
from iotctl.models.trees.network import build_tree_network
from iotctl.models.trees.shallow_trees import ShallowTrees
from iotctl.models.trees.tree_model import TreeModel
from tests.conftest import ROOT

V1 = ROOT / "tests" / "formats" / "v1"
FORMATS = ["torchscript", "onnx"]


@pytest.fixture(scope="module")
def tree_files(run, pipe, rows):
    """The files of one two-stage model with a prior correction, by format."""
    table = pipe("balance | train --monotone rate --rounds 20", rows)
    return {name: run("export", "--format", name, stdin=table).stdout for name in FORMATS}


def load_graph_only(content):
    """Return a detector that runs the graph of the file `content`, as other programs do."""
    manifest = dataclasses.replace(read_manifest(content, "m"), tree_arrays={})
    return Detector.from_bytes(content, "m", 1, manifest)


@pytest.mark.parametrize("format", FORMATS)
def test_graph_matches_the_compiled_trees_for_any_batch_size(tree_files, rows, format):
    detector = Detector.from_bytes(tree_files[format], "m")
    run_graph = load_graph_only(tree_files[format]).run_graph
    matrix = np.tile(detector.build_matrix(rows), (5, 1))
    matrix[::7, 1], matrix[::11, 2] = np.inf, -np.inf
    expected = detector.run_graph(matrix)
    for row_count in (0, 1, 8, 13, len(matrix)):
        np.testing.assert_allclose(run_graph(matrix[:row_count]), expected[:row_count], atol=1e-6)


@pytest.mark.parametrize("max_splits", [0, 1, 6])
def test_tensor_trees_match_the_kernel_at_thresholds(max_splits, monkeypatch):
    monkeypatch.setattr(boosted_forest, "CHUNK_TREES", 7)
    rng = np.random.default_rng(0)
    limit = np.finfo(np.float32).max
    thresholds = np.array([-limit, -1, 0, 0.5, limit], np.float32)
    split_counts = rng.integers(max_splits + 1, size=(9, 3), dtype=np.uint8)
    leaves = [rng.integers(number + 1) for count in split_counts.flat for number in range(count)]
    trees = ShallowTrees(
        split_counts=split_counts,
        split_leaves=np.array(leaves, np.uint8),
        features=rng.integers(3, size=len(leaves), dtype=np.uint8),
        thresholds=rng.choice(thresholds, len(leaves)),
        missing_right=rng.integers(2, size=len(leaves), dtype=np.uint8),
        leaf_values=rng.normal(size=len(leaves) + split_counts.size).astype(np.float32),
    )
    model = TreeModel.from_trees(trees)
    values = np.array([*thresholds, -0.0, -1e-30, 0.49999997, np.nan, np.inf], np.float32)
    matrix = rng.choice(values, (500, 3))
    actual = build_tree_network(model)(torch.from_numpy(matrix))
    np.testing.assert_allclose(actual, model.build_scorer(1)(matrix), atol=1e-5)


NO_RUNTIME_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime", "xgboost"]))
from iotctl.cli.main import run_command_line
for name in sys.argv[1:]:
    assert run_command_line(["calibrate", name, "rows.parquet", "-o", "site"]) == 0
    assert run_command_line(["inspect", "site"]) == 0
    assert run_command_line(["detect", "site", "rows.parquet", "-o", "scored.parquet"]) == 0
"""


def test_boosted_trees_need_no_runtime(tree_files, rows, tmp_path):
    for name, content in tree_files.items():
        (tmp_path / name).write_bytes(content)
    rows.write_parquet(tmp_path / "rows.parquet")
    subprocess.run([sys.executable, "-c", NO_RUNTIME_SCRIPT, *FORMATS], cwd=tmp_path, check=True)
    assert pl.read_parquet(tmp_path / "scored.parquet")["score"].count() == len(rows)


def test_onnx_file_is_valid_and_reproducible(run, pipe, rows, tree_files):
    model = onnx.load_from_string(tree_files["onnx"])
    onnx.checker.check_model(model)
    assert "iotctl.json" in {entry.key for entry in model.metadata_props}
    table = pipe("balance | train --monotone rate --rounds 20", rows)
    assert run("export", "--format", "onnx", stdin=table).stdout == tree_files["onnx"]


@pytest.mark.parametrize("format", FORMATS)
def test_overwritten_or_truncated_file_is_refused(tree_files, format):
    content = tree_files[format]
    for offset in range(100, len(content), len(content) // 40):
        overwritten = content[:offset] + b"\xff" * 512 + content[offset + 512 :]
        for corrupt_content in (overwritten, content[:offset]):
            with pytest.raises(iotctl.IotctlError, match="corrupt"):
                Detector.from_bytes(corrupt_content, "m")


def test_overwritten_torchscript_file_of_format_1_is_refused():
    content = bytearray((V1 / "model.pt").read_bytes())
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        weights = [member for member in archive.infolist() if "/data/" in member.filename]
    offset = max(weights, key=lambda member: member.compress_size).header_offset + 200
    content[offset] ^= 1
    with pytest.raises(iotctl.IotctlError, match="corrupt"):
        Detector.from_bytes(bytes(content), "m")


def test_nan_scores_are_an_error(run, tmp_path):
    model = onnx.load(V1 / "model.onnx")  # format 1 has no checksum
    for tensor in model.graph.initializer:
        if tensor.name.endswith("bias"):
            tensor.raw_data = b"\xff" * len(tensor.raw_data)
    onnx.save(model, path := tmp_path / "m.onnx")
    assert "NaN scores" in run("detect", path, V1 / "rows.csv", code=1).stderr


@pytest.mark.parametrize(
    "name", ["trees.features", "trees.split_counts", "input_indices", "class_groups"]
)
def test_inconsistent_tree_arrays_are_refused(tree_files, name):
    manifest = read_manifest(tree_files["onnx"], "m")
    manifest.tree_arrays[f"model/{name}"] = manifest.tree_arrays[f"model/{name}"] + 100
    with pytest.raises(iotctl.IotctlError, match="corrupt"):
        Detector.from_bytes(embed_manifest(tree_files["onnx"], manifest), "m")


def test_calibration_upgrades_format_1(run, tmp_path):
    assert run("inspect", "--json", V1 / "model.onnx").json["version"] == 1
    run("calibrate", V1 / "model.onnx", V1 / "rows.csv", "--fpr", 0.1, "-o", tmp_path / "m.onnx")
    assert run("inspect", "--json", tmp_path / "m.onnx").json["version"] == 2


def test_builtin_names_the_packaged_model_unless_a_file_has_that_name(
    run, tree_files, rows, tmp_path, monkeypatch
):
    content, evidence = tree_files["onnx"], {"flood": 2.5}
    manifest = dataclasses.replace(read_manifest(content, "m"), evidence=evidence)
    (packaged := tmp_path / "packaged.onnx").write_bytes(embed_manifest(content, manifest))
    monkeypatch.setattr(model_path, "BUILTIN_PATH", packaged)
    monkeypatch.chdir(tmp_path)
    assert run("inspect", "--json", "builtin").json["id"] == manifest.id
    run("calibrate", "builtin", "-o", "site.onnx", stdin=rows)
    assert iotctl.load_detector("site.onnx").manifest.evidence == evidence
    (tmp_path / "builtin").write_bytes(content)
    assert iotctl.load_detector("builtin").manifest.evidence == {}


def test_int8_torchscript_runs_the_operations_of_the_float_file(run, rows):
    table = run("train", "-m", "cnn-lstm", "--epochs", 1, stdin=rows)
    int8_file, float_file = (run("export", *f, stdin=table).stdout for f in ([], ["--float"]))
    assert len(int8_file) < len(float_file) / 2
    with warnings.catch_warnings(action="ignore"):
        graphs = [torch.jit.load(io.BytesIO(f)).inlined_graph for f in (int8_file, float_file)]
    int8_operations, float_operations = (
        [node.kind() for node in graph.nodes() if node.kind().startswith("aten::")]
        for graph in graphs
    )
    assert int8_operations == float_operations
