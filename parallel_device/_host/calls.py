"""NumPy's functions, as they work when no device is involved."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from parallel_device._base.arrays import Hosted
from parallel_device._base.running import running
from parallel_device._base.signals import HeldSignals
from parallel_device._base.watch import Outcome, watched
from parallel_device._functions.description import VIEW_FAMILIES, Family, Function
from parallel_device._functions.names import place_of_out
from parallel_device._functions.registry import Role, entry_of, host, register
from parallel_device._host import files, ops, routines  # noqa: F401  They register themselves.
from parallel_device._host.expressions import LARGE
from parallel_device._host.ops import Pending, estimate_size, run_elementwise
from parallel_device._host.relays import relay_at
from parallel_device._host.wrapping import to_hosted, to_plain
from parallel_device._kernels.borrowing import blas_lender
from parallel_device._kernels.code import CLIP, cast, is_numpys_elementwise, where
from parallel_device._kernels.float_errors import can_defer_errors
from parallel_device._kernels.threads import pool

# It takes the arguments, the keywords and the caller's frame.
HostCall = Callable[[tuple[Any, ...], dict[str, Any], FrameType], Any]

LEAST_FOR_A_ROUTINE, _MOST_JOINED = 4 * LARGE, 32
_PLAIN, _view = np.ndarray, np.ndarray.view
_REDUCTIONS = {getattr(np, name): name for name in ops.REDUCTIONS}

# fmt: off
register(*set(Family) - {Family.OTHER, Family.EXPORT, Family.DTYPE_QUERY}, np.arange, np.asarray,
         np.cross, np.diff, np.eye, np.linspace, np.ones, np.tril, np.triu, np.vdot, np.zeros,
         role=Role.READS)
register(np.nan_to_num, role=Role.UNKNOWN)  # Its second argument can make it write.
register(*_REDUCTIONS, np.allclose, np.angle, np.average, np.clip, np.diff, np.gradient, np.isclose,
         np.outer, np.polyval, np.ptp, np.sinc, np.std, np.trapezoid, np.ufunc.reduce, np.var,
         is_made_of_ufuncs=True)
register(np.array, np.asanyarray, np.asarray, np.asarray_chkfinite, np.ascontiguousarray,
         np.asfortranarray, np.require, is_conversion=True)
register(np.copy, most_plain_operands=1)
register(Family.REDUCTION, np.array, np.dot, np.empty, np.empty_like, np.ones, np.outer, np.vdot,
         np.zeros, np.zeros_like, most_plain_operands=2)
register(np.arange, most_plain_operands=3)
# fmt: on


def role_of(function: Function) -> tuple[Role, int]:
    """What an expression may trust the function with, and with how many operands at most."""
    fn, role = function.canonical, entry_of(function).role
    if is_numpys_elementwise(fn) or role is Role.GIVES_PENDING:
        return Role.GIVES_PENDING, getattr(fn, "nin", 3)
    if role is Role.TAKES_PENDING:
        return role, 2
    if role is Role.READS and fn is function.call:
        return role, int(min(place_of_out(fn), 3))
    return Role.UNKNOWN, 0


def most_plain_operands(function: Function) -> int:
    """With at most this many arguments, a call has no `out`, and gives a new array or a scalar."""
    fn = function.call
    if type(fn) is np.ufunc:
        return fn.nin if fn.nout == 1 else -1
    return entry_of(function).most_plain_operands if fn is function.canonical else -1


def host_call(function: Function) -> HostCall:
    """Make the code that a call of this function runs when no device is named."""
    entry = entry_of(function)
    if is_numpys_elementwise(function.call):
        return _fusing(function)
    if entry.host is not None:
        made: HostCall = entry.host(function)
        return made
    return numpys_own(function) if entry.routine is None else _by_routine(function, entry.routine)


def numpys_own(function: Function) -> HostCall:
    """Make a call of NumPy's own code, which takes and gives our arrays.

    That code is quickest on NumPy's arrays, so ours keep their class only where that pays.
    """
    fn, entry = function.call, entry_of(function)
    is_conversion, keeps_class_from = entry.is_conversion, math.inf
    if function.family in VIEW_FAMILIES:
        keeps_class_from = 0
    elif entry.is_made_of_ufuncs:
        keeps_class_from = LARGE

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        public, given = Hosted._public, []
        for x in args:
            if type(x) is public:
                x = x if x.size >= keeps_class_from else _view(x, _PLAIN)
            elif type(x) is Pending:
                x = x.compute()
            given.append(x)
        if kwargs and type(out := kwargs.get("out")) is public and keeps_class_from == math.inf:
            result = relay_at(frame)(fn, given, kwargs | {"out": (own := _view(out, _PLAIN))})
            return out if result is own else to_hosted(result)
        result = relay_at(frame)(fn, given, kwargs)
        if type(result) is _PLAIN:
            for place, x in enumerate(given):
                if x is result and (type(args[place]) is public or not is_conversion):
                    return to_hosted(x) if type(args[place]) is Pending else args[place]
            return result if kwargs and _is_out(result, kwargs) else to_hosted(result)
        if not isinstance(result, (tuple, list)):
            return result
        originals = {id(own): x for own, x in zip(given, args, strict=True) if type(own) is _PLAIN}
        if type(result) is tuple and any(id(x) in originals or _is_out(x, kwargs) for x in result):
            return tuple(
                originals.get(id(x), x if _is_out(x, kwargs) else to_hosted(x)) for x in result
            )
        return to_hosted(result)

    return call


def _is_out(x: Any, kwargs: dict[str, Any]) -> bool:
    out = kwargs.get("out")
    return x is out or (type(out) is tuple and any(x is own for own in out))


@host(np.load, np.save)
def _guarding_files(function: Function) -> HostCall:
    return numpys_own(function.via(files.load if function.canonical is np.load else files.save))


@host(np.where, np.clip, role=Role.GIVES_PENDING)
def _fusing(function: Function) -> HostCall:
    op = {np.where: where, np.clip: CLIP}.get(function.canonical, function.call)
    numpys, count = numpys_own(function), getattr(op, "nin", 3)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        # `clip` makes an array of its first argument, even of one of Python's numbers.
        if (
            estimate_size(args) >= LARGE
            and len(args) >= count
            and (op is not CLIP or hasattr(args[0], "dtype"))
        ):
            outs = [*args[count:], *kwargs.values()]
            if not outs or (len(outs) == 1 and kwargs.keys() <= {"out"} and op is not where):
                result = run_elementwise(op, args[:count], frame, *outs)
                if result is not NotImplemented:
                    return result
        return numpys(args, kwargs, frame)

    return call


@host(*_REDUCTIONS, role=Role.TAKES_PENDING)
def _reducing(function: Function) -> HostCall:
    numpys, name = numpys_own(function), _REDUCTIONS[function.canonical]

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        if args and type(args[0]) is Pending:
            return relay_at(frame)(getattr(args[0], name), args[1:], kwargs)
        if args and type(args[0]) is _PLAIN and args[0].size >= LARGE:
            args = _view(args[0], Hosted._public), *args[1:]
        return numpys(args, kwargs, frame)

    return call


@host(np.dot, np.matmul, role=Role.TAKES_PENDING)
def _multiplying(function: Function) -> HostCall:
    numpys = _waking_blas(function)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        is_plain = len(args) == 2 and not kwargs
        result = ops.run_product(args[0], args[1], frame) if is_plain else NotImplemented
        return numpys(args, kwargs, frame) if result is NotImplemented else result

    return call


@host(np.tensordot, Family.LINALG)
def _waking_blas(function: Function) -> HostCall:
    """Note a large call, after which the threads of BLAS spin and passes may borrow them."""
    numpys = numpys_own(function)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        result = numpys(args, kwargs, frame)
        if any(isinstance(x, _PLAIN) and x.size >= LARGE // 4 for x in args):
            blas_lender.note_product()
        return result

    return call


@host(np.roll, role=Role.GIVES_PENDING)
def _rolling(function: Function) -> HostCall:
    numpys = numpys_own(function)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        is_plain = (
            2 <= len(args) + len(kwargs) <= 3
            and [*kwargs] == ["shift", "axis"][len(args) - 1 :][: len(kwargs)]
        )
        result = ops.run_roll(frame, *args, **kwargs) if args and is_plain else NotImplemented
        return numpys(args, kwargs, frame) if result is NotImplemented else result

    return call


@host(np.copyto)
def _copying(function: Function) -> HostCall:
    numpys = numpys_own(function)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        if len(args) == 2 and not kwargs and all(isinstance(x, _PLAIN) for x in args):
            out, x = args
            is_plain = x.size >= LARGE and x.dtype == out.dtype
            if is_plain and run_elementwise(cast, [x], frame, out, x.dtype) is not NotImplemented:
                return None
        return numpys(args, kwargs, frame)

    return call


def _by_routine(function: Function, code: Callable[..., Any]) -> HostCall:
    numpys, routine = numpys_own(function), functools.partial(code, function)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        size = 0
        for x in args:
            if type(x) is list or type(x) is tuple:
                if 0 < len(x) <= _MOST_JOINED and isinstance(x[0], _PLAIN):
                    size += x[0].size * len(x)
            elif isinstance(x, _PLAIN):
                size += x.size
        if size >= LEAST_FOR_A_ROUTINE:
            result = try_routine(routine, args, kwargs)
            if result is not NotImplemented:
                return result
        return numpys(args, kwargs, frame)

    return call


@watched(Outcome.PARALLEL)
def try_routine(routine: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a routine. NotImplemented leaves the call to NumPy, to raise or warn in its words."""

    def as_plain(x: Any) -> Any:
        return type(x)(map(to_plain, x)) if type(x) is list or type(x) is tuple else to_plain(x)

    if running.context is not None or pool.size == 1 or not can_defer_errors():
        return NotImplemented
    with HeldSignals():  # A handler's exception must not be taken for a refusal.
        try:
            return to_hosted(
                routine(*map(as_plain, args), **{k: as_plain(x) for k, x in kwargs.items()})
            )
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return NotImplemented
