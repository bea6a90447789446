"""`parallel_device.numpy` beside NumPy: results, arguments afterwards, errors and warnings."""

import ast
import copy
import importlib
import pickle
import re
import warnings
from contextlib import nullcontext

import numpy
import pytest

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device._sharding.fusion import recording
from parallel_device.errors import GatherWarning

RNG = numpy.random.default_rng(0)
ARRAYS = {
    "v": RNG.normal(size=30),
    "w": RNG.random(30),
    "t": numpy.array([3.0, 1, 2]),
    "i": RNG.integers(0, 5, 30),
    "m": RNG.random(30) < 0.5,
    "u": RNG.integers(0, 255, 240, "u1"),
    "z": RNG.normal(size=30) + 1j * RNG.normal(size=30),
    "A": RNG.normal(size=(7, 5)),
    "S": RNG.normal(size=(6, 6)) + 3 * numpy.eye(6),
    "T": RNG.normal(size=(4, 3, 5)),
    "s": numpy.array(["ab", "c", "Def", "gh i"] * 7),
    "d": numpy.arange(30).astype("M8[D]"),
    "q": numpy.array([(k % 4, k / 2) for k in range(30)], [("a", "i4"), ("b", "f8")]),
    "o": numpy.array([1, 2.5, 3] * 10, object),
    "n": numpy.array(2.5),
    "e": numpy.zeros((0, 3)),
}
# The value of a line is that of its last statement.
LINES = """
np.arange(1, 10, 0.3), np.arange(100, 0, -3, dtype="u1"), np.linspace(t, t * 2, 40, axis=1)
np.mgrid[0:5, 0:1:7j], np.ogrid[-1:1:9j, 0:8], np.meshgrid(v, t, i, sparse=True)
np.indices((4, 9)), np.linspace(v, 2, 3, False, True), np.linspace(i, [[1], [9]], 4, dtype=int)
np.fromfunction(lambda a, b: a * b % 3, (7, 9), dtype=int), np.eye(7, 5, -2, order="F").strides
np.r_[0:5, v, 1, 1:2:4j], np.r_[u, 1], np.r_[u, [1]], np.r_["0,2", v, w], np.r_[n, v], np.r_[s, s]
np.c_[v, w], np.c_[T, T], np.c_[A, np.ones(7)], np.c_[1, 2], np.ix_(i, m, [])
np.zeros_like(a=A), np.full_like(i, 2.7), np.full_like(s, None), np.full((6, 5), A[0])
np.tril_indices(9, -1, 7), np.triu_indices(9, 2), np.triu_indices_from(A, 1), np.tril_indices(0)
np.fft.fftfreq(31, 0.1), np.fft.fftfreq(30), np.fft.rfftfreq(61)
np.tile(t, (9, 9)), np.repeat(t, 30), np.kron(t, A[:2]), np.diag(v[:9], 1), np.vander(t, 12)
A[:, :1] @ A[:1], np.dot(A[:, :2], A[:2]), A[:3][i[:20] % 3], np.tile(o[:2], 90)
np.mean([v, w], 0), np.transpose([v, w]), np.copy([v, w]), np.maximum.reduce((v, w)), np.add([v], 1)
np.concatenate([v.astype("f4"), 1.5], axis=None), np.concatenate([u, 1], axis=None)
np.linalg.norm(A, 2), np.linalg.norm(A, -2, keepdims=True), np.linalg.norm(T, "nuc", (2, 0))
np.allclose(v, w), np.array_equal(v, v), np.vecdot(v, w), np.i0(v), np.sort_complex(i)
np.trim_zeros(np.pad(v, 3), "b"), np.trim_zeros(np.pad(A, 2)), np.trim_zeros(v * 0)
np.trim_zeros(v)[:] = 0; np.real_if_close(w)[:] = 0; np.require(A, float, "C")[:] = 0
np.einsum("ii->i", S)[:] = 0; np.einsum("ij->ji", A)[0] = 0
np.split(v, 3)[0][:] = 0; np.rot90(A)[0] = 1; np.moveaxis(T, 0, 2)[0] = 3
np.add(v, w, out=v, where=m), np.clip(v, 0, 1, out=w, where=m), np.matmul(S, S, out=S)
np.modf(v, w), np.divmod(v, 2, out=(None, v)), np.sum(A, out=n), z.conj(z)
np.copyto(v, w, where=m); np.put(A.T, i, v); np.place(w, m, [1, 2]); np.fill_diagonal(S, [1, 2])
np.add.at(v, i, w); np.putmask(i, m, [1, 2, 3]); A.sort(0); q.sort(order="b"); w.fill(2)
x = np.zeros(300); np.put(x, u[:9], v); x.put(i.astype("i1") - 2, w, "wrap"); x
np.put(v, [-5, 99], [1, 2], "clip"); np.put(w, [-5, 99], [1, 2], 0); np.put(z, [-5, 99], [1, 2], 1)
x = v[:12]; x.resize(3, 4); x[0] = 5; y = w[:9]; w.resize(5, 6); w[0] = 1; x, y
x = A.T; x.resize(7, 5); x[0] = 1; v.flags.writeable = 0; v.resize(9, refcheck=0); v.flags.writeable
h = numpy.ones(30); h += v; h[m] = v[m]; np.add.at(h, i, v); h
v.resize(40, refcheck=False); w.resize(); x = np.asfortranarray(A); x.resize(3, 3, refcheck=0); x
A.flat[::6] = [1, 2]; A.flat[-1], A.flat[2:9], A.flat[A.ravel() > 0], np.sum(A.flat), A.flat > 0
f = A.T.flat; next(f), next(f), f.index, f.coords, list(f), np.array(A.flat)
A.shape = 5, -1; A[0] = 1; v.dtype = np.int64; z.imag = w
v.flags.writeable = False; x = v[1:]; v.flags.writeable = x.flags.writeable = True; x[0] = 1
[2 * x for x in np.nditer(A)]
np.asmatrix(S) * S, S * np.asmatrix(S)
s == "c", s + s, np.strings.str_len(s), np.unique(s, return_counts=True), "c" in s
d[1:3] = np.datetime64("NaT"); d + 1, np.diff(d), np.sort(d), d.astype("M8[M]")
q["a"] += 1; q[3] = 1, 2; q[q["a"] > 1], q[2]["b"]
o[0] = v; found = o[0] is v; o[0] = 1; found, o * v
n += 1; n[()], n[...], n[None], f"{n:.1f}", repr(n), repr(e), e.sum(0)
x = np.arange(5000.0).reshape(50, 100); repr(x), str(x.T), f"{x > 3}"
pickle.loads(pickle.dumps(A.T)).strides, copy.copy(A), copy.deepcopy([A, A[0]])
np.testing.assert_equal(A, A); np.testing.assert_almost_equal(v, v)
v / 0
np.mean(e)
z.astype(float)
v[::2].resize(3)
x = A.T; x.shape = 35
i += v
v[[0, 30]] = 1
v[m] = t
u[:] = 300
A[:3][i[:20] + 9]
np.dot(A[:, :2], A[:3])
np.linalg.inv(S * 0)
""".strip().splitlines()
# Each makes or reads 16 MiB.
LARGE_LINES = """
np.tile(np.arange(8.0), (512, 512))
np.repeat(np.arange(2.0), 2**20)
np.diag(np.arange(1500.0))
np.ones((2048, 1)) @ np.ones((1, 1024))
np.ones((8, 32))[np.zeros(2**16, int)]
np.vander(np.ones(2**16), 32)
np.fft.rfftfreq(2**22)
np.r_[v, 0, 1:3]
np.mean([v, v], 0)
np.sum(v.flat)
np.linspace(v, 2, 2)
np.trim_zeros(v)
np.real_if_close(v)
np.require(v, "f4")
np.linalg.norm(v.reshape(-1, 2), 2)
""".strip().splitlines()


