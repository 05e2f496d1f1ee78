"""`import`: classes from file names, from sibling columns and from concatenated tables."""

import polars as pl
import pytest

import iotctl


def write_files(directory, names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"size,rate\n{index},0.5\n")


@pytest.mark.parametrize(
    "classes",
    [
        {"Benign_train.pcap.csv": "Benign", "DDoS-ICMP12_test.pcap.csv": "DDoS-ICMP"},
        {"XSS.pcap_Flow.csv": "XSS", "XSS (2).csv": "XSS", "test-XSS-part-3.csv": "XSS"},
        {
            "1.mirai.udp.csv": "mirai.udp",
            "ipv6.csv": "ipv6",
            "C2.csv": "C2",
            "latest.csv": "latest",
        },
        {"scan/part-00000.csv": "scan", "flood/bro/conn.log": "flood"},
        {"scan/part-00000-363d1ba3-8ab5-4f96-bc25-4d5862db7cb9-c000.csv": "scan", "dos.csv": "dos"},
        {"scan/conn.10:00:00-11:00:00.log": "scan", "scan_20240325T101600Z.csv": "scan"},
        {"scan.pcap1.csv": "scan", "scan_flows_2.csv": "scan", "scan_features_3.csv": "scan"},
        {"benign/camera/monday.csv": "benign", "attacks/scan/scan.csv": "scan"},
        {"doorbell_benign.csv": "doorbell_benign", "hydra_normal.csv": "hydra_normal"},
        {"day1/scan.csv": "scan", "day2/scan.csv": "scan"},
        {"benign/camera.csv": "benign", "attacks/scan.csv": "scan"},
        {
            "bell/benign_traffic.csv": "benign_traffic",
            "plug/benign_traffic.csv": "benign_traffic",
            "bell/mirai/udp.csv": "mirai/udp",
            "plug/mirai/udp.csv": "mirai/udp",
            "bell/gafgyt/udp.csv": "gafgyt/udp",
            "bell/gafgyt/junk.csv": "gafgyt/junk",
        },
    ],
)
def test_class_is_derived_from_the_path(run, tmp_path, monkeypatch, classes):
    write_files(tmp_path, classes)
    monkeypatch.chdir(tmp_path)
    result = run("import", *classes, "--label-from-name")
    assert dict(result.frame.select("capture", "label").rows()) == classes
    assert set(result.recipe["benign"]) == {c for c in classes.values() if "enign" in c}


@pytest.mark.parametrize("pattern", ["{split}/{name}.csv", "{name}_{split}.pcap.csv"])
def test_split_in_the_paths_is_kept_through_training(pipe, rows, tmp_path, pattern):
    for (name, is_test), part in rows.group_by("label", pl.int_range(pl.len()) % 3 == 0):
        path = tmp_path / pattern.format(name=name, split="test" if is_test else "train")
        path.parent.mkdir(exist_ok=True)
        part.drop("label").write_csv(path)
    frame = pipe(f"import {tmp_path} --label-from-name | train -m gbdt --rounds 3").frame
    assert set(frame["split"]) == {"train", "valid", "test"}
    assert set(frame["label"]) == set(rows["label"])
    test_rows = frame.filter(split="test")
    assert test_rows.height == rows.height // 3
    assert (test_rows["prediction"] == test_rows["label"]).mean() > 0.7


@pytest.mark.parametrize(
    ("class_column", "flag_column", "flags"),
    [
        ("Attack Type", "Label", [0, 1, 1, 0]),
        ("Traffic", "Target", [0.0, 1.0, 1.0, 0.0]),
        ("label", "is_benign", [True, False, False, True]),
    ],
)
@pytest.mark.parametrize("is_imported", [True, False])
def test_named_column_wins_over_its_flag(run, class_column, flag_column, flags, is_imported):
    classes = ["idle", "dos", "scan", None]
    rows = pl.DataFrame({"size": [1, 5, 3, 9], flag_column: flags, class_column: classes})
    if is_imported:
        result = run("import", stdin=rows.write_csv().encode())
    else:
        result = run("label", "--drop", "scan", stdin=rows)
    assert result.frame["label"].to_list() == ["idle", "dos", *["scan"] * is_imported, "idle"]
    assert (result.recipe["features"], result.recipe["benign"]) == (["size"], ["idle"])


def test_column_that_does_not_determine_the_flag_is_a_feature(run):
    result = run("import", stdin=b"size,type,label\n1,plug,0\n2,plug,1\n3,camera,1\n")
    assert result.frame["label"].to_list() == ["0", "1", "1"]
    assert result.recipe["features"] == ["size", "type"]


@pytest.mark.parametrize("common_flag", [0, 1])
def test_feature_is_not_the_label_in_an_imbalanced_table(common_flag):
    flags = [1 - common_flag] * 2 + [common_flag] * 398
    rows = pl.DataFrame({"type": ["plug", "camera"] * 200, "label": flags})
    assert iotctl.read_table(rows).features == ["type"]


@pytest.mark.parametrize(
    ("column", "flags"),
    [("flow_label", [0, 0, 0]), ("attack_dos", [0, 1, 0]), ("attack_success", [0, 1, 0])],
)
def test_other_flag_does_not_make_an_attack_benign(column, flags):
    rows = pl.DataFrame({column: flags, "label": ["normal", "dos", "scan"]})
    assert iotctl.read_table(rows).recipe.benign == ("normal",)


def test_benign_classes_are_recognized_by_a_word():
    benign = ["normal_night", "plug-benign"]
    rows = pl.DataFrame({"size": 1, "label": [*benign, "non-benign", "benign+scan", "abnormal"]})
    assert sorted(iotctl.read_table(rows).recipe.benign) == benign


def test_map_merges_into_a_case_variant(run, tmp_path):
    (tmp_path / "map.csv").write_text("from,to\nsyn,dos\n")
    rows = pl.DataFrame({"size": 1, "label": ["syn", "DoS"]})
    result = run("label", "--map", tmp_path / "map.csv", stdin=rows)
    assert result.frame["label"].to_list() == ["DoS", "DoS"]


def test_placeholder_is_not_a_class(run):
    text = b"size,label\n1,No Label\n2,NeedManualLabel\n3,NA\n4,NULL\n"
    assert run("import", stdin=text).frame["label"].to_list() == [None, None, None, "NULL"]


def test_concatenation_merges_case_variants():
    frames = [pl.DataFrame({"size": 1, "label": names}) for names in (["dos"], ["DoS", "DoS"])]
    assert iotctl.read_table(frames).to_polars()["label"].to_list() == ["DoS"] * 3


def test_csv_output_is_imported_with_the_same_names(pipe):
    names = ["-sS scan", "=x", "@home", "+1 more", "'quoted'"]
    rows = pl.DataFrame({"-rate": [0.5] * 5, "tool": names, "label": names})
    frame = pipe("import --format csv | import", rows).frame
    assert frame.equals(rows)


@pytest.mark.parametrize("arguments", [["import"], ["label", "--binary"]])
def test_list_of_labels_is_rejected(run, arguments):
    rows = pl.DataFrame({"size": [1], "label": [["scan", "dos"]]})
    assert "column label has the type List" in run(*arguments, stdin=rows, code=1).stderr
