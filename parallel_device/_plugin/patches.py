"""Patches made by ranks that share a process.

A patch puts back what it found. So if two ranks patch one thing and end in the order in which they
began, the second puts back the first one's mock, for good. Here each patched thing has a stack, and
a patch that has ended is undone only once those above it have been.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any
from unittest import mock

import pytest

_PATCH, _DICT_PATCH = vars(mock)["_patch"], mock.patch.dict
_CHANGES = "setattr", "delattr", "setitem", "delitem", "chdir", "syspath_prepend"
_USUAL = {name: getattr(pytest.MonkeyPatch, name) for name in (*_CHANGES, "undo")}
_enter, _exit = _PATCH.__enter__, _PATCH.__exit__
_enter_dict, _exit_dict = (vars(_DICT_PATCH)[name] for name in ("_patch_dict", "_unpatch_dict"))


@dataclasses.dataclass(eq=False)
class _Change:
    patcher: Any
    slot: Hashable  # What it has changed.
    undo: Callable[[], object]
    found: Any = None  # What a mock took the place of, or the `MonkeyPatch` of a dict's keys.
    deletion: Hashable = None  # The call, if it deleted something.
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    has_ended: bool = False


@contextlib.contextmanager
def undone_afterwards() -> Iterator[None]:
    """Any thread may patch within the block, and no patch outlives it."""
    ledger, folder, streams = _Ledger(), os.getcwd(), (sys.stdout, sys.stderr)
    methods: list[tuple[Any, str, Callable[..., Any]]] = [
        (_PATCH, "__enter__", ledger.enter_mock),
        (_PATCH, "__exit__", ledger.exit_mock),
        (_DICT_PATCH, "_patch_dict", ledger.enter_dict),
        (_DICT_PATCH, "_unpatch_dict", ledger.exit_dict),
        (_DICT_PATCH, "__exit__", ledger.exit_dict),
        (pytest.MonkeyPatch, "undo", ledger.undo_monkeypatch),
        *((pytest.MonkeyPatch, name, functools.partial(ledger.change, name)) for name in _CHANGES),
    ]
    with contextlib.ExitStack() as ending, warnings.catch_warnings():
        # `contextlib.chdir` and `redirect_stdout` also put back what they found.
        ending.callback(os.chdir, folder)
        ending.callback(vars(sys).update, stdout=streams[0], stderr=streams[1])
        for owner, name, method in methods:
            ending.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, _as_method(method))
        ending.callback(ledger.undo_all)
        yield


def _as_method(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: call(*args, **kwargs)


class _Ledger:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changes: list[_Change] = []  # The stacks of all slots, in the order of their making.
        # Each dict under `patch.dict` as it was, and the slots that have been patched since.
        self._dicts: dict[int, tuple[dict[Any, Any], set[Hashable]]] = {}

    def enter_mock(self, patcher: Any) -> Any:
        """Begin a mock on a copy of its patcher, which all ranks share if it is a decorator."""
        own, target = copy.copy(patcher), patcher.getter()
        own.getter, slot = lambda: target, (id(target), patcher.attribute)
        with self._lock:
            present = found = own.get_original()
            stack = self._stack(slot)
            if stack and stack[0].found and not any(map(_is_this_threads, stack)):
                found = stack[0].found  # `autospec` must not be shown another rank's mock.
            own.get_original = lambda: found
            new = _enter(own)
            own.temp_original, own.is_local = present
            self._add(_Change(patcher, slot, lambda: _exit(own, None, None, None), found))
        return new

    def exit_mock(self, patcher: Any, *error: Any) -> None:
        with self._lock:
            if (change := self._latest(patcher)) is not None:
                self._end([change])
            elif hasattr(patcher, "is_local"):  # A fixture began it.
                _exit(patcher, *error)

    def enter_dict(self, patcher: Any) -> None:
        """Patch a dict key by key, since the usual way empties it while other ranks read it."""
        if isinstance(patcher.in_dict, str):
            patcher.in_dict = pkgutil.resolve_name(patcher.in_dict)
        items, keys = patcher.in_dict, pytest.MonkeyPatch()
        with self._lock:
            if not isinstance(items, MutableMapping):  # It may have no more than indexing.
                own = copy.copy(patcher)
                _enter_dict(own)
                self._add(_Change(patcher, id(items), lambda: _exit_dict(own), found=keys))
                return
            before, _ = self._dicts.setdefault(
                id(items), (dict(items), {c.slot for c in self._changes})
            )
            self._add(_Change(patcher, id(items), lambda: self._undo_writes(items), found=keys))
            for key in {*before, *items} - {*patcher.values} if patcher.clear else ():
                keys.delitem(items, key, raising=False)
            for key, value in patcher.values.items():
                keys.setitem(items, key, value)

    def exit_dict(self, patcher: Any, *error: Any) -> None:
        with self._lock:
            if (change := self._latest(patcher)) is not None:
                self._end([change, *(c for c in self._changes if c.patcher is change.found)])
            elif vars(patcher)["_original"] is not None:  # A fixture began it.
                _exit_dict(patcher)

    def change(self, name: str, patcher: Any, /, *args: Any, **kwargs: Any) -> None:
        """Do a method of `MonkeyPatch`. Every rank may delete what only the first one finds."""
        own, named = pytest.MonkeyPatch(), [x if isinstance(x, str) else id(x) for x in args[:2]]
        deletion = (name, *named) if name.startswith("del") else None
        with self._lock:
            alike = [c for c in self._changes if deletion and c.deletion == deletion]
            twin = next((c for c in alike if not _is_this_threads(c)), None)
            with contextlib.suppress(*(AttributeError, KeyError) if twin else ()):
                _USUAL[name](own, *args, **kwargs)
            slots: list[Hashable] = [(id(x), key) for x, key, _ in vars(own)["_setattr"]]
            slots += [("item", id(x), key) for x, key, _ in vars(own)["_setitem"]]
            slot = slots[0] if slots else twin.slot if twin else name
            self._add(_Change(patcher, slot, lambda: _USUAL["undo"](own), deletion=deletion))

    def undo_monkeypatch(self, patcher: Any) -> None:
        with self._lock:
            self._end([c for c in self._changes if c.patcher is patcher and _is_this_threads(c)])
            _USUAL["undo"](patcher)  # What fixtures did with it.

    def undo_all(self) -> None:
        """Undo and forget every patch, so that a fixture's `stopall` does not undo it again."""
        with self._lock:
            started, left = vars(_PATCH)["_active_patches"], {id(c.patcher) for c in self._changes}
            started[:] = [patcher for patcher in started if id(patcher) not in left]
            self._end(list(self._changes))

    def _undo_writes(self, items: Any) -> None:
        """Take back what was written to the dict directly, once its last `patch.dict` ends."""
        if self._stack(id(items)):
            return
        (before, patched), absent = self._dicts.pop(id(items)), object()
        for key in {*before, *items}:
            if ("item", id(items), key) in patched:
                continue
            if key not in before:
                del items[key]
            elif items.get(key, absent) is not before[key]:
                items[key] = before[key]

    def _add(self, change: _Change) -> None:
        self._changes.append(change)
        for _, patched in self._dicts.values():
            patched.add(change.slot)

    def _stack(self, slot: Hashable) -> list[_Change]:
        return [change for change in self._changes if change.slot == slot]

    def _latest(self, patcher: Any) -> _Change | None:
        """Find the patcher's latest change, this thread's if it has one. `stopall` ends any."""
        ongoing = [c for c in reversed(self._changes) if c.patcher is patcher and not c.has_ended]
        return max(ongoing, key=_is_this_threads, default=None)

    def _end(self, changes: list[_Change]) -> None:
        for change in changes:
            change.has_ended = True
        for change in self._changes[::-1]:  # Undoing a `patch.multiple` ends others meanwhile.
            if change.has_ended and self._stack(change.slot)[-1:] == [change]:
                self._changes.remove(change)
                change.undo()


def _is_this_threads(change: _Change) -> bool:
    return change.thread == threading.get_ident()
