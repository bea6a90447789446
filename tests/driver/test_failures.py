"""The failure table, cell by cell. After each failure, the next all-reduce must be right."""

import contextlib
import os
import re
import signal as posix_signal

import numpy as np
import pytest
from helpers import assert_usable, in_thread, lists, notes

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device._base.background import Background
from parallel_device.testing import inject

pytestmark = pytest.mark.every_backend

X = np.ones(3, np.float32)


@pytest.fixture(autouse=True)
def nothing_changes_and_the_device_works_afterwards(quad):
    witness = pdev.Variable(quad.device_ids)
    yield witness
    assert_usable(quad)


@pytest.fixture
def fails(quad, nothing_changes_and_the_device_works_afterwards):
    """Runs a step that first writes a variable, and returns its error. The write must not last."""
    witness = nothing_changes_and_the_device_works_afterwards

    def run(kind, fn, **options):
        with pytest.raises(kind) as caught:
            quad.run(lambda: witness.assign_add(1) or fn(pdev.rank()), **options)
        assert lists(quad, witness) == [0, 1, 2, 3]
        return caught.value

    return run


@pytest.mark.parametrize(
    "wait", [collectives.barrier, lambda: collectives.recv(3), lambda: collectives.all_reduce(X)]
)
def test_a_rank_raises_and_the_others_are_cancelled(fails, unhurried, signal, wait):
    cancelled = [signal() for _ in range(3)]

    def step(rank):
        if rank == 3:
            raise KeyError("oops")
        try:
            wait()
        except errors.CancelledError:
            cancelled[rank].set()

    assert "rank 3" in notes(fails(KeyError, step))
    for event in cancelled:
        event.wait()


def test_a_mismatch_shows_each_ranks_call_and_line(fails, unhurried):
    def step(rank):
        collectives.barrier()
        collectives.all_reduce(np.ones((127 if rank == 1 else 128, 64), np.float32))

    line = f"test_failures.py:{step.__code__.co_firstlineno + 2}"
    assert str(fails(errors.CollectiveMismatchError, step)).splitlines() == [
        "the ranks disagree on collective 1 of this step.",
        f'  rank 0, rank 2, rank 3: all_reduce(float32[128, 64], op="sum") at {line}',
        f'  rank 1:                 all_reduce(float32[127, 64], op="sum") at {line}',
        "all_reduce needs one shape on every rank; all_gather accepts different lengths.",
    ]


@pytest.mark.parametrize("is_mismatch", [True, False])
def test_a_rank_that_is_a_few_collectives_behind_is_shown_too(
    fails, unhurried, fault_found, is_mismatch
):
    def step(rank):
        if rank > 1:
            fault_found.wait()
            for _ in range(20):
                collectives.barrier(group=[2, 3])
        if rank != 1 or is_mismatch:
            collectives.all_reduce(X[rank == 1 :])

    error = fails(errors.CollectiveMismatchError if is_mismatch else errors.DeadlockError, step)
    assert re.search(r"\n  rank 0, rank 2, rank 3: .*all_reduce\(float32\[3\]", str(error))


def test_a_mismatch_says_which_ranks_never_came_to_it(fails, signal):
    never = signal()
    error = fails(
        errors.CollectiveMismatchError,
        lambda rank: never.wait() if rank > 1 else collectives.all_reduce(X[rank:]),
    )
    assert "\n  rank 2, rank 3: was not seen to arrive\n" in str(error)


def test_an_error_is_not_held_up_by_ranks_that_it_does_not_concern(fails, unhurried):
    def step(rank):
        while rank > 1:
            collectives.barrier(group="model")
        collectives.all_reduce(X[rank:], group="model")

    assert "rank 2" not in str(fails(errors.CollectiveMismatchError, step))


def test_nor_by_ranks_that_are_held_in_a_mismatch_of_their_own(fails, unhurried):
    def step(rank):
        collectives.all_reduce(X[rank:], group=[0, 1, 2] if rank < 2 else [2, 3])

    fails(errors.CollectiveMismatchError, step)


