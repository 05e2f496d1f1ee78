"""Data-set profiles, on the published files where present and on synthetic files."""

import polars as pl
import pytest

from iotctl.capture.columns import FEATURES, FROM_CICFLOWMETER
from iotctl.datasets.profiles import detect_profile, load_profiles


def get_step_params(result):
    return result.recipe["steps"][-1]["params"]


@pytest.mark.parametrize(
    ("path", "dataset", "rows", "features", "classes"),
    [
        ("bot-iot/a", "bot-iot", 999, 10, 3),
        ("bot-iot/ground-truth-format", "bot-iot", 142, 19, 2),
        ("cic-bccc-nrc-2024", "cic-bccc-nrc-2024", 71, 77, 1),
        ("cic-ids2017/a", "cic-ids2017", 12_001, 76, 12),
        ("cic-ids2017/traffic-labelling", "cic-ids2017", 7267, 77, 4),
        ("ciciot2023/a/CICIoT2023_sample.csv.gz", "ciciot2023", 19_252, 39, 10),
        ("cse-cic-ids2018", "cse-cic-ids2018", 8877, 77, 5),
        ("edge-iiotset", "edge-iiotset", 2230, 39, 2),
        ("iot-23", "iot-23", 3661, 14, 2),
        ("iotid20", "iotid20", 6252, 25, 2),
        ("kdd99", "kdd99", 494_021, 41, 23),
        ("nsl-kdd/KDDTest+.arff.gz", "nsl-kdd", 22_544, 41, 2),
        ("nsl-kdd/KDDTest+.csv.gz", "nsl-kdd", 22_543, 41, 38),
        ("rt-iot2022", "rt-iot2022", 123_117, 81, 12),
        ("ton-iot", "ton-iot", 211_043, 33, 10),
        ("wustl-ehms-2020", "wustl-ehms", 16_318, 36, 3),
    ],
)
def test_published_files_match_their_profile(
    run, public_data, path, dataset, rows, features, classes
):
    result = run("import", public_data / "tables" / path)
    names, frame = result.recipe["features"], result.frame
    assert (get_step_params(result)["dataset"], frame.height, len(names)) == (
        dataset,
        rows,
        features,
    )
    assert frame["label"].n_unique() == classes
    if load_profiles()[dataset].is_cicflowmeter:
        assert set(names) <= {column.name for column in FEATURES}
    if load_profiles()[dataset].groups and dataset != "iotid20" and "arff" not in path:
        assert run("label", "--group", "category", stdin=result).frame.height == rows


def test_numbered_file_names_give_one_class(run, public_data):
    directory = public_data / "tables/ciciot2023/a/per-class-unlabelled"
    frame = run("import", directory, "--label-from-name").frame
    assert frame["label"].n_unique() == 12
    assert (frame["label"] == "Mirai-udpplain").sum() == 15_090
    assert frame["Rate"].is_finite().all() and frame["Rate"].has_nulls()


def test_ton_iot_gets_the_same_roles_without_import(run, public_data):
    rows = pl.read_parquet(public_data / "tables/ton-iot/train_test_network.parquet").gather_every(
        40
    )
    direct, imported = run("label", "--drop", "mitm", stdin=rows), run("import", stdin=rows)
    assert direct.recipe["features"] == imported.recipe["features"]
    assert direct.frame["label"].n_unique() == 9


def test_cic_ids2017_quirks_are_handled(run):
    header = (
        " Destination Port, Timestamp, Flow Duration, Total Fwd Packets,Flow Bytes/s,"
        " Fwd Header Length, Fwd Header Length, act_data_pkt_fwd, Label\r\n"
    )
    rows = "80,6/7/2017 1:05,3,2,Infinity,40,40,1,Web Attack \u2013 XSS\r\n,,,,,,,,\r\n"
    rows += "53,6/7/2017 9:00,4,1,2.5,8,8,0,BENIGN\r\n"
    result = run("import", stdin=(header + rows).encode("cp1252"))
    assert result.frame["label"].to_list() == ["Web Attack - XSS", "BENIGN"]
    assert result.frame["payload_bytes_per_s"].to_list() == [None, 2.5]
    assert "fwd_header_bytes_2" in get_step_params(result)["context"]
    assert "timestamp" not in result.frame


