"""Filling a report, from the traces of the ranks' steps and the tensors that they make."""

import functools
import gc
import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence

from parallel_device._driver.engine import Engine
from parallel_device._profiling.report import ACTIVITIES, Collective, Report
from parallel_device._profiling.tables import Stretch
from parallel_device._rank.handles import PendingParts, TensorRecord
from parallel_device._rank.meter import part_bytes
from parallel_device._rank.news import Span, Trace


class Recorder:
    """Observes an engine, which tells it of each tensor that is `made` and each step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Its lists are by running rank, and the report's by rank.
        self._running, self._spread = engine.layout.running, engine.layout.for_every_rank
        self._tracks: list[list[Stretch]] = [[] for _ in self._running]
        self.report = Report(
            engine.layout.names, dict(zip(self._running, self._tracks, strict=True))
        )
        self._totals = {activity: [0.0] * len(self._running) for activity in ACTIVITIES}
        self._held = [0] * len(self._running)  # The bytes of each rank's tensors and variables.
        self._tensors: dict[int, tuple[weakref.ref[TensorRecord], list[int]]] = {}
        self._start = 0.0

    def begin(self) -> None:
        engine = self._engine
        # Keeping a register of tensors would cost every op, so we look for them just this once.
        self.made([x for x in gc.get_objects() if type(x) is TensorRecord and x.owner is engine])
        self._peaks = engine.backend.bytes_held() or list(self._held)
        self.report.peak_bytes = self._spread(self._peaks)
        self._start = engine.backend.now()

    def end(self) -> None:
        self.report.seconds = self._engine.backend.now() - self._start

    def made(self, records: Sequence[TensorRecord]) -> None:
        for record in records:
            if not isinstance(record.parts, PendingParts) and id(record.parts) not in self._tensors:
                key, sizes = id(record.parts), [part_bytes(record.parts[r]) for r in self._running]
                self._tensors[key] = weakref.ref(record, functools.partial(self._drop, key)), sizes
                self._held = [held + size for held, size in zip(self._held, sizes, strict=True)]

    def stepped(self, traces: Sequence[Trace]) -> None:
        peaks = [
            t.peak_bytes + (0 if t.includes_held else held)
            for t, held in zip(traces, self._held, strict=True)
        ]
        self._peaks = list(map(max, self._peaks, peaks))
        self._add_step([trace.spans for trace in traces])
        self.report.peak_bytes = self._spread(self._peaks)
        for activity, totals in self._totals.items():
            getattr(self.report, f"{activity}_seconds")[:] = self._spread(totals)

    def _drop(self, key: int, reference: object) -> None:
        _, sizes = self._tensors.pop(key)
        self._held = [held - size for held, size in zip(self._held, sizes, strict=True)]

    def _add_step(self, spans_by_rank: Sequence[Sequence[Span]]) -> None:
        records = _records(itertools.chain(*spans_by_rank))
        self.report.collectives += records.values()
        first = min((spans[0][2] for spans in spans_by_rank if spans), default=0.0)
        last = max((spans[-1][3] for spans in spans_by_rank if spans), default=0.0)
        for rank, spans in enumerate(spans_by_rank):
            end = first
            for name, line, start, end, exchange in spans:
                if exchange is None:
                    self._add(rank, "compute", name, line, start, end)
                    continue
                _, ranks, key, travel = exchange
                busy = min(travel if key is None else records[key].seconds, end - start)
                self._add(rank, "waiting", name, line, start, end - busy)
                if ranks:
                    self._add(rank, "communication", name, line, end - busy, end)
            self._add(rank, "waiting", "the step to end", "", end, last)

    def _add(self, rank: int, activity: str, op: str, line: str, start: float, end: float) -> None:
        if end - start > 1e-12 or activity == "communication":
            self._totals[activity][rank] += end - start
            self._tracks[rank].append((activity, op, line, start - self._start, end - start))


def _records(spans: Iterable[Span]) -> dict[Hashable, Collective]:
    """Make one record for each collective and message, in the order in which they ended."""
    records: dict[Hashable, Collective] = {}
    ends: dict[Hashable, float] = {}
    for name, line, start, end, exchange in spans:
        if exchange is None or name == "recv" or not exchange[1]:
            continue
        nbytes, ranks, key, travel = exchange
        seconds = end - (end - travel if travel else start)  # Rounded as the clock is.
        key = object() if key is None else key
        known = records.get(key)
        if known is None:
            records[key], ends[key] = Collective(name, ranks, nbytes, seconds, line), end
        elif nbytes > known.nbytes or seconds < known.seconds:
            # The last rank to arrive does not wait, so the shortest stay is the collective's own.
            nbytes, seconds = max(nbytes, known.nbytes), min(seconds, known.seconds)
            records[key], ends[key] = known._replace(nbytes=nbytes, seconds=seconds), end
    return {key: records[key] for key in sorted(ends, key=ends.__getitem__)}
