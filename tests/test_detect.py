"""`detect` and `detect_attacks` on complete captures, tables and live pipes."""

import gzip
import io
import lzma
import os
import select
import shutil
import subprocess
import sys
import threading
import time

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import iotctl
from iotctl.inference.detector import build_graph_function
from tests import packets
from tests.conftest import DEMO, IOTCTL, ROOT
from tests.edge_helpers import (
    ATTACKERS,
    TCP_STAGES,
    build_pcap,
    detect_alerts,
    drop_pcap_filename,
    export_model,
    get_metadata_value,
    parse_events,
    parse_prometheus,
    read_demo_capture,
    select_alerts,
    slice_capture,
    train_model,
)

CAPTURE = DEMO / "detect.pcap.zst"
RESULT_COLUMNS = ["prediction", "score"]


@pytest.fixture(scope="module")
def scored(run):
    return run("detect", export_model(), CAPTURE)


def test_every_flow_gets_a_prediction_and_stderr_is_empty(run, scored):
    assert_frame_equal(scored.frame.drop(RESULT_COLUMNS), run("extract", CAPTURE).frame)
    assert scored.stderr == ""
    labelled = run("label", "--rules", DEMO / "rules.csv", stdin=scored)
    assert run("evaluate", "--json", stdin=labelled).json["accuracy"] > 0.9


@pytest.mark.parametrize(
    "input_format", ["parquet", "csv", "piped parquet", "piped csv", "piped packets"]
)
def test_predictions_do_not_depend_on_input_format(run, scored, input_format, tmp_path):
    if input_format.endswith("packets"):
        content = CAPTURE.read_bytes()
    else:
        content = run("extract", CAPTURE, "--format", input_format.split()[-1]).stdout
    (path := tmp_path / "input").write_bytes(content)
    actual = run("detect", export_model(), "-" if "piped" in input_format else path, stdin=content)
    assert_frame_equal(actual.frame.select(RESULT_COLUMNS), scored.frame.select(RESULT_COLUMNS))


def test_torchscript_and_onnx_agree(run, scored):
    actual = run("detect", export_model("pt"), CAPTURE).frame
    assert_frame_equal(
        actual.select(RESULT_COLUMNS), scored.frame.select(RESULT_COLUMNS), abs_tol=1e-4
    )


def test_filtered_rows_have_null_predictions_and_are_counted(run):
    result = run("detect", export_model(stages=TCP_STAGES), CAPTURE, "--verbose")
    is_filtered = result.frame["protocol"] != 6
    assert (result.frame["prediction"].is_null() == is_filtered).all()
    assert f"{is_filtered.sum():,} not scored" in result.stderr
    assert result.recipe["steps"][-1]["params"]["unscored"] == is_filtered.sum()


def test_captures_use_the_meter_settings_of_the_model(run):
    flags = "--dialect cicflowmeter-v4 --flow-timeout 10"
    actual = run("detect", export_model(stages=TCP_STAGES, extract_flags=flags), CAPTURE).frame
    assert_frame_equal(actual.drop(RESULT_COLUMNS), run("extract", CAPTURE, *flags.split()).frame)
    failed = run(
        "detect",
        export_model(stages=TCP_STAGES, extract_flags=flags),
        stdin=run("extract", CAPTURE),
        code=1,
    )
    assert "--dialect iotctl" in failed.stderr


@pytest.mark.parametrize("dialect", ["iotctl", "cicflowmeter-v4"])
def test_meter_settings_of_a_model_from_csv_are_not_guessed(run, pipe, dialect, tmp_path):
    text = run("extract", DEMO / "train.pcap.zst", "--dialect", dialect, "--format", "csv")
    stages = f"import | label --rules '{DEMO}/rules.csv' --allow-unmatched | train --rounds 3"
    pipe(f"{stages} | export -o '{tmp_path}/m.onnx'", text)
    if dialect == "iotctl":
        assert "does not record" in run("detect", tmp_path / "m.onnx", CAPTURE, code=1).stderr
        assert run("detect", tmp_path / "m.onnx", stdin=text).frame["score"].count()
    else:  # the data set's profile names the meter
        steps = run("detect", tmp_path / "m.onnx", CAPTURE).recipe["steps"]
        assert steps[0]["params"]["settings"]["dialect"] == dialect


def test_columns_of_a_previous_model_are_dropped(run):
    actual = run("detect", export_model(), stdin=train_model()).frame
    assert {"label", "split"} <= set(actual.columns)
    assert not [name for name in actual.columns if name.startswith("p.") or name == "twin"]


