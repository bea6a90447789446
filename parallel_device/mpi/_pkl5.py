"""`mpi4py.util.pkl5`, which lifts MPI's limit on the size of a pickle.

Our messages have no such limit, so these classes only use this module's `pickle`, and not MPI's.
"""

from types import SimpleNamespace

from parallel_device.mpi import _communicators, _messages, _requests
from parallel_device.mpi._errors import lacking
from parallel_device.mpi._pickling import Pickle, RankPickle

__all__ = ["Comm", "Intercomm", "Intracomm", "Message", "Pickle", "Request", "pickle"]

pickle: Pickle = RankPickle.__new__(RankPickle)
# mpi4py's tests set the size of its blocks through these. Nothing here is sent in blocks.
_BigMPI, _bigmpi = SimpleNamespace, SimpleNamespace()


class Request(_requests.Request):
    pass


class Message(_messages.Message):
    _request_kind = Request


@lacking("irecv")  # mpi4py's raises too, and programs then turn to `mprobe`.
class Comm(_communicators.Comm):
    _request_kind, _message_kind = Request, Message

    @property
    def _pickle(self) -> Pickle:  # type: ignore[override]
        return pickle


class Intracomm(Comm, _communicators.Intracomm):
    pass


class Intercomm(Comm, _communicators.Intercomm):
    pass
