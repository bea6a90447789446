"""One worker's wires, and who attends to them.

A thread that waits for data reads the wires itself, and hands on what is for others. If it has to
wait long, it sleeps, and the courier thread takes over. The courier also answers peers that need
something of this worker while its rank computes. Whoever touches a wire holds the `baton`.
"""

from __future__ import annotations

import collections
import os
import select
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from parallel_device._backends.ray.exchange.wires.doorbell import Doorbell
from parallel_device._backends.ray.exchange.wires.tcp import TcpWire
from parallel_device._backends.ray.exchange.wires.wire import Head, Wire
from parallel_device._base.arrays import Array
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.text import rank_table
from parallel_device._rank.waits import Sleeper, Waiter
from parallel_device.errors import UnavailableError

# Keys above these are those of groups.
PART, LETTER, FRAGMENT, RECEIPT, NOTICE, REFUSAL = range(6)

# Longer than it takes to wake, or two ranks would go on falling asleep for each other.
_SPIN_SECONDS = 0.002
# While a rank is reading the sockets itself, the courier looks only this often.
_NAP_MILLISECONDS = 2
# A flag in shared memory is not ordered with the semaphores on every CPU, so a ring might be lost.
_RECHECK_MILLISECONDS = 1000

Frames = collections.deque[tuple[int, Any]]  # Each one's digest and body.
_END = -1, b""  # It follows a peer's last frame of a cancelled collective, and is like no digest.


class Peer:
    def __init__(self, rank: int, wire: Wire) -> None:
        self.rank, self.wire = rank, wire
        self.frames: dict[int, Frames] = collections.defaultdict(collections.deque)
        self.borrower: Frames | None = None  # Its last frame, if still there, is in the wire.
        self.parts = bytearray()
        self.skips: dict[int, int] = {}  # For a group: how many `_END`s to drop frames up to.

    def put(self, key: int, check: int, head: Head, blocks: Sequence[Array] = ()) -> None:
        """Put a record on the wire. A head without blocks may exceed the wire's capacity."""
        wire, start = self.wire, 0
        while len(head) - start > wire.capacity:
            wire.put(PART, 0, head[start : start + wire.capacity])
            start += wire.capacity
        wire.put(key, check, head[start:] if start else head, blocks)

    def skip_to_end(self, key: int) -> None:
        """With the baton: drop its frames of a cancelled collective, those yet to come too."""
        frames = self.frames[key]
        while frames:
            if frames.popleft() is _END:
                return
        self.skips[key] = self.skips.get(key, 0) + 1

    def note_end(self, key: int) -> None:
        if key not in self.skips:
            self.frames[key].append(_END)
        elif (left := self.skips.pop(key) - 1) > 0:
            self.skips[key] = left


