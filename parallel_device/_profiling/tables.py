"""A profile's tables, as text and as HTML."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Sequence

from parallel_device._base.text import show_seconds

MOST_ROWS = 10
_LABEL_COLUMNS = 2  # The rest hold figures.

Table = list[list[str]]  # The first row is the header.
Stretch = tuple[str, str, str, float, float]  # The activity, op, line, start and seconds.


class _Tally:
    """One source line and op, by rank."""

    def __init__(self) -> None:
        self.calls: dict[int, int] = defaultdict(int)
        self.busy: dict[int, float] = defaultdict(float)
        self.waiting: dict[int, float] = defaultdict(float)


def by_line(tracks: Sequence[Sequence[Stretch]]) -> Table:
    """For each source line and op: the time on the rank where it took longest."""
    tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
    for rank, track in enumerate(tracks):
        for activity, op, line, _, seconds in track:
            tally = tallies[line, op]
            if activity == "waiting":
                tally.waiting[rank] += seconds
            else:
                tally.calls[rank] += 1
                tally.busy[rank] += seconds
    longest = {key: max(tally.busy.values()) for key, tally in tallies.items() if tally.busy}
    table = [["line", "op", "calls", "time", "waiting"]]
    for key in sorted(longest, key=lambda key: -longest[key])[:MOST_ROWS]:
        calls, waited = max(tallies[key].calls.values()), tallies[key].waiting.values()
        table.append([*key, str(calls), *map(show_seconds, [longest[key], max(waited, default=0)])])
    return note_the_rest(table, len(longest))


def note_the_rest(table: Table, total: int) -> Table:
    """Add a last row that says how many of the `total` rows are left out, if any are."""
    if (rest := total - len(table) + 1) > 0:
        table.append(["...", f"{rest} more", *[""] * (len(table[0]) - _LABEL_COLUMNS)])
    return table


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    specs = [f"{'<' if i < _LABEL_COLUMNS else '>'}{width}" for i, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in table)


def as_html(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    head, *body = table
    return f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in body)}</table>"
