"""`HostArray`: NumPy's array, whose large ops are ours and whose small ones cost little more.

It always overrides the operators, though that is most of a small op's cost. NumPy's own would not
let a matrix or a masked array on the right go first, as it does beside a plain array.
"""

from __future__ import annotations

import functools
import operator
import sys
from types import FrameType
from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import SCALARS, Array, Hosted
from parallel_device._functions.registry import entry_of
from parallel_device._functions.table import describe
from parallel_device._host import ops, reductions
from parallel_device._host.calls import LEAST_FOR_A_ROUTINE, try_routine
from parallel_device._host.expressions import LARGE
from parallel_device._host.flags import Flags
from parallel_device._host.index_hooks import index_hooks
from parallel_device._host.memory import Lease
from parallel_device._host.ops import Method, Pending, run_operator
from parallel_device._host.relays import callers_frame, callers_relay, relay_at
from parallel_device._host.routines import masks
from parallel_device._host.wrapping import to_hosted, to_plain
from parallel_device._kernels.borrowing import blas_lender

_LEAST_TABLE_BYTES = 4 * 1024 * 1024  # From the cache, one thread reads as fast as it stores.
_take = functools.partial(cast(Method, entry_of(describe(np.take)).routine), describe(np.take))
_PLAIN, _view = np.ndarray, np.ndarray.view
_real_base, _real_flags = _PLAIN.base.__get__, _PLAIN.flags.__get__
# NumPy 2.5 warns if the attribute is set, and offers this method to subclasses.
_set_dtype = vars(_PLAIN).get("_set_dtype") or vars(_PLAIN)["dtype"].__set__


def _binary(name: str, ufunc: Any, form: str = "") -> Method:
    """The operator `__{form}{name}__`, where the form is "r" if reflected and "i" if in place."""
    own_name = f"__{form}{name}__"
    numpys = getattr(_PLAIN, own_name)
    # Python itself then lets a subclass, such as a matrix, go first, as it would before NumPy's.
    on_plain = getattr(operator, own_name, numpys) if not form and name != "divmod" else numpys
    is_reflected, is_in_place = form == "r", form == "i"

    def method(self: Any, other: Any, modulus: Any = None, /) -> Any:
        kind, public = type(other), Hosted._public
        if modulus is not None:
            return numpys(self, other, modulus)
        if type(self) is not public:  # A user's subclass has named our class.
            return numpys(self, other)
        if kind is public or kind is _PLAIN:
            size, other = self.size, other.view(_PLAIN)
            is_large = size * other.size >= LARGE and (size >= LARGE or self.shape != other.shape)
        elif kind in SCALARS:
            is_large = self.size >= LARGE
        else:
            return in_general(self, other, kind is Pending, callers_frame())
        if is_large:
            return in_general(self, other, True, callers_frame())
        # The short way, for small arrays, where each call and test of ours would show.
        result = callers_relay()(on_plain, (self.view(_PLAIN), other))
        if is_in_place:
            return self
        return result.view(public) if type(result) is _PLAIN else to_hosted(result)

    def in_general(self: Any, other: Any, is_large: bool, frame: FrameType) -> Any:
        if is_large and ufunc is not None:
            operands = (other, self) if is_reflected else (self, other)
            result = run_operator(ufunc, operands, frame, self if is_in_place else None)
            if result is not NotImplemented:
                return result
        other = to_plain(other) if is_large else other
        result = relay_at(frame)(on_plain, (own := self.view(_PLAIN), other))
        if is_large and ufunc is np.matmul and self.size >= LARGE // 4:
            blas_lender.note_product()
        if result is own:
            return self
        return to_hosted(result) if type(result) in (_PLAIN, tuple) else result

    method.__name__ = method.__qualname__ = own_name
    return method


def _unary(name: str, ufunc: np.ufunc) -> Method:
    numpys = getattr(_PLAIN, f"__{name}__")

    def method(self: Any) -> Any:
        if type(self) is not Hosted._public:
            return numpys(self)
        if self.size >= LARGE:
            result = run_operator(ufunc, (self,), callers_frame())
            if result is not NotImplemented:
                return result
        return to_hosted(callers_relay()(numpys, (_view(self, _PLAIN),)))

    return method


