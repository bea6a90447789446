"""Reading a program's command line, as `python` would read it."""

import getopt
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_PYTHONS_FLAGS = "bBdEIOPqRsSuvW:X:"


class Program(NamedTuple):
    flags: tuple[str, ...]  # Python's own.
    kind: str  # "-m" for a module, "-c" for code, and "" for a script.
    target: str
    arguments: tuple[str, ...]


def read_program(words: Sequence[str]) -> Program:
    """Raises a `ValueError` that says what is wrong."""
    if words and re.fullmatch(r"python[\d.]*t?", os.path.basename(words[0])):
        words = words[1:]
    flags, kind, rest = _read_options(list(words))
    if (kind, rest[:1]) == ("-m", ["mpi4py"]):  # It only makes an exception end the job.
        _, kind, rest = _read_options(rest[1:])
    if not rest:
        raise ValueError("name a script or a module")
    if not kind and not os.path.isfile(rest[0]):
        raise ValueError(f"there is no script {rest[0]!r}")
    return Program(tuple(flags), kind, rest[0], tuple(rest[1:]))


def _read_options(words: list[str]) -> tuple[list[str], str, list[str]]:
    """Those that follow -m or -c are the program's, so the words are taken one at a time."""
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
