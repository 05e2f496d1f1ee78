"""The `profile-edge` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from iotctl.api import inference
from iotctl.api.reporting import ReportResult
from iotctl.cli import console
from iotctl.cli.options import OutputOptions
from iotctl.cli.reporting import ReportOptions
from iotctl.errors import UsageError
from iotctl.io.streams import STDIN


def run_command(
    output_options: OutputOptions,
    reporting: ReportOptions,
    runs: Annotated[
        int, Option("--runs", metavar="N", help="Number of new processes for each model.")
    ] = inference.DEFAULT_PROFILE_RUNS,
    threads: Annotated[
        int, Option("--threads", metavar="N", help="Number of threads in each process.")
    ] = inference.DEFAULT_PROFILE_THREADS,
    seconds: Annotated[
        float | None,
        Option(
            "--seconds",
            metavar="SECONDS",
            help="Duration of the throughput measurement and of the idle power measurement. "
            f"Default: {inference.DEFAULT_PROFILE_SECONDS:g}, or "
            f"{inference.DEFAULT_POWER_LOG_SECONDS:g} with --power-log.",
        ),
    ] = None,
    power_log: Annotated[
        Path | None,
        Option(
            "--power-log",
            metavar="FILE",
            help="A CSV file of time and watts that a power meter appends to during the run.",
        ),
    ] = None,
    watts: Annotated[
        float | None,
        Option("--watts", metavar="W", help="Estimate energy from this power above idle."),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        Argument(
            metavar="[INPUT]...",
            help="Exported models or builtin, with any captures or tables to time them on; "
            "or a table from train. Default: stdin.",
        ),
    ] = None,
    runtime: Annotated[
        inference.ExportFormat,
        Option("--runtime", help="The format in which a table's model is exported."),
    ] = inference.DEFAULT_FORMAT,
    memory_limit: Annotated[
        str | None,
        Option(
            "--memory-limit",
            metavar="SIZE",
            help="Exit with 3 if peak memory exceeds SIZE, such as 500M or 1G.",
        ),
    ] = None,
) -> None:
    """Measure a model's latency, memory, operations and energy on this machine.

    Times importing, loading, preprocessing and predicting 1,000 rows in new processes. In a pipe
    it exports the model as int8 and as float, reports both, and passes the table on.

    \b
    iotctl profile-edge model.pt flows.parquet --runs 1 --seconds 0.1 --require 'p99_ms<=500'
    """
    paths = inputs or [STDIN]
    if output_options.output and inference.find_model_paths(paths):
        raise UsageError("a model file gives no table for -o; save the report with --report FILE")

    def profile_with_progress(**report_arguments: Any) -> ReportResult:
        with console.show_progress() as progress:
            return inference.profile_model(
                paths,
                runs=runs,
                threads=threads,
                seconds=seconds,
                power_log=power_log,
                watts=watts,
                runtime=runtime,
                memory_limit=memory_limit,
                progress=progress,
                **report_arguments,
            )

    reporting.emit_report(profile_with_progress, output_options)
