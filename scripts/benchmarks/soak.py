"""Run seeded rounds of collectives, each with a fault injected at a random point.

Counts hangs, wrong values and leaks, all of which must be zero. For a hang, it prints the
error, and the stack of every thread in the driver and the workers. With --races, ranks instead
race to cancel single collectives, and all must agree on each outcome.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import sys
import threading
from collections import Counter

import numpy as np
from _stacks import Stacks, stacks_of
from _two_nodes import two_nodes

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device.collectives import objects
from parallel_device.testing import inject

MESH = {"data": 2, "model": 2}
CALLS = 16  # Each rank's collectives and messages in `program`.
HANG_SECONDS, RACES_PER_STEP = 30, 200
FAULTS = {"error": 45, "cancel": 40, "stall": 5, "late cancel": 5, "timeout": 5}  # And their odds.
FAILURES = {
    "error": ArithmeticError,
    "cancel": errors.CancelledError,
    "late cancel": errors.CancelledError,
    "timeout": errors.DeadlineExceededError,
    "kill": errors.UnavailableError,
}


def program(total: pdev.Variable, length: int, salt: int) -> np.ndarray:
    """Adds 6 + 4 * salt to `total`. Anything left over from another round would change that."""
    rank, right = pdev.rank(), (pdev.rank() + 1) % 4
    total.assign_add(1000)
    halo = collectives.recv(collectives.ANY, tag="halo", wait=False)
    running = collectives.scan(salt, wait=False)
    sent = collectives.send(np.full(length, rank + salt), right, tag="halo", wait=False)
    collectives.wait_any([halo, sent])
    x, _ = halo.result(), sent.result()
    x = collectives.all_reduce(x, group="data", wait=False).result()
    x = collectives.all_gather(collectives.reduce_scatter(x, group="model"), group="model")
    x = collectives.broadcast(collectives.all_reduce(x, "max"), root=salt % 4)
    x = collectives.scatter(collectives.gather(x, root=1), root=1)
    x = collectives.broadcast(collectives.reduce(x, "min", root=2), root=2)
    receipt = objects.send({salt}, right, synchronous=True, wait=False)
    agreed = objects.recv(collectives.probe(collectives.ANY).source) | {*objects.all_gather(salt)}
    receipt.result()
    x = collectives.all_to_all(np.resize(x, 4)).max()
    is_right = agreed == {salt} and running.result() == (rank + 1) * salt
    total.assign_add(x - 1000 if is_right else -1)
    return x


def refill(total: pdev.Variable, rank: int, value: int) -> None:
    if pdev.rank() == rank:
        total.assign(value)


def one_round(
    dev: pdev.ParallelDevice,
    total: pdev.Variable,
    fault: str,
    rng: np.random.Generator,
    stacks: Stacks,
) -> str:
    where = {"rank": int(rng.integers(4)), "at": int(rng.integers(CALLS))}
    length = int(rng.choice([1, 1000, 20_000, 600_000], p=[0.6, 0.3, 0.09, 0.01]))
    salt, moment = int(rng.integers(1000)), float(rng.uniform(0, 0.015))
    # A late cancel or a timeout races with the end of a stall, and may land anywhere.
    stall = {"delay": float(rng.uniform(0, 0.015))}
    effect = {
        "error": {"error": FAILURES["error"]},
        "cancel": {"cancel": True},
        "kill": {"kill": True},
    }
    manager = pdev.CancellationManager()
    canceller = threading.Timer(moment, manager.cancel)
    limits = {"cancellation": manager, "timeout": moment if fault == "timeout" else HANG_SECONDS}
    expected = int(total)
    if fault == "late cancel":
        canceller.start()
    try:
        # The timeout cancels the ranks, so their stacks are taken a little before it.
        with (
            stacks.taken_after(0.8 * HANG_SECONDS),
            inject(dev, **where, **effect.get(fault, stall)),
        ):
            result = dev.run(program, total, length, salt, **limits)
        is_right = fault not in effect and dev.unpack(result) == [6 + 4 * salt] * 4
        expected, outcome = expected + 6 + 4 * salt, "succeeded"
    except FAILURES.get(fault, ()):
        is_right, outcome = True, "failed as planned"
    except errors.DeadlineExceededError as error:
        print(f"A hang, with {fault=}, {where=}, {length=} and {salt=}: {error}", file=sys.stderr)
        print(stacks.text(), file=sys.stderr)
        return "hangs"
    finally:
        if fault == "late cancel":
            canceller.join()
    if fault == "kill":
        dev.recover()
        stacks.enlist()
        dev.run(lambda: refill(total, where["rank"], expected))
    return outcome if is_right and dev.unpack(total) == [expected] * 4 else "wrong values"


def racing(count: int, seed: int) -> np.ndarray:
    """Whether each collective was cancelled, or -1 if its value or `cancel`'s answer was wrong."""
    rank, rng, outcomes = pdev.rank(), np.random.default_rng(seed), []
    for turn in range(count):
        # All ranks draw alike: who cancels, who blocks, who dawdles, and what they call.
        cancels, blocks, dawdles = (rng.random((3, 4)) < [[0.3], [0.4], [0.3]])[:, rank]
        length = rng.choice([1, 20_000, 600_000], p=[0.9, 0.095, 0.005])
        call = collectives.all_reduce if rng.random() < 0.6 else collectives.all_gather
        x, won = np.full(length, turn + rank), None
        for _ in range(20 * dawdles):
            os.sched_yield()
        try:
            if blocks and not cancels:
                result = call(x)
            else:
                request = call(x, wait=False)
                won = request.cancel() if cancels else None
                result = request.result()
            outcomes.append(0 if result.sum() == length * (4 * turn + 6) and not won else -1)
        except errors.CollectiveCancelledError:
            outcomes.append(-1 if won is False else 1)
    return np.array(outcomes)


