"""Who gets a 0-d array where NumPy gives a scalar.

Programs get NumPy's own scalars. But `array_api_compat` tells namespaces apart by class, and takes
every scalar, subclasses too, for NumPy's: SciPy and scikit-learn would refuse to mix `x.mean()`
with `x`. So a package that finds our namespace that way gets what the array API standard promises.
It takes a host array for NumPy's too, so this concerns split arrays alone.
"""

import dis
import sys
import threading
import weakref
from types import FrameType
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Hosted
from parallel_device._sharding.placement import Placement, default_placement
from parallel_device.numpy._gathering import is_library
from parallel_device.numpy._placing import OURS, placement_of, split

_COMPAT = "array_api_compat"
_GO_BY_CLASS = "numpy.polynomial.", "numpy.lib.recfunctions", "numpy.ma.testutils"

# Test it before calling `for_caller`, so that loops over elements pay next to nothing.
standard_packages: set[str] = set()
_asked = threading.local()


def note_asker(frame: FrameType, placement: Placement) -> None:
    """`frame` has called `__array_namespace__`. A package may have its own copy of the helper."""
    if _COMPAT in str(frame.f_globals.get("__name__")):
        while _package(frame) == _COMPAT and frame.f_back is not None:
            frame = frame.f_back
        if is_library(frame):
            standard_packages.update([_COMPAT, "array_api_extra", _package(frame)])
            _asked.device, _asked.bytes = weakref.ref(placement.device), placement.small_bytes


def placement_for_caller() -> Placement | None:
    """If such a package is calling, with no device named: that of the array it last asked.

    It makes its constants without naming a device, and could not mix host arrays with the others.
    """
    if not standard_packages or default_placement().is_named or not hasattr(_asked, "device"):
        return None
    frame = sys._getframe(1)
    while _package(frame) == "parallel_device" and frame.f_back is not None:
        frame = frame.f_back
    device = _asked.device() if _package(frame) in standard_packages else None
    return None if device is None else Placement(device, _asked.bytes)


def is_asked_for_a_mask(frame: FrameType) -> bool:
    """Whether pandas is asking if an index is a mask. Told no, it would take it for positions."""
    askers = frame.f_back, frame.f_back and frame.f_back.f_back
    return any(own and own.f_code.co_name == "is_bool_indexer" for own in askers)


def is_asked_for_numpys_class(frame: FrameType) -> bool:
    """Whether code of NumPy's is asking that would take any other class for a scalar or a list."""
    return str(frame.f_globals.get("__name__")).startswith(_GO_BY_CLASS)


def is_shuffling(frame: FrameType) -> bool:
    """Whether an assignment comes from a compiled `shuffle`, which takes rows for copies."""
    code = frame.f_code
    return "shuffle" in code.co_names and "CALL" in dis.opname[code.co_code[frame.f_lasti]]


def for_caller(result: Any, *operands: Any, depth: int = 1) -> Any:
    """`result`, as the code `depth` frames above the calling function expects it."""
    if not isinstance(result, np.generic | tuple | Hosted):
        return result
    caller = sys._getframe(depth).f_back
    if caller is None or _package(caller) not in standard_packages:
        return result
    placement = next(
        (placement_of(x) for x in operands if isinstance(x, OURS)), default_placement()
    )

    def as_split(x: Any) -> Any:
        is_number = isinstance(x, np.generic | Hosted) and x.dtype.kind in "biufc"
        return split(np.asarray(x), placement) if is_number else x

    return nests.map_leaves(as_split, result) if placement.is_named else result


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
