"""Cancellation as a tree: it reaches children and never parents."""

# ruff: noqa: SLF001  The managers of one tree are parts of one structure.

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from parallel_device._base.checks import seconds
from parallel_device._base.locks import new_reentrant_lock
from parallel_device.errors import CancelledError, InvalidArgumentError


class CancellationManager:
    """Cancels the steps that it is given to, from any thread. Once cancelled, always cancelled."""

    def __init__(self, parent: CancellationManager | None = None) -> None:
        _check_manager(parent, "parent")
        self._parent = parent
        self._children: weakref.WeakSet[CancellationManager] = weakref.WeakSet()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._tree: _Tree = parent._tree if parent else _Tree()
        with self._tree.lock:
            if parent:
                parent._children.add(self)
            self._reason: object = parent._reason if parent else None
            self._cancelled: bool = parent._cancelled if parent else False

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled

    def cancel(self, reason: object = None) -> None:
        """Cancel this manager and its descendants, and run their callbacks in this thread.

        If a callback raises, the others still run, and then the first error is raised.
        """
        with self._tree.lock:
            affected = [] if self._cancelled else [self]
            for manager in affected:
                manager._reason, manager._cancelled = reason, True
                affected.extend(child for child in manager._children if not child._cancelled)
        failures: list[BaseException] = []
        for manager in affected:
            for token in list(manager._callbacks):
                # Taken one at a time, so that a callback can deregister a later one.
                if callback := manager._remove(token):
                    try:
                        callback()
                    except BaseException as error:
                        failures.append(error)
        if failures:
            raise failures[0]

    def register(self, callback: Callable[[], object]) -> int:
        """Call `callback()` on cancellation, or now if that is past. Returns a token."""
        if not callable(callback):
            raise InvalidArgumentError(f"callback must be callable, but got {callback!r}.")
        with self._tree.lock:
            token = next(self._tree.tokens)
            if not self._cancelled:
                self._callbacks[token] = callback
                self._tree.listening.add(self)
                return token
        callback()
        return token

    def deregister(self, token: int) -> bool:
        """Withdraw a callback. Returns False if it has already started or been withdrawn."""
        return self._remove(token) is not None

    def _remove(self, token: int) -> Callable[[], object] | None:
        with self._tree.lock:
            callback = self._callbacks.pop(token, None)
            if not self._callbacks:
                self._tree.listening.discard(self)
            return callback


class _Tree:
    """What a manager shares with all its relatives."""

    def __init__(self) -> None:
        self.lock = new_reentrant_lock()  # Reentrant, so that a signal handler may cancel.
        self.tokens = itertools.count(1)
        # Parents hold their children weakly; those with callbacks are kept alive here.
        self.listening: set[CancellationManager] = set()


def _check_manager(manager: object, name: str) -> None:
    if manager is not None and not isinstance(manager, CancellationManager):
        raise InvalidArgumentError(f"{name} must be a CancellationManager, but got {manager!r}.")


def cancellation_error(name: str, manager: CancellationManager) -> CancelledError:
    reason = "." if manager._reason is None else f": {manager._reason}"
    return CancelledError(f"{name} was cancelled{reason}")


class Limits(NamedTuple):
    """What may end a step early."""

    cancellation: CancellationManager | None = None
    timeout: float | None = None


NO_LIMITS = Limits()


def checked_limits(cancellation: Any = None, timeout: Any = None) -> Limits:
    if cancellation is None and timeout is None:
        return NO_LIMITS
    _check_manager(cancellation, "cancellation")
    return Limits(cancellation, None if timeout is None else seconds(timeout, "timeout"))
