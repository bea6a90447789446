"""What the ranks are sent: passes, each of which goes once through its operands."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Shape
from parallel_device._fusion.statements import Reduction
from parallel_device._kernels.code import Code
from parallel_device._rank.layout import GroupSpec


class Read(NamedTuple):
    """An operand that is on the ranks. A batch keeps each array in a numbered slot."""

    slot: int
    must_copy: bool  # The pass writes to it, in no order that would keep what is still to be read.


class Make(NamedTuple):
    shapes: list[Shape]  # Of each rank's block.
    reuses: int | None  # A slot whose memory is of no further use, and fits.


class Write(NamedTuple):
    # If operands are the window itself, shifted: by how many rows the writing must trail.
    lag: int | None


class Reduce(NamedTuple):
    shapes: list[Shape]
    reduction: Reduction
    group: GroupSpec


class Pass(NamedTuple):
    name: str
    lines: dict[str, float]  # The user's, each with its share of the work. The last issued it.
    shape: Shape
    code: Code
    operands: list[Any]  # A `Read`, a host array, a `Count` or a scalar.
    has_halos: bool
    frees: list[int]  # Beforehand.
    slot: int
    dtype: np.dtype[Any]
    outcome: Make | Write | Reduce


class Batch(NamedTuple):
    passes: list[Pass]
    inputs: list[int]  # The slots of the step's arguments.
    private: set[int]  # Those of them that may be written in place.
    outputs: list[int]
    shown: int | None  # A slot whose blocks go to the driver.


class Note(NamedTuple):
    # Floating-point ones: the pass, the instruction, and NumPy's words.
    errors: set[tuple[int, int, str]]
    shown: Any
