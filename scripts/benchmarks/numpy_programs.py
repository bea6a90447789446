"""NumPy programs with the import changed, beside NumPy, jitted JAX, Numba, Dask and numexpr.

First come whole programs, and then kernels. Each contender runs each in a fresh process, and
its results are checked against NumPy's.
"""

import argparse
import functools
import json
import resource
import statistics
import subprocess
import sys
import time

import _whole_programs
import numpy
from _programs import PROGRAMS, standardise

ROUNDS = 4


def assign(array, index, value):
    array[index] = value
    return array


def with_numpy(program):
    return numpy.copy, functools.partial(program.run, numpy, assign)


def with_ours(program):
    import parallel_device.numpy as np

    return np.array, functools.partial(program.run, np, assign)


def with_ray(program):
    import parallel_device as pdev
    import parallel_device.numpy as np

    dev = pdev.ParallelDevice(2, backend="ray")

    def run(*arrays):
        with pdev.default_device(dev):
            return pdev.block_until_ready(program.run(np, assign, *arrays))

    return functools.partial(np.array, device=dev), run


def with_jax(program):
    import jax

    jax.config.update("jax_enable_x64", True)
    jitted = jax.jit(functools.partial(program.run, jax.numpy, lambda x, i, v: x.at[i].set(v)))
    return lambda x: jax.numpy.array(x).block_until_ready(), lambda *a: jitted(
        *a
    ).block_until_ready()


def with_dask(program):
    import dask.array

    def place(x):
        return dask.array.from_array(x.copy(), "32 MiB", name=False).persist()

    return place, lambda *arrays: program.run(dask.array, assign, *arrays).persist()


def with_numexpr(program):
    import numexpr

    return numpy.copy, functools.partial(program.numexpr, numexpr.evaluate)


CONTENDERS = {
    "NumPy": with_numpy,
    "Ours": with_ours,
    "Ours, Ray": with_ray,
    "JAX": with_jax,
    "Dask": with_dask,
    "numexpr": with_numexpr,
}


def measure(contender, name):
    program, seconds = PROGRAMS[name], []
    inputs = program.inputs()
    place, run = CONTENDERS[contender](program)
    for _ in range(ROUNDS):
        result, arrays = None, list(map(place, inputs))
        start = time.perf_counter()
        result = run(*arrays)
        seconds.append(time.perf_counter() - start)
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