def test_cicflowmeter_columns_get_the_names_of_extract(run):
    names = [name for name in FROM_CICFLOWMETER if name != "Timestamp"]
    text = ",".join(names) + ",Timestamp\n" + "1," * len(names) + "07/09/2023 01:50:33 PM\n"
    frame = run("import", stdin=text.encode()).frame
    assert set(frame.columns) == set(FROM_CICFLOWMETER.values())
    assert str(frame["timestamp"][0]) == "2023-09-07 13:50:33+00:00"


@pytest.mark.parametrize("transform_name", [str, str.upper, lambda name: name.replace(" ", "_")])
def test_iat_of_the_46_feature_release_is_context(run, transform_name):
    names = [name for name in load_profiles()["ciciot2023-46"].columns[:-1] if name != "Drate"]
    rows = pl.DataFrame({transform_name(name): [0.5, 2.0] for name in names})
    rows = rows.with_columns(Attack_Class=pl.Series(["BenignTraffic", "XSS"])).with_row_index("")
    result = run("import", stdin=rows.write_csv().encode())
    assert result.recipe["features"] == [name for name in names if name != "IAT"]
    assert result.frame["label"].to_list() == ["BenignTraffic", "XSS"]


@pytest.mark.parametrize(
    ("prefix", "suffix", "dataset"),
    [("", "normal,21", "nsl-kdd"), ("7,", "normal,21", "nsl-kdd"), ("", "normal.", "kdd99")],
)
def test_headerless_kdd_is_detected_by_row_pattern(run, prefix, suffix, dataset):
    result = run("import", stdin=f"{prefix}0,tcp,http,SF,{'1,' * 37}{suffix}\n".encode() * 2)
    assert (get_step_params(result)["dataset"], len(result.recipe["features"])) == (dataset, 41)
    assert result.frame["label"].to_list() == ["normal"] * 2


def test_zeek_log_is_imported(run):
    fields = "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto duration history"
    rows = [f"#fields {fields}", '1.7e9 C1 ::1 5 ::2 53 udp - "D', "#close 2024"]
    result = run("import", stdin="\n".join(rows).replace(" ", "\t").encode())
    assert result.recipe["features"] == ["proto", "duration", "history"]
    assert result.frame.row(0)[2:] == ("::1", 5, "::2", 53, "udp", None, '"D')


def test_help_names_every_profile(run):
    words = "".join(run("import", "--help").stdout.decode().split())
    assert all(name in words for name in load_profiles())


def build_csv(header, **columns):
    """Return two rows of ones under `header`, with `columns` replaced or added."""
    return pl.DataFrame(dict.fromkeys(header, (1, 1)) | columns).write_csv().encode()


@pytest.mark.parametrize(
    ("dataset", "columns", "feature_count"),
    [
        ("ciciomt2024", {"label": ["Benign_test", "TCP_IP-DoS-SYN2_train"]}, 44),
        ("cic-iot-diad-2024-packets", {"label": ["BenignTraffic", "XSS"]}, 120),
        ("mqttset", {"target": ["legitimate", "slowite"]}, 29),
        ("n-baiot", {"label": ["benign_traffic", "mirai.udp"]}, 115),
        ("netflow-v2", {"Label": [0, 1], "Attack": ["Benign", "xss"]}, 38),
        ("unsw-nb15", {"label": [0, 1], "attack_cat": ["Normal", "Worms"]}, 40),
        ("wustl-ehms", {"Label": [0, 1], "Attack Category": ["normal", "Spoofing"]}, 36),
        ("wustl-iiot", {"Target": [0, 1], "Traffic": ["normal", "CommInj"]}, 38),
        ("x-iiotid", {"class2": ["Normal", "RDOS"]}, 59),
    ],
)
def test_profile_gives_named_classes_and_the_benign_one(pipe, dataset, columns, feature_count):
    result = pipe("import", build_csv(load_profiles()[dataset].columns, **columns))
    assert get_step_params(result)["dataset"] == dataset
    assert len(result.recipe["features"]) == feature_count
    assert pipe("label --binary", result).frame["label"].to_list() == ["benign", "attack"]


