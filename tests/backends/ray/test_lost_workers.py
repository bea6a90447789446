"""Ways of losing a worker that only Ray has."""

import ctypes
import os

import psutil
import pytest
from _two_nodes import NODE
from helpers import assert_usable, in_thread, kill, lists

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device._backends.ray.cluster import growth
from parallel_device._backends.ray.cluster.private import private_environment
from parallel_device._backends.ray.workers import pool


@pytest.fixture
def dev(cluster, devices):
    return devices("ray", 2)


def test_recover_finds_a_worker_that_died_while_idle(dev):
    worker = psutil.Process(lists(dev, dev.run(os.getpid))[0])
    worker.kill()
    worker.wait(30)
    dev.recover()
    assert_usable(dev)


@pytest.mark.parametrize(("where", "is_busy"), [("ray", True), ("two nodes", False)])
def test_a_worker_that_is_told_to_terminate_is_lost(cluster, devices, signal, where, is_busy):
    dev, running, never = devices(where, 2), signal(), signal()
    worker = psutil.Process(lists(dev, dev.run(os.getpid))[1])

    def step():
        if pdev.rank():
            running.set()
            never.wait()
        collectives.barrier()

    if is_busy:
        outcome = in_thread(dev.run, step)
        running.wait()
    worker.terminate()
    worker.wait(30)
    with pytest.raises(errors.UnavailableError, match=r"rank 1: .* is dead"):
        outcome.result(30) if is_busy else dev.run(step)
    assert dev.recover() == [1]
    assert_usable(dev)


def test_a_worker_that_holds_the_gil_for_good_counts_as_dead(dev, signal, monkeypatch):
    holding = signal()

    def step():
        if pdev.rank() == 1:
            libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
            libc.system(f"echo > '{holding.path}'; sleep 10".encode())
        holding.wait()
        raise KeyError

    with pytest.raises(KeyError):
        dev.run(step)
    with monkeypatch.context() as patch:
        patch.setattr(pool, "ANSWER_SECONDS", 2)
        with pytest.raises(errors.UnavailableError, match=r"rank 1: .* no answer"):
            dev.run(int)
    dev.recover()
    assert_usable(dev)


def test_only_a_cluster_that_is_managed_may_grow(cluster, monkeypatch):
    assert not growth.may_grow()
    with monkeypatch.context() as patch:
        state = growth.get_cluster_resource_state(growth.internal_kv_get_gcs_client())
        state.node_states[0].ray_node_type_name = "workers"
        patch.setattr(growth, "get_cluster_resource_state", lambda client: state)
        assert growth.may_grow()


def test_a_node_is_removed_during_a_collective_with_a_spare_and_without(cluster, signal, request):
    def add_node():
        with private_environment():
            nodes.append(cluster.add_node(**NODE, resources={"spare": 1}))

    def lose_node():
        def step():
            running.set()
            never.wait() if pdev.rank() == 0 else collectives.barrier()

        running, never = signal(), signal()
        outcome = in_thread(dev.run, step)
        running.wait()
        cluster.remove_node(nodes.pop(), allow_graceful=False)
        with pytest.raises(errors.UnavailableError, match=r"(?s)rank \d: .*recover\(\)"):
            outcome.result()

    nodes = []
    request.addfinalizer(lambda: list(map(cluster.remove_node, nodes)))
    add_node(), add_node()
    backend = pdev.Ray(resources={"spare": 1}, startup_timeout=3600)
    with pdev.ParallelDevice(2, backend=backend) as dev:
        w = pdev.Variable([1, 2], device=dev)
        lose_node()
        add_node()
        assert len(dev.recover(heal=w)) == 1 and lists(dev, w) == [[1, 2]] * 2
        lose_node()
        with pytest.raises(errors.ResourceExhaustedError, match="no spare node") as caught:
            dev.recover(heal=w)
        smaller, w = dev.resize(2 - len(caught.value.ranks), w)
        with smaller:
            assert lists(smaller, w) == [[1, 2]]
            kill(smaller, 0)
            assert smaller.recover() == [0]
            assert_usable(smaller)
