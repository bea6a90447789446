"""Who gets a 0-d array where NumPy gives a scalar.

Programs get NumPy's own scalars. But `array_api_compat` tells namespaces apart by class, and takes
every scalar, subclasses too, for NumPy's: SciPy and scikit-learn would refuse to mix `x.mean()`
with `x`. So a package that finds our namespace that way gets what the array API standard promises.
It takes a host array for NumPy's too, so this concerns split arrays alone.
"""

import sys
import threading
import weakref
from types import FrameType
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Hosted
from parallel_device._sharding.placement import Placement, default_placement
from parallel_device.numpy._callers import is_library, package_of
from parallel_device.numpy._placing import OURS, placement_of, split

_COMPAT = "array_api_compat"

# Test it before calling `for_caller`, so that loops over elements pay next to nothing.
standard_packages: set[str] = set()
_asked = threading.local()


def note_asker(frame: FrameType, placement: Placement) -> None:
    """Note the package that has called `__array_namespace__` from `frame`, through the helper."""
    if _COMPAT in str(frame.f_globals.get("__name__")):
        while package_of(frame) == _COMPAT and frame.f_back is not None:
            frame = frame.f_back
        if is_library(frame):
            standard_packages.update([_COMPAT, "array_api_extra", package_of(frame)])
            _asked.device, _asked.bytes = weakref.ref(placement.device), placement.small_bytes


def placement_for_caller() -> Placement | None:
    """Where such a package's new arrays go, with no device named: beside the one it last asked.

    It makes its constants without naming a device, and could not mix host arrays with the others.
    """
    if not standard_packages or default_placement().is_named or not hasattr(_asked, "device"):
        return None
    frame = sys._getframe(1)
    while package_of(frame) == "parallel_device" and frame.f_back is not None:
        frame = frame.f_back
    device = _asked.device() if package_of(frame) in standard_packages else None
    return None if device is None else Placement(device, _asked.bytes)


def for_caller(result: Any, *operands: Any, depth: int = 1) -> Any:
    """`result`, as the code `depth` frames above the calling function expects it."""
    if not isinstance(result, np.generic | tuple | Hosted):
        return result
    caller = sys._getframe(depth).f_back
    if caller is None or package_of(caller) not in standard_packages:
        return result
    placement = next(
        (placement_of(x) for x in operands if isinstance(x, OURS)), default_placement()
    )

    def as_split(x: Any) -> Any:
        is_number = isinstance(x, np.generic | Hosted) and x.dtype.kind in "biufc"
        return split(np.asarray(x), placement) if is_number else x

    return nests.map_leaves(as_split, result) if placement.is_named else result
