"""Our copy of each of NumPy's public modules, whose names are filled in as they are used."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np

from parallel_device.numpy._namespace import Call, device_side, wrap

_PACKAGE = "parallel_device.numpy"
# The functions of these take or give arrays. Other modules, such as `typing`, stay as they are.
_GATHERING = {"char", "emath", "lib", "ma", "matlib", "polynomial", "rec"}
_WRAPPED = {"", "fft", "linalg", "random", "strings", *_GATHERING}
# These know an array only by its class.
_OF_TESTING = {"assert_equal", "assert_almost_equal"}


def mirror(name: str, own: Mapping[str, Call] | None = None) -> Callable[[str], Any]:
    """The `__getattr__` of our module of that name. On named devices, `own` functions serve."""
    numpys, own = _numpys_module(name), own or {}
    family = name.removeprefix(_PACKAGE).lstrip(".").partition(".")[0]

    def look_up(attribute: str) -> Any:
        if attribute in ("__path__", "__wrapped__"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        found = getattr(numpys, attribute)
        if attribute.startswith("_"):
            return found
        if isinstance(found, types.ModuleType):
            if found.__name__.startswith("numpy.") and attribute != "core":
                found = importlib.import_module(f"{name}.{attribute}")
        elif _is_function(found) and (family in _WRAPPED or attribute in _OF_TESTING):
            gathering = functools.partial(_gathering, found) if family in _GATHERING else None
            found = wrap(found, own.get(attribute, gathering))
            found.path = f"{numpys.__name__}:{attribute}"
        setattr(sys.modules[name], attribute, found)
        return found

    return look_up


def _is_function(member: object) -> bool:
    return callable(member) and not isinstance(member, type) and hasattr(member, "__name__")


def _gathering(fn: Call, /, *args: Any, **kwargs: Any) -> Any:
    return device_side().call_gathering(fn, args, kwargs)


def _numpys_module(name: str) -> types.ModuleType:
    """NumPy's module for ours of that name. Some, such as `emath`, are only attributes."""
    module: Any = np
    for part in name.removeprefix(_PACKAGE).split(".")[1:]:
        found = vars(module).get(part)
        is_module = isinstance(found, types.ModuleType)
        module = found if is_module else importlib.import_module(f"{module.__name__}.{part}")
    return module  # type: ignore[no-any-return]


class _Finder:
    """Imports the submodules that have no file here."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.startswith(f"{_PACKAGE}.") and "._" not in name:
            with contextlib.suppress(ModuleNotFoundError):
                _numpys_module(name)
                return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        numpys = _numpys_module(module.__name__)
        public = getattr(numpys, "__all__", None) or [n for n in dir(numpys) if n[0] != "_"]
        members = {
            "__all__": list(public),
            "__doc__": numpys.__doc__,
            "__dir__": lambda: dir(numpys),
        }
        vars(module).update(members, __getattr__=mirror(module.__name__))


sys.meta_path.append(_Finder())
