"""`ShardedArray`, and the ways to make one."""

from __future__ import annotations

import contextlib
import operator
import sys
import types
import warnings
from typing import Any, NoReturn, Self, cast

import numpy as np

from parallel_device._base import nests, notebook
from parallel_device._base.arrays import Array, as_array, host_value_of, is_array_like, value_of
from parallel_device._base.boxes import Box
from parallel_device._base.edges import printable
from parallel_device._base.text import rank_table, show_bytes, user_frame
from parallel_device._base.traced import tracing
from parallel_device._driver.device import ParallelDevice, host_array, usable_engine
from parallel_device._driver.distributed import Distributed
from parallel_device._driver.engine import Engine
from parallel_device._driver.tensor import ParallelTensor, check_holds_arrays
from parallel_device._functions.description import Function, makes_view
from parallel_device._functions.in_place import LONE_REFERENCES, InPlace, check_fits
from parallel_device._functions.operand import Operand, Value, check_pure, leave_to
from parallel_device._rank.commands import Run
from parallel_device._rank.handles import Handle, TensorRecord, record_of
from parallel_device._rank.layout import Layout
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.files.reading import read
from parallel_device._sharding.files.sliced import as_source, is_sliceable
from parallel_device._sharding.placement import default_placement
from parallel_device._sharding.tiled import Tiled, assemble, conform
from parallel_device._sharding.tiling import Spec, Tiling
from parallel_device._sharding.views import with_plain_bounds
from parallel_device.collectives._copies import check_copies
from parallel_device.errors import InvalidArgumentError, ParallelDeviceError

_LONE_MEMORY = sys.getrefcount(types.SimpleNamespace(own=object()).own) + 1
_NOT_IN_PLACE = (
    "A ShardedArray is immutable, so this operator made a new one, which the other references to "
    "the old one and its slices will not see. Write x = x + y and store the result where it is "
    "needed, or use a Variable."
)


