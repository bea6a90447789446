"""Summing up the user's state that a function can reach, so that two states can be compared."""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import gc
import itertools
import operator
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from parallel_device._backends.ray.pickling.users_code import CACHED, imports_in, is_users, names_in
from parallel_device._base.arrays import content_hash
from parallel_device._rank.layout import digest

_MOST_VALUES, _MOST_ITEMS, _DEEPEST, _MOST_HASHED_BYTES = 2000, 64, 5, 32 * 1024
_PLAIN = type(None), int, float, complex, np.number, np.bool, np.dtype, enum.Enum, PurePath
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_NAMESPACES = SimpleNamespace, argparse.Namespace


class Symbol(NamedTuple):
    """A global of an imported module or, with no module, something that came with the function."""

    module: str
    name: str


class Survey:
    """Sums up the state that a call reaches, but little of large values or of other packages'."""

    def __init__(self, *, enters_modules: bool) -> None:
        self.found: dict[Symbol, list[Any]] = collections.defaultdict(list)
        self.effort = 0
        self._enters_modules = enters_modules
        self._seen: set[tuple[int, str]] = set()
        self._functions: list[FunctionType] = []

    def visit_call(self, fn: object, arguments: Iterable[Any]) -> None:
        self.found[Symbol("", "the function's own state")].append(self.summarize(fn))
        for argument in arguments:
            if not isinstance(argument, (np.ndarray, *_PLAIN)):
                symbol = Symbol("", f"the {type(argument).__name__} that it was given")
                self.found[symbol].append(self.summarize(argument))
        while self._functions and self.effort < _MOST_VALUES:
            self._enter(self._functions.pop())

    def summarize(self, value: Any, depth: int = 0) -> Any:
        """Sum up a value, alike in any process, and note the user's functions in it."""
        self.effort += 1
        if isinstance(value, str | bytes):
            return len(value), value[:200]
        if isinstance(value, _PLAIN):
            return hex(value) if type(value) is int else repr(value)
        if isinstance(value, np.ndarray):
            is_hashed = type(value) is np.ndarray and not value.dtype.hasobject
            is_hashed &= value.nbytes <= _MOST_HASHED_BYTES
            return value.shape, is_hashed and content_hash(value)
        if isinstance(value, FunctionType):
            return self._summarize_function(value, depth)
        parts = () if depth == _DEEPEST else itertools.islice(_parts(value), _MOST_ITEMS)
        return type(value).__name__, [self.summarize(part, depth + 1) for part in parts]

    def _summarize_function(self, fn: FunctionType, depth: int) -> Any:
        if not is_users(fn.__module__):
            return fn.__qualname__
        if self._is_new(fn, ""):
            self._functions.append(fn)
        return _code_digest(fn.__code__), self.summarize(fn.__defaults__, min(depth + 1, _DEEPEST))

    def _enter(self, fn: FunctionType) -> None:
        names = names_in(fn.__code__)
        module = sys.modules.get(fn.__module__)
        is_imported = getattr(module, "__dict__", None) is fn.__globals__
        if self._enters_modules or not is_imported:
            self._look_in(fn.__globals__, fn.__module__ if is_imported else "", names)
            for name in imports_in(fn.__code__) & sys.modules.keys():
                self._note(Symbol("", name), sys.modules[name], names)
            for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
                try:
                    self._note(Symbol("", name), cell.cell_contents, names)
                except ValueError:  # It has yet to be assigned.
                    continue

    def _look_in(self, namespace: dict[str, Any], module: str, names: frozenset[str]) -> None:
        for name in sorted(names & namespace.keys()):
            if module and name.startswith("_") and isinstance(namespace[name], dict):
                continue  # A cache, which each process may well fill for itself.
            if self._is_new(namespace, name) or isinstance(namespace[name], ModuleType):
                self._note(Symbol(module, name), namespace[name], names)

    def _note(self, symbol: Symbol, value: Any, names: frozenset[str]) -> None:
        if not isinstance(value, ModuleType):
            self.found[symbol].append(self.summarize(value))
        elif (
            self._enters_modules and is_users(name := value.__name__) and self._is_new(names, name)
        ):
            self._look_in(vars(value), name, names)

    def _is_new(self, holder: object, name: str) -> bool:
        is_new = (id(holder), name) not in self._seen
        self._seen.add((id(holder), name))
        return is_new


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if isinstance(value, dict):
        return itertools.chain([len(value)], *itertools.islice(value.items(), _MOST_ITEMS))
    if isinstance(value, list | tuple | collections.deque | bytearray):
        return itertools.chain([len(value)], value)
    if isinstance(value, set | frozenset):  # Their order differs between processes.
        return [len(value)]
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, random.Random) and kind is not random.SystemRandom:
        return [hash(value.getstate()[1])]
    if kind.__module__.startswith("numpy.random") and not hasattr(value, "entropy"):
        return [getattr(value, "bit_generator", value).__getstate__()]
    if isinstance(value, Iterator) and not is_users(kind.__module__):
        return [repr(value) if kind is itertools.count else operator.length_hint(value)]
    if isinstance(value, type):
        public = (v for k, v in vars(value).items() if k[0] != "_" or isinstance(v, FunctionType))
        return public if is_users(value.__module__) else ()
    if is_users(kind.__module__) or isinstance(value, _NAMESPACES):
        return getattr(value, "__dict__", None), kind
    if kind is CACHED:  # A cached generator would start afresh in every step.
        held = gc.get_referents(value)
        held += [result for cache in held if type(cache) is dict for result in cache.values()]
        return [value.__wrapped__, *(x for x in held if isinstance(x, _GENERATORS))]
    attributes = getattr(value, "__dict__", {}) if callable(value) else {}
    return [attributes[name] for name in ("__wrapped__", "_fn", "fn") if name in attributes]


@functools.lru_cache(maxsize=1024)
def _code_digest(code: CodeType) -> int:
    constants = [_code_digest(c) if type(c) is CodeType else c for c in code.co_consts]
    return digest((code.co_code, code.co_names, [c for c in constants if type(c) is not frozenset]))
