"""NumPy programs on one GPU: ours beside CuPy and jitted JAX, and the simulator's prediction.

Each figure is the best of several rounds, so compiling and copying the inputs are left out.
"""

import argparse
import functools
import math
import os
import statistics
import sys

import numpy
from _libraries import assign, time_rounds, with_jax
from _programs import PROGRAMS

import parallel_device as pdev
import parallel_device.numpy as np

STENCIL_SIDE, STENCIL_STEPS = 8192, 20


def best_seconds(place, run, inputs, rounds):
    """And the last result."""
    seconds, result = time_rounds(place, run, inputs, rounds)
    return min(seconds), result


def with_ours(dev, run):
    def place(x):
        with pdev.default_device(dev):
            return pdev.block_until_ready(np.array(x))

    def finished(*arrays):
        with pdev.default_device(dev):
            return pdev.block_until_ready(run(np, assign, *arrays))

    return place, finished


def with_cupy(cupy, run):
    def finished(fn, *arrays):
        result = fn(*arrays)
        cupy.cuda.Device().synchronize()
        return result

    return functools.partial(finished, cupy.array), functools.partial(finished, run, cupy, assign)


def jax_seconds(program, inputs, rounds):
    """NaN without a JAX that has a GPU, and for a program whose shapes depend on values."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        import jax
    except ImportError:
        return math.nan
    if jax.default_backend() != "gpu":
        return math.nan
    try:
        return best_seconds(*with_jax(program), inputs, rounds)[0]
    except jax.errors.NonConcreteBooleanIndexError:
        return math.nan


def predicted_seconds(machine, program, inputs):
    with pdev.ParallelDevice(1, backend=pdev.Simulator(machine)) as dev:
        place, run = with_ours(dev, program.run)
        arrays = list(map(place, inputs))
        with pdev.profile(dev) as report:
            run(*arrays)
    return report.seconds


def stencil(np, assign, a, b):
    for _ in range(STENCIL_STEPS):
        b[1:-1, 1:-1] = (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) * 0.25
        a, b = b, a
    return a


def copies(np, assign, a, b):
    for _ in range(STENCIL_STEPS):
        b[...] = a
    return b


def compare(dev, cupy, options):
    print(f"{'Milliseconds':30}{'Ours':>9}{'CuPy':>9}{'JAX':>9}{'Predicted':>11}{'Over CuPy':>11}")
    ratios = []
    for name in options.programs or PROGRAMS:
        shapes = [tuple(n // options.shrink or 1 for n in own) for own in PROGRAMS[name].shapes]
        inputs = (program := PROGRAMS[name]._replace(shapes=shapes)).inputs()
        ours, result = best_seconds(*with_ours(dev, program.run), inputs, options.rounds)
        wanted = program.run(numpy, assign, *map(numpy.copy, inputs))
        if not numpy.allclose(result.numpy(), wanted, 1e-4, equal_nan=True):
            sys.exit(f"{name} gave wrong values.")
        theirs = best_seconds(*with_cupy(cupy, program.run), inputs, options.rounds)[0]
        jitted = jax_seconds(program, inputs, options.rounds)
        predicted = predicted_seconds(options.machine, program, inputs)
        ratios.append(theirs / ours)
        times = "".join(f"{seconds * 1e3:9.2f}" for seconds in (ours, theirs, jitted))
        print(f"{name:30}{times}{predicted * 1e3:11.2f}{ratios[-1]:11.2f}", flush=True)
    print(f"Over CuPy: mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    inputs = [numpy.ones((STENCIL_SIDE // options.shrink,) * 2)] * 2
    fused = best_seconds(*with_ours(dev, stencil), inputs, options.rounds)[0]
    copied = best_seconds(*with_cupy(cupy, copies), inputs, options.rounds)[0]
    print(f"A fused stencil takes {fused / copied:.2f} times as long as a copy of its bytes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"any of: {', '.join(PROGRAMS)}")
    parser.add_argument("--machine", default="h100", help="the simulator's preset or file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide each side by this")
    options = parser.parse_args()
    if not set(options.programs) <= PROGRAMS.keys() or min(options.rounds, options.shrink) < 1:
        parser.error("name programs that --help lists, and give numbers of at least 1")
    try:
        dev = pdev.ParallelDevice(["GPU:0"])
    except pdev.errors.ParallelDeviceError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    import cupy

    with dev:
        card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        print(f"On {card}; predicted for {options.machine}.")
        compare(dev, cupy, options)


if __name__ == "__main__":
    main()
