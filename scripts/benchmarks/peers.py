"""Run this library and its peers in turn on the same work, check each result, and print the ratios.

It needs Linux. MPICH's launcher listens on every address while it runs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
KIB, MIB = 2**10, 2**20
SIZES = {4: "4 B", 64 * KIB: "64 KiB", MIB: "1 MiB", 64 * MIB: "64 MiB"}
ENDS = [4, MIB, 64 * MIB]
MOVES = ["send", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
SHORT_TURNS = 10  # Of training, for each turn of the other work.


def start(script: str, *args: str, launcher: tuple[str, ...] = ()) -> subprocess.Popen[str]:
    command = [*launcher, sys.executable, str(HERE / script), *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, **pipes)


def next_result(process: subprocess.Popen[str]) -> Any:
    output = []
    for line in process.stdout:
        if "RESULT" in line:
            return json.loads(line.partition("RESULT")[2])
        output.append(line)
    sys.exit(f"{' '.join(process.args)} failed:\n{''.join(output)}")


def result_of(process: subprocess.Popen[str]) -> Any:
    result, rest = next_result(process), process.communicate()[0]
    if process.returncode:
        sys.exit(f"{' '.join(process.args)} failed:\n{rest}")
    return result


def contend(function: str, *args: object, launcher: tuple[str, ...] = ()) -> Any:
    return result_of(start("_contenders.py", function, json.dumps(args), launcher=launcher))


def on_mpi(ranks: int, cases: list[tuple[str, int]]) -> list[float]:
    mpiexec = str(Path(sys.executable).with_name("mpiexec"))
    return contend("on_mpi", cases, launcher=(mpiexec, "-n", str(ranks)))


def on_gloo(cases: list[tuple[str, int]]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = (json.dumps([cases, f"{folder}/store", rank]) for rank in range(2))
        ranks = [start("_contenders.py", "on_gloo", own) for own in arguments]
        return list(map(max, *map(result_of, ranks)))


def show(work: str, ours: float, **peers: float) -> None:
    ratios = "".join(f"  {name:>11} {us:9.1f} {us / ours:5.2f}x" for name, us in peers.items())
    print(f"{work:38} {ours:9.1f}{ratios}", flush=True)


def compare(works: list[str], turns: int, **contenders: Callable[[], Any]) -> None:
    """Each contender gives a time for each work. They take turns, since machines drift."""
    times = [[np.ravel(contender()) for contender in contenders.values()] for _ in range(turns)]
    for work, medians in zip(works, np.median(times, axis=0).T, strict=True):
        show(work, **dict(zip(contenders, medians, strict=True)))


def ops(turns: int) -> None:
    for devices in [2, 8, 64]:
        names = {"ours": "our", "JAX": "jax", "TensorFlow": "tensorflow", "LocalTensor": "torch"}
        contenders = {name: partial(contend, f"{names[name]}_op", devices) for name in names}
        compare([f"x + x, {devices} threads"], turns, **contenders)


def driver(turns: int) -> None:
    compare(
        [f"all_reduce from the driver, {size}" for size in SIZES.values()],
        turns,
        ours=partial(contend, "our_driver_all_reduce", list(SIZES)),
        JAX=partial(contend, "jax_driver_all_reduce", list(SIZES)),
    )


def ray(turns: int) -> None:
    cases = [("all_reduce", n) for n in SIZES] + [(k, n) for k in MOVES for n in ENDS]
    compare(
        [f"{kind}, Ray, {SIZES[nbytes]}" for kind, nbytes in cases],
        turns,
        ours=partial(contend, "on_ray", 2, cases),
        MPICH=partial(on_mpi, 2, cases),
        gloo=partial(on_gloo, cases),
    )


def rooted(turns: int) -> None:
    cases = [(kind, n) for kind in ["reduce", "gather", "scatter", "scan"] for n in ENDS]
    compare(
        [f"{kind}, Ray, {SIZES[nbytes]}" for kind, nbytes in cases],
        turns,
        ours=partial(contend, "on_ray", 2, cases),
        MPICH=partial(on_mpi, 2, cases),
    )


def crowded(turns: int) -> None:
    cases = [("all_reduce", nbytes) for nbytes in list(SIZES)[1:]]
    compare(
        [f"all_reduce, 4 Ray ranks, {SIZES[nbytes]}" for _, nbytes in cases],
        turns,
        ours=partial(contend, "on_ray", 4, cases),
        MPICH=partial(on_mpi, 4, cases),
    )


def nodes(turns: int) -> None:
    cases = [(kind, n) for kind in ["all_reduce", "all_to_all", "send"] for n in ENDS]
    ours, gloo = partial(contend, "on_two_ray_nodes", cases), partial(on_gloo, cases)
    works = [f"{kind}, two Ray nodes, {SIZES[nbytes]}" for kind, nbytes in cases]
    compare(works, turns, ours=ours, gloo=gloo)


def training(turns: int) -> None:
    def one_round(*processes: subprocess.Popen[str]) -> float:
        for process in processes:
            print(file=process.stdin, flush=True)
        return statistics.harmonic_mean(map(next_result, processes))

    for backend in ["threads", "ray"]:
        with ExitStack() as stack:
            ours, *alone = (stack.enter_context(start("_training.py", n)) for n in (backend, *"01"))
            one_round(ours, *alone)  # Until now they were still starting.
            contenders = {
                "ours": partial(one_round, ours),
                "independent": partial(one_round, *alone),
            }
            compare([f"training step, {backend}"], SHORT_TURNS * turns, **contenders)


def main() -> None:
    parts = {part.__name__: part for part in [ops, driver, ray, rooted, crowded, nodes, training]}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--only", nargs="+", choices=parts, default=parts)
    options.add_argument("--turns", type=int, choices=range(1, 10), default=3, metavar="1-9")
    args = options.parse_args()
    print(f"{'work':38}  ours, us  then each peer: its us, and that over ours")
    for name in args.only:
        parts[name](args.turns)


if __name__ == "__main__":
    main()
