"""One rank's script, from its first line to the objects that it leaves behind."""

import ctypes
import gc
import os
import signal
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from parallel_device._base.lines import is_cut_off
from parallel_device._base.origins import is_ours
from parallel_device._cli.mpiexec import package
from parallel_device._cli.mpiexec.job import (
    Failure,
    Job,
    exit_failure,
    in_terms_of_a_job,
    new_failure,
)
from parallel_device._cli.programs import Invocation, call_excepthook
from parallel_device._rank.context import StepContext
from parallel_device.mpi._errors import Aborted
from parallel_device.mpi._session import session

_FOR_CHILDREN = os.path.join(os.path.dirname(__file__), "for_children")


def prepare(job: Job, context: StepContext, fail: Callable[[Failure], None]) -> None:
    """Set MPI up on a rank. `fail` hears of what must end the job, whatever the script catches."""

    def on_failure(error: BaseException) -> None:
        if isinstance(error, Aborted):
            fail(new_failure(error.status, f"{error} Raised on rank {context.rank}."))
        else:
            fail(new_failure(1, in_terms_of_a_job(error), is_ours=True))

    own = session()
    own.sends_are_synchronous = job.synchronous_sends
    own.pickle_by_name()
    context.waits.on_failure, context.waits.may_leave_mail = on_failure, True
    package.install()
    if _FOR_CHILDREN not in sys.path:
        sys.path.insert(0, _FOR_CHILDREN)


def run(program: Invocation, main: types.ModuleType, context: StepContext) -> Failure | None:
    """Run the program in `main`, and return how it failed, unless the job was stopped first."""
    stderr, pid = sys.stderr, os.getpid()
    try:
        program.enter()
        if program.has_workers:
            from parallel_device._cli.mpiexec.futures import run_with_workers

            run_with_workers(program, main)
        else:
            program.run(main)
    except BaseException as error:
        if os.getpid() != pid:  # A forked child ends in Python's way.
            raise
        return None if context.waits.cancelled else _failure_of(error, context.rank, stderr)
    return None


def finalize_objects(is_chosen: Callable[[types.FunctionType], bool]) -> None:
    """Call the chosen `__del__` methods now, while MPI works. Python will not call them again.

    Python itself would call them only once it has stopped our threads.
    """
    methods: dict[int, bool] = {}  # By the class's id, since a metaclass may hash in any way.
    for each in gc.get_objects():
        if (kind := id(type(each))) not in methods:
            owners = type.mro(type(each)) if type(each) is not type else ()
            method = next((vars(c)["__del__"] for c in owners if "__del__" in vars(c)), None)
            methods[kind] = isinstance(method, types.FunctionType) and is_chosen(method)
        if methods[kind]:
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(each))


def _failure_of(error: BaseException, rank: int, stderr: Any) -> Failure | None:
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return exit_failure(rank, int(error.code) % 256) if error.code else None
        return new_failure(1, f"{error.code}\nRank {rank} exited with status 1.")
    if is_cut_off(error):
        return new_failure(128 + signal.SIGPIPE, "")
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not is_ours(frame.filename)]
    ending = new_failure(1, f"Rank {rank} failed.\n{''.join(shown.format()).rstrip()}")
    # Python's own hook would repeat the traceback for each rank, where the driver shows one.
    if sys.excepthook is not sys.__excepthook__ or sys.stderr is not stderr:
        try:
            call_excepthook(error)
        except SystemExit as leaving:
            return _failure_of(leaving, rank, stderr)
        except Exception:
            traceback.print_exc()
    return ending
