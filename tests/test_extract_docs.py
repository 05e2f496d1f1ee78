"""The column tables come from the code. To regenerate them: python -m tests.test_extract_docs"""

import re

from iotctl.capture.columns import (
    CONTEXT,
    END_REASONS,
    FLOW_FEATURES,
    HOST_FEATURES,
    PROTOCOL_FEATURES,
    VOLUME_FEATURES,
)
from iotctl.capture.skip_reasons import SKIP_REASONS
from tests.conftest import ROOT

PAGE = ROOT / "docs" / "flow-features.md"
TABLES = {
    "context": CONTEXT,
    "flow": FLOW_FEATURES,
    "protocols": PROTOCOL_FEATURES,
    "hosts": HOST_FEATURES,
    "volumes": VOLUME_FEATURES,
}


def format_table(columns):
    rows = [("Column", "Unit", "Meaning", "CICFlowMeter v4"), ("---",) * 4]
    rows += [(f"`{c.name}`", c.unit, c.meaning, c.cicflowmeter or "") for c in columns]
    width = 4 if any(column.cicflowmeter for column in columns) else 3
    return "".join(f"| {' | '.join(row[:width])} |\n" for row in rows)


def regenerate_page(page):
    pattern = r"(<!-- columns: (\w+) -->\n)(?:\|.*\n)*"
    page, count = re.subn(pattern, lambda match: match[1] + format_table(TABLES[match[2]]), page)
    assert count == len(TABLES)
    return page


def test_column_tables_match_the_code():
    page = PAGE.read_text(encoding="utf-8")
    assert page == regenerate_page(page), __doc__


def test_every_reason_is_documented():
    pages = PAGE.read_text(encoding="utf-8") + PAGE.with_name("extract.md").read_text("utf-8")
    names = [*END_REASONS, *(name for name, _ in SKIP_REASONS.values())]
    assert [name for name in names if f"`{name}`" not in pages] == []


if __name__ == "__main__":
    PAGE.write_text(regenerate_page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
