"""The tutorial's Makefile and its Python program write the same LaTeX table."""

import re
import runpy
import sys

import polars as pl

from iotctl.models.registry import MODELS
from tests.conftest import ROOT, make_rows, run_shell
from tests.fork_server import start_fork_server
from tests.test_docs import find_examples
from tests.weights import prepare_weights

PAGE = ROOT / "docs" / "tutorial.md"
SYSTEMS = ("gated", "cnn-lstm", "abcnn", "attention-cnn-lstm", "tl-cbam-el", "meta-learner")


def read_table_rows(path):
    """Return the rows of the LaTeX tables in `path`, without the last column: the time."""
    return re.findall(r"^(.*)&.*\\\\", path.read_text(), re.M)


def test_make_and_python_write_the_same_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = make_rows(150)
    rows[list(range(20)), "label"] = "password"
    label = pl.col("label").replace({"flood": "ddos", "scan": "scanning"})
    rows.with_columns(label).write_csv("train_test_network.csv")
    # MobileNet gets random weights, so nothing is downloaded.
    page = tmp_path / "tutorial.md"
    page.write_text(PAGE.read_text().replace("efficientnet", "mobilenet"))
    network, program = find_examples(page, "python")
    (tmp_path / "network.py").write_text(network)
    (tmp_path / "Makefile").write_text(*find_examples(page, "make"))
    prepare_weights("mobilenet", tmp_path)

    with start_fork_server(tmp_path):
        run_shell(f"PATH={tmp_path}:$PATH make SEEDS=0 TRAIN='--epochs 1 --weights .'", tmp_path)
    expected = read_table_rows(tmp_path / "comparison.tex")
    assert set(SYSTEMS) <= {row.split()[0] for row in expected}

    (tmp_path / "comparison.tex").unlink()
    program = program.replace("[0, 1, 2]", "[0]").replace("{}", "dict(epochs=1, weights='.')")
    (tmp_path / "compare.py").write_text(program)
    monkeypatch.syspath_prepend(tmp_path)
    runpy.run_path("compare.py")
    del MODELS["gated"], sys.modules["network"]
    assert read_table_rows(tmp_path / "comparison.tex") == expected
