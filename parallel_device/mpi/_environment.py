"""Starting, stopping, and asking about the implementation. A rank is ready from its first line."""

import importlib.metadata
import socket
import time
from typing import Any

from parallel_device._base.running import running
from parallel_device._rank.waits import Waits
from parallel_device.mpi._constants import SUBVERSION, THREAD_MULTIPLE, VERSION
from parallel_device.mpi._memory import buffer
from parallel_device.mpi._session import session
from parallel_device.mpi._threads import rank_of_this_thread

Wtime = time.perf_counter
Get_processor_name = socket.gethostname


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Init() -> None:
    session()


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    return Query_thread()


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_initialized() -> bool:
    return True


def Is_thread_main() -> bool:
    return running.context is not None and type(running.context.waits) is Waits


def Finalize() -> None:
    session().finish()
    session().is_finalized = True


def Is_finalized() -> bool:
    return rank_of_this_thread() is not None and session().is_finalized


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    return f"parallel-device {importlib.metadata.version('parallel-device')}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    name, version = Get_library_version().split()
    return name, tuple(map(int, version.split(".")[:3]))


def Pcontrol(level: int) -> None:
    """Do nothing, as the standard allows. The call is for MPI's profilers."""


def Alloc_mem(size: int, info: Any = None) -> buffer:
    return buffer.allocate(size)


def Free_mem(mem: buffer) -> None:
    mem.release()


def Attach_buffer(buf: Any) -> None:
    """Keep `buf` only to give it back, since buffered sends wait in the receiver's mail."""
    session().attached = buf


def Detach_buffer() -> Any:
    buf, session().attached = session().attached, None
    return buf
