"""Tests of the options of `train`, of the defaults from `simulate`, and of evidence thresholds."""

import numpy as np
import polars as pl
import pytest
import torch

import iotctl
from iotctl.api.simulation import simulate_traffic
from iotctl.errors import IotctlError
from iotctl.models.evidence import choose_threshold, compute_evidence
from iotctl.models.neural.tabular import build_layers
from iotctl.models.registry import MODELS, Hyperparameters
from iotctl.models.samples import sample_by_weight
from iotctl.models.timings import read_timings
from iotctl.models.torch_utils import count_parameters
from iotctl.table.steps.simulation import SIMULATE_STEP
from tests.conftest import DEMO, rewrite_rows


def import_with_weights(frame, tmp_path):
    frame.write_parquet(tmp_path / "rows.parquet")
    return iotctl.import_dataset(tmp_path / "rows.parquet", context="w")


@pytest.mark.parametrize("model", ["gbdt", "logistic"])
def test_weights_change_the_class_proportions(model, tmp_path):
    index = np.arange(2000)
    is_attack = index % 2 == 1
    frame = pl.DataFrame(
        {
            "x": index // 2 % 3,
            "w": pl.Series(np.where(is_attack, 0.25, np.nan), nan_to_null=True),
            "label": np.where(is_attack, "flood", "benign"),
        }
    )
    trained = iotctl.train_models(import_with_weights(frame, tmp_path), model, weight="w")
    assert trained.to_polars()["score"].mean() == pytest.approx(0.2, abs=0.03)


def test_sampling_by_weight_is_unbiased_and_keeps_every_class():
    y = np.repeat([0, 1, 2], [150_000, 500_000, 1]).astype(np.int32)
    weights = np.array([1, 0.01, 1e-9], np.float32)[y]
    sampled = sample_by_weight(weights, y, seed=0)
    np.testing.assert_allclose(np.bincount(y, sampled)[:2], [150_000, 5000], rtol=0.05)
    assert np.count_nonzero(sampled) < 160_000
    assert sampled[-1] > 0
    assert sample_by_weight(np.full(len(y), 1e-6, np.float32), y, seed=0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "w"}, "w contains -1"),
        ({"weight": "rate"}, "rate is a feature"),
        ({"weight": "label"}, "not a number"),
        ({"weight": "absent"}, "no column absent"),
        ({"monotone": "service"}, "no numeric feature service"),
        ({"monotone": "rate", "models": "mlp"}, "requires -m gbdt"),
    ],
)
def test_invalid_weight_or_monotone_is_refused(rows, options, message, tmp_path):
    table = import_with_weights(rows.with_columns(w=-1), tmp_path)
    with pytest.raises(IotctlError, match=message):
        iotctl.train_models(table, **options)


def test_score_never_falls_as_a_monotone_feature_rises(pipe):
    rng = np.random.default_rng(0)
    x = rng.integers(30, size=3000)
    label = np.where(x >= 25, "flood", np.where((x >= 10) & (x < 18), "scan", "benign"))
    table = pl.DataFrame({"x": x, "label": label})
    scores = pipe("train --monotone x", table).frame.sort("x")["score"]
    assert scores.diff().min() >= -1e-6
    assert pipe("train", table).frame.sort("x")["score"].diff().min() < -0.5


def test_simulate_sets_defaults_that_flags_override():
    flows = simulate_traffic(sites=10, attack="scan")
    defaults = flows.recipe.get_last_step(SIMULATE_STEP).params["training"]
    params = iotctl.train_models(flows, rounds=2).recipe.final_model.params
    assert params["settings"]["monotone"] == defaults["monotone"]
    assert params["settings"]["weight"] == defaults["weight"]
    assert params["threshold"] == defaults["threshold"]
    assert params["chosen"]["rounds"] == 2
    params = iotctl.train_models(flows, "naive-bayes", weight="").recipe.final_model.params
    assert not {"monotone", "weight"} & set(params["settings"])


def test_evidence_is_one_at_score_nine_tenths_and_at_most_four():
    np.testing.assert_allclose(compute_evidence([0, 0.9, 0.99, 1]), [0, 1, 2, 4])


