"""How each library runs one of `_programs.py`: a way to place an input, and a way to run it."""

import functools
import time

import numpy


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

    def place(x):
        return jax.numpy.array(x).block_until_ready()

    return place, lambda *arrays: jitted(*arrays).block_until_ready()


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


def time_rounds(place, run, inputs, rounds):
    """Each round's seconds, on inputs that are placed anew, and the last result."""
    seconds = []
    for _ in range(rounds):
        result, arrays = None, list(map(place, inputs))
        start = time.perf_counter()
        result = run(*arrays)
        seconds.append(time.perf_counter() - start)
    return seconds, result
