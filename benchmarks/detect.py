"""Time `detect`, capture to alerts, beside `extract`, on one core: python -m benchmarks.detect"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from benchmarks import captures
from benchmarks.harness import create_work_directory, measure_command, print_table

HEADER = ("Input", "Model", "Alerts", "detect s", "CPU s", "Peak MB", "extract s", "Ratio")


def export_demo_models() -> dict[str, str]:
    """Return the files of a `cnn-lstm` that is trained on the demo, by their description."""
    directory = create_work_directory("detect")
    scored = quote(str(directory / "scored.parquet"))
    capture, rules = (quote(str(captures.DEMO / name)) for name in ("train.pcap.zst", "rules.csv"))
    measure_command(
        f"iotctl extract {capture} | iotctl label --rules {rules} | iotctl mi-select --top 24 | "
        f"iotctl train -m cnn-lstm -o {scored}"
    )
    models = {
        "cnn-lstm, ONNX": quote(str(directory / "model.onnx")),
        "cnn-lstm, TorchScript": quote(str(directory / "model.pt")),
    }
    for path in models.values():
        measure_command(f"iotctl export {scored} -o {path}")
    return models


def compare_models(
    name: str, capture: Path, models: dict[str, str], repeats: int, use_state: bool = False
) -> Iterator[list[object]]:
    """Yield the row `name` for each of `models` on `capture`, as the best of `repeats` runs.

    With `use_state`, a run that saves its open flows is followed by one that loads them.
    """
    directory, source = create_work_directory("detect"), quote(str(capture))
    output, state = quote(str(directory / "flows.parquet")), directory / "state"
    baseline = measure_command(f"iotctl extract -q {source} -o {output}", repeats, one_core=True)
    for description, model in models.items():
        line = f"iotctl detect {model} {source} --format eve"
        if use_state:
            shutil.rmtree(state, ignore_errors=True)
            line = f"{line} --state {quote(str(state))}; {line} --state {quote(str(state))} --flush"
        cost = measure_command(line, 1 if use_state else repeats, one_core=True)
        yield [
            *(name, description, len(cost.stdout.splitlines()), cost.seconds, cost.cpu_seconds),
            *(round(cost.peak_mb), baseline.seconds, cost.seconds / baseline.seconds),
        ]


def measure_inputs(source: Path) -> Iterator[list[object]]:
    """Yield the rows of a small and a large capture made from `source`, and of a flood."""
    builtin = {"builtin": "builtin"}
    models = builtin | export_demo_models()
    yield from compare_models(
        "5,000 packets", captures.build_mixed_capture(5000, source), models, 3
    )
    mixed = captures.build_mixed_capture(2_000_000, source)
    yield from compare_models("2 M mixed packets", mixed, models, 1)
    flood = captures.build_syn_flood(1_000_000)
    yield from compare_models("SYN flood, 1 M flows", flood, builtin, 3)
    yield from compare_models("The same, two runs with --state", flood, builtin, 1, use_state=True)


def main() -> None:
    """Parse the arguments and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=captures.DEMO, help="captures to repeat")
    print_table(HEADER, measure_inputs(parser.parse_args().source))


if __name__ == "__main__":
    main()
