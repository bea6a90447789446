"""Shallow water flows through two gaps in a dam. The solver is plain NumPy, but for the import.

Try `parallel-device run --backend ray scripts/demos/waves.py`, or `--devices GPU:0` there or here.
"""

import argparse
import contextlib
import time

from matplotlib.image import imsave

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._cli.options import count_or_names

GRAVITY, DT = 1.0, 0.5


def step(depth, east, north, is_water):
    """The velocities lie on the faces between cells, and are zero at walls."""
    east -= GRAVITY * DT * (depth[:, 1:] - depth[:, :-1]) * (is_water[:, 1:] & is_water[:, :-1])
    north -= GRAVITY * DT * (depth[1:] - depth[:-1]) * (is_water[1:] & is_water[:-1])
    flow = DT * east * np.where(east > 0, depth[:, :-1], depth[:, 1:])
    depth[:, :-1] -= flow
    depth[:, 1:] += flow
    flow = DT * north * np.where(north > 0, depth[:-1], depth[1:])
    depth[:-1] -= flow
    depth[1:] += flow


def simulate(size, steps):
    y, x = np.mgrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    is_water = (abs(x - 0.2) > 0.005) | (abs(abs(y - 0.5) - 0.07) < 0.012)
    ripple = 0.02 * np.sin(2 * np.pi * x / 0.04) * (x < 0.16)
    depth = 1 + ripple
    east, north = ripple[:, 1:].copy(), np.zeros((size - 1, size))
    volume = depth.sum()
    for _ in range(steps):
        step(depth, east, north, is_water)
    assert np.isclose(depth.sum(), volume)
    return np.where(is_water, depth, np.nan)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="cells along each side")
    parser.add_argument("--picture", default="waves.png")
    parser.add_argument("--devices", type=count_or_names, help="a count, or names such as GPU:0")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if options.devices is not None:
            try:
                dev = stack.enter_context(pdev.ParallelDevice(options.devices))
            except pdev.errors.ParallelDeviceError as error:
                parser.exit(1, f"{type(error).__name__}: {error}\n")
            stack.enter_context(pdev.default_device(dev))
        draw(options)


def draw(options):
    start = time.perf_counter()
    depth = simulate(options.size, steps=options.size)
    print(f"{options.size} steps on {options.size}^2 cells: {time.perf_counter() - start:.1f} s")
    imsave(options.picture, depth, vmin=0.992, vmax=1.008, cmap="RdBu")
    print(f"The deepest water is {np.nanmax(depth):.6f}. Saved {options.picture}.")


if __name__ == "__main__":
    main()
