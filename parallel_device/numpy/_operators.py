"""The operators of arrays on a named device."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import SCALARS, Hosted, host_value_of
from parallel_device._functions.operand import Operand
from parallel_device._functions.table import describe
from parallel_device._host.ops import ARITHMETIC, COMPARISONS
from parallel_device._host.relays import callers_relay
from parallel_device.numpy._calls import apply
from parallel_device.numpy._elementwise import record_plainly
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._in_driver import from_numpy, has_own_arithmetic
from parallel_device.numpy._placing import OURS, SplitBase, adopt_result, placement_of, small_value
from parallel_device.numpy._scalars import for_caller, standard_packages

Method = Callable[..., Any]

_IN_PLACE = ARITHMETIC | {"matmul": np.matmul}


def operators() -> dict[str, Method]:
    """The operators of both split and bound arrays, by name."""
    names = [*_IN_PLACE, *(f"r{name}" for name in _IN_PLACE), *COMPARISONS]
    in_place = {f"__i{name}__": _in_place(name, ufunc) for name, ufunc in _IN_PLACE.items()}
    return {f"__{name}__": _binary(f"__{name}__") for name in names} | in_place


def _binary(name: str) -> Method:
    ours, numpys = getattr(Operand, name), getattr(np.ndarray, name)
    is_reflected = not hasattr(operator, name)
    pythons = getattr(operator, name.replace("r", "", is_reflected))

    ufunc = (ARITHMETIC | COMPARISONS).get(name.strip("_")[is_reflected:])

    def method(self: Any, other: Any) -> Any:
        if ufunc is not None and type(self) is SplitBase.public:
            result = record_plainly(ufunc, (other, self) if is_reflected else (self, other))
            if result is not None:
                return result
        is_scalar = type(other) in SCALARS
        if isinstance(self, Hosted) and (is_scalar or _are_alike(self, other)):
            result = callers_relay()(numpys, (host_value_of(self), host_value_of(other)))
            if type(result) is np.ndarray:
                result = adopt_result(result, placement_of(self))
        elif is_scalar or isinstance(other, OURS) or not has_own_arithmetic(other):
            result = ours(self, other)
        else:
            host = gathered(self, f"An operator with a {type(other).__name__}")
            result = pythons(other, host) if is_reflected else pythons(host, other)
            result = from_numpy(result, [], [], self._placement)
        return for_caller(result, self) if standard_packages else result

    return method


def _are_alike(x: Hosted, other: Any) -> bool:
    """Whether the two are host arrays of which no operator makes anything larger."""
    return isinstance(other, Hosted) and x.shape == other.shape


def _in_place(name: str, ufunc: np.ufunc) -> Method:
    numpys, function = getattr(operator, f"__i{name}__"), describe(ufunc)

    def method(self: Any, other: Any) -> Any:
        if isinstance(self, Hosted):
            if type(other) in SCALARS or isinstance(other, Hosted):
                callers_relay()(numpys, (host_value_of(self), host_value_of(other)))
                return self
        elif not self._selection and (plain := _small(other)) is not None:
            old = small_value(self)
            if old is not None:
                self[...] = callers_relay()(numpys, (old.copy(), plain))
                return self
        if getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        if ufunc is np.matmul and np.ndim(other) < 2:
            raise ValueError("In-place matrix multiplication needs a second operand of two axes.")
        return apply(function, (self, other), {"out": (self,)})

    return method


def _small(x: Any) -> Any:
    """The values of an operand that is small and can be read without a step, or else None."""
    if isinstance(x, SplitBase):
        return small_value(x)
    return host_value_of(x) if type(x) in SCALARS or isinstance(x, Hosted) else None
