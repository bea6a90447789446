"""Times each whole program in fresh processes, from before the import, and checks its results."""

import importlib
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import _applications
import numpy
from _applications import APPLICATIONS

RUNS = 2
MODULES = {"NumPy": "numpy", "Ours": "parallel_device.numpy", "JAX": "jax.numpy", "Numba": "numpy"}


def run(contender, name):
    start, (begin, step, turns, noise) = time.perf_counter(), APPLICATIONS[name]
    np = _applications.np = importlib.import_module(MODULES[contender])
    if contender == "JAX":
        sys.modules["jax"].config.update("jax_enable_x64", True)
        step = sys.modules["jax"].jit(step)
    elif contender == "Numba":
        step = importlib.import_module("numba").njit(step, parallel=True, cache=True)
    rng = getattr(np, "random", numpy.random).default_rng(0)
    state = tuple(map(np.asarray, begin(rng)))
    for _ in range(turns):
        state = step(*state, rng.random(noise)) if noise else step(*state)
    state = list(map(numpy.asarray, state))
    seconds = time.perf_counter() - start
    # `getrusage` would count what the parent held when it forked.
    return (
        seconds,
        int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]),
        state,
    )


def measure(contender, name):
    """The first run has an empty cache. None if the contender cannot run the program."""
    results = []
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"XDG_CACHE_HOME": cache, "NUMBA_CACHE_DIR": cache}
        for _ in range(RUNS):
            command = [sys.executable, __file__, contender, name]
            done = subprocess.run(command, capture_output=True, env=env)
            if done.returncode and contender in ("JAX", "Numba"):
                return None
            assert not done.returncode, done.stderr.decode()
            results.append(pickle.loads(done.stdout))
    seconds, peaks, states = zip(*results, strict=True)
    return min(seconds), seconds[0], max(peaks) / 1024, states[0]


def print_table(contenders):
    others = [
        contender for contender in MODULES if contender in contenders and contender != "NumPy"
    ]
    print(f"Speed over NumPy: the best of {RUNS} runs, the first in brackets, and peak MiB")
    print("| Program | NumPy |", " | ".join(others), "|")
    ratios = {contender: [] for contender in others}
    for name in APPLICATIONS:
        baseline, _, peak, expected = measure("NumPy", name)
        cells = [f"{baseline:.1f} s, {peak:.0f}"]
        for contender in others:
            if (found := measure(contender, name)) is None:
                cells.append("")
                continue
            best, first, peak, state = found
            for x, y in zip(state, expected, strict=True):
                assert numpy.allclose(x, y, 1e-6, 1e-9), f"{contender} is wrong in {name}"
            ratios[contender].append((baseline / best, baseline / first))
            cells.append(f"{baseline / best:.1f} ({baseline / first:.1f}), {peak:.0f}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    means = (
        map(statistics.geometric_mean, zip(*own, strict=True)) for own in ratios.values() if own
    )
    print("| Geometric mean | |", " | ".join("{:.1f} ({:.1f})".format(*own) for own in means), "|")


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(run(*sys.argv[1:])))