class Switchboard:
    on_record: Callable[[Peer, int, int, Any], None]  # For the keys that are not those of groups.

    def __init__(self, wires: Mapping[int, Wire], doorbell: Doorbell, flag: memoryview) -> None:
        """While `flag` is set, neighbours ring the doorbell for everything."""
        self.peers = {rank: Peer(rank, wire) for rank, wire in wires.items()}
        self.baton = new_reentrant_lock()
        self.error: Exception | None = None  # Once set, the step cannot succeed.
        self._everyone = list(self.peers.values())
        self._doorbell, self._flag = doorbell, flag
        self._sockets = [wire for wire in wires.values() if isinstance(wire, TcpWire)]
        self._sleepers: set[Sleeper] = set()
        self._moves = 0
        self._is_attended = self._awaits_sockets = self._is_closed = False

    def open(self) -> None:
        threading.Thread(target=self._serve, name="parallel-device courier", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._doorbell.ring()

    def advance(self, peer: Peer) -> bool:
        """With the baton: write what fits, and take one record. Returns whether anything moved."""
        wire = peer.wire
        has_moved = wire.push() if wire.backlog else False
        if (frames := peer.borrower) is not None:
            if frames:
                frames[-1] = frames[-1][0], memoryview(bytes(frames[-1][1]))
            peer.borrower = None
        record = wire.pull()
        if record is not None:
            key, check, body = record
            if key == PART or peer.parts:
                peer.parts += body
                if key != PART:
                    body, peer.parts = memoryview(peer.parts), bytearray()
            if key > REFUSAL:
                if key not in peer.skips:
                    peer.borrower = frames = peer.frames[key]
                    frames.append((check, body))
            elif key != PART:
                self.on_record(peer, key, check, body)
        elif not has_moved:
            return False
        self._moves += 1
        if self._sleepers:
            self._wake_sleepers()
        if self._awaits_sockets:  # More may have been read ahead, where it would not look.
            self._awaits_sockets = False
            self._doorbell.ring()
        return True

    def look(self) -> bool:
        """Advance each wire once."""
        has_moved = False
        for peer in self._everyone:
            with self.baton:
                has_moved |= self.advance(peer)
        return has_moved

    def wait(self, waits: Waiter, is_over: Callable[[], Any]) -> None:
        """Spin, and then sleep, until `is_over`, which must advance the wires that it needs."""
        moves, until = -1, 0.0
        while not is_over():
            self._is_attended = True
            if moves != self._moves:
                moves, until = self._moves, time.perf_counter() + _SPIN_SECONDS
            elif time.perf_counter() > until:
                self._sleep(waits, is_over)
                return
            else:
                os.sched_yield()  # The peer may be waiting for this very core.
            if waits.cancelled:
                waits.check_cancelled()

    def leave_to_courier(self) -> None:
        """Have the courier send what was put, since the caller will not wait for it."""
        self._doorbell.ring()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self._wake_sleepers()

    def check(self, waits: Waiter) -> None:
        for peer in self._everyone:
            if peer.wire.fault:
                self.error = self.error or broken_link(peer.rank, peer.wire.fault)
        if self.error is not None:
            waits.fail(self.error)
            waits.check_cancelled()

    def _sleep(self, waits: Waiter, is_over: Callable[[], Any]) -> None:
        def is_over_or_failed() -> Any:
            if not (outcome := is_over()):
                self.check(waits)
            return outcome

        with self.baton:
            self._sleepers.add(waits.sleeper)
        self._doorbell.ring()
        try:
            waits.until(is_over_or_failed)
        finally:
            with self.baton:
                self._sleepers.discard(waits.sleeper)
                self._listen_if_needed()

    def _wake_sleepers(self) -> None:
        for sleeper in list(self._sleepers):
            sleeper.ring()

    def _listen_if_needed(self) -> bool:
        is_needed = bool(self._sleepers) or any(peer.wire.backlog for peer in self._everyone)
        self._flag[0] = is_needed
        return is_needed

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                self._make_round()
        except Exception as error:
            self.fail(error)
        finally:
            with self.baton:
                for peer in self._everyone:
                    peer.wire.close()
                self._doorbell.close()

    def _make_round(self) -> None:
        with self.baton:
            is_needed = self._listen_if_needed()
        moves = self._moves
        while self.look() and not self._is_closed:
            self._nudge()
            moves = self._moves
        self._nudge()
        for wire in self._sockets if is_needed else ():
            wire.check_for_silence()
        self._wake_sleepers()  # A wire may have failed, or been flushed.
        self._await_news(is_needed, moves)

    def _nudge(self) -> None:
        with self.baton:
            for peer in self._everyone:
                if peer.wire.is_urgent:
                    peer.wire.is_urgent = False
                    peer.wire.nudge()

    def _await_news(self, is_needed: bool, moves: int) -> None:
        """Sleep until the doorbell or a socket stirs. `moves` is from before the last look."""
        poller, timeout = select.poll(), _RECHECK_MILLISECONDS if is_needed else None
        poller.register(self._doorbell, select.POLLIN)
        was_attended, self._is_attended = self._is_attended, False
        if was_attended and self._sockets and not self._sleepers:
            timeout = _NAP_MILLISECONDS
        else:
            self._awaits_sockets = bool(self._sockets)
            if self._sockets and moves != self._moves:  # A rank may have read ahead since then.
                timeout = 0
            for wire in self._sockets:
                if not wire.fault:
                    writable = select.POLLOUT if wire.backlog else 0
                    poller.register(wire.socket, select.POLLIN | writable)
        events, self._awaits_sockets = poller.poll(timeout), False
        if any(fd == self._doorbell.fileno() for fd, _ in events):
            self._doorbell.answer()


def broken_link(rank: int, cause: str) -> UnavailableError:
    table = rank_table({rank: f"cannot be reached: {cause}"})
    return UnavailableError(
        f"a link between workers broke.\n{table}\n"
        f"If that worker is dead, call recover() to replace it.",
        ranks=[rank],
    )
