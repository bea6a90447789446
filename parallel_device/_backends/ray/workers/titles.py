"""What a worker is called, in `ps` and in Ray."""

import itertools
import os

from ray import _raylet

_devices = itertools.count(1)
_set_title = vars(_raylet)["setproctitle"]


def name_device() -> str:
    """Name a new device by the driver's process id, and its count of devices on Ray."""
    return f"parallel-device {os.getpid()}.{next(_devices)}"


def name_worker(device: str, rank: int) -> str:
    return f"{device} rank {rank}"


def name_process(name: str) -> None:
    """Set a worker's title, and keep Ray from changing it. `ray stop` looks for the prefix."""
    vars(_raylet)["setproctitle"] = lambda title: None
    _set_title(f"ray::{name}")
