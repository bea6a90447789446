"""The executors."""

from __future__ import annotations

import concurrent.futures
import itertools
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self

from parallel_device._base.locks import new_reentrant_lock
from parallel_device.errors import UnimplementedError
from parallel_device.mpi._communicators import COMM_WORLD, Intracomm
from parallel_device.mpi._errors import find_line
from parallel_device.mpi._session import session
from parallel_device.mpi.futures import _worker
from parallel_device.mpi.futures._master import Client, Master, recruit

_FOR_WORKERS = "globals", "main", "path", "wdir", "env"


class _Maps(concurrent.futures.Executor):
    def map(
        self, fn: Callable[..., Any], *iterables: Iterable[Any], **options: Any
    ) -> Iterator[Any]:
        return self.starmap(fn, zip(*iterables, strict=False), **options)

    def starmap(
        self,
        fn: Callable[..., Any],
        iterable: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[Any]:
        """Submit the calls now, or keep `buffersize` chunks ahead, and iterate over the results."""
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be at least 1.")
        deadline = None if timeout is None else time.monotonic() + timeout
        futures = (self.submit(run_chunk, fn, chunk) for chunk in in_chunks(iterable, chunksize))
        ahead = list(itertools.islice(futures, buffersize))
        return _results(ahead, futures, deadline, unordered)


class ThreadPoolExecutor(_Maps, concurrent.futures.ThreadPoolExecutor):
    _max_workers: int

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., Any] | None = None,
        initargs: Iterable[Any] = (),
        **options: Any,
    ) -> None:
        super().__init__(max_workers, "", initializer, tuple(initargs))

    @property
    def num_workers(self) -> int:
        return self._max_workers

    def bootup(self, wait: bool = True) -> Self:
        """Do nothing, since threads start with the first tasks."""
        return self


class MPIPoolExecutor(_Maps):
    """An executor on all the workers that the job has, whatever `max_workers` is."""

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., Any] | None = None,
        initargs: Iterable[Any] = (),
        **options: Any,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError(f"max_workers must be at least 1, but got {max_workers}.")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, but got {initializer!r}.")
        settings = {name: options[name] for name in _FOR_WORKERS if name in options}
        self._preparations: list[Any] = [(_worker.prepare, (settings,), {})]
        if initializer is not None:
            self._preparations.append((initializer, tuple(initargs), options.get("initkwargs", {})))
        self._master: Master | None = None
        self._client, self._lock = Client(), new_reentrant_lock()
        self._booting: list[Future[Any]] = []
        self._is_shut_down = False

    @property
    def num_workers(self) -> int:
        return 0 if self._is_shut_down else len(self._boot().workers)

    _max_workers = num_workers  # Dask, among others, asks any executor for this.

    def bootup(self, wait: bool = True) -> Self:
        self._boot()
        concurrent.futures.wait(self._booting if wait else ())
        return self

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._boot().submit(self._client, (fn, args, kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        tasks = self._client.unfinished.copy().difference(self._booting)
        running = [future for future in tasks if not (cancel_futures and future.cancel())]
        concurrent.futures.wait(running + self._booting if wait else ())

    def _boot(self) -> Master:
        if self._is_shut_down:
            raise RuntimeError("The executor has been shut down, and takes no more tasks.")
        if self._client.fault is not None:
            raise self._client.broken()
        with self._lock:
            master = self._master = self._master or _shared_master()
            while self._preparations:
                call = self._preparations.pop(0)
                self._booting += [master.submit(self._client, call, w) for w in master.workers]
        return master


class MPICommExecutor:
    """A `with` block in which the root has an executor. The other ranks serve it, and get None."""

    def __init__(self, comm: Intracomm | None = None, root: int = 0, **options: Any) -> None:
        self._comm = COMM_WORLD if comm is None else comm
        if not 0 <= root < self._comm.Get_size():
            raise ValueError(f"root is {root}, but there are {self._comm.Get_size()} ranks.")
        self._root, self._options = root, options
        self._executor: MPIPoolExecutor | None = None
        self._recruited: Master | None = None

    def __enter__(self) -> MPIPoolExecutor | None:
        executor = MPIPoolExecutor(**self._options)
        # Under `-m mpi4py.futures`, the rest of the world is serving already.
        if self._comm != COMM_WORLD or session().master is None:
            executor._master = self._recruited = recruit(self._comm, self._root)
            if self._recruited is None:
                return None
        self._executor = executor
        return executor

    def __exit__(self, *exception: object) -> None:
        executor, master = self._executor, self._recruited
        self._executor = self._recruited = None
        if executor is not None:
            executor.shutdown()
        if master is not None:
            master.dismiss()


def in_chunks(iterable: Iterable[Any], length: int) -> Iterator[list[Any]]:
    items = iter(iterable)
    return iter(lambda: list(itertools.islice(items, length)), [])


def run_chunk(function: Callable[..., Any], chunk: list[Any]) -> list[Any]:
    return [function(*args) for args in chunk]


def _shared_master() -> Master:
    master: Master | None = session().master
    if master is None:
        raise UnimplementedError(
            f"MPIPoolExecutor, at {find_line()}, would have to spawn its workers, which "
            f"parallel_device.mpi cannot do. Run the program with `parallel-device mpiexec -n N "
            f"-m mpi4py.futures SCRIPT`, or use MPICommExecutor."
        )
    return master


def _results(
    first: list[Future[Any]], rest: Iterator[Future[Any]], deadline: float | None, unordered: bool
) -> Iterator[Any]:
    """Iterate over the chunks' results, and cancel the rest if the caller stops or one fails."""
    pending: set[Future[Any]] = set()
    turns: queue.Queue[Future[Any]] = queue.Queue()

    def expect(futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            pending.add(future)
            future.add_done_callback(turns.put) if unordered else turns.put(future)

    def time_left() -> float | None:
        return None if deadline is None else max(deadline - time.monotonic(), 0)

    def results() -> Iterator[Any]:
        try:
            while pending:
                try:
                    future = turns.get(timeout=time_left())
                except queue.Empty:
                    raise TimeoutError(f"{len(pending)} tasks are unfinished.") from None
                expect(itertools.islice(rest, 1))
                yield from future.result(time_left())
                pending.remove(future)
        finally:
            for future in pending:
                future.cancel()

    expect(first)
    return results()
