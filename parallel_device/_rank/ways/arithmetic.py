"""Ufuncs, casts and reductions as kernels of our own, and the functions that are made of those."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from parallel_device._base.arrays import DType, meta_array
from parallel_device._kernels.code import CLIP, WEAK_TYPES, Instruction, cast, power_shortcut, where
from parallel_device._kernels.kernel import Kernel, kernel_for
from parallel_device._rank.adapter import Adapter, Card, adapted, decline, way

_REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply}
_SELECTIONS: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum}
_SELECTIONS |= {"any": np.logical_or, "all": np.logical_and}
_IN_ANY_ORDER = {*_REDUCTIONS.values(), *_SELECTIONS.values(), np.fmax, np.fmin}


def as_operand(on: Card, value: Any) -> Any:
    """An adapter or a scalar."""
    if type(value) is Adapter or type(value) in WEAK_TYPES or isinstance(value, np.generic):
        return value
    if not on.supports((array := np.asarray(value)).dtype):
        decline()
    return adapted(on, array) if array.ndim else array[()]


def as_adapter(on: Card, value: Any, dtype: Any = None) -> Any:
    """An array on the card, which is `value` itself if that will do."""
    if type(value) is not Adapter and type(value := adapted(on, np.asarray(value))) is not Adapter:
        decline()
    return value if dtype is None else astype(on, value, dtype, copy=False)


def compute(on: Card, fn: Any, operands: Sequence[Any], dtype: DType, out: Any = None) -> Any:
    """One op as one kernel."""
    arrays = [x for x in operands if type(x) is Adapter]
    shape = np.broadcast_shapes(*(x.shape for x in [*arrays, *([] if out is None else [out])]))
    if not on.supports(dtype) or (out is not None and out.shape != shape):
        decline()
    if out is None:
        out = on.empty(shape, dtype)
    else:
        operands = [apart_from(on, out, x) for x in operands]
    if not on.try_kernel(_kernel_of(fn, operands, dtype), operands, [out]):
        decline()
    return out


def apart_from(on: Card, out: Adapter, x: Any) -> Any:
    """`x`, or a copy if writing to `out` could change an element before it is read."""
    is_array = type(x) is Adapter and x.block is not out.block
    return x.copy() if is_array and on.xp.may_share_memory(x.block, out.block) else x


def _kernel_of(fn: Any, operands: Sequence[Any], dtype: DType) -> Kernel:
    inputs = [Instruction(None, (), _type_of(x)) for x in operands]
    return kernel_for((*inputs, Instruction(fn, tuple(range(len(inputs))), dtype)), (len(inputs),))


def _type_of(operand: Any) -> Any:
    return type(operand) if type(operand) in WEAK_TYPES else operand.dtype


def _sample_of(operand: Any) -> Any:
    """What NumPy takes as it takes the operand, but which has no elements to compute."""
    return operand if type(operand) in WEAK_TYPES else np.empty(0, operand.dtype)


def _decline_if_errors_raise() -> None:
    """A GPU has no flags for floating-point errors."""
    if not {"raise", "call"}.isdisjoint(np.geterr().values()):
        decline()


@way("__call__")
def _call_ufunc(
    on: Card,
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = (None,),
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: bool = True,
) -> Any:
    _decline_if_errors_raise()
    [out], operands = out, [as_operand(on, x) for x in inputs]
    target = None if out is None else _sample_of(out)
    options = {"dtype": dtype, "casting": casting, "order": order, "subok": subok}
    result = ufunc(*map(_sample_of, operands), out=target, **options).dtype
    if dtype is not None:
        given, wanted = (*map(_type_of, operands), None), (*[None] * ufunc.nin, dtype)
        used = ufunc.resolve_dtypes(given, signature=wanted, casting="unsafe")
        operands = [as_adapter(on, x, own) for x, own in zip(operands, used, strict=False)]
    are_integers = all(np.result_type(_sample_of(x)).kind in "biu" for x in operands)
    if ufunc is np.power and are_integers and np.any(operands[1] < 0):
        decline()
    return compute(on, ufunc, operands, result, out)


@way(np.divmod)
def _divmod(on: Card, a: Any, b: Any) -> Any:
    return np.floor_divide(a, b), np.remainder(a, b)


way("equal")(lambda on, a, b: _call_ufunc(on, np.equal, a, b))
way("not_equal")(lambda on, a, b: _call_ufunc(on, np.not_equal, a, b))


@way("power")
def _power(on: Card, x: Adapter, exponent: Any) -> Any:
    shortcut = power_shortcut(x.dtype, exponent)
    return np.power(x, exponent) if shortcut is None else shortcut(x)


@way("outer")
def _outer_ufunc(on: Card, ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = as_adapter(on, a), as_adapter(on, b)
    return ufunc(a[(..., *[None] * b.ndim)], b)


@way(np.outer)
def _outer(on: Card, a: Any, b: Any, out: None = None) -> Any:
    return np.multiply(as_adapter(on, a).ravel()[:, None], as_adapter(on, b).ravel(), out=out)


@way(".astype")
def astype(
    on: Card,
    x: Adapter,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Any:
    if casting == "same_value" or order not in ("K", "C"):
        decline()
    if (dtype := _sample_of(x).astype(dtype, casting=casting).dtype) == x.dtype:
        return x.copy(order=order) if copy or not (order == "K" or x.flags.c_contiguous) else x
    _decline_if_errors_raise()
    return compute(on, cast, [x], dtype)


way(np.astype)(lambda on, x, dtype, /, *, copy=True: astype(on, x, dtype, copy=copy))


@way(np.where)
def _where(on: Card, *args: Any) -> Any:
    if len(args) == 1:
        return np.nonzero(args[0])
    operands = [as_operand(on, x) for x in args]
    return compute(on, where, operands, np.where(*map(_sample_of, operands)).dtype)


@way(np.clip)
def _clip(on: Card, a: Any, a_min: Any, a_max: Any, out: Any = None) -> Any:
    ufunc = np.minimum if a_min is None else np.maximum if a_max is None else CLIP
    bounds = [as_operand(on, bound) for bound in (a_min, a_max) if bound is not None]
    try:
        return _call_ufunc(on, ufunc, a, *bounds or decline(), out=(out,))
    except OverflowError:  # NumPy's function drops a bound that no element can pass.
        decline()


way(".clip")(lambda on, x, min=None, max=None, out=None: _clip(on, x, min, max, out))
way(".conj", ".conjugate")(lambda on, x: np.conjugate(x) if x.dtype.kind == "c" else x)


@way(np.round, np.around, ".round")
def _round(on: Card, a: Adapter, decimals: int = 0, out: None = None) -> Any:
    if out is not None or a.dtype.kind != "f" or not 0 <= decimals <= 22:
        decline()
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


@way(np.diff)
def _diff(on: Card, a: Adapter, n: int = 1, axis: int = -1) -> Any:
    [axis] = normalize_axis_tuple(axis, a.ndim)
    before, subtract = [slice(None)] * axis, np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n if n >= 0 else decline()):
        a = subtract(a[(*before, slice(1, None))], a[(*before, slice(-1))])
    return a


@way("reduce")
def _reduce(
    on: Card,
    ufunc: np.ufunc,
    x: Adapter,
    axis: Any = 0,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Any:
    _decline_if_errors_raise()
    if ufunc not in _IN_ANY_ORDER or out is not None or not x.size:
        decline()
    dtype = ufunc.reduce(np.ones((1,) * x.ndim, x.dtype), axis, dtype).dtype
    if not (axes := _axes_of(x, axis)):
        return astype(on, x, dtype)
    wide = np.dtype(np.float32) if dtype.char == "e" else dtype
    total = on.try_reduction(_kernel_of(cast, [x], wide), [x], x.shape, ufunc, axes)
    total = astype(on, decline() if total is None else total, dtype, copy=False)
    return total if keepdims else total.squeeze(axes)


def _axes_of(x: Adapter, axis: Any) -> tuple[int, ...]:
    is_all = axis is None or not x.ndim
    return tuple(range(x.ndim)) if is_all else tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _total(ufunc: np.ufunc, on: Card, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _reduce(on, ufunc, a, axis, *args, **kwargs)


def _select(ufunc: np.ufunc, on: Card, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _reduce(on, ufunc, a, axis, None, *args, **kwargs)


for _table, _function in (_REDUCTIONS, _total), (_SELECTIONS, _select):
    for _name, _ufunc in _table.items():
        way(getattr(np, _name), f".{_name}")(functools.partial(_function, _ufunc))
way(np.amax)(functools.partial(_select, np.maximum))
way(np.amin)(functools.partial(_select, np.minimum))


@way(np.nansum)
def _nansum(on: Card, a: Adapter, *args: Any, **kwargs: Any) -> Any:
    return np.sum(np.where(np.isnan(a), 0, a) if a.dtype.kind in "fc" else a, *args, **kwargs)


@way(np.count_nonzero)
def _count_nonzero(on: Card, a: Adapter, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(astype(on, a, bool, copy=False), axis, np.intp, keepdims=keepdims)


@way(np.mean, ".mean")
def _mean(
    on: Card,
    a: Adapter,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
) -> Any:
    dtype = np.mean(np.ones(1, a.dtype), dtype=dtype).dtype
    if dtype.kind not in "fc":
        decline()
    total = _reduce(on, np.add, a, axis, np.promote_types(dtype, np.float32), out, keepdims)
    return astype(on, total / (a.size // total.size), dtype, copy=False)


@way(np.var, ".var")
def _var(on: Card, a: Adapter, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    count = math.prod(a.shape[own] for own in _axes_of(a, axis)) - ddof
    if a.dtype.char == "e" or count <= 0:
        decline()
    deviations = abs(a - _mean(on, a, axis, keepdims=True))
    return np.sum(deviations * deviations, axis, keepdims=keepdims) / float(count)


way(np.std, ".std")(lambda on, *args, **kwargs: np.sqrt(_var(on, *args, **kwargs)))


def _position(
    ufunc: np.ufunc, on: Card, a: Adapter, axis: Any = None, *, keepdims: bool = False
) -> Any:
    """CuPy's may name any one of several NaNs, where NumPy names the first."""
    np.argmax(meta_array((1,) * a.ndim), axis)
    axes = _axes_of(a, axis)
    shape = [length if own in axes else 1 for own, length in enumerate(a.shape)]
    wins = (a == _reduce(on, ufunc, a, axes, keepdims=True)) | np.isnan(a)
    numbers = adapted(on, on.xp.arange(math.prod(shape))).reshape(shape)
    return _reduce(on, np.minimum, np.where(wins, numbers, a.size), axes, keepdims=keepdims)


way(np.argmax, ".argmax")(functools.partial(_position, np.maximum))
way(np.argmin, ".argmin")(functools.partial(_position, np.minimum))
