"""Every leak-free model exports, and the file predicts what the experiment predicted."""

import dataclasses
import json
import subprocess
import sys
import zipfile

import numpy as np
import polars as pl
import pytest
import torch

import iotctl
from iotctl.export import agreement
from iotctl.export.quantization import Int8
from iotctl.inference.model_file import embed_manifest, read_manifest
from iotctl.models.registry import MODELS
from iotctl.table.steps.kind import NoReplay, RowFilter, StepKind
from iotctl.table.steps.registry import STEP_KINDS
from tests.conftest import DEMO, ROOT
from tests.weights import prepare_weights

ENSEMBLE_COMMANDS = [
    "ensemble",
    "ensemble --method vote",
    *(f"ensemble --meta {meta}" for meta in ("logistic", "mlp", "svm", "xgboost")),
]
IMAGE_MODELS = [name for name, model in MODELS.items() if model.uses_images]
# An export takes seconds, so each backbone has one. Both heads occur in both formats.
IMAGE_FILE_NAMES = {
    "vgg16": "m.onnx",
    "resnet50-cbam": "m.onnx",
    "efficientnet-cbam": "m.pt",
    "mobilenet": "m.pt",
}


def export_and_detect(run, table, rows, path, *flags):
    """Export `table` to `path`, and join its real rows with their predictions from `detect`."""
    run("export", "-o", path, *flags, stdin=table)
    predictions = run("detect", path, stdin=rows).frame.select("prediction", "score")
    return table.frame.join(predictions.with_row_index("row_id").cast({"row_id": int}), on="row_id")


def assert_same_predictions(joined, tolerance):
    assert (joined["score"] - joined["score_right"]).abs().mean() < tolerance
    assert (joined["prediction"] == joined["prediction_right"]).mean() >= 0.99


def test_large_model_runs_in_small_batches(run, rows, tmp_path, monkeypatch):
    table = run("train", "-m", "mlp", "--epochs", 1, stdin=rows)
    expected = export_and_detect(run, table, rows, tmp_path / "m.pt", "--float")
    flop_count = run("inspect", "--json", tmp_path / "m.pt").json["facts"]["flops"]
    monkeypatch.setattr("iotctl.models.base.MAX_BATCH_FLOPS", 50 * flop_count)
    monkeypatch.setattr(agreement, "MAX_CHECKED_FLOPS", 30 * flop_count)
    monkeypatch.setattr(agreement, "MIN_CHECKED_ROWS", 0)
    batch_sizes, from_numpy = [], torch.from_numpy

    def record_batch_size(array):
        batch_sizes.append(len(array))
        return from_numpy(array)

    run("export", "--float", "-o", tmp_path / "sampled.pt", stdin=table)
    assert run("inspect", "--json", tmp_path / "sampled.pt").json["facts"]["checked_rows"] == 30
    monkeypatch.setattr(torch, "from_numpy", record_batch_size)
    actual = run("detect", tmp_path / "sampled.pt", stdin=rows).frame["score"]
    assert max(batch_sizes) == 50
    np.testing.assert_allclose(actual[expected["row_id"]], expected["score_right"], atol=1e-6)


def compute_binary_accuracy(table):
    test = table.frame.filter(split="test")
    return ((test["label"] == "benign") == (test["prediction"] == "benign")).mean()


@pytest.mark.parametrize("model", [name for name in MODELS if name not in IMAGE_MODELS])
def test_model_learns_exports_and_detects(run, rows, model, tmp_path):
    table = run("train", "-m", model, "--epochs", 6, stdin=rows)
    assert compute_binary_accuracy(table) > 0.9
    for name in ("m.pt", "m.onnx"):
        assert_same_predictions(export_and_detect(run, table, rows, tmp_path / name), 0.02)
    joined = export_and_detect(run, table, rows, tmp_path / "float.pt", "--float")
    assert_same_predictions(joined, 1e-6)


@pytest.mark.parametrize("model", IMAGE_MODELS)
def test_image_model_learns_exports_and_detects(run, rows, model, tmp_path, monkeypatch):
    flags = prepare_weights(model, tmp_path)
    rows = rows[:250]
    table = run("train", "-m", model, "--epochs", 6, *flags, stdin=rows)
    assert compute_binary_accuracy(table) > 0.7
    if model not in IMAGE_FILE_NAMES:
        return
    # Each checked row costs a pass through the backbone for every candidate quantization,
    # so export checks only the validation rows. They are the ones that are compared below.
    monkeypatch.setattr(agreement, "MIN_CHECKED_ROWS", 0)
    path = tmp_path / IMAGE_FILE_NAMES[model]
    assert " (0 layers in int8" not in run("export", "-o", path, stdin=table).stderr
    expected = table.frame.filter(split="valid")
    actual = run("detect", path, stdin=expected.select(rows.columns)).frame
    assert actual["prediction"].equals(expected["prediction"])
    assert (actual["score"] - expected["score"]).abs().mean() < agreement.MAX_MEAN_SCORE_ERROR


