"""Rules for the ops whose rules in autograd would gather, or make a whole array on the host.

A result here need only broadcast to its shape: the node spreads it, on the ranks.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.core import primitive_jvps, primitive_vjps
from autograd.extend import defjvp, defvjp, primitive
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vjps import unbroadcast_f
from autograd.tracer import getval, trace_primitives_map

from parallel_device._base import nests
from parallel_device._base.arrays import meta_array
from parallel_device._base.checks import axes_of
from parallel_device._functions.names import signature_of
from parallel_device._functions.table import describe
from parallel_device._gradients.bundles import Cotangents, item
from parallel_device._gradients.corrections import product_of_others
from parallel_device._gradients.whole.calls import check_arguments
from parallel_device._gradients.whole.formulas import along_axis_index
from parallel_device._gradients.whole.spaces import HostSpace, is_ours, on_driver, space_of
from parallel_device.errors import UnimplementedError
from parallel_device.numpy._calls import as_ours
from parallel_device.numpy._placing import is_split

Rule = Callable[..., Any]

# By primitive, in the form that autograd keeps its own.
VJPS: dict[Any, Rule] = {}
JVPS: dict[Any, Rule] = {}


def _numpy_function(fun: Any) -> Any:
    """The NumPy function that a primitive stands for."""
    return describe(fun.fun).canonical


def _vjp(fun: Any) -> Callable[[Rule], Rule]:
    """Register a reverse rule, which takes the argument's number, the result and the arguments.

    A rule that returns None leaves the call to autograd's own.
    """

    def add(rule: Rule) -> Rule:
        def of_all(argnums: Any, ans: Any, args: Any, kwargs: Any) -> Any:
            check_arguments(rule, _numpy_function(fun), args, kwargs, leading=2)
            each = [rule(number, ans, *args, **kwargs) for number in argnums]
            if None in each:
                return primitive_vjps[fun](argnums, ans, args, kwargs)
            return lambda g: [vjp(g) for vjp in each]

        VJPS[fun] = of_all
        return rule

    return add


def _jvp(fun: Any) -> Callable[[Rule], Rule]:
    """Register a forward rule. It is like a reverse one, but takes a tangent after the number."""

    def add(rule: Rule) -> Rule:
        def of_all(argnums: Any, gs: Any, ans: Any, args: Any, kwargs: Any) -> Any:
            check_arguments(rule, _numpy_function(fun), args, kwargs, leading=3)
            each = [rule(n, g, ans, *args, **kwargs) for n, g in zip(argnums, gs, strict=True)]
            if any(part is None for part in each):
                return primitive_jvps[fun](argnums, gs, ans, args, kwargs)
            return functools.reduce(operator.add, each)

        JVPS[fun] = of_all
        return rule

    return add


_vjp(item)(lambda number, ans, values, index: lambda g: Cotangents({index: g}))

# Elementwise

_jvp(anp.add)(lambda number, g, ans, x, y: g)
_jvp(anp.subtract)(lambda number, g, ans, x, y: -g if number else g)
_jvp(anp.astype)(lambda number, g, ans, *args, **kwargs: anp.astype(g, ans.dtype))
_vjp(anp.broadcast_to)(lambda number, ans, x, shape: unbroadcast_f(x, lambda g: g))


def _elementwise(fun: Any) -> Callable[[Rule], Rule]:
    """Register a rule for both directions, which gives the function that scales a derivative."""

    def add(rule: Rule) -> Rule:
        @_vjp(fun)
        def backward(number: int, ans: Any, *args: Any) -> Any:
            return (scale := rule(number, *args)) and unbroadcast_f(args[number], scale)

        _jvp(fun)(lambda number, g, ans, *args: (scale := rule(number, *args)) and scale(g))
        return rule

    return add


@_elementwise(trace_primitives_map[np.where])
def _where(number: int, condition: Any, x: Any, y: Any) -> Any:
    if number == 0:
        return lambda g: anp.zeros_like(g)
    return lambda g: anp.where(condition, *((g, 0) if number == 1 else (0, g)))


@_elementwise(anp.power)
def _power(number: int, x: Any, y: Any) -> Any:
    """Handle a constant exponent, of which autograd would make an array that widens the result."""
    if number or type(y) not in (int, float) or not y:
        return None
    return lambda g: g * y * (x if y == 2 else x ** (y - 1))


@_elementwise(anp.clip)
def _clip(number: int, x: Any, low: Any, high: Any) -> Any:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if number == 0:
        return lambda g: g * ((x > low) & (x < high))
    if number == 1:
        return lambda g: g * ((x <= low) & (low < high))
    return lambda g: g * ((x >= high) | (low >= high))


# Reductions


class _Reduced:
    """The axes of a reduction, and how many elements go into each result."""

    def __init__(self, x: Any, axis: Any) -> None:
        shape = anp.shape(x)
        self.axes = axes_of(len(shape), axis)
        self.count = math.prod(shape[axis] for axis in self.axes)
        self._kept = tuple(1 if axis in self.axes else n for axis, n in enumerate(shape))

    def kept(self, result: Any) -> Any:
        """Restore the reduced axes, so that a result broadcasts against the operand."""
        return anp.reshape(result, self._kept) if anp.ndim(result) else result


def _reduction(*functions: Any) -> Callable[[Rule], Rule]:
    """Register a rule that gives a function for the result's derivative by each element.

    It takes the `_Reduced`, the result, the operand, and NumPy's other arguments by name.
    """

    def add(rule: Rule) -> Rule:
        def prepare(ans: Any, x: Any, args: Any, kwargs: Any) -> tuple[_Reduced, Any]:
            options = dict(zip(names, args, strict=False), **kwargs)
            if not options.keys().isdisjoint(("where", "initial", "mean")):
                raise UnimplementedError(
                    "A reduction with where, initial or mean has no derivative."
                )
            over = _Reduced(x, options.get("axis"))
            return over, rule(over, ans, x, **options)

        def backward(number: int, ans: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
            over, weights = prepare(ans, x, args, kwargs)
            return weights and (lambda g: over.kept(g) * weights())

        def forward(number: int, g: Any, ans: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
            over, weights = prepare(ans, x, args, kwargs)
            keepdims = anp.ndim(ans) == anp.ndim(x)
            return weights and anp.sum(g * weights(), axis=over.axes, keepdims=keepdims)

        _, *names = signature_of(functions[0]).parameters
        for function in functions:
            _vjp(trace_primitives_map[function])(backward)
            _jvp(trace_primitives_map[function])(forward)
        return rule

    return add


_reduction(np.sum)(lambda over, ans, x, **options: lambda: 1)
_reduction(np.mean)(lambda over, ans, x, **options: lambda: 1 / max(over.count, 1))
_reduction(np.prod)(lambda over, ans, x, **options: lambda: product_of_others(x, over.axes))


@_reduction(np.max, np.min, np.amax, np.amin)
def _extreme(over: _Reduced, ans: Any, x: Any, **options: Any) -> Any:
    def weights() -> Any:
        wins = (getval(x) == over.kept(getval(ans))).astype(ans.dtype)
        return wins / wins.sum(over.axes, keepdims=True)

    return weights


@_reduction(np.var)
def _var(over: _Reduced, ans: Any, x: Any, ddof: Any = 0, **options: Any) -> Any:
    freedom = over.count - options.get("correction", ddof)
    return lambda: anp.conj(x - anp.mean(x, axis=over.axes, keepdims=True)) * 2 / freedom


@_reduction(np.std)
def _std(over: _Reduced, ans: Any, x: Any, **options: Any) -> Any:
    of_var = _var(over, ans, x, **options)
    return lambda: of_var() / (2 * over.kept(ans)) if over.count > 1 else 0


@_reduction(np.linalg.norm)
def _norm(over: _Reduced, ans: Any, x: Any, ord: Any = None, **options: Any) -> Any:
    if ord in (None, "fro") or (ord == 2 and len(over.axes) == 1):
        return lambda: anp.conj(x) / over.kept(ans)
    if len(over.axes) > 1 and ord == 2:  # autograd would take it for the Frobenius norm.
        raise UnimplementedError("The spectral norm has no derivative.")
    if len(over.axes) > 1 or ord == 0 or anp.iscomplexobj(x):
        return None
    if math.isinf(ord):
        return lambda: anp.sign(x) * _extreme(over, ans, anp.abs(x))()
    return lambda: anp.sign(x) * (1 if ord == 1 else (anp.abs(x) / over.kept(ans)) ** (ord - 1))


# Products


@_vjp(anp.matmul)
def _matmul(number: int, ans: Any, a: Any, b: Any) -> Any:
    if (anp.ndim(a), anp.ndim(b)) != (2, 1):
        return None
    return (lambda g: g @ a) if number else (lambda g: g[:, None] * b)


def _dot(argnums: Any, ans: Any, args: Any, kwargs: Any) -> Any:
    if 0 in map(anp.ndim, args):
        return primitive_vjps[anp.multiply](argnums, ans, args, {})
    if (ndim := anp.ndim(args[1])) <= 2:
        return VJPS[anp.matmul](argnums, ans, args, {})
    return primitive_vjps[anp.tensordot](argnums, ans, args, {"axes": ([-1], [ndim - 2])})


VJPS[anp.dot] = _dot


@_vjp(anp.einsum)
def _einsum(number: int, ans: Any, *args: Any, **kwargs: Any) -> Any:
    places = range(1, len(args)) if isinstance(args[0], str) else range(0, len(args) - 1, 2)
    metas = [meta_array(anp.shape(x)) if at in places else x for at, x in enumerate(args)]
    inputs, output, _ = anp.parse_einsum_input(*metas)
    terms = dict(zip(places, inputs.split(","), strict=True))
    own, others = terms.pop(number), [args[at] for at in terms]
    if len(set(own)) < len(own):
        raise UnimplementedError("An einsum that takes a diagonal has no derivative.")
    given = ",".join([output, *terms.values()])
    wanted = "".join(letter for letter in own if letter in given)
    summed_alone = tuple(slice(None) if letter in given else None for letter in own)

    def vjp(g: Any) -> Any:
        found = anp.einsum(f"{given}->{wanted}", g, *others)
        if wanted == own:
            return found
        return found[summed_alone] if wanted else anp.reshape(found, (1,) * len(own))

    return unbroadcast_f(args[number], vjp)


# Indexing


@primitive  # type: ignore[untyped-decorator]
def _scatter_add(g: Any, index: Any, space: HostSpace) -> Any:
    """Make zeros in `space`, and add `g` to them at `index`."""
    total, g, index = nests.map_leaves(as_ours, (space.zeros(), g, index))
    if not is_ours(total):
        g, index = nests.map_leaves(on_driver, (g, index))
    elif not is_split(total) and total.ndim and any(map(is_split, nests.leaves_of((g, index)))):
        total = total.reshard(0)  # Or what is added to it would be gathered.
    if any(map(_may_repeat, index if isinstance(index, tuple) else [index])):
        np.add.at(total, index, g)
    else:
        total[index] = g
    return total


def _may_repeat(entry: Any) -> bool:
    return bool(np.ndim(entry)) and getattr(entry, "dtype", None) != np.bool_


@_vjp(ArrayBox.__getitem__)
def _getitem(number: int, ans: Any, x: Any, index: Any) -> Any:
    space = space_of(x)
    return lambda g: _scatter_add(g, index, space)


def _sorting_index(x: Any, axis: Any = -1, *args: Any, **options: Any) -> Any:
    """The index with which `x[index]` is `np.sort(x, ...)`."""
    check_arguments(_sorting_index, np.sort, (x, axis, *args), options)
    direction: dict[str, Any] = {"descending": True} if options.get("descending") else {}
    order = np.argsort(getval(x), axis, stable=True, **direction)
    if x.ndim == 1:
        return order
    return np.unravel_index(order, x.shape) if axis is None else along_axis_index(x, order, axis)


# autograd's own rules know only vectors, and neither `stable` nor `descending`.
defvjp(anp.sort, lambda ans, x, *args, **kw: _getitem(0, ans, x, _sorting_index(x, *args, **kw)))
defjvp(anp.sort, lambda g, ans, x, *args, **kw: g[_sorting_index(x, *args, **kw)])
defvjp(_scatter_add, lambda ans, g, index, space: lambda of_total: of_total[index])
defjvp(_scatter_add, "same")
