"""Ctrl-C may land anywhere in the driver, and the device must still work."""

import fcntl
import itertools
import os

import pytest
from helpers import assert_usable, interrupt_at, lists

import parallel_device as pdev
from parallel_device import collectives, variables

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize("failing", [False, True])
@pytest.mark.slow
def test_at_every_point_of_a_step(dev, backend, failing, monkeypatch):
    # A rank that the interrupted step never reached is waited for this long, each time.
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 0.01)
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
def test_at_every_point_of_start_execute(devices, monkeypatch, signal):
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 0.01)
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
def test_at_every_point_of_a_checkpoint(devices, tmp_path, monkeypatch, call):
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 0.01)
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
