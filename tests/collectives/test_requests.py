"""Calls with `wait=False`."""

import contextlib
import threading

import numpy as np
import pytest
from helpers import assert_usable, in_thread, lists, make_device

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device.collectives import ANY, wait_any

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize("length", [3, 100_000, 700_000])
def test_the_input_is_free_at_once_and_the_transfer_goes_on_unattended(quad, signal, length):
    changed, others_have_it = signal(), [signal() for _ in range(3)]

    def step():
        me, x = pdev.rank(), np.full(length, pdev.rank())
        if me:
            changed.wait()
            assert (collectives.all_reduce(x) == 6).all()
            assert not collectives.recv(0).any()
            others_have_it[me - 1].set()
            return
        total = collectives.all_reduce(x, wait=False)
        sends = [collectives.send(x, to, wait=False) for to in (1, 2, 3)]
        x += 100
        assert not total.done()
        changed.set()
        for event in others_have_it:
            event.wait()
        assert (total.result() == 6).all()
        assert total.result() is total.result()
        assert [request.result() for request in sends] == [None] * 3

    quad.run(step)


def test_collectives_match_in_the_order_started_and_groups_are_independent(quad):
    def step():
        me = pdev.rank()
        axes = ["data", "model"][:: 1 if me in (0, 3) else -1]
        sums = {axis: collectives.all_reduce(me, group=axis, wait=False) for axis in axes}
        first = collectives.all_gather(me, wait=False)
        second = collectives.broadcast(me, 2)
        barrier = collectives.barrier(wait=False)
        assert (second, barrier.result(), first.result().tolist()) == (2, None, [0, 1, 2, 3])
        return sums["model"].result(), sums["data"].result()

    assert quad.unpack(quad.run(step)) == [(1, 2), (1, 4), (5, 2), (5, 4)]


def test_wait_any_gives_each_request_as_it_finishes(quad):
    def step():
        if pdev.rank():
            collectives.send(collectives.recv(0), 0)
            return
        requests = [collectives.recv(source, wait=False) for source in (1, 2, 3)]
        for source in 3, 1, 2:
            collectives.send(source, source)
            assert wait_any(requests) == source - 1
            assert requests[source - 1].result() == source

    quad.run(step)


def test_a_result_that_is_never_taken_fails_the_step(quad):
    def step():
        request = collectives.all_reduce(1, wait=False)
        collectives.barrier()
        pdev.rank() == 2 or request.result()

    match = r"On rank 2, the result of all_reduce at test_requests.py:\d+ was never taken"
    with pytest.raises(errors.CollectiveMismatchError, match=match):
        quad.run(step)
    assert_usable(quad)


def test_a_mismatch_is_found_while_every_rank_computes(quad, unhurried):
    def step():
        collectives.all_reduce(np.ones(1 + pdev.rank() // 3), wait=False)
        while True:
            pdev.check_cancelled()

    with pytest.raises(errors.CollectiveMismatchError, match=r"rank 3: +all_reduce\(float64\[2\]"):
        quad.run(step)
    assert_usable(quad)


def test_waits_for_any_of_several_things_can_deadlock(quad):
    def step():
        if pdev.rank() > 1:
            return
        group = [pdev.rank(), 2]
        other = 1 - pdev.rank()
        wait_any(
            [collectives.recv(other, wait=False), collectives.barrier(group=group, wait=False)]
        )

    match = r"rank 0: waits for rank 1 in recv\(tag=0\) at .*, or for rank 2 in barrier\(group="
    with pytest.raises(errors.DeadlockError, match=match):
        quad.run(step)


@pytest.mark.parametrize(
    "start", [collectives.barrier, lambda wait: collectives.recv(1, wait=wait)]
)
def test_polling_a_request_that_can_never_finish_is_a_deadlock(quad, start):
    def step():
        request = pdev.rank() or start(wait=False)
        while not (pdev.rank() or request.done()):
            pass

    with pytest.raises(errors.DeadlockError, match="has returned"):
        quad.run(step)


def test_cancellation_reaches_requests_and_leaves_nothing_behind(quad, signal):
    manager, started = pdev.CancellationManager(), signal()

    def lanes():
        for thread in threading.enumerate():
            if thread.name == "parallel-device lane":
                thread.join(30)
                assert not thread.is_alive()

    def step():
        while pdev.rank() == 3:
            pdev.check_cancelled()
        collectives.send(np.zeros(700_000), 3, wait=False)
        requests = [collectives.all_reduce(1, wait=False), collectives.recv(ANY, wait=False)]
        started.set()
        wait_any(requests)

    in_thread(lambda: started.wait() or manager.cancel())
    with pytest.raises(errors.CancelledError):
        quad.run(step, cancellation=manager)
    quad.run(lanes)
    assert quad.run(lambda: collectives.probe(ANY, tag=ANY, block=False) is None)
    assert_usable(quad)


def test_an_error_in_the_background_fails_the_step_whatever_is_caught(quad):
    def step():
        with np.errstate(over="raise"), contextlib.suppress(Exception):
            collectives.all_reduce(np.float32(3e38), wait=False).result()

    with pytest.raises(FloatingPointError):
        quad.run(step)


def test_a_request_belongs_to_its_step():
    kept = []
    with make_device("threads", 1) as dev:
        with pytest.raises(errors.CollectiveMismatchError):
            dev.run(lambda: kept.append(collectives.barrier(wait=False)))
        with pytest.raises(errors.FailedPreconditionError, match="another rank or step"):
            dev.run(lambda: kept[0].result())
        with pytest.raises(errors.FailedPreconditionError, match="wait=False works only inside"):
            collectives.all_reduce(dev.device_ids, wait=False)


def test_many_ranks_that_poll_let_the_others_run():
    def step():
        request = collectives.scan(1, wait=False)
        while not request.done():
            pass
        return request.result()

    with make_device("threads", 40) as dev:
        assert lists(dev, dev.run(step)) == list(range(1, 41))
