"""New arrays. Large ones are made on the ranks, from a scalar or a count."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Shape
from parallel_device._functions.description import Function
from parallel_device._functions.names import signature_of
from parallel_device._functions.registry import creator, handler, register
from parallel_device._kernels.code import cast
from parallel_device._sharding.composing import miniature, without_extra_axes
from parallel_device._sharding.fusion.nodes import Count
from parallel_device._sharding.fusion.recording import Order, in_order
from parallel_device._sharding.placement import Placement, default_placement
from parallel_device._sharding.views import undoing
from parallel_device.numpy._calls import as_ours, placement_among
from parallel_device.numpy._conversion import asanyarray, asarray
from parallel_device.numpy._elementwise import record_elementwise
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._orders import order_for
from parallel_device.numpy._placing import adopt_result, as_host_array, is_large, is_split


def _filled_by(numpys: Any, element: Callable[..., Any]) -> Callable[..., Any]:
    """Make the creator for `numpys`, whose large arrays repeat the scalar that `element` makes."""

    def create(shape: Any, dtype: Any = None, order: Any = "C", *, like: Any = None) -> Any:
        placement, sample = default_placement(), element((), dtype, order)
        if not sample.ndim:  # Otherwise the dtype adds axes.
            shape = _check_shape(shape, sample.dtype)
            if is_large(shape, sample.dtype, placement):
                axes = _order(order, shape)
                return record_elementwise(cast, [sample], shape, sample.dtype, placement, axes)
        return adopt_result(numpys(shape, dtype, order), placement)

    return create


zeros, ones = _filled_by(np.zeros, np.zeros), _filled_by(np.ones, np.ones)
empty = _filled_by(np.empty, np.zeros)  # Copies on several ranks must be equal.

register(np.zeros, creator=zeros)
register(np.ones, creator=ones)
register(np.empty, creator=empty)


@creator(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, like: Any = None
) -> Any:
    value, placement = as_ours(fill_value), placement_among([fill_value])
    if np.empty((), dtype, order).ndim:  # The dtype adds axes.
        return adopt_result(np.full(shape, gathered(value, "full"), dtype, order), placement)
    if not is_split(value):
        value = np.full(np.shape(value), gathered(value), dtype)
    dtype = value.dtype if dtype is None else np.empty(0, dtype).dtype
    shape = _check_shape(shape, dtype)
    return _fill(shape, value, dtype, placement, _order(order, shape))


def _create_like(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`zeros_like` and its kin."""
    options = dict(signature_of(fn).bind(*args, **kwargs).arguments)
    x, shape = as_ours(options.pop(next(iter(options)))), options.pop("shape", None)
    placement = placement_among([x])
    if (not is_split(x) and shape is None) or np.empty((), options.get("dtype")).ndim:
        options = {name: gathered(value, fn.__name__) for name, value in options.items()}
        result = fn(gathered(x, fn.__name__), shape=shape, **options)
        return adopt_result(result, placement)
    x = asarray(x)
    value = as_ours(options.pop("fill_value")) if fn is np.full_like else None
    make_sample: Any = np.ones_like if fn is np.ones_like else np.zeros_like
    sample = make_sample(np.empty((), x.dtype), **options)
    if fn is np.full_like and not is_split(value):
        host = gathered(value)
        value = np.full_like(sample, host, shape=np.shape(host))
    shape = x.shape if shape is None else _check_shape(shape, sample.dtype)
    order = options.get("order")
    if order in ("A", "a"):
        order = "F" if x.flags.fnc else "C"
    order = order_for(x, order) if len(shape) == x.ndim else _order(order, shape)
    return _fill(shape, sample if value is None else value, sample.dtype, placement, order)


for _fn in np.zeros_like, np.ones_like, np.empty_like, np.full_like:
    register(_fn, creator=functools.partial(_create_like, _fn))


@handler(np.zeros_like, np.ones_like, np.empty_like, np.full_like)
def _like(function: Function, *args: Any, **kwargs: Any) -> Any:
    return _create_like(function.canonical, *args, **kwargs)


@creator(np.arange)
def arange(*args: Any, like: Any = None, **kwargs: Any) -> Any:
    placement = default_placement()
    args = tuple(map(gathered, args))
    given = dict(zip(["start", "stop", "step", "dtype"], args, strict=False)) | kwargs
    start, stop, step = (given.get(name) for name in ("start", "stop", "step"))
    if not args and stop is None:
        raise TypeError("arange() requires stop to be specified.")
    start, stop = (0, start) if stop is None else (start or 0, stop)
    bounds = start, stop, step = start, stop, 1 if step is None else step
    if all(np.isscalar(x) and np.asarray(x).dtype.kind in "iuf" for x in bounds) and step:
        dtype = given.get("dtype") or np.result_type(np.intp, *map(np.asarray, bounds))
        with np.errstate(all="ignore"):
            length = (_wide(stop) - _wide(start)) / _wide(step)
        is_plain = 2 < length < 2**62 and (dtype := np.dtype(dtype)).char in "bhilqBHILQfd"
        is_plain = is_plain and dtype.isnative
        if is_plain and is_large((length := math.ceil(length),), dtype, placement):
            # As in NumPy, the first two elements settle the others.
            ends = np.array([start, _wide(start) + _wide(step)], dtype)
            count = _count(length, dtype, placement)
            return count if bounds[::2] == (0, 1) else count * np.diff(ends)[0] + ends[0]
    return adopt_result(np.arange(*args, **kwargs), placement)


