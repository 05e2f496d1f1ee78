"""Property tests of the CSV reader, with Python's csv module as the reference writer."""

import csv
import io
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import iotctl
from iotctl.datasets import csv_reader
from iotctl.datasets.config_csv import read_config_csv

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=25)
HEADER = ["count", "rate", "note", "label"]
INTEGERS = st.none() | st.integers(-(2**62), 2**62)
FLOATS = st.none() | st.floats(allow_nan=False, allow_infinity=False)
# The outer letters prevent stripping, and parsing as a number or a null value.
TEXTS = st.text("ab 1,;|\t\"'\né#", max_size=6).map("x{}y".format)
ROWS = st.lists(
    st.tuples(INTEGERS, FLOATS, st.none() | TEXTS, st.sampled_from(["benign", "scan"])), max_size=30
).map(lambda rows: [(1, 0.5, "first", "benign"), *rows])
DIALECTS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_STRINGS]),
    }
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "data.csv"


def write_csv(path, rows, dialect, encoding="utf-8"):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    path.write_bytes(buffer.getvalue().encode(encoding))


@SEEDED
@given(ROWS, DIALECTS, ENCODINGS, st.sampled_from([40, 200, 1 << 20]))
@example([(1, 0.5, "x", "scan"), *[(2, 1.5, "x\ny" * 20, "scan")] * 2], {}, "utf-8", 40)
def test_import_returns_the_written_rows(path, rows, dialect, encoding, block_bytes):
    write_csv(path, [HEADER, *rows], dialect, encoding)
    with mock.patch.object(csv_reader, "BLOCK_BYTES", block_bytes):
        assert iotctl.import_dataset(path).read(HEADER).rows() == rows


@settings(SEEDED, max_examples=12)
@given(ROWS, DIALECTS, st.sampled_from([[7, 7], [7] * 5]), st.data())
def test_row_with_a_wrong_field_count_is_rejected_or_skipped(path, rows, dialect, bad_row, data):
    index = data.draw(st.integers(1, len(rows)))
    write_csv(path, [HEADER, *rows[:index], bad_row, *rows[index:]], dialect)
    line = index + 2 + sum((row[2] or "").count("\n") for row in rows[:index])
    with pytest.raises(iotctl.IotctlError, match=f"line {line}: {len(bad_row)} fields"):
        iotctl.import_dataset(path)
    assert iotctl.import_dataset(path, skip_bad_rows=True).read(HEADER).rows() == rows


@SEEDED
@given(
    st.lists(st.tuples(TEXTS, TEXTS).filter(lambda row: "\n" not in "".join(row))),
    DIALECTS,
    ENCODINGS,
)
def test_config_reader_returns_the_written_rows(path, rows, dialect, encoding):
    write_csv(path, [("From", "To"), *rows], dialect, encoding)
    expected = [(line, {"from": old, "to": new}) for line, (old, new) in enumerate(rows, 2)]
    assert read_config_csv(path, {"from": "from", "to": "to"}) == expected
