"""Users' networks and other libraries' predictions work like built-in models."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from torch import nn

import iotctl
from iotctl.errors import IotctlError
from iotctl.models.registry import MODELS
from tests.conftest import ROOT
from tests.test_export import assert_same_predictions, export_and_detect
from tests.test_models import compute_test_accuracy, get_last_step

PLUGIN = """
from torch import nn
import iotctl

class Network(nn.Module):
    def __init__(self, input_count, class_count, units=16):
        super().__init__()
        print("this must not reach the table")
        self.embed = nn.Sequential(nn.LazyLinear(2 * units), nn.BatchNorm1d(2 * units))
        self.attend = nn.TransformerEncoderLayer(units, 2, 16, batch_first=True)
        self.output = nn.Linear(units, class_count)

    def forward(self, rows):
        tokens = self.embed(rows).reshape(rows.shape[0], 2, -1)
        return self.output(self.attend(tokens).mean(1))

iotctl.register_model("mine", Network)
"""


@pytest.fixture(autouse=True)
def restore_registry():
    names = set(MODELS)
    yield
    for name in set(MODELS) - names:
        del MODELS[name]


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return tmp_path / "mine.py"


def test_plugin_is_ensembled_explained_exported_and_run(run, pipe, rows, plugin, tmp_path):
    trained = pipe(f"--plugin {plugin} train -m mine -m logistic --epochs 6", rows)
    del MODELS["mine"]
    combined = pipe("ensemble", trained)
    assert compute_test_accuracy(combined.frame) > 0.9
    pipe("evaluate", combined)
    for command in ("explain", "export"):
        assert "--plugin" in pipe(command, combined, code=1).stderr
    explained = pipe(f"explain --rows 10 --plugin {plugin}", combined)
    assert get_last_step(explained)["params"]["importances"]["constant"] == 0
    for name in ("m.pt", "m.onnx"):
        assert_same_predictions(export_and_detect(run, combined, rows, tmp_path / name), 0.02)
    del MODELS["mine"]
    assert run("detect", tmp_path / "m.pt", stdin=rows).frame.height == rows.height


def test_plugin_from_environment_trains_in_jobs(pipe, rows, plugin, monkeypatch):
    plugin.write_text(PLUGIN.replace("print(", "str("))
    monkeypatch.setenv("IOTCTL_PLUGINS", str(plugin))
    command = "train -m mine --epochs 1 --set units=4,8"
    serial = pipe(command, rows)
    assert [point["units"] for point in get_last_step(serial)["params"]["grid"]] == [4, 8]
    assert pipe(f"{command} --jobs 2", rows).stdout == serial.stdout


@pytest.mark.parametrize(("old", "new"), [("units=16", "units=8"), (".mean(1)", ".amax(1)")])
def test_changed_plugin_is_refused(pipe, rows, plugin, old, new):
    trained = pipe(f"train --plugin {plugin} -m mine --epochs 1", rows)
    plugin.write_text(PLUGIN.replace(old, new))
    assert "has changed" in pipe(f"export --plugin {plugin}", trained, code=1).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import iotctl", "import iotctl(", "SyntaxError"),
        ("self.embed(rows)", "self.embedd(rows)", "mine.py, line 14"),
        ("Linear(units, class_count)", "Linear(units, 1)", "one logit for each class"),
        ('"mine", Network', '"mine", lambda a, b: 3', "not a torch.nn.Module"),
        ('"mine", Network', '"mine", lambda: 3', "input_count and class_count"),
        ('"mine"', '"gbdt"', "built-in"),
        ('"mine"', '"other"', "--plugin"),
    ],
)
def test_faulty_plugin_gives_a_message(run, rows, plugin, old, new, message):
    plugin.write_text(PLUGIN.replace(old, new))
    code = 2 if message in ("built-in", "--plugin", "input_count and class_count") else 1
    assert message in run("train", "--plugin", plugin, "-m", "mine", stdin=rows, code=code).stderr


def test_example_lacks_only_the_query_and_key_of_abcnn(pipe, rows):
    plugin = ROOT / "examples" / "plugin" / "no_attention.py"
    models = "-m abcnn -m abcnn-no-attention --variant paper --epochs 1 --set width=8"
    steps = pipe(f"train --plugin {plugin} {models}", rows).recipe["steps"][-2:]
    assert steps[0]["params"]["parameters"] - steps[1]["params"]["parameters"] == 2 * (4 + 4)


def test_registered_function_trains_from_python(rows):
    iotctl.register_model("Linear", lambda inputs, classes: nn.Linear(inputs, classes))
    assert compute_test_accuracy(iotctl.train_models(rows, "linear", epochs=6).to_polars()) > 0.9


@pytest.fixture(scope="module")
def outside_model(rows):
    """A split table, and the probabilities and classes of a scikit-learn model of it."""
    table = iotctl.split_rows(rows)
    frame = table.to_polars()
    x, is_train = np.log(frame[["rate"]].to_numpy()), (frame["split"] == "train").to_numpy()
    model = LogisticRegression().fit(x[is_train], frame["label"].to_numpy()[is_train])
    return table, model.predict_proba(x), model.classes_


def test_outside_predictions_are_evaluated_and_ensembled(outside_model, tmp_path):
    table, probabilities, classes = outside_model
    added = iotctl.add_predictions(table, "sklearn", probabilities[:, ::-1], classes[::-1])
    iotctl.write_table(added, tmp_path / "added.parquet")
    test = added.to_polars().filter(split="test")
    np.testing.assert_allclose(added.to_polars()["score"], 1 - probabilities[:, 0], atol=1e-6)
    assert iotctl.evaluate_model(added).metrics["macro_f1"] == pytest.approx(
        f1_score(test["label"], test["prediction"], average="macro")
    )
    combined = iotctl.combine_models([tmp_path / "added.parquet", iotctl.train_models(table)])
    frame = combined.to_polars()
    expected = (frame["p.sklearn.scan"] + frame["p.gbdt.scan"]) / 2
    np.testing.assert_allclose(frame["p.ensemble.scan"], expected, atol=1e-6)
    for scored in (added, combined):
        with pytest.raises(IotctlError, match="add_predictions"):
            iotctl.export_model(scored, tmp_path / "model.pt")
        with pytest.raises(IotctlError, match="add_predictions"):
            iotctl.explain_model(scored)


def test_one_column_is_the_probability_of_the_second_class(outside_model):
    table, probabilities, _ = outside_model
    added = iotctl.add_predictions(table, "binary", probabilities[:, 0], ["flood", "benign"])
    np.testing.assert_allclose(added.to_polars()["score"], 1 - probabilities[:, 0], atol=1e-6)


def test_invalid_predictions_are_refused(outside_model, rows):
    table, probabilities, classes = outside_model
    for arguments, message in [
        ((table, "m", probabilities[1:], classes), "every row"),
        ((table, "m", probabilities * 2, classes), "sum to 1"),
        ((table, "m", probabilities * np.nan, classes), "sum to 1"),
        ((table, "m", probabilities, range(len(classes))), "no row has the label 0"),
        ((table, "m", probabilities, ["scan"] * len(classes)), "distinct"),
        ((rows, "m", probabilities, classes), "split"),
    ]:
        with pytest.raises(IotctlError, match=message):
            iotctl.add_predictions(*arguments)
