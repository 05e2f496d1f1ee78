"""Profile model files, or the model of a table, and build the report."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from iotctl.inference.model_file import ModelFormat
from iotctl.inference.model_path import resolve_model_path
from iotctl.io.temporary import get_temporary_directory
from iotctl.profiling.measure import ProfileOptions, measure_target
from iotctl.profiling.report import build_profile_report
from iotctl.profiling.targets import prepare_target
from iotctl.reports.report import Report
from iotctl.table.table import Table

type Progress = Callable[[str, float], None] | None


def profile_files(
    model_paths: Sequence[Path],
    inputs: Sequence[Path | Table],
    options: ProfileOptions,
    progress: Progress,
) -> Report:
    """Measure each of `model_paths` on the rows of `inputs`. Requirements apply to all."""
    paths_by_name = {str(path): resolve_model_path(path) for path in model_paths}
    return _profile_models(paths_by_name, list(paths_by_name), inputs, options, progress)


def profile_table(
    table: Table, runtime: ModelFormat, options: ProfileOptions, progress: Progress
) -> Report:
    """Measure the model of `table` in the format `runtime`, with int8 and with float weights.

    Requirements apply to the int8 model, which is the one that `export` writes by default.
    """
    from iotctl.export.exporter import build_model_file

    with TemporaryDirectory(dir=get_temporary_directory()) as directory:
        paths_by_name = {name: Path(directory, name) for name in ("int8", "float")}
        for name, path in paths_by_name.items():
            path.write_bytes(build_model_file(table, runtime, quantize=name == "int8").content)
        return _profile_models(paths_by_name, ["int8"], [table], options, progress)


def _profile_models(
    paths_by_name: Mapping[str, Path],
    checked_names: list[str],
    inputs: Sequence[Path | Table],
    options: ProfileOptions,
    progress: Progress,
) -> Report:
    """Measure the models `paths_by_name` on `inputs`. Requirements apply to `checked_names`."""
    run_numbers = count(1)

    def report_progress() -> None:
        if progress:
            progress("timing", next(run_numbers) / (options.runs * len(paths_by_name)))

    with TemporaryDirectory(dir=get_temporary_directory()) as directory:
        targets = {
            name: prepare_target(path, inputs, Path(directory, f"rows-{index}.arrow"))
            for index, (name, path) in enumerate(paths_by_name.items())
        }
        metrics = {
            name: measure_target(target, options, report_progress)
            for name, target in targets.items()
        }
    row_source = targets[checked_names[0]].row_source
    return build_profile_report(metrics, checked_names, options, row_source)
