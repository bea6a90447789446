"""A timeout or a cancellation ends a save or a restore, and loses nothing."""

import fcntl
import os

import pytest
from helpers import lists

import parallel_device as pdev
from parallel_device import errors
from parallel_device.variables import _pieces, restore, save

CALLS = {
    "save": save,
    "background": lambda *args, **limits: save(*args, wait=False, **limits).result(60),
    "restore": restore,
}


@pytest.fixture
def w(dev, tmp_path):
    """It is 2, and its checkpoint 1. Both must still be so at the end."""
    save(tmp_path, w := pdev.Variable(1, device=dev))
    w.assign(2)
    yield w
    assert lists(dev, w) == [2, 2]
    restore(tmp_path, w, timeout=60)
    assert lists(dev, w) == [1, 1]


@pytest.mark.parametrize("call", CALLS)
def test_a_timeout_ends_the_wait_for_a_lock(w, tmp_path, call):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        with pytest.raises(errors.DeadlineExceededError):
            CALLS[call](tmp_path, w, timeout=0.1)
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("call", CALLS)
def test_a_cancellation_strikes_while_the_ranks_work(w, tmp_path, call, signal, monkeypatch):
    manager, go = pdev.CancellationManager(), signal()
    name = "read" if call == "restore" else "write"
    usual = getattr(_pieces, name)

    def cancel_after(*args):
        result = usual(*args)
        manager.cancel("enough")
        if call == "background":
            go.wait()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(_pieces, name, cancel_after)
        with pytest.raises(errors.CancelledError, match="was cancelled: enough"):
            CALLS[call](tmp_path, w, cancellation=manager)
    assert len(list(tmp_path.glob("*.npy"))) == 1 and not list(tmp_path.glob("*.draft"))


def test_a_timeout_ends_the_wait_for_an_earlier_save(dev, tmp_path, signal, monkeypatch):
    go, usual, w = signal(), _pieces.write, pdev.Variable(3, device=dev)
    monkeypatch.setattr(_pieces, "write", lambda *args: go.wait() or usual(*args))
    earlier = save(tmp_path / "c", w, wait=False, timeout=60)
    for call in CALLS.values():
        with pytest.raises(errors.DeadlineExceededError, match="an earlier save"):
            call(tmp_path / "c", w, timeout=0.5 if call is CALLS["background"] else 0.01)
    go.set()
    assert earlier.result(60) == save(tmp_path / "c", w)


def test_bad_limits(dev, tmp_path):
    for call in CALLS.values():
        with pytest.raises(errors.InvalidArgumentError, match="timeout"):
            call(tmp_path / "c", pdev.Variable(1, device=dev), timeout=-1)
    assert not os.listdir(tmp_path)
