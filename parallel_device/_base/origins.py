"""Whose a module is: the program's, an installed package's, Python's or this library's."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHONS = sysconfig.get_path("stdlib") + os.sep, "<frozen "


def is_ours(path: str) -> bool:
    return path.startswith(_OURS)


def is_pythons_or_ours(namespace: dict[str, Any]) -> bool:
    """Whether those are the globals of a module of the standard library, or of this one."""
    package = str(namespace.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or package == "parallel_device"


def is_programs_own(path: str) -> bool:
    return not (is_ours(path) or is_installed(path))


@functools.lru_cache(maxsize=4096)
def is_installed(path: str) -> bool:
    """Whether the file is Python's, or an installer has put it in a folder on the path."""
    if path.startswith(_PYTHONS) or {"site-packages", "dist-packages"} & {*path.split(os.sep)}:
        return True
    try:
        folders = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)}
        file = Path(os.path.abspath(path))
    except FileNotFoundError:  # The working directory has been deleted.
        return False
    return any(
        str(top.parent) in folders and top.name in _installed_in(top.parent)
        for top in (file, *file.parents)
    )


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The files and folders in it that some distribution's record lists."""
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return {row.split(",")[0].split("/")[0] for record in records for row in record.splitlines()}
