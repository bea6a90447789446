"""The base of components whose blocks are another library's arrays, in memory of their own."""

import contextlib
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import parallel_device._rank.ways  # noqa: F401
from parallel_device._base import nests
from parallel_device._base.arrays import (
    QUIET_BYTES,
    Array,
    Block,
    DType,
    Proxy,
    Shape,
    along,
    value_of,
)
from parallel_device._base.running import running
from parallel_device._base.text import show_bytes
from parallel_device._kernels.code import Instruction, cast
from parallel_device._kernels.float_errors import FloatErrors
from parallel_device._kernels.kernel import Kernel, kernel_for
from parallel_device._kernels.lowering import lower
from parallel_device._rank.adapter import Adapter, adapted, bare
from parallel_device._rank.commands import Command, Settings
from parallel_device._rank.component import Component, keep, map_arguments
from parallel_device._rank.context import current
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.meter import Meter
from parallel_device._rank.news import Outputs
from parallel_device._rank.waits import Waits
from parallel_device.errors import GatherWarning

# A GPU gives each result of a reduction to one group of threads, or each 32 that are adjacent. So a
# long reduction is cut into parts, until about this many groups have work.
_BUSY_GROUPS, _ADJACENT_RESULTS = 2048, 32
SHORTEST_PART = 8192
_DLPACK_HOST = 1, 3  # Ordinary and pinned memory.


