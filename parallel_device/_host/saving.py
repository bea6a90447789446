"""`np.save`, which replaces a file only once the new one is whole."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parallel_device._base.disk import replace_file


def save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    save_by(file, lambda opened: np.save(opened, arr, allow_pickle))


def save_by(
    file: Any, write: Callable[[BinaryIO], None], fill: Callable[[Path, str], None] | None = None
) -> None:
    """`write` takes an open file. `fill` takes the draft of a regular one, and its final name."""
    if hasattr(file, "write"):
        return write(file)
    name = os.fspath(file)
    path = Path(name if name.endswith(".npy") else name + ".npy")

    def write_to(target: Path) -> None:
        with target.open("wb") as opened:
            write(opened)

    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        return write_to(path)
    replace_file(path, write_to if fill is None else lambda draft: fill(draft, path.name))
