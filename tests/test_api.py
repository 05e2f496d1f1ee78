"""The Python API: equal to the commands, and safe to import into another program."""

import os
import re
import subprocess
import sys
import warnings

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import iotctl
from iotctl.table.steps.registry import STEP_KINDS
from tests.conftest import DEMO, ROOT


def test_manual_example_gives_the_scores_of_the_equivalent_pipe(pipe, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "python.md").read_text()
    variables = {}
    exec(re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1], variables)

    expected = pipe(
        "extract examples/demo/train.pcap.zst | label --rules examples/demo/rules.csv"
        " | mi-select --top 24 | balance | train -m gbdt -m cnn-lstm | ensemble"
    )
    assert (tmp_path / "scored.parquet").read_bytes() == expected.stdout
    assert variables["macro_f1"] == pipe("evaluate --json", expected).json["macro_f1"]
    agreement = variables["predictions"]["prediction"] == expected.frame["prediction"]
    assert agreement.mean() >= 0.995


def test_later_functions_do_not_score_the_rows_again(rows, monkeypatch):
    from iotctl.models import scoring

    with_gaps = rows.with_columns(pl.when(pl.int_range(pl.len()) % 9 > 0).then(pl.col("rate")))
    table = iotctl.train_models(iotctl.impute_missing(with_gaps), "logistic")
    streamed, stored = table.to_polars(), table.to_polars()
    assert_frame_equal(stored, streamed, check_exact=True)
    monkeypatch.setattr(scoring, "to_matrix", lambda *_: pytest.fail("rows were scored again"))
    assert iotctl.evaluate_model(table).metrics["accuracy"] > 0.5
    assert_frame_equal(table.read(["score"]), streamed.select("score"), check_exact=True)


def test_import_loads_no_library_and_changes_no_environment():
    program = (
        "import os, sys; modules, environment = set(sys.modules), dict(os.environ); import iotctl;"
        "assert environment == os.environ; print(*set(sys.modules) - modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"iotctl"}


def test_training_and_inference_restore_global_state(rows, tmp_path):
    def get_state():
        return (
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_grad_enabled(),
            {name: value for name, value in os.environ.items() if "THREADS" in name},
            len(warnings.filters),
        )

    def train_and_predict(seed):
        table = iotctl.train_models(rows, ["mlp"], epochs=1, seed=seed)
        iotctl.export_model(table, tmp_path / "model.pt")
        iotctl.load_detector(tmp_path / "model.pt").predict(rows)

    train_and_predict(0)  # the libraries themselves add warning filters when they are imported
    torch.manual_seed(123)
    expected = get_state()
    train_and_predict(1)
    assert get_state() == expected


def test_written_table_keeps_its_recipe(rows, tmp_path):
    table = iotctl.select_features(rows, top=3)
    iotctl.write_table(table, tmp_path / "table.parquet")
    restored = iotctl.read_table(tmp_path / "table.parquet")
    assert restored.recipe.to_json() == table.recipe.to_json()
    assert_frame_equal(restored.to_polars(), table.to_polars())


def test_data_frame_gets_the_roles_of_a_foreign_file(pipe, rows):
    frame = rows.with_columns(src_port=pl.int_range(pl.len()) % 7, attack_type="label")
    table = iotctl.read_table(frame)
    assert table.features == pipe("split", frame).recipe["features"]
    assert not {"src_port", "attack_type"} & set(table.features)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("impute_missing", {"k": 0}, "-k is 0"),
        ("balance_classes", {"method": "over"}, "--method is 'over'"),
        ("select_features", {"seed": -1}, "--seed is -1"),
        ("split_rows", {"folds": 5}, "go together"),
    ],
)
def test_options_are_validated_before_the_input_is_read(name, options, message):
    with pytest.raises(iotctl.IotctlError, match=message):
        getattr(iotctl, name)(DEMO / "missing.parquet", **options)


def test_declared_replay_functions_exist():
    replays = [k.replay for k in STEP_KINDS.values() if hasattr(k.replay, "load_function")]
    assert replays
    assert all(callable(replay.load_function()) for replay in replays)