def _on_plain(name: str, gives_arrays: bool = False) -> Method:
    """Make a method that runs on a plain view, since it would otherwise show the subclass."""
    numpys = getattr(_PLAIN, name)

    @functools.wraps(numpys)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = numpys(to_plain(self), *args, **kwargs)
        return to_hosted(result) if gives_arrays and isinstance(self, Hosted) else result

    return method


def _reduction(name: str, least: int) -> Method:
    """Make a reducing method, which goes through our ufunc hook only from `least` elements."""
    numpys = getattr(_PLAIN, name)

    @functools.wraps(numpys)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            self.size >= least
            or type(self) is not Hosted._public
            or len(args) > 1
            or "out" in kwargs
        ):
            return callers_relay()(numpys, (self, *args), kwargs)
        result = callers_relay()(numpys, (_view(self, _PLAIN), *args), kwargs)
        return _view(result, type(self)) if type(result) is _PLAIN else result

    return method


def _with_routine(fn: Any) -> Method:
    """Make the method that stands for `fn`, and tries that function's routine if it is large."""
    numpys, function = getattr(_PLAIN, fn.__name__), describe(fn)
    routine = functools.partial(cast(Method, entry_of(function).routine), function)
    may_warn = fn in (np.cumsum, np.cumprod)

    @functools.wraps(numpys)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.size >= LEAST_FOR_A_ROUTINE and type(self) is Hosted._public:
            result = try_routine(routine, (self, *args), kwargs)
            if result is not NotImplemented:
                return result
        if may_warn:
            return callers_relay()(numpys, (self, *args), kwargs)
        return numpys(self, *args, **kwargs)

    return method