@pytest.fixture(scope="module")
def three():
    with pdev.ParallelDevice(3) as dev:
        yield dev


def outcome(line, np):
    *statements, last = line.split("; ")
    arrays = {name: np.array(ARRAYS[name]) for name in ARRAYS if name in re.findall(r"\w+", line)}
    names = {"np": np, "numpy": numpy, "pickle": pickle, "copy": copy, **arrays}
    is_expression = isinstance(ast.parse(last).body[0], ast.Expr)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            exec("; ".join([*statements, f"result = {last}" if is_expression else last]), names)
        except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
            names["result"] = error
        values = gathered([names.get("result"), *arrays.values()])
    return values, {warning.category for warning in caught}


def gathered(x):
    if isinstance(x, list | tuple):
        return list(map(gathered, x))
    return x.numpy() if isinstance(x, pnp.ndarray) and hasattr(x, "numpy") else x


def assert_alike(ours, theirs):
    if isinstance(theirs, Exception):
        assert isinstance(ours, type(theirs))
        return
    assert type(ours) is type(theirs), ours
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif hasattr(theirs, "dtype") and theirs.dtype.kind in "fc":
        numpy.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)
    else:
        numpy.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("line", LINES)
def test_a_line_does_what_it_does_with_numpy(three, line):
    theirs, their_warnings = outcome(line, numpy)
    for least in 0, 200, 2**22, None:
        with nullcontext() if least is None else pdev.default_device(three, min_shard_bytes=least):
            ours, our_warnings = outcome(line, pnp)
        assert_alike(ours, theirs)
        assert our_warnings == their_warnings


@pytest.mark.parametrize("line", LARGE_LINES)
def test_a_large_array_never_passes_through_the_driver(three, line, monkeypatch):
    def place(tape, array, place=recording.place):
        assert array.nbytes < 2**22
        return place(tape, array)

    monkeypatch.setattr(recording, "place", place)
    with (
        pdev.default_device(three),
        warnings.catch_warnings(action="error", category=GatherWarning),
    ):
        pdev.block_until_ready(eval(line, {"np": pnp, "v": pnp.ones(2**21)}))


def test_a_gather_names_the_function_the_size_and_the_line(three):
    message = r"packbits at test_namespace.py:\d+ gathered a split array of 16"
    with pdev.default_device(three), pytest.warns(GatherWarning, match=message):
        pnp.packbits(pnp.ones(2**24, bool))


def test_a_write_to_a_record_of_a_split_array_is_refused_and_not_lost(three):
    with (
        pdev.default_device(three, min_shard_bytes=0),
        pytest.raises(ValueError, match="read-only"),
    ):
        pnp.array(ARRAYS["q"])[2]["b"] = 9


@pytest.mark.parametrize("suffix", ["", ".linalg", ".fft", ".random"])
def test_every_public_name_is_there(suffix):
    names = {}
    exec(f"from parallel_device.numpy{suffix} import *", names)
    assert set(importlib.import_module(f"numpy{suffix}").__all__) <= set(names)
