"""Overriding the indexing of host arrays, but only while the program has use for that.

An override makes the reading of one element several times as slow. So it is installed when a large
array of booleans or integers is made, and removed after many subscripts in a row that gain nothing.
Either way gives the same values, so it does not matter which one a thread meets.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._base.arrays import Hosted
from parallel_device._host.relays import callers_relay

LEAST_INDEX = 256 * 1024  # In elements.
_PATIENCE = 200
_PLAIN = np.ndarray
_numpys_get, _numpys_set = _PLAIN.__getitem__, _PLAIN.__setitem__


class _IndexHooks:
    # These take the array, a large index and perhaps the value. They may give NotImplemented.
    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], Any]

    def __init__(self) -> None:
        self._left = 0

    def install(self) -> None:
        self._left, kind = _PATIENCE, Hosted._public
        if kind.__getitem__ is not _get:
            kind.__getitem__, kind.__setitem__ = _get, _set  # type: ignore[method-assign]

    def may_gain(self, x: Any, index: Any) -> bool:
        public = Hosted._public
        if type(x) is public and type(index) in (public, _PLAIN) and index.size >= LEAST_INDEX:
            self._left = _PATIENCE
            return True
        self._left -= 1
        if self._left <= 0:
            public.__getitem__, public.__setitem__ = _numpys_get, _numpys_set  # type: ignore[method-assign]
        return False


index_hooks = _IndexHooks()


def _get(x: Any, index: Any, /) -> Any:
    result = index_hooks.read(x, index) if index_hooks.may_gain(x, index) else NotImplemented
    return callers_relay()(_numpys_get, (x, index)) if result is NotImplemented else result


def _set(x: Any, index: Any, value: Any, /) -> None:
    if not index_hooks.may_gain(x, index) or index_hooks.write(x, index, value) is NotImplemented:
        callers_relay()(_numpys_set, (x, index, value))
