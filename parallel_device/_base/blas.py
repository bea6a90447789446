"""Sharing BLAS threads out between ranks, which would otherwise each use every core.

Most builds of BLAS have one limit for the process, which the driver sets. MKL, and OpenBLAS on
OpenMP, have one for each thread, which every rank must set for itself.
"""

import contextlib
import math
import os
import sys
from pathlib import Path
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

from parallel_device._base.locks import new_reentrant_lock

ThreadLimits = list[tuple[Any, int]]  # Libraries, and their limits for a rank's thread.


def core_count() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # There is no quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def identify_cores() -> str | None:
    """Name this process's cores and container, for others to compare. Only Linux can tell."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {sorted(os.sched_getaffinity(0))}"
    return None


class BlasThreads:
    """The thread limits of this process's BLAS libraries."""

    def __init__(self) -> None:
        self._lock = new_reentrant_lock()
        self._shared: list[Any] = []
        self._per_thread: list[Any] = []
        self._module_count = 0
        self._ranks: dict[object, int] = {}
        self._limited: dict[str, tuple[int, int]] = {}  # Each library's usual limit, and ours.

    def fix(self, threads: int) -> ThreadLimits:
        """Set the limit of a process that is one rank. Call again after further imports."""
        self._find_libraries()
        for library in self._shared:
            if library.get_num_threads() != threads:
                _set_for_process(library, threads)
        return [(library, threads) for library in self._per_thread]

    def claim(self, holder: object, ranks: int) -> ThreadLimits:
        """Share the threads out among `ranks` more threads, until `release`."""
        with self._lock:
            self._ranks[holder] = ranks
            total = self._share_out()
            return [(lib, max(1, lib.get_num_threads() // total)) for lib in self._per_thread]

    def release(self, holder: object) -> None:
        with self._lock:
            if self._ranks.pop(holder, None) or (self._limited and not self._ranks):
                self._share_out()

    def forget_other_threads(self) -> None:
        """Start afresh in a forked child, where no step runs and nobody will release the lock."""
        self._lock, self._ranks = new_reentrant_lock(), {}

    def _share_out(self) -> int:
        self._find_libraries()
        ranks = sum(self._ranks.values()) or 1
        for library in self._shared:
            present = library.get_num_threads()
            usual, ours = self._limited.get(library.filepath, (present, present))
            usual = usual if present == ours else present  # The user has set it since.
            share = max(1, usual // ranks)
            if share < present:  # Recorded first, and below last, so that Ctrl-C loses nothing.
                self._limited[library.filepath] = usual, share
            if share != present:
                _set_for_process(library, share)
            self._limited[library.filepath] = usual, share
        if not self._ranks:
            self._limited.clear()
        return ranks

    def _find_libraries(self) -> None:
        # A search takes milliseconds, and only an import brings in another library.
        if self._module_count != len(sys.modules):
            found = ThreadpoolController().select(user_api="blas").lib_controllers
            self._per_thread = list(filter(_is_per_thread, found))
            self._shared = [library for library in found if not _is_per_thread(library)]
            self._module_count = len(sys.modules)


def limit_this_thread(limits: ThreadLimits) -> None:
    for library, threads in limits:
        library.set_num_threads(threads)


def _is_per_thread(library: Any) -> bool:
    kind = library.internal_api
    return bool(kind == "mkl" or (kind == "openblas" and library.threading_layer == "openmp"))


def _set_for_process(library: Any, threads: int) -> None:
    # threadpoolctl obeys only the first thread to set a limit, and steps come from any thread.
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(threads)
    OpenBLASController.clear_controlling_thread()


blas_threads = BlasThreads()
os.register_at_fork(after_in_child=blas_threads.forget_other_threads)
