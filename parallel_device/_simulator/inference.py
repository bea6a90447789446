"""The shape and dtype of a NumPy call's result, without its data.

NumPy itself gives the dtype, from stand-ins of one element. The shape comes from a rule by family,
or from NumPy again, on stand-ins that take no memory.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, cast

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Shape, Simulated, meta_array
from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Family, Function, makes_view
from parallel_device._functions.labels import einsum_labels, label_lengths, summed_axes
from parallel_device._functions.names import named_arguments
from parallel_device._functions.registry import entry_of, shape_rule
from parallel_device.errors import FailedPreconditionError, UnimplementedError

_SEQUENCES = frozenset([list, tuple, range])
_NO_BYTES = np.dtype([])
_MOST_KNOWN = 4096
_known: dict[Hashable, tuple[Any, bool]] = {}


def with_arrays_for_lists(function: Function, args: Any) -> Any:
    """Make arrays of the lists, tuples and ranges that NumPy would take for arrays."""
    if _SEQUENCES.isdisjoint(map(type, args)):
        return args
    count = 2 if function.family is Family.PRODUCT else 0
    if function.family is Family.ELEMENTWISE or function.canonical is np.einsum:
        count = len(args)
    operands = (np.asarray(arg) if type(arg) in _SEQUENCES else arg for arg in args[:count])
    return *operands, *args[count:]


def infer(function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Stand-ins for the result, and whether it is a view of the first argument."""
    try:
        key = function.name, function.canonical, _key(args), _key(list(kwargs.items()))
        if key not in _known:
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            _known[key] = _infer(function, args, kwargs)
        return _known[key]
    except (KeyError, TypeError):  # Something cannot be a key, or NumPy is about to object again.
        return _infer(function, args, kwargs)


