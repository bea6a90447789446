"""A stand-in for a GPU's arrays that has CuPy's gaps, and a component that holds them.

It keeps a NumPy array inside, which only its component and its own methods can reach. It refuses
what CuPy refuses. Where CuPy gives other values than NumPy, so does this, by `wrong_values.py`.
"""

import collections
import functools
import operator
import types

import numpy as np
import wrong_values
from numpy.lib.mixins import NDArrayOperatorsMixin

import parallel_device as pdev
from parallel_device._base import nests
from parallel_device._kernels import cuda
from parallel_device._kernels.kernel import Interpreter
from parallel_device._rank.accelerator import Accelerator

DTYPES = "?bBhHiIlLqQefdFD"
MISSING = """matvec frompyfunc bmat vecdot block busday_count getbufsize geterrcall polydiv
geomspace seterrcall polyint fromregex is_busday info busday_offset isnat nested_iters test
unstack asmatrix datetime_as_string polyder insert nanpercentile vecmat nanquantile spacing
geterr show_runtime datetime_data get_include seterr setbufsize
einsum_path histogram_bin_edges""".split()  # noqa: SIM905
METADATA = "shape dtype ndim size nbytes itemsize strides".split()  # noqa: SIM905
FLAGS = "c_contiguous", "f_contiguous", "fnc", "forc", "owndata"
ATTRIBUTES = "T", "mT", "real", "imag", "base"
VIEWS = "diagonal", "squeeze", "swapaxes", "transpose", "view"
METHODS = """all any argmax argmin argpartition argsort astype choose clip compress conj conjugate
cumprod cumsum dot fill flatten item max mean min nonzero partition prod ravel repeat reshape round
searchsorted sort std sum tolist trace var""".split()  # noqa: SIM905


class Watcher:
    """Hears of all work on arrays. The fake CuPy has one that knows of cards and streams."""

    def calls(self, name, args, kwargs):
        pass

    def reads(self, data, may_be_far=False):
        pass

    def writes(self, data):
        pass

    def device_of(self, data):
        return None


watcher = Watcher()


class StrictArray(NDArrayOperatorsMixin):
    def __init__(self, data):
        if data.dtype.char not in DTYPES or not data.dtype.isnative:
            raise ValueError(f"Unsupported dtype {data.dtype}")
        self._data = data
        if watcher.device_of(data) is None:
            watcher.writes(data)

    @property
    def device(self):
        return watcher.device_of(self._data)

    @property
    def flags(self):
        return types.SimpleNamespace(**{name: getattr(self._data.flags, name) for name in FLAGS})

    def get(self, stream=None, order="C"):
        return np.array(unwrap(self), order=order)

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise TypeError("Only a numpy.ndarray of the same shape and dtype can be set.")
        watcher.writes(self._data)
        self._data[...] = arr

    def copy(self, order="C"):
        """The one call that may read another card."""
        watcher.reads(self._data, may_be_far=self.flags.forc)
        return StrictArray(self._data.copy(order))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if any(_is_foreign(arg) for arg in args) or ufunc.__name__ in MISSING:
            return NotImplemented
        if method in ("reduce", "accumulate", "reduceat") and ufunc not in (np.add, np.multiply):
            raise NotImplementedError(f"`{ufunc.__name__}.{method}` is not supported yet")
        if method == "at":
            values = [xp.asarray(x).astype(args[0].dtype) for x in args[2:]]
            args = args[0], _wrapped(args[0].shape, args[1]), *values
        elif any(isinstance(arg, list) for arg in args):
            raise TypeError("Unsupported type <class 'list'>")
        return _call(wrong_values.of_ufunc(ufunc, method), *args, **kwargs)

    def __array_function__(self, fn, types, args, kwargs):
        if fn.__name__ in MISSING or not set(types) <= {StrictArray, np.ndarray}:
            return NotImplemented
        if fn in _OWN:
            return getattr(xp, fn.__name__)(*args, **kwargs)
        return _call(wrong_values.of_function(fn), *args, **kwargs)

    def __getattr__(self, name):
        if name in METADATA:
            return getattr(self._data, name)
        if name in ATTRIBUTES:
            value = getattr(self._data, name)
            return StrictArray(value) if isinstance(value, np.ndarray) else None
        if name in VIEWS:
            return functools.partial(_view, getattr(self._data, name))
        if name in METHODS:
            return functools.partial(_call, wrong_values.of_method(name), self)
        raise AttributeError(f"'StrictArray' object has no attribute {name!r}")

    def take(self, indices, axis=None):
        return _call(np.take, self, indices, axis, mode="wrap")

    def __getitem__(self, index):
        index = _with_ellipsis(_wrapped(self.shape, index))
        if any(isinstance(item, StrictArray | np.ndarray) for item in index):
            return _call(operator.getitem, self, index)
        return StrictArray(self._data[index])

    def __setitem__(self, index, value):
        index = _wrapped(self.shape, index)
        _call(wrong_values.setitem, self, index, value)
        watcher.writes(self._data)
        if any(isinstance(item, StrictArray) and item.dtype != bool for item in index):
            # A GPU may keep any of several writes to one element. This keeps the first.
            places = xp.arange(self.size).reshape(self.shape)[index]._data
            values = np.empty(places.shape, self.dtype)
            values[...] = nests.map_leaves(unwrap, value)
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


