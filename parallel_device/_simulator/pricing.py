"""When a collective starts and ends, from what its members bring."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from parallel_device._rank.meter import Visit
from parallel_device._rank.news import Call
from parallel_device._simulator import network
from parallel_device._simulator.alike import Crowd
from parallel_device._simulator.machine import Machine


class Price(NamedTuple):
    start: float
    seconds: float
    is_abstract: bool
    load: network.Load  # On each member's links,
    loads: Mapping[int, network.Load] = {}  # unless it has its own.


def price(machine: Machine, call: Call, crowd: Crowd, visits: Sequence[Visit]) -> Price:
    """Work out a collective's cost. It starts when its last rank arrives."""
    sets = [(ranks, visits[position]) for position, ranks in crowd.sets.items()]
    start, first = max([visit.time for _, visit in sets]), sets[0][1]
    is_abstract = any(visit.is_abstract for _, visit in sets)
    if first.traffic is None:
        if call.kind == "all_gather":
            whole = sum([len(ranks) * visit.nbytes for ranks, visit in sets])
        else:
            whole = max([visit.nbytes for _, visit in sets])
        costs = [network.collective_cost(machine, call.kind, s, whole) for s in crowd.spreads]
        seconds, near, far = max(costs)
        return Price(start, seconds, is_abstract, (near, near, far, far))
    members = call.group.ranks
    flows: list[network.Flow] = [(ranks, visit.traffic or {}) for ranks, visit in sets]
    if first.pairs is not None:  # Ranks that are alike still send to different ones.
        flows = [([members[a]], {members[b]: visits[a].nbytes}) for a, b in first.pairs]
    seconds, loads = network.transfer_cost(machine, flows)
    return Price(start, seconds, is_abstract, (0, 0, 0, 0), loads)
