"""`pad`: one axis after another gets a margin at each end."""

from typing import Any

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import miniature, part, stretched
from parallel_device._sharding.dispatch import unimplemented

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min}
_STATISTICS |= {"mean": np.mean, "median": np.median}


@composite(np.pad)
def _pad(
    function: Function, array: Any, pad_width: Any, mode: Any = "constant", **options: Any
) -> Any:
    if callable(mode):
        unimplemented("pad with a function for mode")
    widths = _widths(pad_width, array.ndim)
    np.pad(miniature(array), np.minimum(widths, 1), mode, **options)  # Checks the arguments.
    if not array.size and mode != "constant":
        mode, options = "empty", {}
    # No mode has more than one option. It may differ for each end of each axis.
    option = next(iter(options.values()), None if mode in _STATISTICS else 0)
    settings = np.broadcast_to(np.asarray(option), widths.shape)
    for axis in np.flatnonzero(widths.any(1)).tolist():
        array = _padded(array, axis, mode, widths[axis].tolist(), settings[axis])
    return array if widths.any() else np.copy(array)


def _widths(pad_width: Any, ndim: int) -> Array:
    if isinstance(pad_width, dict):
        pairs: list[Any] = [(0, 0)] * ndim
        for axis, width in pad_width.items():
            pairs[axis] = np.broadcast_to(width, 2)
        pad_width = pairs
    if (widths := np.asarray(pad_width)).dtype.kind != "i":
        raise TypeError("pad_width must consist of integers.")
    return np.broadcast_to(widths, (ndim, 2))


def _padded(x: Any, axis: int, mode: str, widths: list[int], settings: Array) -> Any:
    if mode == "wrap" or (mode in ("reflect", "symmetric") and x.shape[axis] > 1):
        return _continued(x, axis, mode, widths, is_odd=settings[0] == "odd")
    before, after = (
        stretched(_margin(x, axis, mode, is_end, width, setting), x.shape, axis, width)
        for is_end, width, setting in zip((False, True), widths, settings, strict=True)
    )
    return np.concatenate([before, x, after], axis, dtype=x.dtype, casting="unsafe")


def _margin(x: Any, axis: int, mode: str, is_end: bool, width: int, setting: Any) -> Any:
    def outermost(count: int) -> Any:
        return part(x, axis, -count, None) if is_end else part(x, axis, 0, count)

    if mode in ("constant", "empty") or not width:
        return np.asarray(setting if mode == "constant" else 0, x.dtype)
    if mode in _STATISTICS:
        if not (count := x.shape[axis] if setting is None else round(setting)):
            unimplemented("pad with a stat_length of 0")
        value = _STATISTICS[mode](outermost(count), axis, keepdims=True)
        return np.round(value) if x.dtype.kind in "iu" else value
    if mode == "linear_ramp":
        ramp = _ramp(setting, outermost(1), axis, width)
        return np.flip(ramp, axis) if is_end else ramp
    return outermost(1)


def _ramp(start: Any, edge: Any, axis: int, width: int) -> Any:
    """It rounds as `linspace` does, since for integers the last bit can decide."""
    places = np.arange(width).reshape(-1, *[1] * (edge.ndim - axis - 1))
    rise = np.astype(edge, np.result_type(edge.dtype, float)) - start
    ramp = np.where(np.any(rise == 0), places / width * rise, places * (rise / width)) + start
    return np.floor(ramp) if edge.dtype.kind in "iu" else ramp


def _continued(x: Any, axis: int, mode: str, widths: list[int], is_odd: bool) -> Any:
    """Margins that are longer than the array come in rounds, each of whole periods."""
    (before, after), skip = widths, int(mode == "reflect")
    period = x.shape[axis] - skip
    while before or after:
        length = x.shape[axis]
        room = (length - skip) // period * period
        left, right = min(before, room), min(after, room)
        if mode == "wrap":
            first = part(x, axis, room - left, room)
            last = part(x, axis, length - room, length - room + right)
        else:
            first = np.flip(part(x, axis, skip, skip + left), axis)
            last = np.flip(part(x, axis, length - skip - right, length - skip), axis)
        if is_odd:
            first, last = 2 * part(x, axis, 0, 1) - first, 2 * part(x, axis, -1, None) - last
        x = np.concatenate([first, x, last], axis, dtype=x.dtype, casting="unsafe")
        before, after = before - left, after - right
    return x
