"""A call of NumPy's, or of our namespace, with traced arguments: the same call of autograd's."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from autograd.tracer import getval, isbox, trace_primitives_map

import parallel_device.numpy as pnp
from parallel_device._base import nests
from parallel_device._base.running import running
from parallel_device._functions.names import own_name
from parallel_device._functions.options import can_take
from parallel_device._gradients.whole.formulas import FORMULAS, assemble
from parallel_device._gradients.whole.spaces import relocate
from parallel_device._sharding.array import ShardedArray
from parallel_device.errors import UnimplementedError


def call(fn: Callable[..., Any], args: Any, kwargs: Any, ndarrays: bool = False) -> Any:
    """Call NumPy's `fn` on traced arguments. With `ndarrays`, the results are our `ndarray`s."""
    name = getattr(fn, "__name__", repr(fn))
    has_out = kwargs.get("out") is not None or (isinstance(fn, np.ufunc) and len(args) > fn.nin)
    if has_out or name in ("at", "copyto", "put", "putmask", "place"):
        refuse_write()
    kwargs = {key: value for key, value in kwargs.items() if key not in ("out", "device")}
    if fn in FORMULAS:
        check_arguments(FORMULAS[fn], fn, args, kwargs)
        result = FORMULAS[fn](*args, **kwargs)
    elif fn in trace_primitives_map:
        result = _call_primitive(fn, args, kwargs)
    else:
        raise UnimplementedError(f"{name} has no derivative.")
    return nests.map_leaves(_as_ndarray, result) if ndarrays and running.context is None else result


def check_arguments(code: Any, fn: Any, args: Any, kwargs: Any, leading: int = 0) -> None:
    """Refuse a call of NumPy's `fn` for which our `code` was not written."""
    if not can_take(code, fn, len(args), tuple(kwargs), leading):
        given = ", ".join([f"{len(args)} by position", *kwargs])
        raise UnimplementedError(
            f"{own_name(fn)} has no derivative with these arguments ({given})."
        )


def refuse_write(why: str = "") -> NoReturn:
    raise UnimplementedError(
        f"Cannot differentiate a write {why or 'to a traced array, or of a traced value'}. Build a "
        f"new array instead, with x = x + y, np.where, np.concatenate or np.pad."
    )


def _call_primitive(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call autograd's primitive for `fn`, with each traced value as a positional argument."""
    if _has_boxes(kwargs):
        with contextlib.suppress(ValueError):
            bound = inspect.signature(fn).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
    if _has_boxes(kwargs):
        raise UnimplementedError(f"{fn.__name__} has no derivative by its keyword arguments.")
    args = [assemble(x) if isinstance(x, list | tuple) and _has_boxes(x) else x for x in args]
    return trace_primitives_map[fn](*args, called_by_autograd_dispatcher=True, **kwargs)


def _has_boxes(nest: Any) -> bool:
    return any(map(isbox, nests.leaves_of(nest)))


def _as_ndarray(x: Any) -> Any:
    if type(value := getval(x)) is not np.ndarray and type(value) is not ShardedArray:
        return x
    x = relocate(x, pnp.asarray)
    return x if value.ndim else x[()]
