"""Fixtures shared by every test: a way to run commands, and data."""

import io
import json
import os
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from iotctl.cli import main
from iotctl.workers import limit_thread_spinning

limit_thread_spinning()

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "examples" / "demo"
IOTCTL = str(Path(sys.executable).with_name("iotctl"))


@dataclass
class Result:
    code: int
    stdout: bytes
    stderr: str

    @property
    def frame(self):
        return pl.read_parquet(io.BytesIO(self.stdout))

    @property
    def recipe(self):
        return json.loads(pq.read_metadata(io.BytesIO(self.stdout)).metadata[b"iotctl.recipe"])

    @property
    def json(self):
        return json.loads(self.stdout)


def to_bytes(data):
    """Return `data`, which is a frame, a result or bytes, as bytes."""
    if isinstance(data, pl.DataFrame):
        data.write_parquet(buffer := io.BytesIO())
        return buffer.getvalue()
    return data.stdout if isinstance(data, Result) else data


def run_command(*arguments, stdin=b"", code=0):
    """Run one command in this process. `stdin` is bytes, a frame or an earlier result."""
    source = io.TextIOWrapper(io.BufferedReader(io.BytesIO(to_bytes(stdin))))
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with mock.patch("sys.stdin", source), redirect_stdout(stdout), redirect_stderr(stderr):
        status = main.run_command_line([str(argument) for argument in arguments])
    assert status == code, stderr.getvalue()
    assert ": unexpected " not in stderr.getvalue()
    return Result(status, stdout.buffer.getvalue(), stderr.getvalue())


def run_pipe(line, stdin=b"", code=0):
    """Run "split | train -m mlp"; `code` is expected of the last stage."""
    *stages, last = line.split(" | ")
    for stage in stages:
        stdin = run_command(*shlex.split(stage), stdin=stdin)
    return run_command(*shlex.split(last), stdin=stdin, code=code)


def run_shell(script, working_directory):
    """Run `script` with real processes and pipes in `working_directory`; it must succeed."""
    path = f"{Path(IOTCTL).parent}:{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=working_directory,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr.decode()


def rewrite_rows(result, change):
    """Return the table of `result` with `change` applied to its rows, under the same recipe."""
    footer = pq.read_metadata(io.BytesIO(result.stdout)).metadata
    rows = change(result.frame).to_arrow().replace_schema_metadata(footer)
    pq.write_table(rows, buffer := io.BytesIO())
    return buffer.getvalue()


def make_rows(row_count=900, seed=0):
    """Return `row_count` labelled rows with text, nulls, noise, a constant and a rare class."""
    rng = np.random.default_rng(seed)
    class_codes = rng.choice(3, row_count, p=[0.6, 0.25, 0.15])
    rate = np.exp(rng.normal(class_codes * 3.0, 0.7))
    size = rng.normal(np.array([400, 60, 200])[class_codes], 40).round()
    typical_service = np.array(["mqtt", "none", "http"])[class_codes]
    return pl.DataFrame(
        {
            "protocol": rng.choice([6, 17], row_count, p=[0.9, 0.1]),
            "rate": rate,
            "size": pl.Series(
                np.where(rng.random(row_count) < 0.05, np.nan, size), nan_to_null=True
            ),
            "service": np.where(rng.random(row_count) < 0.7, typical_service, "dns"),
            "packets": rng.poisson(np.array([9, 2, 4])[class_codes]),
            "noise": rng.normal(size=row_count),
            "constant": np.ones(row_count),
            "label": ["rare", "rare", *np.array(["benign", "flood", "scan"])[class_codes[2:]]],
        }
    )


@pytest.fixture(scope="session")
def run():
    return run_command


@pytest.fixture(scope="session")
def pipe():
    return run_pipe


@pytest.fixture(scope="session")
def rows():
    return make_rows()


@pytest.fixture(scope="session")
def public_data():
    data_directory = ROOT.parent / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return data_directory
