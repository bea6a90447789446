"""The real time and memory that it takes to simulate 100 matmuls, each with an all-reduce."""

import argparse
import time

import numpy as np
from _timing import peak_mib

import parallel_device as pdev
from parallel_device import collectives


def step(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    for _ in range(100):
        x = collectives.all_reduce(x @ w)
    return x


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--devices", type=int, nargs="+", default=[102, 1024])
    print("devices  real time, s  peak memory, MiB  simulated time, ms")
    for devices in options.parse_args().devices:
        start = time.perf_counter()
        with pdev.ParallelDevice(devices, backend=pdev.Simulator("h100")) as dev:
            x = dev.replicate(pdev.abstract((4096, 4096), "float16"))
            with pdev.profile(dev) as report:
                dev.run(step, x, x)
        assert len(report.collectives) == 100
        seconds = time.perf_counter() - start
        print(
            f"{devices:7} {seconds:13.1f} {peak_mib():17.0f} {report.seconds * 1e3:19.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
