"""mpi4py's names for the collectives on buffers."""

from typing import Any

from parallel_device.mpi import _collectives as do
from parallel_device.mpi._buffers import blocks, mixed, vector
from parallel_device.mpi._handle import CommHandle
from parallel_device.mpi._ops import SUM, Op


class BufferCollectives(CommHandle):
    def Barrier(self) -> None:
        do.barrier(self._place, wait=True)

    def Ibarrier(self) -> Any:
        return do.barrier(self._place, wait=False)

    def Bcast(self, buf: Any, root: int = 0) -> None:
        do.broadcast(self._place, buf, root, wait=True)

    def Ibcast(self, buf: Any, root: int = 0) -> Any:
        return do.broadcast(self._place, buf, root, wait=False)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        do.gather(self._place, sendbuf, recvbuf, root, blocks, wait=True)

    def Igather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return do.gather(self._place, sendbuf, recvbuf, root, blocks, wait=False)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        do.gather(self._place, sendbuf, recvbuf, root, vector, wait=True)

    def Igatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return do.gather(self._place, sendbuf, recvbuf, root, vector, wait=False)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        do.scatter(self._place, sendbuf, recvbuf, root, blocks, wait=True)

    def Iscatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return do.scatter(self._place, sendbuf, recvbuf, root, blocks, wait=False)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        do.scatter(self._place, sendbuf, recvbuf, root, vector, wait=True)

    def Iscatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return do.scatter(self._place, sendbuf, recvbuf, root, vector, wait=False)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        do.all_gather(self._place, sendbuf, recvbuf, blocks, wait=True)

    def Iallgather(self, sendbuf: Any, recvbuf: Any) -> Any:
        return do.all_gather(self._place, sendbuf, recvbuf, blocks, wait=False)

    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        do.all_gather(self._place, sendbuf, recvbuf, vector, wait=True)

    def Iallgatherv(self, sendbuf: Any, recvbuf: Any) -> Any:
        return do.all_gather(self._place, sendbuf, recvbuf, vector, wait=False)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        do.all_to_all(self._place, sendbuf, recvbuf, blocks, wait=True)

    def Ialltoall(self, sendbuf: Any, recvbuf: Any) -> Any:
        return do.all_to_all(self._place, sendbuf, recvbuf, blocks, wait=False)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        do.all_to_all(self._place, sendbuf, recvbuf, vector, wait=True)

    def Ialltoallv(self, sendbuf: Any, recvbuf: Any) -> Any:
        return do.all_to_all(self._place, sendbuf, recvbuf, vector, wait=False)

    def Alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        do.all_to_all(self._place, sendbuf, recvbuf, mixed, wait=True)

    def Ialltoallw(self, sendbuf: Any, recvbuf: Any) -> Any:
        return do.all_to_all(self._place, sendbuf, recvbuf, mixed, wait=False)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        do.reduce(self._place, "reduce", sendbuf, recvbuf, op, root, wait=True)

    def Ireduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Any:
        return do.reduce(self._place, "reduce", sendbuf, recvbuf, op, root, wait=False)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        do.reduce(self._place, "all_reduce", sendbuf, recvbuf, op, None, wait=True)

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        return do.reduce(self._place, "all_reduce", sendbuf, recvbuf, op, None, wait=False)

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        do.reduce(self._place, "scan", sendbuf, recvbuf, op, None, wait=True)

    def Iscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        return do.reduce(self._place, "scan", sendbuf, recvbuf, op, None, wait=False)

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        do.reduce(self._place, "exscan", sendbuf, recvbuf, op, None, wait=True)

    def Iexscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        return do.reduce(self._place, "exscan", sendbuf, recvbuf, op, None, wait=False)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        do.reduce_scatter(self._place, sendbuf, recvbuf, "equal", op, wait=True)

    def Ireduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Any:
        return do.reduce_scatter(self._place, sendbuf, recvbuf, "equal", op, wait=False)

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
    ) -> None:
        do.reduce_scatter(self._place, sendbuf, recvbuf, recvcounts, op, wait=True)

    def Ireduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
    ) -> Any:
        return do.reduce_scatter(self._place, sendbuf, recvbuf, recvcounts, op, wait=False)
