"""What the array API standard, or a library that uses it, asks beyond NumPy's functions."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._functions.descending import sort_descending
from parallel_device._functions.registry import extension, register

Call = Callable[..., Any]


def _sort(sort: Call, /, *args: Any, **kwargs: Any) -> Any:
    if "descending" not in kwargs:
        return None
    if not kwargs.pop("descending"):
        return sort(*args, **kwargs)
    return _descending(sort, *args, **kwargs)


def _descending(sort: Call, /, a: Any, axis: Any = -1, *args: Any, **kwargs: Any) -> Any:
    a = a if hasattr(a, "__array_function__") else np.asarray(a)
    options = inspect.signature(sort).bind(a, axis, *args, **kwargs).arguments
    return sort_descending(sort, **options)


if "descending" not in inspect.signature(np.sort).parameters:  # NumPy has it from 2.5.
    register(np.sort, np.argsort, extension=_sort)


@extension(np.clip)
def _clip(clip: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Take a lower bound that comes alone."""
    if len(args) != 2 or "a_max" in kwargs:
        return None
    return clip(*args, kwargs.pop("max", None), **kwargs)


@extension(np.unique_values)
def _unique_values(unique_values: Any, x: Any, /) -> Any:
    """Sorted, as a split array's are. scikit-learn gives wrong answers with any other order."""
    return type(unique_values)(np.unique)(x, equal_nan=False)


class _TakingArrays(type):
    """The metaclass of our `finfo` and `iinfo`, which give NumPy's own instances."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        dtypes = (x.dtype if isinstance(x, np.ndarray) else x for x in args)
        return cls.__mro__[1](*dtypes, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


def taking_arrays(numpys: type) -> Any:
    """`finfo` or `iinfo`, which the standard also gives an array."""
    members = {"__doc__": numpys.__doc__, "__module__": __package__}
    members["__signature__"] = inspect.signature(numpys)  # type: ignore[assignment]
    return _TakingArrays(numpys.__name__, (numpys,), members)
