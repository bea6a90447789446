"""Derived datatypes, compared with the NumPy indexing that picks the same elements."""

import pickle
import tracemalloc

import numpy as np
import pytest

from parallel_device import mpi as MPI
from parallel_device.mpi._dtlib import from_numpy_dtype, to_numpy_dtype

comm, alone, DOUBLE = MPI.COMM_WORLD, MPI.COMM_SELF, MPI.DOUBLE
GRID = np.arange(60).reshape(3, 4, 5)
CYCLIC, BLOCK, USUAL = MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_DFLT_DARG

# A datatype, a count of it, and the indices that it picks, in order.
KINDS = [
    (DOUBLE.Create_contiguous(3), 2, range(6)),
    (DOUBLE.Create_vector(2, 2, 5), 2, [0, 1, 5, 6, 7, 8, 12, 13]),
    (DOUBLE.Create_hvector(3, 1, -16).Create_indexed([1], [1]), 1, [5, 3, 1]),
    (DOUBLE.Create_indexed([2, 0, 1, 2, 2], [9, 50, 0, 3, 20]), 1, [9, 10, 0, 3, 4, 20, 21]),
    (DOUBLE.Create_hindexed_block(1, [56, 8, 16]), 2, [7, 1, 2, 14, 8, 9]),
    (DOUBLE.Create_indexed_block(1, GRID[::2, 1::2, ::3].ravel()), 1, GRID[::2, 1::2, ::3]),
    (DOUBLE.Create_subarray([3, 4, 5], [2, 2, 3], [1, 0, 2]), 1, GRID[1:, :2, 2:]),
    (DOUBLE.Create_subarray([5, 4, 3], [3, 2, 2], [2, 0, 1], MPI.ORDER_F), 1, GRID[1:, :2, 2:]),
    (DOUBLE.Create_vector(3, 1, 4).Create_resized(0, 8).Dup(), 4, np.arange(12).reshape(3, 4).T),
    (DOUBLE.Create_darray(4, 1, [4, 5], [BLOCK, CYCLIC], [USUAL, 2], [2, 2]), 1, GRID[0, :2, 2:4]),
    (DOUBLE.Create_struct([1, 1], [32, 0], [DOUBLE, DOUBLE.Create_vector(2, 1, 2)]), 1, [4, 0, 2]),
]


@pytest.mark.spmd(ranks=[2])
def test_each_kind_sends_receives_and_packs_its_elements():
    other = 1 - comm.rank
    for datatype, count, indices in KINDS:
        datatype, indices = pickle.loads(pickle.dumps(datatype)).Commit(), np.ravel(indices)
        values, got = np.arange(60.0), np.zeros(len(indices))
        comm.Sendrecv([values, count, datatype], other, recvbuf=got)
        assert got.tolist() == indices.tolist()
        for length in len(got), len(got) - 1:  # A short message leaves the rest alone.
            room, wanted, status = np.full(60, -1.0), np.full(60, -1.0), MPI.Status()
            comm.Sendrecv(got[:length], other, recvbuf=[room, count, datatype], status=status)
            wanted[indices[:length]] = indices[:length]
            assert room.tolist() == wanted.tolist() and status.Get_elements(datatype) == length
            assert status.Get_count(datatype) == (count if length == len(got) else MPI.UNDEFINED)
        packed = bytearray(3 + datatype.Pack_size(count, comm))
        whole = datatype.Create_contiguous(count).Create_resized(0, values.nbytes).Commit()
        assert whole.Pack(values, packed, 3, comm) == len(packed) and packed[3:] == got.tobytes()
        assert whole.Unpack(packed, 3, room, comm) == len(packed)
        assert room[indices].tolist() == indices.tolist()


def test_bounds_and_contents():
    record = MPI.Datatype.Create_struct([1, 3], [-8, 0], [DOUBLE, MPI.CHAR])
    assert (record.size, record.Get_extent(), record.Get_true_extent()) == (11, (-8, 16), (-8, 11))
    assert record.Get_contents() == ([2, 1, 3], [-8, 0], [], [DOUBLE, MPI.CHAR])
    assert record.Get_envelope() == (3, 2, 0, 2, MPI.COMBINER_STRUCT)
    assert KINDS[6][0].Get_extent() == (0, GRID.size * 8)


