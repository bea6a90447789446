"""Each program runs on every rank, and uses only what mpi4py has too."""

import array
import ctypes
import functools
import operator

import numpy as np
import pytest

from parallel_device import mpi as MPI

pytestmark = pytest.mark.every_backend

PROGRAMS = []
LARGE = 300_000  # Of float64: past every size at which the transport changes its way.


def program(body):
    PROGRAMS.append(body)
    return body


def both_ways(comm, name):
    """The blocking call, and then the other."""
    yield getattr(comm, name)
    yield lambda *args, **kwargs: getattr(comm, f"I{name.lower()}")(*args, **kwargs).Wait()


@program
def every_send_mode_fills_the_buffer(comm, rank, size):
    right, left = (rank + 1) % size, (rank - 1) % size
    MPI.Attach_buffer(bytearray(3 * 8 * LARGE))
    for name in "Send", "Ssend", "Bsend", "Rsend":
        for send in both_ways(comm, name):
            for length in 0, 3, LARGE:
                got, status = np.full(length + 2, -1.0), MPI.Status()
                request = comm.Irecv(got, left, tag=7)
                comm.Barrier()
                send(np.arange(length) + float(rank), right, tag=7)
                request.Wait(status)
                assert np.array_equal(got, np.r_[np.arange(length) + left, -1, -1])
                assert (status.source, status.tag) == (left, 7)
                assert status.Get_count(MPI.DOUBLE) == length
    MPI.Detach_buffer()


@program
def every_form_of_buffer(comm, rank, size):
    values = np.arange(6, dtype="i")
    sent_and_wanted = [
        ([values, MPI.INT], values),
        ([values, "i"], values),
        ([values, 2], values[:2]),
        ([values, 2, MPI.INT], values[:2]),
        ([values, (2, 3), MPI.INT], values[3:5]),
        ([values, 2, 3, MPI.INT], values[3:5]),
        ([values, (None, 4), MPI.INT], values[4:]),
        ([None, 0, MPI.INT], []),
        (values.tobytes(), values),
        (array.array("i", values), values),
        ((ctypes.c_int * 6)(*values), values),
        (memoryview(values), values),
        (values.reshape(2, 3).T, values),  # As it lies in memory.
        (values[2, ...], [2]),
    ]
    for sent, wanted in sent_and_wanted:
        got, status = bytearray(24), MPI.Status()
        comm.Sendrecv(sent, rank, recvbuf=got, source=rank, status=status)
        assert got[: status.Get_count()] == np.array(wanted, "i").tobytes()


@program
def a_short_buffer_is_a_truncation(comm, rank, size):
    for length in 3, LARGE:
        request = comm.Isend(np.ones(length), (rank + 1) % size)
        room = np.zeros(length)
        with pytest.raises(MPI.Exception) as caught:
            comm.Recv(room[:-1], (rank - 1) % size)
        assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE and room[-1] == 0
        request.Wait()


@program
def a_master_hears_its_workers(comm, rank, size):
    comm.isend({"from": rank}, 0, tag=rank + 10).Free()
    if rank == 0:
        heard, status = {}, MPI.Status()
        for _ in range(size):
            comm.probe(MPI.ANY_SOURCE, MPI.ANY_TAG, status)
            heard[status.tag] = comm.recv(source=status.source)
        assert heard == {r + 10: {"from": r} for r in range(size)} and not comm.iprobe()
    comm.barrier()


@program
def nobody_is_at_proc_null(comm, rank, size):
    got, status = np.ones(2), MPI.Status()
    comm.Sendrecv(got, MPI.PROC_NULL, recvbuf=got, source=MPI.PROC_NULL, status=status)
    assert (status.source, status.tag, status.count) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)
    assert got.all() and comm.sendrecv(1, MPI.PROC_NULL, source=MPI.PROC_NULL) is None
    assert comm.Iprobe(MPI.PROC_NULL) and comm.mprobe(MPI.PROC_NULL) == MPI.MESSAGE_NO_PROC


