"""A package named `mpi4py`, which exists only in the processes of a job."""

import importlib
import importlib.abc
import importlib.util
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from parallel_device import mpi
from parallel_device.mpi._errors import MissingModule, refusal, refuse

# Each is a module under `parallel_device.mpi`, which is imported when the program asks for it.
_SERVED = {
    "mpi4py.futures": "futures",
    "mpi4py.typing": "_typing",
    "mpi4py.util.dtlib": "_dtlib",
    "mpi4py.util.pkl5": "_pkl5",
    "mpi4py.util.pool": "futures._pool",
}


class _Options(types.SimpleNamespace):
    """Programs set these before they import `MPI`, and none of them matters here."""

    def __call__(self, **options: Any) -> None:
        vars(self).update(options)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("mpi4py."):
            return None
        if name not in _SERVED:
            refuse(name, MissingModule)
        ours = importlib.util.find_spec(f"{mpi.__name__}.{_SERVED[name]}")
        assert ours is not None
        spec = ModuleSpec(name, self, origin=ours.origin)
        spec.submodule_search_locations = ours.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        return importlib.import_module(f"{mpi.__name__}.{_SERVED[spec.name]}")

    def exec_module(self, module: types.ModuleType) -> None:
        """It has run already, under its own name."""


def _package(name: str, **contents: Any) -> types.ModuleType:
    module = types.ModuleType(name)
    vars(module).update(contents, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
    return module


_importer, _util = _Importer(), _package("mpi4py.util")
_rc = _Options(initialize=True, finalize=None, threads=True, thread_level="multiple")
_root = _package("mpi4py", MPI=mpi, util=_util, rc=_rc, get_config=dict, __version__="4.1.0")
vars(_root).update({name: refusal(f"mpi4py.{name}") for name in ("get_include", "profile")})


def install() -> None:
    modules: Any = {"mpi4py": _root, "mpi4py.util": _util, "mpi4py.MPI": mpi, "mpi4py.rc": _rc}
    sys.modules.update(modules)
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