@pytest.mark.every_backend
def test_collectives_redistribute_a_matrix(dev):
    def job():
        size, rank, n = comm.size, comm.rank, 200
        whole = np.arange(float(n * size) ** 2).reshape(n * size, -1)
        own = slice(rank * n, rank * n + n)
        rows, columns = whole[own].copy(), np.zeros((n * size, n))
        sent, got = (
            [
                DOUBLE.Create_subarray(shape, [n, n], np.multiply(way, i)).Commit()
                for i in range(size)
            ]
            for shape, way in ((rows.shape, [0, n]), (columns.shape, [n, 0]))
        )
        request = comm.Ialltoallw([rows, sent], [columns, [1] * size, [0] * size, got])
        for datatype in sent + got:
            datatype.Free()
        request.Wait()
        assert np.array_equal(columns, whole[:, own])
        strip = DOUBLE.Create_vector(n * size, n, n * size).Create_resized(0, 8 * n).Commit()
        comm.Allgather(columns, [again := np.zeros_like(whole), 1, strip])
        assert np.array_equal(again, whole)
        comm.Scatterv([whole, [1] * size, range(size)[::-1], strip], columns)
        assert np.array_equal(columns, np.hsplit(whole, size)[-1 - rank])
        comm.Allreduce(MPI.IN_PLACE, [again, 1, strip])
        assert np.array_equal(again, whole * np.where(np.arange(n * size) < n, size, 1))

    dev.run(job)


@pytest.mark.spmd(ranks=[3])
def test_neighbours_swap_columns_in_place():
    ring, grid = comm.Create_cart([3], [True]), np.full((2, 4), float(comm.rank))
    columns = [DOUBLE.Create_vector(2, 1, 4).Commit()] * 2
    ring.Neighbor_alltoallw([grid, [1, 1], [8, 16], columns], [grid, [1, 1], [0, 24], columns])
    assert grid.tolist() == [[(comm.rank - 1) % 3, comm.rank, comm.rank, (comm.rank + 1) % 3]] * 2


@pytest.mark.spmd(ranks=[3])
def test_a_users_op_sees_whole_records():
    dtype = np.dtype([("name", "S3"), ("sums", "f8", (2, 2)), ("flag", "?")], align=True)
    datatype = from_numpy_dtype(dtype).Commit()
    assert to_numpy_dtype(datatype).itemsize == dtype.itemsize

    def add(a, b, given):
        assert given == datatype
        np.frombuffer(b, dtype)["sums"] += np.frombuffer(a, dtype)["sums"]

    table = np.array([(b"abc", comm.rank, True)] * 2, dtype)
    comm.Allreduce([table, datatype], [total := np.zeros(2, dtype), datatype], MPI.Op.Create(add))
    assert np.array_equal(total, np.array([(b"abc", 3, True)] * 2, dtype))


@pytest.mark.spmd(ranks=[1])
def test_a_freed_receive_fills_its_elements():
    alone.Irecv([room := np.zeros(4), 1, DOUBLE.Create_vector(2, 1, 3).Commit()]).Free()
    alone.Send(np.ones(2), 0)
    assert room.tolist() == [1, 0, 0, 1]


@pytest.mark.spmd(ranks=[1])
def test_bottom_reaches_only_the_buffers_whose_addresses_were_taken():
    first, second = np.arange(3.0), bytearray(16)
    addresses = [MPI.Get_address(first[1:]), MPI.Aint_add(MPI.Get_address(second), 8)]
    both = DOUBLE.Create_hindexed([1, 1], addresses).Commit()
    alone.Sendrecv(np.array([7.0, 8.0]), 0, recvbuf=[MPI.BOTTOM, 1, both])
    assert (first.tolist(), np.frombuffer(second).tolist()) == ([0, 7, 2], [0, 8])
    for lengths, starts in ([1, 2], addresses), ([1], [8]):
        with pytest.raises(MPI.Exception, match="outside every buffer"):
            alone.Send([MPI.BOTTOM, 1, DOUBLE.Create_hindexed(lengths, starts).Commit()], 0)


@pytest.mark.spmd(ranks=[1])
def test_a_strided_datatype_takes_no_memory_for_each_element():
    values, packed = np.zeros(2_000_000), np.zeros(1_000_000)
    tracemalloc.start()
    try:
        evens = DOUBLE.Create_vector(packed.size, 1, 2).Commit()
        evens.Unpack(packed, 0, values, comm)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < packed.nbytes / 10
