"""Large calls that run on all cores give NumPy's values, layouts, warnings and errors."""

import math
import threading
import warnings

import numpy
import pytest
import threadpoolctl

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device._kernels import borrowing
from parallel_device._kernels.threads import pool


def cases(text):
    """Each line has one or more, with bars between them."""
    return [case for line in text.strip().splitlines() for case in line.split(" | ")]


PARALLEL = cases("""
np.fft.fft2(cube, axes=None) | np.histogram(a, 9, weights=ints / 4) | a.reshape(-1, 9).sum(1)
np.sum(a.reshape(-1, 15).astype('f4'), -1) | holes.reshape(-1, 3).max(1)
(-0.0 * a.reshape(-1, 2)).sum(1) | np.extract(a > 0.3, a) | np.place(a, a > 0.5, v), a | a[a > 0.3]
a[ints < 50] | np.histogram(ints / 7, 98) | np.histogram(a, 3, (-1, 2))
np.histogram(ints * 0.1, 49) | np.arange(600_000.0)[ints - 50] | np.copy(a) | np.array(a[::2, 1:])
a.copy() | np.array([a, a]) | ints.copy() | np.concatenate([a, a[:1], a])
np.concatenate((a, a[:, :1]), -1) | np.stack([a, a], 2) | np.vstack([v, v]) | np.hstack((v, v[1:]))
np.hstack([a, a]) | np.pad(a, 1) | np.pad(cube, ((0, 1), (2, 0), (0, 0))) | np.sort(v)
np.sort(holes.ravel()) | np.sort(a, 0) | np.argsort(ints, kind='stable') | a.argsort(axis=0)
np.cumsum(ints, 1) | a.cumsum(0) | np.cumprod(cube, axis=1) | holes.argmax(1) | np.argmin(cube, 0)
np.median(holes, 1) | np.fft.fft(a) | np.fft.irfft(a, 9, 0) | np.fft.fft2(a)
np.fft.rfftn(cube, norm='ortho') | np.fft.irfftn(cube) | np.fft.ifft2(cube, axes=(2, 0))
np.interp(a, v[:9].cumsum(), v[:9]) | np.searchsorted(np.arange(9) / 9, a, 'right')
np.take(v, ints) | np.take(a[:99, :2].copy(), ints, 0) | np.histogram(a, 50)
np.histogram(v, 7, (0.2, 0.3)) | rng.random((900, 700)), rng.random()
rng.integers(9, dtype='i4'), rng.uniform(-1, 3, 600_001), rng.integers(2**31, dtype='i4')
""")
FUSED = cases("""
np.roll(a, 1, 0) | np.roll(v, -7) | np.roll(a.T, (3, -1), (0, 1)) | np.roll(a, shift=0, axis=1)
np.roll(a, 1, 0) + np.roll(a, -1, axis=1) - 2 * a[0] | np.roll(np.roll(a * 2, 1, 1), 5, 0)
(np.roll(a, 1, 0) + a[None]) | np.roll(a, 1, 0).max(1) + 1 | 1 / np.roll(ints, 1, 1)
""")
FUSED += [" + ".join(f"np.roll(cube, ({n}, {n}, {n}), (0, 1, 2))" for n in range(1, 6))]
NUMPYS = cases("""
np.extract(v > 2, v) | a[a.T > 0.5] | np.arange(600_000.0)[ints * 10**4] | (2 * a) @ v
np.cumsum(ints, 0, object) | np.cumsum(a + 1j, 0, float) | np.fft.rfftn(a, axes=(1, 1))
np.fft.fft(a.reshape(1, -1).T[::2], n=4) | np.extract(ints, a) | np.place(a, a > 0.1, v), a
np.place(v, v > 0.5, v[::-1]), v | np.copy(a.T) | a.T.copy() | np.concatenate([a, ints])
np.concatenate([a.T, a.T]) | np.concatenate([a, v]) | np.concatenate([a, a], 5)
np.concatenate([a, a], None) | np.stack([a, a[1:]]) | np.pad(a, -1) | np.pad(a, 1, 'edge')
np.pad(a.T, 1) | np.pad(v, 0.5) | np.cumprod(a * 1e9, 1) | np.cumsum(a) | np.sort(a, None)
np.sort(a.T) | np.take(v, ints + 10**6) | np.histogram(holes) | np.roll(a, 1) | np.roll(a, 1, 2)
np.roll(a[::-1], 1, 0) | np.roll(a, 1.5, 0) | rng.uniform(1, 0, 10**6) | rng.random((-1000, -1000))
rng.random(10**6, 'f4') | np.fft.fft(a, 0)
""")
STATEMENTS = cases("""
m = a > 0.5; a[m] = holes[m] | m = a > 0.5; a[m] = v | m = a > 0.5; ints[m] = 9 * a[m]
m = a > 0.5; a[m] = a.ravel()[: m.sum()] | a[a > 0.5] = 2 | a[1:][ints[1:] == 3] = half
ints[ints > 5] = 2.5 | ints[a < 0.1] = 2**70 | a[a.T > 0.5] = 1 | cube[cube[0] > 0.5] = 1
holes[~(holes > 0.5)] = np.nan | a.T[a.T < 0.2] = True | a[:] = np.roll(a, 1, 1)
a += np.roll(a, 1, 0) | cube[:, :, 1:] = np.roll(cube[:, :, 1:], 3, 0) | np.copyto(a, holes)
np.copyto(a[1:], a[:-1]) | np.copyto(a, a[0]) | np.copyto(a, a.T)
""")


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(pool, "size", 3)
    monkeypatch.setattr(pool, "cores", 3)


