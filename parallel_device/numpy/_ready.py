"""Waiting for deferred work."""

from typing import TypeVar

from parallel_device._base.lifetime import this_process
from parallel_device.numpy._namespace import device_side

T = TypeVar("T")


def block_until_ready(nest: T) -> T:
    """Finish the work behind the arrays and tensors in `nest`, raise its error, and return it."""
    if this_process.may_use_devices:
        device_side().finish(nest)
    return nest