@program
def communicators_keep_their_messages_apart(comm, rank, size):
    twin = comm.Dup()
    sends = [c.isend(name, rank) for name, c in enumerate([comm, twin])]
    sends.append(MPI.COMM_SELF.isend(2, 0))
    assert [MPI.COMM_SELF.recv(), twin.recv(), comm.recv()] == [2, 1, 0]
    MPI.Request.Waitall(sends)
    assert comm.Compare(twin) == MPI.CONGRUENT
    twin.Free()
    assert twin == MPI.COMM_NULL and not twin


@program
def the_wait_and_test_families(comm, rank, size):
    got = np.zeros((3, 1), int)
    requests = [comm.Irecv(got[tag], rank, tag) for tag in range(3)]
    assert MPI.Request.Testany(requests) == (MPI.UNDEFINED, False)
    assert MPI.Request.Testsome(requests) == [] and not MPI.Request.Testall(requests)
    comm.Send(np.array([5]), rank, 1)
    assert MPI.Request.Waitany(requests) == 1 and requests[1] == MPI.REQUEST_NULL
    comm.Send(np.array([6]), rank, 2)
    statuses = []
    assert MPI.Request.Waitsome(requests, statuses) == [2] and statuses[0].tag == 2
    comm.Send(np.array([4]), rank, 0)
    while not requests[0].Test():
        pass
    assert got.ravel().tolist() == [4, 5, 6] and MPI.Request.Waitsome(requests) is None
    cancelled, status = comm.Irecv(got, rank, 9), MPI.Status()
    cancelled.Cancel()
    cancelled.Wait(status)
    assert status.Is_cancelled()


@program
def matched_probes_and_replacing(comm, rank, size):
    ring = np.full(LARGE, rank)
    comm.Sendrecv_replace(ring, (rank + 1) % size, source=(rank - 1) % size)
    assert (ring == (rank - 1) % size).all()
    sends = [comm.isend(word, rank, tag=1) for word in ("first", "second")]
    message = comm.mprobe(rank, 1)
    assert (comm.recv(source=rank, tag=1), message.recv()) == ("second", "first")
    MPI.Request.waitall(sends)


@program
def collectives_on_objects(comm, rank, size):
    root, letters = size - 1, "abcdefgh"[:size]
    assert comm.bcast({1: [2]} if rank == root else None, root) == {1: [2]}
    assert comm.scatter(letters if rank == root else None, root) == letters[rank]
    assert comm.gather(letters[rank], root) == (list(letters) if rank == root else None)
    assert comm.allgather(rank) == list(range(size))
    assert comm.alltoall([(rank, r) for r in range(size)]) == [(r, rank) for r in range(size)]
    assert comm.reduce(letters[rank], root=root) == (letters if rank == root else None)
    assert comm.allreduce([rank], operator.add) == list(range(size))
    assert comm.scan(letters[rank]) == letters[: rank + 1]
    assert comm.exscan(letters[rank]) == (letters[:rank] or None)
    assert comm.allreduce((rank % 2, rank), MPI.MAXLOC) == ((1, 1) if size > 1 else (0, 0))


@program
def collectives_that_move_blocks(comm, rank, size):
    root = size - 1
    for length in 2, LARGE // 4:
        whole = np.arange(size * length, dtype="f").reshape(size, length)
        for call in both_ways(comm, "Bcast"):
            call(got := whole * (rank == root), root)
            assert np.array_equal(got, whole)
        for call in both_ways(comm, "Scatter"):
            call(whole if rank == root else None, got := np.empty(length, "f"), root)
            assert np.array_equal(got, whole[rank])
        for call in both_ways(comm, "Gather"):
            call(whole[rank], got := np.zeros_like(whole) if rank == root else None, root)
            assert rank != root or np.array_equal(got, whole)
        for call in both_ways(comm, "Allgather"):
            call(whole[rank], got := np.zeros_like(whole))
            assert np.array_equal(got, whole)
        for call in both_ways(comm, "Alltoall"):
            call(whole + rank, got := np.zeros_like(whole))
            assert np.array_equal(got, whole[rank] + np.arange(size)[:, None])


