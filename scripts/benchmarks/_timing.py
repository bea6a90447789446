"""How the benchmarks measure time and memory. Memory needs Linux."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from parallel_device._cli.bench import median_seconds


def microseconds(work: Callable[[], object], repeats: int) -> float:
    return median_seconds(work, repeats) * 1e6


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def seconds_on_warm_memory(work: Callable[[], object], nbytes: int) -> float:
    """In a virtual machine, memory that has lain free can cost seconds per GiB to touch."""
    np.ones(nbytes, np.uint8)
    return seconds(work)


def resident_mib() -> float:
    return _status_mib("VmRSS")


def peak_mib(reset: bool = False) -> float:
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return _status_mib("VmHWM")


def _status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
