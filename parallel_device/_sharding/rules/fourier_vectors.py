"""Fourier transforms of one split vector, which is folded into a matrix to give it two axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import fft

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import rule
from parallel_device._rank.context import current, own_position
from parallel_device._sharding.blocks import on_ranks
from parallel_device._sharding.composing import miniature
from parallel_device._sharding.rules.along_axis import along_axis
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling


@rule(fft.fft, fft.ifft, fft.rfft, fft.irfft, fft.hfft, fft.ihfft)
def _transform(function: Function, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    fn = function.canonical
    # NumPy scales float16 in half precision, which this would not match.
    if not isinstance(a, Tiled) or a.ndim != 1 or a.size < 2 or a.dtype == "float16":
        return along_axis(function, a, n, axis, norm)
    dtype = fn(miniature(a, 2), n and min(n, 2), axis, norm).dtype  # Checks the arguments.
    is_half = fn in (fft.irfft, fft.hfft)
    n = int(n or (2 * (a.size - 1) if is_half else a.size))
    x = _pad_or_crop(a, n // 2 + 1 if is_half else n).astype(np.result_type(a.dtype, complex))
    if is_half:
        x = np.concatenate([x, np.conj(x[1 : (n + 1) // 2][::-1])])
    is_inverse = fn in (fft.ifft, fft.irfft, fft.ihfft)
    x = _fourier_sums(x, 1 if is_inverse else -1)
    x = x[: n // 2 + 1] if fn in (fft.rfft, fft.ihfft) else x.real if is_half else x
    if norm == "ortho" or is_inverse != (norm == "forward"):
        x = x / (math.sqrt(n) if norm == "ortho" else n)
    return x.astype(dtype, copy=False)


def _pad_or_crop(x: Any, length: int) -> Any:
    return x[:length] if length <= len(x) else np.pad(x, (0, length - len(x)))


def _fourier_sums(x: Any, sign: int) -> Any:
    """The sums over j of `x[j] * exp(sign * 2πi * j * k / n)`, by Cooley and Tukey's identity."""
    n = len(x)
    fn: Any
    fn, norm = (fft.fft, None) if sign < 0 else (fft.ifft, "forward")
    if n < 2 or not x.tiling.used:
        return x if n < 2 else fn(x, None, 0, norm)
    rows = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
    if rows < 2 or rows < min(4 * x.tiling.block_count, math.isqrt(n) // 2):
        return _by_convolution(x, sign)
    x = fn(x.reshape(rows, -1), None, 0, norm)
    return fn(_turned(x, np.multiply, sign * n), None, 1, norm).T.ravel()


def _by_convolution(x: Any, sign: int) -> Any:
    """Bluestein's way, for a length with no large factors to fold by."""
    n = len(x)
    side = 1 << (2 * n).bit_length() // 2
    length = side * max(-(-2 * n // side), 2)
    x = _pad_or_crop(_turned(x, np.square, sign * 2 * n), length)
    chirp = _turned(np.ones_like(x), lambda j: np.minimum(j, length - j) ** 2, -sign * 2 * n)
    x = _fourier_sums(_fourier_sums(x, -1) * _fourier_sums(chirp, -1), 1)
    return _turned(x[:n] / length, np.square, sign * 2 * n)


def _turned(x: Any, steps: Callable[..., Any], per_turn: int) -> Any:
    """Each element, rotated in the complex plane by `steps(*its_index) / per_turn` turns."""
    return x.like(on_ranks("fft", _turn, x, x.tiling, steps, per_turn), x.tiling.axes)


def _turn(block: Array, tiling: Tiling, steps: Callable[..., Any], per_turn: int) -> Any:
    for_step = current("fft").component.for_step
    index = np.ix_(*(for_step(np.arange(*span)) for span in tiling.box(own_position())))
    angle = 8 * np.arctan(block.real.dtype.type(1)) / per_turn  # A long double needs a longer π.
    return block * np.exp(1j * angle * (steps(*index) % abs(per_turn)))
