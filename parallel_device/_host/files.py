"""`np.load`, and an `np.save` that replaces a file only once the new one is whole."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parallel_device._base.disk import TruncatedError, replace_file
from parallel_device._base.places import check_not_url, show_place


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    check_readable(file)
    try:
        return np.load(file, *args, **kwargs)
    except ValueError as error:
        if str(error).startswith(("Failed to read all data", "EOF: reading array data")):
            name = getattr(file, "name", type(file).__name__) if hasattr(file, "read") else file
            raise TruncatedError(f"{show_place(name)} is truncated. {error}") from None
        raise


def check_readable(file: Any) -> None:
    """Refuse a URL, which NumPy's own error would quote with its secrets."""
    if isinstance(file, str | bytes | os.PathLike):
        check_not_url(file, is_read=True)


def save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    save_by(file, lambda opened: np.save(opened, arr, allow_pickle))


def save_by(
    file: Any, write: Callable[[BinaryIO], None], fill: Callable[[Path, str], None] | None = None
) -> None:
    """Save a `.npy` file by `write`, which takes an open file.

    For a regular file, `fill` serves instead, if given. It takes a draft's path and the final name.
    """
    if hasattr(file, "write"):
        return write(file)
    check_not_url(file)
    name = os.fspath(file)
    path = Path(name if name.endswith(".npy") else name + ".npy")

    def write_to(target: Path) -> None:
        with target.open("wb") as opened:
            write(opened)

    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        return write_to(path)
    replace_file(path, write_to if fill is None else lambda draft: fill(draft, path.name))
