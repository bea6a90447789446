"""A long job keeps nothing for the messages, requests and communicators that it is done with."""

import gc
import sys
import threading

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device import errors
from parallel_device import mpi as MPI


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


def test_communicators_share_the_threads_that_are_idle(dev):
    def new_threads():
        before = set(threading.enumerate())
        for _ in range(20):
            copy, request = MPI.COMM_WORLD.Idup()
            request.Wait()
            copy.Ibarrier().Wait()
        return len(set(threading.enumerate()) - before)

    assert max(dev.unpack(dev.run(new_threads))) <= 3  # The other rank may have begun later.


def test_a_message_goes_to_the_oldest_receive_of_any_kind(dev):
    def job():
        comm, anyone, any_tag = MPI.COMM_SELF, MPI.ANY_SOURCE, MPI.ANY_TAG
        wanted = [(0, 5), (anyone, any_tag), (0, 1), (anyone, 1), (0, any_tag)]
        requests = [comm.irecv(None, *each) for each in wanted]
        for value, tag in enumerate([1, 1, 1, 5, 5]):
            comm.send(value, 0, tag)
        assert MPI.Request.waitall(requests) == [3, 0, 1, 2, 4]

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
