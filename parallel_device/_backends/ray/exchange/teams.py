"""Some members of a group, who swap frames in rounds. Each frame carries its call's digest."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from parallel_device._backends.ray.exchange.switchboard import Peer, Switchboard
from parallel_device._backends.ray.exchange.wires.wire import Head
from parallel_device._base.arrays import Array
from parallel_device._rank.layout import Group
from parallel_device._rank.transport import Seat

T = TypeVar("T")

_MOST_GROUPS = 256  # A program may make new groups for ever, as with `Dup` and `Free`.


class Team:
    def __init__(
        self, board: Switchboard, key: int, me: int, peers: Mapping[int, Peer], capacity: int
    ) -> None:
        """`me` and the keys of `peers` count the members. All of them have the same `capacity`."""
        self.board, self.key, self.me, self.peers, self.capacity = board, key, me, peers, capacity
        with board.baton:  # Or a frame that comes just now could make a second queue.
            self._sources = [(peer, peer.frames[key]) for peer in peers.values()]
        self._others: Sequence[Peer] = ()
        # Set if a shortcut has sent the frames that open a route, and then given up.
        self.has_opened = False

    def heeding(self, members: Iterable[int]) -> Team:
        """Return this team as it is for a round in which only `members` send anything here."""
        team = Team(self.board, self.key, self.me, {m: self.peers[m] for m in members}, 0)
        team._others = [peer for m, peer in self.peers.items() if m not in team.peers]
        return team

    def send(self, seat: Seat, member: int, head: Head, blocks: Sequence[Array] = ()) -> None:
        """Send a member one frame. `blocks` are borrowed until the round's `receive`."""
        with self.board.baton:
            self.peers[member].put(self.key, seat.call.digest, head, blocks)

    def receive(self, seat: Seat, use: Callable[[list[Any]], T]) -> T:
        """Wait for a frame from each peer, and call `use`, which must not block or keep them."""
        waits, digest = seat.waits, seat.call.digest
        self.board.wait(waits, self._is_round_over)
        if waits.cancelled:
            waits.check_cancelled()
        with self.board.baton:
            bodies = []
            for _, frames in self._sources:
                if frames[0][0] != digest:
                    break
                bodies.append(frames.popleft()[1])
            else:
                return use(bodies)
        waits.stall(seat.call)

    def put_back(self, seat: Seat, bodies: Sequence[Any]) -> None:
        """Within `use`: leave the frames for the next `receive`."""
        for (_, frames), body in zip(self._sources, bodies, strict=True):
            frames.appendleft((seat.call.digest, body))

    def _is_round_over(self) -> bool:
        is_over, advance = True, self.board.advance
        with self.board.baton:
            for peer, frames in self._sources:
                if not frames:
                    advance(peer)
                if not frames or (peer.wire.backlog and not _is_pushed(peer)):
                    is_over = False
            for peer in self._others:
                if peer.wire.backlog and not _is_pushed(peer):
                    is_over = False
        return is_over


def _is_pushed(peer: Peer) -> bool:
    peer.wire.push()
    return not peer.wire.backlog


class Teams(NamedTuple):
    """A group on several nodes reduces within each, among their leaders, and within each again."""

    whole: Team
    local: Team
    leaders: Team | None  # Only the first member on each node has this.
    nodes: int

    @property
    def is_flat(self) -> bool:
        """Whether the stages come to one: there is one node, or each member has its own."""
        return self.nodes in (1, len(self.whole.peers) + 1)


class Roster:
    """Forms each group's teams on first use, and forgets those of groups that have fallen idle."""

    def __init__(
        self, board: Switchboard, rank: int, nodes: Sequence[str], far_capacity: int
    ) -> None:
        """`far_capacity` is a size of frame that every wire between nodes can carry."""
        self._board, self._rank, self._nodes, self._far_capacity = board, rank, nodes, far_capacity
        self.teams_of = functools.cache(self._form_teams)
        # A lane or a repeat may still hold a team that has left the cache.
        self._in_use: weakref.WeakValueDictionary[Group, Team] = weakref.WeakValueDictionary()

    def _form_teams(self, group: Group) -> Teams:
        by_node: dict[str, list[int]] = {}
        for member in group.ranks:
            by_node.setdefault(self._nodes[member], []).append(member)
        with self._board.baton:
            if self.teams_of.cache_info().currsize >= _MOST_GROUPS:
                self._forget_idle_groups()
            whole = self._in_use.get(group) or self._form_team(group, group.ranks)
            self._in_use[group] = whole
        neighbours, firsts = by_node[self._nodes[self._rank]], [r[0] for r in by_node.values()]
        local = whole if len(by_node) == 1 else self._form_team(group, neighbours)
        leaders = self._form_team(group, firsts) if local.me == 0 else None
        return Teams(whole, local, leaders, len(by_node))

    def _form_team(self, group: Group, ranks: Sequence[int]) -> Team:
        board, rank, nodes = self._board, self._rank, self._nodes
        peers = {index: board.peers[other] for index, other in enumerate(ranks) if other != rank}
        is_near = all(nodes[other] == nodes[rank] for other in ranks)
        capacities = (peer.wire.capacity for peer in peers.values())
        capacity = min(capacities, default=1 << 20) if is_near else self._far_capacity
        return Team(board, group.key, ranks.index(rank), peers, capacity)

    def _forget_idle_groups(self) -> None:
        """Drop the queues that are empty and that no team reads. The caller holds the baton."""
        self.teams_of.cache_clear()
        in_use = {group.key for group in self._in_use}
        for peer in self._board.peers.values():
            for key in peer.frames.keys() - in_use:
                if not peer.frames[key]:
                    del peer.frames[key]
