"""What goes wrong is told in MPI's words, and the tools for tests work on MPI code."""

import numpy as np
import pytest
from helpers import assert_usable

import parallel_device as pdev
from parallel_device import errors
from parallel_device import mpi as MPI
from parallel_device.testing import schedule, sweep

comm = MPI.COMM_WORLD
HERE = r" at test_errors\.py:\d+"


def two_receives():
    comm.Recv(np.ones(1), 1 - comm.rank)


def one_branch():
    if comm.rank == 0:
        comm.bcast(1)


def different_calls():
    comm.Bcast(np.ones(1)) if comm.rank else comm.Barrier()


def different_roots():
    comm.gather(1, root=comm.rank)


def different_counts():
    comm.Allreduce(MPI.IN_PLACE, np.ones(comm.rank + 1), MPI.LOR)


def wrong_tag():
    comm.recv(source=0, tag=2) if comm.rank else comm.send(1, 1, tag=1)


def wrong_communicator():
    twin = comm.Dup()
    twin.recv() if comm.rank else comm.send(1, 1)


def two_synchronous_sends():
    comm.Ssend(np.ones(1), 1 - comm.rank)


def two_waits():
    MPI.Request.Waitany([comm.irecv(source=1 - comm.rank, tag=tag) for tag in (5, 6)])


DEADLOCK, MISMATCH = errors.DeadlockError, errors.CollectiveMismatchError
BUGS = [
    (two_receives, DEADLOCK, rf"rank 1: waits for rank 0 in Recv\(tag=ANY_TAG\){HERE}"),
    (one_branch, DEADLOCK, rf"bcast\(root=0\){HERE}\n  rank 1: has returned\n.* communicator"),
    (different_calls, MISMATCH, rf"Barrier\(\){HERE}\n  rank 1: Bcast\(root=0\){HERE}"),
    (different_roots, MISMATCH, rf"gather\(root=0\){HERE}\n  rank 1: gather\(root=1\)"),
    (different_counts, MISMATCH, r"Allreduce\(float64\[2\], op=MPI.LOR\)"),
    (wrong_tag, DEADLOCK, rf"recv\(tag=2\){HERE}\n.*\n  rank 0: send\(tag=1\) to rank 1{HERE}"),
    (wrong_communicator, DEADLOCK, "unmatched:\n.*\n.*the same tag and communicator"),
    (two_synchronous_sends, DEADLOCK, rf"(?s)Ssend\(tag=0\){HERE}.*use Sendrecv"),
    (two_waits, DEADLOCK, rf"Waitany\(tag=5\){HERE}, or for rank 1 in Waitany\(tag=6\)"),
]


@pytest.mark.parametrize("bug, kind, message", BUGS, ids=[bug.__name__ for bug, *_ in BUGS])
@pytest.mark.every_backend
def test_a_classic_bug_is_named(dev, unhurried, bug, kind, message):
    with pytest.raises(kind, match=message):
        dev.run(bug)
    assert_usable(dev)


