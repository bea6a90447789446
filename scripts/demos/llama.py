"""Which data x tensor layout suits a transformer shaped like a 70-billion-parameter Llama?

This simulates one training step on 64 H100s, on abstract arrays. Each layer's weights are split
along "tensor", and their shards again along "data". The backward pass recomputes one layer at a
time. Nothing overlaps, and no kernel is fused, so the times are on the slow side.

The layers are all alike, so each adds the same time and memory. We simulate two shallow models and
extend the line; --every-layer simulates the whole depth instead, in some ten minutes.
"""

import argparse
import dataclasses
import math
from typing import Any, NamedTuple

import autograd.numpy as np
from matplotlib.figure import Figure

import parallel_device as pdev
from parallel_device import collectives

Array = Any  # An abstract one, which autograd may be tracing.

WIDTH, HIDDEN, HEAD, HEADS, KEY_HEADS, VOCABULARY = 8192, 28672, 128, 64, 8, 32000
SEQUENCE, HALF, GIB = 4096, "float16", 2**30


class Outcome(NamedTuple):
    layout: str
    seconds: float
    communication: float  # Seconds.
    peak_bytes: float


def normalise(x: Array) -> Array:
    return x * (np.sum(x * x, axis=-1, keepdims=True) / WIDTH + 1e-5) ** -0.5


def layer(shards: dict[str, Array], x: Array) -> Array:
    w, h = collectives.all_gather(shards, group="data"), normalise(x)
    # Heads go as (sequence, key head, query head within it, position, feature).
    groups = w["k"].shape[1] // HEAD
    q, k, v = (
        np.transpose(np.reshape(h @ w[n], (len(x), SEQUENCE, groups, -1, HEAD)), (0, 2, 3, 1, 4))
        for n in "qkv"
    )
    weights = np.exp(q @ np.swapaxes(k, -1, -2))
    mixed = np.transpose(weights @ v / np.sum(weights, axis=-1, keepdims=True), (0, 3, 1, 2, 4))
    x = x + collectives.all_reduce(np.reshape(mixed, (*x.shape[:2], -1)) @ w["o"], group="tensor")
    h = normalise(x)
    gate = h @ w["gate"]
    hidden = gate / (1 + np.exp(-gate)) * (h @ w["up"])
    return x + collectives.all_reduce(hidden @ w["down"], group="tensor")


def loss(shard: Array, x: Array) -> Array:
    logits = normalise(x) @ collectives.all_gather(shard, group="data")
    return np.sum(np.log(collectives.all_reduce(np.sum(np.exp(logits), axis=-1), group="tensor")))


def train_step(layers: list[dict[str, Array]], head: Array, x: Array) -> None:
    inputs = []
    for shards in layers:
        inputs.append(x)
        x = layer(shards, x)
    _, upstream = pdev.grad(loss, (0, 1))(head, x)
    gradients = []
    for shards in reversed(layers):
        pulled_back = pdev.grad(lambda w, x, g: np.sum(layer(w, x) * g), (0, 1))
        gradient, upstream = pulled_back(shards, inputs.pop(), upstream)
        gradients.append(gradient)
    parameters = sum(array.size for shards in gradients for array in shards.values())
    pdev.charge(nbytes=28 * parameters)  # Adam reads and writes three float32 values for each.


def simulate(machine: pdev.Machine, devices: int, tensor: int, depth: int) -> Outcome:
    data, keys = devices // tensor, max(KEY_HEADS // tensor, 1) * HEAD
    shapes = {"q": (WIDTH, WIDTH // tensor), "k": (WIDTH, keys), "v": (WIDTH, keys)}
    shapes |= {"o": (WIDTH // tensor, WIDTH), "down": (HIDDEN // tensor, WIDTH)}
    shapes |= dict.fromkeys(["gate", "up"], (WIDTH, HIDDEN // tensor))
    # With no limit, we learn by how much a layout fails to fit.
    unlimited = pdev.Simulator(dataclasses.replace(machine, memory_bytes=math.inf))
    mesh = {"data": data, "tensor": tensor}
    shards = {name: pdev.abstract((rows // data, n), HALF) for name, (rows, n) in shapes.items()}
    with pdev.ParallelDevice(devices, backend=unlimited, mesh=mesh) as dev:
        layers = dev.replicate([shards] * depth)
        head = dev.replicate(pdev.abstract((WIDTH // data, VOCABULARY // tensor), HALF))
        optimiser = dev.replicate(pdev.abstract((3, depth, sum(s.size for s in shards.values()))))
        x = dev.replicate(pdev.abstract((tensor, SEQUENCE, WIDTH), HALF))  # A sequence per device.
        with pdev.profile(dev) as report:
            dev.run(train_step, layers, head, x)
        del optimiser  # It is there only to take up its memory.
    communication = max(report.communication_seconds)
    return Outcome(f"{data} x {tensor}", report.seconds, communication, max(report.peak_bytes))


def extrapolate(machine: pdev.Machine, devices: int, tensor: int, depth: int) -> Outcome:
    (layout, *two), (_, *three) = (simulate(machine, devices, tensor, n) for n in (2, 3))
    return Outcome(layout, *(a + (b - a) * (depth - 2) for a, b in zip(two, three, strict=True)))


def plot(outcomes: list[Outcome], limit: float, path: str) -> None:
    figure = Figure(figsize=(9, 3.2), dpi=110, layout="constrained")
    time, memory = figure.subplots(1, 2)
    names = [outcome.layout for outcome in outcomes]
    communication = [outcome.communication for outcome in outcomes]
    compute = [outcome.seconds - outcome.communication for outcome in outcomes]
    time.bar(names, compute, label="compute")
    time.bar(names, communication, bottom=compute, label="communication")
    time.set(xlabel="data x tensor", ylabel="step time, s")
    time.legend()
    memory.bar(names, [outcome.peak_bytes / GIB for outcome in outcomes], color="grey")
    memory.axhline(limit / GIB, color="red", label="a device's memory")
    memory.set(xlabel="data x tensor", ylabel="peak memory, GiB")
    memory.legend()
    figure.savefig(path)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--machine", default="h100", help="a preset or a TOML file")
    options.add_argument("--devices", type=int, default=64, choices=[2**n for n in range(1, 9)])
    options.add_argument("--layers", type=int, default=80)
    options.add_argument("--every-layer", action="store_true", help="do not extrapolate")
    options.add_argument("--plot", default="llama.png", help="where to save the picture")
    args = options.parse_args()
    machine, outcomes = pdev.Simulator(args.machine).machine, []
    print("data x tensor  step time, s  communication  peak memory, GiB  fits")
    for tensor in [count for count in (1, 4, 8, 16) if count <= args.devices]:
        method = simulate if args.every_layer or args.layers < 4 else extrapolate
        outcomes.append(method(machine, args.devices, tensor, args.layers))
        layout, seconds, communication, peak = outcomes[-1]
        share = communication / seconds
        fits = "yes" if peak <= machine.memory_bytes else "no"
        print(f"{layout:13} {seconds:13.2f} {share:14.0%} {peak / GIB:17.1f}  {fits}", flush=True)
    plot(outcomes, machine.memory_bytes, args.plot)
    print(f"The plot is in {args.plot}.")


if __name__ == "__main__":
    main()
