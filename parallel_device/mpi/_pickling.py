"""`MPI.pickle`: how the lower-case calls turn objects into bytes, which a program may change."""

from __future__ import annotations

import operator
import pickle as standard
import sys
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from parallel_device._base.arrays import Array
from parallel_device.mpi._memory import buffer
from parallel_device.mpi._session import Session, session
from parallel_device.mpi._threads import rank_of_this_thread

_USUAL_THRESHOLD = 2**18
_namespace = ModuleType.__getattribute__


class _Settings(NamedTuple):
    dumps: Callable[..., bytes] | None = None
    loads: Callable[[Any], Any] | None = None
    protocol: int | None = standard.HIGHEST_PROTOCOL
    threshold: int = _USUAL_THRESHOLD


_USUAL = _Settings()


class Pickle:
    _settings = _USUAL

    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[[Any], Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        """Set the serializer. `dumps` is given the protocol too, if there is one."""
        self._change(dumps=dumps, loads=loads)
        self.PROTOCOL, self.THRESHOLD = protocol, threshold

    @property
    def PROTOCOL(self) -> int | None:
        return self._read().protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        is_usual = protocol is None and self._read().dumps in (None, standard.dumps)
        self._change(protocol=_USUAL.protocol if is_usual else protocol)

    @property
    def THRESHOLD(self) -> int:
        """The size from which `dumps_oob` leaves a buffer out of the pickle."""
        return self._read().threshold

    @THRESHOLD.setter
    def THRESHOLD(self, nbytes: int | None) -> None:
        self._change(threshold=_USUAL_THRESHOLD if nbytes is None else operator.index(nbytes))

    def dumps(self, obj: Any) -> bytes:
        dumps, _, protocol, _ = self._read()
        return (dumps or standard.dumps)(obj, *([] if protocol is None else [protocol]))

    def loads(self, data: Any) -> Any:
        return (self._read().loads or standard.loads)(data)

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        buffers, threshold = [], self.THRESHOLD

        def is_kept_inside(offered: standard.PickleBuffer) -> bool:
            if (raw := offered.raw()).nbytes >= threshold:
                buffers.append(buffer(raw))
            return raw.nbytes < threshold

        data = standard.dumps(obj, standard.HIGHEST_PROTOCOL, buffer_callback=is_kept_inside)
        return data, buffers

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return standard.loads(data, buffers=buffers)

    def _encode(self, own: Session, obj: Any) -> Array:
        settings = own.pickles.get(self, self._settings) if own.pickles else self._settings
        return np.frombuffer(own.dumps(obj) if settings is _USUAL else self.dumps(obj), np.uint8)

    def _decode(self, own: Session, data: Array) -> Any:
        loads = (own.pickles.get(self, self._settings) if own.pickles else self._settings).loads
        return own.loads(data) if loads is None else loads(data.tobytes())

    def _read(self) -> _Settings:
        return self._settings

    def _change(self, **changes: Any) -> None:
        settings = self._read()._replace(**changes)
        self._keep(_USUAL if settings == _USUAL else settings)

    def _keep(self, settings: _Settings) -> None:
        self._settings = settings


class RankPickle(Pickle):
    """A module's own instance. Ranks that are threads share it, so each has its own settings.

    What a package sets as it is imported holds for them all, since only one of them runs that.
    """

    def _read(self) -> _Settings:
        own = session().pickles if rank_of_this_thread() is not None else {}
        settings: _Settings = own.get(self, self._settings)
        return settings

    def _keep(self, settings: _Settings) -> None:
        if not _is_importing():
            session().pickles[self] = settings
            return
        self._settings = settings
        if rank_of_this_thread() is not None:
            session().pickles.pop(self, None)


def _is_importing() -> bool:
    """Whether this thread is importing a module of which the process has only one copy."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__", "__main__")
        if frame.f_code.co_name == "<module>" and name not in ("__main__", "__worker__"):
            # A stand-in for the ranks' own copies would answer `vars` with this rank's.
            module = sys.modules.get(name)
            if isinstance(module, ModuleType) and _namespace(module, "__dict__") is frame.f_globals:
                return True
    return False


pickle = RankPickle.__new__(RankPickle)  # Its `__init__` needs a rank.
