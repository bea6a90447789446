"""Cancelling one call has one outcome on every member, and the step goes on."""

import itertools

import numpy as np
import pytest
from helpers import assert_usable, lists

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device.collectives import objects
from parallel_device.testing import schedule, sweep

CALLS = [
    collectives.all_reduce,
    collectives.all_gather,
    collectives.all_to_all,
    collectives.reduce_scatter,
    collectives.broadcast,
    collectives.scatter,
    collectives.gather,
    collectives.reduce,
    collectives.scan,
    objects.all_gather,
    lambda x, **options: collectives.permute(x, [(0, 1), (1, 0)], **options),
    lambda x, **options: collectives.barrier(**options),
]


@pytest.fixture
def trio(devices):
    return devices("threads", 3)


def is_cancelled(call, *args):
    try:
        call(*args)
    except errors.CollectiveCancelledError:
        return True
    return False


@pytest.mark.every_backend
def test_every_collective_can_be_given_up_and_made_again(quad):
    """Rank 0 cancels, rank 1 blocks, rank 2 has a request, and rank 3 comes late."""

    def step(length):
        me, x = pdev.rank(), np.arange(float(length)) + pdev.rank()
        for call in CALLS:
            wanted = [call(x) for _ in range(3)][-1]  # On Ray, the call now has a shortcut.
            if me == 0:
                request = call(x, wait=False)
                assert request.cancel() and request.cancel() and request.done()
                collectives.send(0, 3)
            elif me == 2:
                assert is_cancelled(call(x, wait=False).result)
            else:
                me == 1 or collectives.recv(0)
                assert is_cancelled(call, x)
            np.testing.assert_array_equal(call(x), wanted)

    for length in 4, 600_000:
        quad.run(step, length, timeout=100)
    assert_usable(quad)


def take_turns(order):
    """A baton goes round. An item is a rank, and whether it cancels or enters."""
    me, request, won = pdev.rank(), None, []
    for place, (rank, cancels) in enumerate(order):
        if rank == me:
            place and collectives.recv(order[place - 1][0])
            if cancels:
                won.append(request.cancel())
            else:
                request = collectives.all_reduce(1, wait=False)
            place + 1 == len(order) or collectives.send(0, order[place + 1][0])
    was_cancelled = is_cancelled(request.result)
    assert won in ([], [was_cancelled]) and collectives.all_reduce(2) == 6
    return was_cancelled


@pytest.mark.slow
def test_every_order_of_cancels_and_arrivals(trio):
    entries, seed = [(rank, False) for rank in range(3)], itertools.count()
    for cancellers in (0,), (0, 1), (0, 1, 2):
        cancels = [(rank, True) for rank in cancellers]
        for order in itertools.permutations(entries + cancels):
            if all(order.index((r, False)) < order.index((r, True)) for r in cancellers):
                with schedule(trio, next(seed)):
                    outcome = bool(trio.run(take_turns, order))
                assert outcome == (min(map(order.index, cancels)) < max(map(order.index, entries)))


def race(turns):
    outcomes, me = [], pdev.rank()
    for turn in range(turns):
        first = collectives.all_reduce(np.full(1 + 40_000 * (turn % 7 == 0), turn), wait=False)
        second = collectives.all_gather(turn, wait=False)
        for place, request in enumerate([second, first]):
            won = request.cancel() if (turn + place) % 5 in (me, me + 2) else None
            outcomes.append(is_cancelled(request.result) if place else won)
            assert not place or won in (None, outcomes[-1])
        assert outcomes[-1] or first.result()[0] == turn * pdev.size()
        won, outcomes[-2] = outcomes[-2], is_cancelled(second.result)
        assert won in (None, outcomes[-2])
    return np.array(outcomes)


@pytest.mark.every_backend
def test_races_have_one_outcome(quad):
    first, *others = lists(quad, quad.run(race, 60, timeout=100))
    assert others == [first] * 3


def test_races_have_one_outcome_under_any_schedule(trio):
    seen = set()
    for seed in range(15):
        with schedule(trio, seed):
            first, *others = lists(trio, trio.run(race, 4))
        assert others == [first] * 2
        seen.update(first)
    assert seen == {False, True}


@pytest.mark.every_backend
def test_a_request_is_no_deadlock_while_it_may_be_cancelled(quad):
    def step():
        if pdev.rank() == 0:
            request, lost = collectives.barrier(wait=False), collectives.recv(3, wait=False)
            with pytest.raises(errors.DeadlineExceededError, match=r"barrier at .* It goes on"):
                request.result(timeout=0.3)
            assert request.cancel() and lost.cancel()
        elif pdev.rank() < 3:
            assert is_cancelled(collectives.barrier)

    quad.run(step, timeout=100)
    assert_usable(quad)


def test_old_reports_of_a_cancelled_turn_are_no_deadlock(trio, once_blocked):
    is_waiting = once_blocked(1, 2)

    def step():
        if pdev.rank() == 0:
            is_waiting.wait()
            assert collectives.barrier(wait=False).cancel()
            collectives.send(0, 2)
        elif pdev.rank() == 1:
            assert is_cancelled(collectives.barrier)
        else:
            collectives.recv(0)
            return
        for _ in range(3000):  # Neither reports again meanwhile.
            collectives.barrier(group=[pdev.rank()])

    trio.run(step)


def test_a_deadlock_behind_a_cancelled_turn_is_named(trio):
    def step():
        if pdev.rank() < 2:
            first, second = (collectives.barrier(wait=False) for _ in range(2))
            assert second.cancel()
            first.result()

    with pytest.raises(errors.DeadlockError, match="waits for rank 2 in barrier"):
        trio.run(step)


@pytest.mark.every_backend
def test_a_message_can_be_cancelled_until_it_is_matched(dev):
    def step(x):
        for synchronous in False, True:
            if pdev.rank() == 0:
                lost = collectives.send(x, 1, synchronous=synchronous, wait=False)
                assert lost.cancel() and is_cancelled(lost.result)
                collectives.barrier()
                kept = collectives.send(x + 1, 1, synchronous=synchronous, wait=False)
                collectives.barrier()
                assert not kept.cancel() and kept.result() is None
            else:
                assert collectives.recv(0, tag=1, wait=False).cancel()
                collectives.barrier()
                request = collectives.recv(0, wait=False)
                collectives.wait_any([request])
                assert not request.cancel() and request.result().min() == 1
                collectives.barrier()
        assert pdev.rank() or collectives.send(x, 1, wait=False).cancel()

    for length in 1, 10**6:
        dev.run(step, np.zeros(length), timeout=100)
    assert_usable(dev)


def test_a_sweep_cancels_each_collective(trio):
    def step():
        collectives.send(0, pdev.rank()), collectives.recv(pdev.rank())
        return is_cancelled(collectives.barrier), collectives.all_reduce(1, wait=False).result()

    seen = []
    for fault in sweep(trio, ["cancel_one"]):
        with fault:
            seen.append(bool(trio.run(step)[0]))
        seen += [type(fault.error)] * bool(fault.error)
    assert seen == [False] + [True, errors.CollectiveCancelledError] * 3
