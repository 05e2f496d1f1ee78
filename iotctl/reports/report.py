"""The report model: metrics for programs, and blocks for readers.

Blocks hold unescaped text. Each renderer escapes it for its own format.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from iotctl.reports.timeline import Timeline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Whether the LaTeX form typesets a block, holds it as a comment, or omits it.
type LatexMode = Literal["typeset", "comment", "omit"]

_UNPRINTABLE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ufffe\uffff]")


@dataclass(frozen=True)
class MeanStd:
    """A `mean` and its standard deviation, if any. `decimals` overrides the default precision."""

    mean: float
    std: float | None
    decimals: int | None = None


Cell = str | int | float | MeanStd | None


@dataclass(frozen=True)
class Paragraph:
    """A paragraph of `text`, which is highlighted if it is a `warning`."""

    text: str
    warning: bool = False
    latex: LatexMode = "typeset"


@dataclass(frozen=True)
class ReportTable:
    """A table in a report.

    Attributes:
        title: The caption.
        header: The column names.
        rows: The values, with one for each name in `header`.
        bar_column: The name of a column to draw as a bar chart.
        is_heatmap: Shade each count by its fraction of the row's total.
        on_terminal: Print the table on the terminal too, not only in report files.
        bold_cells: The row and column index of each number to show in bold.
        right_aligned: The indices of text columns that are aligned like numbers.
        latex: How the LaTeX form shows the table.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    bar_column: str | None = None
    is_heatmap: bool = False
    on_terminal: bool = True
    bold_cells: Collection[tuple[int, int]] = ()
    right_aligned: Collection[int] = ()
    latex: LatexMode = "typeset"

    @property
    def is_numeric(self) -> list[bool]:
        """For each column, whether it contains a number and so is right-aligned."""
        return [
            index in self.right_aligned
            or any(isinstance(row[index], int | float | MeanStd) for row in self.rows)
            for index in range(len(self.header))
        ]

    @property
    def formatted_header(self) -> list[str]:
        """The `header`, with each name as one line of text."""
        return [format_cell(name) for name in self.header]

    @property
    def shades(self) -> list[list[float]]:
        """The opacity of each cell's background, which is 0 unless the table `is_heatmap`."""
        shades = []
        for row in self.rows:
            counts = [cell if self.is_heatmap and isinstance(cell, int) else 0 for cell in row]
            total = sum(counts)
            shades.append([count and 0.06 + 0.5 * (count / total) ** 0.5 for count in counts])
        return shades

    @property
    def formatted_rows(self) -> list[list[str]]:
        """The `rows`, with each value formatted as text."""
        return [[format_cell(cell) for cell in row] for row in self.rows]

    @property
    def bar_lengths(self) -> list[float]:
        """Each row's value in `bar_column`, as a fraction of the largest value."""
        cells = [row[self.header.index(self.bar_column)] for row in self.rows]
        values = [max(0.0, cell) if isinstance(cell, int | float) else 0.0 for cell in cells]
        max_value = max(values, default=0) or 1
        return [value / max_value for value in values]


@dataclass(frozen=True)
class Plot:
    """A plot. Only formats that show it call `draw`, so the others do not import matplotlib."""

    title: str
    draw: Callable[[Axes], None]
    size_inches: tuple[float, float] = (5.2, 3.8)


Block = Paragraph | ReportTable | Plot | Timeline


@dataclass(frozen=True)
class Report:
    """The output of a reporting command, independent of any file format.

    Attributes:
        title: The heading.
        metrics: The values that `--json` prints, the recipe stores and `--require` tests.
        blocks: The content of the terminal, HTML, PDF, Markdown and LaTeX forms.
        records: The rows of the Parquet form, if there are any.
        compared: The name and metrics of each input, if there are several. `--require` then
            tests each of them instead of `metrics`.
        figures: The plots that `--figures` writes, by file name without the extension.
    """

    title: str
    metrics: Mapping[str, Any]
    blocks: Sequence[Block]
    records: Sequence[Mapping[str, Any]]
    compared: Sequence[tuple[str, Mapping[str, Any]]] = field(default_factory=list)
    figures: Mapping[str, Plot] = field(default_factory=dict)


def format_cell(cell: Cell) -> str:
    """Format `cell` as one line without control characters. None and NaN become a hyphen."""
    if isinstance(cell, MeanStd):
        numbers = (cell.mean,) if cell.std is None else (cell.mean, cell.std)
        style = _choose_number_format(cell.mean) if cell.decimals is None else f",.{cell.decimals}f"
        return " ± ".join(format(number, style) for number in numbers)
    if cell is None or cell != cell:
        return "-"
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, float):
        return format(cell, _choose_number_format(cell))
    if isinstance(cell, int):
        return f"{cell:,}"
    return _UNPRINTABLE_CHARACTERS.sub("\ufffd", " ".join(cell.splitlines()).replace("\t", " "))


def shorten_text(text: str, max_length: int) -> str:
    """Return `text` as one line of at most `max_length` characters, without its middle if needed.

    Related names often share their start, so the end is kept too.
    """
    line, tail_length = format_cell(text), (max_length - 1) // 2
    if len(line) <= max_length:
        return line
    return f"{line[: max_length - 1 - tail_length]}…{line[-tail_length:]}"


def _choose_number_format(value: float) -> str:
    """Return the format specification with which `value` is shown."""
    if 0 < abs(value) < 5e-5:  # four decimals would round a small nonzero rate to 0
        return ".1e"
    return f",.{4 if abs(value) < 10 else 2 if abs(value) < 1000 else 0}f"