def test_capture_without_packets_exits_zero(run, tmp_path):
    (tmp_path / "header.pcap").write_bytes(build_pcap([]))
    (tmp_path / "none").mkdir()
    for name in ("header.pcap", "none"):
        assert (
            run("detect", export_model(), tmp_path / name).frame.select(RESULT_COLUMNS).is_empty()
        )
        assert run("detect", export_model(), tmp_path / name, "--format", "eve").stdout == b""


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["missing.pcap"], 1, "missing.pcap: No such file"),
        ([], 1, "standard input is empty"),
        ([DEMO / "rules.csv"], 1, "needs columns that the input lacks"),
        ([CAPTURE, DEMO / "rules.csv"], 2, "not both"),
        ([CAPTURE, "--flush"], 2, "--flush needs --state"),
        ([CAPTURE, "--no-group"], 2, "--format eve"),
        (["--state", "state"], 2, "not a pipe"),
        ([CAPTURE, "--state", CAPTURE], 2, "is not a directory"),
        ([CAPTURE, "--threads", 0], 2, "--threads is 0"),
        ([CAPTURE, "--metrics", "-"], 2, "--metrics needs a file"),
        ([""], 2, "empty string"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_no_file(
    run, arguments, code, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    failed = run("detect", export_model(), *arguments, "-o", "out.parquet", code=code)
    assert message in failed.stderr
    assert len(failed.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_output_does_not_replace_a_capture(run, tmp_path):
    (first := tmp_path / "a.pcap").write_bytes(capture := build_pcap(slice_capture(10, 11)))
    for command in ["extract"], ["detect", export_model()], ["calibrate", export_model()]:
        assert "is a capture" in run(*command, "-o", first, CAPTURE, code=2).stderr
    assert first.read_bytes() == capture


def test_metrics_contain_counters_and_drift(run, tmp_path):
    def collect_metrics(records):
        alerts = detect_alerts(build_pcap(records), "--metrics", tmp_path / "iotctl.prom")
        return alerts, parse_prometheus(tmp_path / "iotctl.prom")

    alerts, actual = collect_metrics(read_demo_capture()[1])
    assert actual["iotctl_packets_total"] == len(read_demo_capture()[1])
    assert actual["iotctl_flows_total"] == len(run("extract", CAPTURE).frame)
    assert sum(n for name, n in actual.items() if "alerts_total" in name) == len(alerts)
    assert abs(actual["iotctl_last_run_timestamp_seconds"] - time.time()) < 60
    drift_sample = 'iotctl_feature_drift{feature="src_flows_2s"}'
    assert (
        collect_metrics(slice_capture(0, 70))[1][drift_sample]
        < 0.2
        < 0.5
        < collect_metrics(slice_capture(93, 97))[1][drift_sample]
    )


@pytest.mark.parametrize("input_type", ["captures", "tables"])
def test_parallel_result_equals_serial_result(run, input_type, tmp_path):
    inputs = [DEMO / "train.pcap.zst", CAPTURE]
    if input_type == "tables":
        for number, capture in enumerate(inputs):
            inputs[number] = tmp_path / f"{number}.parquet"
            run("extract", capture, "-o", inputs[number])
    output = "eve" if input_type == "captures" else "parquet"
    serial, parallel = (
        run("detect", export_model(), *inputs, "--format", output, "--jobs", jobs)
        for jobs in (1, 2)
    )
    if input_type == "captures":
        assert parse_events(parallel) == parse_events(serial) != []
    else:
        assert_frame_equal(parallel.frame, serial.frame)
        assert parallel.recipe == serial.recipe


def list_imported_modules(*arguments, **options):
    """Run detect with `arguments` in a process with `options`; return the modules it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "iotctl", "detect", *arguments]
    result = subprocess.run(command, capture_output=True, check=True, **options)
    assert result.stdout
    return {row.rpartition("|")[2].strip() for row in result.stderr.decode().splitlines()}


def test_alerts_import_no_heavy_library(tmp_path):
    (rules := tmp_path / "allow.csv").write_text("dst_port\n22\n")
    flags = ["--state", tmp_path, "--allow", rules, "--metrics", tmp_path / "m.prom"]
    loaded = list_imported_modules(export_model(), CAPTURE, "--format", "eve", *flags)
    assert not loaded & {"torch", "pyarrow", "pandas", "sklearn", "xgboost", "rich", "numba"}


def test_onnxruntime_writes_no_telemetry(tmp_path):
    """With telemetry enabled, onnxruntime stores a device id in the home directory."""
    inputs = [ROOT / "tests/formats/v1" / name for name in ("model.onnx", "rows.csv")]
    assert "onnxruntime" in list_imported_modules(*inputs, "--format=csv", env={"HOME": tmp_path})
    assert not list(tmp_path.iterdir())


def test_thread_count_follows_cpu_affinity(run, monkeypatch, tmp_path):
    def record_thread_count(tree_arrays, feature_count, threads, load_graph):
        thread_counts.append(threads)
        return build_graph_function(tree_arrays, feature_count, threads, load_graph)

    thread_counts, path = [], shutil.copy(export_model(), tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 5}, raising=False)
    monkeypatch.setattr("iotctl.inference.detector.build_graph_function", record_thread_count)
    run("detect", path, "--jobs", 2, stdin=build_pcap(slice_capture(10, 11)))
    assert thread_counts == [3]


def test_skipped_file_with_capture_name_is_reported(run, tmp_path):
    (tmp_path / "a.pcap").write_bytes(build_pcap(slice_capture(10, 11)))
    (tmp_path / "b.pcap.xz").write_bytes(lzma.compress(b"not packets"))
    (tmp_path / "notes.txt").write_text("not packets")
    assert run("detect", export_model(), tmp_path).stderr.endswith(
        f"capture: {tmp_path}/b.pcap.xz\n"
    )


def test_corrupt_named_pipe_emits_its_alerts_before_failing(run, tmp_path):
    os.mkfifo(fifo := tmp_path / "packets")
    capture = build_pcap(slice_capture(75, 77))
    threading.Thread(target=fifo.write_bytes, args=[capture + bytes(16)], daemon=True).start()
    result = run("detect", export_model(), fifo, "--format", "eve", code=1)
    assert "is corrupt at offset" in result.stderr
    final = [
        event
        for event in parse_events(result)
        if get_metadata_value(event, "provisional") == "false"
    ]
    assert drop_pcap_filename(final) == detect_alerts(capture) != []


def test_live_pipe_emits_provisional_alerts_then_batch_alerts():
    benign, scan = slice_capture(60, 75), slice_capture(75, 80)
    arguments = [IOTCTL, "detect", export_model(), "--format", "eve"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(build_pcap(benign + scan))
        process.stdin.flush()
        early_output = b""
        while ATTACKERS["scan"].encode() not in early_output:  # the pipe is open and idle
            assert select.select([process.stdout], [], [], 60)[0]
            early_output += (chunk := os.read(process.stdout.fileno(), 1 << 16))
            assert chunk
        late_output, _ = process.communicate()
    assert {get_metadata_value(event, "provisional") for event in parse_events(early_output)} == {
        "true"
    }
    final = [
        event
        for event in parse_events(late_output)
        if get_metadata_value(event, "provisional") == "false"
    ]
    assert drop_pcap_filename(final) == detect_alerts(build_pcap(benign + scan))
    assert process.returncode == 0


def test_sigterm_reports_the_open_flows_of_a_live_pipe():
    capture = build_pcap(slice_capture(74, 77))
    arguments = [IOTCTL, "detect", export_model(), "--format", "eve"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(capture)
        process.stdin.flush()
        output = process.stdout.readline()
        process.terminate()
        output += process.stdout.read()  # the input is still open
        assert process.wait() == 143
    assert drop_pcap_filename(select_alerts(parse_events(output))) == detect_alerts(capture) != []


def test_live_pipe_without_packets_is_reported_once(run, monkeypatch, tmp_path):
    def write_header_then_wait():
        with fifo.open("wb", buffering=0) as pipe:
            pipe.write(build_pcap([]))
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                if metrics.exists() and parse_prometheus(metrics)["iotctl_sensor_silent"]:
                    break
                time.sleep(0.02)

    monkeypatch.setattr("iotctl.detection.live.TICK_INTERVAL_S", 0.001)
    os.mkfifo(fifo := tmp_path / "packets")
    metrics = tmp_path / "m.prom"
    threading.Thread(target=write_header_then_wait, daemon=True).start()
    result = run("detect", export_model(), fifo, "--format", "eve", "--metrics", metrics)
    assert result.stderr.count("sensor is silent") == 1


def test_output_with_an_unknown_extension_needs_a_format(run, tmp_path):
    arguments = ["detect", export_model(), CAPTURE, "-o", tmp_path / "alerts.log"]
    assert "--format" in run(*arguments, code=2).stderr
    assert not list(tmp_path.iterdir())
    run(*arguments, "--format", "eve")
    assert parse_events((tmp_path / "alerts.log").read_bytes())


def test_builtin_model_reports_one_flooding_socket(run, tmp_path):
    datagrams = (packets.build_udp(body=n.to_bytes(4) * 8, dport=9999) for n in range(30_000))
    frames = [(n / 10_000, packets.build_frame(17, udp)) for n, udp in enumerate(datagrams)]
    (tmp_path / "flood.pcap").write_bytes(packets.build_pcap(frames))
    (alert,) = parse_events(run("detect", "builtin", tmp_path / "flood.pcap", "--format", "eve"))
    assert (alert["alert"]["category"], alert["alert"]["severity"]) == ("flood", 1)


def test_encoding_applies_to_allow_rules(run, small_capture, tmp_path):
    (rules := tmp_path / "allow.csv").write_text("label,comment\nscan,café\n", "utf-16-le")
    flags = ["--allow", rules, "--encoding", "utf-16-le"]
    assert "scan" in {alert["alert"]["category"] for alert in detect_alerts(small_capture)}
    assert "scan" not in {a["alert"]["category"] for a in detect_alerts(small_capture, *flags)}


def test_csv_output_has_the_same_predictions(run, scored):
    text = run("detect", export_model(), CAPTURE, "--format", "csv").stdout
    assert pl.read_csv(io.BytesIO(text))["prediction"].equals(scored.frame["prediction"])


@pytest.fixture(scope="module")
def small_capture():
    return build_pcap(slice_capture(74, 76))


@pytest.mark.parametrize("suffix", ["pcap", "parquet", "csv"])
def test_input_with_several_names_is_read_once(run, small_capture, suffix, tmp_path):
    path = tmp_path / f"input.{suffix}"
    flows = run("extract", "--format", "csv" if suffix == "csv" else "parquet", stdin=small_capture)
    path.write_bytes(content := small_capture if suffix == "pcap" else flows.stdout)
    (link := tmp_path / f"link.{suffix}").symlink_to(path)
    (compressed := tmp_path / f"input.{suffix}.gz").write_bytes(gzip.compress(content))
    expected = run("detect", export_model(), path).frame
    assert_frame_equal(run("detect", export_model(), path, path, link, compressed).frame, expected)


@pytest.mark.parametrize("flag", ["-o", "--metrics"])
@pytest.mark.parametrize("name", ["model.onnx", "a.pcap", "tables/rows.csv", "allow.csv"])
def test_output_does_not_replace_an_input(run, small_capture, flag, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(export_model(), "model.onnx")
    (tmp_path / "a.pcap").write_bytes(small_capture)
    (tmp_path / "allow.csv").write_text("dst_port\n22\n")
    (tmp_path / "tables").mkdir()
    run("extract", "a.pcap", "-o", "tables/rows.csv")
    expected = (tmp_path / name).read_bytes()
    failed = run("detect", "model.onnx", "tables", "--allow", "allow.csv", flag, name, code=2)
    assert "would replace" in failed.stderr
    options = {"output" if flag == "-o" else "metrics": name}
    with pytest.raises(iotctl.IotctlError, match="would replace"):
        iotctl.detect_attacks("model.onnx", "tables", allow="allow.csv", **options)
    assert (tmp_path / name).read_bytes() == expected


@pytest.mark.parametrize("flags", ["--no-tunnels", "--activity-timeout 9"])
def test_table_with_other_meter_settings_is_rejected(run, small_capture, flags):
    table = run("extract", *flags.split(), stdin=small_capture)
    assert flags in run("detect", export_model(), stdin=table, code=1).stderr


@pytest.mark.parametrize("codec", [gzip, lzma])
def test_compressed_csv_on_stdin_is_read_as_a_table(run, small_capture, codec):
    text = run("extract", "--format", "csv", stdin=small_capture).stdout
    expected = run("detect", export_model(), stdin=small_capture).frame.select(RESULT_COLUMNS)
    actual = run("detect", export_model(), stdin=codec.compress(text)).frame
    assert_frame_equal(actual.select(RESULT_COLUMNS), expected)


@pytest.mark.parametrize("input_type", ["capture", "table", "frame"])
def test_api_returns_the_rows_of_the_command(scored, input_type):
    inputs = str(CAPTURE) if input_type == "capture" else iotctl.extract_flows([CAPTURE])
    result = iotctl.detect_attacks(
        export_model(), inputs.to_polars() if input_type == "frame" else inputs
    )
    assert_frame_equal(result.table.to_polars().select(scored.frame.columns), scored.frame)
    assert result.table.recipe.steps[-1].params == scored.recipe["steps"][-1]["params"]
    attacks = scored.frame.filter(pl.col("prediction") != "benign")["prediction"]
    assert result.flagged_counts == dict(attacks.value_counts().iter_rows())


def test_api_returns_or_writes_the_alerts_of_the_command(small_capture, tmp_path):
    (path := tmp_path / "a.pcap").write_bytes(small_capture)
    detector = iotctl.load_detector(export_model())
    returned = iotctl.detect_attacks(detector, path, format="eve")
    assert drop_pcap_filename(returned.alerts) == detect_alerts(small_capture) != []
    written = iotctl.detect_attacks(detector, [path], output=tmp_path / "eve.json")
    assert parse_events((tmp_path / "eve.json").read_bytes()) == returned.alerts
    assert (written.alerts, written.alert_count) == ([], len(returned.alerts))
    with pytest.raises(iotctl.IotctlError, match="need a model file"):
        iotctl.detect_attacks(detector, path, jobs=2)
