"""The contract that all stages share, checked in the same way for each."""

import io
import json
import signal
import subprocess
import sys
from functools import cache

import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import iotctl
from iotctl.cli.main import COMMANDS
from tests.conftest import DEMO, IOTCTL, rewrite_rows, to_bytes

# Each stage's arguments, and whether it needs a trained table.
STAGES = {
    "import": ("import --label label", False),
    "label": ("label --binary", False),
    "filter-tcp": ("filter-tcp", False),
    "split": ("split", False),
    "audit": ("audit", False),
    "impute-knn": ("impute-knn", False),
    "mi-select": ("mi-select --top 3", False),
    "balance": ("balance", False),
    "imagify": ("imagify", False),
    "train": ("train -m gbdt -m cnn-lstm --epochs 1", False),
    "ensemble": ("ensemble --method stack --meta logistic", True),
    "explain": ("explain --top 2", True),
    "evaluate": ("evaluate", True),
    "export": ("export", True),
}
LEAK_FREE_PIPELINE = (
    "impute-knn | mi-select --top 4 | balance | imagify | "
    "train -m cnn-lstm -m autoencoder -m gbdt --epochs 1 --lr 0.1,0.01 --fpr 0.05 | "
    "ensemble --best 2 --meta logistic"
)
every_stage = pytest.mark.parametrize("stage", STAGES)


@pytest.fixture(scope="module")
def inputs(pipe, rows):
    trained = pipe("train -m logistic -m gbdt", rows)
    return {
        name: to_bytes(trained if needs_model else rows)
        for name, (_, needs_model) in STAGES.items()
    }


@pytest.fixture(scope="module")
def run_piped(run, inputs):
    """Return a cached function that runs a stage from stdin to stdout."""
    return cache(lambda stage: run(*STAGES[stage][0].split(), stdin=inputs[stage]))


@every_stage
def test_quiet_file_run_is_silent_and_equals_piped_run(run, run_piped, inputs, stage, tmp_path):
    (source := tmp_path / "in put é.parquet").write_bytes(inputs[stage])
    piped = run_piped(stage)
    assert run(*STAGES[stage][0].split(), source, "-q", "-o", tmp_path / "out").stderr == ""
    written = (tmp_path / "out").read_bytes()
    if stage == "export":  # TorchScript's class names depend on earlier traces in the process
        manifests = [tmp_path / "out", tmp_path / "piped"]
        manifests[1].write_bytes(piped.stdout)
        assert len({run("inspect", "--json", path).stdout for path in manifests}) == 1
    elif stage == "import":  # the recipe names its files
        assert_frame_equal(piped.frame, pl.read_parquet(written))
    else:
        assert piped.stdout == written


@every_stage
@pytest.mark.parametrize("defect", ["empty", "truncated", "not Parquet"])
def test_bad_input_gives_one_line_and_no_output(run, inputs, stage, defect, tmp_path):
    bad = {"empty": b"", "truncated": inputs[stage][:-40], "not Parquet": bytes(range(256))}[defect]
    failed = run(*STAGES[stage][0].split(), "-o", tmp_path / "out", stdin=bad, code=1)
    assert failed.stderr.startswith(f"iotctl {stage}: ")
    assert failed.stderr.count("\n") == 1
    assert not failed.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", [name for name in STAGES if name != "export"])
def test_directory_of_parts_equals_file(run, run_piped, inputs, stage, tmp_path):
    arguments = STAGES[stage][0].split()
    run(*arguments, "-o", f"{tmp_path}/parts/", stdin=inputs[stage])
    expected = run("inspect", "--json", stdin=run_piped(stage))
    assert run("inspect", "--json", tmp_path / "parts").json == expected.json
    (tmp_path / "parts" / "_recipe.parquet").unlink()
    assert "unfinished" in run("inspect", tmp_path / "parts", code=1).stderr


def change_test_rows(**changes):
    is_test = pl.col("split") == "test"
    return lambda frame: frame.with_columns(
        pl.when(is_test).then(change).otherwise(name).alias(name)
        for name, change in changes.items()
    )


def read_footer(result):
    return pq.read_metadata(io.BytesIO(result.stdout)).metadata


def test_fitting_ignores_test_rows(pipe, rows):
    split = pipe("split", rows)
    original = pipe(LEAK_FREE_PIPELINE, split)

    relabelled = pipe(
        LEAK_FREE_PIPELINE, rewrite_rows(split, change_test_rows(label=pl.lit("unheard-of")))
    )
    assert_frame_equal(relabelled.frame.drop("label"), original.frame.drop("label"))

    scrambled = change_test_rows(rate=pl.col("rate") * -1e6, size=None, service=pl.lit("new"))
    perturbed = pipe(LEAK_FREE_PIPELINE, rewrite_rows(split, scrambled))
    assert not perturbed.frame["score"].equals(original.frame["score"])
    assert read_footer(perturbed) == read_footer(original) == read_footer(relabelled)


