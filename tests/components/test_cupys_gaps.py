"""The stand-in and the fake are like CuPy, and an adapter hides where that is unlike NumPy."""

import inspect
import operator
import re
import warnings

import gpus
import numpy as np
import pytest
import strict
from strict import StrictComponent, xp

import parallel_device as pdev
from parallel_device._rank.adapter import adapted
from parallel_device._rank.gpu import GpuComponent
from parallel_device._rank.ways import moving

TINY = np.array([0, 1e-40, 2e-40, 1], "f4")
NANS = np.array([1, np.nan, 0.5, np.nan])


def assigned(x, index, value):
    x[index] = value
    return x


def added_at(x, index, values):
    np.add.at(x, index, values)
    return x


# Each is a call and its arrays.
WRONG_IN_CUPY = {
    "tiny product": (lambda x: x * 2, TINY),
    "tiny cast": (lambda x: x.astype(float) > 0, TINY),
    "tiny nonzero": (np.flatnonzero, TINY),
    "tiny search": (lambda x: np.searchsorted(x, x), TINY),
    "tiny scan": (np.cumsum, TINY),
    "tiny unique": (np.unique, TINY),
    "floor_divide": (lambda x: x // 0.1, np.ones(2)),
    "cast below zero": (lambda x: x.astype("u1"), np.array([-1.0])),
    "first NaN": (np.argmax, NANS),
    "NaN in a histogram": (lambda x, edges: np.histogram(x, edges)[0], NANS, np.arange(3.0)),
    "single weights": (lambda x: np.histogram(x, 2, weights=x)[0], np.arange(3, dtype="f4")),
    "negative zero": (lambda x: np.signbit(assigned(x, slice(1), -0.0)), np.ones(2)),
    "overlap": (lambda x: assigned(x, slice(1, None), x[:-1]), np.arange(4)),
    "two writes": (assigned, np.zeros(2), np.array([1, 1]), np.array([5.0, 6])),
    "cast at": (added_at, np.array([5]), np.array([0]), np.array([-0.5])),
    "irfft": (np.fft.irfft, np.array([1j, 2, 3 + 1j])),
    "singular": (np.linalg.solve, np.ones((2, 2)), np.ones(2)),
    "out of range": (lambda x, i: x[i], np.arange(3), np.array([3])),
}
# Between them, these and those call all that adapters use of the library.
OTHERS = {
    "products": (
        lambda x: np.einsum("ij,jk", np.dot(x, x.T), np.tensordot(x @ x.T, x, 1)),
        np.eye(2, 3),
    ),
    "transforms": (
        lambda x: np.fft.ifft(np.fft.fft(np.fft.rfft(x, 4, 0), norm="ortho")),
        np.eye(3),
    ),
    "order": (lambda x: np.stack([np.sort(x), x[np.argsort(x, stable=True)]]), NANS),
    "counts": (lambda x: np.cumprod(np.bincount(x, x, 4) + 1), np.array([2, 1, 2], "i1")),
    "joined": (lambda x, y: np.pad(np.concatenate([x, y]), (1, 2)), TINY, NANS),
    "moved": (
        lambda x: np.triu(np.roll(np.tile(np.flip(x), (2, 1)), 1, 0)).repeat(2, 1),
        np.eye(2, 3),
    ),
    "taken": (
        lambda x, i: np.take_along_axis(x.take(i, 1), i[None], 0),
        np.eye(2, 3),
        np.array([1, -2]),
    ),
    "spread": (
        lambda x: x.std(0) + x.mean() + np.clip(x, 1, 2.5).round(1),
        np.eye(2, 3, dtype="i2"),
    ),
    "close": (
        lambda x, y: np.isclose(x[:, None], np.nan_to_num(y), equal_nan=True),
        NANS,
        NANS + 1e-7,
    ),
    "median": (lambda x: np.median(x, 1) + np.angle(x + 1j)[:, 0], np.stack([NANS, TINY])),
    "distinct": (lambda x: np.concatenate(np.unique(x, True, True, True)), NANS),
    "members": (lambda x, y: np.isin(x, y) + np.digitize(x, y, right=True), NANS, TINY),
    "reshaped": (lambda x: np.reshape(x, -1).view(np.ndarray), np.eye(2, 3)),
    "one axis": (lambda x: np.broadcast_to(np.cumsum(x, 0), np.array([2, 3])), np.arange(3)),
    "added at": (added_at, np.zeros(2), np.array([1, 1]), np.array([1, 2])),
    "squared mask": (lambda x: x**2, np.array([True, False])),
}


def outcome(call, arrays, to_host=np.asarray):
    try:
        result = to_host(call(*arrays))
    except (IndexError, np.linalg.LinAlgError) as error:
        return type(error)
    return (
        result.dtype,
        result.shape,
        repr((result if result.itemsize < 8 else result.round(12) + 0).tolist()),
    )


@pytest.mark.parametrize("name", WRONG_IN_CUPY)
def test_the_stand_in_gives_wrong_values(name):
    call, *arrays = WRONG_IN_CUPY[name]
    wanted = outcome(call, map(np.copy, arrays))
    assert outcome(call, map(xp.asarray, arrays), strict.StrictArray.get) != wanted


@pytest.mark.parametrize("kind", ["stand-in", pytest.param("card", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", WRONG_IN_CUPY | OTHERS)
def test_an_adapter_gives_numpys_values(name, kind):
    call, *arrays = (WRONG_IN_CUPY | OTHERS)[name]
    on = StrictComponent() if kind == "stand-in" else gpus.real_cupy() and GpuComponent(0, "GPU:0")
    assert outcome(call, [adapted(on, x) for x in arrays]) == outcome(call, map(np.copy, arrays))
    if kind == "stand-in":
        assert bool(on.fallbacks) == (name in ("two writes", "cast at", "singular", "out of range"))


@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: np.cumsum(x, 0, None, out),
        lambda x, out: x.clip(1, 2, out),
        lambda x, out: np.dot(x, x, out),
        lambda x, out: np.nan_to_num(out, copy=False),
    ],
)
def test_what_numpy_writes_on_the_host_reaches_the_card(write):
    arrays, on = [np.eye(2) * 3, np.full((2, 2), np.nan)], StrictComponent()
    x, out = (adapted(on, array) for array in arrays)
    assert write(x, out) is out
    np.testing.assert_array_equal(np.asarray(out), write(*arrays))


def test_a_negative_length_never_reaches_the_library(monkeypatch):
    x, called = adapted(StrictComponent(), np.ones(3)), []
    monkeypatch.setattr(strict.watcher, "calls", lambda name, *rest: called.append(name))
    with pytest.raises(ValueError, match="negative"):
        np.broadcast_to(x, (-1, 3))
    assert not called


def test_an_error_that_must_raise_is_found_on_the_host():
    with (
        strict.strict_device(2) as dev,
        np.errstate(divide="raise"),
        pytest.raises(FloatingPointError),
    ):
        1 / pdev.shard(np.arange(4.0), dev)


@pytest.fixture
def cupy():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("cupy")


@pytest.mark.slow
def test_the_stand_in_has_cupys_names(cupy):
    functions = {
        name for name in np.__all__ if callable(x := getattr(np, name)) and not isinstance(x, type)
    }
    assert {name for name in functions if not hasattr(cupy, name)} == functions & {*strict.MISSING}
    assert set(strict.FLAGS) <= set(dir(cupy._core.flags.Flags))
    own = {name for name in vars(strict.StrictArray) if not name.startswith("_")}
    own |= {*strict.METADATA, *strict.ATTRIBUTES, *strict.VIEWS, *strict.METHODS}
    assert own <= set(dir(cupy.ndarray)) and not hasattr(cupy.ndarray, "setflags")


def parameters_of(function):
    """Cython puts a signature only in the docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        text = re.search(r"\((.*?)\)( ->.*)?$", function.__doc__.splitlines()[0])[1]
        return [item.partition("=")[0].split()[-1].lstrip("*") for item in text.split(", ")]


@pytest.mark.slow
def test_cupy_takes_the_arguments_that_adapters_give(cupy, monkeypatch):
    called = set()

    def bind(name, args, kwargs):
        called.add(name)
        inspect.signature(operator.attrgetter(name)(cupy)).bind(*args, **kwargs)

    monkeypatch.setattr(strict.watcher, "calls", bind)
    for call, *arrays in (WRONG_IN_CUPY | OTHERS).values():
        on = StrictComponent()
        outcome(call, [adapted(on, x) for x in arrays])
    assert {"einsum", "fft.irfft", "histogram", "bincount", "searchsorted", "sort"} < called
    for name in moving.FUNCTIONS:
        theirs, numpys = (parameters_of(getattr(module, name)) for module in (cupy, np))
        assert [own.replace("newshape", "shape") for own in theirs[1:]] == numpys[1 : len(theirs)]


@pytest.mark.slow
def test_the_fake_has_cupys_names_and_signatures(cupy, monkeypatch):
    fake = gpus.use_fake_cupy(monkeypatch)
    paths = """cuda.Device.__enter__ cuda.Device.synchronize cuda.Stream.__init__
    cuda.Stream.__enter__ cuda.Stream.synchronize cuda.memory.OutOfMemoryError from_dlpack
    cuda.runtime.getDeviceCount get_default_memory_pool may_share_memory
    ndarray.get ndarray.set ndarray.copy""".split()  # noqa: SIM905
    for path in paths:
        ours, theirs = (operator.attrgetter(path)(module) for module in (fake, cupy))
        if inspect.isfunction(ours) and len(own := parameters_of(ours)) > 1:
            assert own == parameters_of(theirs)[: len(own)], path
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert "cudaErrorNoDevice" in str(cupy.cuda.runtime.CUDARuntimeError(100))
