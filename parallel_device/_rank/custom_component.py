"""A component whose copies and ops all go through a `CustomDevice`."""

from __future__ import annotations

from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import adopt, as_array
from parallel_device._rank.commands import Command, Execute, RunProgram
from parallel_device._rank.component import Component, Stored, keep, map_arguments
from parallel_device._rank.custom import CustomDevice, DeviceOp
from parallel_device._rank.handles import Handle
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.news import Outputs
from parallel_device._rank.resource import Resource
from parallel_device.errors import InvalidArgumentError


class CustomComponent(Component):
    def __init__(self, device: CustomDevice) -> None:
        self._device = device
        self._holds_arrays = type(device).copy_from_device is CustomDevice.copy_from_device

    def call(self, holdings: Holdings, command: Command, own: tuple[Any, ...]) -> Any:
        if not isinstance(command, Execute):
            return super().call(holdings, command, own)
        if isinstance(command, RunProgram):
            args, _ = map_arguments(holdings.borrow, command, own)
            return Outputs(*nests.flatten(command.fn(*args)))
        return self._execute(holdings, command, own)

    def apply(self, holdings: Holdings, name: str, fn: Any, /, *args: Any, **kwargs: Any) -> Stored:
        """Run one op of a program, on parts that stay on the device."""
        command = Execute(name, fn, args, kwargs, structure=nests.LEAF)
        part: Stored = self._execute(holdings, command, ()).parts[0]
        return part

    def _execute(self, holdings: Holdings, command: Command, own: tuple[Any, ...]) -> Outputs:
        known: dict[int, Stored] = {}  # By the id of the device's value.
        plain: set[int] = set()
        structures: list[nests.Structure] = []

        def show(part: Any) -> Any:
            if not isinstance(part, Stored):
                return part
            known[id(part.value)] = part
            return part.value

        def as_value(leaf: Any) -> Any:
            if isinstance(leaf, Handle):
                return show(holdings.borrow(leaf))
            is_array = isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject
            if not is_array and not isinstance(leaf, Stored):
                plain.add(id(leaf))
            return show(self.store(adopt([leaf], ())) if is_array else leaf)

        def as_input(leaf: Any) -> Any:
            return known[id(leaf)].load() if id(leaf) in known else leaf

        def compute(inputs: list[Any], attrs: dict[str, Any]) -> list[Any]:
            if plain & known.keys():
                raise InvalidArgumentError(
                    f"One of the device's values is also a plain argument of {command.name}. Make "
                    f"its values objects of their own, not bare numbers or strings."
                )
            args, kwargs = nests.map_leaves(as_input, (inputs, attrs), lambda v: id(v) in known)
            leaves, structure = nests.flatten(command.fn(*args, **kwargs))
            structures.append(structure)
            return [show(self.store(array)) for array in keep(leaves, ())]

        outputs = self._device.execute(
            DeviceOp(command.name, *map_arguments(as_value, command, own), compute)
        )
        structure = self._structure_of(outputs, command, structures)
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

    def _structure_of(
        self, outputs: Any, command: Command, ran: list[nests.Structure]
    ) -> nests.Structure:
        returned = f"{type(self._device).__name__}.execute returned"
        if not isinstance(outputs, list | tuple):
            raise InvalidArgumentError(
                f"{returned} {type(outputs).__name__} for {command.name}, not a list of outputs."
            )
        structure = ran[-1] if ran else command.structure
        if structure is None:
            return nests.of_count(len(outputs))
        if len(outputs) != structure.num_leaves:
            raise InvalidArgumentError(
                f"{returned} {len(outputs)} outputs for {command.name}, "
                f"which has {structure.num_leaves}."
            )
        return structure
