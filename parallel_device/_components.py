"""How a worker holds arrays and computes on them: with NumPy, or through a custom device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parallel_device import _nest
from parallel_device._arrays import Array, Simulated, adopt, as_array, read_only
from parallel_device._context import running
from parallel_device._custom import CustomDevice, DeviceOp
from parallel_device._handle import Handle, Resource
from parallel_device._meter import Meter
from parallel_device._operand import Operand
from parallel_device._protocol import Op, Outputs
from parallel_device.errors import InvalidArgumentError

if TYPE_CHECKING:
    from parallel_device._context import StepContext


class Component:
    """The ordinary component, whose parts are read-only NumPy arrays."""

    def call(self, context: StepContext, op: Op, own: tuple[Any, ...]) -> Any:
        """The op's `Outputs` or, if it fetches, its result."""
        args, kwargs = map_arguments(lambda leaf: self.as_input(context, leaf), op, own)
        if op.fetch:
            return op.fn(*args, **kwargs)
        leaves, structure = _nest.flatten(op.fn(*args, **kwargs))
        return Outputs(list(map(self.store, keep(leaves, context.device_memory()))), structure)

    def as_input(self, context: StepContext, leaf: Any) -> Any:
        leaf = context.borrow_if_handle(leaf)
        if isinstance(leaf, np.ndarray):
            return read_only(leaf)
        return leaf.load() if isinstance(leaf, Stored) else _not_abstract(leaf)

    def store(self, array: Any) -> Any:
        """The part for an array that nobody else can change."""
        return _not_abstract(array)

    def meter(self, context: StepContext, op: Op) -> Meter | None:
        return Meter(context, op) if op.is_profiled else None

    def close(self) -> None:
        pass


class Stored(Operand):
    """A part that is a custom device's own value. To a function that captured it, an array."""

    def __init__(self, device: CustomDevice, value: Any, like: Any) -> None:
        self.value = value
        self.shape: tuple[int, ...] = tuple(like.shape)
        self.dtype = np.dtype(like.dtype)
        self.size = math.prod(self.shape)
        self._device = device

    def load(self) -> Array:
        return read_only(as_array(self._device.copy_from_device(self.value)))

    _value = numpy = load

    def _apply(self, name: str, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._apply_to_values(fn, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.load(), name)


class CustomComponent(Component):
    def __init__(self, device: CustomDevice) -> None:
        self._device = device
        self._holds_arrays = type(device).copy_from_device is CustomDevice.copy_from_device

    def call(self, context: StepContext, op: Op, own: tuple[Any, ...]) -> Any:
        if op.role == "copy":
            return super().call(context, op, own)
        known: dict[int, Stored] = {}  # By the id of the device's value.
        plain: set[int] = set()
        structures: list[_nest.Structure] = []

        def show(part: Any) -> Any:
            if not isinstance(part, Stored):
                return part
            known[id(part.value)] = part
            return part.value

        def as_value(leaf: Any) -> Any:
            if isinstance(leaf, Handle):
                return show(context.borrow(leaf))
            is_array = isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject
            if not is_array and not isinstance(leaf, Stored):
                plain.add(id(leaf))
            return show(self.store(adopt([leaf], ())) if is_array else leaf)

        def as_input(leaf: Any) -> Any:
            return known[id(leaf)].load() if id(leaf) in known else leaf

        def compute(inputs: list[Any], attrs: dict[str, Any]) -> list[Any]:
            if plain & known.keys():
                raise InvalidArgumentError(
                    f"One of the device's values is also a plain argument of {op.name}. Make its "
                    f"values objects of their own, not bare numbers or strings."
                )
            args, kwargs = _nest.map_leaves(as_input, (inputs, attrs), lambda v: id(v) in known)
            leaves, structure = _nest.flatten(op.fn(*args, **kwargs))
            structures.append(structure)
            return [show(self.store(array)) for array in keep(leaves, ())]

        outputs = self._device.execute(
            DeviceOp(op.name, *map_arguments(as_value, op, own), compute)
        )
        structure = self._structure_of(outputs, op, structures)
        return Outputs(
            [known[id(v)] if id(v) in known else self._describe(v) for v in outputs], structure
        )

    def store(self, array: Any) -> Any:
        if isinstance(array, Resource):
            return array
        value = self._device.copy_to_device(array)
        if value is not array and self._holds_arrays:
            return self._describe(value)
        return Stored(self._device, value, like=array)

    def close(self) -> None:
        self._device.close()

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Resource):
            return value
        if self._holds_arrays:
            array = adopt([value], ())
            return Stored(self._device, array, like=array)
        is_array_like = not isinstance(value, np.ndarray) and hasattr(value, "shape")
        if is_array_like and isinstance(getattr(value, "dtype", None), np.dtype):
            return Stored(self._device, value, like=value)
        return Stored(self._device, value, like=as_array(self._device.copy_from_device(value)))

    def _structure_of(self, outputs: Any, op: Op, ran: list[_nest.Structure]) -> _nest.Structure:
        returned = f"{type(self._device).__name__}.execute returned"
        if not isinstance(outputs, list | tuple):
            raise InvalidArgumentError(
                f"{returned} {type(outputs).__name__} for {op.name}, not a list of outputs."
            )
        structure = ran[-1] if ran else op.structure
        if structure is None:
            return _nest.of_count(len(outputs))
        if len(outputs) != structure.num_leaves:
            raise InvalidArgumentError(
                f"{returned} {len(outputs)} outputs for {op.name}, "
                f"which has {structure.num_leaves}."
            )
        return structure


class Inner:
    """A part that is a tensor of a nested device."""

    size = 0  # Its memory is the inner device's.

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> Any:
        return self.tensor.shape

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype


class NestedComponent(Component):
    """A whole `ParallelDevice` as one component. This rank's thread acts as its driver."""

    def __init__(self, replicate: Callable[[Any], Any]) -> None:
        self._replicate = replicate

    def call(self, context: StepContext, op: Op, own: tuple[Any, ...]) -> Any:
        def as_input(leaf: Any) -> Any:
            part = context.borrow_if_handle(leaf)
            return part.tensor if isinstance(part, Inner) else part

        args, kwargs = map_arguments(as_input, op, own)
        running.context = None
        try:
            result = op.fn(*args, **kwargs)
            if op.fetch:
                return result
            leaves, structure = _nest.flatten(result)
            tensors = [
                leaf if isinstance(leaf, Handle) else self._replicate(leaf) for leaf in leaves
            ]
            for tensor in tensors:
                tensor._wait()
            return Outputs(list(map(Inner, tensors)), structure)
        finally:
            running.context = context


def _not_abstract(value: Any) -> Any:
    if isinstance(value, Simulated):
        raise InvalidArgumentError(f"{value!r} has no data, so it needs a pdev.Simulator backend.")
    return value


def map_arguments(
    function: Callable[[Any], Any], op: Op, own: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    args = [_nest.map_leaves(function, arg) for arg in (*own, *op.args)]
    return args, {name: _nest.map_leaves(function, arg) for name, arg in op.kwargs.items()}


def keep(leaves: list[Any], device_memory: Any) -> list[Any]:
    """Empty `leaves` into arrays that the device owns."""
    parts = []
    while leaves:
        is_resource = isinstance(leaves[-1], Resource)
        parts.append(leaves.pop() if is_resource else adopt(leaves, device_memory))
    return parts[::-1]
