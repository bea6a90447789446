"""Under `-m mpi4py.futures`, rank 0 runs the program, and the other ranks serve its executors."""

import sys
import types

from parallel_device._cli.programs import Invocation
from parallel_device.mpi._communicators import COMM_SELF, COMM_WORLD
from parallel_device.mpi._session import session
from parallel_device.mpi.futures._master import LoneMaster, recruit


def run_with_workers(program: Invocation, main: types.ModuleType) -> None:
    def import_program() -> None:
        if program.kind in ("", "-m"):
            main.__name__ = "__worker__"
            program.run(main)

    # What a worker's copy of the program defines is pickled under this name.
    alias = sys.modules["__worker__"] = types.ModuleType("__worker__")
    vars(alias)["__getattr__"] = lambda name: getattr(sys.modules["__main__"], name)
    # As under mpi4py, the executors that a worker makes run their tasks on a thread of its own.
    session().master = LoneMaster(COMM_SELF, [0])
    if (master := recruit(COMM_WORLD, 0, import_program)) is None:
        return
    session().master = master
    try:
        program.run(main)
    except SystemExit as ending:
        if ending.code not in (None, 0):  # A failure ends the job, with no wait for its tasks.
            raise
    master.dismiss()
