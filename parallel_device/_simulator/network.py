"""What moving data costs: a launch, hops, and bytes on the links within and between nodes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from parallel_device._simulator.machine import Machine

Load = tuple[float, float, float, float]  # Seconds out and in within the node, and then beyond it.
Flow = tuple[Sequence[int], Mapping[int, int]]  # Each of these ranks sends so many bytes to those.

_TWO_PASSES = "all_reduce", "barrier", "scan"
_CHAINS = "broadcast", "reduce"


class Cost(NamedTuple):
    seconds: float
    near: float = 0  # For how long it keeps a rank's link within the node busy.
    far: float = 0

    def then(self, other: Cost) -> Cost:
        return Cost(*map(sum, zip(self, other, strict=True)))


class Spread(NamedTuple):
    """How a group lies on the nodes."""

    ranks: int
    nodes: int
    most: int  # On one node.
    fewest: int

    @staticmethod
    def of(ranks: Sequence[int], per_node: int | None, shift: int = 0) -> Spread:
        counts = Counter((rank + shift) // (per_node or math.inf) for rank in ranks).values()
        return Spread(len(ranks), len(counts), max(counts), min(counts))


def collective_cost(machine: Machine, kind: str, spread: Spread, whole: float) -> Cost:
    """The cost of a collective on a buffer of `whole` bytes, which for a gather is its result."""
    if spread.ranks == 1:
        return Cost(0)
    cost = (_nccl if machine.algorithms == "nccl" else _ideal)(machine, kind, spread, whole)
    return cost._replace(seconds=machine.collective_launch_seconds + cost.seconds)


def _ideal(machine: Machine, kind: str, spread: Spread, whole: float) -> Cost:
    """The best of a ring, a tree, and a ring in each node followed by one between them."""

    def leg(is_far: bool, hops: float, nbytes: float) -> Cost:
        wire = nbytes / _bandwidth(machine, is_far)
        seconds = _latency(machine, 0 if is_far else hops, hops * is_far) + wire
        return Cost(seconds, 0, wire) if is_far else Cost(seconds, wire, 0)

    def ring(is_far: bool, members: int, nbytes: float) -> Cost:
        return leg(is_far, members - 1, nbytes * (members - 1) / members)

    (ranks, nodes, most, fewest), is_far = spread, spread.nodes > 1
    # Each device in a node takes its own share of the buffer between the nodes.
    between = min(ring(True, nodes, whole / fewest), leg(True, _depth(nodes), whole / fewest))
    one_pass = min(ring(is_far, ranks, whole), ring(False, most, whole).then(between))
    if kind in _TWO_PASSES:
        return min(one_pass.then(one_pass), leg(is_far, 2 * _depth(ranks), 2 * whole))
    if kind in _CHAINS:
        chain, tree = leg(is_far, ranks - 1, whole), leg(is_far, _depth(ranks), 2 * whole)
        return min(chain, tree, one_pass.then(one_pass))
    return one_pass


def _nccl(machine: Machine, kind: str, spread: Spread, whole: float) -> Cost:
    """The cost of NCCL's rings, which use every member's adapter, or of its tree of nodes."""
    (ranks, nodes, most, fewest), passes = spread, 1 + (kind in _TWO_PASSES)
    moved = passes * whole * (1 if kind in _CHAINS else 1 - 1 / ranks)
    near, far = (moved, 0.0) if nodes == 1 else (moved * (1 - 1 / most), moved / fewest)
    latency = passes * _latency(machine, ranks - nodes, nodes - 1)
    ring = _pipelined(
        machine, latency, near / _bandwidth(machine, False), far / _bandwidth(machine, True)
    )
    if passes == 1:
        return ring
    within = 2 * whole * (1 - 1 / most) / machine.link_bandwidth
    if machine.switch_bandwidth:  # The whole buffer goes up, and the rank's own share of the sum.
        within = min(within, whole * (1 + 1 / most) / machine.switch_bandwidth)
    between = 2 * whole * (1 - 1 / nodes) / fewest / _bandwidth(machine, True)
    return min(
        ring, _pipelined(machine, 2 * _latency(machine, most - 1, _depth(nodes)), within, between)
    )


def transfer_cost(machine: Machine, flows: Iterable[Flow]) -> tuple[float, dict[int, Load]]:
    """The time of direct transfers, which the busiest port decides, and each rank's load."""
    ports = _ports(flows, machine.devices_per_node or math.inf)
    slowest, loads = None, dict[int, list[float]]()
    for (rank, port), (peers, nbytes) in ports.items():
        if peers:
            is_far = port > 1
            wire = loads.setdefault(rank, [0.0] * 4)[port] = nbytes / _bandwidth(machine, is_far)
            # NCCL takes up its peers one after another.
            hops = peers if machine.algorithms == "nccl" else 1
            latency = _latency(machine, hops - is_far, is_far)
            slowest = max(slowest or 0, _pipelined(machine, latency, wire, 0).seconds)
    seconds = 0 if slowest is None else machine.collective_launch_seconds + slowest
    return seconds, {rank: (a, b, c, d) for rank, (a, b, c, d) in loads.items()}


def _ports(flows: Iterable[Flow], per_node: float) -> dict[tuple[int, int], tuple[int, int]]:
    """The peers and bytes of each rank's ports, numbered as in a `Load`."""
    ports: dict[tuple[int, int], tuple[int, int]] = {}

    def add(rank: int, port: int, peers: int, nbytes: int) -> None:
        before = ports.get((rank, port), (0, 0))
        ports[rank, port] = before[0] + peers, before[1] + nbytes

    for sources, row in flows:
        senders, is_sender = Counter(source // per_node for source in sources), set(sources)
        receivers, received, total = Counter[float](), Counter[float](), sum(row.values())
        for to, nbytes in row.items():
            node = to // per_node
            receivers[node] += 1
            received[node] += nbytes
            near, far = senders[node] - (to in is_sender), len(sources) - senders[node]
            add(to, 1, near, near * nbytes)
            add(to, 3, far, far * nbytes)
        for source in sources:
            node = source // per_node
            add(source, 0, receivers[node] - (source in row), received[node] - row.get(source, 0))
            add(source, 2, len(row) - receivers[node], total - received[node])
    return ports


def _pipelined(machine: Machine, latency: float, near: float, far: float) -> Cost:
    """The quicker of two protocols: one starts at once, and the other has all the bandwidth."""
    wire = max(near, far)
    return Cost(latency + min(wire / machine.eager_share, machine.bulk_seconds + wire), near, far)


def _latency(machine: Machine, near_hops: float, far_hops: float) -> float:
    return near_hops * machine.link_latency + far_hops * machine.network_latency


def _bandwidth(machine: Machine, is_far: bool) -> float:
    return machine.network_bandwidth * machine.network_share if is_far else machine.link_bandwidth


def _depth(members: int) -> int:
    return math.ceil(math.log2(members))
