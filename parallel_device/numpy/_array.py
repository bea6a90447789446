"""`SplitArray`: an array whose blocks are on a named device's ranks, and which acts as NumPy's."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from collections.abc import Collection, Iterator
from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import Array, read_only
from parallel_device._base.running import running
from parallel_device._driver.device import ParallelDevice
from parallel_device._driver.distributed import refuse_distributed, take_apart
from parallel_device._driver.tensor import ParallelTensor
from parallel_device._functions.description import Function
from parallel_device._functions.operand import Operand
from parallel_device._functions.table import describe
from parallel_device._host.flags import Flags
from parallel_device._rank.handles import record_of
from parallel_device._sharding.array import ShardedArray, ShardedTemplate, card_of, shard, tiled_of
from parallel_device._sharding.fusion import access
from parallel_device._sharding.placement import Placement, using_placement
from parallel_device._sharding.tiling import Spec, Tiling
from parallel_device.errors import ParallelDeviceError
from parallel_device.numpy import _creation, _indexing, _reductions  # noqa: F401  It has handlers.
from parallel_device.numpy._callers import (
    is_asked_for_a_mask,
    is_asked_for_numpys_class,
    is_shuffling,
)
from parallel_device.numpy._calls import apply
from parallel_device.numpy._conversion import array, move_to
from parallel_device.numpy._flat import Flat
from parallel_device.numpy._gathering import gathered
from parallel_device.numpy._in_driver import call_from_users_line
from parallel_device.numpy._operators import operators
from parallel_device.numpy._orders import layout_stand_in
from parallel_device.numpy._placing import (
    SplitBase,
    from_tiled,
    lazy_snapshot,
    snapshot,
    split,
    view_of,
)
from parallel_device.numpy._queries import edges_of
from parallel_device.numpy._scalars import for_caller, note_asker, standard_packages

_FOREIGN_SHUFFLE = (
    "NumPy's own shuffle would repeat some rows of a split array and drop others. Use a generator "
    "from parallel_device.numpy.random."
)
_NOT_FOR_NUMBA = (
    "Numba cannot take a split array, whose memory is on the ranks. Pass x.numpy(), and assign "
    "any changes back with x[...] = copy; or make the array with no device named."
)


class SplitArray(SplitBase):
    """An array that can be viewed and written to as NumPy's, but has no memory in the driver."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    locals().update(operators())

    # Where it is

    @property
    def device(self) -> ParallelDevice:
        return self._placement.device

    @property
    def spec(self) -> Spec:
        """As a `ShardedArray`'s."""
        return lazy_snapshot(self, may_be_kept=False).tiling.spec

    @property
    def local(self) -> ParallelTensor:
        """Each rank's block, as it is now."""
        return self._sharded().local

    def reshard(self, spec: Spec) -> Any:
        """A copy, divided evenly as `spec` says, however small it is."""
        return from_tiled(tiled_of(shard(self, self.device, spec)), self._placement)

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        return self if device == "cpu" else move_to(self, Placement.for_argument(device))

    # Indexing

    def __getitem__(self, index: Any) -> Any:
        if running.context is not None:
            return self._value()[index]
        result = _indexing.get_item(self, index)
        return for_caller(result, self) if standard_packages else result

    def __setitem__(self, index: Any, value: Any) -> None:
        is_own_row = type(index) is int and type(value) is SplitArray and value._base is not None
        if is_own_row and is_shuffling(sys._getframe(1)):
            raise TypeError(_FOREIGN_SHUFFLE)
        _indexing.set_item(self, index, value)

    def __delitem__(self, index: Any) -> None:
        raise ValueError("cannot delete array elements")

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise TypeError("len() of unsized object")
        return int(shape[0])

    def numpy(self) -> Array:
        """A copy of the whole array, on the driver."""
        return super().numpy() if running.context is None else np.array(self._value())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    # Attributes

    def _set_shape(self, shape: Any) -> None:
        _warn_as_numpy("shape", 0)
        try:
            self._become(self.reshape(shape, copy=False))
        except ValueError:
            self.reshape(shape)
            raise AttributeError("Incompatible shape for in-place modification.") from None

    def _set_dtype(self, dtype: Any) -> None:
        _warn_as_numpy("dtype", float)
        self._become(self.view(dtype))

    @property
    def base(self) -> Any:
        return self._base

    @property
    def flags(self) -> Any:
        return Flags(self, layout_stand_in(self, self._is_writeable).flags)

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of the copy that other libraries get, to which they may well apply them."""
        return access.strides_of_copy(self._view, self.itemsize)

    @property
    def flat(self) -> Any:
        return Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[...] = value

    def _set_real(self, value: Any) -> None:
        self.real[...] = value

    def _set_imag(self, value: Any) -> None:
        np.empty(0, self.dtype).imag = 0  # It raises for real numbers.
        self.imag[...] = value

    shape: Any = cast(property, SplitBase.shape).setter(_set_shape)
    dtype: Any = cast(property, SplitBase.dtype).setter(_set_dtype)
    real: Any = SplitBase.real.setter(_set_real)
    imag: Any = SplitBase.imag.setter(_set_imag)

    def setflags(self, write: Any = None, align: Any = None, uic: Any = None) -> None:
        if write and not self._is_writeable and not self._may_become_writeable():
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        if write is not None:
            self._is_writeable = bool(write)

    def _may_become_writeable(self) -> bool:
        if (base := self._base) is None:
            return True
        is_plain = base._memory is self._memory and self._view.compact() == self._view
        return is_plain and base._is_writeable

    def conj(self, out: Any = None, /) -> Any:
        return self if self.dtype.kind in "biuf" and out is None else np.conjugate(self, out)

    conjugate = conj

    # Methods that write

    def fill(self, value: Any) -> None:
        element = np.empty((), self.dtype)
        element.fill(gathered(value))
        self[...] = element

    def sort(self, axis: Any = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, operator.index(axis), *args, **kwargs)

    def partition(self, kth: Any, axis: Any = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, kth, operator.index(axis), *args, **kwargs)

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        np.put(cast(Array, self), indices, values, mode)

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        """If its size changes, views of it go on showing the old array."""
        if not shape or shape[0] is None:
            return
        if not self.flags.forc:
            raise ValueError("resize only works on single-segment arrays")
        shape = np.empty(shape[0] if len(shape) == 1 else shape, "V0").shape
        order = "F" if self.flags.fnc else "C"
        if math.prod(shape) == self.size:
            return self._become(self.reshape(shape, order=order))
        with using_placement(self._placement):
            resized = _creation.zeros(shape, self.dtype, order)
        count = min(resized.size, self.size)
        resized.ravel(order)[:count] = self.ravel(order)[:count]
        is_writeable = self._is_writeable
        self._become(resized)
        self._is_writeable = is_writeable

    def byteswap(self, inplace: bool = False) -> Any:
        swapped = self.astype(self.dtype.newbyteorder()).view(self.dtype)
        if inplace:
            self[...] = swapped
        return self if inplace else swapped

    def setfield(self, value: Any, dtype: Any, offset: int = 0) -> None:
        whole = np.array(gathered(self, "setfield"))
        whole.setfield(gathered(value), dtype, offset)
        self[...] = whole

    # Values for the driver

    def item(self, *index: Any) -> Any:
        if not index:
            return self._one_array().item()
        place = index[0] if len(index) == 1 else index
        return (self[place] if isinstance(place, tuple) else self.flat[place]).item()

    def tolist(self) -> Any:
        return gathered(self, "tolist").tolist()

    def tobytes(self, order: Any = "C") -> bytes:
        return bytes(gathered(self, "tobytes").tobytes(order))

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def to_numpy(self) -> Array:
        """matplotlib looks for this method, and would otherwise take the rows for data sets."""
        return np.array(self)

    def __getattr__(self, name: str) -> Any:
        """The rest of NumPy's attributes, such as `tofile`, are a read-only copy's."""
        if name in ("_is_writeable", "_memory", "_view"):
            if (selection := self._selection) is not None:
                self._become(selection.array())
            return object.__getattribute__(self, name)
        if name == "_typ" and is_asked_for_a_mask(sys._getframe(1)):
            return "extension"
        if name == "_numba_type_":  # Numba quotes a ValueError in its own message.
            raise ValueError(_NOT_FOR_NUMBA)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'ndarray' object has no attribute {name!r}")
        if name in ("ctypes", "data"):
            raise AttributeError(
                f"A split array has no one address, and so no .{name}. Use .numpy()."
            )
        return getattr(read_only(gathered(self, name)), name)

    def __repr__(self) -> str:
        return self._shown(repr)

    def __str__(self) -> str:
        return self._shown(str)

    def _repr_html_(self) -> str | None:
        with contextlib.suppress(ParallelDeviceError):
            return card_of("ndarray", snapshot(self, may_be_kept=False), str(self))
        return None  # The notebook then shows `repr`, which says why.

    def __format__(self, spec: str) -> str:
        return format(self._one_array(), spec) if spec or not self.ndim else str(self)

    # Protocols

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray if is_asked_for_numpys_class(sys._getframe(1)) else SplitArray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Where NumPy's array would give a view, the copy is read-only: no write is lost unseen."""
        if copy is False:
            raise ValueError("Unable to avoid a copy, since the array is on several ranks.")
        # If the dtype adds axes, NumPy does that afterwards.
        dtype = None if dtype is None or np.dtype(dtype).shape else dtype
        result = np.asarray(whole := gathered(self), dtype)
        result.flags.writeable = bool(copy) or result is not whole
        return result

    def __array_function__(self, fn: Any, types: Collection[type], args: Any, kwargs: Any) -> Any:
        if not all(issubclass(kind, Operand | np.ndarray) for kind in types):
            return NotImplemented
        return apply(describe(fn, len(args)), args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        note_asker(sys._getframe(1), self._placement)
        return sys.modules[__package__]

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        if copy is False:
            raise BufferError("Unable to avoid a copy, since the array is on several ranks.")
        # Only the later versions of DLPack can say that memory is read-only.
        is_copy = copy or max_version is None or max_version[0] < 1
        return self.__array__(copy=is_copy or None).__dlpack__(copy=copy, **options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __copy__(self) -> Any:
        return self.copy(order="K")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy(order="K")

    def __reduce__(self) -> Any:
        return _unpickled, (self.numpy(),)

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = apply(function, args, kwargs)
        return for_caller(result, self, depth=2) if standard_packages else result

    def _for_step(self) -> Any:
        if (values := access.read_cached(view_of(self))) is not None and self._is_small():
            return np.asarray, (values,)
        return self._sharded()._for_step()

    def _value(self) -> Any:
        if running.context is None:
            return self._sharded()
        values = access.read_cached(view_of(self)) if self._is_small() else None
        return refuse_distributed() if values is None else read_only(values)

    def _is_small(self) -> bool:
        return bool(self.nbytes < self._placement.small_bytes)

    def _blocks(self) -> Any:
        return take_apart(self._sharded())

    def _placement_engine(self) -> Any:
        return self._memory.family.tape.engine

    def _room(self, engine: Any) -> Any:
        if not self.flags.writeable:
            return None
        if self._placement_engine() is not engine:
            record_of(self.local).check_on(engine.layout)
        tiling = self._memory.tiling_of(self._view)
        return ShardedTemplate(
            tiling or Tiling.of(engine.layout, self.shape, 0 if self.ndim else None)
        )

    def _sharded(self) -> ShardedArray:
        return ShardedArray(snapshot(self))

    def _one_array(self) -> Array:
        """For `bool`, `float` and the like, which refuse a larger array unseen."""
        return self.numpy() if self.size == 1 else np.empty(min(self.size, 2), self.dtype)

    def _shown(self, show: Any) -> str:
        try:
            return str(show(edges_of(self)))
        except ParallelDeviceError as error:
            if self._selection is not None:
                return f"array(unreadable: {error})"
            return f"array(shape={self.shape}, dtype={self.dtype}, unreadable: {error})"

    def _become(self, other: Any) -> None:
        other = other if isinstance(other, SplitBase) else split(gathered(other), self._placement)
        self._memory, self._view = other._memory, other._view
        self._is_writeable, self._selection = other._is_writeable, None


SplitBase.public = SplitArray


def _warn_as_numpy(attribute: str, value: Any) -> None:
    """Give the warning, if any, that NumPy gives for setting the attribute, as 2.5 does."""
    call_from_users_line(setattr, (np.empty(0), attribute, value), {})


def _unpickled(host: Array) -> Any:
    return host if running.context is not None else array(host)