def race(dev: pdev.ParallelDevice, races: int, seed: int) -> Counter[str]:
    """A hang ends it with the step's error."""
    tally, starts = Counter[str](), range(0, races, RACES_PER_STEP)
    for start in starts:
        count = min(RACES_PER_STEP, races - start)
        seen = np.array(dev.unpack(dev.run(racing, count, seed + start, timeout=HANG_SECONDS)))
        if start == starts[len(starts) // 10]:  # By now all threads and buffers are there.
            before = held(dev)
        tally["cancelled"] += int((seen == 1).all(axis=0).sum())
        tally["completed"] += int((seen == 0).all(axis=0).sum())
        tally["wrong values"] += int((seen < 0).any(axis=0).sum())
        tally["split outcomes"] += int((seen != seen[0]).any(axis=0).sum())
    tally.update(growth_since(before, dev))
    return tally


def bytes_in_use() -> int:
    """Resident memory would also count what glibc only keeps for later, for each thread."""

    class MallocInfo(ctypes.Structure):  # Made here, since it could not be pickled for a worker.
        _fields_ = [("figures", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    figures = mallinfo().figures
    mapped, in_heaps, small_objects = figures[4], figures[7], 64 * sys.getallocatedblocks()
    return mapped + in_heaps + small_objects


def held_by_process() -> list[int]:
    """Threads, shared-memory mappings and MiB in use, none of which may pile up."""
    for thread in threading.enumerate():
        if thread.name == "parallel-device lane":  # Those of the last step are about to end.
            thread.join(5)
    gc.collect()
    with open(f"/proc/{os.getpid()}/maps") as maps:
        segments = maps.read().count("memfd:parallel-device")
    threads = sum("parallel-device" in thread.name for thread in threading.enumerate())
    return [threads, segments, bytes_in_use() // 2**20]


def held(dev: pdev.ParallelDevice) -> np.ndarray:
    return np.array([*dev.unpack(dev.run(held_by_process)), held_by_process()])


def growth_since(before: np.ndarray, dev: pdev.ParallelDevice) -> dict[str, int]:
    threads, segments, megabytes = (held(dev) - before).max(axis=0).tolist()
    leaks = max(threads, 0) + max(segments, 0) + (megabytes > 64)
    return {"leaks": leaks, "MiB of growth": megabytes}


def soak(dev: pdev.ParallelDevice, rounds: int, seed: int, kills: int = 0) -> Counter[str]:
    rng, total = np.random.default_rng(seed), pdev.Variable(0, device=dev)
    tally = Counter({"hangs": 0, "wrong values": 0})

    faults = rng.choice(list(FAULTS), rounds, p=np.array(list(FAULTS.values())) / 100).tolist()
    for index in rng.choice(rounds, kills, replace=False):
        faults[index] = "kill"
    with stacks_of(dev) as stacks:
        for index, fault in enumerate(faults):
            if index == rounds // 10:  # By now the buffers and caches have reached their size.
                before = held(dev)
            tally[one_round(dev, total, fault, rng, stacks)] += 1
    tally.update(growth_since(before, dev))
    return tally


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--backend", choices=["threads", "ray", "two-nodes"], default="threads")
    options.add_argument("--rounds", type=int, default=10_000)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--kills", type=int, default=20, help="how many rounds lose a worker")
    options.add_argument("--races", type=int, default=0, help="how many, in place of rounds")
    args = options.parse_args()
    is_apart = args.backend == "two-nodes"
    ranks = [f"/job:worker/task:{r % 2}/device:CPU:{r}" for r in range(4)] if is_apart else 4
    with (
        two_nodes() if is_apart else contextlib.nullcontext(),
        pdev.ParallelDevice(ranks, backend="ray" if is_apart else args.backend, mesh=MESH) as dev,
    ):
        if args.races:
            tally = race(dev, args.races, args.seed)
        else:
            tally = soak(dev, args.rounds, args.seed, min(args.kills, args.rounds))
    print(", ".join(f"{count} {name}" for name, count in tally.items()))
    sys.exit(any(tally[name] for name in ["hangs", "wrong values", "split outcomes", "leaks"]))


if __name__ == "__main__":
    main()