@pytest.fixture(scope="module")
def member_paths(pipe, rows, tmp_path_factory):
    """Tables whose models differ in features, imputation, text codes, training rows and classes."""
    directory = tmp_path_factory.mktemp("members")
    pipelines = [
        "impute-knn -k 3 | mi-select --top 3 | balance | train -m mlp --epochs 3",
        "train -m gbdt --rounds 20 --classes scan | train -m autoencoder --epochs 3",
        "impute-knn -k 1 | train -m gbdt --rounds 20",
    ]
    for index, pipeline in enumerate(pipelines):
        pipe(f"split | {pipeline} -o {directory}/{index}", rows)
    return " ".join(f"{directory}/{index}" for index in range(len(pipelines)))


@pytest.mark.parametrize("command", ENSEMBLE_COMMANDS)
def test_ensemble_exports_and_detects(run, pipe, rows, member_paths, command, tmp_path):
    table = pipe(f"{command} {member_paths}")
    members = table.recipe["steps"][-1]["params"]["members"]
    assert members == ["mlp", "gbdt", "autoencoder", "gbdt-2"]
    for name in ("m.pt", "m.onnx"):
        joined = export_and_detect(run, table, rows, tmp_path / name, "--float")
        assert_same_predictions(joined, 1e-5)


TORCH_ONLY_SCRIPT = """
import json, sys, torch
extra = {"iotctl.json": ""}
model = torch.jit.load(sys.argv[1], _extra_files=extra)
manifest = json.loads(extra["iotctl.json"])
row = json.loads(sys.argv[2])
row["service"] = manifest["codes"]["service"][row["service"]]
x = torch.tensor([[float(row[name]) for name in manifest["features"]]])
for row_count in (0, 1, 7, 5000):
    for value in (x, x * torch.nan, x * torch.inf, x * 0 + 3e38):
        probabilities = model(value.repeat(row_count, 1))
        assert probabilities.shape == (row_count, len(manifest["classes"]))
        assert torch.allclose(probabilities.sum(1), torch.ones(row_count), atol=1e-4)
assert "iotctl" not in sys.modules
assert any(tensor.dtype == torch.int8 for tensor in model.state_dict().values())
print(json.dumps(dict(zip(manifest["classes"], model(x)[0].tolist()))))
"""


def test_torchscript_file_runs_without_iotctl(pipe, rows, tmp_path):
    table = pipe("train -m attention-cnn-lstm -m gbdt --epochs 3 --rounds 20 | ensemble", rows)
    pipe(f"export -o {tmp_path}/m.pt", table)
    row = table.frame.drop_nulls().row(5, named=True)
    arguments = [sys.executable, "-W", "ignore", "-c", TORCH_ONLY_SCRIPT, "m.pt", json.dumps(row)]
    output = subprocess.run(arguments, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    for name, probability in json.loads(output).items():
        assert probability == pytest.approx(row[f"p.ensemble.{name}"], abs=0.02)


def test_fpr_threshold_uses_the_imputed_values_of_each_member(run, pipe, rows, tmp_path):
    is_missing = pl.int_range(pl.len()) % 3 == 0
    rows = rows.with_columns(rate=pl.when(~is_missing).then("rate"))
    for k in (1, 100):
        pipe(f"split | impute-knn -k {k} | train -m logistic -o {tmp_path}/{k}", rows)
    table = pipe(f"ensemble {tmp_path}/1 {tmp_path}/100 --fpr 0.1")
    joined = export_and_detect(run, table, rows, tmp_path / "m.onnx")
    threshold = run("inspect", "--json", tmp_path / "m.onnx").json["threshold"]
    assert threshold == table.recipe["steps"][-1]["params"]["threshold"]
    assert joined["prediction"].equals(joined["prediction_right"])


def test_layers_stay_in_float_if_int8_changes_predictions(run, pipe, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4000, 8))
    table = pl.DataFrame(values).with_columns(label=pl.Series(values.argmax(axis=1).astype(str)))
    quantize = Int8.right_inverse

    def quantize_coarsely(self, weight):
        """Keep four levels, because 255 levels change predictions only by chance."""
        levels, scale = quantize(self, weight)
        return levels // 64 * 64, scale

    monkeypatch.setattr(Int8, "right_inverse", quantize_coarsely)
    pipe(f"train -m mlp --epochs 3 | export -o {tmp_path}/m.pt", table)
    statistics = run("inspect", "--json", tmp_path / "m.pt").json["facts"]
    assert statistics["float_layers"] >= 1
    assert statistics["agreement"] >= 0.995


