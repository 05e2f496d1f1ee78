"""`derive`, and the refusal of prepared tables that have lost their recipe."""

import shlex

import numpy as np
import polars as pl
import pytest

import iotctl


def test_expressions_use_true_division_and_earlier_features(run):
    source = pl.DataFrame({"a": [1, 3, None], "b": [2, 0, 5], "dst_port": [22, 80, 22]})
    definitions = "ratio = a/b", "twice=2*ratio", "ssh=dst_port=22", "kind=if(b>1,'x','y')"
    result = run("derive", *(f"--column={text}" for text in definitions), stdin=source)
    assert result.recipe["features"] == ["a", "b", "ratio", "twice", "ssh", "kind"]
    assert result.frame.select("ratio", "twice", "ssh", "kind").rows() == [
        (0.5, 1, 1, "x"),
        (None, None, 0, "y"),
        (None, None, 1, "x"),
    ]


@pytest.mark.parametrize(
    ("definition", "code", "message"),
    [
        ("x=rate-avg(rate)", 2, "avg is not one of the row-wise"),
        ('x=rate-"AVG" (rate)', 2, "not one of the row-wise"),
        ("x=avg/**/(rate)", 2, "cannot parse"),
        ("x=lag(rate) over (order by size)", 2, "lag is not"),
        ("x=rate in (select * from read_csv('labels.csv'))", 2, "select is not"),
        ('x="^.*$"', 1, "no column"),
        ("x=1", 2, "must read a column"),
        ("x=rate +", 2, "--column x"),
        ("rate/2", 2, "NAME=SQL"),
        ("x=label='scan'", 1, "reads label"),
        ("x=length(attack_type)", 1, "reads attack_type"),
        ("x=row_id", 1, "reads row_id"),
        ("x=speed", 1, "no column speed"),
        ("x=service*2", 1, "cannot compute x"),
        ("rate=size", 1, "in use"),
        ("score=size", 1, "in use"),
    ],
)
def test_invalid_expression_is_refused(pipe, rows, definition, code, message):
    source = rows.with_columns(attack_type="label")
    assert message in pipe(f"derive --column {shlex.quote(definition)}", source, code).stderr


@pytest.mark.parametrize("order", ["{} | impute-knn", "impute-knn | {}"])
def test_detect_computes_the_features_of_training(pipe, run, rows, order, tmp_path):
    derive = "derive --column density=rate/size --column 'sparse=1/(packets-2)'"
    trained = pipe(f"{order.format(derive)} | mi-select --top 4 | train --rounds 10", rows)
    assert "density" in trained.recipe["features"]
    run("export", "-o", tmp_path / "model.onnx", stdin=trained)
    scores = run("detect", tmp_path / "model.onnx", stdin=rows).frame["score"]
    np.testing.assert_allclose(scores, trained.frame["score"], atol=1e-5)


def test_tables_with_different_formulas_do_not_concatenate(rows):
    tables = [iotctl.derive_features(rows, [text]) for text in ("x=rate", "x=size")]
    with pytest.raises(iotctl.IotctlError, match="derived features"):
        iotctl.read_table(tables)


@pytest.mark.parametrize("preparation", ["split", "balance --as-published"])
@pytest.mark.parametrize("stage", ["train", "mi-select", "imagify", "label --binary | split"])
def test_prepared_table_without_its_recipe_is_refused(pipe, rows, preparation, stage):
    message = pipe(stage, pipe(preparation, rows).frame, code=1).stderr
    assert all(name in message for name in ("derive", "write_table", "import"))


def test_table_without_its_recipe_is_still_scored_and_imported(pipe, rows):
    frame = pipe("train --rounds 2", rows).frame
    assert pipe("evaluate --json", frame).json["protocol"] == "unknown"
    assert pipe("import | mi-select", frame).frame["split"].equals(frame["split"])
