"""A report block that shows intervals on a time axis, drawn in HTML without matplotlib."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from html import escape
from typing import NamedTuple

LEVEL_COLOURS = ("#b3261e", "#e69f00", "#56b4e9")
MAX_TICKS = 8
MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86_400
TICK_INTERVALS_S = (
    *(1, 2, 5, 10, 15, 30),
    *(count * MINUTE_S for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR_S for count in (1, 2, 3, 6, 12)),
)
STYLESHEET = """
.timeline { display: grid; grid-template-columns: fit-content(40%) 1fr; column-gap: 1rem;
            font-size: .85rem; overflow-wrap: anywhere; padding-right: 2.5rem }
.track { position: relative; min-height: 1.5rem; border-bottom: 1px solid #e3e7ed }
.track span { position: absolute; top: .3rem; height: .9rem; min-width: 4px; border-radius: 2px }
.axis { position: relative; height: 3.2rem; border-top: 1px solid #1c2430 }
.axis span { position: absolute; white-space: pre; border-left: 1px solid #1c2430; padding: .2rem }
.legend i { display: inline-block; width: .8rem; height: .8rem; margin: 0 .3rem 0 1rem }
"""


class Interval(NamedTuple):
    """A bar of a timeline. `level` indexes its legend, and `caption` is its tooltip."""

    start: datetime
    end: datetime
    level: int
    caption: str


@dataclass(frozen=True)
class Timeline:
    """Named `rows` of intervals. `legend` names the levels, the most important first."""

    title: str
    rows: Mapping[str, Sequence[Interval]]
    legend: Sequence[str]


def render_timeline(timeline: Timeline) -> Iterator[str]:
    """Yield the HTML lines of `timeline`."""
    intervals = [interval for row in timeline.rows.values() for interval in row]
    start_s = min(interval.start for interval in intervals).timestamp()
    span_s = max(max(interval.end for interval in intervals).timestamp() - start_s, 1)
    yield f'<h2>{escape(timeline.title)}</h2><style>{STYLESHEET}</style><div class="timeline">'
    for name, row in timeline.rows.items():
        yield f'<div>{escape(name)}</div><div class="track">'
        # The most important bars are drawn last, on top of the others.
        for start, end, level, caption in sorted(row, key=lambda interval: -interval.level):
            left = (start.timestamp() - start_s) / span_s
            width = (end - start).total_seconds() / span_s
            style = f"left:{left:.3%};width:{width:.3%};background:{LEVEL_COLOURS[level]}"
            yield f'<span style="{style}" title="{escape(caption)}"></span>'
        yield "</div>"
    yield '<div></div><div class="axis">'
    for tick_s, label in _list_ticks(start_s, span_s):
        yield f'<span style="left:{(tick_s - start_s) / span_s:.3%}">{label}</span>'
    yield '</div><div></div><div class="legend">'
    for name, colour in zip(timeline.legend, LEVEL_COLOURS, strict=False):
        yield f'<i style="background:{colour}"></i>{escape(name)}'
    yield "</div></div>"


def _list_ticks(start_s: float, span_s: float) -> Iterator[tuple[int, str]]:
    """Yield round Unix times from `start_s` over `span_s`, with labels that name each new date."""
    days_s = (int(span_s / MAX_TICKS) // DAY_S + 1) * DAY_S
    interval_s = next((s for s in TICK_INTERVALS_S if span_s / s <= MAX_TICKS), days_s)
    time_format = "%T" if interval_s < MINUTE_S else "%H:%M" if interval_s < DAY_S else ""
    previous_date = None
    first_s = int(-(-start_s // interval_s) * interval_s)
    for tick_s in range(first_s, int(start_s + span_s) + 1, interval_s):
        time = datetime.fromtimestamp(tick_s, UTC)
        date_text = "" if time.date() == previous_date else f"{time:%F}"
        previous_date = time.date()
        yield tick_s, f"{time:{time_format}}\n{date_text}" if time_format else date_text