ROOM = np.ones(4)
WIDE, BACKWARDS = (MPI.DOUBLE.Create_vector(2, 1, stride).Commit() for stride in (4, -1))
MISTAKES = [
    (lambda: comm.Send([1, 2, 3, 4, 5], 0), ValueError, "Send.*a list of 2 to 4 items"),
    (lambda: comm.Send({}, 0), TypeError, "Send.*A dict is not a buffer"),
    (lambda: comm.Send(np.ones(4)[::2], 0), BufferError, "Send.*not contiguous"),
    (lambda: comm.Send([ROOM, 5], 0), MPI.Exception, "Send.*has 32 bytes.*need 40"),
    (lambda: comm.Send([ROOM, -1], 0), ValueError, "Send.*cannot be negative"),
    (lambda: comm.Send(np.ones(1, ">f8"), 0), ValueError, "Send.*No datatype stands for >f8"),
    (lambda: comm.Recv(b"12", 0), BufferError, "Recv.*read-only"),
    (lambda: comm.send(1, 2), MPI.Exception, "send.*dest is 2.*MPI_ERR_RANK"),
    (lambda: comm.send(1, 0, tag=-5), MPI.Exception, "send.*MPI_ERR_TAG"),
    (lambda: comm.bcast(1, root=0.5), TypeError, "bcast.*root must be an integer"),
    (lambda: comm.alltoall([1]), ValueError, "alltoall.*Expected 2 objects"),
    (lambda: comm.Allgatherv(ROOM, [np.ones(8), [4]]), ValueError, "Allgatherv.*2 counts"),
    (lambda: comm.Allreduce(ROOM, np.ones(3)), ValueError, "Allreduce.*4 of MPI.DOUBLE.*3 of"),
    (lambda: comm.Allreduce(ROOM, ROOM + 1, MPI.BOR), MPI.Exception, "does not apply"),
    (lambda: comm.Create_cart([3]), MPI.Exception, "Create_cart.*more than the 2 ranks"),
    (lambda: MPI.COMM_NULL.Barrier(), MPI.Exception, "Barrier.*null"),
    (lambda: comm.Send([ROOM, 1, WIDE], 0), MPI.Exception, "Send.*has 32 bytes.*need 40"),
    (lambda: comm.Recv([ROOM, 1, BACKWARDS]), MPI.Exception, "Recv.*begin at byte -8"),
    (lambda: comm.Bcast([ROOM, WIDE]), ValueError, "Bcast.*Its extent is 40. Give a count"),
    (lambda: comm.Bcast([ROOM, MPI.INT.Create_contiguous(2)]), MPI.Exception, "not been committed"),
    (lambda: comm.Alltoallw(None, [ROOM, 1, [0, 30], "ii"]), MPI.Exception, "Alltoallw.*need 34"),
    (lambda: MPI.INT.Pack(ROOM, bytearray(32), 1, comm), MPI.Exception, "Pack.*need 33"),
    (lambda: MPI.INT.Create_indexed([-1], [0]), MPI.Exception, "Create_indexed.*negative"),
    (lambda: MPI.INT.Create_subarray([4], [2], [3]), MPI.Exception, "subarray.*does not lie in"),
    (lambda: MPI.Win.Create(ROOM), errors.UnimplementedError, "MPI.Win.Create"),
    (lambda: MPI.File.Open(comm, "f"), errors.UnimplementedError, "MPI.File.Open"),
    (lambda: comm.Spawn("x"), errors.UnimplementedError, "Spawn"),
    (lambda: MPI.INT.Pack_external(), errors.UnimplementedError, "Pack_external"),
]


@pytest.mark.parametrize("mistake, kind, message", MISTAKES)
def test_a_bad_call_is_named_with_its_line(devices, mistake, kind, message):
    with pytest.raises(kind, match=message) as caught:
        devices("threads", 2).run(mistake)
    caught.match(HERE)


def test_outside_a_step_it_says_how_to_run():
    with pytest.raises(errors.FailedPreconditionError, match="parallel-device mpiexec"):
        comm.Get_rank()


@pytest.mark.spmd(ranks=[1, 3], schedules=3)
def test_the_marker_runs_mpi_code():
    assert comm.allreduce(comm.rank) == sum(range(comm.size))


def test_a_schedule_finds_a_wildcard_race(devices):
    def first_sender():
        return comm.send(comm.rank, 0) or 0 if comm.rank else [comm.recv(), comm.recv()][0]

    dev, seen = devices("threads", 3), set()
    for seed in range(20):
        with schedule(dev, seed):
            seen.add(int(dev.unpack(dev.run(first_sender))[0]))
    assert seen == {1, 2}


def test_a_sweep_reaches_every_call(devices):
    def exchange(total):
        request = comm.Iallreduce(np.ones(1), summed := np.empty(1))
        got = comm.Dup().sendrecv(1.0, 1 - comm.rank)
        request.Wait()
        total.assign(summed[0] + got)

    dev, lines = devices("threads", 2), set()
    for fault in sweep(dev, ["error", "cancel", "delay"]):
        total = pdev.Variable(0.0, device=dev)
        with fault:
            dev.run(exchange, total)
        assert float(total) == (0 if fault.error else 3)
        lines.add(fault.source)
    assert len(lines - {None, ""}) == 3
