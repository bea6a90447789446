"""A descending sort, made of an ascending one."""

from collections.abc import Callable
from typing import Any

import numpy as np


def sort_descending(sort: Callable[..., Any], a: Any, axis: Any, **options: Any) -> Any:
    """Sort by `np.sort` or `np.argsort`, in reverse. NaN and NaT come last; ties keep order."""
    gives_values = sort == np.sort
    if a.dtype.kind not in "fcmM":
        result = np.flip(sort(np.flip(a, axis), axis, **options), axis)
        return result if gives_values else result.shape[axis or 0] - 1 - result

    def mirrored(x: Any) -> Any:
        """The order is reversed, but NaN and NaT stay what they are."""
        if x.dtype.kind != "M":
            return -x
        epoch = np.zeros((), x.dtype)
        return epoch + (epoch - x)

    result = sort(mirrored(a), axis, **options)
    return mirrored(result).astype(a.dtype, copy=False) if gives_values else result
