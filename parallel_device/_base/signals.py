"""Keeping signal handlers, such as Ctrl-C's, away from arrays that are half written."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes thirty times as long.
import contextlib
import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_NUMBERS = tuple(sorted(_signal.valid_signals()))
_ACTION_BYTES = 512  # Room for any system's `struct sigaction`.
_sigaction = ctypes.PyDLL(None).sigaction
_active: set[HeldSignals] = set()


class HeldSignals:
    """Within the block Python's signal handlers wait, and they run as it ends.

    With `lets_repeats_through`, a signal that comes a second time is handled at once.
    """

    def __init__(self, lets_repeats_through: bool = False) -> None:
        self._lets_repeats_through, self._is_over = lets_repeats_through, False
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._held: dict[int, FrameType | None] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            is_handled = map(callable, map(_signal.getsignal, _NUMBERS))
            try:
                for number in itertools.compress(_NUMBERS, is_handled):
                    self._handlers[number] = _signal.getsignal(number)
                    _active.add(self)
                    _set_pythons_handler(number, self)
            except BaseException:
                self._is_over = True
                self.__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        self._is_over = True
        try:
            self.restore()
        finally:
            if self._held:
                self._deliver()

    def restore(self) -> None:
        """Put the handlers back, all of them even if one that is back already raises."""
        with contextlib.ExitStack() as calls:
            calls.callback(_active.discard, self)
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self:
                    calls.callback(_set_pythons_handler, number, handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_over or (self._lets_repeats_through and number in self._held):
            self._held.pop(number, None)
            self._handlers[number](number, frame)
        else:
            self._held[number] = frame

    def _deliver(self) -> None:
        with contextlib.ExitStack() as calls:  # Each runs, even if another raises.
            while self._held:
                number, frame = self._held.popitem()
                calls.callback(self._handlers[number], number, frame)


def _set_pythons_handler(number: int, handler: Callable[..., Any]) -> None:
    """Set Python's handler for a signal, and keep the system's, which may be an extension's."""
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def _restore_in_child() -> None:
    """Put the handlers back in a child that was forked while the main thread held them."""
    for held in list(_active):
        held.restore()


os.register_at_fork(after_in_child=_restore_in_child)
