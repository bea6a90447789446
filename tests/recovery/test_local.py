import os
import threading
import weakref

import numpy as np
import pytest
from helpers import kill, lists

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device.testing import sweep

pytestmark = pytest.mark.every_backend


class Loader:
    """It cannot be pickled."""

    def __init__(self):
        self.lock, self.seen = threading.Lock(), [pdev.rank()]


def undoable(dev):
    def restore(loader, seen):
        loader.seen = seen

    return dev.local(Loader, snapshot=lambda loader: list(loader.seen), restore=restore)


def advance(local, fails=False):
    local.get().seen.append(7)
    local.get().seen.append(int(collectives.all_reduce(1)))
    assert not (fails and pdev.rank() == 1)


def seen(dev, local):
    return lists(dev, dev.run(lambda: np.array(local.get().seen)))


def test_an_object_lives_on_and_a_failed_step_is_undone(dev):
    local = undoable(dev)
    dev.run(advance, local)
    for _ in range(2):
        with pytest.raises(AssertionError):
            dev.run(advance, local, True)
    with pytest.raises(errors.InvalidArgumentError, match="same structure"):
        dev.run(lambda: advance(local) or [1] * pdev.rank())
    assert seen(dev, local) == [[0, 7, 2], [1, 7, 2]]


def test_without_a_snapshot_it_is_lost_until_reset(dev):
    local = dev.local(Loader)
    with pytest.raises(ZeroDivisionError):
        dev.run(lambda: 1 / 0)
    dev.run(advance, local)
    with pytest.raises(AssertionError):
        dev.run(advance, local, True)
    for _ in range(2):
        with pytest.raises(errors.DataLossError, match=r"from Loader.*then failed.*reset\(\)"):
            seen(dev, local)
    local.reset()
    assert seen(dev, local) == [[0], [1]]


def test_a_replaced_worker_has_none(dev):
    local = undoable(dev)
    dev.run(advance, local)
    kill(dev, 1)
    dev.recover()
    with pytest.raises(errors.DataLossError, match="lost when rank 1 died"):
        seen(dev, local)
    local.reset()
    assert seen(dev, local) == [[0], [1]]


def test_every_fault_is_undone(devices):
    dev = devices("threads", 2)
    for fault in sweep(dev, ["error", "cancel"]):
        local = undoable(dev)
        with fault:
            dev.run(advance, local)
        assert seen(dev, local) == ([[0], [1]] if fault.kind else [[0, 7, 2], [1, 7, 2]])


def test_an_abandoned_step_keeps_it_from_the_next(dev, signal):
    local, entered, release = undoable(dev), signal(), signal()

    def stuck():
        local.get()
        if pdev.rank():
            entered.set()
            release.wait()
        entered.wait()
        raise ArithmeticError

    with pytest.raises(ArithmeticError):
        dev.run(stuck)
    with pytest.raises(errors.DataLossError, match="still in use on rank 1"):
        seen(dev, local)
    local.reset()
    assert seen(dev, local) == [[0], [1]]


def test_a_failed_reset_keeps_the_old_objects(dev, tmp_path):
    def factory():
        assert not (pdev.rank() and (tmp_path / "broken").exists())
        return Loader()

    local = dev.local(factory)
    dev.run(advance, local)
    (tmp_path / "broken").touch()
    with pytest.raises(AssertionError):
        local.reset()
    assert seen(dev, local) == [[0, 7, 2], [1, 7, 2]]


def test_the_objects_go_with_it(devices):
    dev, alive = devices("threads", 2), weakref.WeakSet()
    local = dev.local(Loader)
    dev.run(lambda local: alive.add(local.get()), local)
    assert len(alive) == 2
    del local
    assert not alive


def test_misuse_is_named(dev, other):
    local = dev.local(os.getpid)
    with pytest.raises(errors.FailedPreconditionError, match="only inside a step"):
        local.get()
    with pytest.raises(errors.FailedPreconditionError, match="inside its own step"):
        dev.run(local.reset)
    with pytest.raises(errors.InvalidArgumentError, match="another device"):
        other.run(local.get)
    with pytest.raises(errors.InvalidArgumentError, match="factory must be a function"):
        dev.local([])
    with pytest.raises(errors.InvalidArgumentError, match="both snapshot and restore"):
        dev.local(list, snapshot=list)