@program
def collectives_with_counts_and_gaps(comm, rank, size):
    counts, starts = list(range(size)), [size * (size - 1 - r) for r in range(size)]
    whole, mine = np.full(size * size, -1), np.full(rank, rank)
    for r in range(size):
        whole[starts[r] : starts[r] + r] = r
    for call in both_ways(comm, "Gatherv"):
        got = np.full_like(whole, -1)
        call(mine, [got, counts, starts, MPI.LONG] if rank == 0 else None)
        assert rank or np.array_equal(got, whole)
    for call in both_ways(comm, "Allgatherv"):
        call(mine, [got := np.full_like(whole, -1), (counts, starts)])
        assert np.array_equal(got, whole)
        call(mine, [got := np.empty(sum(counts), int), counts])
        assert np.array_equal(got, np.repeat(counts, counts))
    for call in both_ways(comm, "Scatterv"):
        call([whole, counts, starts, MPI.LONG], got := np.empty_like(mine))
        assert np.array_equal(got, mine)
    for call in both_ways(comm, "Alltoallv"):
        call([whole + 10 * rank, (counts, starts)], [got := np.empty(rank * size, int), rank])
        assert np.array_equal(got, np.repeat(rank + 10 * np.arange(size), rank))


@program
def collectives_in_place(comm, rank, size):
    ranks = np.arange(size)
    own = np.where(ranks == rank, rank, -1)
    for call in both_ways(comm, "Allgather"):
        call(MPI.IN_PLACE, got := own.copy())
        assert np.array_equal(got, ranks)
    for call in both_ways(comm, "Gather"):
        got = own.copy()
        call(*((MPI.IN_PLACE, got) if rank == 0 else (got[rank, ...], None)))
        assert rank or np.array_equal(got, ranks)
    for call in both_ways(comm, "Scatter"):
        got = np.zeros(1, int)
        call(*((ranks, MPI.IN_PLACE) if rank == 0 else (None, got)))
        assert got[0] == rank
    for call in both_ways(comm, "Alltoall"):
        call(MPI.IN_PLACE, got := ranks + 10 * rank)
        assert np.array_equal(got, rank + 10 * ranks)
    for call in both_ways(comm, "Allreduce"):
        call(MPI.IN_PLACE, got := np.full(LARGE, rank))
        assert (got == ranks.sum()).all()
    for call in both_ways(comm, "Reduce_scatter_block"):
        call(MPI.IN_PLACE, got := ranks + rank)
        assert got[0] == size * rank + ranks.sum()


@program
def predefined_ops_keep_the_dtype(comm, rank, size):
    ufuncs = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}
    for name in "and", "or", "xor":
        ufuncs[f"B{name.upper()}"] = getattr(np, f"bitwise_{name}")
        ufuncs[f"L{name.upper()}"] = getattr(np, f"logical_{name}")
    values = (np.arange(size)[:, None] * [0, 1, 30] + [1, 0, 100]).astype(np.uint8)
    for name, ufunc in ufuncs.items() if size > 1 else ():
        op = getattr(MPI, name)
        prefixes = [functools.reduce(ufunc, values[: r + 1]) for r in range(size)]
        comm.Allreduce(values[rank], got := np.empty(3, np.uint8), op)
        assert np.array_equal(got, prefixes[-1])
        comm.Reduce(values[rank], got := np.empty(3, np.uint8), op, root=1)
        assert rank != 1 or np.array_equal(got, prefixes[-1])
        comm.Scan(values[rank], got := np.empty(3, np.uint8), op)
        assert rank == 0 or np.array_equal(got, prefixes[rank])
        comm.Exscan(values[rank], got := np.empty(3, np.uint8), op)
        assert rank < 2 or np.array_equal(got, prefixes[rank - 1])
    counts = list(range(size))
    for call in both_ways(comm, "Reduce_scatter"):
        call(np.repeat(counts, counts), got := np.empty(rank, int), counts)
        assert got.tolist() == [rank * size] * rank


