import autograd.numpy as anp
import numpy as np
import pytest
from simulating import seconds_of, simulated

import parallel_device as pdev
from parallel_device import collectives, errors

N = 128
BOTH = pytest.mark.parametrize("make", [pdev.abstract, np.ones], ids=["abstract", "real"])


@pdev.fused
def layer(x, w):
    """Its docstring."""
    return anp.tanh(x @ w) ** 2


@BOTH
def test_it_is_one_kernel_with_only_its_inputs_and_outputs(make):
    def chain(x):
        return {"y": np.exp(x.copy() + captured) * 2, "view": x.T}

    with simulated(1, launch_seconds=1e-3) as dev:
        x, captured = (dev.replicate(make((N, N), "float32")) for _ in range(2))
        for work in lambda: dev.run(pdev.fused(chain), x), lambda: pdev.fused(chain)(x):
            with pdev.profile(dev) as report:
                work()
            assert report.seconds == pytest.approx(1e-3 + 3 * 4 * N * N / 1e11)
            assert report.peak_bytes == [3 * 4 * N * N] and "chain" in str(report)


@BOTH
def test_its_flops_are_scaled_and_run_at_its_inputs_rate(make):
    def widened(x):
        inner = pdev.fused(lambda: pdev.charge(flops=4e12), work=0.5)
        return inner() or x.astype("float32") @ x

    with simulated(1) as dev:
        x = dev.replicate(make((N, N), "float16"))
        flops = 2e12 + 2 * N**3 + N**2
        assert seconds_of(dev, pdev.fused(widened, work=0.5), x) == pytest.approx(
            flops / 8e12, 1e-7
        )


def test_its_derivative_recomputes_and_keeps_nothing():
    def loss(x, w):
        return anp.sum(layer(layer(x, w), w))

    with simulated(1, flops=1e9, memory_bandwidth=1e15) as dev:
        x = dev.replicate(pdev.abstract((1024, 1024)))
        with pdev.profile(dev) as report:
            pdev.grad(loss, (0, 1))(x, x)
    assert report.seconds == pytest.approx(2 * 4 * 2 * 1024**3 / 1e9, rel=0.02)
    assert report.peak_bytes[0] < 9 * x.size * 4


def captures(fuse, x):
    return anp.sum(fuse(lambda y: anp.sin(y) * x)(x**2))


def communicates(fuse, x):
    return anp.sum(fuse(lambda y: collectives.all_reduce(y**2) ** 2)(x))


def has_many_outputs(fuse, x):
    out = fuse(lambda y, *, z, n: [y * z, y**n, anp.argmax(y), "unused"])(x, z=anp.cos(x), n=3)
    return anp.sum(out[0]) + out[1][out[2]]


@pytest.mark.parametrize("loss", [captures, communicates, has_many_outputs])
@pytest.mark.every_backend
def test_derivatives_are_those_of_the_function(dev, loss):
    def derivatives(fuse, x):
        first = pdev.grad(lambda x: loss(fuse, x))
        second = pdev.grad(lambda x: anp.sum(first(x) ** 2))
        return first(x), second(x), pdev.jvp(first, (x,), (x,))[1]

    x = dev.pack([np.array([0.5, 2.0]), np.array([1.0, -1.0])])
    actual, expected = (dev.unpack(dev.run(derivatives, f, x)) for f in (pdev.fused, lambda fn: fn))
    np.testing.assert_allclose(actual, expected)


@pytest.mark.every_backend
def test_it_stands_in_for_its_function(dev):
    class Model:
        @pdev.fused
        def double(self, x):
            return 2 * x

    assert (layer.__name__, layer.__doc__, Model().double(2)) == ("layer", "Its docstring.", 4)
    assert float(dev.run(layer, np.zeros(1), np.ones(1))) == 0
    for arguments, cause in [
        ({"fn": 1}, "Only a function"),
        ({"fn": abs, "work": -1}, "work must"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            pdev.fused(**arguments)
