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
from parallel_device._functions.description import Family, Function
from parallel_device._functions.names import place_of_out
from parallel_device._functions.registry import entry_of
from parallel_device._host import files, ops, routines  # noqa: F401  They register themselves.
from parallel_device._host.expressions import LARGE
from parallel_device._host.ops import Pending, may_be_large, run_elementwise, to_hosted, to_plain
from parallel_device._host.relays import relay_at
from parallel_device._host.scopes import Role
from parallel_device._kernels.borrowing import blas_lender
from parallel_device._kernels.code import CLIP, cast, is_numpys_elementwise, where
from parallel_device._kernels.float_errors import can_defer_errors
from parallel_device._kernels.threads import pool

# It takes the arguments, the keywords and the caller's frame.
HostCall = Callable[[tuple[Any, ...], dict[str, Any], FrameType], Any]

LEAST_FOR_A_ROUTINE, _MOST_JOINED = 4 * LARGE, 32
_PLAIN, _view = np.ndarray, np.ndarray.view
_REDUCTIONS = {getattr(np, name): name for name in ops.REDUCTIONS}
_PRODUCTS = np.dot, np.matmul
_OF_THREE = {np.where: where, np.clip: CLIP}
_OF_FILES: dict[Any, Any] = {np.load: files.load, np.save: files.save}
_VIEWS = Family.TRANSPOSE, Family.RESHAPE, Family.VIEW
# These are written in terms of ufuncs, and so gain from ours.
_MADE_OF_UFUNCS = {*_REDUCTIONS, np.std, np.var, np.ptp, np.average, np.diff, np.gradient, np.clip}
_MADE_OF_UFUNCS |= {np.isclose, np.allclose, np.sinc, np.polyval, np.trapezoid, np.angle, np.outer}
# These make one of our arrays even of NumPy's own, as a view of it.
_CONVERSIONS = {np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray}
_CONVERSIONS |= {np.asarray_chkfinite, np.require}
_GIVE_NEW: dict[Any, int] = dict.fromkeys(
    [np.zeros, np.ones, np.empty, np.dot, np.outer, np.vdot], 2
)
_GIVE_NEW |= {np.arange: 3, np.zeros_like: 2, np.empty_like: 2, np.copy: 1, np.array: 2}
_NOT_NUMERIC = Family.OTHER, Family.EXPORT, Family.DTYPE_QUERY
_ONLY_READ = {np.diff, np.cross, np.vdot, np.zeros, np.ones, np.arange, np.linspace}
_ONLY_READ |= {np.eye, np.asarray, np.tril, np.triu}


def role_of(function: Function) -> tuple[Role, int]:
    """What an expression may trust the function with, and with how many operands at most."""
    fn = function.canonical
    if is_numpys_elementwise(fn) or fn in _OF_THREE or fn is np.roll:
        return Role.GIVES_PENDING, getattr(fn, "nin", 3)
    if fn in _REDUCTIONS or fn in _PRODUCTS:
        return Role.TAKES_PENDING, 2
    is_known = function.family not in _NOT_NUMERIC or fn in _ONLY_READ
    if not is_known or fn is np.nan_to_num or fn is not function.call:
        return Role.UNKNOWN, 0
    return Role.READS, int(min(place_of_out(fn), 3))


def most_plain_operands(function: Function) -> int:
    """With at most this many arguments, a call has no `out`, and gives a new array or a scalar."""
    fn = function.call
    if type(fn) is np.ufunc:
        return fn.nin if fn.nout == 1 else -1
    if function.family is Family.REDUCTION and fn is function.canonical:
        return 2
    return _GIVE_NEW.get(function.canonical, -1)


def host_call(function: Function) -> HostCall:
    """The way in which calls of this function go."""
    fn, canonical = function.call, function.canonical
    numpys = numpys_own(function.via(_OF_FILES.get(canonical, fn)))
    if is_numpys_elementwise(fn) or canonical in _OF_THREE:
        return _fused(_OF_THREE.get(canonical, fn), numpys)
    if canonical in _PRODUCTS:
        return _multiplying(_waking_blas(numpys))
    if canonical is np.tensordot or function.family is Family.LINALG:
        return _waking_blas(numpys)
    if canonical is np.roll:
        return _rolling(numpys)
    if canonical is np.copyto:
        return _copying(numpys)
    if (routine := entry_of(function).routine) is not None:
        return _by_routine(functools.partial(routine, function), numpys)
    return _reducing(_REDUCTIONS[canonical], numpys) if canonical in _REDUCTIONS else numpys


def numpys_own(function: Function) -> HostCall:
    """NumPy's code is quickest on its own arrays, so ours keep their class only where that pays."""
    fn, is_conversion = function.call, function.canonical in _CONVERSIONS
    gains = function.canonical in _MADE_OF_UFUNCS or function.canonical is np.ufunc.reduce
    keeps_class_from = 0 if function.family in _VIEWS else LARGE if gains else math.inf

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


def _fused(op: Any, numpys: HostCall) -> HostCall:
    count = getattr(op, "nin", 3)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        # `clip` makes an array of its first argument, even of one of Python's numbers.
        if (
            may_be_large(args)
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


def _reducing(name: str, numpys: HostCall) -> HostCall:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        if args and type(args[0]) is Pending:
            return relay_at(frame)(getattr(args[0], name), args[1:], kwargs)
        if args and type(args[0]) is _PLAIN and args[0].size >= LARGE:
            args = _view(args[0], Hosted._public), *args[1:]
        return numpys(args, kwargs, frame)

    return call


def _multiplying(numpys: HostCall) -> HostCall:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        is_plain = len(args) == 2 and not kwargs
        result = ops.run_product(args[0], args[1], frame) if is_plain else NotImplemented
        return numpys(args, kwargs, frame) if result is NotImplemented else result

    return call


def _waking_blas(numpys: HostCall) -> HostCall:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        result = numpys(args, kwargs, frame)
        if any(isinstance(x, _PLAIN) and x.size >= LARGE // 4 for x in args):
            blas_lender.note_product()
        return result

    return call


def _rolling(numpys: HostCall) -> HostCall:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        is_plain = (
            2 <= len(args) + len(kwargs) <= 3
            and [*kwargs] == ["shift", "axis"][len(args) - 1 :][: len(kwargs)]
        )
        result = ops.run_roll(frame, *args, **kwargs) if args and is_plain else NotImplemented
        return numpys(args, kwargs, frame) if result is NotImplemented else result

    return call


def _copying(numpys: HostCall) -> HostCall:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        if len(args) == 2 and not kwargs and all(isinstance(x, _PLAIN) for x in args):
            out, x = args
            is_plain = x.size >= LARGE and x.dtype == out.dtype
            if is_plain and run_elementwise(cast, [x], frame, out, x.dtype) is not NotImplemented:
                return None
        return numpys(args, kwargs, frame)

    return call


def _by_routine(routine: Callable[..., Any], numpys: HostCall) -> HostCall:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        size = 0
        for x in args:
            if type(x) is list or type(x) is tuple:
                size += (
                    x[0].size * len(x)
                    if 0 < len(x) <= _MOST_JOINED and isinstance(x[0], _PLAIN)
                    else 0
                )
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
    """NotImplemented if NumPy must make the call, as it must to raise or warn in its own words."""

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
