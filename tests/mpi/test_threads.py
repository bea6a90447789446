"""Any thread of a rank may call MPI, and a deadlock needs all of them to be stuck."""

import concurrent.futures
import gc
import queue
import threading
import weakref

import numpy as np
import pytest
from helpers import assert_usable

from parallel_device import errors
from parallel_device import mpi as MPI
from parallel_device._rank.context import current

pytestmark = pytest.mark.every_backend


def started(target, *args, daemon=False):
    (thread := threading.Thread(target=target, args=args, daemon=daemon)).start()
    return thread


def test_threads_exchange_at_once(devices, real_backend):
    def talk(comm, tag):
        other, world = 1 - comm.rank, MPI.COMM_WORLD
        for turn in range(40):
            request = world.irecv(source=other, tag=tag)
            world.ssend((tag, turn), other, tag)
            comm.Iallreduce(MPI.IN_PLACE, x := np.full(3, turn)).Wait()
            assert (request.wait(), x[0], comm.allreduce(tag)) == ((tag, turn), 2 * turn, 2 * tag)
        return MPI.Is_thread_main()

    def job():
        assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
        comms = [MPI.COMM_WORLD.Dup() for _ in range(3)]
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert not any(pool.map(talk, comms, range(3)))

    devices(real_backend, 2).run(job)


def test_a_thread_that_may_yet_send_is_no_deadlock(devices, real_backend):
    def job():
        comm, waits, looks = MPI.COMM_WORLD, current("A test").waits, queue.SimpleQueue()
        usual = waits.report
        waits.report = lambda: (usual(), looks.put(None))

        def send_late():
            for _ in range(5):
                looks.get(timeout=60)
            comm.send("late", 1 - comm.rank)

        sender = started(send_late) if comm.rank else None
        if comm.rank == 0:
            comm.send(comm.recv(source=1), 1)
        else:
            assert comm.recv(source=0) == "late"
            sender.join()

    devices(real_backend, 2).run(job)


def both_receive(comm):
    started(comm.recv, None, 1 - comm.rank, 1)
    comm.recv(source=1 - comm.rank)


def joins_a_receiver(comm):
    started(comm.recv, None, 1 - comm.rank).join()


def has_idle_threads(comm):
    never = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        started(never.wait)
        try:
            comm.recv(source=1 - comm.rank)
        finally:
            never.set()


@pytest.mark.parametrize("stuck", [both_receive, joins_a_receiver, has_idle_threads])
def test_a_deadlock_of_all_threads_is_named(devices, real_backend, stuck):
    dev = devices(real_backend, 2)
    with pytest.raises(errors.DeadlockError, match=r"rank 1: waits for rank 0 in recv"):
        dev.run(lambda: MPI.Init() or stuck(MPI.COMM_WORLD))
    assert_usable(dev)


def test_a_thread_left_in_a_synchronous_send_does_not_hold_up_the_end(devices, real_backend):
    def job():
        comm = MPI.COMM_WORLD
        if comm.rank == 0:
            started(comm.ssend, None, 1, daemon=True)
            while not current("A test").waits.untaken:
                comm.iprobe()
        comm.barrier()

    dev = devices(real_backend, 2)
    with pytest.raises(errors.CollectiveMismatchError, match="never"):
        dev.run(job, timeout=20)
    assert_usable(dev)


def test_a_receive_that_will_be_cancelled_is_no_deadlock(devices, real_backend):
    def job():
        comm = MPI.COMM_WORLD
        if comm.rank == 0:
            request = comm.irecv(source=1)
            comm.recv(source=2)
            request.Cancel()
        elif comm.rank == 2:
            for _ in range(2000):  # Rank 0 reports its wait meanwhile.
                MPI.COMM_SELF.allreduce(1)
            comm.send(None, 0)

    devices(real_backend, 3).run(job)


def test_a_receive_is_cancelled_while_another_thread_waits_for_it(devices, real_backend):
    def job():
        comm, status = MPI.COMM_SELF, MPI.Status()
        (persistent := comm.Recv_init(np.zeros(1))).Start()
        for request in comm.irecv(), persistent:
            listener, crew = started(request.Wait, status), current("A test").waits.crew
            while not ((waits := crew.members()[listener.ident]) and waits.blocked_on()):
                comm.iprobe()
            request.Cancel()
            listener.join()
            assert status.Is_cancelled()

    devices(real_backend, 2).run(job, timeout=20)


def test_a_look_at_the_threads_keeps_no_local_alive(devices, request):
    is_inside, has_looked = threading.Event(), threading.Event()

    def hold(x):
        is_inside.set()
        has_looked.wait()
        return weakref.ref(x)

    def job():
        MPI.COMM_WORLD.Barrier()
        started(MPI.COMM_WORLD.Get_rank).join()
        return hold(np.ones(1))() is None

    request.addfinalizer(gc.enable)
    gc.disable()
    (dev := devices("threads", 1)).start_execute(job, [])
    is_inside.wait()
    assert "in hold" in dev.stacks()[0]
    has_looked.set()
    assert dev.join()[0]
