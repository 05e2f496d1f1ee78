"""The spool pipeline: write the output for the unread packets, then commit the state."""

import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from iotctl.capture.dataframe import SCHEMA
from iotctl.capture.extract import build_flow_recipe
from iotctl.detection.job import DetectionJob, RunSummary
from iotctl.detection.output import AlertOutput, create_empty_output
from iotctl.detection.sources import get_meter_settings
from iotctl.detection.spool.directory import StateDirectory
from iotctl.detection.spool.reader import SpoolReader
from iotctl.table.output import Output

logger = logging.getLogger(__name__)


def run_spool_pipeline(
    job: DetectionJob,
    inputs: Sequence[Path],
    directory: StateDirectory,
    output: Output,
    *,
    flush: bool,
    is_in_memory: bool,
) -> RunSummary:
    """Run `job` on the packets at `inputs` that the state in `directory` has not recorded.

    Args:
        job: The model and its options.
        inputs: Captures, or directories of them.
        directory: The locked state directory.
        output: Receives the rows or alerts before the state is committed.
        flush: Close every open flow and incident.
        is_in_memory: Whether `output` only collects a return value. An exception would discard
            it, so none is raised once the state has been committed.
    """
    scorer, settings = job.create_scorer(), get_meter_settings(job.load_detector())
    fsync_output = output.fsync if isinstance(output, AlertOutput) else None
    reader = SpoolReader(inputs, directory, scorer, job.mode, settings, fsync_output)
    frames = chain([create_empty_output(scorer, job.mode, SCHEMA)], reader.read_frames(flush))
    output.write_batches(
        frames, lambda: scorer.add_detect_step(build_flow_recipe(settings, reader.stats))
    )
    summary = RunSummary.from_scorer(scorer, reader.stats, reader.state.health)
    if is_in_memory:
        job.write_metrics(summary, reader.state.previous_counts)
        _commit_or_fail_unchanged(reader, directory)
    else:
        reader.commit_state()
        job.write_metrics(summary, reader.state.previous_counts)
    return summary


def _commit_or_fail_unchanged(reader: SpoolReader, directory: StateDirectory) -> None:
    """Commit the state of `reader`. Raise an `OSError` only if `directory` has the old state."""
    previous_document = directory.read_document()
    try:
        reader.commit_state()
    except OSError as error:
        if directory.read_document() == previous_document:
            raise
        logger.warning("the state was committed, but its cleanup failed: %s", error)
