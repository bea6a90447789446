"""Factorising one tall or wide matrix, by TSQR.

A tall matrix with n columns is condensed to its first n rows, on top of the triangular factor of
all the others. Householder's reflections take their signs from those first rows and from the norms
of columns, so LAPACK chooses the same signs for the small matrix as it would for the tall one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import linalg

from parallel_device._base.arrays import Array
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite, rule
from parallel_device._rank.context import own_position, size
from parallel_device._rank.layout import GroupSpec
from parallel_device._sharding.blocks import locally, on_ranks
from parallel_device._sharding.composing import arrayed, conjugated, miniature
from parallel_device._sharding.dispatch import unimplemented
from parallel_device._sharding.rules.matrix_stacks import of_one_matrix
from parallel_device._sharding.tiled import Tiled
from parallel_device._sharding.tiling import Tiling
from parallel_device.collectives import all_gather, broadcast, permute
from parallel_device.errors import InvalidArgumentError

# A matrix that is nearly square does not shrink, so every rank gets all of it.
_MOST_SQUARE_ELEMENTS = 2**16


class _Condensed:
    """`a` as `expand(small)`, where `expand` keeps lengths and angles.

    If `a` is wide, that holds of their conjugate transposes. `small` has double precision.
    """

    def __init__(self, function: Function, a: Any, *, expands: bool) -> None:
        if max(a.shape) < 2 * min(a.shape) and a.size > _MOST_SQUARE_ELEMENTS:
            unimplemented(f"{function.name} of a large matrix that is nearly square")
        self.is_wide = a.shape[0] < a.shape[1]
        tall = _adjoint(a) if self.is_wide else a
        self._rows = tall.tiling.evenly(tall.shape, [tall.tiling.used or tall.tiling.unused, ()])
        tall = tall.retiled(self._rows)
        small, *self._basis = on_ranks(function.name, _condense, tall, self._rows, expands)
        small = tall.like(small)
        self.small: Any = _adjoint(small) if self.is_wide else small

    def expand(self, small: Any) -> Any:
        blocks = locally(_expand, *self._basis, small)
        return small.like(blocks, self._rows.axes[: small.ndim])


def _condense(block: Array, tiling: Tiling, expands: bool) -> tuple[Array, ...]:
    [(start, _), (_, n)], group = tiling.box(own_position()), tiling.holders
    block = block.astype(np.result_type(block, float), copy=False)
    head, tail = np.split(block, [max(n - start, 0)])
    q, r = linalg.qr(tail) if expands else (None, linalg.qr(tail, "r"))
    mix, r = _merged(r, group)
    small = np.concatenate([all_gather(head, group=group), r])
    return (small,) if q is None else (small, np.arange(start, start + len(head)), q, mix)


def _merged(r: Any, group: GroupSpec) -> tuple[Array, Array]:
    """QR of the ranks' `r` on top of each other, pair by pair: this rank's rows of Q, and R."""
    me, count = own_position(group), size(group)
    gaps = [2**level for level in range((count - 1).bit_length())]
    pairs = {gap: [(child, child - gap) for child in range(gap, count, 2 * gap)] for gap in gaps}
    halves = {}
    for gap in gaps:
        other = permute(r, pairs[gap], group=group)
        if (me + gap, me) in pairs[gap]:
            q, merged = linalg.qr(np.concatenate([r, other]))
            halves[gap], r = np.split(q, [len(r)]), merged
    mix = np.eye(len(r), dtype=r.dtype)
    for gap in reversed(gaps):
        kept, sent = (half @ mix for half in halves[gap]) if gap in halves else (mix, mix[:0])
        received = permute(sent, [pair[::-1] for pair in pairs[gap]], group=group)
        mix = received if (me, me - gap) in pairs[gap] else kept
    return mix, broadcast(r, group=group)


def _expand(head: Array, q: Array, mix: Array, small: Array) -> Any:
    tail = q @ (mix @ small[len(small) - mix.shape[1] :])
    return np.concatenate([small[head], tail]) if len(head) else tail


def _adjoint(a: Any) -> Any:
    return conjugated(a).T


def _typed(like: Any, *results: Any) -> Any:
    """Results with the dtypes, and in the kind of tuple, that NumPy gave for a stand-in."""
    if not isinstance(like, tuple):
        return results[0].astype(like.dtype, copy=False)
    typed = map(_typed, like, results)
    return tuple(typed) if type(like) is tuple else type(like)(*typed)


@of_one_matrix(linalg.qr)
def _qr(function: Function, a: Any, mode: Any = "reduced") -> Any:
    like, (m, n) = linalg.qr(miniature(a), mode), a.shape
    if mode not in ("reduced", "r") and (mode != "complete" or m > n):
        unimplemented(f"linalg.qr with mode={mode!r}")
    if m < n:
        q = linalg.qr(a[:, :m].astype(np.result_type(a, float))).Q
        r = np.triu(_adjoint(q) @ a)
        return _typed(like, r) if mode == "r" else _typed(like, q, r)
    condensed = _Condensed(function, a, expands=mode != "r")
    q, r = linalg.qr(condensed.small)
    return _typed(like, r) if mode == "r" else _typed(like, condensed.expand(q), r)


@of_one_matrix(linalg.svd)
def _svd(
    function: Function,
    a: Any,
    full_matrices: Any = True,
    compute_uv: Any = True,
    hermitian: Any = False,
) -> Any:
    like = linalg.svd(miniature(a), full_matrices, compute_uv, hermitian)
    if compute_uv and full_matrices and a.shape[0] != a.shape[1]:
        unimplemented("linalg.svd with full_matrices=True", "Pass full_matrices=False.")
    condensed = _Condensed(function, a, expands=bool(compute_uv))
    found: Any = linalg.svd(condensed.small, False, compute_uv, hermitian)
    if not compute_uv:
        return _typed(like, found)
    if condensed.is_wide:
        return _typed(like, found.U, found.S, _adjoint(condensed.expand(_adjoint(found.Vh))))
    return _typed(like, condensed.expand(found.U), found.S, found.Vh)


@of_one_matrix(linalg.svdvals, linalg.cond)
def _of_singular_values(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    like = function.canonical(miniature(x), *args, **kwargs)
    small = _Condensed(function, x, expands=False).small
    return _typed(like, function.canonical(small, *args, **kwargs))


@composite(linalg.matrix_rank)
def _matrix_rank(
    function: Function, a: Any, tol: Any = None, hermitian: Any = False, *, rtol: Any = None
) -> Any:
    if tol is not None and rtol is not None:
        raise InvalidArgumentError("matrix_rank takes tol or rtol, not both.")
    if (a := arrayed(a)).ndim < 2:
        return np.sum(np.any(a))
    values: Any = linalg.svd(a, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return np.count_nonzero(values > np.expand_dims(tol, -1), -1)
    rtol = max(a.shape[-2:]) * np.finfo(values.dtype).eps if rtol is None else rtol
    return np.count_nonzero(values > values[..., :1] * np.expand_dims(rtol, -1), -1)


@of_one_matrix(linalg.pinv)
def _pinv(
    function: Function, a: Any, rcond: Any = None, hermitian: Any = False, **options: Any
) -> Any:
    if np.ndim(rcond) or np.ndim(options.get("rtol", 0)):
        unimplemented("linalg.pinv with several tolerances")
    like = linalg.pinv(miniature(a), rcond, hermitian, **options)
    if rcond is None and options.get("rtol", 0) is None:
        options["rtol"] = max(a.shape) * np.finfo(a.dtype).eps
    condensed = _Condensed(function, a, expands=True)
    inverse: Any = linalg.pinv(condensed.small, rcond, hermitian, **options)
    if condensed.is_wide:
        return _typed(like, condensed.expand(inverse))
    return _typed(like, _adjoint(condensed.expand(_adjoint(inverse))))


@rule(linalg.lstsq)
def _lstsq(function: Function, a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = arrayed(a), arrayed(b)
    like = linalg.lstsq(miniature(a), miniature(b), rcond)
    (m, n), columns = a.shape, b[:, None] if b.ndim == 1 else b
    if len(b) != m:
        raise linalg.LinAlgError(f"lstsq got {m} equations, but {len(b)} values.")
    rcond = np.finfo(float).eps * max(m, n) if rcond is None else rcond
    if n + columns.shape[1] <= m:
        both = _Condensed(function, np.concatenate([a, columns], 1), expands=False).small
        found = linalg.lstsq(both[:, :n], both[:, n] if b.ndim == 1 else both[:, n:], rcond)
        return _typed(like, *found)
    if not isinstance(a, Tiled) or m > n or columns.shape[1] > max(m, 1):
        unimplemented("linalg.lstsq with so many right-hand sides")
    condensed = _Condensed(function, a, expands=True)
    whole: Any = b.without_split(range(b.ndim)) if isinstance(b, Tiled) else b
    x, *others = linalg.lstsq(condensed.small, whole, rcond)
    return _typed(like, condensed.expand(x), *others)