class Accelerator(Component, ABC):
    """A component whose blocks NumPy cannot reach.

    A subclass gives `xp`, the copies, the launches, and `synchronize` if it queues its work.

    What a step gets for a block depends on its command. The user's code gets a copy, since blocks
    have no read-only flag and a failed step must change nothing. Our own code gets an `Adapter`.
    An array of a dtype that is not supported stays NumPy's for all.
    """

    is_host = False

    @abstractmethod
    def upload(self, array: Array) -> Block:
        """Copy an array, whose dtype is supported, to a new block. Any thread may call this."""

    @abstractmethod
    def download(self, block: Block) -> Array:
        """Copy a block to a new NumPy array. Any thread may call this."""

    @abstractmethod
    def transfer(self, source: Adapter, target: Block) -> None:
        """Copy another rank's block to one that is like it. Both ranks may then go on at once."""

    @abstractmethod
    def can_launch(self, kernel: Kernel, reduction: np.ufunc | None = None) -> bool:
        """Whether it has all the ops and dtypes of this plain kernel."""

    @abstractmethod
    def launch(self, kernel: Kernel, inputs: Sequence[Any], outs: Sequence[Block]) -> None:
        """Start a plain kernel, on the library's arrays and NumPy's scalars."""

    @abstractmethod
    def launch_reduction(
        self, kernel: Kernel, inputs: Sequence[Any], ufunc: np.ufunc, axes: Shape
    ) -> Block:
        """Start to reduce a plain kernel's result, and keep the axes. Its arrays have one shape."""

    def activated(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, the thread's calls of the library work for this component."""
        return contextlib.nullcontext()

    def take_over(self, value: Any) -> Block:
        """Make a block of one of the library's arrays or one that has DLPack, wherever it lies."""
        return value if self._is_block(value) else self.xp.from_dlpack(value)  # type: ignore[no-any-return]

    def await_users_work(self) -> None:
        """Return once all that the user's code has started is done, however it did that."""

    def supports(self, dtype: DType) -> bool:
        return dtype.char in "?bBhHiIlLqQefdFD" and dtype.isnative

    def from_host(self, array: Array) -> Block:
        return self.upload(array) if self.supports(array.dtype) else array

    def to_host(self, block: Block) -> Array:
        return self.download(block) if self._is_block(block) else np.asarray(block)

    def empty(self, shape: Shape, dtype: DType) -> Any:
        if not self.supports(dtype):
            return np.empty(shape, dtype)
        with self.activated():
            return Adapter(self, self.xp.empty(shape, dtype))

    def count(self, numbers: range) -> Any:
        return Adapter(self, self.xp.arange(numbers.start, numbers.stop, dtype=np.int64))

    def run_kernel(
        self, kernel: Kernel, inputs: Sequence[Any], outs: Sequence[Block], in_place: bool
    ) -> FloatErrors:
        if self.try_kernel(kernel, inputs, outs):
            return set()
        names = dict.fromkeys(kernel.code[place].fn.__name__ for place in kernel.places)  # type: ignore[union-attr]
        dtypes = {str(own.dtype) for own in kernel.code if isinstance(own.dtype, np.dtype)}
        what = f"{', '.join(names)} of {' and '.join(sorted(dtypes))}"
        self.note_fallback(what, max(getattr(x, "nbytes", 0) for x in [*inputs, *outs]))
        results = [np.empty(out.shape, out.dtype) for out in outs]
        errors = super().run_kernel(kernel, list(map(self._fetch, inputs)), results, False)
        for out, result in zip(outs, results, strict=True):
            out[...] = result
        return errors

    def try_kernel(self, kernel: Kernel, inputs: Sequence[Any], outs: Sequence[Any]) -> bool:
        """Start the kernel, unless only the host can run it."""
        if (ready := self._prepare(kernel, inputs, None)) is not None and outs[0].size:
            self.launch(*ready, list(map(bare, outs)))
        return ready is not None

    def try_reduction(
        self, kernel: Kernel, inputs: Sequence[Any], shape: Shape, ufunc: np.ufunc, axes: Shape
    ) -> Any:
        if not axes or not math.prod(shape):
            return None
        if (ready := self._prepare(kernel, inputs, ufunc)) is None:
            return None
        kernel, operands = ready
        if not any(map(self._is_block, operands)):  # Only an array can tell the shape.
            operands[0] = self.upload(np.asarray(operands[0]))
        operands = self._map_blocks(lambda x: self.xp.broadcast_to(x, shape), operands)
        return self._reduce_in_parts(kernel, operands, shape, ufunc, axes)

    def note_fallback(self, name: str, nbytes: int) -> None:
        """Warn, if the array is large, that a call on a block of `nbytes` will run on the host."""
        context = running.context
        if context is not None and nbytes * context.layout.size >= QUIET_BYTES:
            message = (
                f"{name}, in the step at {context.waits.driver_line}, ran on the host for a block "
                f"of {show_bytes(nbytes)}, because {context.layout.names[context.rank]} has no way "
                f"to give NumPy's values there. If that is meant, call .numpy() on the array first."
            )
            warnings.warn(message, GatherWarning, stacklevel=2)

    def protect(self, block: Block) -> Block:
        return super().protect(block) if isinstance(block, np.ndarray) else block

    def writable(self, block: Block) -> Block:
        return super().writable(block) if isinstance(block, np.ndarray) else block

    def adapt(self, value: Any) -> Any:
        value = value_of(value)
        if isinstance(value, np.ndarray | np.generic | Proxy):
            return value
        if not self._is_block(value):
            if not hasattr(type(value), "__dlpack_device__"):
                return value
            if value.__dlpack_device__()[0] in _DLPACK_HOST:
                return np.from_dlpack(value)
        block = self.take_over(value)
        return Adapter(self, block) if self.supports(block.dtype) else self.download(block)

    def for_step(self, array: Array) -> Any:
        own = adapted(self, array)
        return bare(own) if current("for_step").holdings.wants_bare_blocks else own

    def call(self, holdings: Holdings, command: Command, own: tuple[Any, ...]) -> Any:
        # `execute` marks NumPy's functions and ours as the user's too, but knows their structure.
        is_users = command.runs_users_code and command.structure is None
        holdings.runs_users_code = holdings.wants_bare_blocks = is_users
        with self.activated():
            args, kwargs = map_arguments(lambda leaf: self.as_input(holdings, leaf), command, own)
            result = command.fn(*args, **kwargs)
            if is_users:
                self.await_users_work()
            if command.fetches:
                result = nests.map_leaves(self._fetch, result)
            else:
                leaves, structure = nests.flatten(result)
                parts = keep(list(map(self._as_output, leaves)), holdings.device_memory)
                result = Outputs(list(map(self.store, parts)), structure)
            self.synchronize()  # A step succeeds only once its kernels have.
        return result

    def as_input(self, holdings: Holdings, leaf: Any) -> Any:
        value = super().as_input(holdings, leaf)
        if not self._is_block(value):
            return value
        # An array that the driver passed as it is may lie on another card.
        own = Adapter(self, self.take_over(value) if value is leaf else value)
        own = own.copy(order="K") if holdings.runs_users_code else own
        return own.block if holdings.wants_bare_blocks else own

    def store(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.protect(self.from_host(array))
        return array.block if isinstance(array, Adapter) else super().store(array)

    def meter(self, waits: Waits, name: str, settings: Settings) -> Meter | None:
        return _WaitingMeter(waits, name, self.synchronize) if settings.is_profiled else None

    def _prepare(
        self, kernel: Kernel, inputs: Sequence[Any], reduction: np.ufunc | None
    ) -> tuple[Kernel, list[Any]] | None:
        """Lower a kernel and convert its inputs for a launch. None if only the host can run it."""
        if (lowered := lower(kernel)) is None or not self.can_launch(lowered[0], reduction):
            return None
        (plain, positions), operands = lowered, list[Any]()
        for place, position in zip(plain.inputs, positions, strict=True):
            x = inputs[position]
            if type(x) is Adapter:
                x = x.block
            elif type(x) is np.ndarray and x.ndim:
                x = self.upload(x)
            elif type(x) is not plain.code[place].dtype.type:
                try:
                    with np.errstate(over="raise"):
                        x = plain.code[place].dtype.type(x)
                except (ArithmeticError, TypeError, ValueError):
                    return None  # NumPy has rules of its own for a number that does not fit.
            operands.append(x)
        return plain, operands

    def _reduce_in_parts(
        self, kernel: Kernel, operands: list[Any], shape: Shape, ufunc: np.ufunc, axes: Shape
    ) -> Any:
        """Reduce in one launch or, if that would leave the card idle, in parts and then those."""
        length, axis = math.prod(shape[a] for a in axes), max(axes, key=shape.__getitem__)
        adjacent = 1 if len(shape) - 1 in axes else min(shape[-1], _ADJACENT_RESULTS)
        wanted = _BUSY_GROUPS * adjacent * length // math.prod(shape)
        if (parts := min(wanted, length * adjacent // SHORTEST_PART, shape[axis])) < 2:
            return Adapter(self, self.launch_reduction(kernel, operands, ufunc, axes))
        step = -(-shape[axis] // parts)
        even = shape[axis] - shape[axis] % step
        cut = *shape[:axis], even // step, step, *shape[axis + 1 :]
        heads = self._map_blocks(lambda x: x[along(axis, slice(even))].reshape(cut), operands)
        partials = self.launch_reduction(kernel, heads, ufunc, tuple(a + (a >= axis) for a in axes))
        partials = partials.squeeze(axis + 1)
        if even < shape[axis]:
            tails = self._map_blocks(lambda x: x[along(axis, slice(even, None))], operands)
            last = self.launch_reduction(kernel, tails, ufunc, axes)
            partials = self.xp.concatenate([partials, last], axis)
        code = Instruction(None, (), partials.dtype), Instruction(cast, (0,), partials.dtype)
        total = self.launch_reduction(kernel_for(code, (1,)), [partials], ufunc, (axis,))
        return Adapter(self, total)

    def _map_blocks(self, function: Callable[[Any], Any], operands: list[Any]) -> list[Any]:
        return [function(x) if self._is_block(x) else x for x in operands]

    def _is_block(self, value: Any) -> bool:
        return isinstance(value, self.xp.ndarray)

    def _as_output(self, leaf: Any) -> Any:
        """Adapt a step's result. A host array goes straight to the card, with no copy first."""
        return adapted(self, leaf) if type(leaf) is np.ndarray else self.adapt(leaf)

    def _fetch(self, leaf: Any) -> Any:
        return self.to_host(leaf) if isinstance(leaf, Adapter) or self._is_block(leaf) else leaf


class _WaitingMeter(Meter):
    """A meter that waits for the kernels before it reads the clock, so their line gets the time."""

    def __init__(self, waits: Waits, name: str, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        super().__init__(waits, name)

    def _now(self) -> float:
        self._synchronize()
        return super()._now()
