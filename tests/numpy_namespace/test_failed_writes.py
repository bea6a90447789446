"""A write that fails leaves the old values, or a `DataLossError`; never a mixture."""

import itertools

import numpy
import pytest
from helpers import assert_same, assert_usable, interrupt_at, make_device

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device import errors

OLD = numpy.arange(24.0).reshape(6, 4) ** 2
WRITES = {
    "stencil": "x[1:-1] = x[:-2] + x[2:]",
    "whole": "x += x[::-1] + x.sum(axis=0)",
    "column": "x[:, 1] = 7",
    "picked": "x[np.array([5, 0])] = x[1:3]",
    "reshaped": "x.reshape(-1)[3:] -= x.reshape(-1)[:-3]",
}


def ready():
    return pdev.block_until_ready(np.array(OLD))


def write(name, x):
    exec(WRITES[name], {"x": x, "np": numpy if type(x) is numpy.ndarray else np})
    return pdev.block_until_ready(x)


def outcome(name, x):
    try:
        values = x.numpy()
    except errors.DataLossError:
        x[...] = 1
        assert x.sum() == x.size
        return "lost"
    if numpy.array_equal(values, OLD):
        return "old"
    assert_same(values, write(name, OLD.copy()))
    return "new"


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.every_backend
def test_a_fault_at_each_point(splitting, name):
    for fault in pdev.testing.sweep(splitting, ["error", "cancel"]):
        x, bystander = ready(), ready()
        with fault:
            write(name, x)
        assert (outcome(name, x) == "new" or fault.kind) and bool(fault.error) == bool(fault.kind)
        assert_same(bystander.numpy(), OLD)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITES)
def test_ctrl_c_anywhere(devices, name, monkeypatch):
    monkeypatch.setattr("parallel_device._driver.step.GRACE_SECONDS", 0.01)
    outcomes = set()
    with pdev.default_device(devices("threads", 2), min_shard_bytes=0):
        for point in itertools.count(step=1 if name == "column" else 13):
            x = ready()
            with interrupt_at(point) as hit:
                write(name, x)
            outcomes.add(outcome(name, x))
            if not hit:
                break
    assert {"old", "new"} <= outcomes


def test_a_death_loses_the_arrays_and_spares_the_device():
    with make_device("threads", 2) as dev, pdev.default_device(dev, min_shard_bytes=0):
        x = ready()
        with pytest.raises(errors.UnavailableError), pdev.testing.inject(dev, rank=1, kill=True):
            dev.run(pdev.collectives.barrier)
        pending = x + 1
        dev.recover()
        assert np.ones(5).sum() == 5
        for lost in x, pending:
            with pytest.raises(errors.DataLossError, match="worker"):
                lost.sum()


@pytest.mark.every_backend
def test_a_snapshot_never_changes(splitting):
    x = ready()
    snapshots = [pdev.shard(x, splitting), pdev.Variable(x), np.asarray(x + 0), x.copy()]
    blocks = x.local
    x[1:] += 1
    x[0, 0] = -1
    x[[2, 3]] = 0
    for snapshot in snapshots:
        assert_same(snapshot.numpy(), OLD)
    assert_same(splitting.concatenate(blocks), OLD)
    np.asarray(snapshots[0])[:2] = 0
    assert_same(snapshots[0].numpy(), OLD)


@pytest.mark.every_backend
def test_an_array_that_is_too_large_is_refused_at_its_line(splitting):
    x = np.ones(10**6)
    for make in [lambda: np.zeros((10**7, 10**7)), lambda: x[:, None] * x]:
        with pytest.raises(errors.ResourceExhaustedError, match="TiB"):
            make()
    assert x.sum() == 10**6
    assert_usable(splitting)
