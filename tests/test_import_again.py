"""`import` of a table that has a recipe: the meaning of its steps is preserved."""

import polars as pl
import pytest

from tests.conftest import DEMO, make_rows


@pytest.fixture(scope="module")
def short_flows(run):
    return run("extract", DEMO / "train.pcap.zst", "--flow-timeout", 2)


def get_step_kinds(result):
    return [step["kind"] for step in result.recipe["steps"]]


@pytest.mark.parametrize("stage", ["impute-knn", "mi-select", "balance"])
def test_table_with_a_fitted_transform_is_rejected(pipe, rows, stage):
    assert f"run import before {stage}" in pipe(f"{stage} | import", rows, code=1).stderr


def test_leak_flag_is_kept_and_synthetic_rows_are_dropped(pipe, rows):
    reimported = pipe("balance --as-published --method smote | import", rows)
    assert reimported.frame.height == rows.height
    assert reimported.recipe["steps"][-1]["leaked"]


def test_row_steps_are_kept_and_model_steps_are_dropped(pipe, rows):
    reimported = pipe("filter-tcp | train --rounds 2 | import --context noise --sample 200", rows)
    assert get_step_kinds(reimported) == ["import", "filter-tcp", "split", "import"]
    assert reimported.recipe["steps"][-1]["parents"] == [reimported.recipe["steps"][-2]["id"]]
    assert set(reimported.recipe["features"]) == set(rows.columns) - {"noise", "label"}


def test_predefined_test_set_is_remapped_after_reimport(pipe, rows, tmp_path):
    make_rows(200, seed=1).write_csv(test := tmp_path / "test.csv")
    split = pipe(f"label --binary | import --context noise | split --test {test}", rows)
    assert set(split.frame["label"]) == {"attack", "benign"}


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_secondary_label_column_does_not_replace_the_label(pipe, format):
    names = ["pkSeqID", "stddev", "mean", "drate", "srate", "state_number"]
    published = pl.DataFrame(
        {name: [1.5, 2.5] for name in names}
        | {"attack": [0, 1], "category": ["Normal", "DoS"], "subcategory": ["Normal", "UDP"]}
    )
    reimported = pipe(f"import --format {format} | import", published)
    assert reimported.recipe["steps"][-1]["params"]["dataset"] == "bot-iot"
    assert reimported.frame["label"].to_list() == ["Normal", "DoS"]


def test_meter_settings_are_compared_across_all_inputs(run, short_flows, tmp_path):
    imported, short, default = (tmp_path / f"{name}.parquet" for name in "abc")
    run("import", "-o", imported, stdin=short_flows.frame)  # has no extract step
    short.write_bytes(short_flows.stdout)
    run("extract", DEMO / "train.pcap.zst", "-o", default)
    assert "--flow-timeout 2" in run("import", imported, short, default, code=1).stderr


def test_detect_meters_and_filters_as_before_the_import(run, pipe, short_flows, tmp_path):
    capture, model = DEMO / "train.pcap.zst", tmp_path / "model.pt"
    labelled = run("label", "--rules", DEMO / "rules.csv", stdin=short_flows)
    trained = pipe("filter-tcp | import --context duration_us | train --rounds 5", labelled)
    run("export", "-o", model, stdin=trained)
    detected = run("detect", model, capture).frame
    assert detected.height == short_flows.frame.height
    assert detected["prediction"].drop_nulls().equals(trained.frame["prediction"])
