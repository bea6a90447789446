"""`ndarray`: the public class of host arrays, and their ties to a device."""

from __future__ import annotations

import abc
import copyreg
import pkgutil
import sys
import types
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Hosted, host_value_of
from parallel_device._driver.device import ParallelDevice
from parallel_device._driver.tensor import ParallelTensor
from parallel_device._functions.description import Function
from parallel_device._functions.operand import Operand
from parallel_device._host.array import HostArray
from parallel_device._host.consumers import trust_arrays_of
from parallel_device._host.ops import ours
from parallel_device._host.relays import callers_frame
from parallel_device._sharding.array import ShardedArray, ShardedTemplate, shard, tiled_of
from parallel_device._sharding.homes import NO_DEVICE, Home
from parallel_device._sharding.tiling import Spec, Tiling
from parallel_device.numpy import _indexing
from parallel_device.numpy._arguments import SCALARS
from parallel_device.numpy._calls import apply
from parallel_device.numpy._conversion import moved
from parallel_device.numpy._gathering import is_library
from parallel_device.numpy._operators import operators
from parallel_device.numpy._placed import Bound, Placed, from_tiled, home_of, on_host, open_home

_BASIC_ITEMS = {*SCALARS, slice, str, type(None), type(...)}


class _UfuncBase(np.ndarray[Any, Any]):
    """A subclass's hook usually views its operands as `np.ndarray`, and calls this with them."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = nests.map_leaves(host_value_of, (args, kwargs))
        return ours(super().__array_ufunc__(ufunc, method, *args, **kwargs))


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
            return issubclass(subclass, (np.ndarray, Placed))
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
    def device(self) -> ParallelDevice:  # type: ignore[override]
        """With none named, threads. An installed package is told "cpu", as NumPy would tell it."""
        return "cpu" if is_library(callers_frame()) else home_of(self).device  # type: ignore[return-value]

    @property
    def spec(self) -> Spec:
        """As a `ShardedArray`'s. It is None for a host array."""
        return None

    @property
    def local(self) -> ParallelTensor:
        """Each rank's block, as it is now."""
        return self._sharded().local

    def numpy(self) -> Array:
        """A copy of the whole array, as NumPy's own."""
        return np.array(self)

    def reshard(self, spec: Spec) -> Any:
        """A split copy, divided evenly as `spec` says, however small it is."""
        home = open_home(home_of(self))
        home = home if home.is_named else Home.on(home.device)
        return from_tiled(tiled_of(shard(self, home.device, spec)), home)

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        """The array on that device. It is split there if it is large enough."""
        if isinstance(device, ParallelDevice):
            return moved(self, Home.for_argument(device))
        return np.ndarray.to_device(self, device, stream=stream)

    def __array_namespace__(self, /, *, api_version: Any = None) -> Any:
        numpys = super().__array_namespace__(api_version=api_version)
        return numpys if is_library(callers_frame()) else sys.modules[__package__]

    def _home_engine(self) -> Any:
        return open_home(home_of(self)).engine

    def _sharded(self) -> ShardedArray:
        return shard(self, open_home(home_of(self)).device, None)

    def _room(self, engine: Any) -> ShardedTemplate | None:
        tiling = Tiling.of(engine.layout, self.shape, None)
        return ShardedTemplate(tiling) if self.flags.writeable else None


class BoundArray(ndarray, Bound):
    """A host array on a named device, where large results of it are split."""

    __slots__ = ("_home",)
    __module__ = __package__

    locals().update(operators())
    dot, take, repeat = Operand.dot, Operand.take, Operand.repeat
    __array_ufunc__ = Operand.__array_ufunc__

    def __array_finalize__(self, source: Any, /) -> None:
        self._home = source._home if type(source) is BoundArray else NO_DEVICE

    def __getitem__(self, index: Any) -> Any:
        if _BASIC_ITEMS.issuperset(map(type, index if type(index) is tuple else (index,))):
            return np.ndarray.__getitem__(self, index)
        return apply(_indexing.GETITEM, (self, index), {})

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: Any = None, /) -> Any:
        result = super().__array_wrap__(host_value_of(array), context, return_scalar)
        return on_host(host_value_of(result), self._home) if isinstance(result, Hosted) else result

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return apply(function, args, kwargs)


Hosted._public, Bound._own_class = ndarray, BoundArray
trust_arrays_of(ndarray)
# Some libraries store an array's class beside its data, which must still need only NumPy to load.
copyreg.pickle(_NumpysClass, lambda cls: (pkgutil.resolve_name, ("numpy:ndarray",)))
