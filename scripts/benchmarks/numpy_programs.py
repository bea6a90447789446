"""NumPy programs with the import changed, beside NumPy, jitted JAX, Numba, Dask and numexpr.

First come whole programs, and then kernels. Each contender runs each in a fresh process, and
its results are checked against NumPy's.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

import _whole_programs
import numpy
from _libraries import CONTENDERS, assign, time_rounds
from _programs import PROGRAMS, standardise

ROUNDS = 4


def measure(contender, name):
    program = PROGRAMS[name]
    inputs = program.inputs()
    seconds, result = time_rounds(*CONTENDERS[contender](program), inputs, ROUNDS)
    result = result.numpy() if hasattr(result, "numpy") else numpy.asarray(result)
    assert numpy.allclose(result, program.run(numpy, assign, *inputs), 1e-4), "wrong values"
    return seconds


def extra_memory(contender):
    """The GiB by which the peak grows while 1 GiB is standardised."""
    import parallel_device as pdev

    np = numpy if contender == "NumPy" else pdev.numpy
    x = np.random.default_rng(0).random((2**21, 64))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pdev.block_until_ready(standardise(np, assign, x))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20


def crossover():
    """Speed over NumPy by size, with every array split, for choosing the threshold."""
    import parallel_device as pdev

    def seconds(np, side):
        x = np.ones((side, side))
        start = time.perf_counter()
        for _ in range(50):
            x[1:-1] = 0.5 * (x[2:] + x[:-2])
            x.max()
        return time.perf_counter() - start

    with pdev.default_device(pdev.ParallelDevice(2), min_shard_bytes=0):
        for mib in 1, 2, 4, 8, 16:
            side = round((mib * 2**17) ** 0.5)
            theirs, ours = (min(seconds(np, side) for _ in range(3)) for np in (numpy, pdev.numpy))
            print(f"A stencil and its maximum, split, on {mib} MiB: {theirs / ours:.2f}")


def in_child(*arguments):
    done = subprocess.run([sys.executable, __file__, "--child", *arguments], capture_output=True)
    if done.returncode:
        print(*arguments, done.stderr.decode().strip().splitlines()[-1][:100], file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*CONTENDERS, "Numba"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--part", choices=["programs", "kernels"], help="by default, both")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps((measure if options.child[1:] else extra_memory)(*options.child)))
        return
    if options.part != "kernels":
        _whole_programs.print_table(options.only)
    if options.part != "programs":
        print_kernels(
            [contender for contender in options.only if contender not in ("NumPy", "Numba")]
        )


def print_kernels(others):
    print(f"Speed over NumPy: the best of {ROUNDS} rounds, and in brackets the first")
    print("| Program | NumPy, s |", " | ".join(others), "|")
    ratios = {contender: [] for contender in others}
    for name, program in PROGRAMS.items():
        cells = [f"{(baseline := min(in_child('NumPy', name))):.2f}"]
        for contender in others:
            seconds = (contender != "numexpr" or program.numexpr) and in_child(contender, name)
            if seconds:
                ratios[contender].append(baseline / min(seconds))
            cells.append(
                f"{baseline / min(seconds):.1f} ({baseline / seconds[0]:.1f})" if seconds else ""
            )
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    means = (f"{statistics.geometric_mean(own):.1f}" if own else "" for own in ratios.values())
    print("| Geometric mean | |", " | ".join(means), "|")
    for contender in "NumPy", "Ours":
        print(f"Standardising 1 GiB needs {in_child(contender):.2f} GiB more: {contender}")
    crossover()


if __name__ == "__main__":
    main()
