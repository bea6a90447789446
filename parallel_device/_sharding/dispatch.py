"""Applying the rule for a NumPy call on arrays that are split."""

from typing import Any, NoReturn

import numpy as np

from parallel_device._functions.description import Family, Function
from parallel_device._functions.names import by_position, is_ufunc_method
from parallel_device._functions.operand import Operand
from parallel_device._functions.registry import entry_for, entry_of
from parallel_device.errors import UnimplementedError

# Their methods take other arguments than their functions, so their rules pass those on to NumPy.
_AS_GIVEN = Family.ELEMENTWISE, Family.CONVERSION, Family.TRANSPOSE, Family.RESHAPE


def apply_rule(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    entry = entry_of(function)
    if not (entry.composite or entry.rule):
        unimplemented(function.name)
    if function.canonical is np.ufunc.reduce and len(args) > 4:  # Its signature leaves these out.
        named = dict(zip(["keepdims", "initial", "where"], args[4:], strict=False))
        args, kwargs = args[:3], kwargs | named
    if function.family not in _AS_GIVEN and not isinstance(function.call, np.ufunc):
        args, kwargs = by_position(numpy_callable(function), args, kwargs)
    entry = entry_for(function, args, kwargs)
    if (handler := entry.composite or entry.rule) is None:
        given = ", ".join([f"{len(args)} by position", *kwargs])
        unimplemented(f"{function.name} with these arguments ({given})")
    if function.family in (Family.REDUCTION, Family.SCAN, Family.SORT):
        _rehearse(function, args, kwargs)
    return handler(function, *args, **kwargs)


def _rehearse(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Let NumPy find any mistake in the arguments, on at most one element."""
    x, *others = args
    has_arrays = any(isinstance(v, Operand | np.ndarray) for v in (*others, *kwargs.values()))
    if not has_arrays and "where" not in kwargs and "mean" not in kwargs:
        options = {k: v for k, v in kwargs.items() if k not in ("ddof", "correction")}
        sample = np.ones(np.minimum(x.shape, 1).astype(int), x.dtype)
        with np.errstate(all="ignore"):
            numpy_callable(function)(sample, *others, **options)


def numpy_callable(function: Function) -> Any:
    """The function that a method stands for. A ufunc's method stays bound to its ufunc."""
    return function.call if is_ufunc_method(function.call) else function.canonical


def unimplemented(what: str, advice: str = "") -> NoReturn:
    raise UnimplementedError(
        f"{what} has no rule for an array that is split. "
        + (advice or "Use shard_map, or gather the array yourself with .reshard(None) or .numpy().")
    )
