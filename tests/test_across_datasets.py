"""Tables from different sources are combined on the features that they share."""

import numpy as np
import polars as pl
import pytest

import iotctl
from tests.conftest import DEMO


def build_connections(row_count, seed):
    is_scan = np.arange(row_count) % 2 == 0
    sizes = np.random.default_rng(seed).integers(100, 900, row_count)
    return pl.DataFrame({"is_scan": is_scan, "size": sizes}).select(
        "is_scan",
        proto=pl.lit("tcp"),
        conn_state=pl.lit("OTH"),
        missed_bytes=0,
        payload=pl.when(~pl.col("is_scan")).then("size"),
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with a copy of ToN_IoT and one of IoT-23, in which scans are empty."""
    directory = tmp_path_factory.mktemp("zeek")
    common = ["proto", "conn_state", "missed_bytes"]
    build_connections(300, 0).select(
        *common,
        src_bytes=pl.col("payload").fill_null(0),
        dns_qtype=0,
        label=pl.col("is_scan").cast(int),
        type=pl.when("is_scan").then(pl.lit("scanning")).otherwise(pl.lit("normal")),
    ).write_csv(directory / "ton.csv")
    labels = pl.when("is_scan").then(pl.lit("Malicious   Okiru")).otherwise(pl.lit("Benign   -"))
    build_connections(40, 1).select(
        *common,
        ("(empty)   " + labels).alias("tunnel_parents   label   detailed-label"),
        orig_bytes="payload",
    ).select(*common, "orig_bytes", "^tunnel.*$").write_csv(directory / "iot.csv", null_value="-")
    iotctl.import_dataset(directory / "iot.csv", output=directory / "iot.parquet")
    return directory


@pytest.mark.parametrize("name", ["iot.csv", "iot.parquet"])
def test_model_of_ton_iot_is_tested_on_iot_23(run, pipe, directory, name):
    scored = pipe(
        f"import {directory}/ton.csv | split --test {directory / name} | train --rounds 9"
    )
    assert scored.recipe["features"] == ["proto", "conn_state", "missed_bytes", "src_bytes"]
    test_rows = scored.frame.filter(split="test")
    assert test_rows["label"].to_list() == ["Okiru", "normal"] * 20
    assert test_rows["prediction"].to_list() == ["scanning", "normal"] * 20
    run("export", "-o", directory / "model.onnx", stdin=scored)
    detected = run("detect", directory / "model.onnx", directory / name).frame
    assert detected["prediction"].equals(test_rows["prediction"])


@pytest.mark.parametrize("stage", ["label --as benign", "import"])
def test_tables_of_two_meter_versions_keep_their_common_features(pipe, tmp_path, stage):
    new = iotctl.label_rows(iotctl.extract_flows(DEMO / "detect.pcap.zst"), name="benign")
    old = new.drop(new.features[40:])
    iotctl.write_table(new, tmp_path / "new.parquet")
    iotctl.write_table(old, tmp_path / "old.parquet")
    for names in ("new.parquet {0}/old.parquet", "old.parquet {0}/new.parquet"):
        result = pipe(f"{stage} {tmp_path}/{names.format(tmp_path)}")
        assert result.recipe["features"] == old.features
        assert result.frame.height == 2 * new.row_count
