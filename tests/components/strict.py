"""A stand-in for a GPU's arrays that has CuPy's gaps, and a component that holds them.

It keeps a NumPy array inside, which only its component and its own methods can reach.
"""

import collections
import functools
import operator

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

import parallel_device as pdev
from parallel_device._base import nests
from parallel_device._kernels.running import run_kernel
from parallel_device._rank.accelerator import Accelerator

DTYPES = "?bBhHiIlLqQefdFD"
MISSING = """insert block vecdot matvec vecmat unique_all unique_counts unique_inverse unique_values
cumulative_sum cumulative_prod nanpercentile nanquantile matrix_transpose unstack geomspace eig
eigvals spacing""".split()  # noqa: SIM905
METADATA = "shape dtype ndim size nbytes itemsize strides flags".split()  # noqa: SIM905
ATTRIBUTES = "T", "mT", "real", "imag", "base"
METHODS = """all any argmax argmin argpartition argsort astype choose clip compress conj conjugate
copy cumprod cumsum diagonal dot fill flatten item max mean min nonzero partition prod ravel repeat
reshape round searchsorted sort squeeze std sum swapaxes tolist trace transpose var
view""".split()  # noqa: SIM905


class StrictArray(NDArrayOperatorsMixin):
    def __init__(self, data):
        if data.dtype.char not in DTYPES or not data.dtype.isnative:
            raise ValueError(f"Unsupported dtype {data.dtype}")
        self._data = data

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if any(_is_foreign(arg) for arg in args) or ufunc.__name__ in MISSING:
            return NotImplemented
        if method in ("reduce", "accumulate", "reduceat") and ufunc not in (np.add, np.multiply):
            raise NotImplementedError(f"`{ufunc.__name__}.{method}` is not supported yet")
        if method == "at":
            args = args[0], _wrapped(args[0].shape, args[1]), *args[2:]
        elif any(isinstance(arg, list) for arg in args):
            raise TypeError("Unsupported type <class 'list'>")
        return _call(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, fn, types, args, kwargs):
        if fn.__name__ in MISSING or not set(types) <= {StrictArray, np.ndarray}:
            return NotImplemented
        return (
            getattr(xp, fn.__name__)(*args, **kwargs) if fn in _OWN else _call(fn, *args, **kwargs)
        )

    def __getattr__(self, name):
        if name in METADATA:
            return getattr(self._data, name)
        if name in ATTRIBUTES:
            value = getattr(self._data, name)
            return StrictArray(value) if isinstance(value, np.ndarray) else None
        if name in METHODS:
            return functools.partial(_call, getattr(self._data, name))
        raise AttributeError(f"'StrictArray' object has no attribute {name!r}")

    def take(self, indices, axis=None):
        return _call(np.take, self, indices, axis, mode="wrap")

    def __getitem__(self, index):
        return _call(operator.getitem, self, _with_ellipsis(_wrapped(self.shape, index)))

    def __setitem__(self, index, value):
        index = _wrapped(self.shape, index)
        _call(operator.setitem, self, index, value)
        if any(isinstance(item, StrictArray) and item.dtype != bool for item in index):
            # A GPU may keep any of several writes to one element. This keeps the first.
            places = xp.arange(self.size).reshape(self.shape)[index]._data
            values = np.empty(places.shape, self.dtype)
            values[...] = nests.map_leaves(_unwrap, value)
            self._data.flat[places.ravel()[::-1]] = values.ravel()[::-1]

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(self._data)

    def __int__(self):
        return int(self._data)

    def __float__(self):
        return float(self._data)

    def __complex__(self):
        return complex(self._data)

    def __repr__(self):
        return f"StrictArray({self._data!r})"


def _is_foreign(value):
    return hasattr(value, "__array_ufunc__") and not isinstance(value, StrictArray | np.ndarray)


def _unwrap(leaf):
    if isinstance(leaf, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return leaf._data if isinstance(leaf, StrictArray) else leaf


def _wrap(leaf):
    return StrictArray(np.asarray(leaf)) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _call(fn, /, *args, **kwargs):
    for keyword in {"where", "initial"} & kwargs.keys():
        raise TypeError(f"Got an unexpected keyword argument {keyword!r}")
    args, kwargs = nests.map_leaves(_unwrap, (args, kwargs))
    return nests.map_leaves(_wrap, fn(*args, **kwargs))


def _with_ellipsis(items):
    """One element is then a 0-d view, and not a scalar."""
    return items if any(item is ... for item in items) else (*items, ...)


def _wrapped(shape, index):
    """The index, with the values of its integer arrays wrapped around into range."""
    items = list(index) if isinstance(index, tuple) else [index]
    widths = [
        item.ndim
        if isinstance(item, StrictArray) and item.dtype == bool
        else int(not (item is None or item is ... or isinstance(item, bool)))
        for item in items
    ]
    axis = 0
    for place, (item, width) in enumerate(zip(list(items), widths, strict=True)):
        if isinstance(item, StrictArray) and item.dtype.kind in "iu" and axis < len(shape):
            items[place] = item.astype(np.intp) % max(shape[axis], 1)
        axis += len(shape) - sum(widths) if item is ... else width
    return tuple(items)


class _Module:
    """What `cupy` is to its arrays."""

    ndarray = StrictArray

    def array(self, value, dtype=None):
        return StrictArray(
            np.array(value._data if isinstance(value, StrictArray) else value, dtype)
        )

    def asarray(self, value, dtype=None):
        is_ready = isinstance(value, StrictArray) and dtype in (None, value.dtype)
        return value if is_ready else self.array(value, dtype)

    def take(self, a, indices, axis=None):
        return _call(np.take, a, indices, axis, mode="wrap")

    def take_along_axis(self, arr, indices, axis):
        if indices.dtype.kind in "iu":
            indices = indices.astype(np.intp) % max(
                arr.size if axis is None else arr.shape[axis], 1
            )
        return _call(np.take_along_axis, arr, indices, axis)

    def __getattr__(self, name):
        if name in MISSING:
            raise AttributeError(f"The module has no attribute {name!r}")
        value = getattr(np, name)
        is_function = callable(value) and not isinstance(value, type | np.ufunc)
        return functools.partial(_call, value) if is_function else value


xp = _Module()
_OWN = np.take, np.take_along_axis


class StrictComponent(Accelerator):
    """It counts what comes to the host, so that tests can tell what ran where."""

    xp = xp

    def __init__(self):
        self.fallbacks = collections.Counter()
        self.downloaded_bytes = 0

    def upload(self, array):
        return StrictArray(np.array(array, order="K"))

    def download(self, block):
        self.downloaded_bytes += block.nbytes
        return block._data.copy(order="K")

    def launch(self, kernel, inputs, outs, in_place):
        inputs, outs = list(map(_unwrap, inputs)), list(map(_unwrap, outs))
        return run_kernel(kernel, inputs, outs, in_place=in_place)

    def note_fallback(self, name):
        self.fallbacks[name] += 1


def strict_device(ranks, **options):
    """A device on threads whose blocks are all `StrictArray`s."""
    return pdev.ParallelDevice([StrictComponent() for _ in range(ranks)], **options)


def components_of(dev):
    return [worker.component for worker in dev._engine.backend.workers()]