class HostArray(Hosted):
    """An array whose operators are ours. Only `index_hooks` overrides NumPy's indexing.

    Most of these arrays are views of the plain array that NumPy returned. `base`, `flags` and
    `resize` keep that out of sight.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    # Below a plain array's, so that any other subclass decides the type of a result.
    __array_priority__ = -sys.float_info.min

    for _name, _ufunc in (ops.ARITHMETIC | {"matmul": np.matmul, "divmod": None}).items():
        for _form in ["", "r"] + ["i"] * (_name != "divmod"):
            locals()[f"__{_form}{_name}__"] = _binary(_name, _ufunc, _form)
    for _name, _ufunc in ops.COMPARISONS.items():
        locals()[f"__{_name}__"] = _binary(_name, _ufunc)
    for _name, _ufunc in ops.UNARY.items():
        locals()[f"__{_name}__"] = _unary(_name, _ufunc)
    del _name, _ufunc, _form

    __repr__, __str__ = _on_plain("__repr__"), _on_plain("__str__")
    __reduce__, __reduce_ex__ = _on_plain("__reduce__"), _on_plain("__reduce_ex__")
    nonzero, searchsorted = _on_plain("nonzero", True), _on_plain("searchsorted", True)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not Hosted._public and not isinstance(self, Hosted):
            return _PLAIN.__array_ufunc__(self, ufunc, method, *args, **kwargs)
        is_scalar_first = len(args) == 2 and type(args[0]) in SCALARS and method == "__call__"
        if is_scalar_first and not kwargs and self.size < LARGE:  # As in `scalar * array`.
            result = callers_relay()(ufunc, (args[0], self.view(_PLAIN)))
            return result.view(Hosted._public) if type(result) is _PLAIN else to_hosted(result)
        return ops.run_ufunc(ufunc, method, args, kwargs, callers_frame())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: Any = None, /) -> Any:
        if not isinstance(self, Hosted):
            return _PLAIN.__array_wrap__(self, array, context, bool(return_scalar))
        return to_hosted(_PLAIN.__array_wrap__(_view(self, _PLAIN), array, context, return_scalar))

    @functools.wraps(_PLAIN.astype)
    def astype(self, *args: Any, **kwargs: Any) -> Any:
        is_large = self.size >= LARGE and type(self) is Hosted._public
        if is_large and (result := ops.run_astype(self, args, kwargs, callers_frame())) is not None:
            return result
        return callers_relay()(_PLAIN.astype, (self, *args), kwargs)

    for _name in ops.REDUCTIONS:
        locals()[_name] = _reduction(_name, reductions.SMALLEST)
    std, var = _reduction("std", LARGE), _reduction("var", LARGE)
    del _name

    copy = _with_routine(np.copy)
    cumsum, cumprod = _with_routine(np.cumsum), _with_routine(np.cumprod)
    argmax, argmin, argsort = map(_with_routine, [np.argmax, np.argmin, np.argsort])

    def __sizeof__(self) -> int:
        is_owner = self.base is None and not _real_flags(self).owndata
        return _PLAIN.__sizeof__(self) + self.nbytes * is_owner

    @property
    def base(self) -> Any:
        base = _real_base(self)
        base = base.base if type(base) is _PLAIN else base
        return None if type(base) is Lease else base

    @property
    def flags(self) -> Any:
        flags = _real_flags(self)
        return flags if flags.owndata or self.base is not None else Flags(self, flags)

    @functools.wraps(_PLAIN.resize)
    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        others = sys.getrefcount(self) - _LONE_REFERENCES - (not _is_lent(self, callers_frame()))
        if operator.index(refcheck) and others > 0 and _is_other_size(self, shape):
            raise ValueError(
                "cannot resize an array that references or is referenced by another array in this "
                "way.\nUse the np.resize function or refcheck=False"
            )
        if self.base is None and not _real_flags(self).owndata and _is_other_size(self, shape):
            _take_ownership(self)
        _PLAIN.resize(self, *shape, refcheck=False)


def _read(x: Array, index: Array) -> Any:
    """`x[index]` for a large index, or NotImplemented."""
    if index.dtype == bool:
        return try_routine(masks.select, (x, index), {})
    is_worth_it = index.dtype.kind == "i" and x.nbytes >= _LEAST_TABLE_BYTES
    return try_routine(_take, (x, index, 0), {}) if is_worth_it else NotImplemented


def _write(x: Array, index: Array, value: Any) -> Any:
    is_array = isinstance(value, _PLAIN)
    return try_routine(masks.assign, (x, index, value), {}) if is_array else NotImplemented


index_hooks.read, index_hooks.write = _read, _write


def _is_other_size(x: Array, shape: tuple[Any, ...]) -> bool:
    wanted = shape[0] if len(shape) == 1 else shape or None
    return wanted is not None and np.empty(wanted, "V0").size != x.size


def _take_ownership(x: Array) -> None:
    """Give an array memory of its own, as only unpickling can, with the same values."""
    old = _view(x, _PLAIN)
    # Unpickling copies only a few bytes, and `resize` keeps the order of an array that has one.
    shape = (2, 2) if old.flags.fnc and old.itemsize < 250 else (0,)
    state: Any = np.zeros(shape, old.dtype, "F").__reduce__()[2]
    x.__setstate__(state)
    if x.dtype != old.dtype:
        _set_dtype(x, old.dtype)
    _PLAIN.resize(x, old.shape, refcheck=False)
    x[...] = old
    x.setflags(write=old.flags.writeable)


def _is_lent(x: Array, caller: FrameType) -> bool:
    """Whether `x` is a variable of the caller's, which Python 3.14 passes on uncounted."""
    code = caller.f_code
    names = set(code.co_varnames) - set(code.co_cellvars) if sys.version_info >= (3, 14) else ()
    return any(caller.f_locals.get(name) is x for name in names)


class _ResizeProbe:
    def count(self, *shape: Any, refcheck: bool = True) -> int:
        return sys.getrefcount(self)


_LONE_REFERENCES = _ResizeProbe().count()  # For an array that has no name.
