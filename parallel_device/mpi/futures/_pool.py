"""`mpi4py.util.pool`: the interface of `multiprocessing.pool`, on an executor."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Self

from parallel_device.mpi.futures._combining import collect, compose
from parallel_device.mpi.futures._executors import (
    MPIPoolExecutor,
    ThreadPoolExecutor,
    in_chunks,
    run_chunk,
)

__all__ = ["ApplyResult", "AsyncResult", "MapResult", "Pool", "ThreadPool"]

Function = Callable[..., Any]
Callback = Callable[[Any], Any] | None


class AsyncResult:
    def __init__(
        self, future: Future[Any], callback: Callback = None, error_callback: Callback = None
    ) -> None:
        self.future, self._is_ready = future, threading.Event()

        def call_back(_: Future[Any]) -> None:
            try:
                value = future.result()
            except BaseException as error:
                if error_callback is not None:
                    error_callback(error)
            else:
                if callback is not None:
                    callback(value)
            finally:
                self._is_ready.set()

        future.add_done_callback(call_back)

    def get(self, timeout: float | None = None) -> Any:
        if not self._is_ready.wait(timeout) or self.future.cancelled():  # Then it never will be.
            raise TimeoutError("The result is not ready.")
        return self.future.result()

    def wait(self, timeout: float | None = None) -> None:
        self._is_ready.wait(timeout)

    def ready(self) -> bool:
        return self._is_ready.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("The result is not ready.")
        return not self.future.cancelled() and self.future.exception() is None


class ApplyResult(AsyncResult):
    pass


class MapResult(AsyncResult):
    pass


class Pool:
    Executor: Any = MPIPoolExecutor

    def __init__(
        self,
        processes: int | None = None,
        initializer: Function | None = None,
        initargs: Iterable[Any] = (),
        **options: Any,
    ) -> None:
        for name in "maxtasksperchild", "context":
            if options.pop(name, None) is not None:
                warnings.warn(f"A Pool ignores {name}.", stacklevel=2)
        self.executor = self.Executor(processes, initializer, initargs, **options)

    def apply(self, func: Function, args: Iterable[Any] = (), kwds: Any = None) -> Any:
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self, func: Function, args: Iterable[Any] = (), kwds: Any = None,
        callback: Callback = None, error_callback: Callback = None,
    ) -> ApplyResult:  # fmt: skip
        future = self.executor.submit(func, *args, **kwds or {})
        return ApplyResult(future, callback, error_callback)

    def map(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self, func: Function, iterable: Iterable[Any], *args: Any, **kwargs: Any
    ) -> MapResult:
        return self.starmap_async(func, zip(iterable), *args, **kwargs)

    def imap(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> Any:
        return self.istarmap(func, zip(iterable), chunksize)

    def imap_unordered(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> Any:
        return self.istarmap_unordered(func, zip(iterable), chunksize)

    def starmap(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None = None,
        callback: Callback = None, error_callback: Callback = None,
    ) -> MapResult:  # fmt: skip
        items = list(iterable)
        if chunksize is None:  # About four chunks for each worker.
            chunksize = len(items) // (4 * self.executor.num_workers or 1) + 1
        if chunksize < 1:
            raise ValueError(f"chunksize must be at least 1, but got {chunksize}.")
        futures = [self.executor.submit(run_chunk, func, c) for c in in_chunks(items, chunksize)]
        whole = compose(collect(futures), lambda chunks: list(itertools.chain(*chunks)))
        return MapResult(whole, callback, error_callback)

    def istarmap(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> Any:
        return self.executor.starmap(func, iterable, chunksize=chunksize)

    def istarmap_unordered(
        self, func: Function, iterable: Iterable[Any], chunksize: int = 1
    ) -> Any:
        return self.executor.starmap(func, iterable, chunksize=chunksize, unordered=True)

    def close(self) -> None:
        self.executor.shutdown(wait=False)

    def terminate(self) -> None:
        self.executor.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        self.executor.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()


class ThreadPool(Pool):
    Executor = ThreadPoolExecutor
