"""Rules record nodes, programs are cached, and each component keeps its own kind of block."""

import itertools
import signal
import sys
import tracemalloc

import numpy
import pytest
from strict import StrictArray, components_of, strict_device

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._functions.registry import Way, ways_of
from parallel_device._functions.table import describe
from parallel_device._rank.handles import record_of
from parallel_device._sharding.fusion import access, execution, programs
from parallel_device._sharding.fusion.tasks import Make
from parallel_device._sharding.rules import writing
from parallel_device.numpy import _indexing


@pytest.fixture
def split(devices):
    with pdev.default_device(devices("threads", 3), min_shard_bytes=0):
        yield


@pytest.fixture
def steps(monkeypatch):
    """The tasks of each step that rank 0 runs."""
    seen, run = {}, execution._run_task

    def noting(context, runner, task, *args):
        if not context.rank:
            seen.setdefault(runner, []).append(task)
        run(context, runner, task, *args)

    monkeypatch.setattr(execution, "_run_task", noting)
    return seen


def relax(module, turns):
    a, b = module.arange(120.0).reshape(12, 10) ** 2, module.zeros((12, 10))
    for turn in range(turns):
        b[1:-1, 1:-1] = (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) / (4 + turn)
        a, b = b, a
    return pdev.block_until_ready(a)


def test_a_loop_is_planned_once_however_long_it_is(split):
    relax(np, 4)
    planned = programs.program_for.cache_info().misses
    for turns in 5, 17, 130:
        assert relax(np, turns).tolist() == relax(numpy, turns).tolist()
    assert programs.program_for.cache_info().misses <= planned + 1


@pytest.mark.parametrize(
    "expression",
    [
        "np.round(x / 7, 1) + 1",
        "np.stack([x * 2, x + 1], axis=1) * 2",
        "np.pad(x * 2, 1)[1:, 1:] * 2",
        "np.cumsum(x * 2, axis=1).ravel() + np.add(x, 1, dtype='f4').ravel()",
        "np.diff(x * x, axis=0).T * 2",
    ],
)
def test_an_expression_with_rules_is_one_step(split, expression, steps):
    values = numpy.arange(72.0).reshape(12, 6)
    x = pdev.block_until_ready(np.array(values))
    steps.clear()
    with pdev.profile(x.device):
        result = pdev.block_until_ready(eval(expression, {"np": np, "x": x}))
    assert len(steps) == 1
    assert result.tolist() == eval(expression, {"np": numpy, "x": values}).tolist()


def test_one_pass_makes_several_arrays(split, steps):
    x = pdev.block_until_ready(np.arange(9.0))
    steps.clear()
    y = x * 2
    z = y + 1
    assert (z.tolist(), y.tolist()) == (list(range(1, 19, 2)), list(range(0, 18, 2)))
    [[task]] = steps.values()
    assert isinstance(task.outcome, Make) and len(task.outcome.outputs) == 2


def test_a_sum_over_a_loop_frees_each_turns_temporary(split):
    x = pdev.block_until_ready(np.ones((256, 256)))
    tracemalloc.start()
    try:
        total = sum(np.cumsum(x * turn, axis=1) for turn in range(40))
        assert total[0, 0] == sum(range(40))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * x.nbytes


def test_a_custom_device_sees_the_ops_of_a_fused_expression():
    logs = [pdev.LoggingDevice(), pdev.LoggingDevice()]
    with pdev.ParallelDevice(logs) as dev, pdev.default_device(dev, min_shard_bytes=0):
        x = np.array(numpy.arange(4.0))
        assert (np.sqrt(x * x) + 1).tolist() == [1, 2, 3, 4]
    assert {"multiply", "sqrt", "add"} <= set(logs[1].ops) and "numpy" not in logs[1].ops


def test_an_accelerator_brings_nothing_to_the_host():
    with strict_device(2) as dev, pdev.default_device(dev, min_shard_bytes=0):
        a = np.ones((100, 50))
        for _ in range(3):
            a[1:-1] = a[:-2] + a[2:]
        assert {type(part) for part in record_of(a.local).parts} == {StrictArray}
        for component in components_of(dev):
            assert not component.downloaded_bytes and not component.fallbacks
        assert a[50, 0] == 8


@pytest.mark.parametrize(
    "fn, ways",
    [
        (numpy.zeros, [Way.CREATOR]),
        (numpy.add, [Way.HANDLER, Way.RULE, Way.GATHER]),
        (numpy.kron, [Way.COMPOSITE, Way.GATHER]),
        (numpy.packbits, [Way.RULE, Way.GATHER]),
        (numpy.busday_count, [Way.GATHER]),
    ],
)
def test_the_registry_says_which_way_a_call_takes(split, fn, ways):
    assert ways_of(describe(fn)) == ways


def test_a_flush_in_the_middle_of_recording_loses_nothing(split):
    """A signal handler or a finalizer may use another array after any call."""
    for turn in range(60):
        x, log = pdev.block_until_ready((np.ones(6), np.ones(6)))
        calls = itertools.count()

        def meddle(frame, event, argument, turn=turn, calls=calls, log=log):
            if event in ("call", "c_return") and next(calls) == turn:
                (log + 1).sum()

        sys.setprofile(meddle)
        try:
            y = x + 1
        finally:
            sys.setprofile(None)
        x[0] = 5
        assert (log.sum(), y.tolist()) == (6, [2] * 6)


def test_a_failed_step_does_not_lose_a_reshape_that_it_only_read(split, monkeypatch):
    rows = pdev.block_until_ready(np.arange(9.0)).reshape(3, 3)
    result = rows + 1
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(execution, "_run_task", lambda *args: 1 / 0)
        result.tolist()
    assert rows[2].tolist() == [6, 7, 8]


@pytest.mark.parametrize(
    "index, owner, name", [([1, 5], writing, "plan_write"), (3, access, "writable")]
)
def test_ctrl_c_in_a_write_in_place_loses_nothing(devices, monkeypatch, index, owner, name):
    def interrupted(fn):
        def call(*args, **kwargs):
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)
            return fn(*args, **kwargs)

        return call

    with pdev.default_device(devices("threads", 2), min_shard_bytes=0):
        x = pdev.block_until_ready(np.zeros((8, 2)))
        if owner is access:
            monkeypatch.setattr(access, name, interrupted(access.writable))
        else:
            monkeypatch.setattr(
                _indexing, name, lambda *args: interrupted(writing.plan_write(*args))
            )
        with pytest.raises(KeyboardInterrupt):
            x[index] = 2.0
        assert x.sum() == 4 * numpy.size(index)
