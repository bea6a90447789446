"""Which values have derivatives, and in which dtypes."""

from typing import Any

import numpy as np
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import getval


def is_inexact(value: Any) -> bool:
    """Whether a value is floating-point or complex, and so can have a derivative."""
    value = getval(value)
    dtype = value.dtype if hasattr(value, "dtype") else np.result_type(value)
    if dtype.name == "bfloat16":  # autograd has to be told of its scalars.
        ArrayBox.register(dtype.type)
        ArrayVSpace.register(dtype.type)
        return True
    return dtype.kind in "fc"


def cast_like(value: Any, like: Any) -> Any:
    """Cast a derivative to the dtype of `like`. autograd may widen it on one rank only."""
    dtype = np.result_type(getval(like))
    value = value if hasattr(value, "dtype") else np.asarray(value)
    return value if value.dtype == dtype else value.astype(dtype)
