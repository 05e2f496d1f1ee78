"""Table files: corruption, oversized text, CSV of any dtype, and concurrent writers."""

import io
from datetime import timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import iotctl
from iotctl.table.output import lock_directory


def test_flipped_bit_never_changes_a_value_or_a_weight(pipe, rows, tmp_path):
    trained = pipe("train --rounds 3", rows)
    expected_arrays = None
    for offset in [None, *np.random.default_rng(0).integers(len(trained.stdout), size=80)]:
        content = bytearray(trained.stdout)
        if offset is not None:
            content[offset] ^= 1 << offset % 8
        (path := tmp_path / "table.parquet").write_bytes(content)
        try:
            table = iotctl.read_table(path)
            frame = table.to_polars()
        except iotctl.IotctlError:
            assert offset is not None
            continue
        expected_arrays = expected_arrays or table.recipe.pack_arrays()
        assert frame.equals(trained.frame)
        assert table.recipe.to_json() == trained.recipe
        assert table.recipe.pack_arrays() == expected_arrays


def test_dictionary_that_expands_to_gigabytes_is_refused(pipe):
    text = pa.DictionaryArray.from_arrays(np.zeros(60_000, np.int32), ["x" * 100_000])
    table = pa.table({"note": text, "label": ["a", "b"] * 30_000})
    pq.write_table(table, buffer := io.BytesIO(), compression="zstd", store_schema=False)
    assert len(buffer.getvalue()) < 10_000
    for command in ("split", "import"):
        assert "remove the column note" in pipe(command, buffer.getvalue(), code=1).stderr


def test_nested_and_duration_columns_are_written_as_csv(pipe):
    source = pl.DataFrame(
        {"x": [1], "wait": [timedelta(seconds=90)], "point": [{"a": 1}], "tags": [["=a", "b"]]}
    )
    written = pl.read_csv(pipe("label --as a --format csv", source).stdout)
    assert written.select("wait", "point", "tags").row(0) == ("PT1M30S", '{"a": 1}', '["=a", "b"]')


def test_second_writer_of_a_directory_is_refused(pipe, rows, tmp_path):
    with lock_directory(tmp_path / "parts"):
        assert "another command" in pipe(f"split -o {tmp_path}/parts/", rows, code=1).stderr
    pipe(f"split -o {tmp_path}/parts/", rows)
    assert iotctl.read_table(tmp_path / "parts").row_count == rows.height


def test_nul_in_a_class_name_is_an_error_that_shows_it(pipe, rows):
    source = rows.with_columns(pl.col("label").replace("scan", "sc\0an"))
    assert "sc\\x00an" in pipe("train --rounds 1", source, code=1).stderr
