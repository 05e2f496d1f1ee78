"""The papers' Makefile rebuilds what a changed variable affects, and its pipes are valid."""

import json
import os
import subprocess

import pytest

from tests.conftest import ROOT, make_rows, run_shell
from tests.fork_server import start_fork_server

MAKEFILE = ROOT / "examples" / "papers" / "Makefile"
# It logs its output files, and creates them.
FAKE_IOTCTL = """#!/bin/bash
while (($#)); do
  if [[ $1 == -o || $1 == --report ]]; then touch "$2"; basename "$2" >> log; fi
  shift
done
"""


@pytest.fixture
def run_make(tmp_path):
    """Return a function that runs make with a fake iotctl, and returns the rebuilt files."""
    (tmp_path / "iotctl").write_text(FAKE_IOTCTL)
    (tmp_path / "iotctl").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def run_with_variables(**changes):
        variables = {"DATA": "a.csv", "PAPERS": "fog-cnn-lstm", "PROTOCOLS": "paper"} | changes
        (tmp_path / "log").write_text("")
        command = ["make", "-sf", MAKEFILE, *(f"{name}={v}" for name, v in variables.items())]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        return {name.removesuffix(".parquet") for name in (tmp_path / "log").read_text().split()}

    return run_with_variables


def test_changed_variable_rebuilds_what_depends_on_it(run_make):
    reports, runs = {"comparison.md", "comparison.html"}, {"fog-cnn-lstm.paper.0", "gbdt.tuned.0"}
    assert run_make() == {"data", *runs, *reports}
    assert run_make() == set()
    assert run_make(DATA="b.csv") == {"data", *runs, *reports}
    assert run_make() == {"data", *runs, *reports}
    assert run_make(SEED="0,1") == {"fog-cnn-lstm.paper.1", "gbdt.tuned.1", *reports}
    assert run_make(SEED="1") == {"fog-cnn-lstm.paper.1", "gbdt.tuned.1", *reports}
    abcnn = {"abcnn-2.paper.1", "gbdt-2.tuned.1"}
    assert run_make(SEED="1", PAPERS="abcnn", FOLDS="2") == {*abcnn, *reports}
    assert run_make(SEED="1") == reports


def test_meta_learner_is_binary_on_three_attacks(tmp_path):
    rows = make_rows(400)
    rows[list(range(2, 30)), "label"] = "worm"
    rows.write_csv(tmp_path / "rows.csv")
    variables = "DATA=rows.csv TRAIN='--epochs 1' PROTOCOLS=published"
    with start_fork_server(tmp_path):
        run_shell(f"PATH={tmp_path}:$PATH make -sf {MAKEFILE} meta-learner {variables}", tmp_path)
    runs = json.loads((tmp_path / "results" / "meta-learner.json").read_text())["runs"]
    assert (runs[0]["leaked"], runs[0]["scored_as"]) == (True, "attack against benign")
    assert set(runs[0]["alarm_rates"]) == {"benign", "flood", "scan", "worm"}