@pytest.mark.parametrize(
    ("header", "columns", "dataset"),
    [
        ("cse-cic-ids2018", {"Label": ["No Label"] * 2}, "cicflowmeter"),
        ("cic-ids2017", {"Label": ["BENIGN", "beacon"]}, "cicflowmeter"),
        ("cic-ids2017", {"Label": ["BENIGN", "Syn"], "Inbound": [0, 1]}, "cic-ddos2019"),
        ("mqttset", {"target": ["idle", "replay"]}, "tshark"),
        ("netflow-v2", {"Attack": ["Benign", "DoS"], "SRC_TO_DST_IAT_MIN": [1, 2]}, "netflow-v3"),
        ("src_ip dst_ip src_port dst_port proto service duration src_bytes type", {}, None),
        ("ts uid id.orig_h id.orig_p id.resp_h id.resp_p name notice", {}, None),
        ("dur proto sport dport state sbytes dbytes sttl dttl sload", {}, None),
        ("date time temperature humidity label", {"type": ["indoor", "outdoor"]}, None),
    ],
)
def test_similar_file_does_not_get_a_data_set_name(run, header, columns, dataset):
    names = load_profiles()[header].columns if header in load_profiles() else header.split()
    assert get_step_params(run("import", stdin=build_csv(names, **columns)))["dataset"] == dataset


def test_headerless_cicflowmeter_file_gets_the_usual_names(run):
    values = ",".join(map(str, range(76)))
    row = f"a-b,10.0.0.1,4000,10.0.0.2,22,6,07/09/2023 01:50:33 PM,{values},NeedManualLabel\n"
    frame = run("import", stdin=row.encode() * 2).frame
    names = ["dst_port", "protocol", "duration_us", "fwd_packets", "idle_min_us", "label"]
    assert frame.select(names).rows() == [(22, 6, 0, 1, 75, None)] * 2


def test_blank_class_of_raw_unsw_nb15_is_normal(run):
    row = f"10.0.0.1,-,10.0.0.2,0x50,tcp,FIN,{'1,' * 22}1421927414,1421927415,{'2,' * 17}"
    result = run("import", stdin=f"{row},0\n{row} Backdoors ,1\n".encode())
    assert result.frame.select("label", "dst_port").rows() == [("Normal", 80), ("Backdoor", 80)]
    assert len(result.recipe["features"]) == 39


def test_ton_iot_telemetry_joins_date_and_time(run):
    text = "date,time,door_state,sphone_signal,label,type\n31-Mar-19, 12:36:52 ,open, true ,1,xss\n"
    result = run("import", stdin=text.encode())
    assert result.recipe["features"] == ["door_state", "sphone_signal"]
    assert (str(result.frame["timestamp"][0]), result.frame["label"][0]) == (
        "2019-03-31 12:36:52+00:00",
        "xss",
    )


def test_tshark_ports_of_tcp_and_udp_are_one_column(run):
    text = "frame.len,ip.src,tcp.dstport,udp.dstport\n60,10.0.0.1,22,\n70,10.0.0.1,,53\n"
    result = run("import", stdin=text.encode())
    assert (result.recipe["features"], result.frame["dst_port"].to_list()) == (
        ["frame.len"],
        [22, 53],
    )


def test_nfdump_summary_is_skipped(run):
    text = (
        "ts,td,sa,da,sp,dp,pr,ipkt,ibyt\n"
        "2024-03-25 12:00:00,0.5,10.0.0.1,10.0.0.2,4000,22,TCP,3,180\n"
        "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n1,180,3,2880,6,60\n"
    )
    result = run("import", stdin=text.encode())
    assert result.recipe["features"] == ["td", "proto", "ipkt", "ibyt"]
    assert result.frame.select("src_ip", "dst_port").rows() == [("10.0.0.1", 22)]


@pytest.mark.parametrize(
    ("header", "dataset"),
    [
        ("firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows", "nfdump"),
        ("proto,service,duration,src_bytes,dst_bytes,src_pkts,missed_bytes,dns_query", None),
        ("duration,protocol_type,service,flag,src_bytes,dst_bytes,land,urgent,label", None),
        ("stime,flgs,proto,saddr,sport,dir,daddr,dport,pkts,bytes,state", None),
        ("Header_Length,Protocol Type,Rate,syn_count,ack_count,IAT,Min,Max,label", None),
    ],
)
def test_profile_requires_a_signature_column(header, dataset):
    assert detect_profile(header.split(","), (), None).name == dataset
