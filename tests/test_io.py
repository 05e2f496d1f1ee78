"""File discovery, decompression, the overwrite guard, atomic writes and the standard streams."""

import io
import os
import stat
import subprocess
import sys
from compression import bz2, gzip, lzma, zstd
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import iotctl
from iotctl.io.atomic import write_atomic
from iotctl.io.compression import CorruptInputError, TruncatedInputError, open_decompressed
from iotctl.io.discovery import find_files
from iotctl.io.formats import FileFormat, detect_format
from iotctl.io.streams import STDIN, install_streams
from tests.conftest import DEMO, IOTCTL, ROOT, to_bytes

CAPTURE = zstd.decompress((DEMO / "detect.pcap.zst").read_bytes())[:20_000]
MODEL = min((ROOT / "tests" / "formats" / "v1").glob("*.onnx"))
every_codec = pytest.mark.parametrize("codec", [gzip, zstd, lzma, bz2], ids=lambda m: m.__name__)


@pytest.fixture
def directory(rows, tmp_path, monkeypatch):
    """Change to a directory that contains a table, a capture, a model and label rules."""
    monkeypatch.chdir(tmp_path)
    rows.write_parquet("t.parquet")
    Path("link.parquet").symlink_to("t.parquet")
    Path("x.pcap").write_bytes(CAPTURE)
    Path("x.pcap.xz").write_bytes(lzma.compress(CAPTURE))
    MODEL.copy("m.onnx")
    (DEMO / "rules.csv").copy("rules.csv")
    return tmp_path


def list_names(root, *paths):
    return [str(file.path.relative_to(root)) for file in find_files(paths or [root])]


def run_shell(script):
    """Run `script` with sh, in which `$0` is the iotctl program."""
    return subprocess.run(["sh", "-c", script, IOTCTL], capture_output=True, text=True)


