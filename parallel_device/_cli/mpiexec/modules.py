"""Where ranks are threads: a `__main__` for each, and a copy of each of the user's modules.

`import` then gives a rank its own copy, and `sys.modules` has a stand-in, for pickle's sake.
"""

import builtins
import importlib
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

from parallel_device._base.origins import is_programs_own
from parallel_device.mpi._threads import rank_of_this_thread

_import, _import_module = builtins.__import__, importlib.import_module
_find = importlib.machinery.PathFinder.find_spec

Modules = dict[str, types.ModuleType]
_ranks: dict[int, Modules] = {}


def make_main(rank: int) -> types.ModuleType:
    """Give a rank its own `__main__` and imports. They stay, since the process serves one job."""
    _ranks[rank] = {"__main__": (main := types.ModuleType("__main__"))}
    builtins.__import__, importlib.import_module = _import_own, _import_own_module
    sys.modules["__main__"] = _StandIn("__main__")
    return main


def is_own(function: types.FunctionType) -> bool:
    """Whether it is from one of the calling rank's modules."""
    return any(function.__globals__ is vars(own) for own in _modules().values())


def leave_to_python() -> None:
    """Put the ranks' modules in `sys.modules`, so that Python closes their files at its end."""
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
    """Whether each rank has its own copy of the module."""
    top = name.partition(".")[0]
    if top in sys.modules:
        return type(sys.modules[top]) is _StandIn
    spec = _find(top) if top not in sys.stdlib_module_names else None
    if spec is None or not (spec.origin or ".py").endswith(".py"):
        return False
    paths = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return all(map(is_programs_own, paths))


def _own(name: str) -> types.ModuleType:
    """Import the calling rank's copy. It takes no lock, as a module may wait for other ranks."""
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
