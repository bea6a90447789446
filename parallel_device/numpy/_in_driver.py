"""Calls that NumPy itself answers, in the driver."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Hosted, read_only
from parallel_device._base.text import user_frame
from parallel_device._base.traced import tracing
from parallel_device._functions.description import Function
from parallel_device._functions.operand import Operand
from parallel_device._host.relays import relay_at
from parallel_device._sharding.placement import Placement
from parallel_device.numpy._arguments import ATOMS, without_overwriting
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._placing import OURS, SplitBase, adopt_result, as_host_array, is_split


def call_in_driver(
    function: Function,
    args: Any,
    kwargs: Any,
    leaves: list[Any],
    placement: Placement,
    may_split: bool = True,
) -> Any:
    """Let NumPy make the call on gathered copies.

    A copy is read-only, unless it is written back, so that no write can go unseen.
    """
    copies = {id(x): gathered(x, function.name) for x in leaves if is_split(x)}
    target = args[0] if function.mutates and args and is_split(args[0]) else None
    if copies:
        args, kwargs = without_overwriting(function, args, kwargs)

    plains = {id(x): gathered(x) for x in leaves if isinstance(x, Hosted)}
    plains |= {key: x if key == id(target) else read_only(x) for key, x in copies.items()}

    def plain(leaf: Any) -> Any:
        return plains.get(id(leaf), leaf)

    plain_args, plain_kwargs = nests.map_leaves(plain, (args, kwargs)) if leaves else (args, kwargs)
    result = call_from_users_line(function.call, plain_args, plain_kwargs)
    if target is not None:
        target[...] = copies[id(target)]
    if type(result) is np.ndarray and any(result is leaf for leaf in leaves):
        return result  # It is NumPy's own array, given as `out`.
    given = [plains.get(id(x), x) for x in leaves]
    return from_numpy(result, leaves, given, placement, may_split)


def call_from_users_line(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `fn` as if from the user's line, so that a warning names that line."""
    frame, _ = user_frame(skip=2)
    return fn(*args, **kwargs) if frame is None else relay_at(frame)(fn, args, kwargs)


def from_numpy(
    result: Any,
    leaves: Sequence[Any],
    given: Sequence[Any],
    placement: Placement,
    may_split: bool = True,
) -> Any:
    """What NumPy returned, with our arrays for its own. It was `given` those for the `leaves`."""
    if type(result) is not np.ndarray:
        if not isinstance(result, tuple | list) or ATOMS.issuperset(map(type, result)):
            return result
        return nests.map_leaves(
            lambda x: from_numpy(x, leaves, given, placement, may_split), result
        )
    for leaf, x in zip(leaves, given, strict=True):
        if x is result and isinstance(leaf, Hosted):
            return leaf
    if not may_split or result.nbytes < placement.min_bytes or not is_fresh(result, given):
        return as_host_array(result, placement)
    return adopt_result(result, placement)


def is_fresh(result: Array, given: Sequence[Any] = ()) -> bool:
    """Whether a copy would do as well, since it shows no buffer, argument or repeated element."""
    root: Any = result
    while isinstance(root, np.ndarray) and root.base is not None:
        root = root.base
    is_shared = any(isinstance(x, np.ndarray) and np.may_share_memory(result, x) for x in given)
    return isinstance(root, np.ndarray) and result.flags.writeable and not is_shared


def needs_driver(function: Function, leaves: list[Any]) -> bool:
    """Whether the call involves what no device can hold: Python objects, masks and the like."""

    def is_foreign(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray | SplitBase):
            is_plain = type(leaf) in (np.ndarray, np.memmap) or isinstance(leaf, OURS)
            return not is_plain or leaf.dtype.hasobject
        if isinstance(leaf, np.dtype):
            return leaf.hasobject
        if isinstance(leaf, numbers.Number):
            return not isinstance(leaf, int | float | complex | np.generic)
        return leaf is object or (type(leaf) is str and leaf in ("O", "object"))

    if isinstance(ufunc := function.call, np.ufunc):
        makes_objects = any(loop.endswith("O") for loop in ufunc.types[:1])
        if makes_objects or any(map(has_own_arithmetic, leaves)):
            return True
    return any(map(is_foreign, leaves))


def has_own_arithmetic(x: Any) -> bool:
    """Whether NumPy's arrays give way to it, as to a sparse matrix or a pandas Series."""
    if isinstance(x, Operand | type) or (tracing.under_way and tracing.tracer.sees(x)):
        return False
    return bool(getattr(x, "__array_priority__", 0) > 0)