def test_a_timeout_cuts_the_wait_for_lagging_ranks_short(quad, unhurried, fault_found):
    def step():
        while pdev.rank() > 1:
            pdev.check_cancelled()
        collectives.all_reduce(X[pdev.rank() :])

    quad.start_execute(step, [])
    fault_found.wait()
    with pytest.raises(errors.CollectiveMismatchError):
        quad.join(timeout=0.01)


MISMATCHES = {
    "same collectives": lambda odd: (collectives.all_gather if odd else collectives.all_reduce)(X),
    'op="max"': lambda odd: collectives.all_reduce(X, "max" if odd else "sum"),
    "root=1": lambda odd: collectives.broadcast(X, root=int(odd)),
    "float32[0]": lambda odd: collectives.all_reduce(X[: 0 if odd else 3]),
    "float32[900000]": lambda odd: collectives.all_reduce(np.tile(X, 300_000 if odd else 1)),
    "same dtype": lambda odd: collectives.all_reduce(X.astype("i4" if odd else "f4")),
    "same nest": lambda odd: collectives.all_reduce({"b" if odd else "a": X}),
    "[77]: float32[2]": lambda odd: collectives.all_reduce([X] * 77 + [X[odd:]]),
    "float64[]": lambda odd: collectives.all_gather(1.0 if odd else np.ones((3, 4))),
    "float64[3]": lambda odd: collectives.all_gather(np.ones(3 if odd else (3, 4)), axis=1),
    "float64[3, 5]": lambda odd: collectives.all_gather(np.ones((3, 4 + odd))),
    "reduce_scatter(float32[2]": lambda odd: collectives.reduce_scatter(X[odd:]),
    "counts=": lambda odd: collectives.all_to_all(np.eye(4), 0, 1, counts=[odd, 2 - odd, 1, 1]),
    "pairs=[(0, 2)]": lambda odd: collectives.permute(X, [(0, 1 + odd)]),
    "broadcast(float64[3]": lambda odd: collectives.broadcast(X.astype("d" if odd else "f")),
    "broadcast(None": lambda odd: collectives.broadcast(X if odd else None),
}


@pytest.mark.parametrize("shown", MISMATCHES)
def test_ranks_disagree(fails, unhurried, shown):
    call = MISMATCHES[shown]
    error = fails(errors.CollectiveMismatchError, lambda rank: call(int(rank == 3)))
    assert shown in str(error)
    assert re.search(r"\n  rank 3: .* at test_failures.py:\d+\n", str(error))


def test_a_rank_returns_while_others_wait(fails, unhurried):
    error = fails(errors.DeadlockError, lambda rank: rank != 2 and collectives.all_reduce(X))
    assert re.search(r"rank 0, rank 1, rank 3: waits for rank 2 in all_reduce.*py:\d+", str(error))
    assert re.search("rank 2: +has returned", str(error))


@pytest.mark.parametrize(
    "step",
    [
        lambda rank: collectives.recv((rank + 1) % 4),
        lambda rank: collectives.barrier(group="data" if rank in (0, 3) else "model"),
        lambda rank: collectives.barrier(group=[1, 0, 2, 3] if rank else None),
        lambda rank: collectives.barrier() if rank else collectives.recv(1),
        lambda rank: collectives.recv(rank),
    ],
)
def test_waits_form_a_cycle(fails, step):
    assert "cycle" in str(fails(errors.DeadlockError, step))


def test_a_deadlock_is_found_while_another_rank_still_computes(fails, signal):
    never = signal()
    fails(
        errors.DeadlockError, lambda rank: never.wait() if rank > 1 else collectives.recv(1 - rank)
    )