@pytest.mark.parametrize("stages", ["", " | train -m logistic | ensemble"])
def test_evidence_threshold_is_above_benign_hosts(pipe, stages):
    flows = pipe(f"extract {DEMO}/train.pcap.zst | label --rules {DEMO}/rules.csv | split")
    is_mislabelled = (pl.col("split") == "valid") & (pl.col("row_id") % 5 == 0)
    label = pl.when(is_mislabelled).then(pl.lit("benign")).otherwise("label").alias("label")
    flows = rewrite_rows(flows, lambda frame: frame.with_columns(label))
    trained = pipe(f"train -m naive-bayes{stages}", flows)
    params = trained.recipe["steps"][-1]["params"]
    flagged = trained.frame.filter(pl.col("prediction") != "benign", split="valid", label="benign")
    expected = dict.fromkeys(set(params["classes"]) - {"benign"}, 0)
    for host in ("src_ip", "dst_ip"):
        for (name, _), flows in flagged.group_by("prediction", host):
            times = flows["timestamp"].dt.epoch("us").to_numpy()
            ages = times[:, None] - times
            sums = ((ages >= 0) & (ages < 300e6)) @ compute_evidence(
                flows["score"], flows["fwd_packets"]
            )
            expected[name] = max(expected[name], sums.max())
    assert max(expected.values()) > 4
    for name, total in expected.items():
        lowest = max(1, total) if total < 25 else 1
        assert lowest <= params["evidence"][name] <= min(max(1.53 * lowest, 6), 25)


def test_evidence_grows_with_the_packets_of_a_flow():
    evidence = compute_evidence([0.99] * 4, [1, 10, 1000, 10**6])
    np.testing.assert_allclose(evidence, [2, 2, 6, 8])


@pytest.mark.parametrize(
    ("benign_peaks", "attack_peaks", "expected"),
    [
        ([], [], 1),
        ([], [4, 4, 100], 2),
        ([], [1000], 6),
        ([2, 4], [16, 16, 50], 6.06),
        ([2, 20], [8, 8, 10, 11, 200], 4.02),  # one outlier does not cost four episodes
        ([2, 90], [1000], 6),  # nor does it raise the threshold above the maximum
    ],
)
def test_evidence_threshold_separates_peaks(benign_peaks, attack_peaks, expected):
    threshold = choose_threshold(np.array(benign_peaks), np.array(attack_peaks))
    assert threshold == pytest.approx(expected, abs=0.01)


def test_imported_table_gives_no_evidence_thresholds(pipe, rows):
    assert "evidence" not in pipe("train -m naive-bayes", rows).recipe["steps"][-1]["params"]


def test_train_warns_if_no_class_is_benign(pipe, rows):
    attacks = rows.filter(pl.col("label") != "benign")
    assert "no class is benign" in pipe("train -m naive-bayes", attacks).stderr


def test_each_seed_equals_a_single_run_on_the_same_split(pipe, rows):
    trained = pipe("train -m gbdt -m mlp --epochs 1 --seed 3,4", rows)
    models = [step["params"] for step in trained.recipe["steps"][-4:]]
    assert [params["name"] for params in models] == [
        f"{model}-seed{seed}" for model in ("gbdt", "mlp") for seed in (3, 4)
    ]
    assert models[2]["settings"] == models[3]["settings"]
    single = pipe("split --seed 3 | train -m mlp --epochs 1 --seed 4", rows).frame
    assert trained.frame["p.mlp-seed4.scan"].equals(single["p.mlp.scan"])
    assert not trained.frame["p.mlp-seed3.scan"].equals(single["p.mlp.scan"])


def test_set_forms_a_grid_with_the_flags(pipe, rows):
    trained = pipe("train -m mlp --set depth=1,3 --set width=8 --set epochs=1 --lr 0.1,0.01", rows)
    params = trained.recipe["steps"][-1]["params"]
    assert [(point["lr"], point["depth"]) for point in params["grid"]] == [
        *((0.1, 1), (0.1, 3), (0.01, 1), (0.01, 3))
    ]
    assert params["valid_macro_f1"] == max(point["valid_macro_f1"] for point in params["grid"])


