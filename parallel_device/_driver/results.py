"""Checks on what the ranks of a step returned. A step that fails them is not committed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from parallel_device._base import nests
from parallel_device._base.arrays import widest_text
from parallel_device._base.checks import fits, shape_pattern
from parallel_device._base.text import rank_table, shorten
from parallel_device._rank.news import Outputs
from parallel_device.errors import InvalidArgumentError

ShapePatterns = list[tuple[int | None, ...] | None] | None


class Expected(NamedTuple):
    """What the caller knows of an op's outputs, or demands of them."""

    is_piece: bool = False
    max_outputs: int | None = None
    shapes: ShapePatterns = None

    def check(self, outputs: list[list[Any]], name: str) -> None:
        made = f"{name} made {len(outputs)} outputs"
        if self.max_outputs is not None and len(outputs) > self.max_outputs:
            raise InvalidArgumentError(f"{made}, but expected_max_outputs is {self.max_outputs}.")
        if self.shapes is None:
            return
        if len(outputs) != len(self.shapes):
            raise InvalidArgumentError(f"{made}, but join was given {len(self.shapes)} shapes.")
        for index, (parts, shape) in enumerate(zip(outputs, self.shapes, strict=True)):
            if shape is not None and not all(fits(part.shape, shape) for part in parts):
                found = rank_table({rank: str(part.shape) for rank, part in enumerate(parts)})
                raise InvalidArgumentError(
                    f"Output {index} of {name} should have shape {shape}.\n{found}"
                )


ANYTHING, PIECES = Expected(), Expected(is_piece=True)


def shape_patterns(shapes: Sequence[Any] | None) -> ShapePatterns:
    if shapes is None:
        return None
    if not isinstance(shapes, list | tuple):
        raise InvalidArgumentError(f"expected_output_shapes must be a list, but got {shapes!r}.")
    return [None if s is None else shape_pattern(s, "expected_output_shapes") for s in shapes]


def line_up(outputs: Sequence[Outputs], what: str) -> list[list[Any]]:
    """List each leaf's part on every rank. They need one structure, and one dtype per leaf.

    Strings may differ in length.
    """
    structure = outputs[0].structure
    if any(output.structure != structure for output in outputs):
        rows = {rank: _summary(output.structure) for rank, output in enumerate(outputs)}
        raise InvalidArgumentError(
            f"{what} must have the same structure on every rank.\n{rank_table(rows)}"
        )
    columns = [list(column) for column in zip(*(output.parts for output in outputs), strict=True)]
    for index, column in enumerate(columns):
        if any(part.dtype != column[0].dtype for part in column) and widest_text(column) is None:
            path = nests.paths(structure)[index]
            rows = {rank: str(part.dtype) for rank, part in enumerate(column)}
            raise InvalidArgumentError(
                f"{what} must have the same dtype on every rank, but "
                f"{f'at {path} ' if path else ''}the dtypes differ.\n{rank_table(rows)}"
            )
    return columns


def check_lined_up(outputs: Sequence[Outputs], what: str) -> None:
    """Check as `line_up` does, but only once for a result that simulated ranks share."""
    try:
        line_up(list(dict(zip(map(id, outputs), outputs, strict=True)).values()), what)
        return
    except InvalidArgumentError:
        pass
    line_up(outputs, what)  # This time the error has the ranks' true numbers.


def _summary(structure: nests.Structure) -> str:
    return "an array" if structure == nests.LEAF else shorten(nests.outline(structure))