def test_a_message_is_never_received_and_does_not_reach_the_next_step(fails, quad):
    error = fails(
        errors.CollectiveMismatchError, lambda r: r == 1 and collectives.send(1, 2, tag=5)
    )
    assert re.search(r"rank 1: send\(tag=5\) to rank 2 at test_failures.py:\d+", str(error))
    fails(errors.DeadlockError, lambda rank: rank == 2 and collectives.recv(1, tag=5))


def test_catching_the_failure_does_not_save_the_step(fails):
    def step(rank):
        for _ in range(2):
            with contextlib.suppress(BaseException):
                collectives.all_reduce(X[rank:])

    fails(errors.CollectiveMismatchError, step)


def test_nor_does_catching_an_error_from_the_middle_of_a_collective(fails):
    def step(rank):
        with np.errstate(over="raise"), contextlib.suppress(FloatingPointError):
            collectives.all_reduce(np.full(3, 3e38, np.float32))
        collectives.barrier()

    fails(FloatingPointError, step)


def test_a_slow_rank_is_not_a_deadlock(quad):
    def step():
        collectives.send(pdev.rank(), (pdev.rank() + 1) % 4)
        left = collectives.recv((pdev.rank() - 1) % 4)
        return collectives.all_reduce(collectives.all_reduce(left, group="data"), group="model")

    for fault in pdev.testing.sweep(quad, ["delay"]):
        with fault:
            assert int(quad.run(step)) == 6


def test_cancel(fails, signal):
    manager, running = pdev.CancellationManager(), signal()

    def step(rank):
        running.set()
        while rank == 0:
            pdev.check_cancelled()
        collectives.barrier()

    in_thread(lambda: running.wait() or manager.cancel("enough"))
    assert "enough" in str(fails(errors.CancelledError, step, cancellation=manager))


def test_a_cancelled_manager_runs_nothing_and_a_failure_cancels_no_manager(fails, signal):
    manager, ran = pdev.CancellationManager(), signal()
    fails(ZeroDivisionError, lambda rank: 1 / rank, cancellation=manager)
    assert not manager.is_cancelled
    manager.cancel()
    fails(errors.CancelledError, lambda rank: ran.set(), cancellation=manager)
    assert not ran.is_set()


def test_cancel_and_timeout_reach_a_started_step(quad):
    def step():
        while pdev.rank() == 1:
            pdev.check_cancelled()
        collectives.barrier()

    manager = pdev.CancellationManager()
    quad.start_execute(step, [], cancellation=manager)
    manager.cancel()
    with pytest.raises(errors.CancelledError):
        quad.join()
    quad.start_execute(step, [])
    with pytest.raises(errors.DeadlineExceededError, match="rank 1"):
        quad.join(timeout=0.1)


def test_a_timeout_names_the_late_ranks(fails, quad, signal, once_blocked):
    with inject(quad, rank=2, delay=60):
        error = fails(errors.DeadlineExceededError, lambda rank: collectives.barrier(), timeout=0.1)
    assert "rank 2" in str(error)
    three_wait, never = once_blocked(0, 1, 3), signal()
    quad.start_execute(lambda: never.wait() if pdev.rank() == 2 else collectives.barrier(), [])
    three_wait.wait()
    with pytest.raises(errors.DeadlineExceededError, match=r"waiting for rank 2\.\n"):
        quad.join(timeout=0.01)


def test_a_step_that_waits_for_its_turn_can_time_out(quad, signal):
    running, go = signal(), signal()
    first = in_thread(quad.run, lambda: running.set() or go.wait())
    running.wait()
    with pytest.raises(errors.DeadlineExceededError, match="could start"):
        quad.run(int, timeout=0.01)
    go.set()
    first.result()


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.slow
def test_ctrl_c_while_one_rank_waits_for_another(quad, signal, started, monkeypatch):
    running, never, joining = signal(), signal(), signal()
    wait = Background.wait
    monkeypatch.setattr(Background, "wait", lambda self: joining.set() or wait(self))

    def press_ctrl_c():
        running.wait()
        if started:
            joining.wait()
        os.kill(os.getpid(), posix_signal.SIGINT)

    def step():
        running.set()
        never.wait() if pdev.rank() == 0 else collectives.barrier()

    if started:
        quad.start_execute(step, [])
    with pytest.raises(KeyboardInterrupt):
        in_thread(press_ctrl_c)
        quad.join() if started else quad.run(step)