def read_archive(path):
    """Return the members of the TorchScript file `path`, by base name."""
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2]: archive.read(name) for name in archive.namelist()}


def test_file_has_no_context_values_and_no_unused_donors(pipe, tmp_path):
    flows = pipe(f"extract {DEMO}/train.pcap.zst | label --rules {DEMO}/rules.csv")
    table = pipe("impute-knn | train -m mlp -m gbdt --epochs 1 --rounds 3 | ensemble", flows)
    for name in ("m.pt", "m.onnx"):
        assert "donors" not in pipe(f"export -o {tmp_path}/{name}", table).stderr
    members = read_archive(tmp_path / "m.pt")
    content = b"".join(members.values()) + (tmp_path / "m.onnx").read_bytes()
    addresses = [address for address in flows.frame["src_ip"].unique() if len(address) > 8]
    for private_text in [*addresses, "train.pcap", "rules.csv", str(ROOT), sys.prefix]:
        assert private_text.encode() not in content
    assert members["iotctl.safetensors"] == b""


def test_manifest_has_the_keys_of_format_2(pipe, rows, tmp_path):
    rows.write_csv(source := tmp_path / "private-name.csv")
    stages = "filter-tcp | impute-knn | mi-select --top 4 | train -m logistic"
    result = pipe(f"import {source} | {stages} | export -o {tmp_path}/m.pt")
    members = read_archive(tmp_path / "m.pt")
    assert b"private-name" not in b"".join(members.values())
    manifest = json.loads(members["iotctl.json"])
    assert list(manifest) == [
        *("version", "id", "features", "prepared_by", "codes", "classes", "benign"),
        *("threshold", "fpr", "argmax", "evidence", "extract", "baseline", "facts", "recipe"),
    ]
    assert list(manifest["baseline"]) == ["rows", "deciles", "shares"]
    assert list(manifest["facts"]) == [
        *("parameters", "flops", "int8_layers", "float_layers"),
        *("float_weight_bytes", "weight_bytes", "agreement", "checked_rows"),
    ]
    params = {step["kind"]: step["params"] for step in manifest["recipe"]["steps"]}
    assert set(params["import"]["settings"]) == {"dataset", "missing", "decimal"}
    assert set(params["mi-select"]) == {"estimator", "threshold", "top", "seed"}
    assert set(params["impute-knn"]) == {"k", "donors", "seed", "empty"}  # replayed, so complete
    assert members["iotctl.safetensors"]  # the donor rows
    assert "training rows, which impute-knn needs as donors" in result.stderr


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04cut", b"\x08\x01cut", b"\x80\x02pickle"])
def test_invalid_model_file_is_rejected(run, content, tmp_path):
    (tmp_path / "m.pt").write_bytes(content)
    result = run("detect", tmp_path / "m.pt", DEMO / "detect.pcap.zst", code=1)
    assert "not a model" in result.stderr


def test_detect_parses_csv_with_the_import_settings(run, pipe, rows, tmp_path):
    rows.fill_null(-999).rename({"label": "outcome"}).write_csv(source := tmp_path / "rows.csv")
    table = pipe(f"import {source} --label outcome --missing -999 | impute-knn | train --rounds 20")
    run("export", "-o", tmp_path / "m.onnx", stdin=table)
    scores = run("detect", tmp_path / "m.onnx", source).frame["score"]
    np.testing.assert_allclose(scores, table.frame["score"], atol=1e-5)


def test_complete_rows_need_only_the_model_features(run, pipe, rows, tmp_path):
    table = pipe("impute-knn | mi-select --top 2 | train --rounds 5", rows)
    run("export", "-o", path := tmp_path / "m.onnx", stdin=table)
    features = rows.select("rate", "size")
    assert run("detect", path, stdin=features.drop_nulls()).frame["score"].is_not_null().all()
    assert "lacks" in run("detect", path, stdin=features, code=1).stderr


