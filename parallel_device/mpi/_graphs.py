"""Graph topologies: who a rank's neighbours are, when they are listed edge by edge."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from parallel_device.mpi._constants import ERR_ARG, ERR_TOPOLOGY, UNWEIGHTED, WEIGHTS_EMPTY
from parallel_device.mpi._errors import failure
from parallel_device.mpi._handle import CommHandle, check_rank
from parallel_device.mpi._session import Place

Edge = tuple[int, int, int]  # The source, the destination and the weight.


class Graph(NamedTuple):
    sources: list[int]
    destinations: list[int]
    weights: tuple[list[int], list[int]] | None = None  # Of the edges in, and of those out.
    adjacency: list[list[int]] | None = None  # Every rank's neighbours, unless it is distributed.
    is_matched: bool = True  # Whether each edge is known at both of its ends.


class GraphQueries(CommHandle):
    def Get_dims(self) -> tuple[int, int]:
        return self.nnodes, self.nedges

    def Get_topo(self) -> tuple[list[int], list[int]]:
        adjacency = _graph_of(self._place).adjacency or []
        return list(itertools.accumulate(map(len, adjacency))), list(itertools.chain(*adjacency))

    def Get_neighbors(self, rank: int) -> list[int]:
        adjacency = _graph_of(self._place).adjacency or []
        return list(adjacency[check_rank(self._place, rank, "rank")])

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    dims, topo = property(Get_dims), property(Get_topo)
    index, edges = property(lambda self: self.topo[0]), property(lambda self: self.topo[1])
    nnodes, nedges = property(lambda self: len(self.index)), property(lambda self: len(self.edges))


class DistributedGraphQueries(CommHandle):
    def Get_dist_neighbors(self) -> tuple[list[int], list[int], Any]:
        sources, destinations, weights, *_ = _graph_of(self._place)
        return list(sources), list(destinations), weights and tuple(map(list, weights))

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        sources, destinations, weights, *_ = _graph_of(self._place)
        return len(sources), len(destinations), weights is not None


def _graph_of(place: Place) -> Graph:
    graph: Graph | None = place.graph
    if graph is None:
        raise failure(ERR_TOPOLOGY, "The communicator has no graph topology.")
    return graph


def adjacency_of(place: Place, index: Sequence[int], edges: Sequence[int]) -> list[list[int]]:
    """Each rank's neighbours. `index` has where its edges end, and may also begin with 0."""
    ends, edges = list(map(operator.index, index)), list(map(operator.index, edges))
    if ends and ends[0] == 0 and ends[-1] == len(edges):
        del ends[0]
    bounds = [0, *ends]
    if len(ends) > place.size or bounds != sorted(bounds) or bounds[-1] > len(edges):
        problem = f"index {ends} does not cut {len(edges)} edges among at most {place.size} ranks."
        raise failure(ERR_ARG, problem)
    adjacency = [edges[start:stop] for start, stop in zip(bounds, ends, strict=False)]
    if not all(0 <= rank < len(ends) for ranks in adjacency for rank in ranks):
        raise failure(ERR_ARG, f"Some of the edges lead outside the graph's {len(ends)} ranks.")
    return adjacency


def whole_graph(adjacency: list[list[int]], rank: int) -> Graph:
    return Graph(adjacency[rank], adjacency[rank], None, adjacency, match(adjacency, adjacency))


def match(sources: Sequence[list[int]], destinations: Sequence[list[int]]) -> bool:
    """Whether all the ranks' lists of each kind name the same edges."""
    coming = collections.Counter((s, to) for to, ranks in enumerate(sources) for s in ranks)
    going = collections.Counter((s, to) for s, ranks in enumerate(destinations) for to in ranks)
    return coming == going


def ranks_in(place: Place, ranks: Sequence[int] | None, name: str) -> list[int]:
    return [check_rank(place, rank, name) for rank in (() if ranks is None else ranks)]


def weights_for(ranks: list[int], weights: Any) -> list[int] | None:
    if weights is None or weights is UNWEIGHTED:
        return None
    listed = [] if weights is WEIGHTS_EMPTY else list(map(operator.index, weights))
    if len(listed) != len(ranks):
        raise failure(ERR_ARG, f"Expected {len(ranks)} weights, but got {len(listed)}.")
    return listed


def edges_from(
    place: Place, sources: Any, degrees: Any, destinations: Any, weights: Any
) -> list[Edge]:
    starts, ends = ranks_in(place, sources, "A source"), ranks_in(place, destinations, "A target")
    counts = list(map(operator.index, degrees))
    if len(counts) != len(starts) or sum(counts) != len(ends) or min(counts, default=0) < 0:
        problem = f"degrees {counts} do not join {len(starts)} sources to {len(ends)} destinations."
        raise failure(ERR_ARG, problem)
    starts = [rank for rank, count in zip(starts, counts, strict=True) for _ in range(count)]
    return list(zip(starts, ends, weights_for(ends, weights) or [1] * len(ends), strict=True))


def own_part(edges: list[Edge], rank: int, is_weighted: bool) -> Graph:
    coming, going = ([edge for edge in edges if edge[end] == rank] for end in (1, 0))
    weights = [edge[2] for edge in coming], [edge[2] for edge in going]
    return Graph([e[0] for e in coming], [e[1] for e in going], weights if is_weighted else None)
