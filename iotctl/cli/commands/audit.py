"""The `audit` command."""

from functools import partial

from iotctl.api.evaluation import audit_table
from iotctl.api.validation import DEFAULT_SEED
from iotctl.cli.options import Seed, StageOptions
from iotctl.cli.reporting import ReportOptions


def run_command(stage: StageOptions, reporting: ReportOptions, seed: Seed = DEFAULT_SEED) -> None:
    """Find shortcuts, duplicates and conflicting labels.

    A shortcut is a feature that predicts the label by itself. The audit also finds test rows that
    duplicate a training row, constant features, and classes that are too small to score or come
    from one capture. Each finding names the flag that fixes it. The output has the same rows, and
    can still be split.

    \b
    iotctl audit flows.parquet --report audit.html -o audited.parquet
    """
    reporting.emit_report(partial(audit_table, stage.paths, seed=seed), stage)
