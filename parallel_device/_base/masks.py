"""Reading and writing under a boolean mask of an array's own shape."""

from typing import Any

import numpy as np

from parallel_device._base.arrays import Array


def index_for(mask: Array) -> Array:
    """The mask or, if it is ragged, its flat positions: NumPy pays for each run of a mask."""
    flat = mask.reshape(-1)
    is_ragged = 4 * np.count_nonzero(flat[1:] != flat[:-1]) > np.count_nonzero(flat)
    return np.flatnonzero(flat) if is_ragged else mask


def take(x: Array, mask: Array, index: Array) -> Any:
    """`x[mask]`, given `index_for(mask)`."""
    return x.reshape(-1).take(index) if index is not mask and x.flags.c_contiguous else x[mask]


def put(x: Array, mask: Array, index: Array, values: Any) -> None:
    """`x[mask] = values`, given `index_for(mask)`."""
    if index is not mask and x.flags.c_contiguous:
        x.reshape(-1)[index] = values
    else:
        x[mask] = values
