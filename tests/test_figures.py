"""Figures, PDF reports and LaTeX tables, checked with outside programs where they are installed."""

import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from PIL import Image

import iotctl
from iotctl.reports.figures import draw_plot, use_report_style
from iotctl.table.table import Table
from tests.scored import build_scored_table, to_bytes

FIGURE_NAMES = ["confusion-matrix", "importances", "precision-recall", "reliability", "roc"]
MODEL_NAMES = ["attention-cnn-lstm", "efficientnet-cbam", "cnn-lstm", "abcnn", "mlp", "gbdt"]
CLASS_NAMES = ["benign", "$\\frac{$ & 5% #1", *(f"DDoS-SynonymousIP_Flood-{n}" for n in range(32))]


def require_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed")


@pytest.fixture(scope="module")
def comparison():
    """Return the evaluation of two seeds of six models on 34 classes with long names."""
    tables = [build_scored_table(1000, seed, CLASS_NAMES, MODEL_NAMES) for seed in (0, 1)]
    return iotctl.evaluate_model([Table.from_frame(*table) for table in tables])


def test_figures_have_column_width(run, tmp_path):
    flags = ["--figures", tmp_path / "figures", "--figure-format", "png"]
    run("evaluate", *flags, stdin=to_bytes(*build_scored_table()))
    paths = sorted((tmp_path / "figures").iterdir())
    assert [path.name for path in paths] == [f"{name}.png" for name in FIGURE_NAMES]
    for path in paths:
        with Image.open(path) as image:
            assert image.width / image.info["dpi"][0] == pytest.approx(3.3, abs=0.01)


def test_legend_covers_no_curve(comparison):
    plot = comparison.report.figures["roc"]
    with use_report_style():
        draw_plot(plot, figure := Figure(plot.size_inches, layout="constrained"))
        figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    assert not legend.overlaps(figure.axes[0].get_window_extent())
    assert figure.bbox.contains(*legend.min) and figure.bbox.contains(*legend.max)


def test_roc_curve_of_tied_scores_is_drawn_at_its_true_recall():
    frame = pl.DataFrame({"label": ["benign", "dos"] * 5, "prediction": "dos", "score": 1.0})
    draw_plot(iotctl.evaluate_model(frame).report.figures["roc"], figure := Figure())
    to_pixels = figure.axes[0].transData.transform
    curve = to_pixels(figure.axes[0].lines[0].get_xydata())
    x, y = to_pixels((0.05, 0.05))  # a constant score has the diagonal as its curve
    assert np.interp(x, *curve.T) == pytest.approx(y, abs=1)


def test_figures_never_replace_a_file(run, tmp_path):
    (path := tmp_path / "roc.pdf").write_bytes(table := to_bytes(*build_scored_table(300)))
    assert "not a directory" in run("evaluate", "--figures", path, stdin=table, code=2).stderr
    assert "would replace" in run("evaluate", path, "--figures", tmp_path, code=2).stderr
    flags = ["--figures", tmp_path, "--report", tmp_path / "reliability.pdf"]
    assert "both write" in run("evaluate", *flags, stdin=table, code=2).stderr
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == table


@require_program("pdftotext")
def test_pdf_report_has_tables_and_plots(tmp_path):
    result = iotctl.evaluate_model(
        Table.from_frame(*build_scored_table()), report=tmp_path / "r.pdf"
    )
    text = subprocess.check_output(["pdftotext", tmp_path / "r.pdf", "-"], text=True)
    expected = (f"{result.metrics['macro_f1']:.4f}", "ROC curve", "observed frequency", "one.csv")
    assert all(item in text for item in expected)


@require_program("pdflatex")
def test_latex_fits_two_column_article_without_shrinking(comparison, tmp_path):
    comparison.write_report(tmp_path / "tables.tex")
    # Without graphicx, nothing can shrink, so a table that is too wide is reported as overfull.
    document = r"\documentclass[twocolumn]{article}\begin{document}\input{tables}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    log = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "Overfull" not in log and "too large" not in log
