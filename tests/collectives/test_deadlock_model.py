"""Random programs of messages, collectives and requests, beside a model of how they can end."""

from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_usable

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device.collectives import ANY

pytestmark = pytest.mark.every_backend

GROUPS = [(0, 1, 2, 3), (0, 1), (1, 2, 3)]


class Op(NamedTuple):
    kind: str  # "send", "sync", "recv", "sum", "any" or "all".
    peer: object = None  # Or the group.
    tag: object = 0
    wait: bool = True


def random_program(rng):
    """A program that would end well, with a few of its calls swapped, changed or left out."""
    ranks = [[] for _ in range(4)]

    def wait():
        return bool(rng.random() < 0.6)

    for _ in range(rng.integers(2, 8)):
        if rng.random() < 0.3:
            for rank in (group := GROUPS[rng.integers(3)]):
                ranks[rank].append(Op("sum", group, wait=wait()))
        else:
            source, to, tag = (int(rng.integers(n)) for n in (4, 3, 2))
            ranks[source].append(Op(str(rng.choice(["send", "sync"])), to, tag, wait()))
            pattern = (ANY if rng.random() < 0.4 else exact for exact in (source, tag))
            ranks[to].append(Op("recv", *pattern, wait()))
        if rng.random() < 0.4:
            ranks[rng.integers(4)].append(Op("any"))
    for _ in range(rng.integers(3)):
        if ops := ranks[rng.integers(4)]:
            op = ops.pop(rng.integers(len(ops)))
            if rng.random() < 0.7:
                op = op._replace(tag=1) if rng.random() < 0.2 else op
                ops.insert(rng.integers(len(ops) + 1), op)
    return [[*ops, Op("all")] for ops in ranks]


def play(program, length):
    me, requests = pdev.rank(), []

    def check(op, result):
        if op.kind == "sum":
            assert (result == sum(op.peer)).all()
        elif op.kind == "recv":
            value, status = result
            assert op.peer in (ANY, status.source)
            assert op.tag in (ANY, status.tag)
            assert (value == 10 * status.source + status.tag).all()

    for op in program[me]:
        options = {"wait": op.wait, "tag": op.tag}
        if op.kind in ("any", "all"):
            for _ in range(len(requests) if op.kind == "all" else bool(requests)):
                index = collectives.wait_any([request for _, request in requests])
                started, request = requests.pop(index)
                assert request.done()
                check(started, request.result())
            continue
        if op.kind == "sum":
            result = collectives.all_reduce(np.full(length, me), group=op.peer, wait=op.wait)
        elif op.kind == "recv":
            result = collectives.recv(op.peer, status=True, **options)
        else:
            x = np.full(length, 10 * me + op.tag)
            result = collectives.send(x, op.peer, synchronous=op.kind == "sync", **options)
        check(op, result) if op.wait else requests.append((op, result))


class Model:
    """Every rank runs as far as it can, and then each match that the rules allow is tried."""

    def __init__(self, program):
        self.program = program

    def endings(self, matched=frozenset()):
        done, begun = {op for pair in matched for op in pair}, set()
        while len(further := self.run(done, begun)) > len(begun):
            begun = further
        if matches := list(self.matches(sorted(begun - done))):
            return set().union(*(self.endings(matched | {match}) for match in matches))
        if not all((rank, len(ops)) in begun for rank, ops in enumerate(self.program)):
            return {errors.DeadlockError}
        is_left = any(self.op(*call).kind == "send" for call in begun - done)
        return {errors.CollectiveMismatchError if is_left else None}

    def op(self, rank, index):
        return [*self.program[rank], Op("return")][index]

    def run(self, done, begun):
        reached = set()
        for rank, ops in enumerate(self.program):
            requests, taken = [], 0
            for index, op in enumerate([*ops, Op("return")]):
                reached.add((rank, index))
                if op.kind in ("any", "all"):
                    taken = len(requests) if op.kind == "all" else min(taken + 1, len(requests))
                    if sum(self.has_ended(rank, i, done, begun) for i in requests) < taken:
                        break
                elif not op.wait:
                    requests.append(index)
                elif not self.has_ended(rank, index, done, begun):
                    break
        return reached

    def has_ended(self, rank, index, done, begun):
        op = self.op(rank, index)
        if op.kind != "sum":
            return op.kind == "send" or (rank, index) in done
        turn = sum(other.peer == op.peer for other in self.program[rank][: index + 1])
        sums = [r for r, i in begun if self.op(r, i).peer == op.peer]
        return all(sums.count(member) >= turn for member in op.peer)

    def matches(self, pending):
        def fits(send, recv):
            sent, wanted = self.op(*send), self.op(*recv)
            is_pair = sent.kind in ("send", "sync") and wanted.kind == "recv"
            is_from = sent.peer == recv[0] and wanted.peer in (ANY, send[0])
            return is_pair and is_from and wanted.tag in (ANY, sent.tag)

        pairs = [(send, recv) for send in pending for recv in pending if fits(send, recv)]
        for send, recv in pairs:
            overtakes = any(r == recv and s[0] == send[0] and s < send for s, r in pairs)
            if not overtakes and not any(s == send and r < recv for s, r in pairs):
                yield send, recv


@pytest.mark.slow
def test_a_random_program_ends_as_the_model_allows(quad):
    seen = set()
    for seed in range(120):
        program = random_program(np.random.default_rng(seed))
        try:
            ending = quad.run(play, program, [1, 1, 20_000, 600_000][seed % 4], timeout=60)
        except (errors.DeadlockError, errors.CollectiveMismatchError) as error:
            ending = type(error)
        assert ending in Model(program).endings(), f"seed {seed}: {program}"
        seen.add(ending)
    assert len(seen) == 3
    assert_usable(quad)
