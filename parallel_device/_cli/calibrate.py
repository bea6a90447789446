"""Measuring a real device as a `Machine`. All its ranks work at once, as they would in a step."""

import functools
import itertools
import os

import numpy as np

from parallel_device import collectives
from parallel_device._base.arrays import Array
from parallel_device._cli import bench
from parallel_device._driver.device import ParallelDevice
from parallel_device._simulator import Machine

_MATRIX, _VECTOR, _SHORT = 768, 2**20, 2**15
_ALL_REDUCE_BYTES = [4 * 8**power for power in range(9)]
_COSTLY = "arccos arcsin arctan arctan2 cbrt cos cosh divide exp exp2 expm1 floor_divide hypot log"
_COSTLY += " log10 log1p log2 logaddexp power remainder sin sinh sqrt tan tanh"
_DTYPES = "float32", "float64"


def measure_machine(dev: ParallelDevice, name: str) -> Machine:
    ranks = dev.unpack(dev.run(_measure_rank))
    slowest = {key: max(float(own[key]) for own in ranks) for key in ranks[0]}
    launch, bandwidth = _fit([bench.measure(dev, "all_reduce", n) for n in _ALL_REDUCE_BYTES])
    fitted = "measured: fitted to all-reduce times from 4 B to 64 MiB"
    return Machine(
        name=name,
        flops={dtype: 2 * _MATRIX**3 / slowest[dtype] for dtype in _DTYPES},
        ufuncs={f: {d: _SHORT / slowest[f"{f} {d}"] for d in _DTYPES} for f in _COSTLY.split()},
        step_seconds=bench.median_seconds(lambda: dev.run(_nothing), 20),
        memory_bytes=slowest["memory"] / len(dev),
        memory_bandwidth=3 * 4 * _VECTOR / slowest["large add"],
        launch_seconds=slowest["small add"],
        collective_launch_seconds=launch,
        link_bandwidth=bandwidth,
        sources={
            "flops": f"measured: a product of {_MATRIX} x {_MATRIX} matrices",
            "ufuncs": f"measured: on {_SHORT} values from 0 to 1",
            "step_seconds": "measured: a step that does nothing",
            "memory_bytes": "assumed: one node's memory, shared equally by all the ranks",
            "memory_bandwidth": "measured: a sum of 4 MiB arrays",
            "launch_seconds": "measured: a sum of one-element arrays",
            "collective_launch_seconds": fitted,
            "link_bandwidth": fitted,
        },
    )


def _nothing() -> None:
    pass


def _fit(rows: list[bench.Row]) -> tuple[float, float]:
    """Fit seconds = launch + bytes on a link / bandwidth, with the least relative error."""
    seconds = np.array([row.seconds for row in rows])
    link_bytes = seconds * [row.bus_bandwidth for row in rows]
    per_byte, launch = np.polyfit(link_bytes, seconds, 1, w=1 / seconds)
    return max(launch, 0), 1 / per_byte if per_byte > 0 else max(link_bytes / seconds)


def _measure_rank() -> dict[str, float]:
    def seconds(fn: np.ufunc, x: Array, repeats: int) -> float:
        collectives.barrier()
        return bench.median_seconds(functools.partial(fn, *[x, x.copy()][: fn.nin]), repeats)

    values = np.random.default_rng(0).uniform(0.01, 1, _SHORT)
    costly = itertools.product(_COSTLY.split(), _DTYPES)
    return {
        **{f"{f} {d}": seconds(getattr(np, f), values.astype(d), 3) for f, d in costly},
        "memory": float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")),
        "float32": seconds(np.matmul, np.ones((_MATRIX, _MATRIX), np.float32), 3),
        "float64": seconds(np.matmul, np.ones((_MATRIX, _MATRIX), np.float64), 3),
        "large add": seconds(np.add, np.ones(_VECTOR, np.float32), 30),
        "small add": seconds(np.add, np.ones(1, np.float32), 3000),
    }
