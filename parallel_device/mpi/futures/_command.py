"""Under `-m mpi4py.futures`, rank 0 runs the program, and the other ranks serve its executors."""

import sys

from parallel_device.mpi._communicators import COMM_SELF, COMM_WORLD
from parallel_device.mpi._session import session
from parallel_device.mpi.futures._master import LoneMaster, recruit
from parallel_device.mpi.futures._program import Program


def main() -> None:
    program = Program.parse(sys.argv[1:])
    COMM_WORLD.Barrier()  # Ranks that are threads share `sys.argv`, and all must have read it.
    program.enter()
    COMM_WORLD.Barrier()
    # As under mpi4py, the executors that a worker makes run their tasks on a thread of its own.
    session().master = LoneMaster(COMM_SELF, [0])
    if (master := recruit(COMM_WORLD, 0, program)) is None:
        return
    session().master = master
    try:
        program.run("__main__")
    except SystemExit as ending:
        if ending.code not in (None, 0):  # A failure ends the job, with no wait for its tasks.
            raise
    master.dismiss()
