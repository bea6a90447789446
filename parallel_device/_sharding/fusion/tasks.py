"""What the ranks are sent: flat lists of tasks, which keep their blocks in numbered slots."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from parallel_device._base.arrays import DType, Shape
from parallel_device._kernels.code import Code
from parallel_device._rank.layout import GroupSpec
from parallel_device._sharding.fusion.nodes import Reduction
from parallel_device._sharding.fusion.routes import RankWork

# The slots that a task reads for the last time, and whether a later one may reuse the memory.
Frees = list[tuple[int, bool]]


class Read(NamedTuple):
    """An input of a kernel that is on the ranks."""

    position: int  # Among the kernel's inputs.
    slot: int
    must_copy: bool  # The pass writes to it, in no order that would keep what is still to be read.


class Output(NamedTuple):
    slot: int
    dtype: DType
    shapes: list[Shape]  # Of each rank's block.
    reuses: int | None  # A slot whose memory is of no further use, and fits.


class Make(NamedTuple):
    outputs: list[Output]


class Write(NamedTuple):
    output: Output
    old: int  # The slot of the values that it starts from. It reuses that, or else copies it.
    # If operands are the written view itself, shifted: by how many rows the writing must trail.
    lag: int | None


class Reduce(NamedTuple):
    output: Output
    reduction: Reduction
    group: GroupSpec


class Pass(NamedTuple):
    """One sweep of a kernel through its operands."""

    name: str
    lines: dict[str, float]  # The user's, each with its share of the work. The last issued it.
    frees: Frees
    shape: Shape
    code: Code
    results: tuple[int, ...]
    reads: list[Read]
    constants: list[tuple[int, int]]  # The position of each, and its number among the parameters.
    has_halos: bool
    in_place: bool  # Whether an output is one of the inputs, element for element.
    outcome: Make | Write | Reduce


class Call(NamedTuple):
    name: str
    lines: dict[str, float]
    frees: Frees
    parameter: int  # The number of its `BlockCall`.
    sources: list[int]
    slot: int


class RankProgram:
    """One rank's tasks. It is pickled once, and a worker loads it only once."""

    def __init__(
        self,
        tasks: Sequence[tuple[Pass | Call, RankWork | None]],
        inputs: list[int],
        outputs: list[int],
        kept: frozenset[int],
    ) -> None:
        self.tasks, self.inputs, self.outputs, self.kept = tasks, inputs, outputs, kept

    def __reduce__(self) -> Any:
        return _loaded, (self._pickled,)

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.tasks, self.inputs, self.outputs, self.kept))


@functools.lru_cache(maxsize=64)
def _loaded(pickled: bytes) -> RankProgram:
    return RankProgram(*pickle.loads(pickled))


class Binding(NamedTuple):
    """What one run of a program works on. The step knows each of its buffers by a number."""

    inputs: list[int]
    outputs: list[int]
    parameters: Sequence[Any]


class Note(NamedTuple):
    """What a rank tells the driver, besides its blocks."""

    # Floating-point ones: the program, the task, the instruction, and NumPy's words.
    errors: set[tuple[int, int, int, str]]
    shown: Any
