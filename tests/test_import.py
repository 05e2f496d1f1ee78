"""`import`: dialects, compression, dtypes, roles and subsampling."""

import bz2
import gzip
import hashlib
import io
import lzma
import tarfile
import zipfile
from compression import zstd
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

import iotctl
from iotctl.datasets import csv_reader

CLEAN_CSV = "size,rate,service,label\n1200,0.5,http,benign\n7,,dns,scan\n31,1250.25,http,scan\n"


@pytest.fixture
def import_content(run, tmp_path):
    def run_import(content, *flags, code=0):
        (path := tmp_path / "data.csv").write_bytes(getattr(content, "encode", lambda: content)())
        return run("import", path, *flags, code=code)

    return run_import


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 100_000)


def get_context_reasons(result):
    return result.recipe["steps"][-1]["params"]["context"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", "\t").rstrip(),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", ";")
        .replace(".", ",")
        .replace("1200", "1.200")
        .replace("1250", "1.250"),
        CLEAN_CSV.replace("1200", '"1,200"').replace("1250.25", '"1,250.25"'),
        CLEAN_CSV.replace(",", " , ").replace("label", "Label"),
        CLEAN_CSV.replace("\n", "\n\n,,,\n"),
        CLEAN_CSV.replace("\n", ",\n"),
        CLEAN_CSV.replace("7,,", "size,rate,service,label\n0x7,Infinity,"),
        CLEAN_CSV.replace(",,", ",-,").replace("http,scan", '"http",SCAN'),
        "Flows of the lab, March\n\n" + CLEAN_CSV,
        CLEAN_CSV + "Total,1250.75,,\n",
        "Flows,,,\n,,,\n" + CLEAN_CSV,
        "@relation r\n@attribute size real\n@attribute 'rate' real\n@attribute service string\n"
        "@attribute label {benign,scan}\n@data\n1200,0.5,'http',benign\n% a comment\n"
        "7, ?, 'dns', scan\n31,1250.25,http,scan\n",
    ],
    ids=lambda content: repr(content[:40]),
)
def test_dialect_variants_give_the_same_table(import_content, content):
    expected = pl.read_csv(CLEAN_CSV.encode())
    frame = import_content(content).frame.with_columns(pl.col("label").str.to_lowercase())
    assert frame.schema == expected.schema
    assert frame.equals(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,label\n", "has no rows"),
        (CLEAN_CSV + "5,1.5\n", "line 5: 2 fields, but the table has 4"),
        (CLEAN_CSV + "5,1,5,http,scan\n", "line 5: 5 fields"),
        (CLEAN_CSV + '5,1,http,"scan\n6,1,http,scan\n', "line 5: a quote is not closed"),
        ('a,label\n"1,200",x\n', "--decimal comma"),
        (CLEAN_CSV.encode("utf-16"), "UTF-16"),
        (gzip.compress(CLEAN_CSV.encode())[:-12], "is truncated"),
        (b"\xd4\xc3\xb2\xa1" + bytes(20), "iotctl extract"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_invalid_input_error_names_the_cause(import_content, tmp_path, content, message):
    assert message in import_content(content, "-o", tmp_path / "out", code=1).stderr
    assert not (tmp_path / "out").exists()


def test_skipped_rows_are_counted(import_content):
    result = import_content(
        "Title\n" + CLEAN_CSV + "\n5,1.5\n" + CLEAN_CSV, "--skip-bad-rows", "--drop-duplicates"
    )
    assert result.frame.height == 3
    counts = "blank rows 1, repeated headers 1, rows of the wrong length 1, title lines 1"
    assert f"skipped: {counts}, duplicates 3" in result.stderr


def test_late_values_widen_the_dtype(import_content, small_blocks):
    lines = ["007,1,2,,scan"] * 90_000
    lines[40_000], lines[60_000] = "0.0,1.5,2,,scan", "x,1,2,,SCAN"
    lines[-1] = "0,1,2,dns,odd\n0,1,2,dns,Odd"
    frame = import_content(gzip.compress("\n".join(["a,b,c,d,label", *lines]).encode())).frame
    assert frame.dtypes == [pl.String, pl.Float64, pl.Int64, pl.String, pl.String]
    assert set(frame["a"]) == {"007", "0", "x"}
    assert frame["b"].sum() == 90_001.5
    assert frame["label"].n_unique() == 2


def test_quoted_newlines_are_parsed_across_blocks(import_content, small_blocks):
    frame = pl.DataFrame({"n": np.arange(12_000) % 7, "note": 'one,\n"two"\nthree', "label": "x"})
    assert import_content(frame.write_csv()).frame.equals(frame)


@pytest.mark.parametrize("quote_index", [0, 6_000, 11_999])
def test_quote_inside_an_unquoted_field_is_literal(import_content, small_blocks, quote_index):
    notes = ['5" disk' if index == quote_index else "none here" for index in range(12_000)]
    content = "n,note,label\n" + "".join(f"1,{note},scan\n" for note in notes)
    assert import_content(content).frame["note"].to_list() == notes


def test_directories_archives_and_jobs_give_the_same_table(run, tmp_path):
    (directory := tmp_path / "set").mkdir()
    (directory / "README.txt").write_text("Flows, as we saw them\nand more, too\n")
    (directory / "part10.csv").write_text("Rate,SIZE\n2.5,0.0\n")
    with zipfile.ZipFile(directory / "part2.zip", "w") as archive:
        archive.writestr("scan.tsv", "size\trate\n0\t1\n")
        archive.writestr("__MACOSX/._scan.tsv", b"\0\5")
    expected = run("import", directory, "--label-from-name").frame
    assert expected.drop("capture").rows() == [(0.0, 1.0, "scan"), (0.0, 2.5, "set")]
    parts = f"{directory}/parts/"
    for jobs in (2, 1):
        run("import", directory, "--label-from-name", "--jobs", jobs, "-o", parts)
        assert run("import", parts).frame.equals(expected)
    (directory / "parts" / "_recipe.parquet").unlink()
    assert "unfinished" in run("import", parts, code=1).stderr


def test_unreadable_archive_error_names_the_cause(import_content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", CLEAN_CSV)
    deflate64 = bytearray(buffer.getvalue())
    deflate64[deflate64.rfind(b"PK\1\2") + 10] = 9  # the method in the central directory
    assert "unzip the archive first" in import_content(deflate64, code=1).stderr
    tar = gzip.compress(tarfile.TarInfo("a.csv").tobuf())
    assert "is a tar archive" in import_content(tar, code=1).stderr


def test_files_with_different_columns_are_rejected(run, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN_CSV)
    (tmp_path / "b.csv").write_text("volts,amps,label\n1,2,x\n")
    assert "import them separately" in run("import", tmp_path, code=1).stderr


@pytest.fixture(scope="module")
def leaking_rows(rows):
    rng = np.random.default_rng(1)
    return rows.sort("label").with_columns(
        n=pl.int_range(pl.len()) + 1,
        peer=pl.Series([f"10.0.0.{i}" for i in rng.integers(9, size=rows.height)]),
        seen=1.7e9 + rng.random(rows.height) * 1e4,
        bad=(pl.col("label") != "benign").cast(pl.Int64),
        tool=pl.col("label") + pl.Series(rng.choice(["-a", "-b"], rows.height)),
        score=rng.random(rows.height),
        sport=rng.integers(9999, size=rows.height),
    )


@pytest.mark.parametrize("skips_import", [False, True])
def test_leaking_columns_become_context(run, import_content, rows, leaking_rows, skips_import):
    if skips_import:
        result = run("label", "--benign", "benign", stdin=leaking_rows)
    else:
        result = import_content(
            leaking_rows.rename({"label": "verdict"}).write_csv(), "--label", "Verdict"
        )
    assert result.recipe["features"] == rows.drop("label").columns
    assert result.frame["source_score"].to_list() == leaking_rows["score"].to_list()
    assert all(name in result.stderr for name in ("peer", "seen", "bad", "tool"))


def test_flags_override_roles(import_content, leaking_rows):
    flags = ["--feature", "sport", "--feature", "bad", "--context", "Noise"]
    features = set(import_content(leaking_rows.write_csv(), *flags).recipe["features"])
    assert features & {"src_port", "bad", "noise"} == {"src_port", "bad"}


def test_roles_ignore_the_labels_of_test_rows(run, leaking_rows):
    marked = leaking_rows.with_columns(split=pl.Series(["train", "test", "valid"] * 300))
    is_test = pl.col("split") == "test"
    changed = marked.with_columns(label=pl.when(is_test).then(pl.lit("scan")).otherwise("label"))
    for command in (["import"], ["label", "--binary"]):
        before, after = (run(*command, stdin=rows) for rows in (marked, changed))
        assert before.recipe["features"] == after.recipe["features"]
        assert after.frame["split"].equals(marked["split"])


def test_reimport_keeps_roles_and_drops_synthetic_rows(pipe, rows):
    reimported = pipe(
        "import --context noise | balance --as-published --method smote | import", rows
    )
    assert [step["kind"] for step in reimported.recipe["steps"]] == ["import", "import"]
    assert "noise" in get_context_reasons(reimported)
    assert reimported.frame.height <= rows.height and "synthetic rows" in reimported.stderr


@pytest.mark.parametrize(
    ("times", "first_date"),
    [
        (["2024-03-04T01:00:00+01:00", "2024-03-05 10:00"], (2024, 3, 4)),
        (["03/04/2024 00:00", "25/04/2024 00:00"], (2024, 4, 3)),
        (["03/04/2024 12:00 AM", "03/25/2024 1:00 PM"], (2024, 3, 4)),
        (["1709510400000", "1709510400500"], (2024, 3, 4)),
        (["03/04/2024 00:00", "03/05/2024 00:00"], None),
        (["2024-03-04", "soon"], None),
    ],
)
def test_timestamp_requires_unambiguous_times(import_content, times, first_date):
    frame = import_content("Timestamp,size\n" + "".join(f"{time},5\n" for time in times)).frame
    if first_date:
        assert frame["timestamp"][0] == datetime(*first_date, tzinfo=UTC)
    else:
        assert "timestamp" not in frame and frame["source_timestamp"].to_list() == times


def test_sample_keeps_proportions_and_rare_classes(run):
    labels = ["a"] * 6000 + ["b"] * 3000 + ["c"] * 40
    rows = pl.DataFrame({"x": np.random.default_rng(0).random(len(labels)), "label": labels})
    sample, same_seed, other_seed = (
        run("import", "--sample", 640, "--seed", seed, stdin=rows).frame for seed in (0, 0, 1)
    )
    assert dict(sample["label"].value_counts().rows()) == {"a": 400, "b": 200, "c": 40}
    assert sample.equals(same_seed) and not sample.equals(other_seed)


@pytest.mark.parametrize("name", ["^a.*$", "^^a$"])
def test_regex_like_column_name_is_literal(pipe, rows, name):
    prepared = pipe("import | impute-knn | balance", rows.rename({"size": name}))
    assert prepared.frame[name.lstrip("^")].null_count() == 0


@pytest.mark.parametrize("codec", [gzip, zstd, lzma, bz2], ids=["gz", "zst", "xz", "bz2"])
def test_compressed_files_and_stdin_are_read(run, tmp_path, codec):
    expected = pl.read_csv(CLEAN_CSV.encode())
    suffix = {gzip: "gz", zstd: "zst", lzma: "xz", bz2: "bz2"}[codec]
    compressed = codec.compress(CLEAN_CSV.encode())
    assert run("import", stdin=compressed).frame.equals(expected)
    parquet = run("import", stdin=expected).stdout
    assert run("import", stdin=codec.compress(parquet)).frame.equals(expected)
    (tmp_path / f"scan.csv.{suffix}").write_bytes(compressed)
    assert run("import", tmp_path, "--label-from-name").frame["label"].to_list() == ["scan"] * 3
    assert "is truncated" in run("import", stdin=compressed[:-12], code=1).stderr


def test_each_input_is_read_once(run, tmp_path):
    (directory := tmp_path / "2024").mkdir()
    (path := directory / "a.csv").write_text(CLEAN_CSV)
    (directory / "a.csv.gz").write_bytes(gzip.compress(CLEAN_CSV.encode()))
    (directory / "loop").symlink_to(tmp_path)
    (tmp_path / "latest").symlink_to("2024")
    (tmp_path / "link.csv").symlink_to(path)
    for paths in ([tmp_path], [path, tmp_path], [path, directory / ".." / "latest" / "a.csv"]):
        assert run("import", *paths).frame.equals(pl.read_csv(path))


def test_linked_directory_is_searched(run, tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.csv").write_text(CLEAN_CSV)
    (tmp_path / "data" / "more").symlink_to(tmp_path / "elsewhere")
    assert run("import", tmp_path / "data").frame.height == 6


def test_output_inside_the_input_directory_replaces_only_an_earlier_import(run, tmp_path):
    (raw := tmp_path / "a.csv").write_text(CLEAN_CSV)
    for _ in range(2):
        run("import", tmp_path, "-o", output := tmp_path / "all.parquet")
        assert pl.read_parquet(output).height == 3
    run("label", output, "--as", "scan", "-o", labelled := tmp_path / "b.parquet")
    for path in (raw, labelled):
        content = path.read_bytes()
        assert "would replace" in run("import", tmp_path, "-o", path, code=2).stderr
        assert path.read_bytes() == content


@pytest.mark.parametrize(("name", "flags"), [("allowed", "--feature allowed"), ("image", "")])
def test_reserved_column_name_does_not_break_detect(pipe, rows, tmp_path, name, flags):
    rows.rename({"rate": name}).write_csv(data := tmp_path / "data.csv")
    trained = pipe(f"import {data} {flags} | train --rounds 2")
    assert name not in trained.frame
    assert (f"source_{name}" in trained.recipe["features"]) == bool(flags)
    pipe(f"export -o {tmp_path}/model.pt", trained)
    detected = pipe(f"detect {tmp_path}/model.pt {data}").frame
    assert detected["prediction"].equals(trained.frame["prediction"])


def test_import_step_keeps_its_stored_keys(import_content):
    flags = ["--context", "rate", "--missing", "x", "--drop-duplicates", "--sample", 2, "--seed", 1]
    params = import_content(CLEAN_CSV, *flags).recipe["steps"][-1]["params"]
    assert list(params) == [
        *("dataset", "settings", "files", "inputs", "rows", "label", "kept_labels", "classes"),
        *("respelled", "context", "strays", "unread_time", "skipped", "passed_over"),
        *("drop_duplicates", "sample", "seed"),
    ]
    assert list(params["settings"].items()) == [
        *[("dataset", None), ("label", None), ("label_from_name", False), ("feature", [])],
        *[("context", ["rate"]), ("missing", ["x"]), ("decimal", None), ("skip_bad_rows", False)],
        *[("drop_duplicates", True), ("sample", 2)],
    ]


def test_api_equals_the_command(run, rows, tmp_path):
    rows.write_csv(path := tmp_path / "rows.csv")
    expected = run("import", path, "--context", "noise", "--sample", 100)
    table = iotctl.import_dataset(str(path), context="noise", sample=100)
    assert table.to_polars().drop("row_id").equals(expected.frame)
    assert table.recipe.to_json() == expected.recipe
    iotctl.import_dataset([path], context=["noise"], sample=100, output=tmp_path / "out.parquet")
    assert (tmp_path / "out.parquet").read_bytes() == expected.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": 0}, "--sample"),
        ({"jobs": 0}, "--jobs"),
        ({"seed": -1}, "--seed"),
        ({"decimal": ","}, "--decimal"),
        ({"label": "a", "label_from_name": True}, "not both"),
        ({"output": "data.csv"}, "would replace"),
    ],
)
def test_api_rejects_invalid_options(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text(CLEAN_CSV)
    with pytest.raises(iotctl.IotctlError, match=message):
        iotctl.import_dataset("data.csv", **options)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "shift_jis"])
def test_text_is_decoded_strictly(import_content, small_blocks, encoding):
    name = "攻撃" if encoding == "shift_jis" else "déni"
    content = ("size,label\n" + "1,benign\n" * 40_000 + f"2,{name}\n").encode(encoding)
    error = import_content(content, code=1).stderr
    assert f"line {1 if encoding == 'utf-16' else 40_002}:" in error and "--encoding" in error
    labels = import_content(content, "--encoding", encoding).frame["label"]
    assert labels.to_list() == ["benign"] * 40_000 + [name]


def test_wrong_encoding_is_rejected(import_content):
    assert "line 3" in import_content(b"a,b\n1,2\n3,\x81\n", "--encoding", "cp1252", code=1).stderr
    assert "--encoding is 'hex'" in import_content(CLEAN_CSV, "--encoding", "hex", code=2).stderr


@pytest.mark.parametrize(
    ("padding", "message"),
    [
        (b",", "line 5: the row has over 10,000 fields"),
        (b"\n", "blank or comment lines"),
        (b"1\n", "line 5"),
    ],
)
def test_decompression_bomb_is_rejected(import_content, padding, message):
    content = gzip.compress(CLEAN_CSV.encode() + padding * 5_000_000 + b"\n", 1)
    assert message in import_content(content, code=1).stderr


def test_packet_metadata_is_context_and_protocol_fields_are_features(run):
    random = np.random.default_rng(0)
    context = [
        *("frame.time_relative", "tcp.stream", "tcp.seq_raw", "tcp.checksum", "sIpId", "Dataset"),
        *("prt_src", "dpt", "last_seen", "scenario", "episode", "split_group", "sample_weight"),
    ]
    features = ["mqtt.msgtype", "icmp_type", "device_type", "location", "dns_label_count"]
    codes = random.integers(0, 4, 100)
    columns = {name: random.integers(0, 9, 100) for name in context} | dict.fromkeys(
        features, codes
    )
    rows = pl.DataFrame(columns | {"label": np.where(codes < 2, "benign", "flood")})
    assert run("import", stdin=rows).recipe["features"] == features


@pytest.mark.parametrize("arguments", [["import"], ["label", "--as", "x"]])
def test_unnamed_parquet_column_is_context(run, arguments):
    rows = pl.DataFrame({"a": [1, 2], "size": [5, 3]}).rename({"a": ""})
    result = run(*arguments, stdin=rows)
    assert (result.recipe["features"], result.frame["index"].to_list()) == (["size"], [1, 2])


def test_import_step_records_each_input(import_content):
    content = gzip.compress(CLEAN_CSV.encode())
    inputs = import_content(content).recipe["steps"][-1]["params"]["inputs"]
    assert inputs == [{"name": "data.csv", "sha256": hashlib.sha256(content).hexdigest()}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (b"bytes,1/s,\n" + b"1,2,dos\n" * 3, "line 2: the row has text in numeric columns"),
        (b"ms,-,-\n" + b"1,2,dos\n" * 3, "line 2: the row has text in numeric columns"),
        (b"1,2,dos\n" + (b"," * 5000 + b"\n") * 500, "but the table has 3 columns"),
    ],
    ids=["units", "one-unit", "extra-fields"],
)
def test_rows_that_are_not_data_are_rejected(run, rows, message):
    assert message in run("import", stdin=b"size,rate,label\n" + rows, code=1).stderr


def test_roles_follow_the_names_of_other_tools(run):
    context = ["NAT Source Port", "tp_dst", "Src Pt", "tcp_seq_num"]
    features = ["arp.opcode", "wlan.fc.type_subtype", "ip.ttl"]
    rows = pl.DataFrame(dict.fromkeys([*context, *features, "label"], [1, 2] * 20))
    assert run("import", stdin=rows).recipe["features"] == features
