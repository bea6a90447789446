"""A thread that a step waits for cannot call the step's device. Any other waits its turn."""

import concurrent.futures
import signal as signals
import sys
import threading

import pytest
from helpers import assert_usable, in_thread

import parallel_device as pdev
from parallel_device import errors
from parallel_device._driver import reentry
from parallel_device._driver.device import usable_engine

pytestmark = pytest.mark.timeout(60)

REFUSAL = "inside its own step"


@pytest.fixture(autouse=True)
def look_at_once(monkeypatch):
    monkeypatch.setattr(reentry, "LOOK_SECONDS", 0)


@pytest.fixture
def looked(monkeypatch):
    """An event that is set once a waiting thread has found that it may go on waiting."""
    event, look = threading.Event(), reentry._is_held_up_by_this_thread
    monkeypatch.setattr(reentry, "_is_held_up_by_this_thread", lambda at: look(at) or event.set())
    return event


def joining(call):
    raised = []

    def attempt():
        try:
            call()
        except errors.ParallelDeviceError as error:
            raised.append(error)

    (thread := threading.Thread(target=attempt, daemon=True)).start()
    thread.join()
    if raised:
        raise raised[0]


def in_pool(wait):
    def call_and_wait(call):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            wait(future := pool.submit(call))
        future.result()

    return call_and_wait


WAITS = {
    "join": joining,
    "two joins": lambda call: joining(lambda: joining(call)),
    "result": in_pool(concurrent.futures.Future.result),
    "exception": in_pool(concurrent.futures.Future.exception),
    "wait": in_pool(lambda future: concurrent.futures.wait([future])),
    "as_completed": in_pool(lambda future: list(concurrent.futures.as_completed([future]))),
    "shutdown": in_pool(id),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_way_to_wait_for_the_thread(dev, wait):
    with pytest.raises(errors.FailedPreconditionError, match=REFUSAL):
        dev.run(lambda: WAITS[wait](lambda: dev.run(int)))
    assert_usable(dev)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda dev, w: w.numpy(),
        lambda dev, w: dev.replicate(1).shape,
        lambda dev, w: dev.recover(),
        lambda dev, w: dev.start_execute(int, []) or dev.join(),
    ],
)
def test_each_way_to_wait_for_the_device(call, is_async):
    with pdev.ParallelDevice(1, is_async=is_async) as dev:
        w = pdev.Variable(1, device=dev)
        with pytest.raises(errors.FailedPreconditionError, match=REFUSAL):
            dev.run(lambda: joining(lambda: call(dev, w)))
        dev.clear_error()
        assert_usable(dev)


def test_through_another_device(dev, other):
    with pytest.raises(errors.FailedPreconditionError, match=REFUSAL):
        dev.run(lambda: joining(lambda: other.run(lambda: dev.run(int))))


def test_two_steps_that_call_each_others_devices():
    both_run = threading.Barrier(2)

    def call(device):
        both_run.wait()
        device.run(int)

    with pdev.ParallelDevice(1) as first, pdev.ParallelDevice(1) as second:
        steps = [in_thread(first.run, call, second), in_thread(second.run, call, first)]
        assert REFUSAL in str([step.exception() for step in steps])


def test_a_thread_that_the_step_does_not_wait_for_gets_its_turn(devices, looked):
    dev, later = devices("threads", 1), []

    def step():
        later.append(in_thread(dev.run, lambda: 7))
        joining(looked.wait)

    dev.run(step)
    assert int(later[0].result()) == 7


WAITS_THAT_MAY_END = {
    "timeout": lambda both: concurrent.futures.wait(both, timeout=60),
    "first completed": lambda both: concurrent.futures.wait(both, return_when="FIRST_COMPLETED"),
    "first exception": lambda both: concurrent.futures.wait(both, return_when="FIRST_EXCEPTION"),
    "as_completed": lambda both: next(concurrent.futures.as_completed(both)),
}


@pytest.mark.parametrize("wait", WAITS_THAT_MAY_END)
def test_a_wait_that_may_end_anyway_is_not_followed(devices, wait):
    dev, verdicts, step_waits = devices("threads", 1), [], threading.Event()
    (other := concurrent.futures.Future()).set_running_or_notify_cancel()

    def look():
        step_waits.wait()
        verdicts.append(reentry._is_held_up_by_this_thread(usable_engine(dev, "look").layout))
        other.set_exception(KeyError())

    def step():
        both = [pool.submit(look), other]
        # The first call that blocks on an event is the wait itself.
        sys.setprofile(lambda frame, *_: frame.f_code is blocks and step_waits.set())
        try:
            WAITS_THAT_MAY_END[wait](both)
        finally:
            sys.setprofile(None)

    blocks = threading.Event.wait.__code__
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        dev.run(step)
    assert verdicts == [False]


def test_the_first_of_futures_that_all_need_the_device(devices):
    dev = devices("threads", 1)

    def step():
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(dev.run, int) for _ in range(3)]
            next(concurrent.futures.as_completed(calls)).result()

    with pytest.raises(errors.FailedPreconditionError, match=REFUSAL):
        dev.run(step)


def test_a_wait_that_is_satisfied_during_a_look_succeeds(monkeypatch):
    monkeypatch.setattr(reentry, "_is_held_up_by_this_thread", lambda layout: True)
    reentry.wait_on_device(None, iter([False, True]).__next__)


def test_so_does_one_that_only_an_abandoned_rank_waits_for(looked, monkeypatch):
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 0.01)
    joins, next_runs, results = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=lambda: next_runs.wait() and results.append(dev.run(int)))

    def fail():
        if pdev.rank():
            joins.set()
            thread.join()
        joins.wait()
        raise KeyError

    with pdev.ParallelDevice(2) as dev:
        thread.start()
        with pytest.raises(KeyError):
            dev.run(fail)
        dev.run(lambda: next_runs.set() or looked.wait())
        thread.join()
        assert int(results[0]) == 0


@pytest.mark.parametrize(
    ("call", "kind"),
    [("async_wait", errors.FailedPreconditionError), ("close", errors.CancelledError)],
)
def test_a_signal_handler_does_not_wait_for_ops_behind_its_own_step(call, kind):
    def handle(*args):
        dev.replicate(1)
        getattr(dev, call)()

    def step():
        signals.pthread_kill(threading.main_thread().ident, signals.SIGUSR1)
        pdev.collectives.recv(0, wait=False).result(timeout=60)

    usual = signals.signal(signals.SIGUSR1, handle)
    try:
        with pdev.ParallelDevice(1, is_async=True) as dev, pytest.raises(kind):
            dev.run(step)
    finally:
        signals.signal(signals.SIGUSR1, usual)
