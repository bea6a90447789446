"""mpi4py's `MPI` module, on our collectives. docs/mpi.md says what is in scope, and what differs.

Inside a step, use `from parallel_device import mpi as MPI`. Under `parallel-device mpiexec`, this
is what `from mpi4py import MPI` gives.
"""

from typing import Any

from parallel_device.mpi import _basic_types, _datatypes, _errors, _ops
from parallel_device.mpi._addresses import Aint_add, Aint_diff, Get_address
from parallel_device.mpi._cartesian import Compute_dims
from parallel_device.mpi._communicators import (
    COMM_NULL,
    COMM_SELF,
    COMM_WORLD,
    Cartcomm,
    Comm,
    Distgraphcomm,
    Graphcomm,
    Intercomm,
    Intracomm,
    Topocomm,
)
from parallel_device.mpi._constants import *  # noqa: F403
from parallel_device.mpi._datatypes import Datatype
from parallel_device.mpi._environment import (
    Alloc_mem,
    Attach_buffer,
    Detach_buffer,
    Finalize,
    Free_mem,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Pcontrol,
    Query_thread,
    Wtick,
    Wtime,
    get_vendor,
)
from parallel_device.mpi._errhandlers import (
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    Errhandler,
)
from parallel_device.mpi._errors import Exception, Get_error_class, Get_error_string
from parallel_device.mpi._groups import GROUP_EMPTY, GROUP_NULL, Group
from parallel_device.mpi._infos import INFO_ENV, INFO_NULL, Info
from parallel_device.mpi._memory import buffer
from parallel_device.mpi._messages import MESSAGE_NO_PROC, MESSAGE_NULL, Message
from parallel_device.mpi._ops import Op
from parallel_device.mpi._pickling import Pickle, pickle
from parallel_device.mpi._requests import REQUEST_NULL, Grequest, Prequest, Request, Status

memory = buffer
# These are private in mpi4py too, but programs use them.
_typedict = {code: _datatypes.datatype_of(each) for code, each in _basic_types.BY_CODE.items()}
_typealign = _datatypes.alignment_of
globals().update(_datatypes.PREDEFINED | _ops.PREDEFINED)


class _OutOfScope(type):
    """Such a class can be named, as in an annotation, but not used."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        _errors.refuse(f"MPI.{cls.__name__}")

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _errors.refusal(f"MPI.{cls.__name__}.{name}")


_CLASSES = "Win File Session"
_FUNCTIONS = (
    "Open_port Close_port Publish_name Unpublish_name Lookup_name Register_datarep Flush_buffer "
    "Iflush_buffer Get_hw_resource_info Get_abi_version Get_abi_info Get_abi_fortran_info "
    "_addressof _handleof _sizeof"
)
_PREFIXES = "WIN_ Add_error_ Remove_error_"
globals().update({name: _OutOfScope(name, (), {}) for name in _CLASSES.split()})
globals().update({name: _errors.refusal(f"MPI.{name}") for name in _FUNCTIONS.split()})


def __getattr__(name: str) -> Any:
    if name.startswith(tuple(_PREFIXES.split())):
        _errors.refuse(f"MPI.{name}")
    raise AttributeError(f"module 'MPI' has no attribute {name!r}")
