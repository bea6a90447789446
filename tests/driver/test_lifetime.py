"""What is freed, and when."""

import gc
import os
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import assert_usable, finish, in_thread, start_python

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device._sharding.array import tiled_of

pytestmark = pytest.mark.every_backend


def our_threads():
    return {thread for thread in threading.enumerate() if "parallel-device" in thread.name}


def worker_processes(dev):
    pids = {int(pid) for pid in dev.unpack(dev.run(os.getpid))}
    return [psutil.Process(pid) for pid in pids - {os.getpid()}]


@pytest.mark.parametrize("how", ["close", "collection"])
def test_no_thread_actor_or_segment_remains(real_backend, how):
    threads, segments = our_threads(), set(Path("/dev/shm").iterdir())
    dev = pdev.ParallelDevice(2, backend=real_backend)
    assert_usable(dev)
    workers, tensor = worker_processes(dev), dev.device_ids
    assert our_threads() - threads
    if how == "close":
        dev.close()
    else:
        del dev
        assert tensor.sum().shape == ()  # A tensor keeps its device open.
        del tensor
    assert our_threads() <= threads
    assert psutil.wait_procs(workers, timeout=30)[1] == []
    assert set(Path("/dev/shm").iterdir()) <= segments


def test_a_closed_device_says_so(real_backend):
    with pdev.ParallelDevice(1, backend=real_backend) as dev:
        tensor, variable = dev.device_ids, pdev.Variable(1, device=dev)
    dev.close()
    for use in [
        lambda: dev.pack([1]),
        lambda: dev.run(int),
        lambda: tensor + 1,
        lambda: collectives.all_reduce(tensor),
        tensor.numpy,
        variable.read,
        dev.join,
        dev.recover,
    ]:
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            use()
    assert "closed" in repr(tensor)


def test_closing_cancels_a_running_step(real_backend, signal):
    dev, running, never = pdev.ParallelDevice(1, backend=real_backend), signal(), signal()
    step = in_thread(dev.run, lambda: running.set() or never.wait())
    running.wait()
    dev.close()
    assert isinstance(step.exception(), errors.CancelledError)


def test_data_is_freed_with_the_last_reference(devices, real_backend, signal):
    dev = devices(real_backend, 2)

    def watched(freed):
        array = np.zeros(200_000)
        weakref.finalize(array, freed[pdev.rank()].set)
        return array

    freed = [signal(), signal()]
    tensor = dev.run(watched, freed)
    variable = pdev.Variable(tensor)
    del tensor
    assert float(variable.sum()) == 0
    assert not any(event.is_set() for event in freed)
    del variable
    for event in freed:
        event.wait()


def test_no_tensor_waits_for_the_garbage_collector(dev):
    gc.disable()
    try:
        x = pdev.shard(np.ones((4, 4)), dev)
        inputs = [dev.device_ids, tiled_of(x).tensor]
        dev.run(lambda own: collectives.all_reduce(own), inputs[0])
        x @ x.T
        left = list(map(weakref.ref, inputs))
        del x, inputs
        assert [ref() for ref in left] == [None, None]
    finally:
        gc.enable()


def traced_bytes():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


@pytest.mark.slow
def test_memory_stays_flat(dev):
    def work(rounds):
        x, v = dev.replicate(np.ones(1000)), pdev.Variable(np.ones(1000), device=dev)
        for _ in range(rounds):
            x = dev.run(lambda x: v.assign(x) or collectives.all_reduce(x, "mean"), x + 1)

    def usage():
        return np.array([*dev.unpack(dev.run(traced_bytes)), traced_bytes()])

    tracemalloc.start()
    dev.run(tracemalloc.start)
    try:
        work(20)
        before = usage()
        work(200)
        assert (usage() - before).max() < 100_000  # One array a round would be 1,600,000.
    finally:
        dev.run(tracemalloc.stop)
        tracemalloc.stop()


@pytest.mark.slow
def test_a_program_exits_with_a_rank_still_stuck(tmp_path):
    program = """
        import threading
        import parallel_device as pdev

        dev = pdev.ParallelDevice(2)
        dev.start_execute(threading.Event().wait, [])
        print("done")
    """
    assert finish(start_python(tmp_path, program)) == "done\n"
