"""Checks on arguments that several public calls share."""

import itertools
import numbers
import operator
from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from parallel_device.errors import InvalidArgumentError


def integer(value: Any, name: str, *, at_least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InvalidArgumentError(f"{name} must be an integer, but got {value!r}.")
    if at_least is not None and number < at_least:
        raise InvalidArgumentError(f"{name} must be at least {at_least}, but got {number}.")
    return number


def seconds(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not float(value) >= 0:
        raise InvalidArgumentError(f"{name} must be zero or more seconds, but got {value!r}.")
    return float(value)


def axis_of(shape: tuple[int, ...], axis: int, name: str = "axis") -> int:
    """The non-negative form of `axis`."""
    if not -len(shape) <= integer(axis, name) < len(shape):
        raise InvalidArgumentError(f"{name} {axis} is out of range for an array of shape {shape}.")
    return axis % len(shape)


def axes_of(ndim: int, axis: Any, allow_duplicate: bool = False) -> tuple[int, ...]:
    """The axes that NumPy's `axis` argument means: one, a tuple of them, or None for all."""
    if axis is None:
        return tuple(range(ndim))
    return normalize_axis_tuple(axis, ndim, allow_duplicate=allow_duplicate)


def can_concatenate(shapes: list[tuple[int, ...]], axis: int) -> bool:
    return len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) == 1


def shape_pattern(value: Any, name: str) -> tuple[int | None, ...]:
    """Check a shape in which None stands for any length."""
    lengths = value if isinstance(value, tuple | list) else [value]
    return tuple(
        None if length is None else integer(length, f"Each length in {name}", at_least=0)
        for length in lengths
    )


def fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return shape == pattern or (
        len(shape) == len(pattern)
        and all(wanted in (None, length) for length, wanted in zip(shape, pattern, strict=True))
    )


def at_most(values: Iterable[Any], count: int) -> list[Any]:
    """List the values, but no more than `count + 1`, since there may be no end to them."""
    return list(itertools.islice(values, count + 1))
