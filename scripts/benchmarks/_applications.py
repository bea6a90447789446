"""Whole programs to time. Each makes its state, and then steps it, with fresh random numbers.

A step is pure, so that JAX and Numba can compile it. The runner sets `np`.
"""

from typing import NamedTuple

np = None


class Application(NamedTuple):
    begin: object  # From a generator to the state.
    step: object  # From the state, and then any noise, to the next state.
    turns: int
    noise: tuple = ()  # The shape of each turn's uniform draws.


def begin_crystal(rng):
    return (rng.uniform(-0.1, 0.1, (1200, 1200)),)


def crystal(phase):
    """The Allen-Cahn equation, on a torus."""
    around = (
        np.roll(phase, 1, 0) + np.roll(phase, -1, 0) + np.roll(phase, 1, 1) + np.roll(phase, -1, 1)
    )
    return (phase + 0.1 * (around - 4 * phase + phase - phase * phase * phase),)


def begin_flood(rng):
    return 1 + rng.random(2_000_000) / 10, np.zeros(2_000_000)


def flood(depth, flow):
    """Water in a channel, by Rusanov's flux."""
    speed = flow / depth
    momentum = flow * speed + 4.9 * depth**2
    fastest = np.abs(speed) + np.sqrt(9.8 * depth)
    spread = np.maximum(fastest[1:], fastest[:-1])
    mass = flow[1:] + flow[:-1] - spread * (depth[1:] - depth[:-1])
    push = momentum[1:] + momentum[:-1] - spread * (flow[1:] - flow[:-1])
    inner_depth = depth[1:-1] - 0.05 * (mass[1:] - mass[:-1])
    inner_flow = flow[1:-1] - 0.05 * (push[1:] - push[:-1])
    depth = np.concatenate((depth[:1], inner_depth, depth[-1:]))
    return depth, np.concatenate((flow[:1], inner_flow, flow[-1:]))


def begin_risk(rng):
    return np.full(1_500_000, 100.0), np.zeros(1)


def risk(prices, worst, noise):
    """Paths of a price with a floor, and the sum of each day's first percentile."""
    shocks = np.sqrt(-2 * np.log(1 - noise[0])) * np.cos(2 * np.pi * noise[1])
    prices = np.where(prices > 80, prices * np.exp(0.02 * shocks - 0.0002), prices)
    return prices, worst + np.sort(prices)[15_000]


def begin_beam(rng):
    k = np.fft.fftfreq(1024) ** 2
    return rng.random((1024, 1024)) + 0j, np.exp(-1j * (k[:, None] + k))


def beam(field, spreading):
    """Light in a nonlinear medium, by split steps."""
    field = field * np.exp(0.01j * (field.real**2 + field.imag**2))
    return np.fft.ifft2(np.fft.fft2(field) * spreading), spreading


def begin_classifier(rng):
    x = rng.uniform(-1, 1, (40_000, 200))
    return x, np.tanh(x[:, :10]), rng.uniform(-0.1, 0.1, (200, 256)), np.zeros((256, 10))


def classifier(x, y, first, second):
    """Gradient descent on a network of two layers, whose time is mostly BLAS's."""
    hidden = np.tanh(x @ first)
    error = (hidden @ second - y) / len(x)
    back = (error @ second.T) * (1 - hidden**2)
    return x, y, first - 0.1 * (x.T @ back), second - 0.1 * (hidden.T @ error)


def begin_springs(rng):
    return rng.random(500) / 10, np.zeros(500)


def springs(place, speed):
    """Oscillators in arrays so small that the time is Python's."""
    speed = 0.9999 * speed - 0.01 * (np.sin(place) + 0.1 * (place - place.mean()))
    return place + 0.01 * speed, speed


APPLICATIONS = {
    "Crystal growth": Application(begin_crystal, crystal, 200),
    "Flood in a channel": Application(begin_flood, flood, 40),
    "Value at risk": Application(begin_risk, risk, 30, (2, 1_500_000)),
    "Beam, by FFTs": Application(begin_beam, beam, 40),
    "Training a classifier": Application(begin_classifier, classifier, 12),
    "500 springs": Application(begin_springs, springs, 100_000),
}