@pytest.mark.parametrize("variant", ["tuned", "paper"])
@pytest.mark.parametrize("model", [name for name in MODELS if MODELS[name].is_tabular_network])
def test_depth_and_width_enlarge_every_network(model, variant):
    def count_network_parameters(**options):
        network = build_layers(Hyperparameters(model, variant=variant, model_options=options), 3, 4)
        assert network(torch.zeros(2, 3)).shape == (2, 4)
        rates = {layer.p for layer in network.modules() if isinstance(layer, torch.nn.Dropout)}
        assert rates == {0.3}
        return count_parameters(network)

    count = count_network_parameters(depth=1, width=3, dropout=0.3)
    assert count < count_network_parameters(depth=1, width=8, dropout=0.3)
    assert count_network_parameters(depth=1, width=6, dropout=0.3) != count_network_parameters(
        depth=4, width=6, dropout=0.3
    )


@pytest.mark.parametrize("flags", ["--set depth=1", "--set leaves=2", "-m xgboost --set depth=1"])
def test_stumps_have_three_nodes(pipe, rows, flags):
    params = pipe(f"train --rounds 2 {flags}", rows).recipe["steps"][-1]["params"]
    assert params["parameters"] <= 2 * len(params["classes"]) * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set depth", "NAME=VALUES"),
        ("--set depth=7", "from 1 to 6"),
        ("--set dropout=0.1", "depth, leaves"),
        ("--seed 1,x", "--seed is 'x'"),
    ],
)
def test_invalid_set_or_seed_is_a_usage_error(pipe, rows, flags, message):
    assert message in pipe(f"train {flags}", rows, code=2).stderr


def test_timings_are_appended_and_leave_the_table_unchanged(pipe, rows, tmp_path):
    path = tmp_path / "timings.jsonl"
    trained = pipe(f"train --seed 0,1 --timings {path} | train -m logistic --timings {path}", rows)
    seconds_by_id = read_timings([path])
    assert list(seconds_by_id) == [step["id"] for step in trained.recipe["steps"][-3:]]
    assert min(seconds_by_id.values()) > 0
    assert trained.stdout == pipe("train --seed 0,1 | train -m logistic", rows).stdout
    path.write_text("notes\n")
    assert "line 1" in pipe(f"train --timings {path}", rows, code=1).stderr
    assert path.read_text() == "notes\n"


def test_dask_worker_with_two_threads_gives_the_serial_probabilities(pipe, rows):
    from distributed import LocalCluster

    command = "train -m mlp -m cnn-lstm --epochs 2 --seed 0,1"
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    options["protocol"] = "tcp://"
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        threaded = pipe(f"{command} --scheduler {cluster.scheduler_address}", rows)
    assert threaded.stdout == pipe(command, rows).stdout


def import_separable_rows(values, path):
    values = values * (300 // len(values))
    pl.DataFrame({"x": values, "label": ["benign", "flood", "scan"] * 100}).write_parquet(path)
    return iotctl.import_dataset(path, feature="x")  # or it is taken for a copy of the label


@pytest.mark.parametrize(
    "values",
    [
        [1e39, 2e39, 3e39],
        [1e-60, 2e-60, 3e-60],
        [10**17, 10**17 + 1, 10**17 + 2],
        [1.0, 1e300, -1e300],
    ],
)
def test_feature_that_float32_cannot_resolve_is_refused(values, tmp_path):
    with pytest.raises(IotctlError, match="values of x"):
        iotctl.train_models(import_separable_rows(values, tmp_path / "rows.parquet"))


@pytest.mark.parametrize("model", ["gbdt", "mlp", "logistic"])
@pytest.mark.parametrize("values", [[16_000_000, 16_000_001, 16_000_002], [1.0, 1e20, 3e38]])
def test_large_values_that_float32_resolves_are_learned(model, values, tmp_path):
    table = import_separable_rows(values, tmp_path / "rows.parquet")
    frame = iotctl.train_models(table, model, epochs=8).to_polars()
    assert frame["prediction"].equals(frame["label"])


def test_rounding_that_keeps_classes_apart_is_accepted(tmp_path):
    values = [(1 + index % 3) * 10**12 + index for index in range(300)]
    frame = iotctl.train_models(import_separable_rows(values, tmp_path / "x.parquet")).to_polars()
    assert frame["prediction"].equals(frame["label"])
