"""A spawned child runs the script's imports again. As under MPI, it is then a job of one rank."""

from parallel_device._backends.threads.transport import ThreadTransport
from parallel_device._base.running import running
from parallel_device._cli.mpiexec import package
from parallel_device._rank.component import Component
from parallel_device._rank.layout import Layout
from parallel_device._rank.worker import Worker
from parallel_device.mpi._session import session
from parallel_device.mpi._threads import claim_process

_worker = Worker(0, Layout(1, None), 0, Component())
running.context = _worker.begin(1, ThreadTransport([0], None, None), lambda news: None)
session().pickle_by_name()
claim_process(running.context)
package.install()  # It puts the package in this module's place.
