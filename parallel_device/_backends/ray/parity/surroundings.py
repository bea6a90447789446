"""What a thread would find in the driver's process: its folder, environment, path and logging."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

_variables: dict[bytes, bytes] = vars(os.environ)["_data"]  # Copying `environ` takes 30x as long.
_inherited = dict(_variables)
with contextlib.suppress(OSError):  # Linux still knows what the process had before any import.
    _entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    _inherited = dict(entry.partition(b"=")[::2] for entry in _entries if entry)
# Each variable that the program has ever been seen to change, since workers may have that value.
_changed: set[bytes] = set()
# Ray sets these for each worker.
_RAYS_OWN = b"RAY_", b"CUDA_VISIBLE_DEVICES", b"PYTHONBREAKPOINT"


class Surroundings(NamedTuple):
    folder: str
    variables: dict[bytes, bytes]
    path: list[str]
    argv: list[str]
    recursion_limit: int
    log_levels: dict[str, int]
    logs_disabled_up_to: int
    has_root_handler: bool


class Changes(NamedTuple):
    """`Surroundings` for one worker, whose `variables` are only defaults."""

    surroundings: Surroundings
    overrides: dict[bytes, bytes | None]
    umask: int | None


def look_around() -> Surroundings:
    """Read the driver's surroundings. This runs before every step."""
    folder, root = "", logging.root
    with contextlib.suppress(OSError):  # It has been removed.
        folder = os.getcwd()
    loggers: Any = root.manager.loggerDict.copy()
    levels = {name: n for name, logger in loggers.items() if (n := getattr(logger, "level", 0))}
    process = folder, _variables.copy(), sys.path[:], sys.argv[:], sys.getrecursionlimit()
    logs = levels | {"": root.level}, root.manager.disable, bool(root.handlers)
    return Surroundings(*process, *logs)


def changes_for(now: Surroundings, is_on_drivers_node: bool) -> Changes:
    """Choose what a worker gets. Inherited variables may be secret, and stay on this node."""
    own = {k: v for k, v in now.variables.items() if not k.startswith(_RAYS_OWN)}
    _changed.update(name for name, _ in now.variables.items() ^ _inherited.items())
    overrides = {name: own.get(name) for name in _changed.copy() if not name.startswith(_RAYS_OWN)}
    path = [os.path.join(now.folder, entry) for entry in now.path if isinstance(entry, str)]
    sent = now._replace(variables=own if is_on_drivers_node else {}, path=path)
    umask = None
    with contextlib.suppress(OSError, IndexError):  # `os.umask` could only tell by changing it.
        umask = int(Path("/proc/self/status").read_bytes().split(b"Umask:")[1].split()[0], 8)
    return Changes(sent, overrides, umask)


class Mirror:
    """On a worker: takes on the driver's surroundings."""

    def __init__(self) -> None:
        self._own_path = sys.path[:]
        self._loggers: Collection[str] = ()

    def adopt(self, changes: Changes) -> None:
        drivers, overrides, umask = changes
        if umask is not None:
            os.umask(umask)
        with contextlib.suppress(OSError):  # This node may have no such folder.
            os.chdir(drivers.folder)
        for name, value in (drivers.variables | dict(os.environb) | overrides).items():
            if value is None:
                os.environb.pop(name, None)
            elif name:
                os.environb[name] = value
        time.tzset()
        sys.path[:] = dict.fromkeys([*drivers.path, *self._own_path])
        sys.argv[:] = drivers.argv
        sys.setrecursionlimit(max(drivers.recursion_limit, 200))
        levels = {k: v for k, v in drivers.log_levels.items() if k.partition(".")[0] != "ray"}
        for logger, level in (dict.fromkeys(self._loggers, logging.NOTSET) | levels).items():
            logging.getLogger(logger).setLevel(level)
        self._loggers = levels
        logging.disable(drivers.logs_disabled_up_to)
