"""MPI's classes: subclasses, serializers, persistent requests, attributes and foreign buffers."""

import importlib
import json

import numpy as np
import pytest

from parallel_device import mpi as MPI
from parallel_device.mpi import _pkl5 as pkl5

comm = MPI.COMM_WORLD


@pytest.mark.spmd(ranks=[2])
def test_a_subclass_passes_its_handle_through_new_or_init():
    class Private(MPI.Intracomm):
        def __new__(cls, comm):
            return super().__new__(cls, comm.Dup())

    class Named(MPI.Intracomm):
        def __init__(self, name, comm):
            super().__init__(comm)

    class Flagged(MPI.Request):
        def wait(self):
            return self.Wait()

    assert Private(comm).Compare(comm) == MPI.CONGRUENT and type(Private(comm).Dup()) is Private
    assert Named("world", comm) == comm and Flagged(comm.Ibarrier()).wait() is True
    for handle in comm.group, MPI.INT, MPI.SUM, MPI.Info.Create(), MPI.MESSAGE_NO_PROC:
        assert type("Own", (type(handle),), {})(handle) == handle


@pytest.mark.spmd(ranks=[2])
def test_each_rank_has_its_own_serializer():
    MPI.pickle.__init__(lambda x: json.dumps([x, comm.rank]).encode(), json.loads)
    assert comm.Split().allgather("a") == [["a", 0], ["a", 1]]
    assert pkl5.Intracomm(comm).allgather("a") == ["a", "a"]
    MPI.pickle.__init__()
    assert comm.bcast({1j}) == {1j}


def test_a_serializer_that_a_package_sets_on_import_serves_every_rank(dev, tmp_path, monkeypatch):
    source = "from parallel_device import mpi\nmpi.pickle.__init__(lambda x: b'1', int)"
    (tmp_path / "sets_the_serializer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(MPI.pickle, "_settings", MPI.pickle._settings)

    def job():
        importlib.import_module("sets_the_serializer")
        assert comm.allgather("a") == [1] * comm.size

    dev.run(job)


@pytest.mark.spmd(ranks=[2])
def test_logical_ops_give_booleans():
    assert comm.allreduce(comm.rank + 2, MPI.LAND) is comm.allreduce(comm.rank * 2, MPI.LOR) is True


@pytest.mark.spmd(ranks=[2])
def test_persistent_requests_read_the_buffer_at_each_start():
    sent, got, ends = np.zeros(3), np.zeros(2), MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    requests = [comm.Send_init([sent, 1, ends], 1 - comm.rank), comm.Recv_init(got)]
    ends.Free()
    for turn in 1, 2:
        sent[:] = turn, 0, -turn
        MPI.Prequest.Startall(requests)
        with pytest.raises(MPI.Exception, match="inactive"):
            requests[0].Start()
        assert sorted(MPI.Request.Waitany(requests) for _ in range(3)) == [MPI.UNDEFINED, 0, 1]
        assert got.tolist() == [turn, -turn] and all(requests)


@pytest.mark.spmd(ranks=[2])
def test_attributes_follow_copies_and_infos_are_accepted():
    deleted = []
    key = MPI.Comm.Create_keyval(lambda c, k, v: v + 1, lambda c, k, v: deleted.append(v))
    comm.Set_attr(key, 1)
    twin = comm.Dup(MPI.Info.Create({"hint": "true"}))
    assert (twin.Get_attr(key), twin.Split().Get_attr(key)) == (2, None)
    twin.Free()
    comm.Delete_attr(key)
    assert deleted == [2, 1]


@pytest.mark.spmd(ranks=[3])
def test_an_intercommunicator_addresses_the_other_group():
    is_even, status = comm.rank % 2 == 0, MPI.Status()
    across = comm.Split(comm.rank % 2).Create_intercomm(0, comm, int(is_even)).Dup()
    assert (across.size, across.remote_size) == ((2, 1) if is_even else (1, 2))
    if comm.rank == 2:
        across.send("hello", 0)
    elif comm.rank == 1:
        assert (across.recv(status=status), status.source) == ("hello", 1)
    root = [MPI.PROC_NULL, 1, MPI.ROOT][comm.rank]
    across.Bcast(values := np.full(2, comm.rank), root)
    assert across.bcast(comm.rank, root) == [None, 2, None][comm.rank]
    assert values[0] == [0, 2, 2][comm.rank]
    assert across.Merge(is_even).allgather(comm.rank) == [1, 0, 2]


@pytest.mark.spmd(ranks=[3])
def test_neighbours_in_a_graph():
    rank, heard = comm.rank, [[], [0, 0], [0, 1]][comm.rank]
    told = [[1, 2, 1], [2], []][rank]
    listed = ([0, 1], [3, 1], [1, 2, 1, 2]) if rank == 2 else ([], [], [])
    for graph in (
        comm.Create_dist_graph_adjacent(heard, told),
        comm.Create_dist_graph(*listed).Dup(),
    ):
        wanted = [[], [0, 2], [1, 10]][rank]
        graph.Neighbor_alltoall(
            sent := 10 * rank + np.arange(len(told)), got := np.array(heard, int)
        )
        assert got.tolist() == graph.neighbor_alltoall(sent) == wanted
    path = comm.Create_graph([1, 3, 4], [1, 0, 2, 1])
    assert path.neighbor_allgather(rank) == path.neighbors == [[1], [0, 2], [1]][rank]
    with pytest.raises(MPI.Exception, match="only one end"):
        comm.Create_dist_graph_adjacent([0], []).neighbor_allgather(1)


class FirstVersion:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class SecondVersion(FirstVersion):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


@pytest.mark.spmd(ranks=[2])
def test_dlpack_of_either_version():
    for kind in FirstVersion, SecondVersion:
        comm.Allreduce(MPI.IN_PLACE, tensor := kind(np.ones((2, 3), "f").T))
        assert np.all(tensor.array == 2)
        with pytest.raises(BufferError, match="not contiguous"):
            comm.Send(kind(np.ones(4)[::2]), 0)
    with pytest.raises(BufferError, match="read-only"):
        comm.Recv(SecondVersion(np.frombuffer(bytes(8))))


@pytest.mark.spmd(ranks=[1])
def test_a_sendrecv_that_is_refused_leaves_no_receive():
    with pytest.raises(TypeError):
        comm.Sendrecv({}, 0, recvbuf=np.zeros(9))
    assert comm.sendrecv("next", 0) == "next"
