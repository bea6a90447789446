"""`ndarray`: the public class of host arrays."""

from __future__ import annotations

import abc
import copyreg
import pkgutil
import sys
import types
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Hosted, Split, host_value_of
from parallel_device._host.array import HostArray
from parallel_device._host.relays import callers_frame
from parallel_device._host.scopes import trust_arrays_of
from parallel_device._host.wrapping import to_hosted
from parallel_device.numpy._callers import is_library
from parallel_device.numpy._namespace import device_side


class _UfuncBase(np.ndarray[Any, Any]):
    """The base of a subclass with a ufunc hook, whose `np.ndarray` views are really ours."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *args: Any, **kwargs: Any) -> Any:
        if type(kwargs.get("out")) is tuple:
            kwargs["out"] = tuple(map(host_value_of, kwargs["out"]))
        kwargs = {name: host_value_of(x) for name, x in kwargs.items()}
        args = tuple(map(host_value_of, args))
        return to_hosted(super().__array_ufunc__(ufunc, method, *args, **kwargs))


class _NumpysClass(abc.ABCMeta):
    """In a program whose import has changed, `np.ndarray` must go on meaning every array.

    Being an `ABCMeta` lets a program's subclass have an abstract base too.
    """

    def __new__(cls, name: str, bases: Any, members: dict[str, Any], /, **options: Any) -> Any:
        """A program's subclass derives from NumPy's own class, and so behaves just as it did."""
        if members.get("__module__") == __package__:
            return type.__new__(cls, name, bases, members, **options)
        numpys = _UfuncBase if "__array_ufunc__" in members else np.ndarray
        bases = tuple(numpys if type(base) is cls else base for base in bases)
        return types.prepare_class(name, bases)[0](name, bases, members, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance)) or cls.__subclasscheck__(instance.__class__)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if cls is ndarray:
            return issubclass(subclass, (np.ndarray, Split))
        return type.__subclasscheck__(cls, subclass)

    # So that `type(x) == np.ndarray`, and a library's table of types, hold for either class.
    # NumPy looks up the type of every array that it is given, so both are built-in functions.
    __eq__ = (np.ndarray,).__contains__
    __hash__ = hash(np.ndarray).__index__


class ndarray(HostArray, metaclass=_NumpysClass):
    """A `numpy.ndarray` whose large expressions are fused, and run on all cores.

    `isinstance(x, ndarray)` is also true of NumPy's own arrays and of split ones, which have these
    members too.
    """

    __slots__ = ()
    __module__ = __package__

    @property
    def device(self) -> Any:
        """With none named, threads. An installed package is told "cpu", as NumPy would tell it."""
        return "cpu" if is_library(callers_frame()) else device_side().device_of(self)

    @property
    def spec(self) -> None:
        """As a `ShardedArray`'s. It is None for a host array."""
        return None

    @property
    def local(self) -> Any:
        """Each rank's block, as it is now."""
        return self._sharded().local

    def numpy(self) -> Array:
        """A copy of the whole array, as NumPy's own."""
        return np.array(self)

    def reshard(self, spec: Any) -> Any:
        """A split copy, divided evenly as `spec` says, however small it is."""
        return device_side().reshard(self, spec)

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        """The array on that device. It is split there if it is large enough."""
        return device_side().to_device(self, device, stream)

    def __array_namespace__(self, /, *, api_version: Any = None) -> Any:
        numpys = super().__array_namespace__(api_version=api_version)
        return numpys if is_library(callers_frame()) else sys.modules[__package__]

    def _placement_engine(self) -> Any:
        return device_side().open_placement_of(self).engine

    def _sharded(self) -> Any:
        return device_side().replicate(self)

    def _room(self, engine: Any) -> Any:
        return device_side().replicated_template(self, engine) if self.flags.writeable else None


Hosted._public = ndarray
trust_arrays_of(ndarray)
# Some libraries store an array's class beside its data, which must still need only NumPy to load.
copyreg.pickle(_NumpysClass, lambda cls: (pkgutil.resolve_name, ("numpy:ndarray",)))