def test_an_abandoned_rank_has_no_effect_when_it_wakes(fails, quad, signal):
    total, asleep, wake, awake = pdev.Variable(0, device=quad), signal(), signal(), signal()

    def step(rank):
        if rank == 1:
            asleep.set()
            wake.wait()
            total.assign(100)
            for message in [lambda: collectives.send(100, 0), lambda: collectives.all_reduce(100)]:
                with contextlib.suppress(errors.CancelledError):
                    message()
            awake.set()
        asleep.wait()
        raise KeyError

    def next_step():
        wake.set()
        awake.wait()
        total.assign_add(collectives.all_reduce(1))
        collectives.send(pdev.rank(), (pdev.rank() - 1) % 4)
        return collectives.recv((pdev.rank() + 1) % 4)

    fails(KeyError, step)
    assert lists(quad, quad.run(next_step)) == [1, 2, 3, 0]
    assert int(total) == 4


def test_a_finished_rank_is_rolled_back_when_another_fails_later(fails, signal):
    finishing = signal()
    fails(ZeroDivisionError, lambda rank: finishing.set() if rank else finishing.wait() or 1 / 0)


def test_a_step_whose_results_are_refused_is_rolled_back(fails, quad):
    fails(errors.InvalidArgumentError, lambda rank: 1.0 if rank else 1)
    count = pdev.Variable(0, device=quad)
    quad.start_execute(lambda: count.assign(1) or 1, [])
    with pytest.raises(errors.InvalidArgumentError, match="shape"):
        quad.join([(2,)])
    assert int(count) == 0


def test_inject_counts_collectives_across_steps_and_strikes_once(quad):
    with inject(quad, rank=1, at=3, error=KeyError("injected")):
        quad.run(lambda: [collectives.barrier() for _ in range(2)])
        collectives.all_reduce(quad.device_ids)
        with pytest.raises(KeyError, match="injected") as caught:
            collectives.all_reduce(quad.device_ids)
        assert_usable(quad)
    assert "rank 1" in notes(caught.value)
    for options in [{"rank": 4, "kill": True}, {"rank": 0}, {"rank": 0, "error": "text"}]:
        with pytest.raises(errors.InvalidArgumentError):
            inject(quad, **options)


def test_a_worker_dies_and_is_replaced(quad):
    old, variable = quad.device_ids, pdev.Variable(np.zeros(2), device=quad)
    quad.register_function("survivor", lambda: variable.assign(np.zeros(2)) or 7)
    quad.execute("survivor", [])
    with inject(quad, rank=2, kill=True):
        for step in [
            lambda: quad.run(lambda: variable.assign_add(collectives.all_reduce(1))),
            lambda: old + 1,
        ]:
            with pytest.raises(errors.UnavailableError, match=r"(?s)rank 2: .*recover\(\)"):
                step()
        quad.recover()
        assert_usable(quad)
    for use in [
        lambda: old + 1,
        lambda: quad.unpack(old),
        variable.read,
        lambda: variable.assign_add(1),
    ]:
        with pytest.raises(errors.DataLossError, match="rank 2"):
            use()
    assert not quad.run(lambda: pdev.rank() != 2 and bool(variable.read().any()))
    with pytest.raises(errors.InvalidArgumentError, match="shape"):
        variable.assign(np.ones(3))
    assert int(quad.execute("survivor", [])[0]) == 7
    variable.assign(np.ones(2))
    quad.recover()  # With nobody dead, this changes nothing.
    assert (variable + 1).tolist() == [2, 2]
    quad.remove_function("survivor")
