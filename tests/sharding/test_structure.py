"""Padding, windows, diagonals, transforms and linear algebra: values, and memory per rank."""

import itertools
import tracemalloc

import numpy as np
import pytest
from expressions import MESH
from numpy import fft, linalg
from numpy.lib.stride_tricks import sliding_window_view

import parallel_device as pdev
from parallel_device import P, errors

N = 2**15
VECTOR = np.random.default_rng(0).normal(size=N)
SQUARE, TALL, STACK = (
    VECTOR[: 180**2].reshape(180, -1),
    VECTOR.reshape(-1, 8),
    VECTOR.reshape(-1, 4, 4),
)
SKEWED = np.where(np.arange(N) % 9000 == 5, N // 4, 0).astype("int16")

# The array, to be split along its first axis, and a call that gets it and a way to shard another.
CALLS = {
    "pad": (SQUARE, lambda x, put: np.pad(x, 3, "reflect")),
    "pad by more than its length": (VECTOR[:5000], lambda x, put: np.pad(x, N // 2, "wrap")),
    "repeat": (VECTOR, lambda x, put: np.repeat(x, 2)),
    "repeat one": (VECTOR[:1], lambda x, put: np.repeat(x, N)),
    "repeat unevenly": (VECTOR, lambda x, put: np.repeat(x, put(SKEWED))),
    "repeat rows": (SQUARE, lambda x, put: np.repeat(x, [150] + [0, 1] * 89 + [2], 0)),
    "tile": (VECTOR, lambda x, put: np.tile(x[: N // 8], 8)),
    "tile one": (VECTOR[:1], lambda x, put: np.tile(x, N)),
    "kron": (SQUARE[:13, :13], lambda x, put: np.kron(x, x)),
    "convolve": (VECTOR, lambda x, put: np.convolve(x, [1.0, 2, 3, 4], "same")),
    "long kernel": (VECTOR, lambda x, put: np.correlate(x[:5000], x[:5009], "valid")),
    "windows": (VECTOR, lambda x, put: sliding_window_view(x, 3)),
    "gradient": (VECTOR, lambda x, put: np.gradient(x, edge_order=2)),
    "triu": (SQUARE, lambda x, put: np.triu(x, 2)),
    "diag": (VECTOR[:180], lambda x, put: np.diag(x, -1)),
    "trace": (SQUARE, lambda x, put: np.trace(x, 1)),
    "insert": (VECTOR, lambda x, put: np.insert(x, [9000, 5], [1, 2])),
    "delete": (VECTOR, lambda x, put: np.delete(x, slice(7, 9000))),
    "fft2": (SQUARE, lambda x, put: fft.irfft2(fft.rfft2(x))),
    "fft": (VECTOR, lambda x, put: fft.rfft(x[: N // 2])),
    "qr": (TALL, lambda x, put: linalg.qr(x)),
    "svd": (TALL, lambda x, put: linalg.svd(x, full_matrices=False)),
    "wide svd": (TALL, lambda x, put: linalg.svd(x.T, full_matrices=False)),
    "lstsq": (TALL, lambda x, put: linalg.lstsq(x[:, 1:], x[:, 0])),
    "wide lstsq": (TALL, lambda x, put: linalg.lstsq(x.T, np.arange(8))),
    "eig": (STACK, lambda x, put: linalg.eigvals(x)),
    "solve": (STACK, lambda x, put: linalg.solve(x, x[..., :1])),
    "vecdot": (TALL, lambda x, put: np.vecdot(x, x, axis=0)),
    "matvec": (TALL, lambda x, put: np.matvec(x.T, x[:, 0])),
    "vecmat": (STACK, lambda x, put: np.vecmat(x[:, 0] * 1j, x)),
    "broadcast": (VECTOR[:180], lambda x, put: np.broadcast_arrays(x, x[:, None])),
}


def check(got, wanted):
    if isinstance(wanted, tuple | list):
        assert type(got) is type(wanted)
        for pair in zip(got, wanted, strict=True):
            check(*pair)
    else:
        assert isinstance(got, pdev.ShardedArray)
        np.testing.assert_allclose(got.numpy(), wanted, 1e-7, 1e-9, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_no_rank_gets_the_whole_array(sixteen, name):
    whole, call = CALLS[name]
    x = pdev.shard(whole, sixteen)
    with pdev.profile(sixteen) as report:
        result = call(x, lambda array: pdev.shard(array, sixteen))
    assert max(report.peak_bytes) < 0.75 * VECTOR.nbytes
    check(result, call(whole, np.asarray))


@pytest.mark.slow
@pytest.mark.every_backend
def test_the_same_calls_on_every_backend(dev):
    for name in ["repeat unevenly", "convolve", "windows", "trace", "qr", "eig", "solve"]:
        whole, call = CALLS[name]
        check(call(pdev.shard(whole, dev), lambda x: pdev.shard(x, dev)), call(whole, np.asarray))


@pytest.mark.slow
def test_the_same_calls_on_a_mesh(devices):
    dev = devices("threads", 4, mesh=MESH)
    for whole, call in CALLS.values():
        x = pdev.shard(whole, dev, P(*["model", "data"][: whole.ndim]))
        check(call(x, lambda array: pdev.shard(array, dev, P("data"))), call(whole, np.asarray))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("constant", {"constant_values": ((1, 2), (3.5, 4))}),
        ("linear_ramp", {"end_values": (-7, 30)}),
        ("mean", {"stat_length": ((2, 9), (1, 2))}),
        ("minimum", {"stat_length": 2}),
        ("reflect", {"reflect_type": "odd"}),
        ("symmetric", {"reflect_type": "odd"}),
    ],
)
def test_the_options_of_pad(devices, mode, options):
    whole, widths = (SQUARE[:4, :3] * 10).astype("int16"), ((11, 2), (1, 7))
    x = pdev.shard(whole, devices("threads", 3))
    check(np.pad(x, widths, mode, **options), np.pad(whole, widths, mode, **options))


def test_joining_large_blocks_that_stay_in_part(devices):
    whole = np.arange(2**20, dtype="int32")
    x = pdev.shard(whole, devices("threads", 3))
    for shift in [5, -5, 2**19]:
        assert np.array_equal(np.roll(x, shift).numpy(), np.roll(whole, shift))


def test_windows_share_their_memory(devices):
    x = pdev.shard(VECTOR, devices("threads", 3))
    tracemalloc.start()
    try:
        sums = sliding_window_view(x, 100).sum(1).numpy()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * VECTOR.nbytes
    np.testing.assert_allclose(sums, sliding_window_view(VECTOR, 100).sum(1))


def test_gradient_at_uneven_coordinates(devices):
    dev, places = devices("threads", 3), np.array([0, 1, 2, 3, 5, 9, 10])
    for order, given in itertools.product([1, 2], [places, pdev.shard(places, dev)]):
        got = np.gradient(pdev.shard(SQUARE[:7, :3], dev), given, 0.5, edge_order=order)
        check(got, np.gradient(SQUARE[:7, :3], places, 0.5, edge_order=order))


def test_eigenvalues_are_complex_if_any_rank_finds_them_so(devices):
    real = np.array([np.diag([1, 2.0])] * 3, "float32")
    for whole in [real, np.append(real, np.array([[[0, 1], [-1, 0]]], "float32"), 0)]:
        check(linalg.eig(pdev.shard(whole, devices("threads", 3))), linalg.eig(whole))


def test_a_singular_matrix_on_one_rank_is_numpys_error(devices):
    x = pdev.shard(np.arange(3.0).reshape(3, 1, 1), devices("threads", 3))
    with pytest.raises(linalg.LinAlgError, match="Singular"):
        linalg.inv(x).numpy()


def test_least_squares_with_a_repeated_column(devices):
    a, b = TALL[:20, [0, 1, 1]], TALL[:20, 2]
    x = pdev.shard(a, devices("threads", 3))
    check(linalg.lstsq(x, b), linalg.lstsq(a, b))
    assert linalg.matrix_rank(x) == 2


def test_a_large_square_matrix_is_not_copied_to_every_rank(devices):
    with pytest.raises(errors.UnimplementedError, match="nearly square"):
        linalg.qr(pdev.shard(np.ones((300, 300)), devices("threads", 3)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_the_transforms_of_a_vector_of_any_length(devices, name):
    dev, fn = devices("threads", 3), getattr(fft, name)
    cases = [(2, None, None), (3, 1, None), (60, None, "ortho"), (97, None, "forward")]
    for length, n, norm in [*cases, (40, 202, None), (500, 77, "backward")]:
        whole = VECTOR[:length] + (0 if name in ("rfft", "ihfft") else 1j * VECTOR[-length:])
        check(fn(pdev.shard(whole, dev), n, norm=norm), fn(whole, n, norm=norm))
