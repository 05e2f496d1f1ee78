"""Render a report as a PDF of A4 pages. matplotlib draws the text too, so LaTeX is not needed."""

import io
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D

from iotctl.reports.figures import (
    COLOURS,
    METADATA_BY_FORMAT,
    RASTER_DPI,
    draw_plot,
    use_report_style,
)
from iotctl.reports.layout import Lines, TableLayout, fit_table, split_columns, wrap_text
from iotctl.reports.report import Paragraph, Plot, Report, ReportTable, format_cell

# All lengths are in points.
POINTS_PER_INCH = 72
PAGE_WIDTH, PAGE_HEIGHT = 595, 842
MARGIN = 48
TEXT_WIDTH = PAGE_WIDTH - 2 * MARGIN
TEXT_SIZE = 7
LINE_SPACING = 1.55
LINE_HEIGHT = TEXT_SIZE * LINE_SPACING
TITLE_SIZE, HEADING_SIZE = 13, 8.5
COLUMN_GAP = 9
MAX_BAR_WIDTH = 120
PLOT_TITLE_LINES = 3
BOLD_WIDTH_FACTOR = 1.15
MIN_ROWS_AFTER_HEADING = 12  # a shorter table is never divided between pages


def to_pdf(report: Report) -> bytes:
    """Return the paragraphs, tables and plots of `report` as a PDF file."""
    metadata = {**METADATA_BY_FORMAT["pdf"], "Title": format_cell(report.title)}
    file = io.BytesIO()
    with use_report_style(), PdfPages(file, metadata=metadata) as pages:
        document = _Document(pages)
        document.add_text(report.title, TITLE_SIZE, is_bold=True)
        for is_plot, blocks in groupby(report.blocks, lambda block: isinstance(block, Plot)):
            if is_plot:
                document.add_plots([block for block in blocks if isinstance(block, Plot)])
                continue
            for block in blocks:
                if isinstance(block, Paragraph):
                    document.add_text(block.text, TEXT_SIZE, is_bold=block.warning)
                elif isinstance(block, ReportTable):
                    document.add_table(block)
        document.finish_page()
    return file.getvalue()


