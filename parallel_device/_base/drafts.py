"""Drafts: what a save writes before it takes effect. Later saves clear up those of killed ones.

A draft's writer holds a lock on a file, which the system lets go of however the writer ends. Nobody
ever waits for that lock, and only one who holds it may remove the draft.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

# Where no lock can say whether its writer lives, a draft of this age counts as abandoned.
ABANDONED_SECONDS = 24 * 3600

_PREFIX = ".parallel-device-draft-"
_CLAIM_NAME = re.compile(re.escape(_PREFIX) + r"([0-9a-f]{8})-([0-9a-f]{8})-[0-9a-f]{16}")
_NAMES_PER_SAVE = 1000  # A larger folder is listed less often, or filling it would be quadratic.
_saves_to_skip: dict[Path, int] = {}


@contextlib.contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """Give a free, hidden name beside `path`, and afterwards remove what is still there."""
    clear_up_beside(path)
    stem, file = f"{_PREFIX}{_tag(os.uname().nodename)}-{_tag(path.name)}", None
    while file is None:
        file = claim(claimed := path.with_name(f"{stem}-{os.urandom(8).hex()}"))
    with file:
        try:
            yield _draft_of(claimed)
        finally:
            _remove(claimed)


def clear_up_beside(path: Path) -> None:
    """Remove the drafts that killed saves have left in the folder that holds `path`."""
    if skips := _saves_to_skip.pop(folder := path.parent, 0):
        _saves_to_skip[folder] = skips - 1
        return
    names = []
    with contextlib.suppress(OSError):  # One may have the right to write there, but not to list.
        names = os.listdir(folder)
    if len(names) > _NAMES_PER_SAVE:
        _saves_to_skip[folder] = len(names) // _NAMES_PER_SAVE
    for found in filter(None, map(_CLAIM_NAME.fullmatch, names)):
        # On some mounts each host has its own locks, and many hosts save side by side.
        is_near = found[1] == _tag(os.uname().nodename) or found[2] == _tag(path.name)
        with contextlib.suppress(OSError), (claimed := folder / found[0]).open("r+b") as file:
            if (is_near or _is_old(file)) and is_abandoned(file):
                _remove(claimed)


def claim(path: Path) -> BinaryIO | None:
    """Create a file that is locked while it is open. None if another save removed it at once."""
    file = path.open("xb")
    if _lock(file) is False:
        file.close()
        return None
    return file


def is_abandoned(file: BinaryIO) -> bool:
    """Whether the file's claimant is gone. If so, the caller holds the claim until it closes it."""
    is_locked = _lock(file)
    return _is_old(file) if is_locked is None else is_locked


def _lock(file: BinaryIO) -> bool | None:
    """Try to lock a file that must still have its name. None if the file system has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), os.lstat(file.name))
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:
        return None


def _is_old(file: BinaryIO) -> bool:
    return time.time() - os.fstat(file.fileno()).st_mtime > ABANDONED_SECONDS


def _remove(claimed: Path) -> None:
    """Remove a draft, and then its claim, which is what the next save would look for."""
    if (draft := _draft_of(claimed)).is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)
    if not os.path.lexists(draft):
        claimed.unlink(missing_ok=True)


def _draft_of(claimed: Path) -> Path:
    return claimed.with_name(f"{claimed.name}.part")


def _tag(name: str) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(name))
