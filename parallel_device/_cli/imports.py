"""Making `numpy` mean `parallel_device.numpy` in a program's own modules."""

from __future__ import annotations

import ast
import builtins
import functools
import sys
from pathlib import Path
from typing import Any

from parallel_device._base.origins import is_programs_own

_OURS = "parallel_device"


def change_numpy_imports() -> None:
    """Have `import numpy` give ours.

    Installed packages, and modules that import this library themselves, still get NumPy's.
    """
    usual = builtins.__import__

    def __import__(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        is_numpy = not level and (name == "numpy" or name.startswith("numpy.")) and "._" not in name
        if not (
            is_numpy and globals and _wants_ours(globals.get("__name__"), globals.get("__file__"))
        ):
            return usual(name, globals, locals, fromlist, level)
        usual(name)  # If there is no such module, the error has the name that the program gave.
        module = usual(f"{_OURS}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{_OURS}.numpy"]

    builtins.__import__ = __import__


@functools.cache
def _wants_ours(module: str | None, file: str | None) -> bool:
    if file is None or str(module).partition(".")[0] == _OURS:
        return False
    if module != "__main__" and not is_programs_own(file):
        return False
    try:
        nodes = list(ast.walk(ast.parse(Path(file).read_bytes())))
    except (OSError, SyntaxError, ValueError):  # It has no source, as an extension has none.
        return False
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return all(name.partition(".")[0] != _OURS for name in names)
