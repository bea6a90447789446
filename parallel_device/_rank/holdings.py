"""What one rank has borrowed and written during a step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, owner
from parallel_device._rank.handles import Handle, record_of
from parallel_device._rank.layout import Layout
from parallel_device._rank.resource import Resource
from parallel_device.errors import DataLossError


class Holdings:
    on_borrow: Callable[[Any], None] | None = None  # Under test.
    # Only an accelerator keeps track of these. The user's code gets adapters while it is traced.
    runs_users_code = wants_bare_blocks = False

    def __init__(self, rank: int, layout: Layout, generation: int) -> None:
        self.rank, self.layout, self.generation = rank, layout, generation
        self.writes: dict[Resource, Any] = {}
        # The ids of the immutable arrays that this step has views of, and what keeps each alive.
        self.device_memory: dict[int, dict[int, Array]] = {}
        self._lent_by: dict[int, int] = {}

    def borrow(self, leaf: Any) -> Any:
        """This rank's part of a tensor: an array, a resource or a device's value. Others pass."""
        if not isinstance(leaf, Handle):
            return leaf
        record = record_of(leaf)
        record.check_on(self.layout)
        return self.borrow_part(record.parts[self.rank], record.generation)

    def borrow_part(self, part: Any, generation: int) -> Any:
        if isinstance(part, Resource):
            return part
        if generation < self.generation:
            raise DataLossError(f"This tensor's component was lost when rank {self.rank} died.")
        if self.on_borrow:
            self.on_borrow(part)
        if type(part) is not np.ndarray:
            return part
        self._note_borrowed(id(part), part)
        return part.view()

    def is_lost(self, resource: Resource) -> bool:
        return resource.generation < self.generation and resource not in self.writes

    def read(self, resource: Resource) -> Any:
        return self.writes.get(resource, resource.value)

    def borrow_value(self, resource: Resource) -> Any:
        part = self.read(resource)
        if self.on_borrow and resource not in self.writes:
            self.on_borrow(part)
        if type(part) is np.ndarray:
            self._note_borrowed(id(resource), part)
        return part

    def write(self, resource: Resource, part: Any) -> None:
        if (memory := self._lent_by.pop(id(resource), None)) is not None:
            del self.device_memory[memory][id(resource)]
            if not self.device_memory[memory]:
                del self.device_memory[memory]
        self.writes[resource] = part

    def release_inputs(self) -> None:
        self.device_memory, self._lent_by = {}, {}

    def _note_borrowed(self, key: int, part: Array) -> None:
        self._lent_by[key] = memory = id(owner(part))
        self.device_memory.setdefault(memory, {})[key] = part