class _Document:
    """Places blocks from top to bottom, and starts a new page when one is full."""

    def __init__(self, pages: PdfPages) -> None:
        self._pages = pages
        self._top: float = MARGIN  # where the next block starts
        self._start_page()

    def finish_page(self) -> None:
        """Write the current page with its number, and start another."""
        self._top = PAGE_HEIGHT - MARGIN * 0.7
        self._draw_lines([str(self._pages.get_pagecount() + 1)], PAGE_WIDTH / 2, ha="center")
        self._pages.savefig(self._figure, dpi=RASTER_DPI)
        self._start_page()

    def add_text(self, text: str, size: float, is_bold: bool, keep_height: float = 0) -> None:
        """Add `text` in the font `size`, on a page that has `keep_height` left below it."""
        scale = size / TEXT_SIZE * (BOLD_WIDTH_FACTOR if is_bold else 1)
        lines = wrap_text(format_cell(text), _measure_text, TEXT_WIDTH / scale)
        self._reserve_height(len(lines) * size * LINE_SPACING + keep_height)
        self._draw_lines(lines, MARGIN, size, weight="bold" if is_bold else "normal")
        self._top += (len(lines) + 0.4) * size * LINE_SPACING

    def add_table(self, table: ReportTable) -> None:
        """Add `table`, in several parts if it is wider than the page."""
        max_width = TEXT_WIDTH - (MAX_BAR_WIDTH + COLUMN_GAP if table.bar_column else 0)
        layout = fit_table(table, _measure_text, max_width, COLUMN_GAP, BOLD_WIDTH_FACTOR)
        first_rows = [layout.header, *layout.rows[:MIN_ROWS_AFTER_HEADING]]
        keep_height = sum(map(_measure_row, first_rows)) + LINE_HEIGHT
        for index, columns in enumerate(split_columns(layout.widths, max_width, COLUMN_GAP)):
            self._top += LINE_HEIGHT / 2
            self.add_text(
                table.title + " (continued)" * bool(index), HEADING_SIZE, True, keep_height
            )
            self._add_table_part(table, layout, columns)

    def add_plots(self, plots: Sequence[Plot]) -> None:
        """Add `plots` at their own sizes, side by side where two fit."""
        rows: list[list[Plot]] = [[]]
        for plot in plots:
            width = sum(p.size_inches[0] for p in (*rows[-1], plot)) * POINTS_PER_INCH
            if rows[-1] and width > TEXT_WIDTH:
                rows.append([])
            rows[-1].append(plot)
        for row in rows:
            title_height = PLOT_TITLE_LINES * LINE_HEIGHT
            height = max(plot.size_inches[1] for plot in row) * POINTS_PER_INCH + title_height
            self._reserve_height(height)
            left: float = MARGIN
            for plot in row:
                width = min(plot.size_inches[0] * POINTS_PER_INCH, TEXT_WIDTH)
                title = wrap_text(format_cell(plot.title), _measure_text, width / BOLD_WIDTH_FACTOR)
                padding = [""] * (PLOT_TITLE_LINES - len(title))
                self._draw_lines([*padding, *title][:PLOT_TITLE_LINES], left, weight="bold")
                self._draw_plot(plot, left, self._top + title_height, width)
                left += width + COLUMN_GAP
            self._top += height + LINE_HEIGHT / 2

    def _start_page(self) -> None:
        """Create an empty page. Its coordinates are points from the top left corner."""
        self._figure = Figure((PAGE_WIDTH / POINTS_PER_INCH, PAGE_HEIGHT / POINTS_PER_INCH))
        to_fractions = Affine2D().scale(1 / PAGE_WIDTH, -1 / PAGE_HEIGHT).translate(0, 1)
        self._transform = to_fractions + self._figure.transFigure
        self._top = MARGIN

    def _reserve_height(self, height: float) -> bool:
        """Start a new page unless `height` is left on this one. Return whether it did."""
        is_full = self._top > MARGIN and self._top + height > PAGE_HEIGHT - MARGIN
        if is_full:
            self.finish_page()
        return is_full

    def _add_table_part(self, table: ReportTable, layout: TableLayout, columns: list[int]) -> None:
        """Add the `columns` of `table`, and repeat their header on each page."""
        lefts = [float(MARGIN)]
        for column in columns:
            lefts.append(lefts[-1] + layout.widths[column] + COLUMN_GAP)
        width, is_numeric = lefts[-1] - COLUMN_GAP - MARGIN, table.is_numeric
        shades, bar_lengths = table.shades, table.bar_lengths if table.bar_column else None

        def add_row(cells: Sequence[Lines], row: int | None) -> None:
            height = _measure_row(cells)
            for left, column in zip(lefts, columns, strict=False):
                column_width, lines = layout.widths[column], cells[column]
                if row is None:
                    lines = [""] * (max(map(len, cells)) - len(lines)) + lines
                elif shade := shades[row][column]:
                    cell_left, cell_width = left - COLUMN_GAP / 2, column_width + COLUMN_GAP
                    self._draw_rectangle(cell_left, cell_width, height, COLOURS[0], shade)
                self._draw_lines(
                    lines,
                    left + column_width * is_numeric[column],
                    ha="right" if is_numeric[column] else "left",
                    weight="bold" if (row, column) in table.bold_cells else "normal",
                )
            if bar_lengths and row is not None:
                bar_width = bar_lengths[row] * MAX_BAR_WIDTH
                self._draw_rectangle(lefts[-1], bar_width, LINE_HEIGHT * 0.8, COLOURS[0])
            self._top += height

        def add_rule(thickness: float) -> None:
            self._top += 1.5
            self._draw_rectangle(MARGIN, width, thickness, "black")
            self._top += 2

        for row, cells in enumerate(layout.rows):
            if self._reserve_height(_measure_row(cells)) or not row:
                add_rule(0.8)
                add_row(layout.header, None)
                add_rule(0.4)
            add_row(cells, row)
        add_rule(0.8)
        self._top += LINE_HEIGHT / 2

    def _draw_lines(self, lines: Lines, x: float, size: float = TEXT_SIZE, **style: Any) -> None:
        """Draw `lines` at `x` below the current position, with the font `size` and `style`."""
        for index, line in enumerate(lines):
            baseline = self._top + size * (1.08 + index * LINE_SPACING)
            self._figure.text(x, baseline, line, size=size, transform=self._transform, **style)

    def _draw_rectangle(
        self, left: float, width: float, height: float, colour: str, opacity: float = 1
    ) -> None:
        """Fill a rectangle whose top edge is the current position."""
        rectangle = Rectangle((left, self._top), width, height, transform=self._transform)
        rectangle.set(facecolor=colour, alpha=opacity, linewidth=0)
        self._figure.add_artist(rectangle)

    def _draw_plot(self, plot: Plot, left: float, top: float, width: float) -> None:
        """Draw `plot` with its top left corner at (`left`, `top`), in its own height."""
        height = plot.size_inches[1] * POINTS_PER_INCH
        # A layout engine on the page would move the text too, so the plot is laid out alone first.
        standalone = Figure((width / POINTS_PER_INCH, plot.size_inches[1]), layout="constrained")
        draw_plot(plot, standalone)
        standalone.draw_without_rendering()
        grid = self._figure.add_gridspec(
            3,
            3,
            width_ratios=[left, width, PAGE_WIDTH - left - width],
            height_ratios=[top, height, PAGE_HEIGHT - top - height],
        )
        draw_plot(plot, area := self._figure.add_subfigure(grid[1, 1], facecolor="none"))
        for axes, standalone_axes in zip(area.axes, standalone.axes, strict=True):
            axes.set_position(standalone_axes.get_position())


def _measure_row(cells: Sequence[Lines]) -> float:
    """Return the height of the row that holds `cells`."""
    return max(map(len, cells)) * LINE_HEIGHT


def _measure_text(text: str) -> float:
    """Return the width of `text` at `TEXT_SIZE`."""
    return sum(map(_measure_character, text))


@cache
def _measure_character(character: str) -> float:
    """Return the advance width of `character`, which includes the space at its sides."""
    font = FontProperties(size=TEXT_SIZE)
    with_character, without_character = (
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
        for text in (f"|{character}|", "||")
    )
    return with_character - without_character
