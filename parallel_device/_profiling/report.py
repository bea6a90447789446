"""What a profile found, and its views: a table, a trace and a picture."""

import base64
import html
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from parallel_device._base.places import local_path
from parallel_device._base.text import show_bytes, show_seconds
from parallel_device._profiling import tables
from parallel_device.errors import FailedPreconditionError

ACTIVITIES = {"compute": "#3b75af", "communication": "#ef8636", "waiting": "#c9c9c9"}


class Collective(NamedTuple):
    """One call by one group. `nbytes` is one rank's input, and `seconds` leaves out any waiting."""

    kind: str
    ranks: tuple[int, ...]
    nbytes: int
    seconds: float
    source: str


class Report:
    """Where each rank's time and memory went. Times are in seconds, and virtual on a simulator.

    Attributes:
        seconds: The length of the block.
        peak_bytes: The most memory that each rank used.
        collectives: One record per call and group, in order.
        compute_seconds, communication_seconds, waiting_seconds: Each rank's totals.
    """

    def __init__(
        self, names: Sequence[str], tracks: Mapping[int, Sequence[tables.Stretch]]
    ) -> None:
        self.seconds = 0.0
        self.peak_bytes = [0] * len(names)
        self.collectives: list[Collective] = []
        self.compute_seconds = [0.0] * len(names)
        self.communication_seconds = [0.0] * len(names)
        self.waiting_seconds = [0.0] * len(names)
        totals = self.compute_seconds, self.communication_seconds, self.waiting_seconds
        self._totals = dict(zip(ACTIVITIES, totals, strict=True))
        self._names = names
        self._tracks = tracks

    @property
    def straggler(self) -> int:
        """The rank that the others wait for: the one that computed longest."""
        return self.compute_seconds.index(max(self.compute_seconds))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome trace JSON, with a track per rank, for ui.perfetto.dev."""
        with local_path(path).open("w", encoding="utf-8") as file:
            json.dump({"traceEvents": list(self._events()), "displayTimeUnit": "ms"}, file)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the timeline, in the format that the file's suffix names."""
        self._draw(path if hasattr(path, "write") else local_path(path))

    def __str__(self) -> str:
        return "\n\n".join([self._headline(), *map(tables.as_text, self._tables())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        body = "".join(map(tables.as_html, self._tables()))
        try:
            self._draw(picture := io.BytesIO())
        except FailedPreconditionError as error:
            return f"<p>{html.escape(self._headline())}</p>{body}<p>{html.escape(str(error))}</p>"
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        return f'<img src="{source}" alt="{html.escape(self._headline())}">{body}'

    def _draw(self, file: str | os.PathLike[str] | BinaryIO) -> None:
        try:
            from parallel_device._profiling.timeline import draw
        except ModuleNotFoundError as error:
            remedy = 'pip install "parallel-device[plot]"'
            raise FailedPreconditionError(f"plot needs {error.name}: {remedy}") from error
        draw(self._tracks, ACTIVITIES, self._headline(), file)

    def _headline(self) -> str:
        text = f"{show_seconds(self.seconds)} on {len(self._names)} ranks."
        lead = max(self.compute_seconds) - min(self.compute_seconds)
        if lead > 0.01 * self.seconds:
            text += f" The straggler is rank {self.straggler},"
            text += f" with {show_seconds(lead)} more compute than the quickest."
        return text

    def _tables(self) -> tuple[tables.Table, tables.Table]:
        return self._by_rank(), tables.by_line(list(self._tracks.values()))

    def _by_rank(self) -> tables.Table:
        ranks = self._tracks
        notable = [self.straggler, self.peak_bytes.index(max(self.peak_bytes)), *ranks]
        table = [["rank", "device", *ACTIVITIES, "peak memory"]]
        for rank in sorted(list(dict.fromkeys(notable))[: tables.MOST_ROWS]):
            totals = (show_seconds(self._totals[name][rank]) for name in ACTIVITIES)
            table.append([str(rank), self._names[rank], *totals, show_bytes(self.peak_bytes[rank])])
        return tables.note_the_rest(table, len(self._names))

    def _events(self) -> Iterator[dict[str, Any]]:
        for rank, track in self._tracks.items():
            place = {"pid": 0, "tid": rank}
            title = f"rank {rank} ({self._names[rank]})"
            yield {**place, "ph": "M", "name": "thread_name", "args": {"name": title}}
            end = 0
            for activity, op, source, start, seconds in track:
                # Perfetto rounds to nanoseconds, and drops a slice that then overlaps the last.
                begin = max(round(start * 1e9), end)
                end = max(round((start + seconds) * 1e9), begin)
                label = f"waiting for {op}" if activity == "waiting" else op
                about = {"name": label, "cat": activity, "args": {"source": source}}
                yield {**place, "ph": "X", "ts": begin / 1e3, "dur": (end - begin) / 1e3, **about}