def test_detect_reproduces_the_predictions_of_the_full_pipeline(run, pipe, tmp_path):
    capture = DEMO / "train.pcap.zst"
    evaluated = pipe(
        f"extract '{capture}' | label --rules '{DEMO}/rules.csv' | filter-tcp | impute-knn | "
        "mi-select --top 24 | balance | train -m cnn-lstm -m gbdt --epochs 2 | ensemble | evaluate"
    )
    run("export", "-o", tmp_path / "model.pt", stdin=evaluated)
    key = ["timestamp", "src_ip", "src_port", "dst_ip", "dst_port"]
    scored = evaluated.frame.filter(split="test")
    detected = run("detect", tmp_path / "model.pt", capture).frame
    both = scored.join(detected, on=key, suffix="_detected")
    assert both.height == scored.height > 100
    assert (both["prediction"] == both["prediction_detected"]).all()
    assert (both["score"] - both["score_detected"]).abs().max() < 0.02
    assert (detected["prediction"].is_null() == (detected["protocol"] != 6)).all()


def test_help_imports_no_heavy_library():
    script = f"""
import sys
from iotctl.cli.main import run_command_line
for name in {COMMANDS}:
    assert run_command_line([name, "--help"]) == 0
assert run_command_line(["--help"]) == 0
heavy = {{"torch", "sklearn", "polars", "numba", "numpy", "pyarrow"}}
sys.exit(sorted(heavy & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_sigpipe_and_sigint_exit_silently(rows, tmp_path):
    rows.write_parquet(tmp_path / "rows.parquet")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([IOTCTL, "split", "-q", tmp_path / "rows.parquet"], **pipes) as stage:
        stage.stdout.close()
        assert (stage.wait(), stage.stderr.read()) == (128 + signal.SIGPIPE, b"")
    with subprocess.Popen([IOTCTL, "split", "-o", tmp_path / "out"], **pipes) as stage:
        stage.stdin.write(b"PAR1" + bytes(1 << 21))  # returns once the stage is reading
        stage.send_signal(signal.SIGINT)
        assert (stage.communicate()[1], stage.returncode) == (b"", 128 + signal.SIGINT)
    assert not (tmp_path / "out").exists()


def test_failure_keeps_existing_output(run, rows, tmp_path):
    (target := tmp_path / "out.parquet").write_bytes(b"earlier")
    run("train", "-o", target, stdin=rows.drop("label"), code=1)
    assert target.read_bytes() == b"earlier"
    assert "does not exist" in run("split", "-o", tmp_path / "no" / "x", stdin=rows, code=1).stderr


def test_newer_recipe_version_is_rejected(run, pipe, rows):
    split = pipe("split", rows)
    table = pq.read_table(io.BytesIO(split.stdout))
    newer = {"iotctl.recipe": json.dumps(split.recipe | {"version": 99})}
    pq.write_table(table.replace_schema_metadata(newer), buffer := io.BytesIO())
    assert "version 99" in run("inspect", stdin=buffer.getvalue(), code=1).stderr


def test_concatenation_requires_equal_features_and_no_learned_step(run, rows, tmp_path):
    paths = {name: tmp_path / name for name in ("a", "b", "narrow", "learned")}
    rows[:500].write_parquet(paths["a"])
    rows[500:].write_parquet(paths["b"])
    rows.drop("noise").write_parquet(paths["narrow"])
    run("impute-knn", paths["a"], "-o", paths["learned"])
    joined = run("split", paths["a"], paths["b"]).frame
    assert_frame_equal(joined.select(rows.columns), rows)
    assert joined["row_id"].n_unique() == rows.height
    assert "noise" in run("split", paths["a"], paths["narrow"], code=1).stderr
    assert "impute-knn" in run("train", paths["a"], paths["learned"], code=1).stderr


def test_csv_escapes_formulas(run, rows):
    text = ["=1+1", "@x", "-2+cmd", "-", "-3.5"]
    written = run("split", "--format", "csv", stdin=rows[:5].with_columns(service=pl.Series(text)))
    values = pl.read_csv(written.stdout)["service"].to_list()
    assert values == ["'=1+1", "'@x", "'-2+cmd", "-", "-3.5"]


@pytest.mark.parametrize("command", ["split", "import"])
@pytest.mark.parametrize("flags", [["--flow-timeout", "30"], ["--no-tunnels"]])
def test_meter_settings_are_compared_across_all_tables(run, command, flags, tmp_path):
    foreign, default, other = (tmp_path / name for name in ("foreign", "default", "other"))
    run("extract", DEMO / "detect.pcap.zst", "-o", default)
    run("extract", DEMO / "detect.pcap.zst", *flags, "-o", other)
    pl.read_parquet(default).write_parquet(foreign)
    assert flags[0] in run(command, foreign, default, other, code=1).stderr


@pytest.mark.parametrize("name", ["allowed", "image"])
def test_reserved_name_is_never_a_feature(run, rows, name):
    for command in ("import", "split"):
        result = run(command, stdin=rows.rename({"rate": name}))
        assert name not in result.recipe["features"]
        assert result.frame[f"source_{name}"].to_list() == rows["rate"].to_list()


def test_table_repr_shows_size_and_steps(rows):
    expected = "<iotctl.Table: 900 rows, 9 columns, 7 features; steps: import>"
    assert repr(iotctl.read_table(rows)) == expected
