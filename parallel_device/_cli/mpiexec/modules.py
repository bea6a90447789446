"""Where ranks are threads: a `__main__` for each, and a copy of each of the user's modules.

`import` then gives a rank its own copy, and `sys.modules` has a stand-in, for pickle's sake.
"""

import builtins
import importlib
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
import types
from typing import Any

from parallel_device.mpi._threads import rank_of_this_thread

OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_INSTALLED = OURS, sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
_import, _import_module = builtins.__import__, importlib.import_module
_find = importlib.machinery.PathFinder.find_spec

Modules = dict[str, types.ModuleType]


_ranks: dict[int, Modules] = {}


def _is_users(path: str) -> bool:
    return not path.startswith((*_INSTALLED, "<"))


def make_main(rank: int) -> types.ModuleType:
    """The process serves this one job, so nothing is put back."""
    _ranks[rank] = {"__main__": (main := types.ModuleType("__main__"))}
    builtins.__import__, importlib.import_module = _import_own, _import_own_module
    sys.modules["__main__"] = _StandIn("__main__")
    return main


def is_own(function: types.FunctionType) -> bool:
    """Whether it is from one of the calling rank's modules."""
    return any(function.__globals__ is vars(own) for own in _modules().values())


def leave_to_python() -> None:
    """At its end it clears the modules that it knows of, which closes their files."""
    for rank, modules in list(_ranks.items()):
        sys.modules.update({f"{name} of rank {rank}": own for name, own in list(modules.items())})


class _StandIn(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        return getattr(_own(_name_of(self)), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_own(_name_of(self)), name, value)


def _name_of(stand_in: types.ModuleType) -> str:
    return str(types.ModuleType.__getattribute__(stand_in, "__name__"))


def _modules() -> Modules:
    context = rank_of_this_thread()
    return _ranks.get(context.rank if context else 0) or next(iter(_ranks.values()))


def _is_private(name: str) -> bool:
    top = name.partition(".")[0]
    if top in sys.modules:
        return type(sys.modules[top]) is _StandIn
    spec = _find(top) if top not in sys.stdlib_module_names else None
    if spec is None or not (spec.origin or ".py").endswith(".py"):
        return False
    return _is_users(spec.origin or next(iter(spec.submodule_search_locations or ()), "<"))


def _own(name: str) -> types.ModuleType:
    """No lock is held, since a module may wait for other ranks as it runs."""
    modules, (parent, _, child) = _modules(), name.rpartition(".")
    path = getattr(_own(parent), "__path__", []) if parent else None
    if name not in modules:
        spec = _find(name, path)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        sys.modules[name] = _StandIn(name)
        modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            module.__loader__.exec_module(module)  # type: ignore[union-attr]
        except BaseException:
            del modules[name]
            raise
        if parent:
            setattr(modules[parent], child, module)
    return modules[name]


def _import_own(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> types.ModuleType:
    package = (globals or {}).get("__package__")
    whole = importlib.util.resolve_name("." * level + name, package) if level and package else name
    if (level and not package) or not _is_private(whole):
        return _import(name, globals, locals, fromlist, level)
    module = _own(whole)
    for wanted in getattr(module, "__all__", ()) if fromlist == ("*",) else fromlist or ():
        if not hasattr(module, wanted) and _find(wanted, getattr(module, "__path__", [])):
            _own(f"{whole}.{wanted}")
    return module if fromlist else _own(whole.partition(".")[0])


def _import_own_module(name: str, package: str | None = None) -> types.ModuleType:
    whole = importlib.util.resolve_name(name, package)
    return _own(whole) if _is_private(whole) else _import_module(name, package)
