"""Calls for which autograd's own rules would silently give a wrong derivative.

Importing this corrects those rules for the whole process, or makes them refuse the call.
"""

from collections.abc import Callable
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.core import primitive_jvps, primitive_vjps
from autograd.extend import defjvp, defvjp
from autograd.tracer import getval, isbox

from parallel_device._base.checks import axes_of
from parallel_device.errors import UnimplementedError

Rewrite = Callable[..., tuple[Any, ...]]


def _rewrites(fun: Any) -> Callable[[Rewrite], Rewrite]:
    """Register a function that turns a call's arguments into those that `fun`'s rules get right."""

    def register(rewrite: Rewrite) -> Rewrite:
        vjp, jvp = primitive_vjps[fun], primitive_jvps[fun]
        primitive_vjps[fun] = lambda at, ans, args, kw: vjp(at, ans, rewrite(*args, **kw), {})
        primitive_jvps[fun] = lambda at, gs, y, args, kw: jvp(at, gs, y, rewrite(*args, **kw), {})
        return rewrite

    return register


@_rewrites(anp.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> tuple[Any, ...]:
    return a, repeats, axis if axis is None or axis >= 0 else axis + anp.ndim(a)


@_rewrites(anp.tile)
def _tile(A: Any, reps: Any) -> tuple[Any, ...]:
    reps = np.atleast_1d(reps).tolist()
    return A, [1] * (anp.ndim(A) - len(reps)) + reps


@_rewrites(anp.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, *ends: Any, **named_ends: Any) -> tuple[Any, ...]:
    if ends or named_ends:
        raise UnimplementedError("diff has no derivative with prepend or append. Concatenate them.")
    return a, n, axis


@_rewrites(anp.reshape)
def _reshape(a: Any, shape: Any, order: Any = None, *, copy: Any = None) -> tuple[Any, ...]:
    return a, shape, _fixed_order(a, order)


@_rewrites(anp.ravel)
def _ravel(a: Any, order: Any = None) -> tuple[Any, ...]:
    return a, _fixed_order(a, order)


def _fixed_order(a: Any, order: Any) -> Any:
    """Spell out an order that depends on the memory of `a`, since its derivative's may differ."""
    if order not in ("A", "K", "a", "k"):
        return order or "C"  # CuPy refuses None.
    if not getattr(getattr(getval(a), "flags", None), "c_contiguous", True):
        raise UnimplementedError(f"The order {order!r} has no derivative here. Use 'C' or 'F'.")
    return "C"


def product_of_others(x: Any, axes: tuple[int, ...]) -> Any:
    """The derivative of a product by each factor. autograd's own divides by those that are zero.

    Where two other factors are zero, this is taken for a constant, which holds to the second order.
    """
    is_zero = anp.equal(getval(x), 0)
    nonzero, zeros = anp.where(is_zero, 1, x), anp.where(is_zero, x, 0)
    other_zeros = anp.sum(is_zero, axis=axes, keepdims=True) - is_zero
    is_third_order = isbox(x) and isbox(x._value)  # noqa: SLF001
    if is_third_order and (other_zeros > 1).any():
        raise UnimplementedError("prod has no third derivative where several factors are zero.")
    lone_zero = anp.sum(zeros, axis=axes, keepdims=True) - zeros  # It has a derivative of its own.
    others = anp.prod(nonzero, axis=axes, keepdims=True) / nonzero
    return others * (lone_zero * (other_zeros == 1) + (other_zeros == 0))


def _prod_axes(x: Any, axis: Any = None, *args: Any, **options: Any) -> tuple[int, ...]:
    if len(args) > 3 or not options.keys().isdisjoint(("where", "initial")):
        raise UnimplementedError("A reduction with where or initial has no derivative.")
    return axes_of(anp.ndim(x), axis)


def _prod_vjp(ans: Any, x: Any, *args: Any, **options: Any) -> Any:
    axes = _prod_axes(x, *args, **options)
    kept = [1 if axis in axes else length for axis, length in enumerate(anp.shape(x))]
    return lambda g: anp.reshape(g, kept) * product_of_others(x, axes)


def _prod_jvp(g: Any, ans: Any, x: Any, *args: Any, **options: Any) -> Any:
    axes = _prod_axes(x, *args, **options)
    return anp.reshape(anp.sum(g * product_of_others(x, axes), axis=axes), anp.shape(ans))


defvjp(anp.prod, _prod_vjp)
defjvp(anp.prod, _prod_jvp)
