"""Timing and checking one collective. The bandwidths are defined as in nccl-tests."""

import gc
import math
import statistics
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_device import collectives
from parallel_device._base.arrays import Array
from parallel_device._driver.device import ParallelDevice
from parallel_device._rank.context import rank, size

COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
COLLECTIVES += ["reduce", "gather", "scatter", "scan", "send"]
_ROUNDS = 5
_ROUND_SECONDS = 0.03
_WITH_GC = gc.enable  # As its setup, since timeit would switch the collector off.

Call = Callable[[Array], Any]


class Row(NamedTuple):
    nbytes: int  # Of one rank's input.
    seconds: float
    algorithm_bandwidth: float
    bus_bandwidth: float
    wrong: int


def measure(dev: ParallelDevice, kind: str, nbytes: int) -> Row:
    count, ranks = nbytes // 4, len(dev)
    outcomes = dev.unpack(dev.run(_on_rank, kind, count))
    seconds = max(float(seconds) for seconds, _ in outcomes)
    rate = 4 * count * (ranks if kind in ("all_gather", "gather") else 1) / seconds
    share = 1 if kind in ("broadcast", "reduce", "scan", "send") else (ranks - 1) / ranks
    share *= 2 if kind == "all_reduce" else 1
    return Row(4 * count, seconds, rate, rate * share, sum(int(wrong) for _, wrong in outcomes))


def time_and_check(
    kind: str, collective: Call, count: int, me: int, ranks: int, repeats: int
) -> tuple[float, int]:
    """On one rank: the median seconds per call, and how many values came out wrong."""
    x = _input(me, count)
    seconds = median_seconds(lambda: collective(x), repeats) / (2 if kind == "send" else 1)
    result, expected = collective(x), _expected(kind, count, me, ranks)
    wrong = (
        np.count_nonzero(result != expected) if np.shape(result) == np.shape(expected) else count
    )
    return seconds, int(wrong + np.count_nonzero(x != _input(me, count)))


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """The seconds for each call, as the median of five rounds that follow a warm-up."""
    _, *rounds = timeit.repeat(work, _WITH_GC, repeat=1 + _ROUNDS, number=repeats)
    return statistics.median(rounds) / repeats


def ping_pong(send: Callable[..., Any], recv: Callable[..., Any], me: int, ranks: int) -> Call:
    """A call that sends a message to a partner and gets one back, so it takes the time of two."""
    partner = _partner(me, ranks)

    def serve(x: Array) -> Any:
        send(x, partner)
        return recv(partner)

    def answer(x: Array) -> Any:
        result = recv(partner)
        send(x, partner)
        return result

    return serve if me <= partner else answer


def ours(kind: str) -> Call:
    """Our collective of that name, for the rank that is running this step."""
    if kind == "send":
        return ping_pong(collectives.send, collectives.recv, rank(), size())
    return cast(Call, getattr(collectives, kind))


def _partner(me: int, ranks: int) -> int:
    return min(me ^ 1, ranks - 1)


def _on_rank(kind: str, count: int) -> tuple[float, int]:
    collective = ours(kind)
    return time_and_check(kind, collective, count, rank(), size(), _repeats(collective, count))


def _repeats(collective: Call, count: int) -> int:
    """How many calls fill a round, as all ranks agree. That differs a thousandfold by backend."""
    x = _input(rank(), count)
    quickest = min(timeit.repeat(lambda: collective(x), _WITH_GC, repeat=3, number=1))
    return math.ceil(_ROUND_SECONDS / float(collectives.all_gather(quickest).max()))


def _input(member: int, count: int) -> Array:
    """A rank's input: whole numbers, so that sums are exact, that differ by rank and position."""
    return np.resize(np.arange(251, dtype=np.float32) + member % 16, count)


def _expected(kind: str, count: int, me: int, ranks: int) -> Any:
    inputs = (_input(member, count) for member in range(me + 1 if kind == "scan" else ranks))
    if me and kind in ("gather", "reduce"):
        return None
    if kind == "send":
        return _input(_partner(me, ranks), count)
    if kind in ("all_gather", "gather", "all_to_all"):
        return np.concatenate(
            [np.array_split(x, ranks)[me] if kind == "all_to_all" else x for x in inputs]
        )
    whole = next(inputs) if kind in ("broadcast", "scatter") else np.asarray(sum(inputs))
    return np.array_split(whole, ranks)[me] if kind.endswith("scatter") else whole
