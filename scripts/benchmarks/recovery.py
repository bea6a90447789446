"""Healing beside a broadcast, and the stall from a background save beside a blocking one."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
from _timing import seconds, seconds_on_warm_memory

import parallel_device as pdev
from parallel_device import collectives, errors, variables
from parallel_device.testing import inject

ROUNDS = 3


def heal_and_broadcast(dev: pdev.ParallelDevice, w: pdev.Variable) -> tuple[float, float]:
    """Both are the first large step of a new worker."""

    nbytes = (len(dev) + 1) * w.size * w.dtype.itemsize

    def after_a_loss(work: Callable[[], object]) -> float:
        with contextlib.suppress(errors.UnavailableError), inject(dev, rank=1, kill=True):
            dev.run(collectives.barrier)
        dev.recover()
        dev.run(collectives.barrier)
        return seconds_on_warm_memory(work, nbytes)

    def broadcast() -> None:
        collectives.broadcast(None if pdev.rank() else w.read())

    theirs = after_a_loss(lambda: dev.run(broadcast))
    return after_a_loss(lambda: dev.recover(heal=w)), theirs


def stalls(dev: pdev.ParallelDevice, w: pdev.Variable, folder: str) -> tuple[float, float, float]:
    """A blocking save; the call of the other kind; and all the training time that this costs."""
    x = dev.replicate(np.ones((300, 300)))

    def step() -> None:
        dev.run(lambda: collectives.all_reduce((x @ x @ x @ x)[0]))

    blocking = seconds(lambda: variables.save(folder, w))
    usual = seconds(lambda: [step() for _ in range(100)]) / 100
    start, steps = time.perf_counter(), 0
    future = variables.save(folder, w, wait=False)
    call = time.perf_counter() - start
    while not future.done():
        step()
        steps += 1
    future.result()
    return blocking, call, time.perf_counter() - start - steps * usual


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--mib", type=int, default=1024, help="the variable's size")
    options.add_argument("--folder", help="a folder on the disk to measure")
    args = options.parse_args()
    print("backend  ranks   heal, s  broadcast, s   save, s   wait=False, s  training lost, s")
    for backend, ranks in ("threads", 2), ("ray", 2), ("ray", 3):
        with (
            pdev.ParallelDevice(ranks, backend=backend) as dev,
            tempfile.TemporaryDirectory(dir=args.folder) as folder,
        ):
            w = pdev.Variable(dev.run(np.arange, args.mib * 2**17))
            rounds = [(*heal_and_broadcast(dev, w), *stalls(dev, w, folder)) for _ in range(ROUNDS)]
            assert int(dev.run(lambda w=w: w.read()[-1])) == args.mib * 2**17 - 1
        medians = map(statistics.median, zip(*rounds, strict=True))
        print(f"{backend:8} {ranks:3}" + "".join(f"{m:13.4f}" for m in medians), flush=True)


if __name__ == "__main__":
    main()
