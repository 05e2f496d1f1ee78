"""Different class names in labels and predictions never cause a silently wrong score."""

import polars as pl
import pytest

from tests.conftest import make_rows


def test_classes_merged_after_training_are_scored_as_attacks(pipe, rows, tmp_path):
    (map_path := tmp_path / "map.csv").write_text("from,to\nflood,dos\n")
    trained = pipe("train --rounds 10", rows)
    before = pipe("evaluate --json", trained).json
    after = pipe(f"label --map {map_path} | evaluate --json", trained).json
    assert after["scored_as"] == "attack against benign"
    assert after["accuracy"] == before["binary_accuracy"]


def test_evaluating_detected_rows_requires_a_benign_class(pipe, rows, tmp_path):
    flagged = rows.with_columns(label=(pl.col("label") != "benign").cast(pl.Int8))
    flagged.write_parquet(data := tmp_path / "flagged.parquet")
    pipe(f"label {data} --benign 0 --binary | train --rounds 10 | export -o {tmp_path}/model.pt")
    detected = pipe(f"detect {tmp_path}/model.pt {data}")
    assert "label --benign CLASS" in pipe("evaluate", detected, code=1).stderr
    assert pipe("label --benign 0 | evaluate --json", detected).json["accuracy"] > 0.9
    assert pipe("label --as scan | evaluate --json", detected).json["attack_recall"] < 0.6


@pytest.mark.parametrize(
    "predicted", [["Benign", "Scan"], ["benign", "attack"], ["normal", "scan"]]
)
def test_external_class_names_are_scored_as_attack_or_benign(run, predicted):
    predictions = pl.DataFrame({"label": ["benign", "scan"] * 5, "prediction": predicted * 5})
    metrics = run("evaluate", "--json", stdin=predictions).json
    assert (metrics["scored_as"], metrics["accuracy"]) == ("attack against benign", 1)


def test_disjoint_class_names_are_rejected(run):
    predictions = pl.DataFrame({"label": [0, 1] * 5, "prediction": [False, True] * 5})
    assert "no class in common" in run("evaluate", stdin=predictions, code=1).stderr


def test_test_set_uses_the_case_of_the_training_classes(run, pipe, rows, tmp_path):
    upper_case = make_rows(200, seed=1).with_columns(pl.col("label").str.to_uppercase())
    run("import", "-o", test := tmp_path / "test.parquet", stdin=upper_case)
    assert set(pipe(f"split --test {test}", rows).frame["label"]) == set(rows["label"])


def test_test_set_uses_the_training_column_names(pipe, rows, tmp_path):
    make_rows(200, seed=1).rename(str.upper).write_csv(test := tmp_path / "test.csv")
    assert pipe(f"split --test {test}", rows).frame["rate"].count() == rows.height + 200


def test_test_set_is_not_remapped_twice(pipe, rows, tmp_path):
    (swap := tmp_path / "map.csv").write_text("from,to\nflood,scan\nscan,flood\n")
    test = tmp_path / "test.parquet"
    pipe(f"label --map {swap} -o {test}", make_rows(200, seed=1))
    split = pipe(f"label --map {swap} | split --test {test}", rows).frame
    assert split.filter(split="test")["label"].equals(pl.read_parquet(test)["label"])


def test_different_tables_are_not_averaged_as_repeats(pipe, tmp_path):
    for count in (300, 400):
        pipe(f"train --rounds 2 -o {tmp_path}/{count}.parquet", make_rows(count))
    compared = pipe(f"evaluate --json {tmp_path}/300.parquet {tmp_path}/400.parquet")
    assert len(compared.json["groups"]) == 2


@pytest.mark.parametrize("reader", ["import | ", ""])
def test_numbered_classes_of_a_known_set_are_not_all_attacks(pipe, reader):
    names = ["pkSeqID", "stddev", "mean", "drate", "srate", "state_number"]
    encoded = pl.DataFrame({name: [1.5, 2.5, 3.5] for name in names} | {"category": [0, 1, 2]})
    assert "--benign CLASS" in pipe(f"{reader}label --binary", encoded, code=1).stderr
