"""The driver's side of `recover(heal=...)` and `resize`: what each rank has, and is to have."""

from __future__ import annotations

from typing import Any

from parallel_device._base import nests
from parallel_device._base.boxes import Box
from parallel_device._base.text import shorten
from parallel_device._driver import mending
from parallel_device._driver.distributed import Template
from parallel_device._driver.engine import Engine
from parallel_device._rank.commands import Stream
from parallel_device._rank.handles import Handle, record_of
from parallel_device._rank.layout import Layout
from parallel_device.errors import DataLossError, InvalidArgumentError
from parallel_device.variables._refilling import WHOLE, Move, cross, heal
from parallel_device.variables._variable import (
    Variable,
    VariableRecord,
    variable_of,
    variable_record,
)


class KeptVariables:
    def __init__(self, engine: Engine, nest: Any, argument: str) -> None:
        self._engine, self._nest, self._names = engine, nest, {}
        self._records: dict[int, VariableRecord] = {}
        leaves, structure = nests.flatten(nest)
        for leaf, path in zip(leaves, nests.paths(structure), strict=True):
            where = shorten(f"{argument}{path}")
            if not isinstance(leaf, Variable):
                raise InvalidArgumentError(
                    f"{argument} takes a nest of variables, but {where} is a {type(leaf).__name__}."
                )
            self._records[id(leaf)] = record = variable_record(leaf)
            self._names[id(leaf)] = where + f", variable {record.name!r}" * bool(record.name)
            record_of(record.handle).check_on(engine.layout)
            engine.layout.refuse_if_alike(argument)

    def heal(self) -> None:
        ranks, moves = range(self._engine.layout.size), []
        for key, record in self._records.items():
            boxes = self._boxes(key, record)
            moves.append(Move(self._names[key], [*boxes], [*boxes], [*{*boxes}], ranks))
        if moves:
            handles = [record.handle for record in self._records.values()]
            self._engine.run(Stream("heal", heal, (nests.Sealed(moves), handles), fetches=True))

    def aim_at(self, layout: Layout) -> None:
        self._count = layout.size
        self._templates = [r.template and r.template.on(layout) for r in self._records.values()]

    def cross(self, bridge: mending.BridgeDevice) -> list[Handle]:
        old_ranks, moves = bridge.pick(range(self._engine.layout.size)), []
        leaving = [None] * (len(old_ranks) - self._count)
        for (key, record), template in zip(self._records.items(), self._templates, strict=True):
            boxes, wanted = self._boxes(key, record), [*_boxes_of(template, self._count), *leaving]
            moves.append(Move(self._names[key], bridge.pick(boxes), wanted, [*{*boxes}], old_ranks))
        handles = [bridge.adopt(record.handle) for record in self._records.values()]
        command = Stream("resize", cross, (nests.Sealed(moves), handles))
        return list(bridge.engine.run(command)) if moves else []

    def nest_on(self, engine: Engine, handles: list[Handle]) -> Any:
        made = {
            key: variable_of(VariableRecord(engine, handle, record.name, template))
            for (key, record), handle, template in zip(
                self._records.items(), handles, self._templates, strict=True
            )
        }
        return nests.map_leaves(lambda variable: made[id(variable)], self._nest)

    def _boxes(self, key: int, record: VariableRecord) -> list[Box]:
        shapes = {resource.value_shape for resource in record_of(record.handle).parts}
        if record.template is None and len(shapes) > 1:
            raise DataLossError(f"Cannot refill {self._names[key]}: its ranks differ in shape.")
        return _boxes_of(record.template, self._engine.layout.size)


mending.kept = KeptVariables


def _boxes_of(template: Template | None, ranks: int) -> list[Box]:
    return template.boxes() if template else [WHOLE] * ranks