@program
def maxloc_prefers_the_lower_rank(comm, rank, size):
    pair = np.dtype([("value", "d"), ("rank", "i")], align=True)
    sent, got = np.array([(min(rank, 1), rank), (-rank, rank)], pair), np.empty(2, pair)
    comm.Allreduce([sent, MPI.DOUBLE_INT], [got, MPI.DOUBLE_INT], MPI.MAXLOC)
    assert got.tolist() == [(min(size - 1, 1),) * 2, (0, 0)]


@program
def a_users_op_applies_in_rank_order(comm, rank, size):
    def append_digits(first, second, datatype):
        a, b = np.frombuffer(first, int), np.frombuffer(second, int)
        b[:] = [int(f"{x}{y}") for x, y in zip(a, b, strict=True)]

    op, digits = MPI.Op.Create(append_digits, commute=False), "12345678"[:size]
    for name, wanted in ("Allreduce", digits), ("Scan", digits[: rank + 1]):
        for call in both_ways(comm, name):
            call(np.array([rank + 1]), got := np.empty(1, int), op)
            assert got[0] == int(wanted)
    comm.Reduce(np.array([rank + 1]), got := np.empty(1, int), op, root=size - 1)
    assert rank < size - 1 or got[0] == int(digits)
    op.Free()


@program
def collectives_overlap_and_end_in_any_order(comm, rank, size):
    total, ranks, twin = np.empty(1, int), np.empty(size, int), comm.Dup()
    requests = [comm.Iallreduce(np.array([1]), total), twin.Iallgather(np.array([rank]), ranks)]
    requests.append(comm.Ibarrier())
    assert comm.allreduce(2) == 2 * size
    MPI.Request.Waitall(requests[::-1])
    assert total[0] == size and ranks.tolist() == list(range(size))


@program
def groups_make_communicators(comm, rank, size):
    everyone = comm.Get_group()
    evens = everyone.Range_incl([(0, size - 1, 2)])
    odds = MPI.Group.Difference(everyone, evens)
    assert MPI.Group.Union(odds, evens).Compare(everyone) in (MPI.SIMILAR, MPI.IDENT)
    assert MPI.Group.Intersection(odds, evens).Compare(MPI.GROUP_EMPTY) == MPI.IDENT
    assert evens.Translate_ranks(None, everyone) == list(range(0, size, 2))
    for made in comm.Create(evens), comm.Create_group(evens), comm.Split(rank % 2 * MPI.UNDEFINED):
        if rank % 2:
            assert made == MPI.COMM_NULL and evens.rank == MPI.UNDEFINED
        else:
            assert made.allgather(rank) == list(range(0, size, 2))


@program
def a_grid_knows_its_neighbours(comm, rank, size):
    rows, columns = dims = MPI.Compute_dims(size, 2)
    grid = comm.Create_cart(dims, periods=[True, False])
    row, column = divmod(rank, columns)
    assert grid.Get_topo() == (dims, [1, 0], [row, column])
    up, down = grid.Shift(0, 1)
    assert (up, down) == ((rank - columns) % size, (rank + columns) % size)
    left, right = grid.Shift(1, 1)
    assert left == (rank - 1 if column else MPI.PROC_NULL)
    assert grid.Get_cart_rank([row + rows, column]) == rank
    assert grid.Sub([True, False]).allgather(rank) == list(range(column, size, columns))
    around = [up, down, left, right]
    grid.Neighbor_allgather(np.array([rank]), got := np.full(4, MPI.PROC_NULL))
    assert got.tolist() == around
    assert grid.neighbor_allgather(rank) == [None if r == MPI.PROC_NULL else r for r in around]


@pytest.mark.parametrize("body", PROGRAMS, ids=lambda body: body.__name__)
def test_on_four_ranks(quad, body):
    quad.run(lambda: body(MPI.COMM_WORLD, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size))


@pytest.mark.parametrize("body", PROGRAMS, ids=lambda body: body.__name__)
def test_on_parts_of_the_world(devices, body):
    """One of three ranks, in reverse order, and one of a single rank."""

    def on_a_part():
        part = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank == 1, -MPI.COMM_WORLD.rank)
        body(part, part.rank, part.size)

    devices("threads", 4).run(on_a_part)
