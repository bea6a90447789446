"""A worker of an executor: it runs each call that the master sends, and replies."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from parallel_device._base.arrays import Array
from parallel_device._base.text import add_note
from parallel_device.mpi._communicators import Intracomm
from parallel_device.mpi._constants import ANY_SOURCE
from parallel_device.mpi._errors import located
from parallel_device.mpi._pickling import pickle
from parallel_device.mpi._session import session

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
_OURS = os.path.dirname(__file__)


class TaskReply(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Duty:
    """What a rank knows while it serves as a worker."""

    def __init__(self, fellows: Intracomm, import_program: Callable[[], None] | None) -> None:
        self.fellows, self.import_program = fellows, import_program


def get_comm_workers() -> Intracomm:
    duty: Duty | None = session().duty
    if duty is None:
        raise RuntimeError(located("get_comm_workers works only in a task of an executor."))
    return duty.fellows


def serve(comm: Intracomm, root: int, duty: Duty) -> None:
    """Run the master's calls, until it sends an empty message."""
    with on_duty(duty):
        while (message := receive(comm, root)[1]).size:
            comm.Bsend(_encode_reply(*_answer(message)), root)


@contextlib.contextmanager
def on_duty(duty: Duty) -> Iterator[None]:
    own = session()
    outer, own.duty = own.duty, duty
    try:
        yield
    finally:
        own.duty = outer


def prepare(options: dict[str, Any]) -> None:
    """Apply an executor's options on a worker. Its initializer may need them in order to load."""
    sys.path.extend(path for path in options.get("path") or () if path not in sys.path)
    os.environ.update(options.get("env") or {})
    if options.get("wdir"):
        os.chdir(options["wdir"])
    duty, given = session().duty, dict(options.get("globals") or {})
    vars(sys.modules["__main__"]).update(given)
    if duty and duty.import_program and options.get("main", True):
        import_program, duty.import_program = duty.import_program, None
        import_program()


def run(call: Call) -> TaskReply:
    function, args, kwargs = call
    try:
        return TaskReply(function(*args, **kwargs))
    except BaseException as error:
        if session().context.waits.cancelled:
            raise
        return TaskReply(error=error)


def encode(value: Any) -> Array:
    """Pickle apart from the send, so that what fails to pickle or load fails only its own task."""
    return pickle._encode(session(), value)


def decode(message: Array) -> Any:
    return pickle._decode(session(), message)


def receive(comm: Intracomm, source: int = ANY_SOURCE) -> tuple[int, Array]:
    data, envelope = comm._receive(None, source, 0, True)
    return envelope.source, data


def _answer(message: Array) -> TaskReply:
    loaded = run((decode, (message,), {}))
    return loaded if loaded.error else run(loaded.value)


def _encode_reply(value: Any, error: BaseException | None) -> Array:
    if error is not None:
        # A traceback cannot be pickled, so it travels as text.
        stack = traceback.extract_tb(error.__traceback__)
        frames = traceback.format_list([f for f in stack if not f.filename.startswith(_OURS)])
        add_note(error, f"Raised on rank {session().context.rank}:\n{''.join(frames).rstrip()}")
    try:
        return encode((value, error))
    except Exception as failure:
        if error is not None:
            add_note(failure, "".join(traceback.format_exception(error)))
        return encode((None, failure))
