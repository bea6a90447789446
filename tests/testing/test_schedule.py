import itertools
import threading

import numpy as np
import pytest
from helpers import assert_usable, notes

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device.collectives import ANY
from parallel_device.testing import _schedule, inject, schedule, sweep


@pytest.fixture(params=["threads", "simulator"])
def trio(devices, request):
    return devices(request.param, 3)


def trace_of(dev, program, seed):
    events = []
    with schedule(dev, seed):
        dev.run(lambda: program(lambda *event: events.append((pdev.rank(), *event))))
    return tuple(events)


def everything(note):
    rank, size = pdev.rank(), pdev.size()
    total = collectives.all_reduce(rank, wait=False)
    receives = [collectives.recv(ANY, tag=ANY, wait=False) for _ in range(2)]
    for offset in 1, 2:
        collectives.send(rank, (rank + offset) % size, tag=offset, synchronous=offset == 1)
        note("sent")
    while not total.done():
        note("polled")
    for _ in receives:
        note(int(receives[collectives.wait_any(receives)].result()))
    note(int(total.result()), collectives.objects.all_gather(rank)[0])


@pytest.mark.parametrize("ranks, seeds", [(3, 30), (40, 2)])
@pytest.mark.parametrize("backend", ["threads", "simulator"])
@pytest.mark.slow
def test_the_seed_decides_everything(devices, backend, ranks, seeds):
    dev = devices(backend, ranks)
    traces = [trace_of(dev, everything, seed) for seed in range(seeds)]
    assert traces == [trace_of(dev, everything, seed) for seed in range(seeds)]
    assert len(set(traces)) > 0.8 * seeds


def test_ranks_that_report_their_waits_change_no_schedule(trio):
    def dawdling(note):
        everything(lambda *event: (threading.Event().wait(0.005), note(*event)))

    for seed in range(4):
        assert trace_of(trio, dawdling, seed) == trace_of(trio, everything, seed)


@pytest.mark.parametrize("kind", ["error", "cancel", "delay"])
@pytest.mark.slow
def test_a_swept_fault_replays_alone_as_it_ran_among_the_others(trio, kind):
    def traces(**options):
        with schedule(trio, 3):
            for fault in sweep(trio, [kind], **options):
                events = []
                with fault:
                    trio.run(lambda events=events: everything(lambda *e: events.append(e)))
                yield sorted(events, key=repr) if fault.error else events

    assert list(traces(only=f"{kind}-0-5"))[1] == list(traces())[6]


def test_one_rank_runs_at_a_time(trio):
    running = threading.Lock()

    def program():
        for _ in range(3):
            assert running.acquire(blocking=False)
            np.ones((200, 200)) @ np.ones((200, 200))  # It lets go of the GIL.
            running.release()
            collectives.barrier()

    with schedule(trio, 0):
        trio.run(program)


@pytest.mark.parametrize("how", ["recv", "probe", "wait_any"])
def test_every_legal_order_of_matches_comes_up(trio, how):
    def program(note):
        if pdev.rank():
            for turn in range(2):
                collectives.send(10 * pdev.rank() + turn, 0)
            return
        left = {1: 2, 2: 2}
        posted = {s: collectives.recv(s, wait=False) for s in left if how == "wait_any"}
        for _ in range(4):
            if how == "wait_any":
                source = list(posted)[collectives.wait_any(posted.values())]
                note(int(posted.pop(source).result()))
                left[source] -= 1
                posted |= {source: collectives.recv(source, wait=False)} if left[source] else {}
            else:
                note(int(collectives.recv(ANY if how == "recv" else collectives.probe(ANY).source)))

    found = {tuple(value for _, value in trace_of(trio, program, seed)) for seed in range(80)}
    orders = itertools.permutations([10, 11, 20, 21])
    assert found == {o for o in orders if o.index(10) < o.index(11) and o.index(20) < o.index(21)}


def test_pollers_starve_nobody(trio):
    def program(note):
        if pdev.rank() == 2:
            for _ in range(20):
                collectives.barrier(group=[2])
            return [collectives.send(0, to) for to in (0, 1)] and None
        while not collectives.probe(2, block=False):
            note()
        collectives.recv(2)

    assert max(len(trace_of(trio, program, seed)) for seed in range(30)) < 100


def test_failures_replay_and_leave_the_device_usable(trio):
    def fails():
        collectives.barrier()
        assert not pdev.rank()
        collectives.barrier()

    for seed in range(5):
        with schedule(trio, seed):
            with pytest.raises(AssertionError) as caught:
                trio.run(fails)
            assert "rank 1" in notes(caught.value)
            with pytest.raises(errors.DeadlockError):
                trio.run(lambda: collectives.recv(ANY))
            with pytest.raises(errors.DeadlineExceededError), inject(trio, rank=0, delay=60):
                trio.run(collectives.barrier, timeout=0.02)
            assert_usable(trio)


def test_ranks_that_wait_for_each_other_unseen_run_after_all(trio, monkeypatch):
    monkeypatch.setattr(_schedule._Scheduler, "idle_seconds", 0.05)
    monkeypatch.setattr(_schedule._Scheduler, "busy_seconds", 0.05)
    with pytest.warns(UserWarning, match="may not replay"), schedule(trio, 0):
        assert len(set(trio.unpack(trio.run(threading.Barrier(3).wait))[0].flat)) == 1


def test_bad_arguments(devices, cluster):
    with pytest.raises(errors.UnimplementedError, match="threads"):
        schedule(devices("ray", 2), 0)
    with pytest.raises(errors.InvalidArgumentError, match="seed"):
        schedule(devices("threads", 2), "7")
