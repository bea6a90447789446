"""Covariances and correlations: one product of the centred observations with themselves."""

import warnings
from typing import Any

import numpy as np

from parallel_device._base.text import user_frame
from parallel_device._functions.description import Function
from parallel_device._functions.registry import composite
from parallel_device._sharding.composing import arrayed, conjugated
from parallel_device.errors import InvalidArgumentError


@composite(np.cov)
def _cov(
    function: Function,
    m: Any,
    y: Any = None,
    rowvar: Any = True,
    bias: Any = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None and ddof != int(ddof):
        raise InvalidArgumentError("ddof must be an integer.")
    x = _variables(arrayed(m), None if y is None else arrayed(y), rowvar, dtype)
    if not x.shape[0]:
        return np.empty((0, 0))
    count = x.shape[1]
    fweights = _as_weights(fweights, "fweights", count)
    aweights = _as_weights(aweights, "aweights", count)
    weights = fweights if aweights is None else aweights * (1 if fweights is None else fweights)
    mean = np.average(x, 1, weights, keepdims=True)
    x = x - mean.astype(x.dtype, casting="same_kind", copy=False)
    total = count if weights is None else float(np.sum(weights))
    lost = int(not bias) if ddof is None else int(ddof)
    freedom = total - lost * (1 if aweights is None else float(np.sum(weights * aweights)) / total)
    if freedom <= 0:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, user_frame()[1])
    other = x if weights is None else x * weights
    # BLAS does half the work when both operands show the same memory.
    products = x @ conjugated(other).T
    return np.squeeze(products * (np.inf if freedom <= 0 else 1 / freedom))


@composite(np.corrcoef)
def _corrcoef(
    function: Function, x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None
) -> Any:
    c = np.cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    each = np.arange(c.shape[0])
    deviations = np.sqrt(np.real(c[each, each]))
    c = c / deviations[:, None] / deviations
    # Rounding can take a correlation just past 1.
    clipped = np.clip(np.real(c), -1, 1)
    return clipped + 1j * np.clip(np.imag(c), -1, 1) if c.dtype.kind == "c" else clipped


def _variables(m: Any, y: Any, rowvar: Any, dtype: Any) -> Any:
    """A matrix with one row for each variable."""
    given = [m] if y is None else [m, y]
    if any(x.ndim > 2 for x in given):
        raise InvalidArgumentError("cov takes arrays with at most 2 axes.")
    dtype = np.result_type(*(x.dtype for x in given), float) if dtype is None else dtype
    rows, *more = (np.atleast_2d(x).astype(dtype, copy=False) for x in given)
    rows = rows if rowvar or m.ndim == 1 else rows.T
    if not more or not rows.shape[0]:
        return rows
    return np.concatenate([rows, more[0] if rowvar or more[0].shape[0] == 1 else more[0].T])


def _as_weights(weights: Any, name: str, count: int) -> Any:
    if weights is None:
        return None
    weights = arrayed(weights).astype(float)
    if name == "fweights" and not np.all(weights == np.round(weights)):
        raise TypeError("fweights must be integers.")
    if weights.shape != (count,):
        raise RuntimeError(f"{name} must have shape ({count},), but has {weights.shape}.")
    if np.any(weights < 0):
        raise InvalidArgumentError(f"{name} cannot be negative.")
    return weights
