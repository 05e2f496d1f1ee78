"""`import` of JSON lines: Zeek's logs, Suricata's flow records, and other records."""

import gzip
import json

import pytest

import iotctl
from iotctl.datasets import json_reader
from iotctl.datasets.load import read_dataset

CONNECTION = {
    "ts": 1700000000.25,
    "uid": "C1",
    "id.orig_h": "10.0.0.1",
    "id.orig_p": 4000,
    "id.resp_h": "10.0.0.2",
    "id.resp_p": 53,
    "proto": "udp",
    "conn_state": "S0",
}


def encode_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def test_zeek_logs_may_omit_unset_fields(run, tmp_path, monkeypatch):
    monkeypatch.setattr(json_reader, "BLOCK_BYTES", 10)
    answered = CONNECTION | {"service": "dns", "duration": 0.5, "tunnel_parents": ["C0"]}
    (tmp_path / "a.log.gz").write_bytes(gzip.compress(encode_lines(CONNECTION, answered)))
    (tmp_path / "b.json").write_bytes(encode_lines(CONNECTION, CONNECTION))
    (tmp_path / "metadata.json").write_text('{"version": 1}\n')
    result = run("import", tmp_path)
    assert result.recipe["features"] == ["proto", "conn_state", "service", "duration"]
    assert result.frame["duration"].to_list() == [None, 0.5, None, None]
    assert result.frame.select("src_ip", "dst_port").row(0) == ("10.0.0.1", 53)
    assert result.frame["timestamp"][0].timestamp() == 1700000000.25


def test_only_optional_fields_are_added_for_a_model(tmp_path):
    complete = CONNECTION | {"duration": 0.5, "local_orig": True, "orig_pkts": 1}
    (tmp_path / "train.log").write_bytes(encode_lines(complete))
    (tmp_path / "new.log").write_bytes(encode_lines(CONNECTION))
    table = iotctl.import_dataset(tmp_path / "train.log")
    assert table.to_polars()["local_orig"].to_list() == ["T"]  # as in a tab-separated log
    columns = read_dataset([tmp_path / "new.log"], table.recipe).schema
    assert [name for name in table.features if name not in columns] == ["orig_pkts"]


def test_only_flow_events_of_eve_are_read(run):
    common = {"timestamp": "2024-03-25T12:05:00.0+0100", "flow_id": 7, "event_type": "flow"}
    counts = {"pkts_toserver": 3, "start": "2024-03-25T12:00:00.0+0100", "alerted": False}
    flow = common | {"src_ip": "10.0.0.1", "dest_port": 22, "proto": "TCP", "flow": counts}
    result = run(
        "import",
        stdin=encode_lines(
            flow | {"event_type": "alert", "alert": {"severity": 1}},
            flow | {"tcp": {"tcp_flags": "12", "syn": True}},
            flow | {"tcp": {"tcp_flags": "1e"}},
        ),
    )
    assert result.frame.select(result.recipe["features"]).rows() == [
        ("TCP", 3, 0x12, 1),
        ("TCP", 3, 0x1E, 0),
    ]
    assert str(result.frame["timestamp"][0]) == "2024-03-25 11:00:00+00:00"
    assert "events other than flows 1" in result.stderr


@pytest.mark.parametrize("line", [b'{"size": 2, "ra', b"[1]", b'{"size": NaN}'])
def test_invalid_line_is_named_or_skipped(run, line):
    content = b'{"size": 1, "rate": 2}\r\n\r\n' + line + b'\n{"size": "3", "rate": 0.5}'
    assert "line 3: expected one JSON object" in run("import", stdin=content, code=1).stderr
    assert run("import", "--skip-bad-rows", stdin=content).frame.rows() == [(1, 2.0), (3, 0.5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_lines(*({f"key{index}": 1} for index in range(3000))), "distinct keys"),
        (b'# A comment\n{"a": 1, "b": 2}\n', "line 1: expected one JSON object"),
        (b'{"a":' + b"[" * 100_000, "objects and arrays"),
        (b'{"a": 1}\n{"a": "\xe9"}\n', "line 2: the text is not UTF-8"),
        (encode_lines({"flow_id": 1, "event_type": "alert"}), "has no flow events"),
        (encode_lines({"a": {"b": 1}}, {"a": [1, {}]}), "do not fit one table"),
    ],
    ids=["keys", "comment", "depth", "encoding", "events", "types"],
)
def test_unusable_file_is_rejected(run, content, message):
    assert message in run("import", stdin=content, code=1).stderr
