"""`mpi4py.futures`, on the job's own ranks. No process is spawned."""

from concurrent.futures import (
    ALL_COMPLETED,
    FIRST_COMPLETED,
    FIRST_EXCEPTION,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    InvalidStateError,
    TimeoutError,
    as_completed,
    wait,
)

from parallel_device.mpi.futures._combining import collect, compose
from parallel_device.mpi.futures._executors import (
    MPICommExecutor,
    MPIPoolExecutor,
    ThreadPoolExecutor,
)
from parallel_device.mpi.futures._worker import get_comm_workers

ProcessPoolExecutor = MPIPoolExecutor

__all__ = [
    "ALL_COMPLETED",
    "FIRST_COMPLETED",
    "FIRST_EXCEPTION",
    "BrokenExecutor",
    "CancelledError",
    "Executor",
    "Future",
    "InvalidStateError",
    "MPICommExecutor",
    "MPIPoolExecutor",
    "ProcessPoolExecutor",
    "ThreadPoolExecutor",
    "TimeoutError",
    "as_completed",
    "collect",
    "compose",
    "get_comm_workers",
    "wait",
]
