"""Linear algebra on stacks of matrices. The split moves to the stack, and each rank calls NumPy."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import linalg

from parallel_device._base import nests
from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import rule
from parallel_device._sharding.aligning import align, make_whole
from parallel_device._sharding.blocks import blockwise, locally
from parallel_device._sharding.composing import arrayed, miniature
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.tiled import Tiled


@rule(linalg.cholesky, linalg.det, linalg.eigh, linalg.eigvalsh, linalg.inv, linalg.slogdet)
def _on_each_matrix(function: Function, a: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(a, Tiled) or any(map(np.ndim, (*args, *kwargs.values()))):
        unimplemented(f"{function.name} with an array for an option")
    if a.ndim < 2:
        raise linalg.LinAlgError(f"{function.name} needs matrices, but got shape {a.shape}.")
    a = _with_whole(function, a, 2)

    def wrap(tensor: Any) -> Any:
        return a.like(tensor, a.tiling.axes[:-2] + [()] * (tensor.ndim - a.ndim + 2))

    return nests.map_leaves(wrap, locally(function, a, *args, **kwargs))


def of_one_matrix(*functions: object) -> Callable[[Callable[..., Any]], None]:
    """Registers a rule for one split matrix. A stack of them is shared out instead."""

    def register(handler: Callable[..., Any]) -> None:
        @rule(*functions)
        @functools.wraps(handler)
        def either(function: Function, a: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_one = isinstance(a, Tiled) and a.ndim == 2
            return (handler if is_one else _on_each_matrix)(function, a, *args, **kwargs)

    return register


def _with_whole(function: Function, x: Any, count: int) -> Any:
    """`x` with its last `count` axes whole."""
    if isinstance(x, Tiled) and (x := make_whole(x, tuple(range(x.ndim))[-count:])) is None:
        unimplemented(f"{function.name} of a single matrix")
    return x


@rule(linalg.eig, linalg.eigvals)
def _eig(function: Function, a: Tiled) -> Any:
    """Before NumPy 2.5 the results are real if every rank's are."""
    found = _on_each_matrix(function.via(functools.partial(_as_complex, function.canonical)), a)
    if linalg.eigvals(np.eye(1, dtype=a.dtype)).dtype.kind == "c":
        return found
    if np.any(nests.leaves_of(found)[0].imag):
        return found
    return nests.map_leaves(np.real, found)


def _as_complex(fn: Any, block: Array) -> Any:
    return nests.map_leaves(lambda x: x.astype(np.result_type(x, np.complex64)), fn(block))


@rule(linalg.solve)
def _solve(function: Function, a: Any, b: Any) -> Any:
    a, b = arrayed(a), arrayed(b)
    linalg.solve(miniature(a), miniature(b))  # Checks the dtypes, and the numbers of axes.
    if b.ndim == 1:
        b = b.without_split([0]) if isinstance(b, Tiled) and a.ndim > 2 else b
        return linalg.solve(a, b[:, None])[..., 0]
    # The columns of `b` are as independent as the matrices are, so they too may be split.
    a = _with_whole(function, a, 2)
    if isinstance(b, Tiled):
        b = _with_whole(function, b.mT, 1).mT
    left: list[Hashable] = [*range(2 - a.ndim, 0), "equation", "unknown"]
    right: list[Hashable] = [*range(2 - b.ndim, 0), "given", "column"]
    output = [*range(2 - max(a.ndim, b.ndim), 0), "given", "column"]
    operands, tiling = align([a, b], [left, right], output, ["equation", "unknown", "given"])
    return blockwise(function, operands, tiling)


@of_one_matrix(linalg.matrix_power)
def _matrix_power(function: Function, a: Any, n: Any) -> Any:
    linalg.matrix_power(miniature(a), n)  # Checks the exponent.
    if a.shape[0] != a.shape[1]:
        raise linalg.LinAlgError(f"matrix_power needs a square matrix, but got shape {a.shape}.")
    if n <= 0:
        return linalg.matrix_power(linalg.inv(a), -n) if n else np.diag(np.ones_like(np.diag(a)))
    power = a
    for bit in f"{int(n):b}"[1:]:
        power = power @ power @ a if bit == "1" else power @ power
    return power
