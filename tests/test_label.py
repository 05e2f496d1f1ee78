"""`label`: rules, class remapping, and the columns that it preserves."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import iotctl
from iotctl.prepare.rules import NO_RULE, read_rules

NOON = datetime(2024, 3, 25, 12, tzinfo=UTC)
FLOWS = pl.DataFrame(
    [
        (NOON, "lab/a.pcap", "10.0.0.1", 5000, "10.0.1.2", 22, 6),
        (NOON + timedelta(hours=2), "lab/a.pcap", "10.0.1.2", 22, "10.0.0.1", 5000, 6),
        (NOON + timedelta(days=1), "home/a.pcap", "10.0.0.1", 22, "10.0.1.2", 5000, 17),
        (NOON + timedelta(days=2), "home/b.pcap", "fe80::1", 0, "2001:db8::7", 0, 58),
        (None, "a.d/c.pcap", None, 0, "10.9.9.9", 0, 2054),
    ],
    schema=["timestamp", "capture", "src_ip", "src_port", "dst_ip", "dst_port", "protocol"],
    orient="row",
)


@pytest.fixture
def write_config(tmp_path):
    def write_file(text):
        (path := tmp_path / "config.csv").write_bytes(text.encode())
        return path

    return write_file


@pytest.mark.parametrize(
    ("rules", "matched"),
    [
        ("label,src_ip,dst_port\nx,10.0.0.1,22", [0, 1]),
        ("label,dst_ip\nx,10.0.0.0/24", [0, 1, 2]),
        ("label,src_ip\nx,0.0.0.0/0", [0, 1, 2, 4]),
        ("label,src_ip\nx,::/0", [3]),
        ("label,src_ip\nx,2001:DB8:0::/32", [3]),
        ("label,src_port,protocol\nx,1024-65535,UDP", [2]),
        ("label,protocol\nx,arp", [4]),
        ("label,capture\nx,a.*", [0, 1, 2]),
        ("label,capture\nx,home/*", [2, 3]),
        ("label,capture\nx,ome/a.pcap", []),
        ("label,src_ip,end\nx,10.0.0.11,2024-03-24", []),
        ("label,src_ip,direction\nx,10.0.0.1,Forward", [0, 2]),
        ("label,start,end\nx,2024-03-25T13:00:00+01:00,2024-03-25 14:00", [0, 1]),
        ("label,end\nx,2024-03-26", [0, 1, 2]),
        ("label,start\nx,25/03/2024 1:00 PM", [1, 2, 3]),
        ('label,start\nx,"Mar 26, 2024 12:00"', [2, 3]),
        ("label,start\nx,1711368001", [1, 2, 3]),
        ("\ufeffMy rules;;\r\n\r\nLabel;Dst Port;Note\r\n;;\r\n x ;22.0;ssh\r\n", [0, 1, 2]),
        ("label\tprotocol\rx\t17\r", [2]),
    ],
)
def test_rule_matches_the_expected_flows(run, write_config, rules, matched):
    labels = run("label", "--rules", write_config(rules), stdin=FLOWS).frame["label"]
    assert labels.to_list() == ["x" if row in matched else "benign" for row in range(5)]


def test_first_rule_has_priority_and_unmatched_rule_is_reported(run, write_config):
    result = run("label", "--rules", write_config("label,protocol\na,tcp\nc,6\nc,"), stdin=FLOWS)
    assert result.frame["label"].to_list() == ["a", "a", "c", "c", "c"]
    assert "no row matched the rule on line 3" in result.stderr


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("label,dst_prot\nx,22", "unknown column 'dst_prot'"),
        ("label,src_ip\nx,10.0.0.300", "line 2: src_ip is '10.0.0.300'"),
        ("label,dst_port\nx,80,443", "'443' has no column name"),
        ("label,dst_port\n,80", "line 2: the rule has no label"),
        ("label,start\nx,03/04/2024 10:00", "may be day-first or month-first"),
        ("label,start,end\nx,2024-03-25,2024-03-24", "ends before it starts"),
        ("label,src_mac\nx,02:00:00:00:01", "line 2: src_mac is"),
        ("label,protocol,direction\nx,6,in", "write forward or both"),
        ("label,src_ip\nx,10.0.0.11", "line 2: no row gets the class x"),
        ("label,src_ip,end\nx,10.0.0.11,2024-03-25", "--allow-unmatched"),
        ("label,protocol\na,tcp\nb,6", "line 3: no row gets the class b"),
        ("label,protocol\n", "has no rules"),
        ("label,protocol\na,-6", "protocol is '-6'"),
        ("label,dst_port\nx,80\nEnd of the rules", "line 3: 'End of the rules' is the only field"),
        ("x,22", "has no header"),
        ("PK\x03\x04" + " " * 26 + "[Content_Types].xml", "is a spreadsheet; save it as CSV"),
    ],
)
def test_invalid_rule_file_is_rejected(run, write_config, rules, message):
    assert message in run("label", "--rules", write_config(rules), stdin=FLOWS, code=1).stderr


def test_renamed_benign_classes_stay_benign(pipe, rows, write_config):
    map_path = write_config("From;To\nSCAN;probe\nrare;quiet\n")
    mapped = pipe(f"label --benign rare | label --map {map_path}", rows)
    assert set(mapped.frame["label"]) == {"benign", "flood", "probe", "quiet"}
    assert mapped.recipe["benign"] == ["benign", "quiet"]
    binary = pipe("label --binary", mapped).frame["label"]
    assert (binary == "benign").to_list() == rows["label"].is_in(["benign", "rare"]).to_list()


def test_ambiguous_benign_class_is_rejected(pipe, rows, write_config):
    map_path = write_config("from,to\nbenign,other\nscan,other\n")
    assert "both benign and attack" in pipe(f"label --map {map_path}", rows, code=1).stderr
    unknown = rows.with_columns(pl.col("label").replace("benign", "idle"))
    assert "--benign CLASS" in pipe("label --binary", unknown, code=1).stderr
    assert "no such class" in pipe("label --drop scna", rows, code=1).stderr


def test_drop_keeps_split_twin_and_row_id(pipe, rows):
    split = pipe("split", pl.concat([rows, rows]))
    assert split.frame["twin"].any()
    kept = pipe("label --drop Scan", split).frame
    assert kept.equals(split.frame.filter(pl.col("label") != "scan"))


def test_relabelling_that_invalidates_a_learned_step_is_rejected(pipe, rows):
    assert "before balance" in pipe("balance | label --binary", rows, code=1).stderr
    scored = pipe("train --rounds 3", rows)
    assert "before train" in pipe("label --benign scan", scored, code=1).stderr
    prediction_columns = ["prediction", "score"]
    assert (
        pipe("label --binary", scored)
        .frame[prediction_columns]
        .equals(scored.frame[prediction_columns])
    )


def test_profile_groupings_remap_classes(pipe):
    names = ["BenignTraffic", "DDOS-ICMP_FLOOD", "DoS-SYN_Flood", "VulnerabilityScan", "XSS"]
    rows = pl.DataFrame({"rate": [1.5] * 5, "label": names})
    categories = pipe("label --group category", rows).frame["label"].to_list()
    assert categories == ["Benign", "DDoS", "DoS", "Recon", "Web"]
    fog_groups = pipe("label --group fog", rows)
    assert fog_groups.frame["label"].to_list() == categories[:4]
    assert "dropped 1 rows of XSS" in fog_groups.stderr
    assert "no group for" in pipe("label --group nsl-kdd:category", rows, code=1).stderr


def test_label_step_keeps_its_stored_keys(run, write_config):
    rules = write_config("label,protocol\nx,tcp\ny,udp")
    result = run("label", "--rules", rules, "--drop", "y", "--binary", stdin=FLOWS)
    params = result.recipe["steps"][-1]["params"]
    expected = {
        "rules": [{"line": 2, "label": "x", "rows": 2}, {"line": 3, "label": "y", "rows": 1}],
        "unmatched": 2,
        "settings": {"group": None, "drop": ["y"], "benign": [], "binary": True},
        "map": {},
        "renamed": {"x": "attack"},
        "dropped": {"y": 1},
        "classes": {"attack": 2, "benign": 2},
        "unlabelled": 0,
    }
    assert repr(params) == repr(expected)  # the step id depends on the order of the keys


def test_api_equals_the_command(run):
    expected, table = (
        run("label", "--as", "scan", stdin=FLOWS),
        iotctl.label_rows(FLOWS, name="scan"),
    )
    assert table.to_polars().equals(expected.frame)
    assert table.recipe.to_json() == expected.recipe
    assert expected.recipe["steps"][-1]["params"]["as"] == "scan"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to do"),
        ({"name": " "}, "--as is empty"),
        ({"rules": ""}, "--rules is an empty string"),
        ({"name": "scan", "rules": "rules.csv"}, "not both"),
    ],
)
def test_api_rejects_invalid_options(options, message):
    with pytest.raises(iotctl.IotctlError, match=message):
        iotctl.label_rows(FLOWS, **options)


@pytest.mark.parametrize(
    ("end", "matched_count"),
    [
        ("2024-03-25 00:00:00.0", 1),
        ("2024-03-25 00:00:00", 2),
        ("2024-03-25T01:00+01:00", 3),
        ("2024-03-25", 4),
        ("25.03.2024", 4),
        ("1711324800", 1),
        ("1711324800.5", 2),
    ],
)
def test_written_end_covers_its_last_unit_and_a_number_is_exact(
    run, write_config, end, matched_count
):
    times = [NOON.replace(hour=0) + timedelta(seconds=s) for s in (0, 0.4, 59.9, 60, 86_400)]
    flows = pl.DataFrame({"timestamp": times, "size": 1})
    labels = run("label", "--rules", write_config(f"label,end\nx,{end}"), stdin=flows).frame[
        "label"
    ]
    assert (labels == "x").sum() == matched_count


TUNNELLED_FLOWS = pl.DataFrame(
    [
        ("1.2.3.4", "5.6.7.8", "10.0.0.1", "10.0.0.2", "02:00:00:00:00:0a", None, 17, "flood"),
        ("10.0.0.1", "10.0.0.2", None, None, "02:00:00:00:00:0a", None, 6, "scan"),
        ("10.0.0.2", "10.0.0.1", None, None, None, "02:00:00:00:00:0a", 6, "scan"),
    ],
    schema=[
        *("src_ip", "dst_ip", "outer_src_ip", "outer_dst_ip"),
        *("src_mac", "dst_mac", "protocol", "prediction"),
    ],
    orient="row",
)


@pytest.mark.parametrize(
    ("rules", "matched"),
    [
        ("src_ip,dst_ip\n10.0.0.1,10.0.0.2", [0, 1]),
        ("src_ip,dst_ip\n10.0.0.1,5.6.7.8", []),
        ("src_ip,protocol\n10.0.0.1,gre", [0]),
        ("outer_dst_ip\n10.0.0.2", [0]),
        ("src_mac\n02-00-00-00-00-0A", [0, 1]),
        ("src_mac,direction\n0200.0000.000a,both", [0, 1, 2]),
        ("label\nScan", [1, 2]),
        ("label,src_ip\nscan,10.0.0.1", [1]),
    ],
)
def test_allow_rule_matches_from_the_source(write_config, rules, matched):
    indices = read_rules(write_config(rules), labelled=False).find_first_match(TUNNELLED_FLOWS)
    assert [row for row, index in enumerate(indices) if index != NO_RULE] == matched


@pytest.mark.parametrize("rule", ["*,any,,", ",0.0.0.0/0,,", ",,0-65535,", ",,,both"])
def test_allow_rule_without_a_condition_is_rejected(write_config, rule):
    with pytest.raises(iotctl.IotctlError, match="line 2: the rule allows every flow"):
        read_rules(write_config(f"label,src_ip,dst_port,direction\n{rule}"), labelled=False)


def test_unmatched_class_is_accepted_on_request_or_after_filter_tcp(run, pipe, write_config):
    path = write_config("label,protocol\nx,gre")
    assert set(pipe(f"label --rules {path} --allow-unmatched", FLOWS).frame["label"]) == {"benign"}
    assert pipe(f"filter-tcp | label --rules {path}", FLOWS).frame.height == 2


def test_unmatched_rows_keep_their_label(run, write_config):
    flows = FLOWS.with_columns(label=pl.Series(["DoS", "BENIGN", "BENIGN", None, "DoS"]))
    result = run("label", "--rules", write_config("label,protocol\ndos,udp"), stdin=flows)
    assert result.frame["label"].to_list() == ["DoS", "BENIGN", "DoS", "BENIGN", "DoS"]
    assert result.recipe["benign"] == ["BENIGN"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_rules_are_decoded_strictly(run, tmp_path, encoding):
    (path := tmp_path / "rules.csv").write_text("label,protocol\ndéni,tcp\n", encoding)
    assert "--encoding" in run("label", "--rules", path, stdin=FLOWS, code=1).stderr
    result = run("label", "--rules", path, "--encoding", encoding, stdin=FLOWS)
    assert result.frame["label"][0] == "déni"


def test_binary_requires_a_benign_row(pipe):
    error = pipe("label --as scan | label --binary", FLOWS, code=1).stderr
    assert "none of the classes is known to be benign" in error


def test_class_map_matches_either_unicode_normal_form(run, write_config):
    flows = FLOWS.with_columns(label=pl.lit("d\u00e9ni"))
    result = run("label", "--map", write_config("from,to\nde\u0301ni,dos"), stdin=flows)
    assert set(result.frame["label"]) == {"dos"}
