"""k-means on a large array: the same function body on NumPy, dask.array and two of our devices."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import dask.array
import numpy as np
from _timing import peak_mib, resident_mib
from clustering import kmeans

import parallel_device as pdev

FEATURES, CLUSTERS, ROUNDS = 32, 16, 5


def lloyd(points: Any, centres: np.ndarray) -> np.ndarray:
    for _ in range(ROUNDS):
        centres = np.asarray(kmeans(points, centres, rounds=1)[0])
    return centres


def measure(work: Callable[[], np.ndarray], expected: np.ndarray) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        assert np.allclose(work(), expected)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--mib", type=int, default=1024)
    mib = options.parse_args().mib
    points = np.random.default_rng(0).random((mib * 2**17 // FEATURES, FEATURES))
    start = points[:CLUSTERS].copy()
    expected = lloyd(points, start)
    before = peak_mib(reset=True)
    lloyd(points[: len(points) // 2], start)
    print(f"NumPy needs {peak_mib() - before:.0f} MiB of working space for half of the points.")
    print(f"NumPy       {measure(lambda: lloyd(points, start), expected):6.2f} s")
    for megabytes in [16, 128]:
        chunked = dask.array.from_array(points, (megabytes * 2**17 // FEATURES, -1), name=False)
        seconds = measure(lambda chunked=chunked: lloyd(chunked, start), expected)
        print(f"dask.array  {seconds:6.2f} s   in chunks of {megabytes} MiB")
    for backend in ["threads", "ray"]:
        with (
            tempfile.TemporaryDirectory() as folder,
            pdev.ParallelDevice(2, backend=backend) as dev,
        ):
            np.save(f"{folder}/points.npy", points)
            idle, before = dev.run(resident_mib), peak_mib(reset=True)
            sharded = pdev.shard(np.load(f"{folder}/points.npy", mmap_mode="r"), dev)
            growth = peak_mib() - before
            line = f"{backend:11} {measure(lambda x=sharded: lloyd(x, start), expected):6.2f} s"
            if backend == "ray":
                peak = max(dev.unpack(dev.run(peak_mib) - idle))
                line += f"   a worker grew by {peak:.0f} MiB; the driver by {growth:.0f}"
            print(line)


if __name__ == "__main__":
    main()