def names_for(module):
    rng = numpy.random.default_rng(0)
    a = rng.random((601, 900))
    arrays = {"a": a, "v": rng.random(400_003), "cube": rng.random((70, 61, 80))}
    arrays |= {"ints": rng.integers(99, size=a.shape), "holes": numpy.where(a < 1e-3, np.nan, a)}
    names = {name: module.asarray(x) for name, x in arrays.items()}
    return names | {"np": module, "rng": module.random.default_rng(1), "half": numpy.float32(0.5)}


def outcome(code, names):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = eval(code, names)
        except Exception as error:
            result = repr(error)
    return result if type(result) is tuple else (result,), [str(each.message) for each in caught]


def assert_alike(ours, theirs):
    assert ours[1] == theirs[1]
    for x, y in zip(ours[0], theirs[0], strict=True):
        numpy.testing.assert_array_equal(x, y, strict=True)
        if isinstance(y, numpy.ndarray):
            assert type(x) is np.ndarray
            assert x.flags.c_contiguous == y.flags.c_contiguous
            assert x.flags.f_contiguous == y.flags.f_contiguous


@pytest.mark.parametrize("line", PARALLEL + FUSED + NUMPYS)
def test_a_call(line):
    names = names_for(np)
    with pdev.profile() as report:
        ours = outcome(line, names)
    assert_alike(ours, outcome(line, names_for(numpy)))
    ways = {way for each in report.lines for way in each.ways}
    assert line not in PARALLEL or "parallel" in ways
    assert line not in FUSED or ways & {"fused", "compiled"}


@pytest.mark.parametrize("line", STATEMENTS)
def test_a_statement(line):
    ours, theirs, code = names_for(np), names_for(numpy), compile(line, "line", "exec")
    assert_alike(outcome(code, ours), outcome(code, theirs))
    for name in "a", "ints", "cube", "holes":
        numpy.testing.assert_array_equal(ours[name], theirs[name])


@pytest.mark.parametrize(
    "line",
    ["2 * a @ a[0]", "a[:, 0] @ (a + 1)", "np.dot(a.T * 3, a[:, :1])", "np.matmul(a[:1], -a.T)"],
)
def test_a_product_with_a_vector_is_fused(line):
    with pdev.profile() as report:
        ours = eval(line, names_for(np))
    assert type(ours) is np.ndarray
    numpy.testing.assert_allclose(ours, eval(line, names_for(numpy)), rtol=1e-13, strict=True)
    assert "parallel" in {way for each in report.lines for way in each.ways}


def test_a_loop_over_elements_gets_numpys_own_indexing_back():
    x = np.arange(10.0**6)
    mask = x > 5
    assert np.ndarray.__getitem__ is not numpy.ndarray.__getitem__
    assert sum(mask[index] for index in range(1000)) == 994
    assert np.ndarray.__getitem__ is numpy.ndarray.__getitem__


def test_threads_may_fill_one_array_under_masks_of_their_own():
    labels, x, start = np.arange(10**6) % 3, np.zeros(10**6), threading.Barrier(3)

    def fill(label):
        start.wait()
        for value in range(1, 11):
            x[labels == label] = value

    threads = [threading.Thread(target=fill, args=[label]) for label in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert x.min() == 10


def test_a_pass_after_a_product_runs_on_the_threads_of_blas(compiled, monkeypatch):
    if borrowing._numpys_openblas() is None:
        pytest.skip("This NumPy has another BLAS.")
    lender, lent = borrowing._Lender(), []
    lender._spins_until = math.inf
    monkeypatch.setattr(pool, "cores", 2)
    monkeypatch.setattr(borrowing, "is_only_thread", lambda: True)
    monkeypatch.setattr(
        borrowing.blas_lender, "run", lambda *args: lent.append(lender.run(*args)) or lent[-1]
    )
    a = np.arange(10.0**6)
    with threadpoolctl.threadpool_limits(2, "blas"):
        results = [np.sqrt(a * a) + 1 for _ in range(4)]
    with threadpoolctl.threadpool_limits(1, "blas"):
        results.append(np.sqrt(a * a) + 1)
    assert lent[-2:] == [True, False]
    numpy.testing.assert_array_equal(results, [numpy.arange(10.0**6) + 1] * 5)
