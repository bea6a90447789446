"""A long job keeps nothing for the messages, requests and communicators that it is done with."""

import gc
import sys
import threading

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device import errors
from parallel_device import mpi as MPI
from parallel_device._rank.context import current


def with_a_new_tag(comm, turn):
    comm.sendrecv(turn, 0, turn, None, 0, turn)


def with_freed_requests(comm, turn):
    comm.Irecv(room := np.zeros(1), 0).Free()
    comm.Issend(np.ones(1), 0).Free()
    assert room[0] == 1


def with_dropped_requests(comm, turn):
    comm.issend(turn, 0)
    comm.irecv(source=0)


@pytest.mark.parametrize("exchange", [with_a_new_tag, with_freed_requests, with_dropped_requests])
def test_turns_leave_nothing_behind(exchange):
    def growth():
        blocks = []
        for turns in range(4200), range(4200, 6200):  # The first fill the caches.
            for turn in turns:
                exchange(MPI.COMM_SELF, turn)
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        return blocks[1] - blocks[0]

    with pdev.ParallelDevice(1) as dev:
        assert int(dev.run(growth)) < 1000


def test_freed_communicators_are_forgotten(dev, monkeypatch):
    def counts():
        for _ in range(20):
            (copy := MPI.COMM_WORLD.Dup()).Barrier()
            copy.Free()
        MPI.COMM_WORLD.Barrier()
        return len(current("counts").waits.entered)

    monkeypatch.setattr("parallel_device.collectives._freeing.MOST_FREED", 4)
    assert int(dev.run(counts)) == 1


def test_a_communicator_can_be_freed_after_its_step(devices):
    kept = []
    devices("threads", 1).run(lambda: kept.append(MPI.COMM_WORLD.Dup()))
    kept[0].Free()
    assert not kept[0]


def test_communicators_share_the_threads_that_are_idle(dev):
    def new_threads():
        before = set(threading.enumerate())
        for _ in range(20):
            copy, request = MPI.COMM_WORLD.Idup()
            request.Wait()
            copy.Ibarrier().Wait()
        return len(set(threading.enumerate()) - before)

    assert max(dev.unpack(dev.run(new_threads))) <= 3  # The other rank may have begun later.


@pytest.mark.parametrize("others", [0, 30])  # With many, the mail keeps an index.
def test_the_oldest_that_fits_is_matched(dev, others):
    def job():
        comm, anyone, any_tag = MPI.COMM_WORLD, MPI.ANY_SOURCE, MPI.ANY_TAG
        me, aside = comm.rank, MPI.COMM_SELF
        wanted = [(me, 5), (anyone, any_tag), (me, 1), (anyone, 1), (me, any_tag)]
        idle = [aside.irecv(None, 0, 1) for _ in range(others)]
        for _ in range(others):
            aside.send(None, 0, 5)
        for are_posted_first in True, False:
            requests = [comm.irecv(None, *each) for each in wanted * are_posted_first]
            for value, tag in enumerate([1, 1, 1, 5, 5]):
                comm.send(value, me, tag)
            requests = requests or [comm.irecv(None, *each) for each in wanted]
            assert MPI.Request.waitall(requests) == [3, 0, 1, 2, 4]
        for request in idle:
            request.Cancel()
            aside.recv()

    dev.run(job)


def test_a_deadlock_is_named_after_many_tags(dev):
    def job():
        comm = MPI.COMM_WORLD
        if comm.rank == 0:
            for tag in range(300):
                comm.send(tag, 1, tag)
        elif comm.rank == 1:
            for tag in range(1, 301):
                comm.recv(source=0, tag=tag)

    with pytest.raises(errors.DeadlockError, match=r"(?s)recv\(tag=300\).*send\(tag=0\) to rank 1"):
        dev.run(job)
