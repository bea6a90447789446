"""Looking into a step: on request, and from a timeout or Ctrl-C."""

import ctypes
import os
import signal as signals
import threading
import time

import numpy as np
import psutil
import pytest
from helpers import assert_usable, finish, in_thread, kill, lists, make_device, notes, start_python

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device._driver import whereabouts


def dawdle(go):
    while pdev.rank() == 1 and not go.is_set():
        pdev.check_cancelled()
    return collectives.all_reduce(1)


def until(find):
    deadline = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < deadline
        os.sched_yield()
    return found


def held_up(dev):
    """The stacks, once rank 1 is in `dawdle`, and the others in its collective."""

    def stacks():
        first, late, *others = seen = dev.stacks()
        return "in dawdle" in late and all("'s all_reduce" in s for s in [first, *others]) and seen

    return until(stacks)


@pytest.mark.every_backend
def test_a_step_is_seen_and_goes_on(quad, signal):
    quad.start_execute(dawdle, [go := signal()])
    try:
        seen = held_up(quad)
    finally:
        go.set()
        [total] = quad.join()
    assert seen[0] == seen[2] == seen[3] and seen[0].count("File") == 1
    assert "return collectives.all_reduce(1)" in seen[0] and "all_reduce" not in seen[1]
    assert lists(quad, total) == [4] * 4
    assert all("in no step" in stack for stack in quad.stacks())


@pytest.mark.every_backend
@pytest.mark.parametrize("error", [errors.DeadlineExceededError, KeyboardInterrupt])
def test_impatience_shows_where_the_ranks_were(quad, signal, unhurried, error):
    def interrupt():
        held_up(quad)
        if error is KeyboardInterrupt:
            signals.pthread_kill(threading.main_thread().ident, signals.SIGINT)
        else:
            quad._engine._current.set_timeout(0)

    in_thread(interrupt)
    with pytest.raises(error) as caught:
        quad.run(dawdle, signal())
    late, waiting = notes(caught.value).split("rank 0, rank 2, rank 3:\n")
    assert late.startswith("Where the ranks were:\nrank 1:\n") and "in dawdle" in late
    assert waiting.endswith("all_reduce(1)\n  In parallel_device's all_reduce")
    assert_usable(quad)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_shows_the_step_that_was_in_its_way(devices, signal, is_async):
    dev, go = devices("threads", 2, is_async=is_async), signal()

    def divide():
        with np.errstate(divide="call", call=lambda *args: dawdle(go)):  # So that it can be queued.
            return dev.execute("divide", [1, np.zeros(1)], timeout=60)[0].shape

    ahead = in_thread(divide)
    try:
        until(lambda: "in dawdle" in dev.stacks()[1])
        with pytest.raises(errors.DeadlineExceededError, match=r"(?s)ran out.*in dawdle"):
            dev.run(int, timeout=0.01)
    finally:
        go.set()
    ahead.result(60)


def test_an_abandoned_rank_is_still_shown(signal, monkeypatch):
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 0.01)
    began, go = signal(), signal()

    def stuck():
        if pdev.rank():
            began.set()
            go.wait()
        began.wait()
        raise KeyError

    with pdev.ParallelDevice(2) as dev:
        with pytest.raises(KeyError):
            dev.run(stuck)
        assert "abandoned" in dev.stacks()[1] and "in stuck" in dev.stacks()[1]
        go.set()
        until(lambda: "abandoned" not in dev.stacks()[1])
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        dev.stacks()


def test_ranks_that_are_taken_to_be_alike_share_a_stack(signal):
    go, backend = signal(), pdev.Simulator("h100", alike=["data"])
    with pdev.ParallelDevice(4, backend=backend, mesh={"data": 4}) as dev:
        dev.start_execute(go.wait, [])
        until(lambda: ["in wait" in stack for stack in dev.stacks()] == [True] * 4)
        go.set()
        dev.join()


def test_a_worker_that_holds_the_gil_is_left_alone(cluster, devices, signal, tmp_path, monkeypatch):
    dev, holding = devices("ray", 2), signal()
    os.mkfifo(release := tmp_path / "release")

    def step():
        if pdev.rank():  # These calls keep the GIL.
            ctypes.PyDLL(None).system(f"echo > '{holding.path}'; cat '{release}'".encode())
        return 1

    monkeypatch.setattr(whereabouts, "PATIENCE_SECONDS", 0.2)
    dev.start_execute(step, [])
    holding.wait()
    seen = dev.stacks()
    release.write_text("")
    assert "gave no answer in 0.2 s" in seen[1] and lists(dev, dev.join()[0]) == [1, 1]


def test_workers_are_named_through_deaths_and_resizing(cluster):
    import ray

    def titles(dev):
        workers = map(psutil.Process, lists(dev, dev.run(os.getpid)))
        return [" ".join(worker.cmdline()).strip() for worker in workers]

    with make_device("ray", 2) as dev:
        first, second = titles(dev)
        device = first.removeprefix("ray::").removesuffix(" rank 0")
        assert device.startswith(f"parallel-device {os.getpid()}.")
        assert second == f"ray::{device} rank 1"
        kill(dev, 0)
        assert [stack.startswith("It is dead") for stack in dev.stacks()] == [True, False]
        smaller, _ = dev.resize(1)
    with smaller:
        assert titles(smaller) == [first]
        kill(smaller, 0)
        smaller.recover()
        assert titles(smaller) == [first]
        assert any(name.startswith(f"{device} rank 0 [") for name in ray.util.list_named_actors())


@pytest.mark.slow
def test_a_collection_during_a_look_is_no_deadlock(tmp_path):
    program = """
        import gc, threading
        from parallel_device._base.stacks import current_frames
        for threshold in range(1, 20):
            gc.collect()
            garbage = [threading.local()]
            garbage.append(garbage)
            del garbage
            gc.set_threshold(threshold)
            frames = [current_frames() for _ in range(20)]
        print(gc.isenabled())
    """
    assert finish(start_python(tmp_path, program)) == "True\n"