def _key(value: Any) -> Any:
    """Make a cache key of an argument, since programs repeat their ops on every rank."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, *map(_key, value)
    if hasattr(value, "_meta_array"):
        return value.shape, value.dtype
    return (kind, value.start, value.stop, value.step) if kind is slice else (kind, value)


def _infer(function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    fn, first = function.canonical, cast(Any, args[0] if args else None)
    if fn in (np.ravel, np.ndarray.flatten):
        return meta_array((first.size,), first.dtype), fn is np.ravel
    if fn is np.ufunc.at:
        return None, True
    if fn is np.ndarray.view and args[1:] == (np.ndarray,):
        return meta_array(first.shape, first.dtype), True
    if makes_view(function, args) or fn is np.size:
        return _call_with(_as_meta, function.call, args, kwargs), True
    if function.family in (Family.JOIN, Family.PICK):
        return _infer_rearranged(function, args, kwargs), False
    shape = (entry_of(function).shape or _unknown)(function, args, kwargs)
    kwargs = {key: value for key, value in kwargs.items() if key not in ("shape", "ddof")}
    with np.errstate(all="ignore"):
        sample = _call_with(_one_element, function.call, args, kwargs)
    if fn is np.astype and kwargs.get("copy") is False and sample.dtype == first.dtype:
        return meta_array(shape, first.dtype), True
    return nests.map_leaves(lambda one: meta_array(shape, np.result_type(one)), sample), False


def _unknown(function: Function, *_: Any) -> NoReturn:
    raise UnimplementedError(
        f"The shape that {function.name} gives is not known without data. Make its result with "
        f"pdev.abstract, and declare its cost with pdev.charge."
    )


@shape_rule(Family.ELEMENTWISE, Family.CONVERSION)
def _broadcast(function: Function, args: Any, kwargs: dict[str, Any]) -> Shape:
    if kwargs.get("shape") is not None:
        return meta_array(kwargs["shape"]).shape
    return np.broadcast_shapes(*map(_shape_of, (*args, *kwargs.values())))


@shape_rule(np.roll, np.ufunc.accumulate, np.linalg.inv, np.linalg.cholesky, np.triu, np.tril)
def _unchanged(function: Function, args: Any, kwargs: dict[str, Any]) -> Shape:
    shape = _shape_of(args[0])
    return shape * 2 if len(shape) == 1 and function.canonical in (np.triu, np.tril) else shape


@shape_rule(np.fft.fft, np.fft.ifft)
def _transformed(function: Function, args: Any, kwargs: dict[str, Any]) -> Shape:
    return _unknown(function) if len(args) > 1 or "n" in kwargs else _shape_of(args[0])


@shape_rule(Family.SCAN, Family.SORT)
def _flattened_if_no_axis(function: Function, args: Any, kwargs: dict[str, Any]) -> Shape:
    shape, axis = _shape_of(args[0]), named_arguments(function.canonical, args, kwargs)["axis"]
    return (math.prod(shape),) if axis is None else shape


@shape_rule(Family.REDUCTION)
def _reduced(function: Function, args: Any, kwargs: dict[str, Any]) -> Shape:
    if function.canonical is np.ufunc.reduce:
        options = {"axis": args[1] if len(args) > 1 else 0, **kwargs}
    else:
        options = named_arguments(function.canonical, args, kwargs)
    shape = _shape_of(args[0])
    axes = axes_of(len(shape), options["axis"])
    if options.get("keepdims") in (True, 1):
        return tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    return _without(shape, axes)


@shape_rule(Family.PRODUCT)
def _product(function: Function, args: Any, kwargs: dict[str, Any]) -> Shape:
    fn, shapes = function.canonical, list(map(_shape_of, args))
    if fn is np.einsum:
        labels, output = einsum_labels(args[0], list(map(len, shapes[1:])))
        lengths = label_lengths(labels, shapes[1:])
        return tuple(lengths[label] for label in output)
    a, b = shapes[:2]
    if fn is np.outer:
        return math.prod(a), math.prod(b)
    if fn is not np.tensordot and (not a or not b):
        return a or b
    left, right = summed_axes(function, a, b, kwargs.get("axes", args[2] if len(args) > 2 else 2))
    if fn is np.matmul:
        rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
        return np.broadcast_shapes(a[:-2], b[:-2]) + rows + columns
    return _without(a, left) + _without(b, right)


def _shape_of(value: Any) -> Shape:
    is_array = isinstance(value, np.ndarray | Simulated | list | range)
    return tuple(np.shape(value)) if is_array else ()


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def _infer_rearranged(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let NumPy join or pick elements of no bytes, which costs next to nothing."""
    data = nests.map_leaves(lambda x: x if hasattr(x, "dtype") else np.asarray(x), args[0])
    dtype = kwargs.get("dtype") or np.result_type(*(x.dtype for x in nests.leaves_of(data)))
    index: Any
    for index in nests.leaves_of(args[1:]):
        if hasattr(index, "_meta_array") and (
            index.dtype == bool or function.canonical is np.repeat
        ):
            raise FailedPreconditionError(
                f"The shape that {function.name} gives depends on the values of {index!r}."
            )
    weightless = nests.map_leaves(lambda x: np.empty(x.shape, _NO_BYTES), data)
    options = {key: value for key, value in kwargs.items() if key != "dtype"}
    fn = _QUICKER.get(function.canonical, function.call)
    return meta_array(_call_with(_as_meta, fn, (weightless, *args[1:]), options).shape, dtype)


def _along_empty(fn: Any, data: Any, axis: int | None, **options: Any) -> Any:
    """Call a function that would still visit every element, with an extra axis of length 0."""
    if axis is None:
        data, axis = nests.map_leaves(np.ravel, data), 0
    empty = nests.map_leaves(lambda x: np.empty((0, *x.shape), _NO_BYTES), data)
    return meta_array(fn(empty, axis=axis + (axis >= 0), **options).shape[1:])


_QUICKER: dict[object, Callable[..., Any]] = {
    np.concatenate: lambda arrays, axis=0, **kw: _along_empty(np.concatenate, arrays, axis, **kw),
    np.repeat: lambda a, repeats, axis=None: _along_empty(np.repeat, a, axis, repeats=repeats),
}


def _call_with(stand_in: Callable[[Any], Any], fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = nests.map_leaves(stand_in, (args, kwargs))
    return fn(*args, **kwargs)


def _as_meta(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.view(np.ndarray)
    return leaf._meta_array() if hasattr(leaf, "_meta_array") else leaf


def _one_element(leaf: Any) -> Any:
    is_array = isinstance(leaf, np.ndarray | Simulated)
    return np.ones((1,) * len(leaf.shape), leaf.dtype) if is_array else leaf
