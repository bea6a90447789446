"""Ufuncs, casts and `where`, each as one kernel of our own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base.arrays import DType
from parallel_device._kernels.code import CLIP, WEAK_TYPES, Instruction, cast, power_shortcut, where
from parallel_device._kernels.kernel import Kernel, kernel_for
from parallel_device._rank.adapter import Adapter, Card, adapted, decline, way


def as_operand(on: Card, value: Any) -> Any:
    """Convert a ufunc's operand to an adapter or a scalar."""
    if type(value) is Adapter or type(value) in WEAK_TYPES or isinstance(value, np.generic):
        return value
    if not on.supports((array := np.asarray(value)).dtype):
        decline()
    return adapted(on, array) if array.ndim else array[()]


def as_adapter(on: Card, value: Any, dtype: Any = None) -> Any:
    """Convert a value to an array on the card, without a copy where possible."""
    if type(value) is not Adapter and type(value := adapted(on, np.asarray(value))) is not Adapter:
        decline()
    return value if dtype is None else astype(on, value, dtype, copy=False)


def compute(on: Card, fn: Any, operands: Sequence[Any], dtype: DType, out: Any = None) -> Any:
    """Run one op as one kernel, into `out` or a new array."""
    arrays = [x for x in operands if type(x) is Adapter]
    shape = np.broadcast_shapes(*(x.shape for x in [*arrays, *([] if out is None else [out])]))
    if not on.supports(dtype) or (out is not None and out.shape != shape):
        decline()
    if out is None:
        out = on.empty(shape, dtype)
    else:
        operands = [copy_if_overlapping(on, out, x) for x in operands]
    if not on.try_kernel(kernel_of(fn, operands, dtype), operands, [out]):
        decline()
    return out


def copy_if_overlapping(on: Card, out: Adapter, x: Any) -> Any:
    """Copy `x` if writing to `out` could change an element before it is read."""
    is_array = type(x) is Adapter and x.block is not out.block
    return x.copy() if is_array and on.xp.may_share_memory(x.block, out.block) else x


def kernel_of(fn: Any, operands: Sequence[Any], dtype: DType) -> Kernel:
    """The kernel that applies one op to operands like these."""
    inputs = [Instruction(None, (), _type_of(x)) for x in operands]
    return kernel_for((*inputs, Instruction(fn, tuple(range(len(inputs))), dtype)), (len(inputs),))


def _type_of(operand: Any) -> Any:
    return type(operand) if type(operand) in WEAK_TYPES else operand.dtype


def _sample_of(operand: Any) -> Any:
    """An empty array of the operand's dtype, on which NumPy can check a call and find its dtype."""
    return operand if type(operand) in WEAK_TYPES else np.empty(0, operand.dtype)


def decline_if_errors_raise() -> None:
    """Leave the call to the host if a floating-point error must raise, since a GPU flags none."""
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
    decline_if_errors_raise()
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
        decline()  # NumPy raises, which a kernel cannot.
    return compute(on, ufunc, operands, result, out)


way("equal")(lambda on, a, b: _call_ufunc(on, np.equal, a, b))
way("not_equal")(lambda on, a, b: _call_ufunc(on, np.not_equal, a, b))


@way("power")
def _power(on: Card, x: Adapter, exponent: Any) -> Any:
    shortcut = power_shortcut(x.dtype, exponent)
    return np.power(x, exponent) if shortcut is None else shortcut(x)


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
    decline_if_errors_raise()
    return compute(on, cast, [x], dtype)


way(np.astype)(lambda on, x, dtype, /, *, copy=True: astype(on, x, dtype, copy=copy))


@way(np.where)
def _where(on: Card, *args: Any) -> Any:
    if len(args) == 1:
        return np.nonzero(args[0])
    operands = [as_operand(on, x) for x in args]
    return compute(on, where, operands, np.where(*map(_sample_of, operands)).dtype)


@way(np.clip)
def _clip(on: Card, a: Any, a_min: Any, a_max: Any, *, out: Any = None) -> Any:
    ufunc = np.minimum if a_min is None else np.maximum if a_max is None else CLIP
    if not (bounds := [bound for bound in (a_min, a_max) if bound is not None]):
        decline()
    try:
        return _call_ufunc(on, ufunc, a, *bounds, out=(out,))
    except OverflowError:  # NumPy's function drops a bound that no element can pass.
        decline()


way(".clip")(lambda on, x, min=None, max=None, *, out=None: _clip(on, x, min, max, out=out))
