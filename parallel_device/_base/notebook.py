"""What a notebook shows: facts, values, and a picture of which rank holds which block."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from parallel_device._base.arrays import Shape
from parallel_device._base.boxes import Box, holders_of
from parallel_device._base.text import name_ranks

_LONG_SIDE, _SHORT_SIDE = 200, 32  # In pixels.
_MOST_DRAWN = 128


def card(kind: str, facts: Mapping[str, object], values: str, picture: str) -> str:
    """HTML for a table of facts beside a picture, above some values."""
    rows = "".join(
        f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(str(fact))}</td></tr>'
        for name, fact in facts.items()
        if fact is not None
    )
    about = f'<div><b>{escape(kind)}</b><table style="margin:0">{rows}</table></div>'
    side_by_side = "display:flex;gap:2em;align-items:center"
    return f'<div style="{side_by_side}">{about}{picture}</div><pre>{escape(values)}</pre>'


def picture_of_ranks(grid: Sequence[int]) -> str:
    """Draw the ranks as they fill a grid, in row-major order."""
    columns = grid[-1]
    cells = (divmod(rank, columns) for rank in range(math.prod(grid)))
    boxes: list[Box] = [((row, row + 1), (column, column + 1)) for row, column in cells]
    return picture_of_blocks((math.prod(grid[:-1]), columns), boxes)


def picture_of_blocks(shape: Shape, boxes: Sequence[Box]) -> str:
    """Draw each rank's block along two axes, those that are split if there is a choice."""
    whole = [{box[axis] for box in boxes} == {(0, n)} for axis, n in enumerate(shape)]
    axes = sorted(sorted(range(len(shape)), key=whole.__getitem__)[:2])
    lengths = [1, 1, *(shape[axis] for axis in axes)][-2:]
    if 0 in shape:
        return ""
    height, width = (max(_LONG_SIDE * n / max(lengths), _SHORT_SIDE) for n in lengths)
    seen = holders_of([((0, 1), (0, 1), *(box[axis] for axis in axes))[-2:] for box in boxes])
    drawn = [(box, ranks) for box, ranks in seen.items() if all(a < b for a, b in box)]
    down, across = height / lengths[0], width / lengths[1]
    shapes = [
        _block(left * across, top * down, (right - left) * across, (bottom - top) * down, ranks)
        for ((top, bottom), (left, right)), ranks in drawn[:: -(-len(drawn) // _MOST_DRAWN)]
    ]
    return f'<svg width="{width:.0f}" height="{height:.0f}" font-size="11">{"".join(shapes)}</svg>'


def _block(x: float, y: float, width: float, height: float, ranks: list[int]) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    colour = f'fill="hsl({(210 + 47 * ranks[0]) % 360},60%,78%)" stroke="white"'
    rectangle = f"<rect {place} {colour}><title>{name_ranks(ranks)}</title></rect>"
    label = ", ".join(map(str, ranks)) if len(ranks) <= 3 else f"{ranks[0]}, ..., {ranks[-1]}"
    if height < 12 or width < 7 * len(label):
        return rectangle
    centre = f'x="{x + width / 2:.1f}" y="{y + height / 2 + 4:.1f}" text-anchor="middle"'
    return f'{rectangle}<text {centre} fill="black">{label}</text>'
