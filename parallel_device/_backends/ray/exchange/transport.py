"""Exchange between worker processes, over one wire for each pair of ranks."""

import functools
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._backends.ray.exchange import folds, routes
from parallel_device._backends.ray.exchange.letters import Letters
from parallel_device._backends.ray.exchange.repeats import RepeatedFold, RepeatedRoute
from parallel_device._backends.ray.exchange.site import Site
from parallel_device._backends.ray.exchange.switchboard import Switchboard
from parallel_device._backends.ray.exchange.teams import Roster
from parallel_device._backends.ray.pickling import between_ranks
from parallel_device._base.arrays import Array, cut
from parallel_device._base.flat import Flat
from parallel_device._rank.commands import identity
from parallel_device._rank.mail import Mail, Message, Unfinished
from parallel_device._rank.news import Call, Notice
from parallel_device._rank.transport import Combine, Plan, Reducer, Routes, Seat, Transport
from parallel_device._rank.waits import Waiter, Waits


class ProcessTransport(Transport):
    """A worker's transport. It serves until a step fails, as others leave nothing on the wires."""

    # A report costs a Ray call, which a rank that is only a little late should not cause.
    patience = 0.01

    def __init__(self, site: Site, board: Switchboard, far_capacity: int) -> None:
        self.repeats, self.site = {}, site
        self._rank, self._board, self._letters = site.rank, board, Letters(site.rank, board)
        self._teams = Roster(board, site.rank, site.nodes, far_capacity).teams_of

    def mail(self, rank: int) -> Mail:
        return self._letters.mail

    def on_this_node(self, ranks: Sequence[int]) -> Sequence[int]:
        return [rank for rank in ranks if self.site.nodes[rank] == self.site.nodes[self._rank]]

    def conclude(self, seat: Seat, note: Any, combine: Combine = identity) -> Any:
        notes: list[Any] = []
        self.route(seat, {}, lambda nothing: {}, note, notes.extend)
        return combine(notes)

    def route(
        self, seat: Seat, outgoing: Routes, plan: Plan, note: Any, combine: Combine = identity
    ) -> None:
        team = self._teams(seat.call.group).whole
        routed = routes.route(seat, team, outgoing, plan, note, combine)
        if seat.recipes is not None:
            seat.recipes.append(functools.partial(RepeatedRoute.of, seat, team, routed))

    def all_reduce(self, seat: Seat, flat: Flat, reducer: Reducer) -> Array:
        teams = self._teams(seat.call.group)
        if teams.is_flat and folds.takes_one_round(teams.whole, flat):
            return self.reduce_scatter(seat, [flat] * len(seat.call.group.ranks), reducer)
        folds.all_reduce(seat, teams, flat, result := np.empty(flat.size, reducer.dtype), reducer)
        return result

    def reduce_scatter(self, seat: Seat, pieces: Sequence[Flat], reducer: Reducer) -> Array:
        teams = self._teams(seat.call.group)
        if not teams.is_flat:
            total = self.all_reduce(seat, np.concatenate(list(map(np.asarray, pieces))), reducer)
            return cut(total, [piece.size for piece in pieces])[seat.position].copy()
        result = np.empty(pieces[seat.position].size, reducer.dtype)
        folds.fold(seat, teams.whole, pieces, result, reducer)
        if seat.recipes is not None:
            recipe = functools.partial(RepeatedFold.of, seat, teams.whole, pieces, reducer)
            seat.recipes.append(recipe)
        return result

    def post(self, waits: Waits, message: Message, is_awaited: bool) -> Unfinished | None:
        if message.channel.to == self._rank:
            return super().post(waits, message, is_awaited)
        return self._letters.post(waits, message, is_awaited)

    def notify(self, to: int, notice: Notice) -> None:
        self._letters.notify(to, notice)

    def abandon(self, waits: Waiter, call: Call) -> None:
        with self._board.baton:
            for peer in self._teams(call.group).whole.peers.values():
                peer.skip_to_end(call.group.key)

    def wait(self, waits: Waiter, is_over: Callable[[], Any], source: int | None = None) -> None:
        board = self._board
        peer = board.peers.get(source)  # type: ignore[arg-type]

        def look() -> Any:
            if peer is None:
                board.look()
            else:
                with board.baton:
                    board.advance(peer)
            return is_over()

        board.wait(waits, look)

    def poll(self, waits: Waits) -> None:
        while self._board.look() and not waits.cancelled:
            pass
        self._board.check(waits)

    def flush(self, waits: Waits) -> None:
        if waits.sent or waits.entered or waits.mail.arrived:
            wires, letters = [peer.wire for peer in self._board.peers.values()], self._letters
            self.wait(waits, lambda: not letters.owed and all(w.is_flushed() for w in wires))

    def dumps(self, value: Any) -> bytes:
        return between_ranks.dumps(value)

    def loads(self, pickled: Array) -> Any:
        return between_ranks.loads(pickled.data)

    def die(self, waits: Waits) -> None:
        os.kill(os.getpid(), signal.SIGKILL)
