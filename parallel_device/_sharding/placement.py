"""Where new arrays go when the user's call names no device."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
from collections.abc import Iterator
from typing import Any

from parallel_device._base.checks import integer
from parallel_device._base.locks import new_lock
from parallel_device._driver.device import ParallelDevice, is_closed, usable_engine
from parallel_device._driver.engine import Engine
from parallel_device._kernels.threads import pool

# On a smaller array, one NumPy call is over before a fused pass has paid for its Python.
MIN_SHARD_BYTES = 4 * 1024 * 1024


class Placement:
    """A named device and the size from which arrays are split over it, or else the driver alone."""

    __slots__ = ("_device", "is_named", "small_bytes")

    def __init__(self, device: ParallelDevice | None, small_bytes: float = math.inf) -> None:
        self._device, self.small_bytes, self.is_named = device, small_bytes, device is not None

    @staticmethod
    def on(device: ParallelDevice) -> Placement:
        """The placement on that device, with the `min_shard_bytes` that is in force."""
        usual = default_placement()
        return Placement(device, usual.small_bytes if usual.is_named else MIN_SHARD_BYTES)

    @staticmethod
    def for_argument(device: ParallelDevice) -> Placement:
        """What `device=` means. The device of a plain host array stands for no device."""
        return NO_DEVICE if _process.has(device) else Placement.on(device)

    @property
    def min_bytes(self) -> float:
        """The size from which arrays are split. With this setting, SciPy needs all of one kind."""
        is_standard = self.is_named and os.environ.get("SCIPY_ARRAY_API") == "1"
        return 0 if is_standard else self.small_bytes

    @property
    def device(self) -> ParallelDevice:
        return _process.device() if self._device is None else self._device

    @property
    def is_closed(self) -> bool:
        return self._device is not None and is_closed(self._device)

    @property
    def engine(self) -> Engine:
        engine = usable_engine(self.device, "An array")
        engine.refuse_if_nested("parallel_device.numpy")
        engine.layout.refuse_if_alike("parallel_device.numpy")
        return engine


NO_DEVICE = Placement(None)


class _Process:
    def __init__(self) -> None:
        self.placement = NO_DEVICE
        self._device: ParallelDevice | None = None
        self._lock = new_lock()

    def device(self) -> ParallelDevice:
        with self._lock:
            if self._device is None:
                self._device = ParallelDevice(pool.size)
            return self._device

    def has(self, device: ParallelDevice) -> bool:
        return device is self._device and device is not None


_process = _Process()
_chosen: contextvars.ContextVar[Placement | None] = contextvars.ContextVar(
    "placement", default=None
)


def _forget_devices() -> None:
    """A forked child cannot use its parent's."""
    _Process.__init__(_process)
    _chosen.set(None)


os.register_at_fork(after_in_child=_forget_devices)


def default_placement() -> Placement:
    return _chosen.get() or _process.placement


def default_device(
    dev: ParallelDevice, *, min_shard_bytes: int = MIN_SHARD_BYTES
) -> contextlib.AbstractContextManager[ParallelDevice]:
    """Within the block, and in this thread, `parallel_device.numpy` makes its arrays on `dev`.

    Those of less than `min_shard_bytes` stay in the driver.
    """
    usable_engine(dev, "default_device").refuse_if_nested("default_device")
    return using_placement(Placement(dev, integer(min_shard_bytes, "min_shard_bytes", at_least=0)))


@contextlib.contextmanager
def using_placement(placement: Placement) -> Iterator[Any]:
    token = _chosen.set(placement)
    try:
        yield placement.device if placement.is_named else None
    finally:
        _chosen.reset(token)


def set_process_default(dev: ParallelDevice) -> None:
    """Make `dev` the default device of every thread."""
    _process.placement = Placement(dev, MIN_SHARD_BYTES)
