"""`mgrid`, `ogrid`, `r_` and `c_`, which are indexed and not called."""

import sys
from typing import Any

import numpy as np

from parallel_device._base.running import running
from parallel_device._host.wrapping import to_hosted
from parallel_device.numpy._namespace import device_side, involves_device, wrap


class IndexGrid:
    """`mgrid` or `ogrid`."""

    def __init__(self, numpys: Any) -> None:
        self._numpys = numpys

    def __getitem__(self, key: Any) -> Any:
        if running.context is not None:
            return self._numpys[key]
        if involves_device((), {}):
            return device_side().grid(self._numpys, key)
        return to_hosted(self._numpys[key])


class Joiner:
    """`r_` or `c_`."""

    def __init__(self, name: str) -> None:
        def numpys(*items: Any) -> Any:
            return getattr(np, name)[items]

        numpys.__name__ = name  # For the warning.
        self._numpys, self._makes_columns = wrap(numpys), name == "c_"

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):  # NumPy looks its names up in the caller's frame.
            frame = sys._getframe(1)
            return np.bmat(key, dict(frame.f_locals), frame.f_globals)
        items = key if isinstance(key, tuple) else (key,)
        # A string is an instruction, and a matrix makes the result one.
        is_plain = items and not any(isinstance(item, str | np.matrix) for item in items)
        if is_plain and running.context is None and involves_device(items, {}):
            return device_side().join(items, self._makes_columns)
        return self._numpys(*items)
