"""NumPy's public functions, each wrapped on first use so that it takes and gives our arrays."""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import SIMPLE_TYPES, Hosted
from parallel_device._base.lifetime import this_process
from parallel_device._base.running import running
from parallel_device._base.traced import tracing
from parallel_device._functions.description import Function
from parallel_device._functions.registry import entry_of
from parallel_device._functions.table import describe
from parallel_device._host.calls import host_call, most_plain_operands, role_of
from parallel_device._host.expressions import LARGE
from parallel_device._host.relays import callers_frame, callers_relay
from parallel_device._host.scopes import TrustedFunction
from parallel_device.numpy import _standard  # noqa: F401  It registers the extensions.

Call = Callable[..., Any]

_PLAIN = np.ndarray
_WARNS = "random_integers"  # So it needs a relay.
_UFUNC_METHODS = "reduce", "accumulate", "reduceat", "outer", "at"


class Wrapper(TrustedFunction):
    """Our form of a NumPy function, which passes for NumPy's to `==`, as a key and to Numba.

    A call that involves a named device goes to `on_devices`, if given, or else by the registry.
    """

    def __init__(
        self, fn: Call, on_devices: Call | None = None, function: Function | None = None
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._on_devices, self._function = fn, on_devices, function or describe(fn)
        self._host_call = host_call(self._function)
        self._most_plain = most_plain_operands(self._function)
        self._extension = entry_of(self._function).extension
        self.role, self.most_operands = role_of(self._function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) > self._most_plain or this_process.may_use_devices:
            return self._call(args, kwargs, callers_frame())
        # The short way, for scalars and small arrays, where each call of ours would show.
        public, given, size = Hosted._public, [], 1
        for x in args:
            if (kind := type(x)) is public:
                size, x = size * x.size, x.view(_PLAIN)
            elif kind not in SIMPLE_TYPES:
                size = LARGE
                break
            given.append(x)
        if size >= LARGE:
            return self._call(args, kwargs, callers_frame())
        result = callers_relay()(self._fn, given)
        return result.view(public) if type(result) is _PLAIN else result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], frame: types.FrameType) -> Any:
        if self._extension and (result := self._extension(self, *args, **kwargs)) is not None:
            return result
        if running.context is not None:
            if not (tracing.under_way and tracing.tracer.sees(args, kwargs)):
                return device_side().call_in_step(self._fn, args, kwargs)
        elif not (this_process.may_use_devices and involves_device(args, kwargs)):
            return self._host_call(args, kwargs, frame)
        return device_side().call(self, self._function, self._on_devices, args, kwargs)

    @property
    def _numba_type_(self) -> Any:
        context = sys.modules["numba.core.registry"].cpu_target.typing_context
        context.refresh()
        return context.resolve_value_type(self._fn)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_fn"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self._fn == (other._fn if isinstance(other, Wrapper) else other))

    def __hash__(self) -> int:
        return hash(self._fn)

    def __repr__(self) -> str:
        return repr(self._fn)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As NumPy's own, so that a pickle needs nothing else."""
        if (path := vars(self).get("path")) is None:
            return operator.itemgetter(0), ((self._fn,),)
        return pkgutil.resolve_name, (path,)

    def __copy__(self) -> Wrapper:
        return self

    def __deepcopy__(self, memo: object) -> Wrapper:
        return self


class _Binding(Wrapper):
    """For a function that, as an attribute of a class, becomes a method."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class _Ufunc(Wrapper):
    """A wrapper that passes for a ufunc to `isinstance` too."""

    def __init__(self, ufunc: np.ufunc) -> None:
        super().__init__(ufunc)
        vars(self).update({name: Wrapper(getattr(ufunc, name)) for name in _UFUNC_METHODS})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ufunc


class _GlobalDraw(Wrapper):
    """For a method of NumPy's global generator, which programs call in their innermost loops."""

    def __init__(self, fn: Call, *options: Any, **named: Any) -> None:
        super().__init__(fn, *options, **named)
        names = list(inspect.signature(fn).parameters)
        self._before_size = names.index("size") if "size" in names else 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) <= self._before_size:
            for x in args:
                if type(x) is not int and type(x) is not float:
                    break
            else:
                return self._fn(*args)
        return self._call(args, kwargs, callers_frame())


def wrap(fn: Call, *options: Any, **named: Any) -> Any:
    """The `Wrapper` for one of NumPy's functions, or another library's ufunc."""
    if isinstance(fn, np.ufunc):
        return _Ufunc(fn)
    if type(getattr(fn, "__self__", None)).__name__ == "RandomState" and fn.__name__ != _WARNS:
        return _GlobalDraw(fn, *options, **named)
    is_binding = hasattr(type(fn), "__get__") and not isinstance(fn, types.MethodType)
    return (_Binding if is_binding else Wrapper)(fn, *options, **named)


def involves_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call's result belongs on a named device, or one of its arguments is there."""
    return bool(this_process.may_use_devices and device_side().involves_device(args, kwargs))


@functools.cache
def device_side() -> Any:
    """The code for named devices. It is most of the library, so it is imported on first use."""
    return importlib.import_module("parallel_device.numpy._device_side")
