"""Compiling on a thread of its own, so that no caller ever waits for it."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import threading
from typing import Any

from parallel_device._base.lifetime import lock_across_forks


class _Compiler:
    """A queue of LLVM modules to compile or load, and the functions of those that are ready."""

    def __init__(self) -> None:
        self.version = 0  # It grows whenever a module becomes ready.
        self._ready: dict[str, dict[str, int]] = {}
        self._jit: Any = None
        self._is_stopped = False
        self._busy = lock_across_forks()  # Neither a fork nor the exit may come in mid-LLVM.
        self.forget_thread()

    def forget_thread(self) -> None:
        """Drop the requests, as a forked child must, since it has no compiling thread."""
        self._asked: set[tuple[str, bool]] = set()
        self._queue: collections.deque[tuple[str, bool]] = collections.deque()

    def functions_of(self, text: str, is_worth_compiling: bool) -> dict[str, int] | None:
        """The addresses of a module's functions, if they are ready.

        If not, the module is fetched from the cache meanwhile or, if it is worth that, compiled.
        """
        functions, request = self._ready.get(text), (text, is_worth_compiling)
        if functions is None and request not in self._asked and not self._is_stopped:
            self._asked.add(request)
            self._queue.append(request)
            if not self._busy.locked():
                self._start()
        return functions

    def finish(self) -> None:
        """Deal with every request so far, in this thread if need be."""
        while True:
            with self._busy:
                if self._queue and not self._is_stopped:
                    self._prepare(*self._queue.popleft())
            if self._is_stopped or not self._queue:
                return

    def stop(self) -> None:
        """Take no more requests, and wait for the one under way."""
        self._is_stopped = True
        with self._busy:
            pass

    def _start(self) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can be had, so ufuncs go on.
            threading.Thread(target=self.finish, name="parallel-device jit", daemon=True).start()

    def _prepare(self, text: str, may_compile: bool) -> None:
        try:
            if self._jit is None:
                from parallel_device._kernels.jit import Jit

                self._jit = Jit()
            if text not in self._ready and (functions := self._jit.functions_of(text, may_compile)):
                self._ready[text] = functions
                self.version += 1
        except Exception:  # NumPy's ufuncs go on doing the work.
            self._is_stopped |= self._jit is None


compiler = _Compiler()
atexit.register(compiler.stop)
os.register_at_fork(after_in_child=compiler.forget_thread)