@creator(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: Any = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    placement, num = placement_among([start, stop]), operator.index(num)
    if num > 1 and (is_split(start) or is_split(stop)):
        samples: list[Any] = [miniature(x) if is_split(x) else x for x in (start, stop)]
        wide = np.linspace(samples[0], samples[1], 0).dtype
        first, last = asarray(start, wide), asarray(stop, wide)
        step = (last - first) / (num - bool(endpoint))
    else:
        start, stop = gathered(start, "linspace"), gathered(stop, "linspace")
        first, last = np.linspace(start, stop, 2)
        step = (last - first) / max(num - bool(endpoint), 1)
        is_plain = num > 2 and (type(step) is np.ndarray or isinstance(step, np.generic))
        if not (is_plain and is_large((num, *step.shape), step.dtype, placement) and np.all(step)):
            result = np.linspace(start, stop, num, endpoint, retstep, dtype, axis)
            if retstep:
                return adopt_result(result[0], placement), result[1]
            return adopt_result(result, placement)
        first = np.asarray(start, step.dtype)
    count = _count(num, np.dtype(np.intp), placement)[(..., *[None] * step.ndim)]
    values = count.astype(step.dtype) * step + first
    values = np.where(count == num - 1, last, values) if endpoint else values
    if dtype is not None:
        values = (np.floor(values) if np.dtype(dtype).kind in "iu" else values).astype(dtype)
    values = np.moveaxis(values, 0, axis) if axis else values
    return (values, step) if retstep else values


@creator(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if np.ndim(base):
        start, stop, base = map(gathered, (start, stop, base))
        return asanyarray(np.logspace(start, stop, num, endpoint, base, dtype, axis))
    values = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return values if dtype is None else values.astype(dtype)


@creator(np.geomspace)
def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    is_plain = all(isinstance(x, numbers.Real) and float(x) > 0 for x in (start, stop))
    if not is_plain or num < 3 or not is_large((num,), np.dtype(float), default_placement()):
        return asanyarray(np.geomspace(gathered(start), gathered(stop), num, endpoint, dtype, axis))
    values = logspace(math.log10(start), math.log10(stop), num, endpoint, axis=axis)
    values[0] = start
    if endpoint:
        values[-1] = stop
    return values if dtype is None else values.astype(dtype)


@creator(np.eye)
def eye(
    N: int, M: Any = None, k: int = 0, dtype: Any = float, order: Any = "C", *, like: Any = None
) -> Any:
    return _make_banded(np.eye, np.equal, N, M, k, dtype, order=order)


@creator(np.identity)
def identity(n: int, dtype: Any = None, *, like: Any = None) -> Any:
    return eye(n, dtype=dtype)


@creator(np.tri)
def tri(N: int, M: Any = None, k: int = 0, dtype: Any = float, *, like: Any = None) -> Any:
    return _make_banded(np.tri, np.greater_equal, N, M, k, dtype)


def spread(value: Any, shape: Shape) -> Any:
    """`value`, broadcast into a new array."""
    return _fill(shape, value, value.dtype, placement_among([value]), None)


def _make_banded(
    fn: Any, compare: np.ufunc, rows: int, columns: Any, k: int, dtype: Any, **order: Any
) -> Any:
    """Make `eye` or `tri`, by comparing the number of each row, plus `k`, with each column's."""
    placement = default_placement()
    shape: Shape = rows, rows if columns is None else columns
    sample = fn(0, 0, k, dtype, **order)
    is_plain = all(isinstance(n, numbers.Integral) and n > 0 for n in shape) and abs(k) < 2**62
    if not (is_plain and sample.dtype.kind in "biufc" and is_large(shape, sample.dtype, placement)):
        return adopt_result(fn(*shape, k, dtype, **order), placement)
    shape = _check_shape(shape, sample.dtype)
    operands = [arange(k, k + shape[0])[:, None], arange(shape[1])]
    return record_elementwise(
        compare, operands, shape, sample.dtype, placement, _order(order.get("order"), shape)
    )


def _fill(
    shape: Shape, value: Any, dtype: np.dtype[Any], placement: Placement, order: Order
) -> Any:
    value = without_extra_axes(value, shape)
    if is_large(shape, dtype, placement):
        return record_elementwise(
            cast, [value.astype(dtype, copy=False)], shape, dtype, placement, order
        )
    host = np.empty(in_order(shape, order), dtype)
    host = host.transpose(undoing(order)) if order else host
    host[...] = gathered(value)
    return as_host_array(host, placement)


def _count(length: int, dtype: np.dtype[Any], placement: Placement) -> Any:
    """A split `arange(length)`."""
    return record_elementwise(cast, [Count(range(length))], (length,), dtype, placement)


def _check_shape(shape: Any, dtype: np.dtype[Any]) -> Shape:
    """The shape as a tuple. A bad one raises NumPy's own error, and nothing is allocated."""
    checked: Shape = np.empty(shape, "V0").shape
    if math.prod(checked) * dtype.itemsize >= 2**63:
        np.empty(shape, dtype)
    return checked


def _order(order: Any, shape: Shape) -> Order:
    return tuple(reversed(range(len(shape)))) if order in ("F", "f") and len(shape) > 1 else None


def _wide(number: Any) -> Any:
    """NumPy's integer as Python's, which cannot overflow."""
    return number.item() if isinstance(number, np.integer) else number
