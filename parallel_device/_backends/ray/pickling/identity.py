"""One identity for the classes and globals of a module that travels by value.

If a step also uses a module that imports its own, a worker has that one twice. Then the copy goes
into the imported module: its functions get that module's globals, and its classes are updated.
"""

import functools
import importlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from parallel_device._backends.ray.pickling.users_code import find, imports_in, is_users


def is_imported_by(module: str, others: Iterable[str]) -> bool:
    return module in _imported_by(frozenset(others), len(sys.modules))


@functools.lru_cache(maxsize=64)
def _imported_by(modules: frozenset[str], cache_key: int) -> set[str]:
    """Those of the user's modules that these import, directly or not, and these themselves."""
    found, waiting = set(), list(modules)
    while waiting:
        if (name := waiting.pop()) in found or name not in sys.modules or not is_users(name):
            continue
        found.add(name)
        for value in list(vars(sys.modules[name]).values()):
            if isinstance(value, types.ModuleType):
                waiting.append(value.__name__)
            elif isinstance(value, types.FunctionType):
                waiting += value.__module__, *imports_in(value.__code__)
            else:
                waiting.append((value if isinstance(value, type) else type(value)).__module__)
    return found


class ImportedGlobals(dict[str, Any]):
    """Unpickles as the namespace of the module itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self["__name__"],)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def with_one_identity(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Change cloudpickle's recipe for `cls`, so that it fills the imported class if it can."""
    name = cls.__module__, cls.__qualname__
    if find(*name) is not cls:
        return reduced
    return _imported_or_made, (name, _skeleton_of(cls), *reduced[:2]), *reduced[2:]


def _imported_or_made(name: tuple[str, str], skeleton: Any, make: Any, arguments: Any) -> Any:
    importlib.import_module(name[0])
    imported = find(*name)
    is_alike = isinstance(imported, type) and _skeleton_of(imported) == skeleton
    return imported if is_alike else make(*arguments)


def _skeleton_of(cls: type) -> Any:
    """The parts of a class that cannot be changed once it exists."""
    members = {name: repr(m.value) for name, m in getattr(cls, "__members__", {}).items()}
    bases = [base.__qualname__ for base in cls.__bases__]
    return bases, members, getattr(cls, "_fields", None), vars(cls).get("__slots__")