def test_discovery_follows_links_and_lists_each_file_once(tmp_path):
    for name in ("in/2024/p10", "in/2024/p2", "in/.hidden/p", "in/.p", "in/z", "out/p", "other"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    root = tmp_path / "in"
    links = {"1-latest": "2024", "parent": "..", "self": "self", "broken": "no", "out": "../out"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    (tmp_path / "out" / "back").symlink_to("../in")
    (root / "zz").hardlink_to(root / "z")
    assert list_names(root) == ["2024/p2", "2024/p10", "out/p", "z"]
    assert list_names(root, root / "z", root, root / "2024") == [
        "z",
        "2024/p2",
        "2024/p10",
        "out/p",
    ]


def test_discovery_raises_or_reports_a_missing_path(tmp_path):
    with pytest.raises(FileNotFoundError):
        find_files([tmp_path / "missing"])
    errors = []
    assert find_files([tmp_path / "missing"], on_error=errors.append) == []
    assert [error.filename for error in errors] == [str(tmp_path / "missing")]


@pytest.mark.parametrize(
    ("plain", "compressed", "expected"),
    [
        (CAPTURE, gzip.compress(CAPTURE), ["x"]),
        (CAPTURE, gzip.compress(CAPTURE)[:900], ["x"]),
        (CAPTURE[:900], gzip.compress(CAPTURE), ["x.gz"]),
        (CAPTURE + b"1", gzip.compress(CAPTURE + b"2"), ["x", "x.gz"]),
    ],
    ids=["equal", "being compressed", "being decompressed", "different"],
)
def test_discovery_drops_a_compressed_copy_by_content(tmp_path, plain, compressed, expected):
    (tmp_path / "x").write_bytes(plain)
    (tmp_path / "x.gz").write_bytes(compressed)
    assert list_names(tmp_path) == expected


@every_codec
def test_live_pipe_is_decoded_without_waiting_for_more_input(codec):
    reader, writer = os.pipe()

    def read_capture():
        assert detect_format(STDIN) == FileFormat.CAPTURE
        with open_decompressed(STDIN) as stream:
            return stream.read(len(CAPTURE))

    with (
        os.fdopen(reader, "rb") as stdin,
        install_streams(stdin, io.BytesIO()),
        ThreadPoolExecutor(1) as pool,
        os.fdopen(writer, "wb", buffering=0) as sink,
    ):
        compressed = codec.compress(CAPTURE)
        sink.write(compressed[:1])
        stdin.peek()  # buffers one byte, which is too few to identify the codec
        sink.write(compressed[1:])
        assert pool.submit(read_capture).result(timeout=20) == CAPTURE


@every_codec
def test_truncation_and_corruption_are_distinguished(codec, tmp_path):
    compressed, path = codec.compress(CAPTURE), tmp_path / "x"
    for content, error in [
        (compressed[:-9], TruncatedInputError),
        (compressed[:6] + b"\xff" * 100, CorruptInputError),
    ]:
        path.write_bytes(content)
        with pytest.raises(error, match=str(path)), open_decompressed(path) as stream:
            stream.read()


@every_codec
def test_compressed_table_equals_uncompressed_table(run, rows, codec, tmp_path):
    (path := tmp_path / "table").write_bytes(codec.compress(to_bytes(rows)))
    expected = run("split", stdin=rows).stdout
    assert run("split", path).stdout == run("split", stdin=path.read_bytes()).stdout == expected


def test_inspect_reads_a_model_from_stdin(run):
    expected = run("inspect", "--json", MODEL).json
    assert run("inspect", "--json", stdin=MODEL.read_bytes()).json == expected


def test_table_with_several_names_is_read_once(run, rows, directory):
    Path("t.parquet.gz").write_bytes(gzip.compress(Path("t.parquet").read_bytes()))
    names = ["t.parquet", "./t.parquet", "link.parquet", directory / "t.parquet", "t.parquet.gz"]
    assert_frame_equal(run("split", *names).frame, run("split", stdin=rows).frame)


@pytest.mark.parametrize(
    "line",
    [
        "split ''",
        "split t.parquet -o ''",
        "split t.parquet --test=",
        "label t.parquet --rules ''",
        "evaluate t.parquet --report ''",
        "detect m.onnx ''",
        "detect m.onnx x.pcap --state ''",
        "extract x.pcap ''",
        "import ''",
        "inspect ''",
    ],
)
def test_empty_path_is_a_usage_error(pipe, directory, line):
    assert "empty string" in pipe(line, code=2).stderr


@pytest.mark.parametrize(
    "line",
    [
        "detect m.onnx x.pcap -o m.onnx",
        "detect m.onnx x.pcap --metrics x.pcap",
        "detect m.onnx x.pcap -o new --metrics ./new",
        "calibrate m.onnx x.pcap --fpr 0.1 -o m.onnx",
        "profile-edge m.onnx t.parquet --report t.parquet",
        "evaluate t.parquet -o new.parquet --report new.parquet",
        "label t.parquet --as x -o x.pcap",
        "label t.parquet --as x -o x.pcap.xz",
        "label t.parquet --rules rules.csv -o rules.csv",
        "split t.parquet -o link.parquet",
        "export t.parquet -o t.parquet",
    ],
)
def test_output_never_replaces_an_input_capture_or_other_output(pipe, directory, line):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert "name another file" in pipe(line, code=2).stderr
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_output_never_replaces_a_part_of_a_table(pipe, directory):
    pipe("split t.parquet -o parts/")
    assert "name another file" in pipe("split parts -o parts/_recipe.parquet", code=2).stderr


def test_write_is_synced_before_and_after_the_rename(tmp_path, monkeypatch):
    target, syncs = tmp_path / "model", []

    def record_sync(descriptor):
        status = os.fstat(descriptor)
        content = "directory" if stat.S_ISDIR(status.st_mode) else status.st_size
        syncs.append((content, target.exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    write_atomic(target, b"12345")
    assert syncs == [(5, False), ("directory", True)]


def test_version_and_dev_stdout_append_to_a_redirected_file(directory):
    run_shell('"$0" --version > log; "$0" split t.parquet --format csv -o /dev/stdout >> log')
    version, table = Path("log").read_bytes().split(b"\n", 1)
    assert version.decode() == f"iotctl {iotctl.__version__}"
    assert pl.read_csv(table).height == pl.read_parquet("t.parquet").height


def test_closed_streams_fail_only_when_they_are_used(directory):
    assert run_shell('"$0" split t.parquet -o out <&- >&- 2>&-').returncode == 0
    assert "split" in pl.read_parquet("out").columns
    failed = run_shell('"$0" split -q t.parquet >&-')
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "closed" in failed.stderr


def test_api_rejects_standard_streams_and_empty_paths(rows):
    for path, message in [("-", "command line"), ("", "empty string")]:
        with pytest.raises(iotctl.IotctlError, match=message):
            iotctl.read_table(path)
        with pytest.raises(iotctl.IotctlError, match=message):
            iotctl.write_table(rows, path)


def test_import_does_not_change_the_environment():
    script = (
        "import os; os.environ.pop('GOMP_SPINCOUNT', None); before = dict(os.environ); "
        "import iotctl, iotctl.workers; assert dict(os.environ) == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
