"""`calibrate`: the threshold and the drift baseline from a site's benign traffic."""

import gzip

import numpy as np
import polars as pl
import pytest

import iotctl
from tests.conftest import DEMO, make_rows
from tests.edge_helpers import build_pcap, export_model, parse_prometheus, slice_capture


def measure_positive_rate(run, model_path, rows):
    return (run("detect", model_path, stdin=rows).frame["prediction"] != "benign").mean()


def generate_site_rows(seed):
    """Return benign rows whose distribution differs from that of the training rows."""
    benign = make_rows(8000, seed).filter(label="benign").drop("label")
    return benign.with_columns(pl.col("rate") * 20, pl.col("size") - 200)


@pytest.mark.parametrize("suffix", ["onnx", "pt"])
def test_rate_holds_on_other_traffic_of_the_site(run, pipe, rows, suffix, tmp_path):
    original, calibrated = tmp_path / f"original.{suffix}", tmp_path / f"calibrated.{suffix}"
    sample, held_out = generate_site_rows(1), generate_site_rows(2)
    pipe(f"train -m logistic | export -o '{original}'", rows)
    result = run("calibrate", original, "--fpr", 0.02, "-o", calibrated, stdin=sample)
    assert "too small" not in result.stderr
    assert measure_positive_rate(run, original, held_out) > 0.05
    assert measure_positive_rate(run, calibrated, sample) <= 0.02
    assert measure_positive_rate(run, calibrated, held_out) == pytest.approx(0.02, abs=0.01)
    scores = [run("detect", path, stdin=held_out).frame["score"] for path in (original, calibrated)]
    assert np.array_equal(*scores)


def test_api_calibrates_on_a_data_frame(run, pipe, rows, tmp_path):
    original, calibrated = tmp_path / "original.onnx", tmp_path / "calibrated.onnx"
    pipe(f"train -m logistic | export -o '{original}'", rows)
    sample = generate_site_rows(1)
    result = iotctl.calibrate_model(original, sample, calibrated, fpr=0.02)
    assert result.flow_count == sample.height
    assert result.false_positives <= 0.02 * sample.height < result.previous_false_positives
    assert run("calibrate", original, "--fpr", 0.02, stdin=sample).stdout == calibrated.read_bytes()
    step = run("inspect", "--json", calibrated).json["recipe"]["steps"][-1]
    assert step["params"] == {"fpr": 0.02, "flows": sample.height, "threshold": result.threshold}


def test_model_can_be_compressed_input_and_stdout_output(run, tmp_path):
    capture = build_pcap(slice_capture(0, 70))
    run("calibrate", export_model(), "-o", tmp_path / "site.onnx", stdin=capture)
    (tmp_path / "model.gz").write_bytes(gzip.compress(export_model().read_bytes(), 1))
    result = run("calibrate", tmp_path / "model.gz", "-o", "-", stdin=capture)
    assert result.stdout == (tmp_path / "site.onnx").read_bytes()


def test_sample_becomes_the_drift_baseline(run, tmp_path):
    def measure_drift(model_path):
        run("detect", model_path, "--metrics", tmp_path / "m.prom", stdin=capture)
        return parse_prometheus(tmp_path / "m.prom")["iotctl_drift"]

    capture = build_pcap(slice_capture(0, 70))
    run("calibrate", export_model(), "--fpr", 0.01, "-o", tmp_path / "site.onnx", stdin=capture)
    assert measure_drift(tmp_path / "site.onnx") < 0.001 < measure_drift(export_model())


def test_small_sample_warns_and_never_lowers_the_threshold(run, tmp_path):
    capture = build_pcap(slice_capture(0, 10))
    result = run("calibrate", export_model(), "-o", tmp_path / "site.onnx", stdin=capture)
    assert "too small for --fpr 0.001, which needs 3,000 flows" in result.stderr
    step = run("detect", tmp_path / "site.onnx", stdin=build_pcap([])).recipe["steps"][-1]
    assert step["params"]["threshold"] >= 0.5


def test_labelled_attacks_are_excluded(run, tmp_path):
    flows = run("extract", DEMO / "detect.pcap.zst")
    labelled = run("label", "--rules", DEMO / "rules.csv", stdin=flows)
    result = run("calibrate", export_model(), "-o", tmp_path / "site.onnx", stdin=labelled)
    assert f"these {(labelled.frame['label'] == 'benign').sum():,} flows" in result.stderr


def test_benign_classes_come_from_the_model(run, pipe, rows, tmp_path):
    rows = rows.with_columns(pl.col("label").replace("benign", "idle"))
    pipe(f"label --benign idle | train -m logistic | export -o {tmp_path}/m.onnx", rows)
    result = run("calibrate", tmp_path / "m.onnx", "--fpr", 0.05, stdin=rows)
    assert f"these {(rows['label'] == 'idle').sum():,} flows" in result.stderr


def test_unreachable_rate_is_rejected(run, pipe, rows, tmp_path):
    pipe(f"train -m random-forest | export -o {tmp_path}/m.onnx", rows)
    attacks = rows.filter(label="scan").drop("label")
    result = run("calibrate", tmp_path / "m.onnx", stdin=attacks, code=1)
    assert "no threshold gives --fpr 0.001" in result.stderr


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["-o", "site.onnx"], 1, "no benign flow"),
        (["-o", "site.onnx", "--fpr", "5"], 2, "between 0 and 1"),
        (["-o", "site.pt"], 2, "keeps its format"),
    ],
)
def test_errors_write_nothing(run, flags, code, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run("calibrate", export_model(), *flags, stdin=build_pcap([]), code=code)
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
