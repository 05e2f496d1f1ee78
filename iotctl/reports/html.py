"""Render a report as one HTML page without scripts or external resources."""

import base64
from collections.abc import Iterator
from html import escape

from iotctl import __version__
from iotctl.reports.figures import render_figure
from iotctl.reports.report import Paragraph, Report, ReportTable, format_cell
from iotctl.reports.timeline import Timeline, render_timeline

CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLESHEET = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; overflow-wrap: anywhere }
h2, figcaption { font-size: 1.05rem; font-weight: 600; margin: 1.8rem 0 .4rem }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top;
         border-bottom: 1px solid #e3e7ed }
th { border-bottom-color: #1c2430; vertical-align: bottom }
td:first-child { white-space: nowrap }
.number { text-align: right } td.number { white-space: nowrap }
.dense { font-size: 11px; white-space: nowrap } .dense th, .dense td { padding: .1rem .25rem }
.bar { width: 12rem } .bar div { height: .8rem; margin-top: .35rem; background: #0072b2 }
.warning { border-left: 4px solid #d55e00; background: #fdf3ec; padding: .5rem .8rem }
figure { display: inline-block; vertical-align: top; margin: 0 1rem 0 0; max-width: 100% }
img { width: 100% }
footer { margin-top: 3rem; color: #66707d; font-size: .85rem }
"""
MAX_FULL_SIZE_COLUMNS = 14
PIXELS_PER_INCH = 106  # three figures of column width fill a line


def to_html(report: Report) -> bytes:
    """Return `report` as a self-contained HTML page, with its plots embedded as SVG."""
    return "\n".join(_render_page(report)).encode()


def _render_page(report: Report) -> Iterator[str]:
    """Yield the lines of the page for `report`."""
    yield '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>{_escape_text(report.title)}</title><style>{STYLESHEET}</style></head><body>"
    yield f"<h1>{_escape_text(report.title)}</h1>"
    for block in report.blocks:
        if isinstance(block, Paragraph):
            yield (
                '<p class="warning">' if block.warning else "<p>"
            ) + f"{_escape_text(block.text)}</p>"
        elif isinstance(block, ReportTable):
            yield from _render_table(block)
        elif isinstance(block, Timeline):
            yield from render_timeline(block)
        else:
            title, width = _escape_text(block.title), round(block.size_inches[0] * PIXELS_PER_INCH)
            image = base64.b64encode(render_figure(block, "svg")).decode()
            yield f'<figure style="width:{width}px"><figcaption>{title}</figcaption>'
            yield f'<img alt="{title}" src="data:image/svg+xml;base64,{image}"></figure>'
    yield f"<footer>iotctl {__version__}</footer></body></html>\n"


def _render_table(table: ReportTable) -> Iterator[str]:
    """Yield the HTML lines of `table`, with its bars or heat map."""
    attributes = [' class="number"' if numeric else "" for numeric in table.is_numeric]
    header = "".join(
        f"<th{attribute}>{_escape_text(name)}</th>"
        for attribute, name in zip(attributes, table.header, strict=True)
    )
    opening_tag = '<table class="dense">' if len(attributes) > MAX_FULL_SIZE_COLUMNS else "<table>"
    yield f"<h2>{_escape_text(table.title)}</h2><section>{opening_tag}<tr>{header}</tr>"
    lengths = table.bar_lengths if table.bar_column else []
    for index, (texts, shades) in enumerate(zip(table.formatted_rows, table.shades, strict=True)):
        cells = []
        for column, (attribute, shade) in enumerate(zip(attributes, shades, strict=True)):
            style = f' style="background:rgba(0,114,178,{shade:.2f})"' if shade else ""
            text = escape(texts[column])
            text = f"<b>{text}</b>" if (index, column) in table.bold_cells else text
            cells.append(f"<td{attribute}{style}>{text}</td>")
        if lengths:
            cells.append(f'<td class="bar"><div style="width:{lengths[index]:.1%}"></div></td>')
        yield f"<tr>{''.join(cells)}</tr>"
    yield "</table></section>"


def _escape_text(text: str) -> str:
    """Return HTML that shows `text` on one line, without control characters."""
    return escape(format_cell(text))
