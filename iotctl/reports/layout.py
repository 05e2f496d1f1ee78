"""Fit a table to a width by wrapping text and splitting columns, never by shrinking it."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iotctl.reports.report import ReportTable

type Lines = list[str]
type Measure = Callable[[str], float]

# The widths tried for text columns, in order, as fractions of the available width.
TEXT_WIDTH_FRACTIONS = (0.7, 0.55, 0.4, 0.3)


@dataclass(frozen=True)
class TableLayout:
    """The wrapped text of a table.

    Attributes:
        header: The lines of each column's name.
        rows: The lines of each cell.
        widths: The width of each column.
    """

    header: Sequence[Lines]
    rows: Sequence[Sequence[Lines]]
    widths: Sequence[float]

    def measure_width(self, gap: float) -> float:
        """Return the width of all columns, with `gap` between each two."""
        return sum(self.widths) + gap * (len(self.widths) - 1)


def fit_table(
    table: ReportTable, measure: Measure, max_width: float, gap: float, bold_factor: float = 1
) -> TableLayout:
    """Wrap the header of `table`, and then its text columns, until it is at most `max_width` wide.

    `measure` returns the width of a line, `gap` separates columns, and bold text is wider by
    `bold_factor`. The result can still be too wide; `split_columns` then divides it.
    """
    texts, is_numeric = table.formatted_rows, table.is_numeric
    bold_columns = {column for _, column in table.bold_cells}

    def build_layout(wraps_header: bool, text_width: float) -> TableLayout:
        rows = [
            [
                [text] if numeric else wrap_text(text, measure, text_width)
                for text, numeric in zip(row, is_numeric, strict=True)
            ]
            for row in texts
        ]
        header, widths = [], []
        for index, name in enumerate(table.formatted_header):
            width = max((measure(line) for row in rows for line in row[index]), default=0)
            width *= bold_factor if index in bold_columns else 1
            lines = [name]
            if wraps_header and measure(name) > width:
                lines = wrap_text(name, measure, min(text_width, _measure_half(name, measure)))
            header.append(lines)
            widths.append(max(width, *map(measure, lines)))
        return TableLayout(header, rows, widths)

    layout = build_layout(False, max_width)
    for fraction in TEXT_WIDTH_FRACTIONS:
        if layout.measure_width(gap) > max_width:
            layout = build_layout(True, max_width * fraction)
    return layout


def split_columns(widths: Sequence[float], max_width: float, gap: float) -> list[list[int]]:
    """Divide the columns of `widths` into groups of indices that each fit `max_width`.

    Every group starts with column 0, which names the rows. `gap` separates columns.
    """
    groups = [[0]]
    for index in range(1, len(widths)):
        used_width = sum(widths[i] + gap for i in groups[-1])
        if used_width + widths[index] > max_width and len(groups[-1]) > 1:
            groups.append([0])
        groups[-1].append(index)
    return groups


def wrap_text(text: str, measure: Measure, max_width: float) -> Lines:
    """Break `text` into lines for which `measure` gives at most `max_width`."""
    if measure(text) <= max_width:
        return [text]
    # The average character width gives a first estimate of the characters in a line.
    for length in range(int(1.2 * len(text) * max_width / measure(text)), 0, -1):
        lines = textwrap.wrap(text, length) or [""]
        if max(map(measure, lines)) <= max_width:
            return lines
    return [text]


def _measure_half(text: str, measure: Measure) -> float:
    """Return the smallest width at which `text` fits in two lines that break at a space."""
    spaces = [index for index, character in enumerate(text) if character == " "]
    widths = (max(measure(text[:index]), measure(text[index + 1 :])) for index in spaces)
    return min(widths, default=measure(text))
