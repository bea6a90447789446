"""Printing where a program is, when its launcher gets SIGUSR1."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from parallel_device._base.background import Background
from parallel_device._base.lifetime import still_open
from parallel_device._base.stacks import stack_at
from parallel_device._driver.engine import Engine
from parallel_device._driver.whereabouts import grouped
from parallel_device.errors import ParallelDeviceError


def say(text: str) -> None:
    """Print to standard error in one write, whatever the program has made of `sys.stderr`."""
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(f"{text}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))


def show_ranks(engine: Engine) -> None:
    with contextlib.suppress(ParallelDeviceError):  # It has been closed.
        say(f"Where the ranks are:\n{grouped(engine.sightings())}")


def run_aside(work: Callable[[], None]) -> None:
    """Run a signal handler's work on a new thread, since the main one may hold any lock."""
    Background("parallel-device stacks", work).start()


def show_program_on_request() -> None:
    """Print the stacks on SIGUSR1 from now on, unless the program sets a handler of its own."""

    def handle(number: int, frame: FrameType | None) -> None:
        stack = frame and stack_at(frame)

        def show() -> None:
            if stack is not None:
                say(f"Where the program is:\n{stack.text().rstrip()}")
            for owner in still_open():
                if isinstance(owner, Engine):
                    show_ranks(owner)

        run_aside(show)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, handle)
