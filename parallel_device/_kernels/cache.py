"""Machine code on disk, in the user's cache folder. Trouble there only means compiling again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_MOST_FILES = 2000  # A loop takes a few KiB.
_DIGEST_BYTES = hashlib.sha256().digest_size


def load(key: str) -> bytes | None:
    """The code that was stored under this key, if it is whole."""
    with contextlib.suppress(OSError):
        path = _folder() / key
        content = path.read_bytes()
        if content[:_DIGEST_BYTES] == _digest(key, code := content[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                path.touch()
            return code
    return None


def store(key: str, code: bytes) -> None:
    """Keep the code. If the folder is full, drop what has gone unused for longest."""
    with contextlib.suppress(OSError):
        descriptor, draft = tempfile.mkstemp(dir=(folder := _folder()))
        with open(descriptor, "wb") as file:
            file.write(_digest(key, code) + code)
        os.replace(draft, folder / key)
        if len(paths := list(folder.iterdir())) > _MOST_FILES:
            for path in sorted(paths, key=os.path.getmtime)[: -_MOST_FILES * 3 // 4]:
                path.unlink()


def _folder() -> Path:
    """Make and check the cache folder. Whoever can write to it can run code as this user."""
    root = os.environ.get("XDG_CACHE_HOME", "")
    folder = Path(
        root if os.path.isabs(root) else os.path.expanduser("~/.cache"), "parallel-device"
    )
    if not folder.is_absolute():
        raise FileNotFoundError("The user has no home folder.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    about = folder.lstat()
    if about.st_uid != os.geteuid() or about.st_mode & 0o022:
        raise PermissionError(f"Others can write to {folder}.")
    return folder


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
