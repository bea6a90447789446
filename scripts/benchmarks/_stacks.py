"""Where all the threads of a hung device are, for finding a fault in the library itself.

`dev.stacks()` leaves out our frames and threads, and needs each worker's GIL. So a signal asks.
"""

import contextlib
import faulthandler
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import parallel_device as pdev


class Stacks:
    """Each process writes its threads' stacks to a file. All must be on this machine."""

    def __init__(self, dev: pdev.ParallelDevice, folder: Path) -> None:
        self._dev, self._folder = dev, folder
        self._names: dict[int, str] = {}  # By the process's id.

    def enlist(self) -> None:
        """Call this again once there are new workers."""
        folder = self._folder

        def register() -> int:
            # Ranks on threads share their process, and so its file.
            with contextlib.suppress(FileExistsError):
                file = os.open(folder / str(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                faulthandler.register(signal.SIGUSR2, file)
            return os.getpid()

        pids = self._dev.unpack(self._dev.run(register))
        self._names = {int(pid): f"rank {rank}" for rank, pid in enumerate(pids)}
        self._names[register()] = "the driver's process"

    @contextlib.contextmanager
    def taken_after(self, seconds: float) -> Iterator[None]:
        """If the block lasts that long."""
        timer = threading.Timer(seconds, self._ask)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def text(self) -> str:
        """All that have been taken."""
        files = {name: self._folder / str(pid) for pid, name in self._names.items()}
        return "\n".join(f"In {name}:\n{file.read_text()}" for name, file in files.items())

    def _ask(self) -> None:
        for pid in self._names:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR2)


@contextlib.contextmanager
def stacks_of(dev: pdev.ParallelDevice) -> Iterator[Stacks]:
    with tempfile.TemporaryDirectory() as folder:
        stacks = Stacks(dev, Path(folder))
        stacks.enlist()
        yield stacks
