"""Format alerts as a text table. Column widths are fixed, so that rows can be streamed."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from iotctl.detection.text import replace_unprintable

ROW_TEMPLATE = "{:<19}  {:<13}  {:>8}  {:>5}  {}"
HEADER = ROW_TEMPLATE.format("TIME (UTC)", "CLASS", "SEVERITY", "SCORE", "ALERT")
REASON_INDENT = " " * 21


@dataclass
class AlertTable:
    """Formats the alerts of one run, with a header before the first."""

    _has_header: bool = False

    def format_alerts(self, eve_lines: Iterable[str]) -> Iterator[str]:
        """Yield the table's lines for `eve_lines`."""
        for eve_line in eve_lines:
            if not self._has_header:
                self._has_header = True
                yield HEADER
            yield from map(replace_unprintable, _format_alert(eve_line))


def _format_alert(eve_line: str) -> Iterator[str]:
    """Yield the row for the alert in `eve_line`, then a line with its reasons if it has any."""
    event = json.loads(eve_line)
    alert, metadata = event["alert"], event["alert"]["metadata"]
    summary = metadata["summary"][0]
    if metadata["provisional"] == ["true"]:
        summary += " (provisional)"
    time, score = event["timestamp"][:19].replace("T", " "), f"{float(metadata['score'][0]):.2f}"
    yield ROW_TEMPLATE.format(time, alert["category"], alert["severity"], score, summary)
    if "reasons" in metadata:
        yield REASON_INDENT + ", ".join(metadata["reasons"])
