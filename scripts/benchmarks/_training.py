"""A data-parallel training step of about 20 ms, and the same arithmetic in a process by itself.

Usage: _training.py BACKEND, or _training.py SEED for the process by itself.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

import parallel_device as pdev
from parallel_device import collectives

BATCH, WIDTH, LAYERS, RATE, REPEATS = 768, 256, 3, 1e-6, 20


def data(seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    weights = np.random.default_rng(0).normal(0, WIDTH**-0.5, (LAYERS, WIDTH, WIDTH))
    batch = np.random.default_rng(seed + 1).normal(size=(BATCH, WIDTH))
    return list(weights.astype(np.float32)), batch.astype(np.float32)


def gradients_of(weights: list[np.ndarray], x: np.ndarray) -> list[np.ndarray]:
    activations, gradients = [x], []
    for w in weights:
        activations.append(np.tanh(activations[-1] @ w))
    upstream = activations[-1] - x
    for w in reversed(weights):
        upstream = upstream * (1 - activations.pop() ** 2)
        gradients.append(activations[-1].T @ upstream)
        upstream = upstream @ w.T
    return gradients[::-1]


def step(model: list[pdev.Variable], x: np.ndarray) -> None:
    gradients = collectives.all_reduce(gradients_of([w.read() for w in model], x))
    for w, gradient in zip(model, gradients, strict=True):
        w.assign_sub(RATE * gradient)


def place(dev: pdev.ParallelDevice) -> tuple[list[pdev.Variable], pdev.ParallelTensor]:
    model = [pdev.Variable(w, device=dev) for w in data(0)[0]]
    return model, dev.pack([data(rank)[1] for rank in range(len(dev))])


def checked_step(dev: pdev.ParallelDevice) -> Callable[[], object]:
    model, x = place(dev)
    dev.run(step, model, x)
    total = sum(gradients_of(*data(rank))[0] for rank in range(2))
    np.testing.assert_allclose(model[0].numpy(), data(0)[0][0] - RATE * total, atol=1e-6)
    return lambda: dev.run(step, model, x)


def step_alone(seed: int) -> Callable[[], object]:
    weights, x = data(seed)
    threadpool_limits(1)

    def local_step() -> None:
        weights[:] = [w - RATE * g for w, g in zip(weights, gradients_of(weights, x), strict=True)]

    return local_step


def serve(work: Callable[[], object]) -> None:
    """Time a round for each line of input, so that contenders can take short turns."""
    for _ in sys.stdin:
        work()
        start = time.perf_counter()
        for _ in range(REPEATS):
            work()
        print("RESULT", (time.perf_counter() - start) / REPEATS * 1e6, flush=True)


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        serve(step_alone(int(sys.argv[1])))
    else:
        serve(checked_step(pdev.ParallelDevice(2, backend=sys.argv[1])))
