"""How processor time grows with ten times the leaves, and with ten times the ranks, on threads."""

import contextlib
import tempfile
import time
from collections.abc import Callable

import numpy as np
from _timing import seconds

import parallel_device as pdev
from parallel_device import collectives, variables

Works = dict[str, Callable[[], object]]


def by_leaves(dev: pdev.ParallelDevice, count: int, folder: str) -> Works:
    nest = dev.replicate({f"layer {index}": np.ones(3) for index in range(count)})
    state = {key: pdev.Variable(value) for key, value in nest.items()}

    def loss(nest: dict) -> object:
        return sum(leaf.sum() for leaf in collectives.all_reduce(nest).values())

    return {
        "all_reduce": lambda: collectives.all_reduce(nest),
        "assign": lambda: dev.run(lambda: [v.assign(v + 1) for v in state.values()]),
        "grad": lambda: pdev.grad(loss)(nest),
        "save": lambda: variables.save(folder, state),
        "restore": lambda: variables.restore(folder, state),
    }


def by_ranks(dev: pdev.ParallelDevice, count: int, folder: str) -> Works:
    x, ids = pdev.shard(np.random.default_rng(0).random(20 * count), dev), dev.device_ids
    state = pdev.Variable(x)

    def busy() -> None:
        for _ in range(4):
            until = time.thread_time() + 0.001
            while time.thread_time() < until:
                pass
            collectives.barrier()

    def deadlock() -> None:
        with contextlib.suppress(pdev.errors.DeadlockError):
            dev.run(lambda: collectives.recv((pdev.rank() + 1) % count))

    return {
        "4 ms of work": lambda: dev.run(busy),
        "all_reduce": lambda: dev.run(collectives.all_reduce, 1.0),
        "permute": lambda: collectives.permute(ids, [(r, (r + 1) % count) for r in range(count)]),
        "deadlock": deadlock,
        "argmax": x.argmax,
        "diff": lambda: np.diff(x),
        "save": lambda: variables.save(folder, state),
        "restore": lambda: variables.restore(folder, state),
    }


def measure(works: Callable[..., Works], count: int, ranks: int) -> dict[str, float]:
    with pdev.ParallelDevice(ranks) as dev, tempfile.TemporaryDirectory() as folder:
        listed = works(dev, count, folder).items()
        return {
            name: min(seconds(work, time.process_time) for _ in range(3)) for name, work in listed
        }


def main() -> None:
    for unit, works, count in [("leaves", by_leaves, 300), ("ranks", by_ranks, 100)]:
        few, many = (measure(works, n, n if unit == "ranks" else 2) for n in (count, 10 * count))
        print(f"{unit:14} {count:8} {10 * count:8}  seconds, and their ratio")
        for name in few:
            print(f"  {name:12} {few[name]:8.3f} {many[name]:8.3f} {many[name] / few[name]:5.0f}")


if __name__ == "__main__":
    main()
