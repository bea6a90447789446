"""Finding mismatches and deadlocks in what the ranks have reported. No clock is involved.

Reports may be stale, and the verdict holds all the same. If A's report waits for something that B
had not done by B's report, then A cannot pass that point until B has passed its own. A cycle of
such facts, or a chain that ends at a rank that has returned, can never resolve.

A collective may also end by being cancelled. So a report counts only if its rank had heard all that
others say they have told it about cancellations. It reports again when it does.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

from parallel_device._driver import verdicts
from parallel_device._rank.news import Call, Channel, MpiLine, Pattern, Progress, Sent, Wait
from parallel_device.errors import CollectiveMismatchError, DeadlockError, ParallelDeviceError

_NO_PROGRESS = Progress({}, {}, {}, {}, (), ())


class WaitGraph:
    """Who waits for whom, by the ranks' reports: ranks wait for events, and events for ranks.

    A rank needs any one of its events, a message any one of its senders, and a collective all its
    members. The ranks in one collective share its event, which keeps this linear.
    """

    def __init__(
        self, reports: Mapping[int, Progress], returned: Collection[int], stand_ins: Sequence[int]
    ) -> None:
        self._stand_ins = stand_ins
        self._reports = reports = {
            rank: _without_requests(report) if report.underway and rank in returned else report
            for rank, report in reports.items()
        }
        for rank in _outdated(reports) & reports.keys():
            reports[rank] = reports[rank]._replace(waits=(), underway=())
        self._uninformed = _uninformed(reports)
        for rank in self._uninformed & reports.keys():
            own = reports[rank]
            begun = [wait._replace(is_polled=False) for wait in (*own.underway, *own.waits)]
            reports[rank] = own._replace(waits=(), underway=begun if rank not in returned else ())
        self._returned = returned
        self._on_the_way = _on_the_way(reports)
        self._parties: dict[Hashable, dict[int, Wait]] = defaultdict(dict)
        self._waiters: dict[Hashable, list[int]] = defaultdict(list)
        for rank, report in sorted(reports.items()):
            for wait in *report.underway, *report.waits:
                self._parties[_event(rank, wait)][rank] = wait
            for wait in report.waits:
                self._waiters[_event(rank, wait)].append(rank)
        self._awaited = {
            event: self._yet_to_come(*next(iter(parties.items())))
            for event, parties in self._parties.items()
        }
        self._disputed = [event for event, own in self._parties.items() if _disagree(own.values())]

    def blocked(self) -> set[int]:
        """The ranks that, as far as is known, are held up by another."""
        return {
            rank
            for rank, report in self._reports.items()
            if report.waits and all(self._awaited[_event(rank, wait)] for wait in report.waits)
        }

    def fault(self) -> ParallelDeviceError | None:
        """The error for a mismatch or a deadlock, if the reports show one."""
        if self._disputed:
            absent = {
                rank: "has returned" if rank in self._returned else "was not seen to arrive"
                for rank in self._awaited[self._disputed[0]]
            }
            return verdicts.mismatch(self._parties[self._disputed[0]], absent)
        stuck, doomed = self._hopeless()
        return self._deadlock(stuck, doomed) if doomed else None

    def may_yet_move(self, ranks: set[int]) -> bool:
        """Whether any of `ranks` may move on. One with a hopeless request may poll for ever."""
        lost = {rank for event in self._hopeless()[1] for rank in self._parties[event]}
        return not ranks <= self._hopeless(lost)[0]

    def stragglers(self) -> set[int]:
        """The ranks that may still be on their way to a collective that is sure to fail."""
        stuck, doomed = self._hopeless()
        awaited = {rank for event in doomed for rank in self._awaited[event]}
        return awaited.difference(stuck, self._returned)

    def _yet_to_come(self, rank: int, wait: Wait) -> list[int]:
        """The ranks that could bring the event about, unless it needs no more of any."""
        on, turn = wait.on, wait.turn
        if isinstance(on, Call):
            key = on.group.key
            running = (r for r in on.group.ranks if self._stand_ins[r] == r)
            return [r for r in running if self._of(r).entered.get(key, 0) <= turn]
        if isinstance(on, Pattern):
            # Once a message has arrived, whatever its tag, the rank reports again.
            held, is_coming = self._of(rank).held, not on.sources.isdisjoint(self._on_the_way[rank])
            is_here = on.only in held if on.only else any(map(on.fits, held))
            return [] if is_coming or is_here else sorted(on.sources)
        theirs = self._of(on.to)
        is_held = on in theirs.held and theirs.held[on][1] <= turn
        if theirs.arrived.get(rank, 0) > turn and not is_held:
            return []
        posted = (w.on for w in (*theirs.waits, *theirs.underway) if isinstance(w.on, Pattern))
        return [] if any(pattern.fits(on) for pattern in posted) else [on.to]

    def _of(self, rank: int) -> Progress:
        return self._reports.get(rank, _NO_PROGRESS)

    def _hopeless(self, lost: Collection[int] = ()) -> tuple[set[int], set[Hashable]]:
        """Strike off every rank and event that may yet move on. Those that remain never will."""
        stuck = {rank for rank, report in self._reports.items() if report.waits}.union(lost)
        missing: dict[Hashable, int] = {}
        events_needing: dict[int, list[Hashable]] = defaultdict(list)
        rescues: dict[int, list[Hashable]] = defaultdict(list)
        for event, ranks in self._awaited.items():
            is_call = isinstance(next(iter(self._parties[event].values())).on, Call)
            missing[event] = (len(ranks) if is_call else bool(ranks)) + (event in self._disputed)
            for rank in ranks:
                events_needing[rank].append(event)
            for rank in self._may_cancel(event) if is_call and missing[event] else ():
                rescues[rank].append(event)
        free = list({*events_needing, *rescues}.difference(stuck, self._returned))

        def strike_off(event: Hashable) -> None:
            woken = stuck.intersection(self._waiters.get(event, ()))
            stuck.difference_update(woken)
            free.extend(woken)

        for event in [event for event, count in missing.items() if not count]:
            strike_off(event)
        for rank in free:
            for event in events_needing.get(rank, ()):
                missing[event] -= 1
                if not missing[event]:
                    strike_off(event)
            for event in rescues.get(rank, ()):
                if missing[event] > 0:
                    missing[event] = 0
                    strike_off(event)
        return stuck, {e for e, count in missing.items() if count > 0 and self._matters(e, stuck)}

    def _may_cancel(self, event: Hashable) -> list[int]:
        """The members that, if they can move, may yet cancel a collective. MPI's never are."""
        parties, awaited = self._parties[event], self._awaited[event]
        if event in self._disputed or self._is_mpi_collective(event):
            return []
        holders = [rank for rank, wait in parties.items() if not wait.is_polled]
        holders += self._uninformed.intersection(awaited)  # Such a rank may have cancelled it.
        # Once a member has left without the call, we do not wait for others to come and cancel it.
        return holders + awaited * all(rank not in self._returned for rank in awaited)

    def _matters(self, event: Hashable, stuck: set[int]) -> bool:
        """Whether a hopeless event is a deadlock: a rank polls it, or has no other way out."""
        waiters = self._waiters.get(event, ())
        is_polled = any(
            wait.is_polled and not self._of(rank).waits
            for rank, wait in self._parties[event].items()
        )
        # Some of a rank's threads may wait in one of MPI's collectives while others work.
        is_mpis = self._is_mpi_collective(event)
        return is_polled or is_mpis or event in self._disputed or not stuck.isdisjoint(waiters)

    def _is_mpi_collective(self, event: Hashable) -> bool:
        waits = self._parties[event].values()
        return any(isinstance(wait.on, Call) and type(wait.line) is MpiLine for wait in waits)

    def _deadlock(self, stuck: set[int], doomed: set[Hashable]) -> DeadlockError:
        culprits = {
            event: [
                rank for rank in self._awaited[event] if rank in stuck or rank in self._returned
            ]
            for event in doomed
        }
        hopes: dict[int, list[tuple[Wait, list[int]]]] = {}
        for rank in {rank for event in doomed for rank in self._parties[event]}:
            waits = self._of(rank).waits if rank in stuck else self._of(rank).underway
            events = [(wait, _event(rank, wait)) for wait in waits]
            hopes[rank] = [(wait, culprits[event]) for wait, event in events if event in doomed]
        returned = {r for ranks in culprits.values() for r in ranks if r in self._returned}
        unmatched = _unmatched(self._reports, {*hopes, *returned})
        return verdicts.deadlock(hopes, returned, unmatched)


