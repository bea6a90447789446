"""How a worker holds arrays and computes on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import (
    Array,
    Block,
    DType,
    Shape,
    Simulated,
    adopt,
    as_array,
    read_only,
    writable,
)
from parallel_device._functions.operand import Operand, apply_to_values
from parallel_device._kernels.float_errors import FloatErrors
from parallel_device._kernels.kernel import Kernel
from parallel_device._kernels.running import run_kernel
from parallel_device._rank.commands import Command, Settings
from parallel_device._rank.custom import CustomDevice
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.layout import Placeable
from parallel_device._rank.meter import Meter
from parallel_device._rank.news import Outputs
from parallel_device._rank.resource import Resource
from parallel_device._rank.waits import Waits
from parallel_device.errors import InvalidArgumentError


class Component(Placeable):
    """Says what a rank's blocks are, and how to compute on them. Here they are NumPy's arrays."""

    xp: Any = np  # The module that makes blocks, and whose functions take them.

    def supports(self, dtype: DType) -> bool:
        """Whether `xp` has this dtype. Blocks of any other are NumPy's arrays."""
        return True

    def from_host(self, array: Array) -> Block:
        """A block with these values. It may show the same memory."""
        return array

    def to_host(self, block: Block) -> Array:
        """A NumPy array with the block's values. It may show the same memory."""
        return np.asarray(block)

    def empty(self, shape: Shape, dtype: DType) -> Block:
        """A new block, in the form in which our own code takes those."""
        return np.empty(shape, dtype)

    def count(self, numbers: range) -> Block:
        """A new block of consecutive integers."""
        return np.arange(numbers.start, numbers.stop)

    def protect(self, block: Block) -> Block:
        """Make a new block read-only, as far as its kind allows."""
        block.setflags(write=False)
        return block

    def writable(self, block: Block) -> Block:
        """A view through which to write to a block that nothing else shows."""
        return writable(block, in_place=True)

    def run_kernel(
        self, kernel: Kernel, inputs: Sequence[Any], outs: Sequence[Block], in_place: bool
    ) -> FloatErrors:
        """Compute `outs` from scalars, and blocks and host arrays that broadcast to them."""
        return run_kernel(kernel, inputs, outs, in_place=in_place)

    def try_reduction(
        self, kernel: Kernel, inputs: Sequence[Any], shape: Shape, ufunc: np.ufunc, axes: Shape
    ) -> Any:
        """Reduce a kernel's result as it is made, and keep the axes. None if it cannot."""

    def synchronize(self) -> None:
        """Return once the work that has been started on blocks is done."""

    def adapt(self, value: Any) -> Any:
        """A block as something on which NumPy's calls have NumPy's meaning. Other values pass."""
        return value

    def for_step(self, array: Array) -> Any:
        """A new host array, or another rank's, as the block that the running code takes."""
        return array

    def call(self, holdings: Holdings, command: Command, own: tuple[Any, ...]) -> Any:
        """Run a command, and return its `Outputs` or, if it fetches, its result."""
        args, kwargs = map_arguments(lambda leaf: self.as_input(holdings, leaf), command, own)
        if command.fetches:
            return command.fn(*args, **kwargs)
        leaves, structure = nests.flatten(command.fn(*args, **kwargs))
        return Outputs(list(map(self.store, keep(leaves, holdings.device_memory))), structure)

    def as_input(self, holdings: Holdings, leaf: Any) -> Any:
        leaf = holdings.borrow(leaf)
        if isinstance(leaf, np.ndarray):
            return read_only(leaf)
        return leaf.load() if isinstance(leaf, Stored) else _not_abstract(leaf)

    def store(self, array: Any) -> Any:
        """Turn an array that nobody else can change into a tensor's part."""
        return _not_abstract(array)

    def cast(self, part: Any, dtype: np.dtype[Any]) -> Any:
        array = part.load() if isinstance(part, Stored) else part
        return self.store(adopt([array.astype(dtype)], ()))

    def meter(self, waits: Waits, name: str, settings: Settings) -> Meter | None:
        return Meter(waits, name) if settings.is_profiled else None

    def close(self) -> None:
        pass


class Stored(Operand):
    """A part that is a custom device's own value. To a function that captured it, an array."""

    def __init__(self, device: CustomDevice, value: Any, like: Any) -> None:
        self.value = value
        self.shape: Shape = tuple(like.shape)
        self.dtype = np.dtype(like.dtype)
        self.size = math.prod(self.shape)
        self._device = device

    def load(self) -> Array:
        return read_only(as_array(self._device.copy_from_device(self.value)))

    _value = numpy = load
    _apply = staticmethod(apply_to_values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.load(), name)


def _not_abstract(value: Any) -> Any:
    if isinstance(value, Simulated):
        raise InvalidArgumentError(f"{value!r} has no data, so it needs a pdev.Simulator backend.")
    return value


def map_arguments(
    function: Callable[[Any], Any], command: Command, own: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    args = [nests.map_leaves(function, arg) for arg in (*own, *command.args)]
    return args, {name: nests.map_leaves(function, arg) for name, arg in command.kwargs.items()}


def keep(leaves: list[Any], device_memory: Any) -> list[Any]:
    """Empty `leaves` into arrays that the device owns."""
    parts = []
    while leaves:
        is_resource = isinstance(leaves[-1], Resource)
        parts.append(leaves.pop() if is_resource else adopt(leaves, device_memory))
    return parts[::-1]
