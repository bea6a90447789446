"""A user's program: reading its command line, and running it, as `python` would."""

import getopt
import importlib.util
import os
import pkgutil
import re
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from parallel_device._base.origins import is_ours

_PYTHONS_FLAGS = "bBdEIOPqRsSuvW:X:"


class Invocation(NamedTuple):
    kind: str  # "-m" for a module, "-c" for code, "-" for standard input, and "" for a path.
    target: str
    arguments: tuple[str, ...]
    flags: tuple[str, ...] = ()  # Python's own.
    has_workers: bool = False  # Whether it runs under `-m mpi4py.futures`.

    def enter(self) -> None:
        """Set `sys.argv`, and put the program's folder on the path."""
        sys.argv = ["-c" if self.kind == "-c" else self.target, *self.arguments]
        folder = os.getcwd() if self.kind else os.path.realpath(self.target)
        if pkgutil.get_importer(folder) is None:  # It is a script, and no folder or archive.
            folder = os.path.dirname(folder)
        if folder not in sys.path[:2] and not {"-P", "-I"} & {*self.flags}:
            sys.path.insert(0, folder)

    def run(self, main: types.ModuleType) -> None:
        """Execute its code in `main`."""
        exec(self._load(main), vars(main))

    def _load(self, main: types.ModuleType) -> Any:
        """Return the code, and tell `main` where that comes from."""
        if self.kind == "-c":
            return compile(self.target, "<string>", "exec", dont_inherit=True)
        if self.kind == "-":
            return compile(sys.stdin.read(), "<stdin>", "exec", dont_inherit=True)
        if self.kind == "-m":
            spec: Any = importlib.util.find_spec(self.target)
            if spec is not None and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{self.target}.__main__")
        elif importer := pkgutil.get_importer(path := os.path.abspath(self.target)):
            spec = importer.find_spec("__main__")
        else:
            main.__file__ = path
            with open(path, "rb") as source:
                return compile(source.read(), path, "exec", dont_inherit=True)
        if spec is None:
            sys.exit(f"No module named {self.target}")
        if self.kind == "-m":
            sys.argv[0] = spec.origin
        main.__file__, main.__spec__, main.__package__ = spec.origin, spec, spec.parent
        return spec.loader.get_code(spec.name)


def call_excepthook(error: BaseException) -> None:
    """Show an exception that a program has not caught, without the frames that launched it."""
    frames = error.__traceback__
    while frames is not None and is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def read_program(words: Sequence[str]) -> Invocation:
    """Parse what follows `mpiexec` and its options. A `ValueError` says what is wrong."""
    if words and re.fullmatch(r"python[\d.]*t?", os.path.basename(words[0])):
        words = words[1:]
    flags, kind, rest = _read_options(list(words))
    if (kind, rest[:1]) == ("-m", ["mpi4py"]):  # It only makes an exception end the job.
        _, kind, rest = _read_options(rest[1:])
    if has_workers := (kind, rest[:1]) == ("-m", ["mpi4py.futures"]):
        _, kind, rest = _read_options(rest[1:])
    if not rest:
        raise ValueError("name a script or a module")
    if not kind and rest[0] == "-":
        kind = "-"
    if not kind and not os.path.exists(rest[0]):
        raise ValueError(f"there is no script {rest[0]!r}")
    return Invocation(kind, rest[0], tuple(rest[1:]), tuple(flags), has_workers)


def _read_options(words: list[str]) -> tuple[list[str], str, list[str]]:
    """Return Python's flags, the kind of program, and the words from its name on.

    Options that follow -m or -c are the program's, so the words are taken one at a time.
    """
    flags: list[str] = []
    while words and words[0].startswith("-") and words[0] != "-":
        count = 2 if re.fullmatch(r"-[^WXmc]*[WXmc]", words[0]) else 1
        try:
            options, _ = getopt.getopt(words[:count], f"{_PYTHONS_FLAGS}m:c:")
        except getopt.GetoptError as error:
            raise ValueError(f"python: {error}") from None
        words = words[count:]
        for name, value in options:
            if name in ("-m", "-c"):
                return flags, name, [value, *words]
            flags.append(name + value)
    return flags, "", words