def unreceived_messages(reports: Mapping[int, Progress]) -> CollectiveMismatchError | None:
    """The error for any messages that are left once every rank has returned."""
    left = _unmatched(reports, {rank for rank, own in reports.items() if not own.may_leave_mail})
    return verdicts.never_received(left) if left else None


def _outdated(reports: Mapping[int, Progress]) -> set[int]:
    """The ranks that have retired a group since their report, as `_rank/retiring.py` explains."""
    told = {rank: own.notices.retirements_told for rank, own in reports.items() if own.notices}
    return {
        source
        for rank, report in reports.items()
        if report.notices
        for source, heard in report.notices.retirements_heard.items()
        if source not in told or heard > told[source][rank]
    }


def _uninformed(reports: Mapping[int, Progress]) -> set[int]:
    """The ranks that, by their report, had yet to hear all that others have told them."""
    return {
        to
        for rank, report in reports.items()
        if report.notices
        for to, told in report.notices.told.items()
        if told > (((own := reports.get(to, _NO_PROGRESS).notices) and own.heard[rank]) or 0)
    }


def _on_the_way(reports: Mapping[int, Progress]) -> dict[int, set[int]]:
    """By receiver: the senders of messages that it had not seen by its report."""
    found = defaultdict(set)
    for rank, report in reports.items():
        for to, sent in report.sent.items():
            if sent.count > reports.get(to, _NO_PROGRESS).arrived.get(rank, 0):
                found[to].add(rank)
    return found


