"""Whose a module is: the program's, an installed package's, Python's or this library's."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from parallel_device._base.text import is_installed

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_ours(path: str) -> bool:
    return path.startswith(_OURS)


def is_pythons_or_ours(namespace: dict[str, Any]) -> bool:
    """Whether those are the globals of a module of the standard library, or of this one."""
    package = str(namespace.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or package == "parallel_device"


def is_programs_own(path: str) -> bool:
    """Whether no installer has put the file there, in `site-packages` or elsewhere on the path."""
    if is_ours(path) or is_installed(path):
        return False
    folders, file = set(map(os.path.abspath, sys.path)), Path(os.path.abspath(path))
    return not any(
        str(top.parent) in folders and top.name in _installed_in(top.parent)
        for top in (file, *file.parents)
    )


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The files and folders in it that some distribution's record lists."""
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return {row.split(",")[0].split("/")[0] for record in records for row in record.splitlines()}
