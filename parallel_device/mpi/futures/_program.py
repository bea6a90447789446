"""The program that `-m mpi4py.futures` names, which the master runs and the workers import."""

from __future__ import annotations

import importlib.util
import os
import pkgutil
import sys
import types
from typing import Any, NamedTuple

_USAGE = "Usage: -m mpi4py.futures (SCRIPT | -m MODULE | -c COMMAND | -) [ARGUMENT...]"


class Program(NamedTuple):
    kind: str  # "-m", "-c" or "-", or nothing for a path.
    target: str
    arguments: list[str]

    @staticmethod
    def parse(words: list[str]) -> Program:
        if len(words) > 1 and words[0] in ("-m", "-c"):
            return Program(words[0], words[1], words[2:])
        if not words or words[0].startswith("-") != (words[0] == "-"):
            sys.exit(_USAGE)
        if words[0] != "-" and not os.path.exists(words[0]):
            sys.exit(f"There is no script {words[0]!r}.")
        return Program("-" if words[0] == "-" else "", words[0], words[1:])

    @property
    def is_importable(self) -> bool:
        return self.kind in ("", "-m")

    def enter(self) -> None:
        """Give this rank the program's arguments and path, and an empty `__main__`."""
        sys.argv = [self.target if self.kind != "-c" else "-c", *self.arguments]
        if not self.kind:
            path = os.path.realpath(self.target)
            folder = path if pkgutil.get_importer(path) else os.path.dirname(path)
            if folder not in sys.path[:1]:
                sys.path.insert(0, folder)
        namespace = vars(sys.modules["__main__"])
        for name in {"main", "__file__", "__cached__"} & set(namespace):
            del namespace[name]
        namespace.update(__doc__=None, __spec__=None, __package__=None)
        # What a worker's copy of the program defines is pickled under this name.
        alias = sys.modules["__worker__"] = types.ModuleType("__worker__")
        vars(alias)["__getattr__"] = lambda name: getattr(sys.modules["__main__"], name)

    def run(self, name: str) -> None:
        namespace = vars(sys.modules["__main__"])
        code, fields = self._load()
        namespace.update(fields, __name__=name)
        exec(code, namespace)

    def _load(self) -> tuple[types.CodeType, dict[str, Any]]:
        if not self.is_importable:
            text, name = (
                (self.target, "<string>") if self.kind == "-c" else (sys.stdin.read(), "<stdin>")
            )
            return compile(text, name, "exec", dont_inherit=True), {}
        path = os.path.abspath(self.target)
        if self.kind == "-m":
            spec = importlib.util.find_spec(self.target)
            if spec is not None and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{self.target}.__main__")
        elif importer := pkgutil.get_importer(path):
            spec = importer.find_spec("__main__")
        else:
            with open(path, "rb") as source:
                return compile(source.read(), path, "exec", dont_inherit=True), {"__file__": path}
        if spec is None:
            sys.exit(f"No module named {self.target}")
        if self.kind == "-m":
            sys.argv[0] = str(spec.origin)
        loader: Any = spec.loader
        fields = {"__file__": spec.origin, "__spec__": spec, "__package__": spec.parent}
        return loader.get_code(spec.name), fields