class ShardedArray(Distributed, Value, InPlace):
    """One logical array, divided among the ranks of a device. Make one with `shard`.

    NumPy code gives the answer that it would give on the whole array, as a `ShardedArray`.
    """

    __slots__ = ("__weakref__", "_memory", "_record")

    def __init__(self, record: Tiled, memory: object = None) -> None:
        self._record = record
        self._memory = memory or object()  # Shared by the arrays that in NumPy would be views.

    @classmethod
    def from_local(cls, tensor: ParallelTensor, spec: Spec) -> ShardedArray:
        """The array whose blocks, as `spec` arranges them, are the components of `tensor`."""
        tensor = value_of(tensor)
        if not isinstance(tensor, ParallelTensor):
            raise InvalidArgumentError(
                f"from_local needs a tensor, but got {type(tensor).__name__}."
            )
        check_holds_arrays(tensor)
        array = assemble(tensor, spec)
        if array.tiling.unused:
            args = tensor, array.tiling.group(array.tiling.unused), "The tensor"
            array.engine.run(Run("from_local", check_copies, args))
        return ShardedArray(array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._record.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._record.dtype

    @property
    def spec(self) -> Spec:
        """A `P` on a device with a mesh. Otherwise the axis that is split, or None."""
        return self._record.tiling.spec

    @property
    def local(self) -> ParallelTensor:
        """Each rank's block."""
        blocks, is_piece = record_of(self._record.tensor), bool(self._record.tiling.used)
        blocks.wait()
        return ParallelTensor(TensorRecord(blocks.owner, blocks.parts, blocks.generation, is_piece))

    def reshard(self, spec: Spec) -> ShardedArray:
        """The same array, divided evenly as `spec` says."""
        tiling = Tiling.of(self._record.engine.layout, self.shape, spec)
        return ShardedArray(self._record.retiled(tiling))

    def numpy(self) -> Array:
        """The whole array, gathered on the driver."""
        return self._record.numpy()

    def __repr__(self) -> str:
        blocks = rank_table(dict(enumerate(map(_show, self._record.tiling.boxes()))))
        about = f"shape={self.shape}, dtype={self.dtype}, spec={self.spec},\n{blocks})"
        values = self._printable()
        return f"ShardedArray({about}" + ("" if values is None else f"\n{values!r}")

    def __str__(self) -> str:
        return repr(self) if (values := self._printable()) is None else str(values)

    def _repr_html_(self) -> str:
        values = self._printable()
        return card_of("ShardedArray", self._record, "" if values is None else str(values))

    def __reduce__(self) -> Any:
        return _unpickled, (self.numpy(), self.spec)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return super().__getitem__(tuple(map(with_plain_bounds, index)))
        return super().__getitem__(with_plain_bounds(index))

    def __index__(self) -> int:
        return operator.index(tiled_of(self._value()))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        unimplemented("Item assignment", "Sharded arrays are immutable; use np.where.")

    def __copy__(self) -> Self:
        return type(self)(self._record)

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def _printable(self) -> Array | None:
        with contextlib.suppress(ParallelDeviceError):  # It may be abstract, or lost.
            return printable(self.shape, lambda index: self._record[index].numpy())
        return None

    def _for_step(self) -> Any:
        return ShardedArray, (self._record,)

    def _value(self) -> Self:
        value_of(self._record)
        return self

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._value()
        check_pure(function, kwargs)
        if tracing.under_way and tracing.tracer.sees(args, kwargs):
            return tracing.tracer.call(function.canonical, args, kwargs)
        if function.canonical in (np.may_share_memory, np.shares_memory) and any(
            isinstance(x, np.ndarray) for x in args[:2]
        ):
            return False  # NumPy's `permutation` asks this of the copy that it has made.
        args, kwargs = nests.map_leaves(_as_argument, (args, kwargs))
        for leaf in nests.flatten_arguments(args, kwargs)[0]:
            if isinstance(leaf, Tiled):
                record_of(leaf.tensor).check_on(self._record.engine.layout)
            elif isinstance(leaf, Handle):
                raise InvalidArgumentError(
                    f"{function.name} was given both a ShardedArray and per-rank values, in a "
                    f"tensor or plain variable. Use the array's .local, or "
                    f"ShardedArray.from_local on the tensor."
                )
        result = leave_to(self._record, function, args, kwargs)
        memory = self._memory if args[0] is self._record and makes_view(function, args) else None

        def wrap(x: Any) -> Any:  # NumPy's scalars are copies.
            return ShardedArray(x, memory if x.ndim else None) if type(x) is Tiled else x

        return nests.map_leaves(wrap, result)

    def _update(self, ufunc: np.ufunc, other: Any, references: int) -> Any:
        result = ufunc(self, other)
        check_fits(ufunc.__name__, result, self)
        is_own_view = type(other) is ShardedArray and other._memory is self._memory  # noqa: SLF001
        references -= 2 * (other is self)
        views = sys.getrefcount(self._memory) - _LONE_MEMORY - (is_own_view and other is not self)
        if references > LONE_REFERENCES or views > 0:
            warnings.warn(_NOT_IN_PLACE, UserWarning, stacklevel=user_frame()[1])
        return result if result.dtype == self.dtype else result.astype(self.dtype)

    def _blocks(self) -> tuple[Handle, ShardedTemplate]:
        return self._record.tensor, ShardedTemplate(self._record.tiling)


class ShardedTemplate:
    """What a sharded variable remembers of its first value."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.shape = tiling, tiling.shape
        self.copies = tiling.group(tiling.unused if tiling.count(tiling.unused) > 1 else ())

    def boxes(self) -> list[Box]:
        return self.tiling.boxes()

    def wrap(self, tensor: Any) -> ShardedArray:
        return ShardedArray(Tiled(tensor, self.tiling))

    def on(self, layout: Layout) -> ShardedTemplate:
        return ShardedTemplate(self.tiling.on(layout))

    def fit(self, engine: Engine, value: Any) -> Handle:
        return conform(engine, tiled_of(value), self.tiling).tensor


def card_of(kind: str, x: Tiled, values: str) -> str:
    facts = {
        "shape": x.shape,
        "dtype": x.dtype,
        "size": show_bytes(x.nbytes),
        "spec": x.tiling.spec,
    }
    return notebook.card(kind, facts, values, notebook.picture_of_blocks(x.shape, x.tiling.boxes()))


def tiled_of(leaf: Any) -> Any:
    if isinstance(leaf, Distributed) and type(leaf) is not ShardedArray:
        leaf = value_of(leaf)
    return leaf._record if isinstance(leaf, ShardedArray) else leaf  # noqa: SLF001


def shard(array: Any, dev: ParallelDevice, spec: Spec = 0) -> ShardedArray:
    """Divide `array` among the ranks of `dev`.

    `spec` is an axis to split over all ranks, None to give each the whole, or a `P` that names mesh
    axes. A zarr array, an h5py dataset, a memory map or the like is read a piece at a time.
    """
    engine = usable_engine(dev, "shard")
    engine.refuse_if_nested("shard")
    if tracing.under_way and tracing.tracer.sees(array):
        return cast(ShardedArray, tracing.tracer.call(shard, (array, dev, spec), {}))
    array = host_value_of(array)
    if is_sliceable(array):
        tiling, source = Tiling.of(engine.layout, array.shape, spec), as_source(array)
        blocks = read(engine, source, tiling)
        return ShardedArray(blocks.transpose() if source.is_transposed else blocks)
    array = tiled_of(array) if isinstance(array, Distributed) else host_array(array)
    return ShardedArray(conform(engine, array, Tiling.of(engine.layout, array.shape, spec)))


def _unpickled(array: Array, spec: Spec) -> ShardedArray:
    """It goes to the default device, whose mesh may lack the axes that it was split over."""
    dev = default_placement().device
    with contextlib.suppress(InvalidArgumentError):
        return shard(array, dev, spec)
    return shard(array, dev)


def _as_argument(leaf: Any) -> Any:
    """Rules know an array by its `ndim`, so whatever NumPy would take for one becomes one."""
    if isinstance(leaf, Operand):
        return tiled_of(value_of(host_value_of(leaf)))
    is_subclass = isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray
    return as_array(leaf) if is_subclass or is_array_like(leaf) else leaf


def _show(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box) or '...'}]"
