"""Attributes: values that a library keeps on a communicator, and that may follow its copies."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

from parallel_device.mpi import _constants as c
from parallel_device.mpi._errors import failure
from parallel_device.mpi._handle import CommHandle
from parallel_device.mpi._messages import LARGEST_TAG

_PREDEFINED = {
    c.TAG_UB: LARGEST_TAG,
    c.APPNUM: 0,
    c.IO: c.ANY_SOURCE,
    c.WTIME_IS_GLOBAL: 0,
    c.LASTUSEDCODE: c.ERR_LASTCODE,
}
# These are the process's, since ranks that are threads share the library that asked for a key.
_keyvals = itertools.count(1000)
_callbacks: dict[int, tuple[Any, Any]] = {}


class Attributes(CommHandle):
    @classmethod
    def Create_keyval(
        cls,
        copy_fn: Callable[[Any, int, Any], Any] | bool | None = None,
        delete_fn: Callable[[Any, int, Any], None] | None = None,
        nopython: bool = False,
    ) -> int:
        _callbacks[keyval := next(_keyvals)] = copy_fn, delete_fn
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        """Free the key. Attributes that have it keep its callbacks."""
        _callbacks_of(keyval)
        del _callbacks[keyval]
        return c.KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        own, place = self._open()
        if keyval in place.attributes:
            return place.attributes[keyval][0]
        if keyval == c.KEYVAL_INVALID:
            _callbacks_of(keyval)
        return own.context.layout.size if keyval == c.UNIVERSE_SIZE else _PREDEFINED.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        callbacks = _callbacks_of(keyval)
        self._delete_attribute(keyval)
        self._place.attributes[keyval] = attrval, *callbacks

    def Delete_attr(self, keyval: int) -> None:
        if keyval not in self._place.attributes:
            _callbacks_of(keyval)
        self._delete_attribute(keyval)

    def _delete_attribute(self, keyval: int) -> None:
        value, _, delete = self._place.attributes.get(keyval, (None, None, None))
        if delete is not None:
            delete(copy.copy(self), keyval, value)
        self._place.attributes.pop(keyval, None)

    def _copy_attributes(self) -> dict[int, tuple[Any, Any, Any]]:
        copies = {}
        for keyval, (value, copier, delete) in list(self._place.attributes.items()):
            copied = copier(copy.copy(self), keyval, value) if callable(copier) else value
            if copier and copied is not NotImplemented:
                copies[keyval] = copied, copier, delete
        return copies


def _callbacks_of(keyval: int) -> tuple[Any, Any]:
    if keyval not in _callbacks:
        raise failure(c.ERR_KEYVAL, f"{keyval} is not a key from Create_keyval, or has been freed.")
    return _callbacks[keyval]
