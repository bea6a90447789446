"""From a batch of nodes to the cached programs that run it, one after another."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from parallel_device._sharding.fusion.buffers import Buffer, claimed
from parallel_device._sharding.fusion.nodes import Kind, Node
from parallel_device._sharding.fusion.programs import Program, program_for
from parallel_device._sharding.fusion.tasks import Binding


class Stage(NamedTuple):
    program: Program
    nodes: Sequence[Node]
    buffers: list[Buffer]  # The one in each slot.


class Schedule:
    """A batch as stages, cut between the user's statements so that a loop's turns share programs.

    Attributes:
        inputs, outputs: The buffers that the step takes and gives.
        private: The buffers whose memory nothing else shows once it has run.
        peak_bytes, largest: The most new memory that it holds at once, and its largest new buffer.
    """

    def __init__(self, nodes: Sequence[Node], waiting: Collection[Buffer]) -> None:
        """Those that are `waiting` need not be stored, since their nodes stay on the tape."""
        last_reads = {
            operand: place
            for place, node in enumerate(nodes)
            for operand in node.operands
            if type(operand) is Buffer
        }
        buffers = [*last_reads, *[node.target for node in nodes]]
        self._live = claimed(buffers)
        self._live |= {
            source for node in nodes if node.target in waiting for source in node.sources
        }
        self._live -= set(waiting)
        self.private = {buffer for buffer in buffers if buffer.is_private}
        self.stages: list[Stage] = []
        self.bindings: list[Binding] = []
        self.inputs: dict[Buffer, None] = {}
        self.outputs: list[Buffer] = []
        self.largest: Buffer | None = None
        self._held_bytes = self.peak_bytes = 0
        for start, stop in _statements(nodes, last_reads):
            self._add(nodes[start:stop], stop, last_reads)

    def has_computed(self, buffer: Buffer) -> bool:
        return any(
            buffer is own[slot] for program, _, own in self.stages for slot in program.computed
        )

    def node_at(self, stage: int, task: int, instruction: int) -> Node:
        program, nodes, _ = self.stages[stage]
        places = program.nodes[task]
        return nodes[places.get(instruction, places[max(places)])]

    def _add(self, nodes: Sequence[Node], stop: int, last_reads: dict[Buffer, int]) -> None:
        outline, buffers, parameters = _outline(nodes)
        kept, private = [], []
        for slot, buffer in enumerate(buffers):
            if buffer in self._live or last_reads.get(buffer, 0) >= stop:
                kept.append(slot)
            if buffer in self.private:
                private.append(slot)
        program = program_for(outline, frozenset(kept), frozenset(private))
        if not program.nodes:
            return
        inputs = list(map(buffers.__getitem__, program.inputs))
        outputs = list(map(buffers.__getitem__, program.outputs))
        self.stages.append(Stage(program, nodes, buffers))
        self.bindings.append(Binding(list(map(id, inputs)), list(map(id, outputs)), parameters))
        self.inputs.update({buffer: None for buffer in inputs if buffer.tensor is not None})
        self.outputs.extend(filter(self._live.__contains__, outputs))
        self.private.difference_update(buffers)
        self.private.update(map(buffers.__getitem__, program.private))
        if self._held_bytes + program.peak_bytes > self.peak_bytes:
            self.peak_bytes = self._held_bytes + program.peak_bytes
            self.largest = buffers[program.largest]
        self._held_bytes += program.held_bytes


def _statements(nodes: Sequence[Node], last_reads: dict[Buffer, int]) -> Iterator[tuple[int, int]]:
    """Spans of nodes. One ends at a write, unless a map before that could fuse with one after."""
    start = reach = 0
    for place, node in enumerate(nodes):
        if node.op.kind is Kind.MAP:
            reach = max(reach, last_reads.get(node.target, 0))
        if place + 1 == len(nodes) or (node.op.kind is Kind.WRITE and reach <= place):
            yield start, place + 1
            start = place + 1


def _outline(nodes: Sequence[Node]) -> tuple[tuple[Any, ...], list[Buffer], list[Any]]:
    """The nodes without their values, the buffer in each slot, and the other operands."""
    slots: dict[Buffer, int] = {}
    outline, parameters = [], list[Any]()
    for op, operands, target, origin in nodes:
        numbers = []
        for operand in operands:
            if type(operand) is Buffer:
                numbers.append(slots.setdefault(operand, len(slots)))
            else:
                numbers.append(~len(parameters))
                parameters.append(operand)
        slots[target] = len(slots)
        outline.append((op, tuple(numbers), slots[target], origin.filename, origin.lineno))
    return tuple(outline), list(slots), parameters
