"""Render a report as a LaTeX fragment whose tables fit a two-column article at a readable size."""

import re
from collections.abc import Iterator, Sequence
from itertools import batched, count

from iotctl.reports.layout import Lines, TableLayout, fit_table, split_columns
from iotctl.reports.report import Paragraph, Report, ReportTable, format_cell

# The widths of LaTeX's article class with two columns, which are narrower than IEEE's and ACM's.
COLUMN_WIDTH_PT = 229
TEXT_WIDTH_PT = 469
COLUMN_GAP_PT = 8
MAX_ROWS = 40  # a float cannot continue on the next page
# Approximate character widths of Computer Modern at 9 pt. Digits allow for bold type.
DEFAULT_CHARACTER_WIDTH_PT = 4.9
CHARACTER_WIDTHS_PT = {
    **dict.fromkeys("il.,:;'! ", 2.8),
    **dict.fromkeys("fjrstI()-", 3.6),
    **dict.fromkeys("ABCDEFGHJKLNOPQRSTUVXYZw+=<>±", 6.9),
    **dict.fromkeys("MWm%&#@", 8.2),
}
ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # After a row's closing \\ these would be read as its arguments.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "\ufffd": "?",
    }
)
BOOKTABS_FALLBACK = (
    r"\ifdefined\toprule\else\let\toprule\hline\let\midrule\hline\let\bottomrule\hline\fi"
)
# A one-column document has narrower lines than `TEXT_WIDTH_PT`, by up to a quarter.
SHRINK_TO_FIT = (
    r"\ifdefined\resizebox\ifdim\wd0>\linewidth"
    r"\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
)


def to_latex(report: Report, label: str) -> bytes:
    r"""Return the paragraphs and tables of `report` as a fragment for `\input`.

    The tables get the labels `tab:LABEL`, `tab:LABEL-2` and so on, from `label`. They use booktabs
    if the document loads it.
    """
    prefix = "tab:" + re.sub(r"[^A-Za-z0-9_.]+", "-", label)
    labels = (prefix if number == 1 else f"{prefix}-{number}" for number in count(1))
    lines = [f"% {format_cell(report.title)}"]
    for block in report.blocks:
        if not isinstance(block, Paragraph | ReportTable) or block.latex == "omit":
            continue
        lines.append("")
        if block.latex == "comment":
            lines += _render_comment(block)
        elif isinstance(block, Paragraph):
            text = _escape_text(block.text)
            lines.append(rf"\textbf{{{text}}}" if block.warning else text)
        else:
            lines += _render_table(block, next(labels))
    return ("\n".join(lines) + "\n").encode()


def _escape_text(text: str) -> str:
    """Return LaTeX that typesets `text` as written."""
    return re.sub("-(?=-)", "-{}", format_cell(text).translate(ESCAPES))


def _measure_text(text: str) -> float:
    """Return the approximate width of `text` in points."""
    return sum(CHARACTER_WIDTHS_PT.get(c, DEFAULT_CHARACTER_WIDTH_PT) for c in text)


def _render_comment(block: Paragraph | ReportTable) -> list[str]:
    """Return the text of `block` as comment lines."""
    if isinstance(block, Paragraph):
        return [f"% {format_cell(block.text)}"]
    rows = [block.formatted_header, *block.formatted_rows]
    return [f"% {format_cell(block.title)}", *(f"%   {'; '.join(row)}" for row in rows)]


def _render_table(table: ReportTable, label: str) -> Iterator[str]:
    """Yield the floats of `table`: in one column if it fits, else across the page, else in parts.

    The first float has `label`.
    """
    environment = "table"
    layout = fit_table(table, _measure_text, COLUMN_WIDTH_PT, COLUMN_GAP_PT)
    has_wrapped_cells = any(len(lines) > 1 for row in layout.rows for lines in row)
    if has_wrapped_cells or layout.measure_width(COLUMN_GAP_PT) > COLUMN_WIDTH_PT:
        environment = "table*"
        layout = fit_table(table, _measure_text, TEXT_WIDTH_PT, COLUMN_GAP_PT)
    max_rows = MAX_ROWS // max((len(lines) for row in layout.rows for lines in row), default=1)
    title = _escape_text(table.title)
    caption = rf"\caption{{{title}}}\label{{{label}}}"
    for columns in split_columns(layout.widths, TEXT_WIDTH_PT, COLUMN_GAP_PT):
        for rows in batched(range(len(layout.rows)), max(max_rows, 1), strict=False):
            yield rf"\begin{{{environment}}}[tbp]"
            yield rf"\centering\small\setlength{{\tabcolsep}}{{{COLUMN_GAP_PT // 2}pt}}"
            yield BOOKTABS_FALLBACK
            yield caption + r"\smallskip"
            yield from _render_tabular(table, layout, rows, columns)
            yield SHRINK_TO_FIT + r"\usebox0"
            yield rf"\end{{{environment}}}"
            caption = rf"\caption{{{title} (continued)}}"


def _render_tabular(
    table: ReportTable, layout: TableLayout, rows: Sequence[int], columns: Sequence[int]
) -> Iterator[str]:
    """Yield the lines that put the `rows` and `columns` of `table` into box 0."""
    alignments = ["r" if is_numeric else "l" for is_numeric in table.is_numeric]

    def format_cell_at(row: int, column: int) -> str:
        text = _stack_lines(layout.rows[row][column], "t", alignments[column])
        if alignments[column] == "r":
            text = re.sub(r"(?<![^ ])-(?=\d)", "$-$", text)
        if (row, column) in table.bold_cells:
            value, separator, rest = text.partition(" ")
            text = rf"\textbf{{{value}}}{separator}{rest}"
        return text

    yield rf"\sbox0{{\begin{{tabular}}{{@{{}}{''.join(alignments[c] for c in columns)}@{{}}}}"
    yield r"\toprule"
    yield _join_cells([_stack_lines(layout.header[c], "b", alignments[c]) for c in columns])
    yield r"\midrule"
    for row in rows:
        yield _join_cells([format_cell_at(row, column) for column in columns])
    yield r"\bottomrule"
    yield r"\end{tabular}}"


def _join_cells(cells: Sequence[str]) -> str:
    """Return the table row that holds `cells`, which are LaTeX."""
    return "  " + " & ".join(cells) + r" \\"


def _stack_lines(lines: Lines, position: str, alignment: str) -> str:
    """Return a cell that holds `lines`, with the vertical `position` and the `alignment`."""
    text = r"\\".join(map(_escape_text, lines))
    if len(lines) == 1:
        return text
    return rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"
