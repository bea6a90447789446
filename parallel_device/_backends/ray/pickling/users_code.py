"""Which of the user's functions travel by value, and how they do so quickly."""

import contextlib
import dis
import functools
import importlib
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from parallel_device._backends.ray.pickling.annotations import annotations_of
from parallel_device._base.locks import new_reentrant_lock
from parallel_device._base.origins import is_installed

_ATTRIBUTES = "__qualname__", "__module__", "__doc__", "__kwdefaults__"
_registry_lock = new_reentrant_lock()

T = TypeVar("T")

CACHED = type(functools.cache(int))  # cloudpickle would send these by name only.


def is_users(module: str | None) -> bool:
    """Whether the module is the user's own. On a worker, it may never have been imported."""
    if module is None or module == "__main__":
        return module is not None
    package, imported = module.partition(".")[0], sys.modules.get(module)
    if package == "parallel_device":
        return False
    if (path := getattr(imported, "__dict__", {}).get("__file__")) is None:
        return imported is None and package not in sys.stdlib_module_names
    return not is_installed(path)


def users_module(fn: object) -> ModuleType | None:
    """The module of `fn`, if it is the user's own and not an installed one."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__module__", None)
    return sys.modules.get(name) if name and name != "__main__" and is_users(name) else None


def by_value(module: ModuleType, work: Callable[[], T]) -> T:
    """Treat `module` like `__main__`: its functions travel with the globals that they use now."""
    with _registry_lock:
        is_new = module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        try:
            cloudpickle.register_pickle_by_value(module)
            return work()
        finally:
            if is_new and module.__name__ in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(module)


def travels_by_value(fn: Any) -> bool:
    """Whether cloudpickle sends `fn` by value. An error here would split a module's globals."""
    return is_by_value(fn.__module__) or find(fn.__module__, fn.__qualname__) is not fn


def is_by_value(module: str) -> bool:
    packages = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def find(module: str, qualified_name: str) -> Any:
    """What goes by that name, if its module has been imported."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def with_empty_cache(fn: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def with_modules_hidden(fn: FunctionType, namespaces: dict[int, dict[str, Any]]) -> FunctionType:
    """Copy `fn` with its modules wrapped, so that cloudpickle does not search for submodules.

    That would be most of the cost of a step. `namespaces` keeps shared globals shared.
    """
    namespace = namespaces.get(id(fn.__globals__))
    if namespace is None:
        namespace = namespaces[id(fn.__globals__)] = dict(fn.__globals__)
    names = names_in(fn.__code__)
    for name in names:
        if isinstance(module := fn.__globals__.get(name), ModuleType):
            namespace[name] = _HiddenModule(module, names)
    copy = FunctionType(fn.__code__, namespace, fn.__name__, fn.__defaults__, fn.__closure__)
    for attribute in _ATTRIBUTES:
        setattr(copy, attribute, getattr(fn, attribute))
    copy.__annotations__ = annotations_of(fn)
    vars(copy).update(vars(fn))
    return copy


class _HiddenModule:
    """Unpickles as `module`, after importing those of its submodules that `names` may reach."""

    def __init__(self, module: ModuleType, names: frozenset[str]) -> None:
        paths = [module.__name__]
        for parent in paths:
            paths += [path for name in names if (path := f"{parent}.{name}") in sys.modules]
        self._arguments = module, paths[1:]

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_submodules, self._arguments


def _with_submodules(module: ModuleType, paths: list[str]) -> ModuleType:
    for path in paths:
        with contextlib.suppress(ImportError):  # The name may have been there by coincidence.
            importlib.import_module(path)
    return module


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code, and the functions inside it, refer to."""
    inner = (names_in(constant) for constant in code.co_consts if type(constant) is CodeType)
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def imports_in(code: CodeType) -> frozenset[str]:
    """The modules that the code, and the functions inside it, import as they run."""
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME"}
    inner = (imports_in(constant) for constant in code.co_consts if type(constant) is CodeType)
    return frozenset(names).union(*inner)
