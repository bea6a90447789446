"""Ctrl-C may land anywhere in the driver, and the device must still work."""

import fcntl
import gc
import itertools
import os
import threading

import pytest
from helpers import assert_usable, interrupt_at, kill, lists, make_device

import parallel_device as pdev
from parallel_device import collectives, variables
from parallel_device._driver.engine import Engine

pytestmark = pytest.mark.every_backend


@pytest.fixture
def short_grace(monkeypatch):
    """A rank that the interrupted step never reached is waited for this long, each time."""
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 0.01)


@pytest.mark.parametrize("failing", [False, True])
@pytest.mark.slow
def test_at_every_point_of_a_step(dev, backend, failing, short_grace):
    count = pdev.Variable(0, device=dev)

    def step():
        count.assign_add(collectives.all_reduce(1 // (pdev.rank() if failing else 1)))

    for point in itertools.count(step=1 if backend == "threads" else 2):
        with interrupt_at(point) as hit:
            dev.run(step)
        assert_usable(dev)
        first, second = lists(dev, count)
        assert first == second and not (failing and first)
        if not hit:
            break
    assert point > 50


@pytest.mark.slow
def test_at_every_point_of_start_execute(devices, short_grace, signal):
    dev = devices("threads", 2)
    count = pdev.Variable(0, device=dev)
    for point in itertools.count():
        go = signal()
        with interrupt_at(point) as hit:
            dev.start_execute(lambda go=go: go.wait() or count.assign_add(1), [])
        go.set()
        if not hit:
            break
        assert_usable(dev)
        assert int(count) == 0
    dev.join()
    assert point > 20 and int(count) == 1


@pytest.mark.slow
@pytest.mark.parametrize("call", [variables.save, variables.restore])
def test_at_every_point_of_a_checkpoint(devices, tmp_path, monkeypatch, short_grace, call):
    monkeypatch.setattr(os, "fsync", id)  # Hundreds of them take a while.
    v = pdev.Variable(1, device=devices("threads", 1))
    variables.save(tmp_path / "c", v)
    folder = os.open(tmp_path / "c", os.O_RDONLY)
    for point in itertools.count():
        with interrupt_at(point) as hit:
            try:
                call(tmp_path / "c", v)
            finally:  # While the traceback is alive, as it would be in a notebook.
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(folder, fcntl.LOCK_UN)
        if len(os.listdir(folder)) > 2:  # Leftovers would add points, without end.
            variables.save(tmp_path / "c", v)
            assert len(os.listdir(folder)) == 2
        if not hit:
            break
    os.close(folder)
    assert point > 100


def assert_threads_end(before):
    for thread in set(threading.enumerate()) - before:
        if "parallel-device" in thread.name:
            thread.join(30)
            assert not thread.is_alive(), thread.name


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.slow
def test_at_every_point_of_a_resize(count, short_grace, request):
    before, dev = set(threading.enumerate()), pdev.ParallelDevice(2)
    w, ids = pdev.Variable(7, device=dev), dev.device_ids
    gc.disable()  # Python would swallow an interrupt that lands in a finalizer.
    request.addfinalizer(gc.enable)
    for point in itertools.count():
        with interrupt_at(point) as hit:
            dev, w = dev.resize(count, w)
        if not hit:
            break
        gc.collect(0)  # An engine that was left behind must not close the workers.
        assert lists(dev, dev.run(collectives.all_reduce, w + ids)) == [15, 15]
    with dev:
        assert point > 100 and lists(dev, w) == [7] * count
    assert_threads_end(before)


def test_at_the_last_point_of_a_resize_on_ray(cluster, monkeypatch):
    def interrupted(engine, work):
        between_steps(engine, work)
        raise KeyboardInterrupt

    between_steps = Engine.between_steps
    with make_device("ray", 2) as dev:
        w, ids = pdev.Variable(7, device=dev), dev.device_ids
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Engine, "between_steps", interrupted)
            dev.resize(1, w)
        assert lists(dev, dev.run(collectives.all_reduce, w + ids)) == [15, 15]


@pytest.mark.slow
def test_at_every_point_of_a_recovery(short_grace):
    with pdev.ParallelDevice(2) as dev:
        w = pdev.Variable(7, device=dev)
        for point in itertools.count():
            kill(dev, point % 2)
            with interrupt_at(point) as hit:
                dev.recover(heal=w)
            dev.recover(heal=w)
            assert lists(dev, w) == [7, 7]
            if not hit:
                break
    assert point > 100


def test_at_every_point_of_closing():
    class Counted(pdev.CustomDevice):
        closings = 0

        def close(self):
            self.closings += 1

    before = set(threading.enumerate())
    for point in itertools.count():
        dev = pdev.ParallelDevice(["CPU:0", counted := Counted()])
        dev.run(collectives.barrier)
        with interrupt_at(point) as hit:
            dev.close()
        dev.close()
        assert counted.closings <= 1
        if not hit:
            break
    assert point > 20 and counted.closings == 1
    assert_threads_end(before)


def test_as_a_thread_starts(real_backend, monkeypatch):
    def interrupted(thread):
        start(thread)
        if thread.name in ("parallel-device", "parallel-device rank 0"):
            raise KeyboardInterrupt

    before, start = set(threading.enumerate()), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt), make_device(real_backend, 1) as dev:
        dev.run(int)
    assert_threads_end(before)
