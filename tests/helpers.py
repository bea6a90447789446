import contextlib
import inspect
import itertools
import os
import select
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device import collectives

ROOT = Path(__file__).parent.parent


def make_device(setting, size, **options):
    if setting == "two nodes":
        names = [f"/job:worker/task:{rank % 2}/device:CPU:{rank}" for rank in range(size)]
        return pdev.ParallelDevice(names, backend="ray", **options)
    backend = pdev.Simulator("h100") if setting == "simulator" else setting
    return pdev.ParallelDevice(size, backend=backend, **options)


class Signal:
    """An event that any process can set or wait for: a named pipe that nobody drains."""

    def __init__(self, path):
        self.path = str(path)

    def set(self):
        with open(self.path, "r+b", buffering=0) as pipe:
            pipe.write(b"!")

    def wait(self):
        if not self._readable(within=60):
            raise TimeoutError("The signal never came.")

    def is_set(self):
        return self._readable(within=0)

    def _readable(self, within):
        with open(self.path, "r+b", buffering=0) as pipe:
            poller = select.poll()
            poller.register(pipe, select.POLLIN)
            return bool(poller.poll(within * 1000))


def in_thread(fn, *args):
    outcome = Future()

    def call():
        try:
            outcome.set_result(fn(*args))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


def lists(dev, tensor):
    return [array.tolist() for array in dev.unpack(tensor)]


def notes(error):
    return "\n".join(error.__notes__)


def assert_same(actual, expected):
    assert isinstance(actual, np.ndarray)
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.all((actual == expected) | ((actual != actual) & (expected != expected)))


def assert_usable(dev):
    total = dev.run(lambda: collectives.all_reduce(np.arange(3) + pdev.rank()))
    ranks = len(dev)
    assert lists(dev, total) == [(np.arange(3) * ranks + sum(range(ranks))).tolist()] * ranks


def kill(dev, rank):
    injected = pdev.testing.inject(dev, rank=rank, kill=True)
    with pytest.raises(pdev.errors.UnavailableError) as caught, injected:
        dev.run(collectives.barrier)
    assert caught.value.ranks == [rank]


def ray_credentials():
    from parallel_device._backends.ray.cluster.private import private_environment

    with private_environment():
        return {name: os.environ[name] for name in os.environ if name.startswith("RAY_AUTH")}


def start_python(folder, source, **environment):
    script = folder / "program.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, script],
        cwd=folder,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The standard output of a process that must succeed."""
    try:
        out, err = process.communicate(timeout=100)
    finally:
        process.kill()
    assert process.returncode == 0, out + err
    return out


def run_command(*command, **options):
    pipe = subprocess.PIPE
    return finish(subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options))


@contextlib.contextmanager
def interrupt_at(point):
    """Python notices a signal as a function begins or a built-in returns; pick one such point."""
    points, hit = itertools.count(), []

    def watch(frame, event, arg):
        is_ours = frame.f_globals.get("__name__", "").startswith("parallel_device")
        # Python swallows an interrupt in a finalizer, which may also be closing a generator.
        is_finalizer = frame.f_code.co_name in ("__del__", "_release", "ring") or (
            frame.f_code.co_flags & inspect.CO_GENERATOR
        )
        if event in ("call", "c_return") and is_ours and not is_finalizer and next(points) == point:
            hit.append(True)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)  # It may be held for later.

    sys.setprofile(watch)
    try:
        with contextlib.suppress(KeyboardInterrupt, ZeroDivisionError):
            yield hit
    finally:
        sys.setprofile(None)
