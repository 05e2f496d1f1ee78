"""Report formats and requirements, which all reporting commands share, through `evaluate`."""

import base64
import json
import os
import pty
import re
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import polars as pl
import pytest
from markdown_it import MarkdownIt

import iotctl
from iotctl.errors import RequirementError, UsageError
from tests.conftest import IOTCTL
from tests.scored import build_scored_table, to_bytes

MARKUP_NAMES = [
    "<script>alert(1)</script>",
    "$\\frac{$ & 5% #1",
    "[red]a|b*c*`d`_e_ &lt;",
    "_hidden 攻撃",
    "[x](http://a.example)",
]


class ParsedPage(HTMLParser):
    """The tags, text nodes and referenced URLs of an HTML page."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def table():
    return to_bytes(*build_scored_table())


@pytest.fixture(scope="module")
def reports(run, tmp_path_factory):
    """Return a directory with every format. Without a benign class, legends show class names."""
    directory = tmp_path_factory.mktemp("reports")
    flags = [
        f"--report={directory}/r.{extension}"
        for extension in ("html", "json", "md", "parquet", "TEX")
    ]
    result = run("evaluate", *flags, stdin=to_bytes(*build_scored_table(classes=MARKUP_NAMES)))
    (directory / "terminal").write_text(result.stderr)
    return directory


def test_html_is_self_contained_and_escapes_names(reports):
    page = ParsedPage((reports / "r.html").read_text())
    assert set(MARKUP_NAMES) <= set(page.texts)
    assert {"ROC curve", "Learning curve of a", "Feature importances of a", "Recipe"} <= set(
        page.texts
    )
    assert "script" not in page.tags
    assert all(source.startswith("data:image/svg+xml;base64,") for source in page.sources)
    svg = ElementTree.fromstring(base64.b64decode(page.sources[0].partition(",")[2]))
    assert {*MARKUP_NAMES, "0.01"} <= set(svg.itertext())


def test_markdown_escapes_names(reports):
    page = ParsedPage(MarkdownIt().enable("table").render((reports / "r.md").read_text()))
    assert set(MARKUP_NAMES) <= set(page.texts)
    assert not page.tags & {"script", "a", "em", "code"}


def test_latex_escapes_names(reports):
    text = (reports / "r.TEX").read_text()
    assert r"\$\textbackslash{}frac\{\$ \& 5\% \#1 & " in text
    assert not re.search(r"(?<!\\)[$#_]|^\s*\[|<", re.sub(r"(?m)^%.*", "", text), re.MULTILINE)


def test_json_parquet_and_terminal_preserve_names(reports):
    metrics = json.loads((reports / "r.json").read_text())
    (record,) = pl.read_parquet(reports / "r.parquet").to_dicts()
    assert (
        [entry["class"] for entry in record["per_class"]]
        == metrics["classes"]
        == sorted(MARKUP_NAMES)
    )
    assert record["macro_f1"] == metrics["macro_f1"]
    assert all(name in (reports / "terminal").read_text() for name in MARKUP_NAMES)


def test_control_characters_are_replaced_in_every_format(run, tmp_path):
    classes = ["a\x1b[2J", "two\nlines", "b\x01\x7f\x9b"]
    table = to_bytes(*build_scored_table(classes=classes, models=["m\x07"]))
    paths = [tmp_path / f"r.{extension}" for extension in ("html", "md", "tex")]
    result = run("evaluate", *(f"--report={path}" for path in paths), stdin=table)
    svg = base64.b64decode(ParsedPage(paths[0].read_text()).sources[0].partition(",")[2])
    assert ElementTree.fromstring(svg).tag.endswith("svg")
    for text in (result.stderr, svg.decode(), *(path.read_text() for path in paths)):
        assert "two lines" in text and not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", text)


def test_output_table_records_metrics(run, table, tmp_path):
    result = run("evaluate", "--require", "macro_f1 >= 50%", stdin=table)
    assert result.frame.drop("row_id").equals(build_scored_table()[0])
    step = result.recipe["steps"][-1]
    json_result = run("evaluate", "--json", "-o", tmp_path / "t.parquet", stdin=table)
    assert (step["kind"], step["params"]) == ("evaluate", json_result.json)
    assert (tmp_path / "t.parquet").read_bytes() == result.stdout
    assert run("evaluate", "-q", stdin=table).stderr == ""


@pytest.mark.parametrize(
    "condition", ["macro_f1>=0.99", "per_class.scan.recall>.99", "false_alarms_per_day<=1e9"]
)
def test_failed_requirement_prints_report_and_writes_no_table(run, table, tmp_path, condition):
    conditions = ["--require", "accuracy>0.1", "--require", condition]
    result = run("evaluate", *conditions, "--report", tmp_path / "r.md", stdin=table, code=3)
    assert result.stdout == b"" and "macro-F1" in result.stderr
    assert f"not met: {re.split('[<>]', condition)[0]} " in result.stderr.splitlines()[-1]
    assert run("evaluate", *conditions, "--json", "-o", tmp_path / "t", stdin=table, code=3).json
    assert [path.name for path in tmp_path.iterdir()] == ["r.md"]


def test_percentage_equals_its_fraction(run):
    frame = pl.DataFrame({"label": ["dos"] * 1000, "prediction": ["scan"] + ["dos"] * 999})
    assert run("evaluate", "--require", "accuracy>=99.9%", stdin=frame).frame.height == 1000


def test_explain_and_train_describe_what_they_used(pipe, rows):
    trained = pipe("split --ratios 80/0/20 | train --rounds 2", rows)
    assert " training rows, sampled" in pipe("explain --rows 20", trained).stderr
    assert "2.0e-05" in pipe("train --rounds 2 --lr 0.00002,0.1", rows).stderr


def test_unknown_metric_lists_known_names(run, table):
    message = run("evaluate", "--require", "macro-f1>=0.9", stdin=table, code=2).stderr
    assert "did you mean macro_f1?" in message and "false_alarm_rate" in message
    assert len(message.splitlines()) == 2


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--report", "r.docx", ".html"),
        ("--require", "macro_f1", "in quotes"),
        ("--require", "macro_f1=>0.9", "in quotes"),
        ("--require", "macro_f1>=0,9", "in quotes"),
    ],
)
def test_bad_flags_fail_before_any_input_is_read(run, flag, value, cause):
    assert cause in run("evaluate", "missing.parquet", flag, value, code=2).stderr


def test_reports_can_be_named_by_an_iterator(table, tmp_path):
    (path := tmp_path / "t.parquet").write_bytes(table)
    iotctl.evaluate_model(path, report=(tmp_path / name for name in ["r.md"]))
    assert "macro-F1" in (tmp_path / "r.md").read_text()


def test_a_report_never_replaces_the_table(run, table, tmp_path):
    (path := tmp_path / "t.parquet").write_bytes(table)
    run("evaluate", path, "--report", path, code=2)
    assert path.read_bytes() == table


def test_terminal_gets_report_and_no_rows(table):
    controller, terminal = pty.openpty()
    process = subprocess.run(
        [IOTCTL, "evaluate"], input=table, stdout=terminal, stderr=subprocess.PIPE
    )
    os.write(terminal, b"end")
    output = os.read(controller, 4096)
    os.close(controller), os.close(terminal)
    assert (process.returncode, output) == (0, b"end") and b"macro-F1" in process.stderr


def test_api_result_matches_command(run, table, tmp_path):
    (path := tmp_path / "scored.parquet").write_bytes(table)
    result = iotctl.evaluate_model(path, report=tmp_path / "a.json", require="accuracy>0.1")
    result.write_report(str(tmp_path / "b.json"))
    iotctl.write_table(result.table, tmp_path / "output.parquet")
    expected = run("evaluate", "--json", path)
    assert result.metrics == expected.json
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    assert (tmp_path / "a.json").read_bytes() == expected.stdout
    assert (tmp_path / "output.parquet").read_bytes() == run("evaluate", path).stdout


def test_api_failed_requirement_carries_result(table, tmp_path):
    (path := tmp_path / "scored.parquet").write_bytes(table)
    with pytest.raises(RequirementError, match="macro_f1 is") as raised:
        iotctl.evaluate_model(path, require=["macro_f1>=0.99"], report=tmp_path / "r.json")
    assert raised.value.result.metrics == json.loads((tmp_path / "r.json").read_text())


@pytest.mark.parametrize("name", ["audit_table", "evaluate_model", "explain_model"])
def test_api_report_never_replaces_input(table, tmp_path, name):
    (path := tmp_path / "t.parquet").write_bytes(table)
    with pytest.raises(UsageError, match="would replace"):
        getattr(iotctl, name)(str(path), report=[path])
    with pytest.raises(UsageError, match="would replace"):
        iotctl.evaluate_model(path).write_report(path)
    assert path.read_bytes() == table


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("evaluate_model", {"split": "train"}),
        ("evaluate_model", {"report": ""}),
        ("audit_table", {"seed": -1}),
        ("explain_model", {"top": 0}),
        ("explain_model", {"rows": 9}),
    ],
)
def test_api_validates_options_before_reading(name, options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        getattr(iotctl, name)("missing.parquet", **options)
