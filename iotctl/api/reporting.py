"""The result of the functions that report, and their shared `report` and `require` options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from iotctl.api.validation import PathLike, check_choice, select_paths, to_paths, to_strings
from iotctl.errors import IotctlError, RequirementError, UsageError, format_list
from iotctl.io.atomic import write_atomic
from iotctl.io.guard import check_outputs, to_path

if TYPE_CHECKING:
    from iotctl.reports.report import Report
    from iotctl.reports.requirements import Requirement
    from iotctl.table.recipe import Recipe
    from iotctl.table.steps.kind import StepKind
    from iotctl.table.table import Table

type ReportPaths = PathLike | Sequence[PathLike] | None
type Conditions = str | Sequence[str] | None
FigureFormat = Literal["pdf", "svg", "png"]

DEFAULT_FIGURE_FORMAT: FigureFormat = "pdf"


class ReportResult:
    """The result of a function that reports, such as `evaluate_model` or `summarize_alerts`.

    Attributes:
        metrics: The content of `--json`, as dictionaries, lists, numbers and strings.
        report: The tables, notes and plots that `write_report` renders. Not part of the API.
        has_table: False only if the input was a model file or an alert log.
    """

    def __init__(self, report: Report, table: Table | None, input_paths: Sequence[Path]) -> None:
        self.metrics: Mapping[str, Any] = report.metrics
        self.has_table = table is not None
        self.report = report
        self._table = table
        self._input_paths = input_paths

    def __repr__(self) -> str:
        return f"<ReportResult: {self.report.title}>"

    @property
    def table(self) -> Table:
        """The table for the next stage, with `metrics` as the last step of its recipe."""
        if self._table is None:
            raise IotctlError("the result has no table, because the input was not a table")
        return self._table

    def write_report(self, path: PathLike) -> None:
        """Write the report atomically, in the format of the extension of `path`.

        Args:
            path: A name that ends in .html, .json, .md, .parquet, .pdf or .tex.

        Example:
            >>> iotctl.evaluate_model("scored.parquet").write_report("scores.md")
        """
        from iotctl.reports.formats import get_renderer

        path = to_path(path, "--report")
        _check_report_paths([path], self._input_paths)
        write_atomic(path, get_renderer(path)(self.report))

    def write_figures(
        self, directory: PathLike, *, format: FigureFormat = DEFAULT_FIGURE_FORMAT
    ) -> list[Path]:
        """Write each figure of an evaluation as one file, and return the paths.

        Args:
            directory: The directory, which is created if it does not exist.
            format: `pdf`, `svg` or `png`.

        Example:
            >>> paths = iotctl.evaluate_model("scored.parquet").write_figures("figures")
            >>> paths[0].name
            'roc.pdf'
        """
        from iotctl.reports.figures import render_figure

        check_choice("--figure-format", format, get_args(FigureFormat))
        directory = _check_figure_directory(directory, [], self._input_paths)
        contents = {
            directory / f"{name}.{format}": render_figure(plot, format)
            for name, plot in self.report.figures.items()
        }
        directory.mkdir(exist_ok=True)
        check_outputs({"--figures": list(contents)}, self._input_paths)
        for path, content in contents.items():
            write_atomic(path, content)
        return list(contents)


class FailedRequirementError(RequirementError):
    """A `require` condition is false. `result` holds the metrics that failed it."""

    result: ReportResult


@dataclass(frozen=True)
class ReportRequest:
    """Validated `report` and `require` options. Create it before the work, with `from_options`."""

    report_paths: Sequence[Path]
    requirements: Sequence[Requirement]
    input_paths: Sequence[Path]
    figure_directory: Path | None = None
    figure_format: FigureFormat = DEFAULT_FIGURE_FORMAT

    @staticmethod
    def from_options(report: ReportPaths, require: Conditions, inputs: object) -> ReportRequest:
        """Validate `report` and `require`. No report may replace a file among `inputs`."""
        from iotctl.reports.requirements import Requirement

        requirements = [Requirement.parse(text) for text in to_strings(require)]
        report_paths = to_paths(report, "--report")
        input_paths = select_paths(inputs, "an input path")
        _check_report_paths(report_paths, input_paths)
        return ReportRequest(report_paths, requirements, input_paths)

    def add_figures(self, directory: PathLike | None, format: FigureFormat) -> ReportRequest:
        """Return the request with figures of `format` in `directory`, unless that is None."""
        check_choice("--figure-format", format, get_args(FigureFormat))
        if directory is None:
            return self
        directory = _check_figure_directory(directory, self.report_paths, self.input_paths)
        return replace(self, figure_directory=directory, figure_format=format)

    def build_result(
        self,
        kind: StepKind[Any] | None,
        report: Report,
        table: Table | None,
        sources: Sequence[Recipe] = (),
    ) -> ReportResult:
        """Record `report` in `table` as a step of `kind`, and write the requested report files.

        The report gets the provenance of `sources`, which default to the recipe of `table`.

        Raises:
            FailedRequirementError: A requirement is false. The report files are still written.
        """
        from iotctl.reports.requirements import find_failed_requirements
        from iotctl.table.recipe import to_json_value

        if table is not None:
            from iotctl.reports.provenance import add_provenance

            report = add_provenance(report, sources or [table.recipe])
        report = replace(report, metrics=to_json_value(report.metrics))
        failures = find_failed_requirements(self.requirements, report)
        if kind and table is not None:
            table = table.add_step(kind, report.metrics)
        result = ReportResult(report, table, self.input_paths)
        if self.figure_directory and self.figure_directory.is_dir():
            paths = [self.figure_directory / f"{n}.{self.figure_format}" for n in report.figures]
            check_outputs({"--report": self.report_paths, "--figures": paths})
        for path in self.report_paths:
            result.write_report(path)
        if self.figure_directory:
            result.write_figures(self.figure_directory, format=self.figure_format)
        if failures:
            error = FailedRequirementError(f"not met: {format_list(failures, 4)}")
            error.result = result
            raise error
        return result


def _check_report_paths(paths: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Raise unless each of `paths` has a known extension and replaces none of `inputs`."""
    from iotctl.reports.formats import get_renderer

    for path in paths:
        get_renderer(path)
    check_outputs({"--report": paths}, inputs)


def _check_figure_directory(
    directory: PathLike, report_paths: Sequence[Path], inputs: Sequence[Path]
) -> Path:
    """Return `directory` as a path. Raise if it is a file, or one of `report_paths` or `inputs`."""
    path = to_path(directory, "--figures")
    if path.exists() and not path.is_dir():
        raise UsageError(f"--figures {path} is not a directory; name one, such as figures/")
    check_outputs({"--report": report_paths, "--figures": path}, inputs)
    return path
