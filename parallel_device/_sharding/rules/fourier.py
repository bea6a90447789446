"""Fourier transforms over several axes: one axis at a time, while the split is on another."""

from typing import Any

from numpy import fft

from parallel_device._base.checks import axes_of
from parallel_device._functions.description import Function
from parallel_device._functions.names import named_arguments
from parallel_device._functions.registry import rule
from parallel_device._sharding.composing import miniature

# The transform of the last axis, and that of the others.
_PASSES: dict[Any, tuple[Any, Any]] = {
    **dict.fromkeys([fft.fft2, fft.fftn], (fft.fft, fft.fft)),
    **dict.fromkeys([fft.ifft2, fft.ifftn], (fft.ifft, fft.ifft)),
    **dict.fromkeys([fft.rfft2, fft.rfftn], (fft.rfft, fft.fft)),
    **dict.fromkeys([fft.irfft2, fft.irfftn], (fft.irfft, fft.ifft)),
}


@rule(*_PASSES)
def _transform(function: Function, *args: Any, **kwargs: Any) -> Any:
    a, s, axes, norm, _ = named_arguments(function.canonical, args, kwargs).values()
    small = None if s is None else [n and min(n, 2) for n in s]
    function.canonical(miniature(a, 2), small, axes, norm)  # Checks the arguments.
    if axes is None and s is not None:
        axes = range(-len(s), 0)
    axes = axes_of(a.ndim, axes, allow_duplicate=True)
    last, other = _PASSES[function.canonical]
    if s is None:
        s = [*(a.shape[axis] for axis in axes[:-1]), None][: len(axes)]
    passes = [(a.shape[axis] if n == -1 else n, axis) for n, axis in zip(s, axes, strict=True)]
    if last is fft.irfft:
        return last(_each(other, a, passes[:-1], norm), *passes[-1], norm)
    if last is fft.rfft:
        a = last(a, *passes.pop(), norm)
    return _each(other, a, passes[::-1], norm)


def _each(transform: Any, a: Any, passes: list[tuple[Any, int]], norm: Any) -> Any:
    """The axes that are whole go first, so that the split moves as seldom as it can."""
    if a.dtype != "float16":  # NumPy scales its first pass in half precision, so order matters.
        passes = sorted(passes, key=lambda each: bool(a.tiling.axes[each[1]]))
    for n, axis in passes:
        a = transform(a, n, axis, norm)
    return a
