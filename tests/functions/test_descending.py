"""Descending sorts: ours on any NumPy, and NumPy's own from 2.5."""

from contextlib import nullcontext

import numpy as np
import pytest

import parallel_device as pdev
import parallel_device.numpy as pnp

NAN = np.nan
needs_numpys = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.5.0", reason="NumPy's own has it from 2.5."
)
# Values, and the order in which a stable sort puts them.
CASES = [
    (np.array([1, NAN, 3, -0.0, 3, NAN, 0, -np.inf]), [2, 4, 0, 3, 6, 7, 1, 5]),
    (np.array([1, NAN, 3], ">f4"), [2, 0, 1]),
    (np.array([complex(NAN, 1), 1j, complex(1, NAN), 2, complex(2, NAN), 2j]), [3, 5, 1, 4, 2, 0]),
    (np.array(["NaT", 1, -3, 7, 1], "M8[s]"), [3, 1, 4, 2, 0]),
    (np.array([1, "NaT", -3, 7], "m8[D]"), [3, 0, 2, 1]),
    (np.array([5, -128, 5, 127], "i1"), [3, 0, 2, 1]),
    (np.array([False, True, False, True]), [1, 3, 0, 2]),
    (np.array(["b", "c", "a", "c"]), [1, 3, 0, 2]),
]


def check(xp, x, values, order):
    for got, wanted in [
        (xp.sort(x, descending=True), values[order]),
        (xp.argsort(x, descending=True, stable=True), np.array(order)),
        (xp.sort(x[:, None], 0, descending=True), values[order][:, None]),
        (xp.sort(x, None, descending=False), np.sort(values)),
    ]:
        np.testing.assert_array_equal(got.numpy(), wanted, strict=True)


@pytest.mark.parametrize(("values", "order"), CASES)
def test_nan_is_last_and_ties_keep_their_order(dev, values, order):
    for place in nullcontext(), pdev.default_device(dev, min_shard_bytes=0):
        with place:
            check(pnp, pnp.array(values), values, order)


@needs_numpys
@pytest.mark.parametrize(("values", "order"), CASES)
def test_numpys_functions_and_the_methods_agree(splitting, values, order):
    for x in pdev.shard(values, splitting), pnp.array(values):
        check(np, x, values, order)
        assert x.argsort(descending=True, stable=True).tolist() == order
    x.sort(descending=True)
    np.testing.assert_array_equal(x, values[order])


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("xp", [pnp, pytest.param(np, marks=needs_numpys)])
def test_derivatives_follow_the_order(splitting, xp, axis):
    values = np.array([[1.0, 6, 2], [5, 3, 4]])
    places = np.argsort(np.argsort(-values, axis), axis).reshape(values.shape)
    weights = np.arange(6.0) if axis is None else np.indices(values.shape, float)[axis]

    def loss(x):
        return (xp.sort(x, axis, descending=True) * weights).sum()

    # autograd alone traces a plain array, and cannot follow it through NumPy's own functions.
    for x in [pnp.array(values), pdev.shard(values, splitting), *[values] * (xp is pnp)]:
        np.testing.assert_array_equal(np.asarray(pdev.grad(loss)(x).tolist()), places)
        assert float(pdev.jvp(loss, (x,), (values,))[1]) == (places * values).sum()
