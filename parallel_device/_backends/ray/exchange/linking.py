"""A worker's part in making wires to all the others: it makes an offer, and then hears theirs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, cast

from parallel_device._backends.ray.exchange.peer_memory import PeerMemory
from parallel_device._backends.ray.exchange.site import Done, Site
from parallel_device._backends.ray.exchange.switchboard import Switchboard
from parallel_device._backends.ray.exchange.transport import ProcessTransport
from parallel_device._backends.ray.exchange.wires import handshake
from parallel_device._backends.ray.exchange.wires.doorbell import Button, Doorbell
from parallel_device._backends.ray.exchange.wires.remote import RemoteWire, remote_capacity
from parallel_device._backends.ray.exchange.wires.shared_memory import Segment
from parallel_device._backends.ray.exchange.wires.tcp import TcpWire, tcp_capacity
from parallel_device._backends.ray.exchange.wires.tls import Tls, TlsWire, rays_tls_files
from parallel_device._backends.ray.exchange.wires.wire import Wire
from parallel_device._backends.ray.open_files import OpenFile


class LinkLimits(NamedTuple):
    """The kinds of wire that have failed, and where. Both ends must do without them."""

    unshared: frozenset[str] = frozenset()  # Nodes without shared memory.
    unreadable: frozenset[str] = frozenset()  # Nodes whose workers cannot read each other's memory.
    unreachable: frozenset[tuple[int, int]] = frozenset()  # Pairs of ranks, the lower first.

    def union(self, others: Collection[LinkLimits]) -> LinkLimits:
        return LinkLimits(*(frozenset().union(*sets) for sets in zip(self, *others, strict=True)))


class Offer(NamedTuple):
    segment: OpenFile | None  # From the first rank on each node.
    doorbell: OpenFile
    memory: PeerMemory
    address: handshake.Address | None


class Linker:
    """Makes one worker's wires. After a failed step they are in any state, and are made anew."""

    def __init__(self) -> None:
        self._tls_files = rays_tls_files()
        self._listener: handshake.Listener | None = None
        self._segment: OpenFile | None = None
        self._unlink: Callable[[], None] = lambda: None

    def meet(self, site: Site) -> None:
        rank, nodes = site.rank, site.nodes
        self.site, self._rank, self._nodes, self._node = site, rank, nodes, nodes[rank]
        self._neighbours = [other for other, node in enumerate(nodes) if node == self._node]
        self._is_direct = site.host is not None and len(self._neighbours) < len(nodes)

    def offer(self, limits: LinkLimits) -> Offer:
        self.withdraw_offer()
        self._unlink()
        self._doorbell = Doorbell()
        self._unlink = self._doorbell.close
        if self._neighbours[0] == self._rank and self._shares_memory(limits):
            with contextlib.suppress(OSError):
                self._segment = Segment.create(len(self._neighbours))
        if any(other > self._rank for other in self._far_peers(limits)):
            with contextlib.suppress(OSError):
                self._listener = handshake.Listener(cast(str, self.site.host))
        address = self._listener.address if self._listener else None
        return Offer(self._segment, self._doorbell.address, PeerMemory.own(), address)

    def link(
        self, offers: Mapping[int, Offer], limits: LinkLimits, epoch: int, secret: bytes
    ) -> LinkLimits:
        """Make the wires, and return what failed. If any rank had a failure, all start again."""
        flag, wires, failures = self._link_near(offers, limits)
        far = self._far_peers(limits)
        wires |= self._link_far(offers, far, secret)
        self._stop_listening()
        missed = {(min(self._rank, r), max(self._rank, r)) for r in far if r not in wires}
        peers = len(self._nodes) - 1
        remote = {
            other: RemoteWire(
                peers, functools.partial(self._send, other, epoch), self._doorbell.ring
            )
            for other in range(peers + 1)
            if other != self._rank and other not in wires
        }
        self.site.inboxes.clear()
        self.site.inboxes[epoch] = lambda source, *record: remote[source].arrive(*record)
        board = Switchboard({**wires, **remote}, self._doorbell, flag)
        capacity = (tcp_capacity if self._is_direct else remote_capacity)(max(peers, 1))
        self.transport = ProcessTransport(self.site, board, capacity)
        board.open()
        self._unlink = board.close
        return failures._replace(unreachable=frozenset(missed))

    def withdraw_offer(self) -> None:
        self._stop_listening()
        if self._segment is not None:
            os.close(self._segment.fd)
            self._segment = None

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def _shares_memory(self, limits: LinkLimits) -> bool:
        return len(self._neighbours) > 1 and self._node not in limits.unshared

    def _far_peers(self, limits: LinkLimits) -> list[int]:
        return [
            other
            for other, node in enumerate(self._nodes if self._is_direct else ())
            if node != self._node
            and (min(self._rank, other), max(self._rank, other)) not in limits.unreachable
        ]

    def _send(self, other: int, epoch: int, record: tuple[Any, ...], done: Done) -> None:
        self.site.send(other, epoch, (self._rank, *record), done)

    def _link_near(
        self, offers: Mapping[int, Offer], limits: LinkLimits
    ) -> tuple[memoryview, dict[int, Wire], LinkLimits]:
        neighbours, here = self._neighbours, frozenset([self._node])
        address, unheard = offers[neighbours[0]].segment, memoryview(bytearray(1))
        if address is None:
            return unheard, {}, LinkLimits()
        me, wires = neighbours.index(self._rank), dict[int, Wire]()
        try:
            segment = Segment.attach(address, len(neighbours))
            for index, other in enumerate(neighbours):
                if index != me:
                    button = Button(offers[other].doorbell.open("r+b"))
                    wires[other] = segment.wire(me, index, button)
        except OSError:
            return unheard, wires, LinkLimits(unshared=here)
        if self._node in limits.unreadable:
            return segment.flag(me), wires, LinkLimits()
        for other, wire in wires.items():
            wire.memory = offers[other].memory
        is_readable = all(offers[other].memory.is_readable() for other in wires)
        return segment.flag(me), wires, LinkLimits() if is_readable else LinkLimits(unreadable=here)

    def _link_far(
        self, offers: Mapping[int, Offer], far: list[int], secret: bytes
    ) -> dict[int, Wire]:
        if not far:
            return {}
        callers = [other for other in far if other > self._rank]
        addresses = {r: address for r in far if r < self._rank and (address := offers[r].address)}
        try:
            tls = Tls(self._tls_files) if self._tls_files else None  # They may have been renewed.
        except OSError:
            return {}  # The data then goes through Ray, and never in the clear.
        made = handshake.connect(self._rank, secret, self._listener, callers, addresses, tls)
        kind = TlsWire if tls else TcpWire
        return {other: kind(own, len(self._nodes) - 1) for other, own in made.items()}
