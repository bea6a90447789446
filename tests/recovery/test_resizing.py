import os
import threading

import numpy as np
import psutil
import pytest
from helpers import assert_same, assert_usable, kill, lists, make_device

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device import errors
from parallel_device.testing import inject, sweep

pytestmark = pytest.mark.every_backend

MATRIX = np.arange(35.0).reshape(7, 5)


@pytest.fixture(params=["threads", "simulator"])
def cheap(request):
    return request.param


def state_on(dev, spec=0):
    whole = pdev.Variable(MATRIX, device=dev, name="w")
    return {"w": whole, "rows": pdev.Variable(pdev.shard(MATRIX, dev, spec))}


def assert_whole(state):
    for variable in state.values():
        assert_same(variable.numpy(), MATRIX)


def test_it_grows_and_shrinks_with_the_same_workers(setting):
    old = make_device(setting, 2)
    state, pids = state_on(old), lists(old, old.run(os.getpid))
    wide, moved = old.resize(3, {**state, "again": state["w"]})
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        state["w"].read()
    assert moved.pop("again") is moved["w"] and moved["w"].name == "w"
    assert moved["rows"].read().local.shapes == [(3, 5), (2, 5), (2, 5)]
    assert_whole(moved)
    wide_pids = lists(wide, wide.run(os.getpid))
    wide.run(lambda: [variable.assign_add(0) for variable in moved.values()])
    kill(wide, 0)
    with pytest.raises(errors.DataLossError, match=r"keep\['rows'\].*\[0:3, 0:5\]"):
        wide.resize(1, moved)
    narrow, w = wide.resize(1, moved["w"])
    with narrow:
        assert_same(w.numpy(), MATRIX)
        assert wide_pids[:2] == pids and lists(narrow, narrow.run(os.getpid)) == pids[1:]
        assert wide_pids[2] == os.getpid() or not is_running(wide_pids[2])


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.wait_procs([psutil.Process(pid)], timeout=20)[1]


@pytest.mark.parametrize(
    "spec, mesh, shapes",
    [
        (pdev.P(None, "model"), {"model": 3}, [(7, 2), (7, 2), (7, 1)]),
        (pdev.P("model"), {"model": 1, "data": 3}, [(7, 5)] * 3),
        (pdev.P(None, "model"), None, [(7, 2), (7, 2), (7, 1)]),
        (None, {"other": 3}, [(7, 5)] * 3),
    ],
)
def test_a_sharded_variable_follows_the_mesh(cheap, spec, mesh, shapes):
    dev = make_device(cheap, 4, mesh={"data": 2, "model": 2})
    state = state_on(dev, spec)
    kill(dev, 1)
    dev, state = dev.resize(3, state, mesh=mesh)
    with dev:
        assert_whole(state)
        assert state["rows"].read().local.shapes == shapes


def test_the_new_device_is_like_the_old():
    dev = pdev.ParallelDevice(3, mesh={"data": 3}, is_async=True, timeout=0.5)
    w = pdev.Variable(np.zeros(2), device=dev, shape=[None])
    w += 1
    kill(dev, 1)
    dev, w = dev.resize(2, w)
    with dev:
        assert dev.components == ("CPU:0", "CPU:1") and lists(dev, w) == [[1, 1]] * 2
        w.assign(np.ones(5))
        assert int(dev.run(pdev.size, "data")) == 2
        w.assign(np.ones((2, 2)))
        with pytest.raises(errors.InvalidArgumentError, match="shape"):
            dev.async_wait()
        dev.clear_error()
        with pytest.raises(errors.DeadlineExceededError), inject(dev, rank=0, delay=60):
            dev.run(pdev.collectives.barrier)


def test_with_nothing_to_keep_even_a_dead_device_resizes(cheap):
    dev = make_device(cheap, 1)
    kill(dev, 0)
    dev, nothing = dev.resize(2)
    with dev:
        assert nothing is None
        assert_usable(dev)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.slow
def test_after_any_fault_the_old_device_is_as_it_was(cheap, count):
    dev, kinds = make_device(cheap, 4, mesh={"data": 4}), set()
    for fault in sweep(dev, ["error", "cancel", "kill"]):
        state, ids = state_on(dev, None), dev.device_ids
        kill(dev, 1)
        with fault:
            dev, state = dev.resize(count, state)
        if fault.kind == "kill":
            assert fault.error.ranks == sorted({1, fault.rank} - {4, 5})
        elif fault.kind:
            assert dev.recover() == [1]
            kept = dev.run(lambda ids=ids: 1 if pdev.rank() == 1 else int(ids))
            assert lists(dev, kept) == [0, 1, 2, 3]
        dev, state = dev.resize(4, state)
        assert_whole(state)
        kinds.add((fault.kind, fault.rank))
    dev.close()
    assert {rank for kind, rank in kinds if kind == "kill"} == {0, 2, 3, *range(4, count + 1)}


def test_a_second_loss_on_ray(cluster):
    dev = make_device("two nodes", 3)
    state = state_on(dev, None)
    kill(dev, 0)
    with pytest.raises(errors.UnavailableError, match="rank 2") as caught:  # noqa: SIM117
        with inject(dev, rank=2, kill=True):
            dev.resize(3, state)
    assert caught.value.ranks == [0, 2] == dev.recover(heal=state)
    dev, state = dev.resize(2, state)
    with dev:
        assert_whole(state)


def test_ctrl_c_while_data_moves_leaves_the_old_device():
    with pdev.ParallelDevice(3) as dev:
        state = state_on(dev)
        with pytest.raises(KeyboardInterrupt), inject(dev, rank=1, error=KeyboardInterrupt):
            dev.resize(5, state)
        assert_whole(state)


def test_pending_work_on_arrays_goes_with_the_old_device():
    dev = pdev.ParallelDevice(["CPU:1", "CPU:2"])
    with pdev.default_device(dev, min_shard_bytes=0), pdev.profile(dev):
        u = pnp.zeros(8)
        u[3:] += 1
        dev, _ = dev.resize(3)
    with dev:
        assert dev.components == ("CPU:1", "CPU:2", "CPU:0")


def test_no_thread_is_left():
    before = set(threading.enumerate())
    dev = pdev.ParallelDevice(5)
    assert_usable(dev)
    dev.resize(2, state_on(dev))[0].close()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"count": 0}, "count"),
        ({"count": 10**9}, "at most"),
        ({"count": 3, "mesh": {"data": 2}}, "has 2 places"),
        ({"count": 2, "mesh": {"other": 2}}, "no mesh axis 'data'"),
        ({"count": 2, "keep": [1]}, r"keep\[0\] is a int"),
    ],
)
def test_bad_arguments_change_nothing(devices, arguments, cause):
    dev = devices("threads", 4, mesh={"data": 2, "model": 2})
    state = state_on(dev, pdev.P("data"))
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        dev.resize(**{"keep": state, **arguments})
    assert_whole(state)