def _unmatched(reports: Mapping[int, Progress], receivers: Collection[int]) -> verdicts.Unmatched:
    found: dict[Channel, tuple[int, str]] = {}
    for to in receivers:
        for channel, (count, first) in reports.get(to, _NO_PROGRESS).held.items():
            sent = reports.get(channel.source, _NO_PROGRESS).sent.get(to) or Sent()
            if first < sent.count:
                found[channel] = count, sent.latest.get(channel, (0, 0, "an earlier line"))[2]
    for rank, report in reports.items():
        for to in filter(receivers.__contains__, report.sent):
            turn = reports.get(to, _NO_PROGRESS).arrived.get(rank, 0)
            for channel, (count, last, line) in report.sent[to].latest.items():
                if (late := min(count, last + 1 - turn)) > 0:
                    found[channel], turn = (found.get(channel, (0,))[0] + late, line), turn + late
    for rank, report in reports.items():
        for to, recalled in report.notices.recalled.items() if report.notices else ():
            # The receiver's report may be older than its dropping of them.
            theirs = reports.get(to, _NO_PROGRESS).notices
            own = [channel for channel in found if channel[:2] == (rank, to)]
            if sum(found[c][0] for c in own) <= recalled - (theirs.dropped[rank] if theirs else 0):
                found = {channel: left for channel, left in found.items() if channel not in own}
    return found


def _without_requests(report: Progress) -> Progress:
    """A failed rank's report, as if it had never started what it left unfinished."""
    calls = [wait for wait in report.underway if isinstance(wait.on, Call)]
    undone = {wait.on.group.key: wait.turn for wait in reversed(calls)}  # type: ignore[union-attr]
    return report._replace(entered={**report.entered, **undone}, underway=())


def _event(rank: int, wait: Wait) -> Hashable:
    if isinstance(wait.on, Call):
        return wait.on.group.key, wait.turn
    return rank, wait.on, wait.turn


def _disagree(waits: Collection[Wait]) -> bool:
    return len({wait.on.digest for wait in waits if isinstance(wait.on, Call)}) > 1