def unwrap(leaf):
    if isinstance(leaf, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(leaf, StrictArray):
        return leaf
    watcher.reads(leaf._data)
    return leaf._data


def _wrap(leaf):
    return StrictArray(np.asarray(leaf)) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _view(method, /, *args, **kwargs):
    return StrictArray(method(*args, **kwargs))


def _named(name, fn, /, *args, **kwargs):
    watcher.calls(name, args, kwargs)
    return _call(wrong_values.of_function(fn), *args, **kwargs)


def _call(fn, /, *args, **kwargs):
    for keyword in {"where", "initial"} & kwargs.keys():
        raise TypeError(f"Got an unexpected keyword argument {keyword!r}")
    if kwargs.get("order", "C") is None:
        raise TypeError("object of type 'NoneType' has no len()")
    args, kwargs = nests.map_leaves(unwrap, (args, kwargs))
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
    fft = types.SimpleNamespace(
        **{
            name: functools.partial(_named, f"fft.{name}", getattr(np.fft, name))
            for name in np.fft.__all__
        }
    )

    def from_dlpack(self, array):
        """A test's array says that it is on a GPU, and holds one of these."""
        return array.held

    def may_share_memory(self, a, b):
        return np.may_share_memory(a._data, b._data)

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
        return functools.partial(_named, name, value) if is_function else value


xp = _Module()
_OWN = np.take, np.take_along_axis, np.asarray


class StrictComponent(Accelerator):
    """It counts what comes to the host, so that tests can tell what ran where."""

    xp = xp

    def __init__(self):
        self.fallbacks = collections.Counter()
        self.downloaded_bytes = 0
        self.launches = None  # If it is a list: each kernel, its reduction, inputs and results.

    def upload(self, array):
        return StrictArray(np.array(array, order="K"))

    def download(self, block):
        self.downloaded_bytes += block.nbytes
        return block.get(order="K")

    def transfer(self, source, target):
        target[...] = source.block

    def can_launch(self, kernel, reduction=None):
        return cuda.can_render(kernel, reduction)

    def launch(self, kernel, inputs, outs):
        inputs = _copies(kernel, inputs)
        Interpreter(kernel, set()).run(inputs, list(map(unwrap, outs)))
        if self.launches is not None:
            self.launches.append((kernel, None, inputs, [out.get() for out in outs]))

    def launch_reduction(self, kernel, inputs, ufunc, axes):
        inputs = _copies(kernel, inputs)
        [shape] = {x.shape for x in inputs if x.ndim}
        values = np.empty(shape, kernel.code[kernel.results[0]].dtype)
        Interpreter(kernel, set()).run(inputs, [values])
        with np.errstate(all="ignore"):
            total = ufunc.reduce(values, axes, values.dtype, keepdims=True)
        if self.launches is not None:
            self.launches.append((kernel, (ufunc, axes), inputs, [total.copy()]))
        return StrictArray(total)

    def note_fallback(self, name, nbytes):
        self.fallbacks[name] += 1
        super().note_fallback(name, nbytes)


def _copies(kernel, inputs):
    """CuPy's launchers cast nothing."""
    assert [x.dtype for x in inputs] == [kernel.code[place].dtype for place in kernel.inputs]
    return [unwrap(x).copy() for x in inputs]


def strict_device(ranks, **options):
    """A device on threads whose blocks are all `StrictArray`s."""
    return pdev.ParallelDevice([StrictComponent() for _ in range(ranks)], **options)


def components_of(dev):
    return [worker.component for worker in dev._engine.backend.workers()]
