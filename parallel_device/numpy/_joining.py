"""`r_` and `c_`."""

import sys
from typing import Any

import numpy as np

from parallel_device._rank.context import running
from parallel_device.numpy._calls import home_among
from parallel_device.numpy._conversion import asarray
from parallel_device.numpy._creation import arange, linspace
from parallel_device.numpy._namespace import wrap


class Joiner:
    def __init__(self, name: str) -> None:
        def on_host(*items: Any) -> Any:
            return getattr(np, name)[items]

        on_host.__name__ = name  # For the warning.
        self._on_host, self._makes_columns = wrap(on_host), name == "c_"

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):  # NumPy looks its names up in the caller's frame.
            frame = sys._getframe(1)
            return np.bmat(key, dict(frame.f_locals), frame.f_globals)
        items = key if isinstance(key, tuple) else (key,)
        is_on_host = not home_among(items).is_named or running.context is not None
        if is_on_host or not items or not all(map(_is_plain, items)):
            return self._on_host(*items)
        parts = list(map(_part, items))
        dtype = np.result_type(*parts)
        parts = [asarray([x], dtype) if np.isscalar(x) else x for x in parts]
        if self._makes_columns:
            return np.concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in parts], -1)
        return np.concatenate(list(map(np.atleast_1d, parts)))


def _is_plain(item: Any) -> bool:
    """A string is an instruction, and a matrix makes the result one."""
    return not isinstance(item, str | np.matrix)


def _part(item: Any) -> Any:
    if not isinstance(item, slice):
        return item if np.isscalar(item) else asarray(item)
    start, step = item.start or 0, 1 if item.step is None else item.step
    if isinstance(step, complex | np.complexfloating):
        return linspace(start, item.stop, int(abs(complex(step))))
    return arange(start, item.stop, step)
