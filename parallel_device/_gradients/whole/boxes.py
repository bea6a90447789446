"""What a function gets in place of one of our arrays while it is traced."""

from __future__ import annotations

import contextvars
import weakref
from typing import Any, NoReturn

import autograd.numpy as anp
import numpy as np
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.tracer import getval

import parallel_device.numpy as pnp
from parallel_device._base.arrays import Hosted
from parallel_device._functions.in_place import check_fits
from parallel_device._gradients.whole.calls import call, refuse_write
from parallel_device._gradients.whole.spaces import on_driver, relocate
from parallel_device._sharding.array import ShardedArray
from parallel_device.errors import UnimplementedError
from parallel_device.numpy._placing import OURS, SplitBase

innermost = contextvars.ContextVar("innermost", default=-1)  # The level of this thread's trace.
_views: weakref.WeakValueDictionary[int, TracedArray] = weakref.WeakValueDictionary()


def _method(fn: Any) -> Any:
    return lambda self, /, *args, **kwargs: call(fn, (self, *args), kwargs)


def _in_place(ufunc: np.ufunc) -> Any:
    return lambda self, other: self._update(ufunc, other)


def _write(self: TracedArray, *args: Any, **kwargs: Any) -> NoReturn:
    refuse_write()


class TracedArray(ArrayBox):  # type: ignore[misc]
    def __init__(self, value: Any, trace: int, node: Any) -> None:
        super().__init__(value, trace, node)
        if getattr(getval(value), "base", None) is not None:
            _views[id(self)] = self

    shape = property(lambda self: getval(self).shape)
    ndim = property(lambda self: getval(self).ndim)
    size = property(lambda self: getval(self).size)
    dtype = property(lambda self: getval(self).dtype)
    nbytes = property(lambda self: getval(self).nbytes)
    spec = property(lambda self: getval(self).spec)
    device = property(lambda self: getval(self).device)
    mT, real, imag = (property(_method(fn)) for fn in (np.matrix_transpose, np.real, np.imag))

    clip, copy, dot, take, conj = map(_method, [np.clip, np.copy, np.dot, np.take, np.conj])
    __pos__ = _method(np.positive)
    __iadd__, __isub__, __imul__ = map(_in_place, [np.add, np.subtract, np.multiply])
    __itruediv__, __ipow__, __imod__ = map(_in_place, [np.divide, np.power, np.remainder])
    __imatmul__ = _in_place(np.matmul)
    __setitem__ = fill = sort = partition = put = resize = _write

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def transpose(self, *axes: Any) -> Any:
        return call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def flatten(self, order: Any = "C") -> Any:
        return anp.ravel(self, order).copy()

    def reshard(self, spec: Any) -> Any:
        return relocate(self, lambda x: x.reshard(spec))

    def numpy(self) -> Any:
        return relocate(self, on_driver)

    @property
    def local(self) -> NoReturn:
        raise UnimplementedError("A traced array's blocks can only be reached through shard_map.")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise UnimplementedError(
            "A traced array would lose its derivative if it were written to another array, or "
            "relocate by another library. Use parallel_device.numpy or autograd.numpy on it, or "
            "take autograd.tracer.getval of it."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return call(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(fn, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return pnp

    def _update(self, ufunc: np.ufunc, other: Any) -> Any:
        """Do an in-place operator. The box takes the result, so that aliases see it."""
        result, old = call(ufunc, (self, other), {}), getval(self)
        check_fits(ufunc.__name__, result, old)
        result = result if result.dtype == old.dtype else result.astype(old.dtype)
        if isinstance(old, ShardedArray) or not old.ndim:
            return result
        if old.base is not None or any(getval(view).base is old for view in _views.values()):
            refuse_write("to a traced view, or to an array that has one")
        if self._trace != innermost.get():
            refuse_write("to an array of an outer derivative")
        result = result if isinstance(getval(result), OURS) else relocate(result, pnp.asarray)
        self._value, self._node = result._value, result._node  # noqa: SLF001
        return self


def _box_for_array(value: Any, trace: int, node: Any) -> Any:
    return (TracedArray if isinstance(value, Hosted) else ArrayBox)(value, trace, node)


# As a key, the class of our host arrays is the same as NumPy's.
ArrayBox.type_mappings[np.ndarray] = _box_for_array
TracedArray.register(SplitBase.public)
TracedArray.register(ShardedArray)
