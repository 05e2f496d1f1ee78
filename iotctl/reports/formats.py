"""Render a report as JSON, Markdown or Parquet, and select the format by extension."""

import io
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from iotctl.errors import UsageError, format_list
from iotctl.reports.html import to_html
from iotctl.reports.latex import to_latex
from iotctl.reports.report import Paragraph, Report, ReportTable, format_cell

# An underscore inside a word is not markup, so feature names stay readable without escapes.
MARKDOWN_SYNTAX = re.compile(
    r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+](?= )"
)
MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def to_json(report: Report) -> bytes:
    """Return the metrics of `report` as indented JSON."""
    return json.dumps(report.metrics, indent=2, allow_nan=False).encode() + b"\n"


def to_markdown(report: Report) -> bytes:
    """Return the paragraphs and tables of `report` as Markdown, with all text escaped."""

    def escape_text(text: str) -> str:
        return MARKDOWN_SYNTAX.sub(r"\\\g<0>", format_cell(text)).translate(MARKDOWN_ENTITIES)

    def format_row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    parts = [f"# {escape_text(report.title)}"]
    for block in report.blocks:
        if isinstance(block, Paragraph):
            parts.append("> " * block.warning + escape_text(block.text))
        elif isinstance(block, ReportTable):
            delimiter_row = format_row(
                "---:" if is_numeric else "---" for is_numeric in block.is_numeric
            )
            body = (
                format_row(
                    f"**{text}**" if (row, column) in block.bold_cells else escape_text(text)
                    for column, text in enumerate(cells)
                )
                for row, cells in enumerate(block.formatted_rows)
            )
            parts.append(f"## {escape_text(block.title)}")
            parts.append(
                "\n".join([format_row(map(escape_text, block.header)), delimiter_row, *body])
            )
    return ("\n\n".join(parts) + "\n").encode()


def to_pdf(report: Report) -> bytes:
    """Return `report` as a PDF file. Only this format imports matplotlib for every report."""
    from iotctl.reports import pdf

    return pdf.to_pdf(report)


def to_parquet(report: Report) -> bytes:
    """Return the records of `report` as a Parquet file."""
    import polars as pl

    pl.DataFrame(report.records, infer_schema_length=None).write_parquet(file := io.BytesIO())
    return file.getvalue()


RENDERERS: dict[str, Callable[..., bytes]] = {
    ".html": to_html,
    ".json": to_json,
    ".md": to_markdown,
    ".parquet": to_parquet,
    ".pdf": to_pdf,
    ".tex": to_latex,
}


def get_renderer(path: Path) -> Callable[[Report], bytes]:
    """Return the renderer for the extension of `path`. Raise `UsageError` if there is none."""
    if path.suffix.lower() not in RENDERERS:
        raise UsageError(f"--report {path}: the name must end in one of {format_list(RENDERERS)}")
    renderer = RENDERERS[path.suffix.lower()]
    return partial(to_latex, label=path.stem) if renderer is to_latex else renderer
