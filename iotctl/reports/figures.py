"""Draw plots with matplotlib, in one style and with the same bytes on every run."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from iotctl.reports.report import Plot

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

# Okabe and Ito's palette, whose colours are distinguishable with colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
LINE_STYLES = ("-", "--", "-.")  # so that curves differ in grey too
FONT_SIZE_PT = 8
RASTER_DPI = 300
# These keys would otherwise hold the current time.
METADATA_BY_FORMAT: dict[str, dict[str, Any]] = {
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
    "png": {},
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Replace the user's matplotlib settings inside the block."""
    from matplotlib import style
    from matplotlib.rcsetup import cycler

    styles = cycler(color=COLOURS * len(LINE_STYLES)) + cycler(linestyle=LINE_STYLES * len(COLOURS))
    settings = {
        "text.parse_math": False,  # a $ in a class name must not start math mode
        "svg.fonttype": "none",  # the viewer renders the text, so any script works
        "svg.hashsalt": "iotctl",
        "pdf.fonttype": 42,  # publishers reject the default, Type 3
        "font.size": FONT_SIZE_PT,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": styles,
        "lines.linewidth": 1.2,
        "legend.frameon": False,
    }
    with (
        style.context(settings, after_reset=True),
        warnings.catch_warnings(action="ignore", category=UserWarning),  # missing glyphs
    ):
        yield


def draw_plot(plot: Plot, figure: Figure | SubFigure) -> None:
    """Draw `plot` so that it fills `figure`."""
    from matplotlib.ticker import NullFormatter

    plot.draw(axes := figure.add_subplot())
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() != "linear":  # the default labels need math mode
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())


def render_figure(plot: Plot, format: str) -> bytes:
    """Return `plot`, without its title, as a file of `format`: pdf, svg or png."""
    from matplotlib.figure import Figure

    with use_report_style():
        figure = Figure(plot.size_inches, layout="constrained")
        draw_plot(plot, figure)
        file = io.BytesIO()
        figure.savefig(file, format=format, dpi=RASTER_DPI, metadata=METADATA_BY_FORMAT[format])
    return file.getvalue()
