"""Models and captures shared by the tests of detect, calibrate and profile-edge."""

import json
import struct
import tempfile
from compression import zstd
from functools import cache
from pathlib import Path

from tests.conftest import DEMO, run_command, run_pipe

_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="iotctl-tests-")
MODEL_DIRECTORY = Path(_TEMPORARY_DIRECTORY.name)
# The attacking host and the flow count of each attack in examples/demo/detect.pcap.zst.
ATTACKERS = {"scan": "10.20.7.23", "syn-flood": "10.20.7.94", "udp-flood": "10.20.7.215"}
ATTACK_FLOWS = {"scan": 600, "syn-flood": 900, "udp-flood": 900}
# A second model, with a filter, that trains faster than the default one.
TCP_STAGES = "filter-tcp | train --rounds 20"
PCAP_HEADER_SIZE = 24
RECORD_HEADER_SIZE = 16


@cache
def _label_demo_flows(extract_flags):
    flows = run_command("extract", DEMO / "train.pcap.zst", *extract_flags.split())
    return run_command("label", "--rules", DEMO / "rules.csv", "--allow-unmatched", stdin=flows)


@cache
def _train_model(stages, extract_flags):
    return run_pipe(stages, _label_demo_flows(extract_flags))


@cache
def _export_model(suffix, stages, extract_flags):
    path = Path(tempfile.mkdtemp(dir=MODEL_DIRECTORY), f"model.{suffix}")
    run_command("export", "-o", path, stdin=_train_model(stages, extract_flags))
    return path


# functools.cache distinguishes f() from f(default), so the wrappers pass every argument.
def train_model(stages="train", extract_flags=""):
    """Return the cached result of `stages` on the labelled demo flows."""
    return _train_model(stages, extract_flags)


def export_model(suffix="onnx", stages="train", extract_flags=""):
    """Return the path of the cached export of `train_model(stages, extract_flags)`."""
    return _export_model(suffix, stages, extract_flags)


@cache
def read_demo_capture():
    """Return the file header and the packet records of examples/demo/detect.pcap.zst."""
    content = zstd.decompress((DEMO / "detect.pcap.zst").read_bytes())
    records, offset = [], PCAP_HEADER_SIZE
    while offset < len(content):
        (captured_length,) = struct.unpack_from("<I", content, offset + 8)
        end = offset + RECORD_HEADER_SIZE + captured_length
        records.append(content[offset:end])
        offset = end
    return content[:PCAP_HEADER_SIZE], records


def build_pcap(records):
    """Return a pcap file with the demo capture's header and `records`."""
    return read_demo_capture()[0] + b"".join(records)


def split_capture(file_count, records=None):
    """Split `records` (default: the demo capture) into `file_count` rotated pcap files."""
    records = records or read_demo_capture()[1]
    size = -(-len(records) // file_count)
    return [build_pcap(records[start : start + size]) for start in range(0, len(records), size)]


def shift_timestamps(records, seconds):
    """Return `records` with `seconds` added to each timestamp."""
    return [struct.pack("<I", struct.unpack_from("<I", r)[0] + seconds) + r[4:] for r in records]


def slice_capture(start_s, end_s):
    """Return the demo's records from `start_s` up to `end_s` seconds after its first packet."""
    records = read_demo_capture()[1]
    (origin,) = struct.unpack_from("<I", records[0])
    return [r for r in records if start_s <= struct.unpack_from("<I", r)[0] - origin < end_s]


def parse_events(output):
    """Parse the EVE lines in `output`, which is a command's result, bytes or text."""
    return [json.loads(line) for line in getattr(output, "stdout", output).splitlines()]


def get_metadata_value(event, name):
    """Return the only value of the key `name` in the alert metadata of `event`."""
    (value,) = event["alert"]["metadata"][name]
    return value


def select_alerts(events, is_provisional=False):
    """Return the final `events`, or the provisional ones."""
    return [e for e in events if (get_metadata_value(e, "provisional") == "true") == is_provisional]


def drop_pcap_filename(alerts):
    """Return `alerts` without `pcap_filename`, which depends on the rotation."""
    return [{key: v for key, v in alert.items() if key != "pcap_filename"} for alert in alerts]


def detect_alerts(capture, *flags, model=None):
    """Return the alerts of one batch run over `capture`, the bytes of a pcap file."""
    result = run_command(
        "detect", model or export_model(), "--format", "eve", *flags, stdin=capture
    )
    return drop_pcap_filename(parse_events(result))


def parse_prometheus(path):
    """Parse the Prometheus text file at `path` into a dict from sample name to value."""
    lines = (line.rpartition(" ") for line in path.read_text().splitlines() if line[0] != "#")
    return {name: float(value) for name, _, value in lines}