@pytest.mark.parametrize("stages", ["filter-tcp | impute-knn -k 1", "impute-knn -k 1 | filter-tcp"])
def test_steps_are_replayed_in_recipe_order(run, pipe, rows, stages, tmp_path):
    rows = rows.with_columns(protocol=pl.when(pl.int_range(pl.len()) % 10 > 0).then("protocol"))
    table = pipe(f"{stages} | train -m logistic", rows)
    joined = export_and_detect(run, table, rows, tmp_path / "m.onnx")
    assert joined["score_right"].null_count() == 0
    assert_same_predictions(joined, 1e-5)
    scores = run("detect", tmp_path / "m.onnx", stdin=rows).frame["score"]
    assert scores.count() == table.frame.height


def find_large_rows(step, frame):
    return frame[step.inputs[0]] > step.params["minimum"]


def test_every_row_filter_is_replayed_by_its_declaration(run, rows, tmp_path, monkeypatch):
    kind = StepKind("filter-large", RowFilter(f"{__name__}:find_large_rows"))
    monkeypatch.setitem(STEP_KINDS, kind.name, kind)
    table = iotctl.filter_tcp(rows).add_step(kind, {"minimum": 3}, inputs=["packets"])
    iotctl.write_table(table, table_path := tmp_path / "t.parquet")
    run("export", "-o", tmp_path / "m.onnx", stdin=run("train", "-m", "logistic", table_path))
    frame = iotctl.load_detector(tmp_path / "m.onnx").predict(rows)
    expected = (rows["protocol"] == 6) & (rows["packets"] > 3)
    assert frame["score"].is_not_null().to_list() == expected.to_list()


@pytest.mark.parametrize(
    ("is_declared", "message"),
    [(False, "unknown kind 'rescale'"), (True, "'rescale', which cannot be applied to new rows")],
)
def test_unreplayable_step_is_rejected(run, rows, is_declared, message, tmp_path, monkeypatch):
    kind = StepKind("rescale", NoReplay.UNSUPPORTED)
    if is_declared:
        monkeypatch.setitem(STEP_KINDS, kind.name, kind)
    table_path, model_path = tmp_path / "t.parquet", tmp_path / "m.onnx"
    iotctl.write_table(iotctl.read_table(rows).add_step(kind, {}), table_path)
    table = run("train", "-m", "logistic", table_path)
    assert message in run("export", "-o", model_path, stdin=table, code=1).stderr
    assert not model_path.exists()

    content = run("export", "--format", "onnx", stdin=run("train", "-m", "logistic", stdin=rows))
    manifest = read_manifest(content.stdout, "the model")
    manifest = dataclasses.replace(manifest, recipe=manifest.recipe.add_step(kind, {}))
    model_path.write_bytes(embed_manifest(content.stdout, manifest))
    assert message in run("detect", model_path, stdin=rows, code=1).stderr


@pytest.mark.parametrize("name", ["m.pt", "m.onnx"])
def test_api_matches_the_commands_and_keeps_torch_state(run, rows, name, tmp_path):
    import torch

    run("train", "-m", "mlp", "--epochs", 1, "-o", table_path := tmp_path / "t.parquet", stdin=rows)
    thread_count, rng_state = torch.get_num_threads(), torch.get_rng_state()
    iotctl.export_model(str(table_path), str(tmp_path / name))
    detector = iotctl.load_detector(tmp_path / name, threads=thread_count + 1)
    frame = detector.predict(rows)
    assert torch.get_num_threads() == thread_count
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert frame.columns == [*rows.columns, "prediction", "score"]
    assert detector.predict(frame).equals(frame)
    assert detector.predict(rows.clear()).schema == frame.schema
    run("export", table_path, "-o", command_path := tmp_path / f"command-{name}")
    expected = run("detect", command_path, stdin=rows).frame
    np.testing.assert_allclose(frame["score"], expected["score"], atol=1e-6)
    assert frame["prediction"].equals(expected["prediction"])


def test_stored_threshold_of_1_is_rejected(run, rows, tmp_path):
    run("train", "-m", "logistic", "-o", table_path := tmp_path / "t.parquet", stdin=rows)
    table = iotctl.read_table(table_path)
    table.recipe.final_model.params["threshold"] = 1.0
    with pytest.raises(iotctl.IotctlError, match="threshold of 1"):
        iotctl.export_model(table, tmp_path / "m.pt")


def test_export_does_not_replace_its_input(run, rows, tmp_path):
    run("train", "-m", "logistic", "-o", path := tmp_path / "t.parquet", stdin=rows)
    content = path.read_bytes()
    assert "would replace" in run("export", path, "-o", path, code=2).stderr
    with pytest.raises(iotctl.IotctlError, match="would replace"):
        iotctl.export_model(path, path)
    assert path.read_bytes() == content
