"""What every communicator is: a handle, which a predefined one resolves on each rank."""

from __future__ import annotations

import operator
from typing import Any

from parallel_device.mpi._constants import ERR_COMM, ERR_RANK
from parallel_device.mpi._errors import failure, located
from parallel_device.mpi._opaque import Opaque
from parallel_device.mpi._pickling import Pickle, pickle
from parallel_device.mpi._session import Place, Session, session


class CommHandle(Opaque, keyword="comm"):
    _target: Place | str | None
    _pickle: Pickle = pickle

    def _open(self) -> tuple[Session, Place]:
        own, target = session(), self._target
        if target is None:
            raise failure(ERR_COMM, "The communicator is null, or has been freed.")
        return own, own.predefined[target] if type(target) is str else target  # type: ignore[return-value]

    @property
    def _place(self) -> Place:
        return self._open()[1]


def check_rank(place: Place, rank: Any, name: str, ierr: int = ERR_RANK) -> int:
    try:
        index = operator.index(rank)
    except TypeError:
        raise TypeError(located(f"{name} must be an integer, but got {rank!r}.")) from None
    if not 0 <= index < place.size:
        problem = f"{name} is {index}, but the communicator has ranks 0 to {place.size - 1}."
        raise failure(ierr, problem)
    return index
