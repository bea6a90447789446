"""Casting a value for a variable. Floats may be rounded; whole numbers must not change unseen."""

import warnings
from typing import Any

import numpy as np

from parallel_device._base.arrays import Adapted, Array
from parallel_device._base.text import user_frame
from parallel_device.errors import InvalidArgumentError


def cast_exactly(array: Array, dtype: np.dtype[Any], label: str) -> Array:
    if array.dtype == dtype:
        return array
    result = array.astype(dtype)
    if isinstance(array, np.ndarray):  # An abstract array has no values to lose.
        _check_kept(np.asarray(array), np.asarray(result), label)
    elif isinstance(array, Adapted):
        _check_kept(array, result, label)
    return result


def warn_of_rounding(value: object, dtype: np.dtype[Any], label: str) -> None:
    message = f"The integer {value} is rounded as it goes into {label}, whose dtype is {dtype}."
    warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1])


def _check_kept(before: Array, after: Array, label: str) -> None:
    for old, new in zip(before.dtype.names or (), after.dtype.names or (), strict=False):
        _check_kept(before[old], after[new], label)
    if before.dtype.kind not in "iumMSU" or after.dtype.kind not in "iumMfcSU":
        return
    with np.errstate(invalid="ignore"):
        changed = (after.real if after.dtype.kind == "c" else after).astype(before.dtype) != before
    if before.dtype.kind in "mM":
        changed &= ~np.isnat(before)
    elif after.dtype.kind in "iu":
        changed |= (after < 0) != (before < 0)
    if not changed.any():
        return
    value = np.asarray(before[changed][:1])[0]
    if after.dtype.kind in "fc":
        warn_of_rounding(value, after.dtype, label)
    else:
        raise InvalidArgumentError(
            f"{value} does not fit {label}, whose dtype is {after.dtype}. "
            f"If it may change, convert it with astype first."
        )
